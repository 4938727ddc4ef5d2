"""Solving problems side by side on the devices, from which the host reads two numbers a step."""

from typing import Any, cast

import jax
import numpy as np

from jaxsvm.gram.sharded import ShardedGram, compute_shard_size, shard_rows
from jaxsvm.kernels.pairwise import use_bfloat16_products
from jaxsvm.problem.batch import Problem
from jaxsvm.problem.feasibility import apply_step
from jaxsvm.problem.qp import DualQP, HostState
from jaxsvm.runtime.arrays import pad, round_up
from jaxsvm.solvers.admm import ADMM_ITERATIONS
from jaxsvm.solvers.sharded_step import BATCH_LAYOUT, ShardedBatch, StepShape, take_sharded_step
from jaxsvm.training.control import Budget
from jaxsvm.training.loop import Solver, SolverResult, StepResult
from jaxsvm.training.plan import WORKING_SET_SIZE, Plan

# Matrices of a working set's size that ADMM has in memory at once, times two for the update.
_MATRIX_COPIES = 12
_MIN_WORKING_SET_SIZE = 64
# The devices have stalled once a sweep of their steps over all the variables would decrease the
# objective by only this fraction of its decrease so far. The host's Newton steps are then faster.
_MIN_SWEEP_DECREASE = 0.02


def _choose_working_set_size(gram: ShardedGram) -> int:
    size = WORKING_SET_SIZE
    while size > _MIN_WORKING_SET_SIZE and _MATRIX_COPIES * size**2 > gram.working_entries:
        size //= 2
    return size


class ShardedSolver(Solver):
    """Solves problems of one `ShardedGram`."""

    @classmethod
    def get_batch_size(cls, problem: Problem) -> int:
        gram = cast(ShardedGram, problem.gram.source)
        size = min(_choose_working_set_size(gram), problem.variable_count)
        per_device = max(int(gram.working_entries / (_MATRIX_COPIES * size**2)), 1)
        batch_count = -(-len(problem) // (per_device * gram.backend.mesh.size))
        return -(-len(problem) // batch_count)

    def __init__(self, problem: Problem, state: HostState, plan: Plan, budget: Budget):
        super().__init__(problem, state, plan, budget)
        self._gram = gram = cast(ShardedGram, problem.gram.source)
        self._violation, self._scale = super().measure_violation()
        mesh, qp, self._time = gram.backend.mesh, problem.qp, 0
        # Only variables that can move go to the devices, each to that of its row.
        self._can_move = qp.upper > qp.lower
        rows = [each[mask] for each, mask in zip(problem.gram.rows, self._can_move, strict=True)]
        width = max(compute_shard_size(each, mesh.size) for each in rows)
        positions = np.concatenate([shard_rows(each, mesh.size, width) for each in rows])
        self._positions = np.nonzero(self._can_move)[0], positions
        # Copies with zero bounds pad a batch, so that every device solves as many working sets.
        self._count = round_up(len(problem), mesh.size) if len(problem) > 1 else 1
        size = min(-(-_choose_working_set_size(gram) // mesh.size), width)
        tile_size = gram.choose_tile_size(width, self._count * mesh.size * size)
        self._shape = StepShape(mesh, size, tile_size)
        self.min_relative_decrease = _MIN_SWEEP_DECREASE * size / width

        @np.errstate(over="ignore")
        def pack_shards(values: np.ndarray, dtype: type = gram.backend.dtype) -> Any:
            out: np.ndarray = np.zeros((self._count, mesh.size * width), dtype)
            out[self._positions] = values[self._can_move]
            return out

        qp = qp.pose_step(state.beta, qp.compute_reduced_gradient(state))
        groups = np.stack([pack_shards(group, bool) for group in qp.groups.swapaxes(0, 1)], axis=1)
        totals = pad(qp.totals, self._count, gram.backend.dtype)
        packed: Any = DualQP(
            pack_shards(qp.linear), pack_shards(qp.lower), pack_shards(qp.upper), groups, totals
        )
        zeros, shift = np.zeros(state.beta.shape), problem.gram.shift
        batch = ShardedBatch(
            packed,
            pack_shards(problem.gram.rows // mesh.size, np.int32),
            pack_shards(zeros if shift is None else shift),
            packed.get_zero_state(),
            pack_shards(zeros, np.float32),
        )
        self._batch = jax.tree.map(gram.backend.shard_array, batch, BATCH_LAYOUT)

    def measure_violation(self) -> tuple[np.ndarray, np.ndarray]:
        return self._violation, self._scale

    def take_step(
        self, violation: np.ndarray, scale: np.ndarray, tol: np.ndarray, limit: np.ndarray
    ) -> StepResult:
        # What remains may be too little for ADMM, though not for the host's single steps.
        gram, backend, is_active = self._gram, self._gram.backend, limit >= ADMM_ITERATIONS
        if not is_active.any():
            return StepResult(is_stalled=True)
        limits = np.full((2, self._count), np.inf, backend.dtype)
        limits[:, : len(tol)] = np.where(is_active, tol, np.inf), scale
        self._time += 1
        with backend.activate_device(), use_bfloat16_products(gram.uses_bfloat16):
            state, entry_times, report = take_sharded_step(
                gram.device_gram, self._batch, np.int32(self._time), *limits, self._shape
            )
        self._batch = self._batch._replace(state=state, entry_times=entry_times)
        self._violation, decrease = backend.fetch_array(report)[:, : len(tol)].astype(np.float64)
        self.budget.add_iterations(is_active * ADMM_ITERATIONS)
        return StepResult(decrease, ~is_active)

    def get_result(self) -> SolverResult:
        step = np.zeros(self.state.beta.shape, self._gram.backend.dtype)
        sharded_step = self._gram.backend.fetch_array(self._batch.state.beta)
        step[self._can_move] = sharded_step[self._positions]
        step[~np.isfinite(self._violation)] = 0
        return SolverResult(apply_step(self.problem.qp, self.state.beta, step))
