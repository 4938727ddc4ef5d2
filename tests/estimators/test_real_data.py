"""Exact solutions and published accuracies on real data."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_digits, load_svmlight_file
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import MinMaxScaler, scale

from jaxsvm import SVC
from jaxsvm.kernels import Spectrum, WeightedDegree
from public_data import compute_break_even, load_dataset, load_movies, load_reuters, load_texts
from reference import solve_qp


def assert_matches_interior_point(X, y, C):
    distinct = np.sort(np.unique(X, axis=0, return_index=True)[1])
    X, signs = X[distinct], np.where(y[distinct] == y.max(), 1.0, -1.0)
    model = SVC(C=C).fit(X, signs)
    qp = SimpleNamespace(
        linear=-signs,
        lower=np.minimum(C * signs, 0),
        upper=np.maximum(C * signs, 0),
        groups=np.ones((1, len(X))),
        totals=np.zeros(1),
    )
    expected = solve_qp(rbf_kernel(X, gamma=model.gamma_), qp)
    # An interior point is never exactly on a bound.
    assert_array_equal(np.sort(model.support_), np.flatnonzero(abs(expected) > 1e-6 * C))
    assert_allclose(model.dual_coef_[0], expected[model.support_], rtol=0, atol=1e-6 * C)
    assert model.kkt_violation_ <= 1e-9


@pytest.mark.parametrize("C", [1, 100])
def test_exact_support_on_bundled_sets(C):
    X, y = load_breast_cancer(return_X_y=True)
    assert_matches_interior_point(scale(X), y, C)
    X, y = load_digits(return_X_y=True)
    assert_matches_interior_point(X[:600], y[:600] % 2, C)


def read_libsvm(path):
    X, y = load_svmlight_file(path)
    return X.toarray(), y


@pytest.mark.parametrize("C", [0.1, 1, 100])
def test_exact_support_on_heart_scale(data_directory, C):
    assert_matches_interior_point(*read_libsvm(data_directory / "heart_scale"), C)


@pytest.mark.parametrize("name", ["spam", "a9a", "ijcnn1", "cod_rna"])
def test_exact_support_on_samples_of_larger_sets(data_directory, name):
    data = load_dataset(name, data_directory).standardise_features()
    assert_matches_interior_point(data.X[:800], data.y[:800], 10)


@pytest.mark.parametrize(
    ("should_scale", "C", "gamma", "published_count"),
    [(False, 1, 0.25, 2677), (True, 1, 0.25, 3846), (True, 2, 2, 3875)],
)
def test_svmguide1(data_directory, should_scale, C, gamma, published_count):
    """Hsu, Chang and Lin, "A Practical Guide to Support Vector Classification"."""
    (X, y), (X_test, y_test) = (
        read_libsvm(data_directory / name) for name in ("svmguide1", "svmguide1.t")
    )
    if should_scale:
        scaler = MinMaxScaler((-1, 1)).fit(X)
        X, X_test = scaler.transform(X), scaler.transform(X_test)
    correct_count = (SVC(C=C, gamma=gamma).fit(X, y).predict(X_test) == y_test).sum()
    assert abs(correct_count - published_count) <= 2


def test_reuters(data_directory):
    data = load_reuters(data_directory)
    model = SVC(kernel="linear", multiclass="ovr").fit(data.X, data.y)
    assert data.y.shape == (9603, 90)
    assert model.converged_
    assert compute_break_even(data.y_test, model.decision_function(data.X_test)) > 0.87


@pytest.mark.parametrize(
    ("name", "kernel", "C", "min_accuracy"),
    [("sms_spam", Spectrum(), 10, 0.985), ("splice", WeightedDegree(), 1, 0.95)],
)
def test_raw_strings(data_directory, name, kernel, C, min_accuracy):
    data = load_texts(name, data_directory)
    assert (
        SVC(kernel=kernel, C=C).fit(data.X, data.y).score(data.X_test, data.y_test) >= min_accuracy
    )


def test_movie_reviews(data_directory):
    data = load_movies(data_directory)
    assert SVC(kernel="linear").fit(data.X, data.y).score(data.X_test, data.y_test) >= 0.85
