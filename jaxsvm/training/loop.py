"""The protocol of a solver, and the loop that runs one until each of its problems has ended."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from jaxsvm.problem.batch import Problem
from jaxsvm.problem.qp import HostState
from jaxsvm.problem.status import RUNNING, determine_status
from jaxsvm.runtime.threads import check_cancelled
from jaxsvm.training.control import Budget
from jaxsvm.training.plan import Plan

# A problem has stalled after this many steps in a row that each reduced neither the violation by
# a tenth nor the objective by more than its solver's `min_relative_decrease`.
_MAX_IDLE_STEPS = 8


class StepResult(NamedTuple):
    """What a step achieved for each problem."""

    objective_decrease: np.ndarray | float = np.inf
    is_stalled: np.ndarray | bool = False
    """Whether the solver has found that it cannot reach the tolerance."""


class SolverResult(NamedTuple):
    """Where a solver ended."""

    beta: np.ndarray
    gradient: np.ndarray | None = None
    total_variation: np.ndarray | None = None
    """Each variable's absolute steps summed, if `gradient` is a sum of products with the matrix."""
    next_plan: Plan | None = None
    """The plan under which to continue, if the solver has outgrown its own."""


class Solver(ABC):
    """Holds the iterates of a batch of problems, and improves them step by step."""

    min_relative_decrease = 1e-9
    """The fraction of the objective's decrease so far under which a step has made no progress."""

    def __init__(self, problem: Problem, state: HostState, plan: Plan, budget: Budget):
        self.problem, self.state, self.plan, self.budget = problem, state, plan, budget

    @classmethod
    def get_batch_size(cls, problem: Problem) -> int:
        """Return how many of these problems one instance can take."""
        return 1

    def measure_violation(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each problem's KKT violation, and the scale of its tolerance."""
        violation = self.problem.qp.compute_violation(self.state)
        violation[~np.isfinite(self.state.gradient).all(axis=1)] = np.nan
        return violation, self.problem.compute_tol_scale(self.state, violation)

    @abstractmethod
    def take_step(
        self, violation: np.ndarray, scale: np.ndarray, tol: np.ndarray, limit: np.ndarray
    ) -> StepResult:
        """Move toward `tol`, and charge the budget. A problem that has ended has a `limit` of 0."""

    @abstractmethod
    def get_result(self) -> SolverResult:
        """Return feasible points."""


@np.errstate(all="ignore")
def run_solver(solver: Solver, min_tol: float = 0.0, records: bool = True) -> np.ndarray:
    """Step until each problem has reached the plan's target or `min_tol`; return their statuses."""
    plan, budget, count = solver.plan, solver.budget, len(solver.problem)
    status, is_stalled = np.full(count, RUNNING), np.zeros(count, bool)
    best_violation, (total_decrease, idle_steps) = np.full(count, np.inf), np.zeros((2, count))
    while True:
        check_cancelled()
        (violation, scale), counts = solver.measure_violation(), budget.iteration_counts
        target = np.where(counts > budget.grace_limit, plan.options.tol, plan.target_violation)
        tol, is_running = np.maximum(plan.headroom * target * scale, min_tol), status == RUNNING
        if records:
            budget.record_violation(violation / scale, plan.target_violation, is_running)
        # However late it starts, a problem gets one step, so that its model is usable.
        is_expired = budget.monitor.is_expired and counts > 0
        ended = determine_status(violation, tol, counts >= budget.limit, is_stalled, is_expired)
        status = np.where(is_running, ended, status)
        if not (is_running := status == RUNNING).any():
            return status
        limit = is_running * (budget.limit - counts)
        decrease, cannot_converge = solver.take_step(violation, scale, tol, limit)
        total_decrease += np.where(np.isfinite(decrease), np.maximum(decrease, 0), 0)
        has_progressed = decrease > solver.min_relative_decrease * total_decrease
        has_progressed |= violation < 0.9 * best_violation
        idle_steps = np.where(has_progressed, 0, idle_steps + 1)
        best_violation = np.minimum(best_violation, violation)
        is_stalled = cannot_converge | (idle_steps > _MAX_IDLE_STEPS)
