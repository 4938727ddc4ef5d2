"""Solving a problem of the linear kernel by proximal steps, and a start that does so."""

from dataclasses import replace
from typing import cast

import numpy as np

from jaxsvm.gram.host import HostGram
from jaxsvm.gram.indexed import IndexedGram
from jaxsvm.gram.linear import LinearGram
from jaxsvm.gram.points import Points
from jaxsvm.kernels.base import cast_kernel, evaluate_on_host
from jaxsvm.kernels.numeric import Linear
from jaxsvm.kernels.nystroem import Nystroem
from jaxsvm.problem.batch import Problem
from jaxsvm.problem.feasibility import apply_step, make_feasible
from jaxsvm.problem.qp import HostQP, HostState, State
from jaxsvm.runtime.containers import subsample_indices, take_rows
from jaxsvm.solvers.proximal_point import PrimalState, SemismoothNewton
from jaxsvm.training.control import Budget
from jaxsvm.training.loop import Solver, SolverResult, StepResult, run_solver
from jaxsvm.training.plan import Plan

# The first step's length, in units of one over the typical curvature.
_FIRST_STEP_LENGTH = 2.0
# Steps grow by the first factor after one of few Newton iterations, and otherwise by the second.
_FAST_GROWTH, _SLOW_GROWTH, _FEW_ITERATIONS = 5.0, 2.0, 4
# After this many steps, of up to that many Newton iterations, their length exceeds all precision.
_MAX_STEPS, _MAX_NEWTON_ITERATIONS = 100, 50
# Shrinking copies the rows, so it waits until it would leave no more than this fraction.
_MAX_SHRINK_FRACTION = 0.6

# A low-rank start has at most this rank, from this many rows, and takes these bytes for each entry.
_MAX_START_RANK, _LANDMARK_POOL_SIZE, _BYTES_PER_FEATURE = 128, 768, 24
# Its rank grows until no row has the first fraction of its norm unexplained, and it is used if on
# average they have less than the second.
_LOW_RANK_TARGET, _MAX_LOW_RANK_ERROR = 1e-7, 1e-3
_LOW_RANK_TOL = 1e-2


class ProximalPointSolver(Solver):
    """Solves one problem of a `LinearGram` on a shrinking active set, in linear time."""

    def __init__(self, problem: Problem, state: HostState, plan: Plan, budget: Budget):
        super().__init__(problem, state, plan, budget)
        self._initial_beta, self._beta, rows = state.beta, state.beta.copy(), problem.gram.rows[0]
        A = cast(LinearGram, problem.gram.source).features
        has_all_rows = np.array_equal(rows, np.arange(A.shape[0]))
        self._all_features = A if has_all_rows else take_rows(A, rows)
        self._whole_problem, self._newton = problem, SemismoothNewton(self._all_features)
        self._length, self._step_count = _FIRST_STEP_LENGTH / self._newton.curvature, 0
        self._activate_all(state, 0 * problem.qp.totals[0])

    def _activate_all(self, state: HostState, sum_residual: np.ndarray) -> None:
        self.problem, self.state, self._A = self._whole_problem, state, self._all_features
        self._active, qp = np.arange(self.problem.variable_count), self.problem.qp
        dual = qp.compute_reduced_gradient(state)[0], qp.estimate_multipliers(state)[0]
        self._primal = PrimalState(*dual, np.zeros(self._A.shape[1]), sum_residual)

    def measure_violation(self) -> tuple[np.ndarray, np.ndarray]:
        violation, scale = super().measure_violation()
        violation += self._newton.curvature * abs(self._primal.sum_residual).max()
        is_solved = violation <= self.plan.headroom * self.plan.target_violation * scale
        if is_solved and self.problem is not self._whole_problem:
            state = self._whole_problem.compute_state(self._beta.copy())
            self._activate_all(state, self._primal.sum_residual)
            return self.measure_violation()
        return violation, scale

    def take_step(
        self, violation: np.ndarray, scale: np.ndarray, tol: np.ndarray, limit: np.ndarray
    ) -> StepResult:
        qp, shift = self.problem.qp.select_problems(0), self.problem.gram.shift
        beta = self.state.beta[0]
        shift = np.zeros(len(beta)) if shift is None else shift[0]
        step, primal, count = self._newton.compute_step(
            self._A,
            qp.pose_step(beta, self._primal.reduced_gradient),
            1 / (1 / self._length + shift),
            self._primal,
            min(limit[0], _MAX_NEWTON_ITERATIONS),
            lambda: self.budget.monitor.is_expired,
        )
        self.budget.add_iterations(count)
        self._step_count += 1
        self._beta[0, self._active] = beta = qp.add_step(beta, step)
        reduced_gradient = primal.reduced_gradient + shift * step
        # The violation that would remain if β agreed with w.
        remaining = qp.compute_violation(State(beta, reduced_gradient))
        if remaining > tol[0] / 3 and count < _MAX_NEWTON_ITERATIONS:
            self._length *= _FAST_GROWTH if count <= _FEW_ITERATIONS else _SLOW_GROWTH
        kept = np.flatnonzero(qp.compute_kkt_violations(beta, reduced_gradient) > -remaining)
        is_small = self.plan.options.shrinking and len(kept) < _MAX_SHRINK_FRACTION * len(beta)
        if is_small and _can_absorb(qp.select_variables(kept), beta[kept], primal.sum_residual):
            self.problem, qp = self.problem.select_variables(kept), qp.select_variables(kept)
            self._A, self._active = take_rows(self._A, kept), self._active[kept]
            beta, reduced_gradient = beta[kept], reduced_gradient[kept]
        self._primal = primal._replace(reduced_gradient=reduced_gradient)
        gradient = reduced_gradient + qp.broadcast_groups(primal.multipliers)
        self.state = State(beta[None], (gradient - self._A @ primal.weight_residual)[None])
        return StepResult(is_stalled=self._step_count >= _MAX_STEPS)

    def get_result(self) -> SolverResult:
        step = self._beta - self._initial_beta
        return SolverResult(apply_step(self._whole_problem.qp, self._initial_beta, step))


def _can_absorb(qp: HostQP, beta: np.ndarray, excess: np.ndarray) -> bool:
    """Return whether these variables can bring each group's sum back to its total."""
    lowest, highest = qp.sum_groups(qp.lower - beta), qp.sum_groups(qp.upper - beta)
    return bool(((lowest < -excess) & (-excess < highest)).all())


def compute_low_rank_start(problem: Problem, plan: Plan, budget: Budget) -> np.ndarray | None:
    """Solve the problem of a Nyström approximation, if one of low rank explains the kernel."""
    gram, rows = problem.gram.source, problem.gram.rows[0]
    max_bytes = plan.max_matrix_size**2 * gram.backend.itemsize
    rank = int(min(_MAX_START_RANK, max_bytes / (_BYTES_PER_FEATURE * len(rows))))
    if not (rank and isinstance(gram, HostGram) and problem.gram.shift is None):
        return None
    points, kernel = gram.points.to_float64(), cast_kernel(gram.kernel, np.float64)
    pool = points.gather_block(np.unique(subsample_indices(rows, _LANDMARK_POOL_SIZE)))
    if not np.isfinite(K := evaluate_on_host(kernel, pool, pool)).all():
        return None
    weights = np.ones(len(K))
    nystroem, residuals = Nystroem.from_matrix(
        kernel, pool.rows, K, weights, rank, _LOW_RANK_TARGET
    )
    if not abs(residuals).mean() <= _MAX_LOW_RANK_ERROR * (K.diagonal().mean() - K.mean()):
        return None
    features, indices = nystroem.transform(points.gather_block(rows).rows), np.arange(len(rows))
    linear = LinearGram(Linear(), Points(features, indices, None, points.backend))
    problem = replace(problem, gram=IndexedGram(linear, indices[None]))
    state = problem.compute_state(make_feasible(problem.qp, 0 * problem.qp.linear))
    plan = plan.to_auxiliary(max(plan.options.tol, _LOW_RANK_TOL))
    run_solver(solver := ProximalPointSolver(problem, state, plan, budget))
    return solver.get_result().beta
