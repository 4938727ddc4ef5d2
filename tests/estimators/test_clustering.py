"""Support vector clustering."""

import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score

from jaxsvm import SupportVectorClustering
from samples import make_blobs


@pytest.mark.parametrize(
    ("data", "gamma"),
    [
        (datasets.make_blobs(3000, centers=[[0, 0], [8, 0], [0, 8]], random_state=0), "neighbors"),
        (datasets.make_moons(400, noise=0.05, random_state=0), "neighbors"),
        (datasets.make_circles(400, noise=0.04, factor=0.4, random_state=0), 20),
    ],
    ids=["blobs", "moons", "circles"],
)
def test_clustering_recovers_the_generating_labels(data, gamma):
    X, expected = data
    assert adjusted_rand_score(expected, SupportVectorClustering(gamma=gamma).fit_predict(X)) > 0.97
    model = SupportVectorClustering(gamma=gamma, outliers="noise").fit(X)
    assert_array_equal(model.labels_ < 0, model.sphere_.predict(X) < 0)


def test_sparse_clustering_matches_dense():
    X, _ = make_blobs(150, 2, class_count=3, separation=9)
    wide = sparse.hstack([sparse.csr_array(X), sparse.csr_array((150, 100_000))])
    sparse_model, dense_model = (SupportVectorClustering(gamma=0.1).fit(rows) for rows in (wide, X))
    assert sparse_model.n_clusters_ == 3
    assert_array_equal(sparse_model.labels_, dense_model.labels_)
