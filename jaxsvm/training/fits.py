"""Fitting each formulation: pose a batch of dual problems, solve it, and read the models off."""

from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from jaxsvm.gram.base import Gram
from jaxsvm.gram.dense import sum_copies
from jaxsvm.gram.indexed import IndexedGram
from jaxsvm.problem.batch import Problem
from jaxsvm.problem.decomposition import BinaryProblems
from jaxsvm.problem.formulations import (
    REGRESSION_COPIES,
    compute_one_class_offset,
    compute_one_class_tol_scale,
    compute_target_scale,
    pose_classification,
    pose_nu_classification,
    pose_nu_regression,
    pose_one_class,
    pose_regression,
    split_regression_coef,
)
from jaxsvm.problem.qp import HostQP
from jaxsvm.problem.status import Status
from jaxsvm.runtime.containers import subsample_indices
from jaxsvm.runtime.memory import Workspace
from jaxsvm.training.solve import Solution
from jaxsvm.training.trainer import Trainer

# A margin under this fraction of the gradient's terms is rounding error: there is none.
_ZERO_MARGIN_RTOL = 1e-12
# Nor is there one between reduced hulls whose squared distance is under the first fraction of the
# rows' spread, where decomposition would take millions of steps. Float32 resolves only the second.
_TOUCHING_HULLS_RTOL, _FLOAT32_HULLS_RTOL = 1e-8, 1e-6
# That spread is measured on this many rows, of problems too large to solve to rounding level.
_SPREAD_SAMPLE_SIZE, _MIN_TOUCHING_HULLS_ROWS = 32, 256
# Regression with C=inf is solved with this bound, in units of target over kernel value.
_UNBOUNDED_COST = 1e11


@dataclass(frozen=True)
class Summary:
    """Everything about some fitted functions but their coefficients: one entry for each."""

    intercept: np.ndarray
    status: np.ndarray
    iteration_count: np.ndarray
    violation: np.ndarray
    duality_gap: np.ndarray
    squared_norm: np.ndarray
    prediction_tol: np.ndarray
    """How far its values may be from their float64 ones: zero if it needed float64 itself."""


@dataclass(frozen=True)
class Fit:
    """Functions Σ coef k(x, row) + intercept, along the first axis."""

    coef: np.ndarray
    bound_scale: np.ndarray
    """(problems, 1) The largest coefficient that a row of unit weight may have."""
    summary: Summary
    solution: Solution
    scale: np.ndarray | float = 1.0
    """The factor from the solution's functions to these; zero for a classifier with no margin."""

    def rescale_functions(self, factor: np.ndarray) -> "Fit":
        """Multiply each function by a non-negative factor."""
        summary = replace(
            self.summary,
            intercept=factor * self.summary.intercept,
            duality_gap=factor**2 * self.summary.duality_gap,
            squared_norm=factor**2 * self.summary.squared_norm,
            prediction_tol=factor * self.summary.prediction_tol,
        )
        coef, bound_scale = factor[:, None] * self.coef, factor[:, None] * self.bound_scale
        return Fit(coef, bound_scale, summary, self.solution, factor * self.scale)

    def update_summary(self, **changes: np.ndarray) -> "Fit":
        return replace(self, summary=replace(self.summary, **changes))


@np.errstate(all="ignore")
def _read_fit(solution: Solution, bound_scale: float) -> Fit:
    qp, state, tol = solution.problem.qp, solution.state, solution.plan.options.tol
    summary = Summary(
        intercept=-qp.estimate_multipliers(state).mean(axis=1),
        status=solution.status,
        iteration_count=solution.budget.iteration_counts,
        violation=solution.violation,
        duality_gap=qp.compute_duality_gap(state),
        squared_norm=np.maximum((state.beta * (state.gradient - qp.linear)).sum(axis=1), 0),
        prediction_tol=np.where(solution.is_float64, 0, tol * solution.tol_scale),
    )
    coef = sum_copies(state.beta, solution.problem.gram.copies)
    return Fit(coef, np.full((len(coef), 1), bound_scale), summary, solution)


class Formulation(NamedTuple):
    """A classifier's objective: a cost C of slack or of its square, or a fraction nu of errors."""

    C: float = 1.0
    is_squared: bool = False
    nu: float | None = None


def pose_soft_margin(
    gram: IndexedGram, signs: np.ndarray, costs: np.ndarray, is_squared: bool = False
) -> Problem:
    """Pose the hinge loss, or its square: a diagonal shift, and no upper bound."""
    if is_squared:
        gram = replace(gram, shift=np.divide(0.5, costs, np.zeros(costs.shape), where=costs > 0))
        costs = np.where(costs > 0, np.inf, 0)
    return Problem(gram, pose_classification(signs, costs), np.ones(len(signs)))


def fit_classifiers(
    trainer: Trainer,
    problems: BinaryProblems,
    weights: np.ndarray,
    formulation: Formulation,
    initial_coef: np.ndarray | None,
) -> Fit:
    """Fit soft-margin classifiers, nu-classifiers or, with C=inf, maximal-margin ones."""
    gram, signs = IndexedGram(trainer.gram, problems.rows), problems.signs
    C, is_squared, nu = formulation
    if nu is not None:
        qp = pose_nu_classification(signs, weights, nu * weights.sum(axis=1) / 2)
        return _fit_hulls(trainer, gram, qp, initial_coef)
    if np.isinf(C):
        qp = pose_nu_classification(signs, 2 * abs(signs), np.ones(len(signs)))
        fit = _fit_hulls(trainer, gram, qp, initial_coef)
        return replace(fit, bound_scale=fit.bound_scale + np.inf)
    problem = pose_soft_margin(gram, signs, C * weights, is_squared)
    try:
        fit = _read_fit(trainer.solve_problems(problem, initial_coef), C)
    except OverflowError:
        if trainer.is_positive_semidefinite or not is_squared:
            raise
        raise ValueError(
            'The kernel is indefinite on this data, so loss="squared_hinge" has no minimum at '
            f'C={C:g}. Use loss="hinge", a smaller C or a positive semi-definite kernel.'
        ) from None
    return _read_squared_hinge(fit, signs, C * weights) if is_squared else fit


def _read_squared_hinge(fit: Fit, signs: np.ndarray, costs: np.ndarray) -> Fit:
    """Replace the gap and ‖w‖² of the problem with a shifted diagonal by the squared hinge's."""
    # The dual's slacks are α / 2C; the primal's are what the function leaves of each margin.
    dual_slack = abs(fit.coef) / (2 * np.where(costs > 0, costs, 1))
    shortfall = dual_slack - signs * (fit.solution.state.gradient + fit.summary.intercept[:, None])
    slack = np.maximum(shortfall, 0)
    gap = (costs * ((slack - dual_slack) ** 2 + 2 * dual_slack * (slack - shortfall))).sum(axis=1)
    norm = np.maximum(fit.summary.squared_norm - (abs(fit.coef) * dual_slack).sum(axis=1), 0)
    return fit.update_summary(duality_gap=gap, squared_norm=norm)


@np.errstate(all="ignore")
def _fit_hulls(trainer: Trainer, gram: IndexedGram, qp: HostQP, initial: np.ndarray | None) -> Fit:
    """Solve to a tolerance relative to the margin ρ, and scale each function to a margin of one."""
    total, max_bound, kernel_scale = qp.totals[:, 0], qp.upper.max(axis=1), gram.estimate_scale()
    min_margin = _ZERO_MARGIN_RTOL * kernel_scale * np.sqrt(total * np.minimum(max_bound, total))
    problem = Problem(gram, qp, min_margin, uses_margin_scale=True)
    is_large = problem.variable_count > _MIN_TOUCHING_HULLS_ROWS
    if is_large and trainer.plan.detects_touching_hulls and trainer.is_positive_semidefinite:
        spreads = np.array([_measure_spread(gram.source, rows) for rows in gram.rows])
        norms = np.array([_FLOAT32_HULLS_RTOL * kernel_scale, _TOUCHING_HULLS_RTOL * spreads])
        norms = np.where(max_bound < total, norms * total**2, -np.inf)
        problem = replace(problem, min_squared_norm=norms.T)
    solution = trainer.solve_problems(problem, initial)
    fit, margin = _read_fit(solution, 1.0), problem.compute_margin(solution.state)
    # Far from the optimum the multipliers say little; this bound on ρ is always positive.
    is_cut_short = np.isin(solution.status, (Status.OUT_OF_STEPS, Status.OUT_OF_TIME))
    lower_bound = fit.summary.squared_norm / abs(fit.coef).sum(axis=1)
    margin = np.where(is_cut_short, np.maximum(margin, lower_bound), margin)
    has_margin = (margin > min_margin) & np.isfinite(solution.tol_scale)
    fit = fit.rescale_functions(np.where(has_margin, 1 / margin, 0))
    return fit.update_summary(
        status=np.where(has_margin, solution.status, Status.CONVERGED),
        violation=np.where(has_margin, solution.violation, 0),
        prediction_tol=np.where(has_margin, fit.summary.prediction_tol, np.inf),
    )


def _measure_spread(gram: Gram, rows: np.ndarray) -> float:
    """Return half the median squared distance in feature space between a sample of rows."""
    sample = subsample_indices(np.unique(rows), _SPREAD_SAMPLE_SIZE)
    gram = gram if gram.backend.is_float64 else cast(Gram, gram.refined)
    K = gram.compute_submatrix(sample, _SPREAD_SAMPLE_SIZE, Workspace())
    K = K[: len(sample), : len(sample)]
    return float(np.median((K.diagonal()[:, None] + K.diagonal()) / 2 - K))


def index_all_rows(gram: Gram, row_count: int, copies: int = 1) -> IndexedGram:
    """Return the matrix of a single problem on every row."""
    return IndexedGram(gram, np.arange(row_count).repeat(copies)[None], copies)


def fit_regressor(
    trainer: Trainer,
    targets: np.ndarray,
    weights: np.ndarray,
    C: float,
    initial_coef: np.ndarray | None,
    epsilon: float = 0.0,
    nu: float | None = None,
) -> Fit:
    """Fit a tube of half-width `epsilon`, or one that excludes at most a fraction `nu` of rows."""
    gram = index_all_rows(trainer.gram, len(targets), REGRESSION_COPIES)
    center, scale = map(float, compute_target_scale(targets, weights))
    cost = _UNBOUNDED_COST / gram.estimate_scale()[0] / weights.min() if np.isinf(C) else C / scale
    targets, costs = (targets[None] - center) / scale, cost * weights[None]
    if nu is None:
        qp = pose_regression(targets, costs, epsilon / scale)
    else:
        qp = pose_nu_regression(targets, costs, nu)
    initial = None if initial_coef is None else split_regression_coef(initial_coef) / scale
    fit = _read_fit(
        trainer.select_single_problem(len(weights)).solve_problems(
            Problem(gram, qp, np.ones(1)), initial
        ),
        cost,
    )
    if np.isinf(C) and (abs(fit.coef) > 0.5 * costs).any():
        raise ValueError(
            "No function of this kernel passes within epsilon of every target, so C=inf has no "
            "solution. Use a finite C or a larger epsilon."
        )
    # Rescaling must leave a coefficient at its bound exactly there, and none beyond it.
    is_at_bound, fit = abs(fit.coef) >= costs, fit.rescale_functions(np.array([scale]))
    coef = np.where(is_at_bound, np.copysign(C * weights, fit.coef), fit.coef)
    fit = replace(fit, coef=coef, bound_scale=np.array([[C]]))
    return fit.update_summary(intercept=fit.summary.intercept + center)


def fit_support(
    trainer: Trainer,
    weights: np.ndarray,
    nu: float,
    diagonal: np.ndarray | float,
    initial_coef: np.ndarray | None,
) -> Fit:
    """Fit a plane or, given K's diagonal, a sphere, that excludes at most a fraction nu of rows."""
    gram = index_all_rows(trainer.gram, len(weights))
    qp = pose_one_class(weights[None], nu, diagonal)
    problem = Problem(gram, qp, compute_one_class_tol_scale(qp, gram.estimate_scale()))
    solution = trainer.select_single_problem(len(weights)).solve_problems(problem, initial_coef)
    fit = _read_fit(solution, 1.0)
    tol = fit.summary.prediction_tol
    offset = compute_one_class_offset(qp, solution.state, solution.rounding_error, tol)
    return fit.update_summary(intercept=-offset, prediction_tol=tol / 4)
