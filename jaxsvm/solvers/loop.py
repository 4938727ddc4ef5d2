"""The compiled loop that every traced solver step runs in."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from jaxsvm.problem.qp import DeviceQP, DeviceState
from jaxsvm.runtime.arrays import ArrayT, get_namespace

Memory = TypeVar("Memory")
# A solver aims at this fraction of its target, so that rounding in a fresh gradient seldom undoes
# convergence.
HEADROOM = 0.55
# Precision has run out once a fresh gradient has contradicted the solver's more often than this.
MAX_RETRIES = 3
# A call reduces the violation to at most this many units of rounding of its initial value.
_ROUNDING_ULPS = 16


def run_steps(
    step: Callable[[DeviceState, Memory, jax.Array], tuple[DeviceState, Memory, jax.Array]],
    qp: DeviceQP,
    state: DeviceState,
    memory: Memory,
    tol: jax.Array,
    limit: jax.Array,
    can_continue: Callable[[Memory], Any] = lambda _: True,
) -> tuple[DeviceState, jax.Array]:
    """Repeat `step` until the violation is at most `tol`; return the state and the iterations.

    `step(state, memory, remaining_iterations)` returns the new state, its new memory and its
    iteration count. The loop also ends after `limit` iterations.
    """

    def is_running(carry: tuple[DeviceState, Memory, jax.Array]) -> jax.Array:
        state, memory, count = carry
        return (count < limit) & (qp.compute_violation(state) > tol) & can_continue(memory)

    def run_step(carry: tuple[DeviceState, Memory, jax.Array]) -> Any:
        state, memory, count = step(*carry[:2], limit - carry[2])
        return state, memory, carry[2] + count

    state, _, count = lax.while_loop(is_running, run_step, (state, memory, jnp.int32(0)))
    return state, count


def clip_tolerance(tol: ArrayT, violation: ArrayT, dtype: DTypeLike) -> ArrayT:
    """Raise `tol` to what one call in `dtype` can resolve, starting from `violation`."""
    return get_namespace(tol).maximum(tol, _ROUNDING_ULPS * np.finfo(dtype).eps * violation)
