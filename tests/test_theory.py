"""Slacks, and the leave-one-out bounds against brute force."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from jaxsvm import SVC, SVDD, SVR, NuSVC, NuSVR, OneClassSVM, kernels
from jaxsvm.theory import leave_one_out_bounds, margins
from samples import make_blobs, make_sequences, seeds

MODELS = [
    SVC(gamma=0.3),
    SVC(gamma=0.3, C=0.01),
    SVC(kernel="linear", C=100),
    SVC(gamma=0.3, multiclass="ovr"),
    SVC(gamma=1, C=np.inf),
    SVC(gamma=0.1, loss="squared_hinge", C=3),
]
X, Y = make_blobs(60, separation=1.2)


@given(seeds, st.sampled_from([1.0, 3.0, 6.0]), st.integers(2, 3))
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_the_bounds_hold_against_brute_force(model, seed, separation, class_count):
    A, y = make_blobs(18, 2, class_count, separation, seed)
    is_misclassified = cross_val_predict(model, A, y, cv=LeaveOneOut()) != y
    bounds = leave_one_out_bounds(model.fit(A, y), A, y)
    assert is_misclassified.mean() <= bounds.support_vector
    if bounds.support_vector == len(model.support_) / len(y):
        assert set(np.flatnonzero(is_misclassified)) <= set(model.support_)
    assert (bounds.radius_margin is None) == (model.loss == "hinge" and np.inf > model.C)
    assert is_misclassified.mean() <= (bounds.radius_margin or np.inf)


def test_a_wide_margin_gives_a_tight_bound_for_any_input_type():
    A, y = make_blobs(200, separation=12)
    model = SVC(gamma=0.005, C=np.inf).fit(A, y)
    bounds = leave_one_out_bounds(model, A, y)
    assert bounds.radius_margin < 0.2
    assert_allclose(bounds.radius_margin, 4 * (bounds.radius / model.margin_) ** 2 / 200, 1e-6)
    for kernel, rows in (("precomputed", rbf_kernel(A, gamma=0.005)), ("rbf", csr_array(A))):
        other = leave_one_out_bounds(model.set_params(kernel=kernel).fit(rows, y), rows, y)
        assert_allclose(other.radius_margin, bounds.radius_margin, 1e-5)


def test_unmet_conditions_are_reported():
    bounds = leave_one_out_bounds(SVC(kernel="sigmoid").fit(X, Y), X, Y)
    assert bounds.support_vector is None
    assert "semi-definite" in bounds.unmet[0]
    singleton_labels = np.r_[2, Y[1:]]
    assert (
        "one row"
        in leave_one_out_bounds(SVC().fit(X, singleton_labels), X, singleton_labels).unmet[0]
    )
    with pytest.raises(TypeError, match="for an SVC"):
        leave_one_out_bounds(NuSVC().fit(X, Y), X, Y)


def test_slacks_give_the_primal_objective(solver):
    model = SVC(C=2, solver=solver).fit(X, Y)
    result, alpha = margins(model, X, Y), abs(model.dual_coef_[0])
    dual = alpha.sum() - model.margin_**-2 / 2
    assert_allclose(model.margin_**-2 / 2 + 2 * result.slack.sum(), dual, 1e-3)
    assert_array_equal(result.on_margin[model.support_], alpha < 2)
    assert_array_equal(result.inside_margin[model.support_], alpha == 2)
    assert_array_equal(result.misclassified, model.predict(X) != Y)


@pytest.mark.parametrize("model", [SVR(), NuSVR(), OneClassSVM(nu=0.2), SVDD(nu=0.2)], ids=repr)
def test_rows_beyond_the_margin_are_those_at_their_bounds(model):
    targets = np.sin(3 * X[:, 0])
    result, magnitudes = margins(model.fit(X, targets), X, targets), abs(model.dual_coef_[0])
    assert_array_equal(
        result.inside_margin[model.support_], np.isclose(magnitudes, magnitudes.max())
    )
    assert result.on_margin.any()
    assert result.slack[result.on_margin].max() < 1e-6


def test_each_pair_has_a_column():
    A, y = make_blobs(60, class_count=3, separation=1)
    result = margins(SVC(gamma=1).fit(A, y), A, y)
    pair = margins(SVC(gamma=1).fit(A[y != 1], y[y != 1]), A[y != 1], y[y != 1])
    assert_allclose(result.slack[y != 1, 1], pair.slack, atol=1e-6)
    assert not (result.slack + result.on_margin)[y == 1, 1].any()


def test_margins_require_the_training_rows():
    texts, y = make_sequences(20)
    assert margins(SVC(kernel=kernels.Spectrum()).fit(texts, y), texts, y).slack.shape == (20,)
    for rows in (X[1:], X[::-1]):
        with pytest.raises(ValueError, match="training rows"):
            margins(SVC().fit(X, Y), rows, Y)
