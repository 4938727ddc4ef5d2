"""Regression targets: their scale, outliers and missing values."""

import numpy as np
import pytest
import sklearn.svm
from numpy.testing import assert_allclose, assert_array_equal

import jaxsvm
from jaxsvm import SVR, SVRCV, NuSVR
from public_data import load_dataset
from samples import make_blobs, make_interaction_data


def test_regression_with_infinite_c():
    X, y = make_blobs(40, 1)
    assert_allclose(jaxsvm.SVR(C=np.inf, kernel="linear", epsilon=0).fit(X, 3 * X[:, 0]).coef_, 3)
    with pytest.raises(ValueError, match="finite C"):
        jaxsvm.SVR(C=np.inf, kernel="linear").fit(X, y)


@pytest.mark.parametrize("model", [SVR(), NuSVR(), SVRCV()], ids=repr)
def test_a_missing_target_is_reported(model):
    X, signal, _ = make_interaction_data(150)
    with pytest.raises(ValueError, match="Input y contains NaN"):
        model.fit(X, [None, *signal[1:]])


@pytest.mark.parametrize("row_count", [60, 4500])
def test_tiny_targets(row_count, solver):
    X = np.linspace(0, 6, row_count)[:, None]
    y = 1e-4 * np.sin(X[:, 0])
    assert abs(SVR(C=1e-3, epsilon=1e-6, solver=solver).fit(X, y).predict(X) - y).max() < 1.2e-6


def test_large_targets_match_rescaled_targets(data_directory):
    data = load_dataset("housing", data_directory).standardise_features()
    X, y = data.X[:3000], data.y[:3000].astype(float)
    unscaled, scaled = SVR(C=1e5, epsilon=1e4).fit(X, y), SVR(C=1, epsilon=0.1).fit(X, y / 1e5)
    assert_allclose(unscaled.predict(X) / 1e5, scaled.predict(X), atol=1e-2)


@pytest.mark.parametrize("estimator", [SVR, NuSVR])
@pytest.mark.parametrize("row_count", [60, 4500])
def test_constant_targets(row_count, estimator, solver):
    X = make_blobs(row_count)[0]
    model = estimator(solver=solver).fit(X, np.full(row_count, 3.5))
    assert len(model.support_) == 0
    assert_array_equal(model.predict(X), 3.5)


@pytest.mark.parametrize("estimator", ["SVR", "NuSVR"])
def test_one_outlying_target_does_not_loosen_tol(estimator):
    X, signal, _ = make_interaction_data(2200)
    y = np.where(signal > 0.5, signal, 0)
    y[0] = 1e7
    actual, expected = (getattr(each, estimator)(gamma=0.2) for each in (jaxsvm, sklearn.svm))
    assert_allclose(actual.fit(X, y).predict(X), expected.fit(X, y).predict(X), atol=1e-2)
