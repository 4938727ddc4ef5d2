"""Sequential minimal optimization with second-order selection.

Fan, Chen and Lin (2005), "Working set selection using second order information for training
support vector machines": increase the variable with the smallest gradient, and decrease the partner
with which an exact line search gains most.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsvm.gram.dense import DenseGram
from jaxsvm.problem.qp import DeviceQP, DeviceState, State
from jaxsvm.runtime.arrays import get_entry
from jaxsvm.solvers.argmax import find_argmax, make_indices
from jaxsvm.solvers.loop import run_steps

# Pairwise steps between convergence tests, which cost several steps each.
_STEPS_PER_TEST = 32


def solve_by_smo(
    gram: DenseGram, qp: DeviceQP, state: DeviceState, tol: jax.Array, limit: jax.Array
) -> tuple[DeviceState, jax.Array]:
    """Take pairwise steps until `tol` or `limit`; return the state and the step count."""
    diagonal, indices = jnp.asarray(gram.diagonal), make_indices(len(gram))
    steps_per_test = min(_STEPS_PER_TEST, len(gram))
    # Flat and concave directions get this curvature, which sends the step to a bound.
    info = jnp.finfo(diagonal.dtype)
    min_curvature = jnp.maximum(info.eps * abs(diagonal), info.tiny**0.25)
    # For each group, bounds that exclude the variables outside it.
    bounds = jnp.where(qp.groups, qp.lower, jnp.inf), jnp.where(qp.groups, qp.upper, -jnp.inf)

    def update_pair(
        state: DeviceState, lower: jax.Array, upper: jax.Array, largest: jax.Array, scale: jax.Array
    ) -> DeviceState:
        beta, gradient = state
        i = find_argmax(jnp.where(beta < upper, (largest - gradient) * scale, -1), indices)
        row, slope = gram.get_row(i), gradient - get_entry(gradient, i)
        curvature = diagonal + get_entry(diagonal, i) - 2 * row
        curvature = jnp.where(curvature > min_curvature, curvature, min_curvature)
        gain = slope * scale * abs(slope * scale) / curvature
        j = find_argmax(jnp.where(beta > lower, gain, -1), indices)
        beta_i, upper_i = get_entry(beta, i), get_entry(upper, i)
        beta_j, lower_j = get_entry(beta, j), get_entry(lower, j)
        max_length = jnp.minimum(upper_i - beta_i, beta_j - lower_j)
        length = jnp.minimum(get_entry(slope, j) / get_entry(curvature, j), max_length)
        length = jnp.where((scale > 0) & (length > 0), length, 0)
        new_i = jnp.where(length == upper_i - beta_i, upper_i, beta_i + length)
        new_j = jnp.where(length == beta_j - lower_j, lower_j, beta_j - length)
        moved = jnp.where(indices == i, new_i, jnp.where(indices == j, new_j, beta))
        gradient += length * (row - gram.get_row(j))
        return State(jnp.where(length > 0, moved, beta), gradient)

    def update_pairs(state: DeviceState, memory: None, remaining: jax.Array) -> Any:
        smallest, largest = qp.compute_extremes(state)
        # Scores are ranked in float32, so they are made relative to the violation.
        scale = 1 / (largest - smallest).max()

        def update_group(index: jax.Array, state: DeviceState) -> DeviceState:
            lower, upper, top = (get_entry(x, index % len(qp.groups)) for x in (*bounds, largest))
            return update_pair(state, lower, upper, top, jnp.where(index < remaining, scale, 0))

        state = lax.fori_loop(jnp.int32(0), jnp.int32(steps_per_test), update_group, state)
        return state, memory, jnp.minimum(remaining, steps_per_test)

    return run_steps(update_pairs, qp, state, None, tol, limit)
