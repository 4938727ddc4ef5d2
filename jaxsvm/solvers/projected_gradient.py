"""Nesterov's accelerated projected gradient, with restarts and an adaptive step length."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsvm.problem.qp import DeviceQP, DeviceState, State
from jaxsvm.runtime.arrays import Array
from jaxsvm.solvers.loop import run_steps
from jaxsvm.solvers.projection import project_feasible

# The step length is 1/L. L stays this far above the last observed curvature, and otherwise decays.
_CURVATURE_MARGIN, _CURVATURE_DECAY = 1.1, 0.7


class _Momentum(NamedTuple):
    previous: DeviceState
    steps_since_restart: jax.Array
    curvature: jax.Array


def solve_by_projected_gradient(
    K: Array, qp: DeviceQP, state: DeviceState, tol: jax.Array, limit: jax.Array
) -> tuple[DeviceState, jax.Array]:
    """Take accelerated steps until `tol` or `limit`; return the state and the step count.

    The step length follows the curvature along the steps themselves. These keep each group's sum,
    so K's large constant component, which the constraints forbid anyway, never shortens them.
    """
    tiny = jnp.finfo(K.dtype).tiny ** 0.25

    def take_step(state: DeviceState, memory: _Momentum, _: jax.Array) -> Any:
        previous, count, curvature = memory
        weight = count / (count + 3)
        lookahead = jax.tree.map(lambda new, old: new + weight * (new - old), state, previous)
        beta, is_feasible = project_feasible(qp, lookahead.beta - lookahead.gradient / curvature)
        # Written as a sum, the product stays inside the compiled loop on CPU.
        moved = State(beta, state.gradient + (K * (beta - state.beta)[:, None]).sum(axis=0))
        is_descent = is_feasible & (moved.compute_decrease(state) > 0)
        step, gradient_change = beta - lookahead.beta, moved.gradient - lookahead.gradient
        observed = (step * gradient_change).sum() / jnp.maximum((step**2).sum(), tiny)
        curvature = jnp.maximum(_CURVATURE_MARGIN * observed, _CURVATURE_DECAY * curvature)
        memory = _Momentum(state, jnp.where(is_descent, count + 1, 0), curvature + tiny)
        return jax.tree.map(partial(jnp.where, is_descent), moved, state), memory, jnp.int32(1)

    curvature = abs(jnp.diagonal(K)).max() + tiny
    return run_steps(take_step, qp, state, _Momentum(state, 0 * curvature, curvature), tol, limit)
