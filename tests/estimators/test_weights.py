"""Sample weights and class weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxsvm import SVC, NuSVC
from samples import make_blobs


def test_zero_weights_equal_removed_rows(solver):
    X, y = make_blobs()
    K, model = X @ X.T, SVC(kernel="precomputed", solver=solver, tol=1e-8)
    expected = model.fit(K[11:, 11:], y[11:]).decision_function(K[:, 11:])
    expected_support = model.support_ + 11
    assert_allclose(model.fit(K, y, np.arange(60) >= 11).decision_function(K), expected, atol=1e-6)
    assert_array_equal(model.support_, expected_support)


@pytest.mark.parametrize("options", [{}, {"probability": True}, {"multiclass": "ovr"}], ids=str)
@pytest.mark.parametrize("estimator", [SVC, NuSVC])
@pytest.mark.parametrize("row_count", [60, 4500])
def test_a_class_with_zero_weight_is_never_predicted(row_count, estimator, options, solver):
    X, y = make_blobs(row_count, class_count=3, separation=6)
    model = estimator(solver=solver, class_weight="balanced", **options).fit(X, y, y != 0)
    assert_array_equal(model.classes_, [0, 1, 2])
    assert (model.predict(X) != 0).all()
    assert (model.predict(X) == y)[y != 0].mean() > 0.999
    with pytest.raises(ValueError, match=r"same class|infeasible"):
        model.fit(X, y, y == 0)


def test_gamma_and_class_weights_use_the_sample_weights(solver):
    X, y = make_blobs()
    X[0], weights = 1e4, np.r_[0.0, np.ones(59)]
    weighted = SVC(class_weight="balanced", solver=solver).fit(X, y, weights)
    expected = SVC(class_weight="balanced", solver=solver).fit(X[1:], y[1:])
    assert weighted.gamma_ == pytest.approx(1 / (2 * X[1:].var()))
    assert_allclose(weighted.class_weight_, [59 / 58, 59 / 60])
    assert_allclose(weighted.decision_function(X), expected.decision_function(X), atol=1e-9)
    with pytest.raises(ValueError, match="NaN"):
        weighted.fit(X, y, weights * np.nan)


def test_nu_class_weights_equal_sample_weights(solver):
    X, y = make_blobs(separation=1)
    by_class = NuSVC(class_weight={0: 2}, solver=solver).fit(X, y)
    by_row = NuSVC(solver=solver).fit(X, y, 2.0 - y)
    assert_array_equal(by_class.decision_function(X), by_row.decision_function(X))
