"""Block coordinate descent on a matrix in memory, as one compiled loop.

Each iteration selects a block of violating variables, whose submatrix stays in the processor's
cache, solves it roughly, and updates the whole gradient.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsvm.gram.dense import DenseGram
from jaxsvm.problem.qp import DeviceQP, DeviceState, State
from jaxsvm.solvers.loop import run_steps
from jaxsvm.solvers.projected_gradient import solve_by_projected_gradient
from jaxsvm.solvers.selection import select_without_sorting
from jaxsvm.solvers.smo import solve_by_smo

# A block is solved to this fraction of the violation outside it: the next block undoes any more.
_BLOCK_TOL_FRACTION = 0.2
# Pairwise steps allowed for each variable of a block.
_STEPS_PER_VARIABLE = 2


class BlockOptions(NamedTuple):
    """The static shape of an iteration."""

    size: int
    """Variables in a block. It divides the variable count, and is at most half of it."""
    gradient_step_limit: int
    """Projected-gradient steps that come before the pairwise steps."""
    skips_zeros: bool
    """Whether the update loops over the variables that moved, instead of being one product."""


# A CPU's block fits its L2 cache. An accelerator needs few, wide operations.
HOST_BLOCKS, ACCELERATOR_BLOCKS = BlockOptions(256, 0, True), BlockOptions(1024, 200, False)


def solve_by_blocks(
    gram: DenseGram,
    qp: DeviceQP,
    state: DeviceState,
    tol: jax.Array,
    limit: jax.Array,
    options: BlockOptions = HOST_BLOCKS,
) -> tuple[DeviceState, jax.Array]:
    """Solve block after block until `tol` or `limit`; return the state and the step count."""

    def solve_block(state: DeviceState, retained: jax.Array, remaining: jax.Array) -> Any:
        smallest, largest = qp.compute_extremes(state)
        entering = select_without_sorting(qp, state, smallest, largest, retained)
        indices = jnp.concatenate([entering, retained]).astype(jnp.uint32)
        middle = jnp.where(largest > smallest, (smallest + largest) / 2, 0)
        block, beta = qp.select_variables(indices), state.beta[indices]
        step_qp = block.pose_step(beta, (state.gradient - qp.broadcast_groups(middle))[indices])
        matrix = gram.gather_submatrix(indices)
        block_tol = jnp.maximum(tol / 2, _BLOCK_TOL_FRACTION * (largest - smallest).max())

        solved, count = step_qp.get_zero_state(), jnp.int32(0)
        if options.gradient_step_limit:
            allowed = jnp.minimum(remaining, options.gradient_step_limit)
            solved, count = solve_by_projected_gradient(matrix, step_qp, solved, block_tol, allowed)
        allowed = jnp.minimum(remaining - count, _STEPS_PER_VARIABLE * options.size)
        solved, smo_count = solve_by_smo(DenseGram(matrix), step_qp, solved, block_tol, allowed)

        moved = block.add_step(beta, solved.beta)
        beta = state.beta.at[indices].set(moved, unique_indices=True, mode="promise_in_bounds")
        gradient = state.gradient + gram.sum_rows(indices, solved.beta, options.skips_zeros)
        return State(beta, gradient), entering, jnp.maximum(count + smo_count, 1)

    return run_steps(solve_block, qp, state, lax.iota(jnp.int32, options.size // 2), tol, limit)
