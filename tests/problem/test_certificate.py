"""The optimality certificate, against a float64 gradient."""

import numpy as np
import pytest

from jaxsvm import SVC
from jaxsvm.gram.indexed import IndexedGram
from jaxsvm.gram.points import make_points
from jaxsvm.gram.tiled import TiledGram
from jaxsvm.kernels import RBF
from jaxsvm.problem.batch import Problem
from jaxsvm.problem.certificate import bound_gradient_error, certify_state
from jaxsvm.problem.formulations import pose_classification
from jaxsvm.problem.qp import State
from jaxsvm.runtime.devices import find_backend
from reference import compute_rbf
from samples import make_blobs


@pytest.mark.parametrize("drift", [0, 1e-4, 1e-2, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_certificate_is_independent_of_gradient_drift(drift, dtype):
    X, y = make_blobs(600, 3, separation=1)
    model, rows, beta = SVC(gamma=0.5).fit(X, y), np.arange(600), np.zeros(600)
    beta[model.support_] = 0.999 * model.dual_coef_[0]
    beta[abs(beta) > 0.998] = np.sign(beta[abs(beta) > 0.998])
    gram = TiledGram(RBF(0.5), make_points(RBF(0.5), X, rows, find_backend("cpu", dtype)))
    qp, beta = pose_classification(2.0 * y[None] - 1, np.ones((1, 600))), beta[None]
    problem = Problem(IndexedGram(gram, rows[None]), qp, np.ones(1))
    exact_state = State(beta, beta @ compute_rbf(X, X, 0.5) + qp.linear)
    noise = np.random.default_rng(0).normal(size=600)
    drifted_gradient = exact_state.gradient + drift * noise
    # The solver has stopped, so its own gradient shows no violation.
    multiplier = qp.estimate_multipliers(exact_state)
    is_violating = qp.compute_kkt_violations(beta, drifted_gradient - multiplier) > 0
    drifted_state = State(beta, np.where(is_violating, multiplier, drifted_gradient))
    claimed_error = bound_gradient_error(problem, drifted_state, total_variation=abs(beta))
    state, violation, bound, _ = certify_state(problem, drifted_state, 1e-3, claimed_error)
    assert violation == pytest.approx(qp.compute_violation(exact_state), abs=2e-5)
    assert qp.compute_violation(exact_state) <= bound <= violation + 1e-4
    expected_gap = qp.compute_duality_gap(exact_state)
    assert qp.compute_duality_gap(state) == pytest.approx(expected_gap, abs=1e-3)
