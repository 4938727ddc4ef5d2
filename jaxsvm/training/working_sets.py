"""Solving a large problem by restricting it: to an active set (shrinking), or to a working set.

Either restriction is a `Problem` that the same loop solves, after which one product updates the
gradient of the other variables.
"""

from dataclasses import replace

import numpy as np

from jaxsvm.kernels.rounding import compute_resolution
from jaxsvm.problem.batch import Problem
from jaxsvm.problem.qp import HostState, State
from jaxsvm.problem.status import Status
from jaxsvm.runtime.memory import Workspace
from jaxsvm.training.control import Budget
from jaxsvm.training.dense import DenseSolver
from jaxsvm.training.linear import compute_low_rank_start
from jaxsvm.training.loop import Solver, SolverResult, StepResult, run_solver
from jaxsvm.training.plan import Method, Plan
from jaxsvm.training.selector import Selector, find_active_set

# A working set that leaves active variables out is solved to the first fraction of the violation,
# and a subproblem that has them all to the second, or to `tol` if that is within the third factor.
_PARTIAL_TOL_FRACTION, _COMPLETE_TOL_FRACTION, _FINAL_TOL_FACTOR = 0.07, 0.03, 30
# The active set becomes a problem of its own once it is under this fraction of the variables.
_MAX_SHRINK_FRACTION = 0.5
# A solve has stalled after this many steps whose violation may be rounding error alone.
_MAX_UNRESOLVED_STEPS = 4
# If the resolution exceeds `tol`, a violation up to this multiple of it is taken for such error.
_NOISE_MULTIPLE = 100


class WorkingSetSolver(Solver):
    """Solves one problem. An active set's solver shares the `selector` of its parent."""

    def __init__(
        self,
        problem: Problem,
        state: HostState,
        plan: Plan,
        budget: Budget,
        parent: "WorkingSetSolver | None" = None,
    ):
        super().__init__(problem, state, plan, budget)
        self._qp, self._is_root = problem.qp.select_problems(0), parent is None
        self._selector: Selector = parent._selector if parent else Selector(self._qp, state)
        self._workspace: Workspace = parent._workspace if parent else Workspace()
        self._entry_times = np.zeros(problem.variable_count, np.int32)
        self._variation = np.zeros(state.beta.shape)
        self._unresolved_steps = 0

    def take_step(
        self, violation: np.ndarray, scale: np.ndarray, tol: np.ndarray, limit: np.ndarray
    ) -> StepResult:
        self._unresolved_steps += violation[0] <= self._estimate_noise(scale[0])
        if self._unresolved_steps > _MAX_UNRESOLVED_STEPS:
            return StepResult(is_stalled=True)
        if self._restart_from_low_rank(violation[0] / scale[0]):
            return StepResult()
        qp, state, selector = self._qp, self.state.select_problems(0), self._selector
        violations = qp.compute_kkt_violations(state.beta, qp.compute_reduced_gradient(state))
        self._grow_working_set(state.beta, violations)
        if (plan := self.plan).method is Method.DENSE:
            return StepResult(is_stalled=True)

        active = find_active_set(qp, state.beta, violations, violation[0], plan)
        size, count = plan.matrix_size, len(violations)
        # Far from the optimum, a violation larger than the linear term says little.
        distance = min(violation[0], selector.max_informative_violation)
        inner_tol = _COMPLETE_TOL_FRACTION * distance
        if count <= size or inner_tol < _FINAL_TOL_FACTOR * tol[0]:
            inner_tol = tol[0]
        if plan.options.shrinking and size < len(active) < _MAX_SHRINK_FRACTION * count:
            return self._solve_active_set(active, scale, inner_tol)
        if len(active) > size:
            inner_tol = max(tol[0], _PARTIAL_TOL_FRACTION * distance)
        chosen = selector.select_working_set(qp, state, violations, self._entry_times, plan)
        return self._solve_working_set(chosen, scale, inner_tol)

    def _restrict_problem(
        self, indices: np.ndarray, scale: np.ndarray
    ) -> tuple[Problem, HostState]:
        problem = self.problem.select_variables(indices)
        problem = replace(problem, tol_scale=scale, uses_margin_scale=False)
        return problem, self.state.select_variables(indices)

    def _solve_active_set(self, indices: np.ndarray, scale: np.ndarray, tol: float) -> StepResult:
        problem, state = self._restrict_problem(indices, scale)
        solver = WorkingSetSolver(problem, state, self.plan, self.budget, parent=self)
        solver._entry_times = self._entry_times[indices]
        status = run_solver(solver, tol)
        self._entry_times[indices], self.plan = solver._entry_times, solver.plan
        return self._update_state(indices, solver.get_result(), status)

    def _solve_working_set(self, indices: np.ndarray, scale: np.ndarray, tol: float) -> StepResult:
        problem, state = self._restrict_problem(indices, scale)
        gram = problem.gram.materialize_submatrices(self.plan.matrix_size, self._workspace)
        solver = DenseSolver(replace(problem, gram=gram), state, self.plan, self.budget)
        initial_count = self.budget.iteration_counts[0]
        status, result = run_solver(solver, tol, records=False), solver.get_result()
        has_moved = (result.beta != state.beta)[0]
        self._selector.record_step(has_moved, self.budget.iteration_counts[0] - initial_count)
        has_entered = has_moved & ~problem.qp.find_free(state.beta)[0]
        self._entry_times[indices[has_entered]] = self._selector.step_count
        return self._update_state(indices, result, status)

    def _update_state(
        self, indices: np.ndarray, result: SolverResult, status: np.ndarray
    ) -> StepResult:
        """Take over a subproblem's variables, and update every gradient by a product."""
        before, mask = self.state, np.ones(self.state.beta.shape, bool)
        beta, gradient = before.beta.copy(), before.gradient.copy()
        beta[:, indices] = result.beta
        step = beta - before.beta
        if result.total_variation is None:
            # The pairwise steps' own gradient has no error bound, so it is not used.
            self._variation += abs(step)
        else:
            self._variation[:, indices] += result.total_variation
            gradient[:, indices], mask[:, indices] = result.gradient, False
        gradient += self.problem.gram.matvec(step, mask) * mask
        if status[0] == Status.NON_FINITE:
            gradient[:] = np.nan
        self.state = State(beta, gradient)
        return StepResult(self.state.compute_decrease(before), status == Status.STALLED)

    def _estimate_noise(self, scale: float) -> float:
        """Return the violation that float64's rounding errors alone could explain."""
        gram, beta = self.problem.gram, self.state.beta
        if not (gram.backend.is_float64 and (is_free := self.problem.qp.find_free(beta)).any()):
            return 0.0
        resolution = compute_resolution(gram.error_factors, beta, np.zeros(1))[is_free].max()
        is_unresolvable = resolution > self.plan.headroom * self.plan.options.tol * scale
        return resolution * (_NOISE_MULTIPLE if is_unresolvable else 1)

    def _restart_from_low_rank(self, violation: float) -> bool:
        should_try = self._selector.should_try_low_rank(self.state.beta, self.plan)
        if not (should_try and self._is_root and violation >= 1):
            return False
        if (beta := compute_low_rank_start(self.problem, self.plan, self.budget)) is None:
            return False
        self.state, self._variation = self.problem.compute_state(beta), abs(beta)
        return True

    def _grow_working_set(self, beta: np.ndarray, violations: np.ndarray) -> None:
        count, copies = len(beta), self.problem.gram.copies
        if count <= self.plan.matrix_size or self.budget.monitor.is_expired:
            return
        if size := self._selector.estimate_size(self._qp, beta, violations, copies, self.plan):
            row_count = count // copies if self._is_root else None
            self.plan = self.plan.grow_working_set(min(size, count), row_count)
            self.budget.monitor.show_plan(self.plan)

    def get_result(self) -> SolverResult:
        next_plan = self.plan if self.plan.method is Method.DENSE else None
        return SolverResult(*self.state, self._variation, next_plan)
