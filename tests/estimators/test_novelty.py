"""OneClassSVM and SVDD."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxsvm import SVDD, OneClassSVM
from samples import make_blobs


@pytest.mark.parametrize("kernel", ["linear", lambda A, B: A @ B.T])
def test_linear_svdd_finds_the_smallest_enclosing_circle(kernel, solver):
    X = np.r_[[[-3, 0], [3, 0]], 0.4 * make_blobs(50, separation=0)[0]] + 7
    model = SVDD(kernel=kernel, nu=1e-3, solver=solver).fit(X)
    assert model.radius_ == pytest.approx(3, rel=1e-3)
    assert_allclose(model.score_samples(X), -((X - 7) ** 2).sum(axis=1), atol=2e-2)
    assert (model.predict(X) == 1).all()


def test_svdd_matches_one_class_svm_with_rbf():
    X, X_test = make_blobs(100)[0], make_blobs(100, seed=1)[0]
    svdd, one_class = SVDD(nu=0.2).fit(X), OneClassSVM(nu=0.2).fit(X)
    assert_allclose(
        svdd.decision_function(X_test), one_class.decision_function(X_test) / 10, atol=1e-8
    )


@pytest.mark.parametrize("estimator", [OneClassSVM, SVDD])
@pytest.mark.parametrize("nu", [1e-6, 0.01, 0.5, 1])
@pytest.mark.parametrize(
    "X", [make_blobs(300, 3, separation=0)[0], make_blobs(4500, 3)[0], np.ones((10, 2))], ids=len
)
def test_at_most_nu_of_the_rows_are_outliers(X, nu, estimator, solver):
    model = estimator(nu=nu, solver=solver).fit(X)
    assert model.converged_
    assert np.isfinite(model.offset_).all()
    assert (model.predict(X) == -1).mean() <= (nu if np.ptp(X) else 0)
