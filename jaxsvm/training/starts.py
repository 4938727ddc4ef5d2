"""The feasible point at which a solve begins."""

from dataclasses import replace

import numpy as np

from jaxsvm.problem.batch import Problem
from jaxsvm.problem.feasibility import make_feasible
from jaxsvm.problem.qp import HostState, State
from jaxsvm.training.control import Budget, Monitor
from jaxsvm.training.dense import DenseSolver
from jaxsvm.training.loop import run_solver
from jaxsvm.training.plan import Method, Plan

# A problem of this many working sets starts from a sample of one, solved to this tolerance.
_MIN_SAMPLED_WORKING_SETS, _SAMPLE_TOL = 3, 0.05
# The sample must have this many variables to fill, and may take this many steps per variable.
_MIN_FILLED_COUNT, _SAMPLE_STEPS_PER_VARIABLE = 32, 8


@np.errstate(all="ignore")
def compute_initial_state(
    problem: Problem, initial_beta: np.ndarray | None, plan: Plan, monitor: Monitor
) -> HostState:
    """Make any `initial_beta` feasible, or choose a cold start, and compute its gradient."""
    qp, zeros = problem.qp, np.zeros(problem.qp.linear.shape)
    if initial_beta is None or not initial_beta.any():
        if not qp.totals.any():
            return problem.compute_state(zeros)
        order = _rank_by_sample(problem, plan, monitor)
        zeros[:, order] = make_feasible(qp.select_variables(order), zeros)
        return problem.compute_state(zeros)
    if qp.totals.any():
        sums = qp.sum_groups(initial_beta)
        factors = qp.broadcast_groups(np.where(sums != 0, qp.totals / sums, 0))
        return problem.compute_state(make_feasible(qp, qp.add_step(zeros, factors * initial_beta)))

    # With zero totals, every multiple of a feasible point is feasible up to the bounds. The best
    # multiple follows a change of C, and leaves an optimum where it is.
    bounds = np.where(initial_beta > 0, qp.upper, qp.lower)
    ratios = np.where(initial_beta * np.sign(bounds) > 0, bounds / initial_beta, np.inf)
    max_factor = ratios.min(axis=1, keepdims=True)
    beta = make_feasible(qp, qp.add_step(zeros, initial_beta * np.minimum(max_factor, 1)))
    product = problem.gram.matvec(beta)
    slope, curvature = ((v * beta).sum(axis=1, keepdims=True) for v in (qp.linear, product))
    factor = np.where(curvature > 0, np.clip(-slope / curvature, 1, np.maximum(max_factor, 1)), 1)
    return State(qp.add_step(zeros, factor * beta), factor * product + qp.linear)


def _rank_by_sample(problem: Problem, plan: Plan, monitor: Monitor) -> np.ndarray | slice:
    """Order the variables by how strongly the solution of a sample would have them filled.

    Non-zero totals make many variables start at their bounds. Filled in row order, most are the
    wrong ones, and each costs a column of kernel values to fill and another to empty.
    """
    qp, size, count = problem.qp, plan.matrix_size, problem.variable_count
    is_large = plan.method is Method.WORKING_SETS and count >= _MIN_SAMPLED_WORKING_SETS * size
    # A row's two variables can be filled so that they cancel, which is the better start.
    if not is_large or len(problem) > 1 or problem.gram.copies > 1 or monitor.is_expired:
        return slice(None)
    capacity = qp.sum_groups(qp.upper - qp.lower)
    indices = np.sort(np.random.default_rng(0).choice(count, size, replace=False))
    sample = problem.select_variables(indices)
    lower, upper = sample.qp.lower, sample.qp.upper
    sample_capacity = sample.qp.sum_groups(upper - lower)
    if (abs(qp.totals) / capacity).min() * size < _MIN_FILLED_COUNT or not sample_capacity.all():
        return slice(None)
    growth = sample.qp.broadcast_groups(capacity / sample_capacity)
    sample_qp = replace(sample.qp, lower=growth * lower, upper=growth * upper)
    sample = replace(sample, gram=sample.gram.materialize_submatrices(size), qp=sample_qp)
    state = sample.compute_state(make_feasible(sample_qp, 0 * lower))
    budget = Budget(sample, _SAMPLE_STEPS_PER_VARIABLE * size, monitor.copy_without_bar())
    run_solver(solver := DenseSolver(sample, state, plan.to_auxiliary(_SAMPLE_TOL), budget))
    beta = np.zeros(qp.linear.shape)
    beta[:, indices] = solver.get_result().beta
    gradient = problem.compute_state(beta).gradient
    return np.argsort(gradient * qp.broadcast_groups(np.sign(qp.totals)))[0]
