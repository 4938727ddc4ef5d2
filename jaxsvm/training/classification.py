"""Fitting and calibrating all the binary problems of a classifier."""

from typing import NamedTuple

import numpy as np

from jaxsvm.problem.batch import Problem
from jaxsvm.problem.calibration import CONSTANT_SIGMOID, estimate_sigmoid
from jaxsvm.problem.decomposition import MulticlassDecomposition
from jaxsvm.problem.status import Status
from jaxsvm.training.fits import Fit, Formulation, Summary, fit_classifiers, pose_soft_margin
from jaxsvm.training.folds import CALIBRATION_FOLDS, compute_calibration_values
from jaxsvm.training.job import Workload
from jaxsvm.training.schedule import Batch, run_batches, schedule_batches
from jaxsvm.training.trainer import Trainer


class ClassifierFit(NamedTuple):
    """Every problem's function. Coefficients and their bounds have the layout of `dual_coef_`."""

    coef: np.ndarray
    bound_scale: np.ndarray
    summary: Summary
    history: np.ndarray
    has_margin: np.ndarray
    sigmoids: np.ndarray
    """(fields, problems) The fields of `SigmoidEstimate`, if there were folds."""


def describe_workload(decomposition: MulticlassDecomposition, C: float) -> Workload:
    """Describe a classifier's problems for the planner."""
    return Workload(
        largest_row_count=max(int(decomposition.problem_sizes.max()), 1),
        cost=C * decomposition.distinct.weights.mean(),
        problem_count=len(decomposition.problem_sizes),
        problems_per_row=decomposition.output_count,
        has_class_pairs=decomposition.scheme == "ovo",
    )


def fit_binary_problems(
    trainer: Trainer,
    decomposition: MulticlassDecomposition,
    formulation: Formulation,
    initial_coef: np.ndarray | None = None,
    folds: np.ndarray | None = None,
) -> ClassifierFit:
    """Fit every problem, from `initial_coef` if given, and calibrate it if there are `folds`."""
    sizes, classes = decomposition.problem_sizes, decomposition.problem_classes
    count = trainer.monitor.problem_count = len(sizes)
    coef, bound_scale = np.zeros((2, decomposition.output_count, len(decomposition.distinct.rows)))
    # A problem with an empty side is a constant, and is not scheduled.
    summary = Summary(
        decomposition.constant_values.copy(),
        np.full(count, Status.CONVERGED.value),
        np.zeros(count, int),
        *np.zeros((4, count)),
    )
    summary.prediction_tol[:] = np.inf
    histories = [np.outer(np.flatnonzero(sizes == 0), [1.0, 0, 0])]
    has_margin = np.ones(count, bool)
    sigmoids = np.array(CONSTANT_SIGMOID)[:, None].repeat(count * (folds is not None), axis=1)

    if folds is not None:
        distinct_weights = decomposition.distinct.sum_groups(decomposition.sample_weights)

    def fit_batch(batch: Batch) -> None:
        indices, batch_trainer = batch.indices, trainer.select_batch(batch)
        problems = decomposition.build_problems(indices)
        (weights, factors), is_member = decomposition.compute_weights(problems), problems.signs != 0
        initial = None
        if initial_coef is not None:
            initial = initial_coef[problems.outputs, problems.rows] * is_member
        fit = fit_classifiers(batch_trainer, problems, weights, formulation, initial)

        entries = problems.outputs[is_member], problems.rows[is_member]
        coef[entries] = fit.coef[is_member]
        bound_scale[entries] = np.broadcast_to(fit.bound_scale * factors, weights.shape)[is_member]
        for name, values in vars(fit.summary).items():
            getattr(summary, name)[indices] = values
        has_margin[indices] = np.asarray(fit.scale) > 0
        history = fit.solution.budget.build_history()
        history[:, 0] = indices[history[:, 0].astype(int)]
        histories.append(history)
        if folds is not None:
            problem = _pose_equivalent_problem(fit, problems.signs, weights, formulation)
            values = compute_calibration_values(batch_trainer, fit, problem, folds[problems.rows])
            sample_weights = distinct_weights[problems.rows] * is_member
            estimates = np.array(estimate_sigmoid(*values, problems.signs, sample_weights, weights))
            sigmoids[:, indices[has_margin[indices]]] = estimates[:, has_margin[indices]]

    repeat_count = 1 if folds is None else CALIBRATION_FOLDS
    run_batches(fit_batch, schedule_batches(trainer.plan, sizes, classes, repeat_count), classes)
    history = np.concatenate(histories)
    history = history[np.argsort(history[:, 0], kind="stable")]
    return ClassifierFit(coef, bound_scale, summary, history, has_margin, sigmoids)


def _pose_equivalent_problem(
    fit: Fit, signs: np.ndarray, weights: np.ndarray, formulation: Formulation
) -> Problem:
    """Pose the soft-margin problems that have the same solutions, on the same matrices."""
    if np.isinf(formulation.C):
        # No fold's ‖w‖² = Σ|β| exceeds that of all rows, so no β reaches this bound.
        costs = abs(signs) * abs(fit.coef).sum(axis=1, keepdims=True)
    else:
        costs = weights * fit.bound_scale
    return pose_soft_margin(fit.solution.problem.gram, signs, costs, formulation.is_squared)
