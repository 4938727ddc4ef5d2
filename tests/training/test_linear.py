"""Linear-kernel fits solve the same dual problem as fits with any other kernel."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import jaxsvm
from jaxsvm import SVC, SVDD, SVR, NuSVC, NuSVR, OneClassSVM
from optimality import compute_kkt_violation
from samples import (
    append_empty_columns,
    compute_outputs,
    make_blobs,
    make_interaction_data,
    make_word_counts,
    seeds,
)

MODELS = [SVC(), NuSVC(nu=0.7), SVR(), NuSVR(), OneClassSVM(nu=0.3)]


@pytest.mark.parametrize(
    "data",
    [make_blobs(20_000, 8, separation=0.5), make_word_counts(6000, 900)],
    ids=["dense", "sparse"],
)
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_every_formulation_is_optimal(model, data):
    X, y = data
    X = X if sparse.issparse(X) else X + 3
    y = y + np.random.default_rng(0).normal(size=len(y)) if "R" in type(model).__name__ else y
    weights = np.random.default_rng(1).uniform(0.5, 2, len(y))
    model = clone(model).set_params(kernel="linear").fit(X, y, weights)
    assert model.converged_
    assert compute_kkt_violation(model, X, y, weights) <= 1.5e-3
    decisions = sparse.csr_array(X @ model.coef_.T).toarray()[:, 0] + model.intercept_
    assert_allclose(compute_outputs(model, X), decisions, atol=1e-6)


@pytest.mark.parametrize(
    "model",
    [SVC(loss="squared_hinge"), SVC(multiclass="ovr"), SVC(probability=True), SVDD(nu=0.1)],
    ids=repr,
)
def test_the_default_solver_matches_smo(model):
    X, y = make_blobs(2100, 5, class_count=3, separation=1)
    actual, expected = (clone(model).set_params(kernel="linear", solver=s) for s in ("auto", "smo"))
    assert_allclose(
        compute_outputs(actual.fit(X, y), X), compute_outputs(expected.fit(X, y), X), atol=1e-2
    )
    if hasattr(actual, "predict_proba"):
        assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-2)


@given(
    seed=seeds,
    C=st.sampled_from([1e-4, 1, 1e3]),
    scale=st.sampled_from([1e-3, 1, 1e3]),
    shift=st.sampled_from([0, 100]),
    separation=st.sampled_from([0, 1, 8]),
    minority_period=st.sampled_from([2, 200]),
)
def test_any_scale_offset_and_class_balance_is_optimal(
    seed, C, scale, shift, separation, minority_period
):
    y = np.arange(4000) % minority_period == 1
    X = (make_blobs(4000, 4, separation=0, seed=seed)[0] + separation * y[:, None]) * [
        1,
        1,
        1,
        scale,
    ] + shift
    model = SVC(kernel="linear", C=C).fit(X, y)
    assert model.converged_
    assert compute_kkt_violation(model, X - X.mean(axis=0), y) <= 1.5e-3


def test_the_intercept_is_not_penalized():
    X, y = make_blobs(5000, 3, separation=1)
    unshifted, shifted = (SVC(kernel="linear", C=0.01).fit(X + shift, y) for shift in (0, 1000))
    assert_allclose(shifted.coef_, unshifted.coef_, atol=1e-3)
    assert_allclose(shifted.decision_function(X + 1000), unshifted.decision_function(X), atol=5e-3)


def test_hard_margin():
    X, y = make_blobs(5000, 3, separation=9)
    model = SVC(kernel="linear", C=np.inf).fit(X, y)
    assert_allclose(((2 * y - 1) * model.decision_function(X)).min(), 1, atol=2e-3)
    with pytest.raises(ValueError, match="not separable"):
        model.fit(*make_blobs(5000, 3, separation=1))


def test_an_early_stop_is_feasible_and_a_warm_start_resumes_it():
    X, y = make_blobs(5000, 6, separation=0.7)
    with pytest.warns(ConvergenceWarning, match="max_iter=3"):
        model = SVC(kernel="linear", max_iter=3, warm_start=True).fit(X, y)
    assert_allclose(compute_kkt_violation(model, X, y), model.kkt_violation_, rtol=1e-3)
    assert model.set_params(max_iter=-1).fit(X, y).converged_
    assert model.fit(X, y).n_iter_[0] <= 2


@pytest.mark.parametrize(("row_count", "offset"), [(500, 1e7), (3000, 1e7), (3000, 1.7e9)])
@pytest.mark.parametrize("storage", [np.asarray, append_empty_columns])
@pytest.mark.parametrize("estimator", [SVC(), SVC(rank=5), NuSVC(nu=0.7), SVR(), SVDD()], ids=repr)
def test_a_linear_model_ignores_an_offset(estimator, storage, row_count, offset, tmp_path):
    X, signal, _ = make_interaction_data(row_count)
    y, shifted = 1.0 * (signal > 0), storage(X + offset * np.eye(5)[4])
    expected = compute_outputs(clone(estimator).set_params(kernel="linear").fit(X, y), X)
    model = clone(estimator).set_params(kernel="linear").fit(shifted, y)
    jaxsvm.save(model, tmp_path / "model")
    for each in (model, jaxsvm.load(tmp_path / "model")):
        assert_allclose(compute_outputs(each, shifted), expected, atol=1e-2)
