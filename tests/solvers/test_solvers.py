"""The solvers on dual problems without an estimator, against Clarabel."""

import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxsvm.gram.dense import DenseGram
from jaxsvm.kernels import RBF
from jaxsvm.problem.qp import DualQP, State
from jaxsvm.solvers.active_set import compute_newton_step
from jaxsvm.solvers.blocks import HOST_BLOCKS, solve_by_blocks
from jaxsvm.solvers.projected_gradient import solve_by_projected_gradient
from jaxsvm.solvers.projection import project_feasible
from jaxsvm.solvers.smo import solve_by_smo
from reference import solve_qp
from samples import seeds

group_counts = st.sampled_from([1, 2])
solve_with_gradient_steps = jax.jit(solve_by_projected_gradient)


@jax.jit
def solve_with_smo(K, *arguments):
    return solve_by_smo(DenseGram(K), *arguments)


@jax.jit
def solve_with_blocks(K, *arguments):
    return solve_by_blocks(DenseGram(K), *arguments, HOST_BLOCKS._replace(gradient_step_limit=8))


def project_in_float64(qp, point):
    with jax.enable_x64(True):
        return jax.device_get(jax.jit(project_feasible)(qp, point))


@pytest.mark.skipif(sys.platform != "linux", reason="maps a sparse file of 17 GB")
def test_offsets_into_a_matrix_of_over_65536_rows_do_not_overflow(tmp_path):
    size, last_indices = 65536 + 256, np.arange(65536 + 254, 65536 + 256)
    K = np.memmap(tmp_path / "matrix", np.float32, "w+", shape=(size, size))
    K[last_indices, last_indices] = 1
    signs = np.zeros(size, np.float32)
    signs[last_indices] = 1, -1
    qp = DualQP(
        -signs,
        np.minimum(9 * signs, 0),
        np.maximum(9 * signs, 0),
        np.ones((1, size), bool),
        signs[:1],
    )
    with jax.default_device(jax.devices("cpu")[0]):
        state, _ = jax.jit(solve_by_blocks)(
            DenseGram(np.asarray(K)), qp, qp.get_zero_state(), 1e-3, 64
        )
    assert_allclose(np.asarray(state.beta)[last_indices], [1, -1])


def make_random_problem(seed, size, group_count):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(size, 4))
    lower, upper = rng.uniform(0, 2, (2, size)) * (rng.random((2, size)) < 0.7)
    members = np.arange(size) % group_count == np.arange(group_count)[:, None]
    qp = DualQP(rng.normal(size=size), -lower, upper, members, np.zeros(group_count))
    return RBF(0.5).block(X, X), qp


def assert_feasible(qp, beta):
    assert ((qp.lower <= beta) & (beta <= qp.upper)).all()
    assert_allclose(qp.groups @ beta, qp.totals, atol=1e-9)


@given(seeds, group_counts, st.sampled_from([1e-3, 1, 1e3]), st.booleans())
def test_projection_is_the_nearest_feasible_point(seed, group_count, scale, is_unbounded):
    _, qp = make_random_problem(seed, 40, group_count)
    qp = replace(qp, totals=0.3 * (qp.groups @ qp.upper))
    if is_unbounded:
        qp = replace(qp, upper=np.where(qp.upper > 0, np.inf, 0))
    point = scale * qp.linear
    beta, is_feasible = project_in_float64(qp, point)
    assert is_feasible
    assert_feasible(qp, beta)
    assert_allclose(beta, solve_qp(np.eye(40), replace(qp, linear=-point)), atol=1e-5)


def test_projection_reports_an_unreachable_total():
    _, qp = make_random_problem(0, 10, 1)
    assert not project_in_float64(replace(qp, totals=np.array([qp.upper.sum() + 1])), np.zeros(10))[
        1
    ]


def compute_objective(K, qp, beta):
    return beta @ K @ beta / 2 + qp.linear @ beta


@pytest.mark.parametrize("group_count", [1, 2])
@pytest.mark.parametrize(
    "solve",
    [solve_with_smo, solve_with_blocks, solve_with_gradient_steps],
    ids=["smo", "blocks", "gradient steps"],
)
def test_solvers_reach_the_optimum(solve, group_count):
    K, qp = make_random_problem(1, 512, group_count)
    with jax.enable_x64(True):
        state, iteration_count = solve(
            K, qp, qp.get_zero_state(), np.float64(1e-5), np.int32(100_000)
        )
    beta, gradient = map(np.asarray, state)
    assert iteration_count < 100_000
    assert_feasible(qp, beta)
    assert_allclose(gradient, K @ beta + qp.linear, atol=1e-9)
    suboptimality = compute_objective(K, qp, beta) - compute_objective(K, qp, solve_qp(K, qp))
    assert -1e-7 < suboptimality <= qp.compute_duality_gap(State(beta, gradient)) + 1e-7 < 1e-2


@pytest.mark.parametrize("use_smo", [True, False])
def test_solvers_stop_at_max_iter_and_resume(use_smo):
    K, qp = make_random_problem(2, 512, 1)
    solve, objectives, state = (
        solve_with_smo if use_smo else solve_with_blocks,
        [0.0],
        qp.get_zero_state(),
    )
    for _ in range(3):
        with jax.enable_x64(True):
            state, iteration_count = solve(K, qp, state, np.float64(1e-5), np.int32(3))
        assert iteration_count == 3
        objectives.append(compute_objective(K, qp, np.asarray(state.beta)))
    assert (np.diff(objectives) < 0).all()


@given(seeds, group_counts, st.sampled_from(["positive definite", "singular", "indefinite"]))
def test_newton_steps_are_feasible_and_decrease_the_objective(seed, group_count, kind):
    K, qp = make_random_problem(seed, 30, group_count)
    qp = replace(qp, lower=qp.lower - 0.1, upper=qp.upper + 0.1)
    K = {"positive definite": K, "singular": K[:, :2] @ K[:2], "indefinite": K - 0.5 * np.eye(30)}[
        kind
    ]
    step = qp.add_step(np.zeros(30), compute_newton_step(K, qp, 30))
    assert_feasible(qp, step)
    assert compute_objective(K, qp, step) < 0
