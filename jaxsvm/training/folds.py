"""Folds, which are a problem with some bounds at zero: for calibration, and along a path of C."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxsvm.gram.dense import sum_copies
from jaxsvm.problem.batch import Problem
from jaxsvm.problem.feasibility import make_feasible
from jaxsvm.problem.status import Status
from jaxsvm.training.fits import Fit
from jaxsvm.training.solve import Solution, prepare_matrices
from jaxsvm.training.trainer import Trainer

CALIBRATION_FOLDS = 5
# A sigmoid gains nothing from values that are more accurate than this fraction of their spread, or
# of the margin.
_CALIBRATION_TOL = 3e-2
# The solution on all rows is where the final fit starts, which then seldom has anything left to do.
_ALL_ROWS_TOL_SCALE = 0.5


def solve_folds(
    trainer: Trainer, problem: Problem, factors: np.ndarray, initial_beta: np.ndarray
) -> Solution:
    """Solve each problem with its bounds multiplied by each of its (problems, folds, n) factors."""
    problem = problem.select_problems(np.arange(len(problem)).repeat(factors.shape[1]))
    qp, factors = problem.qp, factors.reshape(len(problem), -1)
    lower, upper = (np.where(factors > 0, bound, 0) * factors for bound in (qp.lower, qp.upper))
    problem = replace(problem, qp=replace(qp, lower=lower, upper=upper))
    initial_beta = make_feasible(problem.qp, initial_beta.reshape(factors.shape))
    return trainer.solve_problems(problem, initial_beta)


def assign_folds(boundaries: np.ndarray, rng: np.random.RandomState, aligned: bool) -> np.ndarray:
    """Assign each class's rows to the calibration folds in a random order.

    If `aligned`, every class starts at fold 0, so that a fold keeps small classes in balance.
    """
    classes = np.repeat(np.arange(len(boundaries) - 1), np.diff(boundaries))
    positions = np.lexsort((rng.random_sample(len(classes)), classes)).argsort()
    return (positions - aligned * boundaries[classes]) % CALIBRATION_FOLDS


def _compute_decision_values(solution: Solution) -> np.ndarray:
    """Return the decision value of each variable's row, without a diagonal shift's own term."""
    qp, state, shift = solution.problem.qp, solution.state, solution.problem.gram.shift
    values = state.gradient - qp.estimate_multipliers(state).mean(axis=1, keepdims=True) - qp.linear
    return values if shift is None else values - shift * state.beta


def compute_calibration_values(
    trainer: Trainer, fit: Fit, problem: Problem, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's decision value without its fold, and with all rows.

    `problem` is the soft-margin problem that `fit` solves. A fold whose removal would change
    nothing or leave one class, or that comes after a stall or the deadline, keeps the full values.
    """
    qp, tol = problem.qp, trainer.plan.options.tol
    fitted = np.reshape(fit.scale, (-1, 1)) * _compute_decision_values(fit.solution)
    is_held_out = folds[:, None] == np.arange(CALIBRATION_FOLDS)[:, None]
    is_usable = (is_held_out & (fit.coef != 0)[:, None]).any(axis=2)
    for bound in (qp.lower, qp.upper):
        is_usable &= (~is_held_out & (bound != 0)[:, None]).any(axis=2)
    is_usable &= (fit.summary.status != Status.STALLED)[:, None]
    if trainer.monitor.is_expired or not is_usable.any():
        return fitted, fitted
    # With a small C, all values lie within a small fraction of the margin.
    spread = np.minimum(fitted.std(axis=1, where=qp.linear != 0), 1)
    problem = replace(problem, tol_scale=np.maximum(1, _CALIBRATION_TOL * spread / tol))
    plan, monitor = fit.solution.plan.to_auxiliary(), trainer.monitor.copy_without_bar()
    problems, fold_indices = np.nonzero(is_usable)
    masks = is_held_out[problems, fold_indices]
    solution = solve_folds(
        replace(trainer, plan=plan, monitor=monitor),
        problem.select_problems(problems),
        1.0 * ~masks[:, None],
        fit.coef[problems],
    )
    held_out, (owners, variables) = fitted.copy(), np.nonzero(masks)
    held_out[problems[owners], variables] = _compute_decision_values(solution)[masks]
    return held_out, fitted


class PathPoint(NamedTuple):
    """The solutions at one C, with shape (problems, weightings, ...)."""

    coef: np.ndarray
    intercept: np.ndarray
    has_converged: np.ndarray


def solve_path(
    trainer: Trainer, problem: Problem, weights: np.ndarray, costs: Sequence[float]
) -> Iterator[PathPoint]:
    """Solve problems posed with unit costs at each ascending C, times each of their weightings.

    `weights` is (problems, weightings, rows), and the first weighting has all the data. Each other
    starts from its solution, displaced as it was at the last C.
    """
    copies, shape = problem.gram.copies, weights.shape[:2]
    problem = prepare_matrices(problem, trainer.plan, trainer.workspace)
    weights = weights.repeat(copies, 2)
    problem = replace(problem, tol_scale=np.full(len(problem), _ALL_ROWS_TOL_SCALE))
    fold_problem = replace(problem, tol_scale=np.ones(len(problem)))
    all_rows, folds = weights[:, :1], weights[:, 1:]
    previous, offsets = 0 * all_rows, 0 * folds
    for previous_C, C in pairwise([costs[0], *costs]):
        # Variables at a bound follow the bound.
        initial = np.where(abs(previous) >= previous_C * all_rows, C / previous_C, 1) * previous
        full = solve_folds(trainer, problem, C * all_rows, initial)
        beta = full.state.beta[:, None]
        norms = np.linalg.norm([beta, previous], axis=-1, keepdims=True)
        growth = norms[0] / np.where(norms[1] > 0, norms[1], 1)
        rest = solve_folds(trainer, fold_problem, C * folds, beta + growth * offsets)
        previous, offsets = beta, rest.state.beta.reshape(folds.shape) - beta
        parts = [
            (
                sum_copies(each.state.beta, copies).reshape(shape[0], count, -1),
                -each.problem.qp.estimate_multipliers(each.state).reshape(shape[0], count),
                (each.status == Status.CONVERGED).reshape(shape[0], count),
            )
            for each, count in ((full, 1), (rest, shape[1] - 1))
        ]
        yield PathPoint(*(np.concatenate(pair, axis=1) for pair in zip(*parts, strict=True)))
