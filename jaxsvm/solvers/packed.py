"""The compiled solvers as the host calls them. They run on its cores, which start each soonest."""

from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm.gram.dense import DenseGram
from jaxsvm.gram.indexed import IndexedGram
from jaxsvm.gram.materialized import MAX_BATCHED_SIDE
from jaxsvm.problem.qp import DualQP, HostQP, HostState, State
from jaxsvm.runtime.arrays import allocate_aligned, pad, split_range
from jaxsvm.runtime.threads import map_in_threads
from jaxsvm.solvers.blocks import solve_by_blocks
from jaxsvm.solvers.smo import solve_by_smo

# Variables of tiny problems in one call.
_VARIABLES_PER_CALL = 1 << 13
# Calls on matrices up to this side take less time than starting threads.
_MAX_SERIAL_SIDE = 256
# The pass splits short reductions up for accuracy, and makes each step half again as slow.
# Full-width vectors, where the processor has them, save a further quarter.
_COMPILER_OPTIONS = {
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    "xla_cpu_prefer_vector_width": 512,
}


class TableLayout(NamedTuple):
    """The static description of a packed problem.

    Its rows are the tolerance and limit, p, the two bounds, any diagonal shift, and the groups.
    """

    copies: int
    has_shift: bool
    uses_blocks: bool


def solve_materialized(
    gram: IndexedGram, qp: HostQP, tol: np.ndarray, limit: np.ndarray, uses_blocks: bool
) -> tuple[HostState, np.ndarray]:
    """Solve problems from `pose_step` until `tol` or `limit`; return states and step counts."""
    matrices, indices = cast(np.ndarray, gram.matrices), gram.matrix_indices
    layout = TableLayout(gram.copies, gram.shift is not None, uses_blocks)
    side, count = matrices.shape[1], qp.linear.shape[1]
    vectors = [qp.linear, qp.lower, qp.upper, *([] if gram.shift is None else [gram.shift])]
    # Every argument slows a call down, so a problem is one table.
    shape = len(tol), 1 + len(vectors) + qp.groups.shape[1], side * gram.copies
    tables = allocate_aligned(shape, matrices.dtype)
    with np.errstate(over="ignore"):
        tables[:, 0, 0], tables[:, 0, 1] = tol, limit
        for row, vector in enumerate([*vectors, *qp.groups.swapaxes(0, 1)], 1):
            tables[:, row, :count] = vector

    def solve_range(part: slice) -> np.ndarray:
        with gram.backend.to_host().activate_device():
            if side <= MAX_BATCHED_SIDE:
                stacks = (pad(v, call_size) for v in (matrices[indices[part]], tables[part]))
                return np.asarray(solve_table_stack(*stacks, layout))[: part.stop - part.start]
            pairs = zip(indices[part], tables[part], strict=True)
            calls = [solve_table(matrices[index], table, layout) for index, table in pairs]
            return np.array([np.asarray(call) for call in calls])

    call_size = _VARIABLES_PER_CALL // side if side <= _MAX_SERIAL_SIDE else 1
    results = np.concatenate(map_in_threads(solve_range, split_range(len(tol), 1, call_size)))
    return State(results[:, 0, :count], results[:, 1, :count]), results[:, 2, 0].astype(int)


@partial(jax.jit, static_argnames="layout", compiler_options=_COMPILER_OPTIONS)
def solve_table(K: jax.Array, table: jax.Array, layout: TableLayout) -> jax.Array:
    """Solve a packed problem, and return its step, gradient and step count as one table."""
    return _unpack_and_solve(K, table, layout)


@partial(jax.jit, static_argnames="layout", compiler_options=_COMPILER_OPTIONS)
def solve_table_stack(matrices: jax.Array, tables: jax.Array, layout: TableLayout) -> jax.Array:
    """Solve one packed problem after another."""
    return lax.map(lambda pair: _unpack_and_solve(pair[0], pair[1], layout), (matrices, tables))


def _unpack_and_solve(K: jax.Array, table: jax.Array, layout: TableLayout) -> jax.Array:
    groups, (tol, limit) = table[4 + layout.has_shift :], table[0, :2]
    gram = DenseGram(K, table[4] if layout.has_shift else None, layout.copies)
    qp = DualQP(table[1], table[2], table[3], groups > 0, 0 * groups[:, 0])
    solve = solve_by_blocks if layout.uses_blocks else solve_by_smo
    state, count = solve(gram, qp, qp.get_zero_state(), tol, limit.astype(jnp.int32))
    return jnp.stack([*state, jnp.full_like(state.beta, count)])
