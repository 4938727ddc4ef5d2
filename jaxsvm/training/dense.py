"""Solving problems whose matrices are in memory: compiled pairwise steps, and Newton steps."""

from typing import cast

import numpy as np

from jaxsvm.gram.dense import DenseGram
from jaxsvm.problem.batch import Problem
from jaxsvm.problem.feasibility import apply_step
from jaxsvm.problem.qp import HostState, State
from jaxsvm.runtime.arrays import pad
from jaxsvm.solvers.active_set import compute_newton_step
from jaxsvm.solvers.loop import clip_tolerance
from jaxsvm.solvers.packed import solve_materialized
from jaxsvm.training.control import Budget
from jaxsvm.training.loop import Solver, SolverResult, StepResult
from jaxsvm.training.plan import MATRIX_SIZES, SMALL_PROBLEM_SIZE, Plan

# A compiled call takes at most this many steps per variable, and in all: a fraction of a second.
_STEPS_PER_VARIABLE, _MAX_CALL_STEPS = 8, 1 << 15
# The first call takes at least this many, which finishes most small problems.
_MIN_FIRST_STEPS = 1 << 12
# The time of a pairwise step is in proportion to the variables, up to the second number, past which
# steps are taken in blocks. Newton's time is measured in steps on the first.
_REFERENCE_STEP_SIZE, _MAX_STEP_SIZE = 512, 2048
# A Newton step takes at most this many free variables, and fixes at most this many at bounds.
_MAX_NEWTON_SIZE, _MAX_NEWTON_BOUNDS = 2048, 256
# Rounding is blamed for a lack of convergence only after this many steps per variable.
_MIN_STEPS_BEFORE_STALL = 200


def _estimate_newton_cost(size: int) -> float:
    return _REFERENCE_STEP_SIZE * (size**3 / 5e3 + size**2 / 5 + 30 * size)


class DenseSolver(Solver):
    """Gives Newton's method about as much time as the pairwise steps, so that neither starves."""

    min_relative_decrease = 1e-12

    def __init__(self, problem: Problem, state: HostState, plan: Plan, budget: Budget):
        super().__init__(problem, State(state.beta.copy(), state.gradient.copy()), plan, budget)
        self._size = cast(np.ndarray, problem.gram.matrices).shape[1] * problem.gram.copies
        step_count = _STEPS_PER_VARIABLE * max(self._size, MATRIX_SIZES[0])
        self._max_call_steps = min(step_count, _MAX_CALL_STEPS)
        # On a large problem the first call is shorter, so that Newton steps start early.
        self._call_steps = np.full(len(problem), max(self._max_call_steps // 4, _MIN_FIRST_STEPS))
        self._initial_beta, self._initial_counts = state.beta, budget.iteration_counts
        self._newton_credit = np.zeros(len(problem))

    @classmethod
    def get_batch_size(cls, problem: Problem) -> int:
        return len(problem)

    def take_step(
        self, violation: np.ndarray, scale: np.ndarray, tol: np.ndarray, limit: np.ndarray
    ) -> StepResult:
        active, plan, count = np.flatnonzero(limit), self.plan, len(limit)
        problem = self.problem if len(active) == count else self.problem.select_problems(active)
        qp, before = problem.qp, self.state.select_problems(active)
        should_polish = (tol <= plan.polish_below * scale)[active]
        is_small = self._size <= SMALL_PROBLEM_SIZE
        call_tol = np.where(should_polish & is_small, 0, 0.999 * tol[active])
        call_tol = clip_tolerance(call_tol, violation[active], problem.gram.backend.dtype)
        call_limit = np.minimum(limit, self._call_steps)[active]

        reduced_gradient = qp.compute_reduced_gradient(before)
        step_qp = qp.pose_step(before.beta, reduced_gradient)
        uses_blocks = self._size >= plan.min_block_variables
        solved, counts = solve_materialized(
            problem.gram, step_qp, call_tol, call_limit, uses_blocks
        )
        self.budget.select_problems(active).add_iterations(counts)
        # After an overflow, β stays and the gradient becomes NaN.
        beta = apply_step(qp, before.beta, np.where(np.isfinite(solved.beta), solved.beta, 0))
        multipliers = before.gradient - reduced_gradient
        after = State(beta, solved.gradient + multipliers + 0 * solved.beta)
        self.state.beta[active], self.state.gradient[active] = after
        decrease, is_stalled = np.zeros(count), np.zeros(count, bool)
        decrease[active] = after.compute_decrease(before)

        is_unfinished = counts >= call_limit
        if is_unfinished.any() or (should_polish.any() and not is_small):
            call_costs = counts * min(self._size, _MAX_STEP_SIZE)
            self._newton_credit[active] += call_costs
            is_solved = qp.compute_violation(after) <= tol[active]
            needs_polish = should_polish & is_solved & (is_unfinished | (not is_small))
            is_eligible = (counts < limit[active]) & np.isfinite(after.gradient).all(axis=1)
            for i in np.flatnonzero(is_eligible & (needs_polish | (is_unfinished & ~is_solved))):
                index, rate = active[i], decrease[active[i]] / max(call_costs[i], 1)
                decrease[index] += self._take_newton_step(index, rate, needs_polish[i])
                is_stalled[index] = self._is_precision_exhausted(index, scale[index])
        return StepResult(decrease, is_stalled)

    def _take_newton_step(self, index: int, pairwise_rate: float, is_polish: bool) -> float:
        """Take a Newton step if it is due, and return the objective's decrease."""
        qp, state = self.problem.qp.select_problems(index), self.state.select_problems(index)
        chosen = np.flatnonzero(qp.find_free(state.beta))
        size = len(chosen)
        cost = 0 if is_polish else _estimate_newton_cost(size)
        is_due = self._newton_credit[index] >= cost and not self.budget.monitor.is_expired
        if not (0 < size <= _MAX_NEWTON_SIZE and is_due):
            return 0.0
        self._newton_credit[index], reduced_gradient = 0, qp.compute_reduced_gradient(state)
        if not is_polish:
            # On an ill-conditioned problem, pairwise steps free only a few violators at a time.
            violators = np.flatnonzero(qp.compute_kkt_violations(state.beta, reduced_gradient) > 0)
            violators = np.random.default_rng(size).permutation(violators)
            chosen = np.union1d(chosen, violators[: max(_MAX_NEWTON_BOUNDS // 2 - size, 0)])
        subproblem, beta = qp.select_variables(chosen), state.beta[chosen]
        K = np.asarray(self._get_dense_gram(index).gather_submatrix(chosen))
        step_qp = subproblem.pose_step(beta, reduced_gradient[chosen])
        step = np.zeros((1, len(state.beta)))
        step[0, chosen] = compute_newton_step(K, step_qp, _MAX_NEWTON_BOUNDS)
        change = self.problem.gram.select_problems(np.array([index])).matvec(step)[0]
        decrease = float(-step[0] @ (reduced_gradient + change / 2))
        state.beta[chosen] = subproblem.add_step(beta, step[0, chosen])
        state.gradient[:] += change
        # Calls are cut short while Newton steps gain more for their time.
        is_dominant = decrease > pairwise_rate * _estimate_newton_cost(len(chosen))
        self._call_steps[index] = self._size // 2 if is_dominant else self._max_call_steps
        return decrease

    def _get_dense_gram(self, index: int) -> DenseGram:
        gram = self.problem.gram
        matrix = cast(np.ndarray, gram.matrices)[gram.matrix_indices[index]]
        shift = None if gram.shift is None else pad(gram.shift[index], self._size, matrix.dtype)
        return DenseGram(matrix, shift, gram.copies)

    def _is_precision_exhausted(self, index: int, scale: float) -> bool:
        """Estimate the gradient's rounding error at this step, or at the solution ahead of it."""
        count = self.budget.iteration_counts[index] - self._initial_counts[index]
        if count < _MIN_STEPS_BEFORE_STALL * max(self._size, MATRIX_SIZES[0]):
            return False
        qp, gram = self.problem.qp.select_problems(index), self._get_dense_gram(index)
        widths = qp.upper - qp.lower
        diagonal = np.abs(gram.diagonal)[np.flatnonzero(widths)].astype(np.float64)
        # An unbounded variable moves about as far as its own curvature lets it.
        distance = widths.max() if np.isfinite(widths.max()) else 1 / diagonal.min()
        distance = max(distance, np.linalg.norm(self.state.beta[index] - self._initial_beta[index]))
        error = np.finfo(gram.matrix.dtype).eps * diagonal.max() * distance
        return bool(error > self.plan.options.tol * scale)

    def get_result(self) -> SolverResult:
        return SolverResult(*self.state)
