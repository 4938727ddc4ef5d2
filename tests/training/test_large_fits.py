"""Problems larger than one working set: shrinking, the kernel cache and precision."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_moons
from sklearn.exceptions import ConvergenceWarning

from jaxsvm import SVC, SVR, NuSVC, NuSVR, OneClassSVM
from optimality import build_reference_kernel, compute_kkt_violation
from samples import make_blobs, make_wide_blobs

MOONS = make_moons(5000, noise=0.3, random_state=0)
CATALOG = {
    "noisy": (make_blobs(6000, 4, separation=0.7), {}),
    "no shrinking": (make_blobs(6000, 4, separation=0.7), {"shrinking": False}),
    "separable": (make_blobs(6000, 4, separation=6), {"C": 1000}),
    "all at bounds": (make_blobs(5000, 4, separation=0.1), {"C": 1e-4}),
    "more free variables than a working set": (
        make_blobs(5000, 10, separation=0.3),
        {"gamma": 1, "C": 10},
    ),
    "ill-conditioned": (MOONS, {"C": 1e4, "gamma": 1}),
    "large C, small gamma": (make_blobs(3000, 5, separation=0.5), {"C": 1e5, "gamma": 1e-3}),
    "unscaled": (
        (make_blobs(3000, separation=0.5)[0] * [1, 1e3], make_blobs(3000)[1]),
        {"kernel": "linear"},
    ),
    "polynomial": (make_blobs(5000, 4, separation=1), {"kernel": "poly", "coef0": 1}),
    "skewed": ((make_blobs(6000)[0], np.arange(6000) < 7), {"class_weight": "balanced"}),
    "duplicate rows": (
        (np.round(make_blobs(20000, 4, separation=1)[0] * 2), make_blobs(20000)[1]),
        {"C": 10},
    ),
    "classes": (make_blobs(9000, 3, class_count=3, separation=1), {}),
    "cached": (make_wide_blobs(5000, 200), {}),
    "cached classes": (make_wide_blobs(6000, 200, class_count=3), {}),
    "cache too small": (make_wide_blobs(5000, 200), {"cache_size": 12}),
    "float64": (make_blobs(5000, 4, separation=1), {"dtype": "float64"}),
    "tight tolerance": (make_blobs(5000, 4, separation=1), {"tol": 1e-8}),
}


@pytest.mark.parametrize("model", [SVR(gamma=1), SVC(gamma=1, probability=True)], ids=repr)
def test_fits_with_many_free_variables_are_optimal(model):
    X, y = make_blobs(5000, 10, separation=0.3)
    assert compute_kkt_violation(model.fit(X, y), X, y) <= 1e-3


def test_many_free_variables_are_optimal_with_a_small_cache():
    X, y = make_blobs(5000, 10, separation=0.3)
    assert compute_kkt_violation(SVC(gamma=1, C=10, cache_size=30).fit(X, y), X, y) <= 1e-3


def test_wide_rows_that_mostly_become_support_vectors_are_optimal():
    X, y = make_wide_blobs(5000, 200)
    assert compute_kkt_violation(SVC(C=0.01).fit(X, y), X, y) <= 1e-3


def test_a_narrow_kernel_is_optimal():
    X, y = make_blobs(5000, 20, separation=0.3)
    model = SVC(gamma=1, C=10).fit(X, y)
    assert compute_kkt_violation(model, X, y) <= 1e-3


def test_cached_squared_hinge_coefficients_are_proportional_to_slacks():
    X, y = make_wide_blobs(3600, 200, class_count=1)[0], np.arange(3600) % 2
    model = SVC(loss="squared_hinge", probability=True).fit(X, y)
    slack = np.maximum(1 - (2 * y - 1) * model.decision_function(X), 0)
    assert_allclose(abs(model.dual_coef_[0]), 2 * slack[model.support_], atol=4e-3)


@pytest.mark.parametrize("model", [NuSVC(nu=0.4), OneClassSVM(nu=0.2)], ids=repr)
def test_weighted_nu_fits_are_optimal(model):
    X, y = make_blobs(9000, 6, separation=1)
    weights = np.random.default_rng(0).uniform(0.5, 2, 9000)
    assert compute_kkt_violation(model.fit(X, y, weights), X, y, weights) <= 1e-3


@pytest.mark.parametrize("name", CATALOG)
def test_the_certificate_holds_in_float64(name):
    (X, y), options = CATALOG[name]
    model = SVC(**options).fit(X, y)
    assert (model.solver_, model.converged_) == ("projected_gradient", True)
    violation = compute_kkt_violation(model, X, y)
    assert violation <= model.tol
    assert model.kkt_violation_ == pytest.approx(violation, abs=0.3 * model.tol)


@pytest.mark.parametrize("name", ["noisy", "ill-conditioned", "large C, small gamma", "cached"])
def test_predictions_match_float64(name):
    (X, y), options = CATALOG[name]
    model = SVC(**options).fit(X, y)
    expected = (
        build_reference_kernel(model)(X, model.support_vectors_) @ model.dual_coef_[0]
        + model.intercept_
    )
    assert_allclose(model.decision_function(X), expected, atol=model.tol)
    is_unambiguous = abs(expected) > model.tol
    assert_array_equal(model.predict(X)[is_unambiguous], expected[is_unambiguous] > 0)


def test_smo_is_exact_beyond_one_working_set():
    (X, y), _ = CATALOG["noisy"]
    assert compute_kkt_violation(SVC(solver="smo").fit(X, y), X, y) <= 1e-9


def test_forced_float32_reports_an_unreachable_tol():
    X, y = make_blobs(300, 5, separation=0.5)
    with pytest.warns(ConvergenceWarning):
        model = SVC(C=1e8, gamma=1e-4, dtype="float32", solver="projected_gradient").fit(X, y)
    assert not model.converged_
    assert model.kkt_violation_ == pytest.approx(compute_kkt_violation(model, X, y), rel=0.01)


@pytest.mark.parametrize("name", ["classes", "cached classes"])
def test_multithreaded_fits_are_deterministic(name):
    (X, y), options = CATALOG[name]
    first, second = (SVC(**options).fit(X, y) for _ in range(2))
    assert_array_equal(first.dual_coef_, second.dual_coef_)


@pytest.mark.parametrize("model", [SVC(C=10), NuSVR(), SVR(epsilon=0.3)], ids=repr)
def test_fits_with_a_numerically_low_rank_kernel_matrix_are_optimal(model):
    A, y = make_blobs(12_000, 2, separation=0.8)
    assert compute_kkt_violation(model.fit(A, y), A, y) <= 1e-3
