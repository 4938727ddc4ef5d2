"""The SVM formulations, against LIBSVM, their definitions and an interior-point solver."""

from types import SimpleNamespace

import numpy as np
import pytest
import sklearn.svm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel

import jaxsvm
from jaxsvm import SVC, NuSVC
from optimality import compute_kkt_violation
from reference import solve_qp
from samples import compute_outputs, make_blobs, make_wide_blobs

ESTIMATOR_NAMES = ["NuSVC", "SVR", "NuSVR", "OneClassSVM"]


def make_targets(name, X, y):
    return X, np.sin(X[:, 0]) + 0.5 * y if "SVR" in name else y


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_nu_regression_and_one_class_formulations_match_libsvm(name, solver):
    X, y = make_targets(name, *make_blobs(150, 3, 3, 1))
    actual = getattr(jaxsvm, name)(solver=solver, tol=1e-6).fit(X, y)
    expected = getattr(sklearn.svm, name)(tol=1e-7).fit(X, y)
    assert_allclose(compute_outputs(actual, X), compute_outputs(expected, X), atol=2e-4)
    assert_array_equal(actual.support_, expected.support_)
    assert_allclose(actual.dual_coef_, expected.dual_coef_, atol=1e-2)
    assert 0 <= actual.duality_gap_ < 1e-3


@pytest.mark.parametrize(
    "data", [make_blobs(5000, 4, separation=1), make_wide_blobs(4000, 200)], ids=["narrow", "wide"]
)
@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_large_fits_are_optimal(name, data):
    X, y = make_targets(name, *data)
    model = getattr(jaxsvm, name)().fit(X, y)
    assert model.converged_
    assert compute_kkt_violation(model, X, y) <= 1.5e-3


def test_squared_hinge_matches_an_interior_point_solver(solver):
    X, y = make_blobs(100, separation=1)
    X[1], signs = X[3], 2.0 * y - 1
    model = SVC(C=3, gamma=1, loss="squared_hinge", solver=solver).fit(X, y)
    bounds = {"lower": np.where(y, 0, -np.inf), "upper": np.where(y, np.inf, 0)}
    qp = SimpleNamespace(linear=-signs, groups=np.ones((1, 100)), totals=np.zeros(1), **bounds)
    K, beta = rbf_kernel(X, gamma=1), np.zeros(100)
    beta[model.support_] = model.dual_coef_[0]
    assert_allclose(beta, solve_qp(K + np.eye(100) / 6, qp), atol=1e-5 if solver == "smo" else 1e-2)
    norm, slacks = beta @ K @ beta, np.maximum(1 - signs * model.decision_function(X), 0)
    gap = norm + 3 * slacks @ slacks - abs(beta).sum() + beta @ beta / 12
    assert model.duality_gap_ == pytest.approx(gap, abs=1e-4)
    assert model.margin_ == pytest.approx(norm**-0.5, rel=1e-4)


@pytest.mark.parametrize("row_count", [60, 5000])
def test_infinite_c_gives_the_maximal_margin(row_count, solver):
    X, y = make_blobs(row_count, separation=7)
    model = SVC(C=np.inf, kernel="linear", solver=solver).fit(X, y)
    distances = (2 * y - 1) * model.decision_function(X) / np.linalg.norm(model.coef_)
    assert_allclose([distances[y == c].min() for c in (0, 1)], model.margin_, rtol=2e-3)
    reference = sklearn.svm.SVC(C=1e4, kernel="linear", tol=1e-8).fit(X, y)
    assert_allclose(model.coef_, reference.coef_, rtol=5e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_degenerate_nu_is_rejected_within_max_iter(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(5000, 2))
    labels = rows[:, 0] + np.sin(2 * rows[:, 1]) + 3 * rng.normal(size=5000) > 0
    with pytest.raises(ValueError, match="margin is zero"):
        NuSVC(max_iter=100_000).fit(rows, labels)


def test_an_infeasible_nu_is_rejected():
    with pytest.raises(ValueError, match=r"largest feasible nu is 0\.2\."):
        NuSVC().fit(make_blobs(100)[0], np.arange(100) < 10)
    assert NuSVC(nu=0.2).fit(make_blobs(100)[0], np.arange(100) % 10 == 1).converged_


@pytest.mark.parametrize("row_count", [200, 4500])
def test_a_degenerate_nu_is_rejected_or_its_pair_abstains(row_count, solver):
    X, y = make_blobs(row_count, separation=1.5)
    model = NuSVC(kernel="linear", nu=0.05, solver=solver, decision_function_shape="ovo")
    with pytest.raises(ValueError, match="margin is zero"):
        model.fit(X, y)
    X, y = np.r_[X, X[: row_count // 2] + 20], np.r_[y, [2] * (row_count // 2)]
    with pytest.warns(ConvergenceWarning, match="0 against 1.*abstain"):
        model.fit(X, y)
    assert not model.decision_function(X)[:, 0].any()
    assert_array_equal(model.predict(X) == 2, y == 2)
