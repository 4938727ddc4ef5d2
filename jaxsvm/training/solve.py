"""A batch of problems from start to certificate. Every fit, fold and search goes through here."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from jaxsvm.gram.indexed import IndexedGram
from jaxsvm.problem.batch import Problem
from jaxsvm.problem.certificate import Certificate, bound_gradient_error, certify_state
from jaxsvm.problem.feasibility import snap_to_vertex
from jaxsvm.problem.qp import HostState, State
from jaxsvm.problem.status import Status
from jaxsvm.runtime.arrays import split_range
from jaxsvm.runtime.memory import Workspace
from jaxsvm.runtime.threads import can_start_threads, get_thread_count, map_in_threads
from jaxsvm.training.control import Budget, Monitor
from jaxsvm.training.dense import DenseSolver
from jaxsvm.training.linear import ProximalPointSolver
from jaxsvm.training.loop import Solver, SolverResult, run_solver
from jaxsvm.training.plan import Method, Plan
from jaxsvm.training.sharded import ShardedSolver
from jaxsvm.training.starts import compute_initial_state
from jaxsvm.training.working_sets import WorkingSetSolver

_SOLVERS: dict[Method, type[Solver]] = {
    Method.DENSE: DenseSolver,
    Method.WORKING_SETS: WorkingSetSolver,
    Method.PROXIMAL_POINT: ProximalPointSolver,
    Method.SHARDED: ShardedSolver,
}
# Kernel values this large leave no digits for a margin of one: to fail on them is to overflow.
_OVERFLOW_SCALE = 1e30


class Solution:
    """Each problem's feasible point, with the gradient from which its certificate follows."""

    def __init__(self, problem: Problem, state: HostState, plan: Plan, budget: Budget):
        self.problem, self.state, self.plan, self.budget = problem, state, plan, budget
        """`plan` is the last that applied to the whole batch, and `problem` has its matrices."""
        self.status, self.is_float64 = np.zeros(len(problem), int), np.zeros(len(problem), bool)
        self.violation, self.tol_scale, self.rounding_error = np.zeros((3, len(problem)))
        """A bound relative to `tol_scale`, and what rounding adds to it in the gradient's unit."""


class _Attempt(NamedTuple):
    """Some of a batch's problems, and where and how to continue them."""

    problem: Problem
    state: HostState
    plan: Plan
    budget: Budget
    error_bound: np.ndarray | None = None
    """That of the gradient, unless it is one product with the problem's matrix."""

    def select_problems(self, indices: np.ndarray) -> "_Attempt":
        if len(indices) == len(self.problem):
            return self
        problem, state = self.problem.select_problems(indices), self.state.select_problems(indices)
        error = None if self.error_bound is None else self.error_bound[indices]
        return _Attempt(problem, state, self.plan, self.budget.select_problems(indices), error)


def solve_batch(
    problem: Problem,
    plan: Plan,
    monitor: Monitor,
    initial_beta: np.ndarray | None = None,
    workspace: Workspace | None = None,
) -> Solution:
    """Solve and certify until the two agree, moving to a new plan wherever one fails.

    Raises OverflowError if the kernel's values are not finite in any precision.
    """
    if monitor.is_expired and problem.gram.matrices is None:
        plan = plan.adapt_to_deadline()
    monitor.show_plan(plan)
    problem = prepare_matrices(problem, plan, workspace)
    budget = Budget(problem, plan.options.max_iter, monitor)
    with ThreadPoolExecutor(1, "jaxsvm") as background:
        # The first working set's solver has to be compiled too, which leaves a core idle.
        if plan.has_cheap_tiles and plan.method is Method.WORKING_SETS and can_start_threads():
            background.submit(problem.gram.source.compile_products)
        state = compute_initial_state(problem, initial_beta, plan, monitor)
        solution = Solution(problem, state, plan, budget)
        _run_attempt(_Attempt(problem, state, plan, budget), solution)
    if (has_failed := solution.status != Status.CONVERGED).any():
        scale = solution.problem.gram.estimate_scale()[has_failed]
        if (solution.status == Status.NON_FINITE).any() or scale.max() > _OVERFLOW_SCALE:
            raise OverflowError
    budget.record_violation(solution.violation, np.inf, slice(None))
    return solution


def prepare_matrices(problem: Problem, plan: Plan, workspace: Workspace | None = None) -> Problem:
    """Materialize the problems' matrices, if the plan solves them whole."""
    if plan.method is not Method.DENSE:
        return problem
    return replace(problem, gram=problem.gram.materialize_submatrices(plan.matrix_size, workspace))


@np.errstate(all="ignore")
def _run_attempt(attempt: _Attempt, solution: Solution) -> None:
    """Run one solver, record its certificate, and follow up on the problems that failed."""
    problem, state, plan, budget, error = attempt
    solver_type = _SOLVERS[plan.method]
    if len(problem) == len(solution.problem):
        solution.problem, solution.plan = problem, plan
    if (size := solver_type.get_batch_size(problem)) < len(problem):
        parts = split_range(len(problem), 1, size)
        thread_count = 1 if plan.is_serial else min(len(parts), get_thread_count())
        attempt = attempt._replace(plan=plan.divide_memory(thread_count))
        attempts = [attempt.select_problems(np.r_[part]) for part in parts]
        run = partial(_run_attempt, solution=solution)
        list(map(run, attempts) if plan.is_serial else map_in_threads(run, attempts))
        return None

    solver = solver_type(problem, state, plan, budget)
    status, result = run_solver(solver), solver.get_result()
    if result.next_plan is not None:
        problem = prepare_matrices(problem, result.next_plan)
        return _run_attempt(_Attempt(problem, solver.state, result.next_plan, budget), solution)
    certificate = _certify_result(attempt, result)
    state, violation, bound, error = certificate
    scale = problem.compute_tol_scale(state, violation)

    is_proven = bound / scale <= plan.options.tol
    is_finite = np.isfinite(violation) & (status != Status.NON_FINITE)
    # A retry cannot improve on a violation that is within its own rounding error.
    is_done = is_proven & (violation <= np.fmax(plan.target_violation * scale, bound - violation))
    is_contradicted = is_finite & ~is_done & (status == Status.CONVERGED)
    is_exhausted = budget.iteration_counts >= budget.limit
    failure = np.where(is_exhausted, Status.OUT_OF_STEPS, Status.STALLED)
    status = np.where(is_contradicted, failure, status)
    status = np.where(is_finite, np.where(is_proven, Status.CONVERGED, status), Status.NON_FINITE)
    indices, is_float64 = budget.indices, problem.gram.backend.is_float64
    solution.state.beta[indices], solution.state.gradient[indices] = state
    solution.status[indices], solution.violation[indices] = status, bound / scale
    solution.tol_scale[indices], solution.rounding_error[indices] = scale, bound - violation
    solution.is_float64[indices] = is_float64

    # Float32 cannot tell a small margin from none.
    is_unresolved = np.isinf(scale) & (not is_float64)
    is_pending = (status == Status.STALLED) | is_contradicted
    attempt = _Attempt(problem, state, plan, budget, error)
    for mask, next_plan in (is_contradicted, plan.tighten_tolerance), (True, plan.choose_fallback):
        if (mask := mask & is_pending).any() and (new_plan := next_plan()):
            _continue_with(attempt.select_problems(np.flatnonzero(mask)), new_plan, solution)
            is_pending &= ~mask
    has_failed = (is_pending & ~is_proven) | ~is_finite
    needs_precision = is_unresolved | (has_failed & (is_float64 or plan.may_use_float64))
    if needs_precision.any() and problem.gram.refined is not None:
        _refine_precision(attempt.select_problems(np.flatnonzero(needs_precision)), solution)
    return None


def _certify_result(attempt: _Attempt, result: SolverResult) -> Certificate:
    problem, start, plan, _, start_error = attempt
    beta = result.beta if plan.retry_count else snap_to_vertex(problem.qp, result.beta)
    if result.gradient is None or result.total_variation is None or beta is not result.beta:
        return certify_state(problem, problem.compute_state(beta), plan.options.tol)
    state = State(beta, result.gradient.copy())
    if start_error is None:
        error = bound_gradient_error(problem, state, abs(start.beta) + result.total_variation)
    else:
        error = start_error + bound_gradient_error(problem, state, result.total_variation)
    return certify_state(problem, state, plan.options.tol, error)


def _continue_with(attempt: _Attempt, plan: Plan, solution: Solution) -> None:
    attempt.budget.monitor.show_plan(plan)
    _run_attempt(attempt._replace(plan=plan), solution)


def _refine_precision(attempt: _Attempt, solution: Solution) -> None:
    """Continue with a more accurate matrix: from the same β, unless its gradient is not finite."""
    problem, (beta, gradient), plan, budget, _ = attempt
    plan = plan.refine_precision()
    problem = prepare_matrices(replace(problem, gram=cast(IndexedGram, problem.gram.refined)), plan)
    beta = np.where(np.isfinite(gradient).all(axis=1, keepdims=True), beta, 0)
    state = compute_initial_state(problem, beta, plan, budget.monitor)
    _continue_with(_Attempt(problem, state, plan, budget), plan, solution)
