"""Solving a whole problem with static shapes, by the estimators' compiled solvers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsvm.gram.dense import DenseGram
from jaxsvm.problem.feasibility import apply_step
from jaxsvm.problem.qp import DeviceQP, DeviceState, State
from jaxsvm.problem.status import determine_status
from jaxsvm.runtime.arrays import round_up, use_default_settings
from jaxsvm.runtime.devices import find_backend
from jaxsvm.solvers.blocks import ACCELERATOR_BLOCKS, HOST_BLOCKS, solve_by_blocks
from jaxsvm.solvers.loop import HEADROOM, MAX_RETRIES, clip_tolerance, run_steps
from jaxsvm.solvers.smo import solve_by_smo

# Matrices of more variables than this, on a CPU and elsewhere, are solved in blocks.
_MAX_HOST_SMO_VARIABLES, _BLOCK_GRAIN = 2048, 256
# After each call of this many steps per variable, a solve ends if rounding errors in the gradient
# exceed that multiple of `tol`.
_STEPS_PER_VARIABLE, _MAX_ROUNDING_MULTIPLE = 200, 10


class TracedResult(NamedTuple):
    """A point, with its status and violation under a freshly computed gradient."""

    beta: jax.Array
    status: jax.Array
    violation: jax.Array
    iteration_count: jax.Array


def compute_state(gram: DenseGram, qp: DeviceQP, beta: jax.Array) -> DeviceState:
    """Pair β with its gradient."""
    return State(beta, qp.linear + gram.matvec(beta))


@jax.jit
@use_default_settings()
def solve_dual(
    gram: DenseGram, qp: DeviceQP, beta: jax.Array, tol: jax.Array, limit: jax.Array
) -> TracedResult:
    """Go from a feasible β to `tol`. It has no derivative."""
    gram, qp, beta, tol = lax.stop_gradient((gram, qp, beta, tol))
    solve, padded = _choose_solver(gram)
    magnitudes, dtype = jnp.abs(gram.matrix.diagonal()) ** 0.5, beta.dtype
    call_limit = _STEPS_PER_VARIABLE * max(len(beta), _BLOCK_GRAIN)

    def refine_solution(state: DeviceState, retry_count: jax.Array, remaining: jax.Array) -> Any:
        step_qp = qp.pose_step(state.beta, qp.compute_reduced_gradient(state))
        step_qp = step_qp.pad_variables(len(padded))
        call_tol = clip_tolerance(HEADROOM * tol, qp.compute_violation(state), dtype)
        limit = jnp.minimum(remaining, call_limit)
        solved, count = solve(padded, step_qp, step_qp.get_zero_state(), call_tol, limit)
        moved = apply_step(qp, state.beta, solved.beta[: len(beta)])
        error = magnitudes.max() * jnp.linalg.norm(magnitudes * gram.sum_copies(moved))
        is_resolved = jnp.finfo(dtype).eps * error <= _MAX_ROUNDING_MULTIPLE * tol
        retry_count += jnp.where(count < call_limit, 1, jnp.where(is_resolved, 0, 2 * MAX_RETRIES))
        return compute_state(gram, qp, moved), retry_count, count

    state = compute_state(gram, qp, beta)
    state, count = run_steps(
        refine_solution, qp, state, jnp.int32(-1), tol, limit, lambda n: n <= MAX_RETRIES
    )
    violation = jnp.where(jnp.isfinite(state.gradient).all(), qp.compute_violation(state), jnp.nan)
    status = determine_status(violation, tol, count >= limit, is_stalled=True)
    return TracedResult(state.beta, status, violation, count)


def _choose_solver(gram: DenseGram) -> tuple[Callable[..., Any], DenseGram]:
    """Return a compiled solver, and the matrix padded for it."""
    is_host, row_count = find_backend(None).is_host, len(gram.matrix)
    if len(gram) <= (_MAX_HOST_SMO_VARIABLES if is_host else _BLOCK_GRAIN * gram.copies):
        return solve_by_smo, gram
    size = round_up(row_count, _BLOCK_GRAIN)
    options = HOST_BLOCKS if is_host else ACCELERATOR_BLOCKS
    options = options._replace(size=min(options.size, 1 << size.bit_length() - 2))
    padded = replace(gram, matrix=jnp.pad(gram.matrix, (0, size - row_count)))
    return partial(solve_by_blocks, options=options), padded
