"""Ill-conditioned, badly scaled, degenerate and indefinite problems."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel

from fuzz_cases import draw_case
from jaxsvm import SVC, NuSVC
from optimality import build_reference_kernel, compute_kkt_violation
from reference import compute_rbf
from samples import append_empty_columns, make_blobs, make_interaction_data


def test_a_degenerate_linear_problem_converges_to_tol():
    case = draw_case(4, 117)
    model = SVC(kernel="linear", C=0.05).fit(case.X, case.y, case.weights)
    assert model.converged_
    assert model.n_iter_ < 1e6


def test_a_problem_beyond_float64_precision_stalls_before_max_iter():
    case = draw_case(307265, 966)
    with pytest.warns(ConvergenceWarning, match="precision"):
        model = SVC(kernel="linear", C=10, max_iter=2_000_000).fit(case.X, case.y)
    assert model.n_iter_.max() < 2_000_000


@pytest.mark.parametrize("row_count", [150, 2500])
def test_an_unbounded_squared_hinge_reports_the_indefinite_kernel(row_count):
    data, signal, _ = make_interaction_data(row_count)
    with pytest.raises(ValueError, match="indefinite"):
        SVC(kernel="sigmoid", loss="squared_hinge", C=10).fit(data, signal > 0)


@pytest.mark.parametrize("row_count", [60, 4500])
def test_unscaled_features(row_count, solver):
    X, y = make_blobs(row_count, separation=0.5)
    X = X * [1, 1e4]
    assert compute_kkt_violation(SVC(kernel="linear", solver=solver).fit(X, y), X, y) <= 1e-3


def test_unscaled_features_with_a_hard_margin(solver):
    X = np.array([[30, 56000, 16], [50, 60000, 12], [16, 2000, 11], [35, 30000, 12]], float)
    y = np.array([1, -1, 1, -1])
    assert (
        compute_kkt_violation(SVC(kernel="linear", C=np.inf, solver=solver).fit(X, y), X, y) <= 2e-3
    )


@pytest.mark.parametrize("row_count", [40, 2500])
def test_an_off_center_polynomial_is_optimal_or_warns(row_count, solver):
    X, y = make_blobs(row_count, 1, separation=0.5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = SVC(kernel="poly", degree=4, gamma=1, solver=solver).fit(X + 30, y)
    assert [("scaling" in str(w.message)) for w in caught] == [True] * (not model.converged_)
    assert not model.converged_ or compute_kkt_violation(model, X + 30, y) < 1e-2


@pytest.mark.parametrize(
    "data", [([[0], [1], [2], [3]], [0, 1, 0, 1]), make_blobs(4500)], ids=["4", "4500"]
)
def test_inseparable_data_is_rejected_with_infinite_c(data, solver):
    with pytest.raises(ValueError, match=r"not separable.*finite C"):
        SVC(kernel="linear", C=np.inf, solver=solver).fit(*data)


def test_overflow_gives_an_optimal_model_or_reports_the_cause(solver):
    X, y = make_blobs(20)
    model = SVC(kernel="poly", degree=40, gamma=1, solver=solver)
    with pytest.raises(ValueError, match="degree or gamma"):
        model.fit(1e4 * X, y)
    try:
        model.fit(10 * X, y)
    except ValueError as error:
        assert "degree or gamma" in str(error)  # noqa: PT017
    else:
        assert compute_kkt_violation(model, 10 * X, y) <= 1e-3


def test_large_c_and_small_gamma(solver):
    X, y = make_blobs(200, 5, separation=0.5)
    model = SVC(C=1e5, gamma=1e-3, solver=solver).fit(X, y)
    assert compute_kkt_violation(model, X, y) <= 1e-3
    X_test = make_blobs(5000, 5)[0]
    expected = (
        build_reference_kernel(model)(X_test, model.support_vectors_) @ model.dual_coef_[0]
        + model.intercept_
    )
    assert_allclose(model.decision_function(X_test), expected, atol=1e-6)


@pytest.mark.parametrize("row_count", [60, 4500])
def test_rows_far_from_the_origin(row_count, solver):
    X, y = make_blobs(row_count)
    expected, actual = (SVC(solver=solver).fit(Z, y).decision_function(Z) for Z in (X, X + 1000))
    assert_allclose(expected, actual, atol=1e-7 if solver == "smo" else 1e-2)


@pytest.mark.parametrize("row_count", [60, 2500])
def test_indefinite_kernels_end_at_a_stationary_point(row_count, solver):
    X, y = make_blobs(row_count)

    def compute_similarity(A, B):
        return rbf_kernel(A, B, gamma=0.1) - rbf_kernel(A, B, gamma=3)

    for kernel, function in (("sigmoid", None), (compute_similarity, compute_similarity)):
        model = SVC(kernel=kernel, solver=solver).fit(X, y)
        assert compute_kkt_violation(model, X, y, kernel=function) <= 1e-3
        assert np.isnan(model.duality_gap_)


@pytest.mark.parametrize("seed", range(8))
def test_the_certificate_covers_a_second_group_of_distant_rows(seed):
    X, signal, rng = make_interaction_data(4000, seed=seed)
    X[:10, 4], X[100:160, 3] = rng.uniform(1e5, 1e6, 10), -999
    y = np.digitize(signal, [-1, 0, 1])
    model = SVC(gamma="auto").fit(X, y)
    assert compute_kkt_violation(model, X, y, kernel=compute_rbf) <= model.kkt_violation_ <= 1e-3


@pytest.mark.parametrize("row_count", [200, 2300])
@pytest.mark.parametrize("layout", ["alternating", "sparse offset", "function"])
def test_distances_that_cancel_in_float64_are_computed_from_differences(row_count, layout):
    X, signal, _ = make_interaction_data(row_count)
    X[:, 4] = X[:, 4] + 1.7e9 if layout == "sparse offset" else 1.7e9 * (np.arange(row_count) % 2)
    y, inputs = signal > 0, append_empty_columns(X) if layout == "sparse offset" else X
    kernel = (lambda a, b: jnp.exp(-0.2 * ((a - b) ** 2).sum())) if layout == "function" else "rbf"
    model = SVC(kernel=kernel, gamma=0.2).fit(inputs, y)
    assert compute_kkt_violation(model, X, y, kernel=compute_rbf) <= 1e-3
    expected = SVC(kernel="precomputed").fit(K := compute_rbf(X, X), y).decision_function(K)
    assert_allclose(model.decision_function(inputs), expected, atol=5e-3)
    assert_allclose(model.decision_function(inputs[:2]), expected[:2], atol=5e-3)


def test_forced_float32_is_overridden_where_rounding_dominates():
    X, signal, _ = make_interaction_data(2300)
    X[::5, 4] += 1e6
    model = NuSVC(gamma=0.2, dtype="float32", max_iter=10**6).fit(X, signal > 0)
    assert compute_kkt_violation(model, X, signal > 0, kernel=compute_rbf) <= 1e-3


def test_predict_agrees_with_decision_function_far_from_the_training_rows():
    X, signal, rng = make_interaction_data(5000)
    model = SVC(kernel="poly", degree=2, C=100).fit(X, signal > 0)
    # Bisection puts rows on the boundary, where rounding affects the sign on any processor.
    rows = 1e5 * rng.normal(size=(4000, 5))
    signs = model.decision_function(rows) > 0
    low, high = rows[~signs][:1000], rows[signs][:1000]
    for _ in range(22):
        positive = model.decision_function(middle := (low + high) / 2)[:, None] > 0
        low, high = np.where(positive, low, middle), np.where(positive, middle, high)
    rows = np.concatenate([low, high])
    expected = (model.gamma_ * rows @ model.support_vectors_.T) ** 2 @ model.dual_coef_[0]
    assert_array_equal(model.predict(rows), expected + model.intercept_ > 0)
    assert_array_equal(model.predict(rows), model.decision_function(rows) > 0)


def test_a_saturated_sigmoid_kernel_has_a_margin():
    X, y = make_blobs(120, 3, separation=1.5)
    X = 1e7 * (X - X.mean(axis=0))
    with pytest.warns(ConvergenceWarning, match="precision"):
        model = NuSVC(kernel="sigmoid", gamma=1, nu=0.7).fit(X, y)
    assert model.score(X, y) > 0.7
