"""The fits of one kernel over all folds and values of C, for each kind of estimator."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxsvm.estimators.inputs import TrainingData
from jaxsvm.gram.indexed import IndexedGram
from jaxsvm.problem.batch import Problem
from jaxsvm.problem.decomposition import MulticlassDecomposition
from jaxsvm.problem.duplicates import DistinctRows, merge_duplicates
from jaxsvm.problem.expansion import KernelExpansion, Term, list_terms
from jaxsvm.problem.formulations import REGRESSION_COPIES, compute_target_scale, pose_regression
from jaxsvm.runtime.arrays import split_range
from jaxsvm.training.classification import describe_workload
from jaxsvm.training.control import Monitor
from jaxsvm.training.fits import index_all_rows, pose_soft_margin
from jaxsvm.training.folds import PathPoint, solve_path
from jaxsvm.training.job import Workload
from jaxsvm.training.schedule import Batch, run_batches, schedule_batches
from jaxsvm.training.trainer import Trainer

Split: TypeAlias = tuple[np.ndarray, np.ndarray]
# The folds' coefficients take at most this fraction of the cache's budget at a time.
_COEFFICIENT_FRACTION = 0.125
# Besides coefficients for each C, a fold has about this many vectors while it is being solved.
_VECTORS_PER_FOLD = 24


class FoldValues(NamedTuple):
    """The values of one fold's models, one for each C, on its scored rows."""

    values: np.ndarray
    """(Cs, rows, problems)"""
    has_converged: np.ndarray
    trained_classes: np.ndarray | None = None


class KernelSearch(ABC):
    """Every row has a variable, so a fold is only a set of weights."""

    distinct: DistinctRows
    trainer: Trainer
    all_rows_coef: np.ndarray
    """(Cs, outputs, distinct rows) The solutions on all the data, once there are `FoldValues`."""

    def __init__(self, model: Any, weights: np.ndarray, costs: np.ndarray, monitor: Monitor):
        self.model, self._weights, self._costs, self._monitor = model, weights, costs, monitor

    def _create_trainer(
        self, data: TrainingData, workload: Workload, boundaries: Any = None
    ) -> None:
        data = self.model._resolve_kernel(data, self._weights)
        self._output_count, workload = workload.problems_per_row, replace(workload, is_search=True)
        self.trainer = self.model._create_trainer(
            data, self.distinct, workload, Monitor(), boundaries
        )

    @abstractmethod
    def _solve_folds(
        self, weights: list[np.ndarray], tests: list[np.ndarray]
    ) -> Iterator[FoldValues]:
        """Fit each weighting; the first is all the data, and each other has its scored rows."""

    def iterate_folds(self, splits: Sequence[Split]) -> Iterator[FoldValues]:
        """Yield each split's values, solving as many at once as memory allows."""
        weights, distinct_indices = self._weights, np.empty(len(self._weights), np.intp)
        distinct_indices[self.distinct.members] = self.distinct.member_groups
        fold_bytes = 8 * len(weights) * (len(self._costs) * self._output_count + _VECTORS_PER_FOLD)
        count = max(int(_COEFFICIENT_FRACTION * self.trainer.plan.cache_bytes / fold_bytes), 2)
        for part in split_range(len(splits), 1, count):
            trains, tests = zip(*splits[part], strict=True)
            folds = [weights * np.bincount(train, minlength=len(weights)) for train in trains]
            scored_rows = [distinct_indices[test] for test in tests]
            yield from self._solve_folds([weights, *folds], scored_rows)

    def _solve_path(
        self, trainer: Trainer, problem: Problem, weights: Any, costs: Any, fraction: float
    ) -> PathPoint:
        """Return the path's arrays, with shape (Cs, weightings, problems, ...)."""
        points = []
        self._monitor.show_plan(trainer.plan)
        for point in solve_path(trainer, problem, weights, costs):
            points.append(point)
            self._monitor.advance_progress(fraction * (weights.shape[1] - 1))
        return PathPoint(*(np.array(each).swapaxes(1, 2) for each in zip(*points, strict=True)))

    def _compute_values(
        self, rows: np.ndarray, coef: np.ndarray, intercept: np.ndarray, class_sizes: Any = None
    ) -> np.ndarray:
        """Evaluate (Cs, outputs, distinct rows) coefficients as (Cs, rows, problems) values."""
        gram, (rows, positions) = self.trainer.gram, np.unique(rows, return_inverse=True)
        while gram.refined is not None:
            gram = gram.refined
        # The models of all Cs are one expansion, whose outputs are each C's problems in turn.
        offsets, terms, products = intercept.shape[1] * np.arange(len(coef))[:, None], [], []
        for span, _, outputs in list_terms(coef[0], class_sizes):
            weights = coef[..., span].reshape(len(coef) * len(outputs), -1).T
            if len(support := np.flatnonzero(weights.any(axis=1))):
                terms.append(Term(span, weights, (offsets + outputs).ravel()))
                products.append(gram.matvec(rows, span.start + support, weights[support]))
        expansion = KernelExpansion(None, None, terms, intercept.ravel())
        values = expansion.sum_terms(products, len(rows))
        return (values.reshape(len(rows), *intercept.shape) + intercept)[positions].swapaxes(0, 1)


class ClassifierSearch(KernelSearch):
    """Every binary problem of an `SVC`."""

    def __init__(self, model: Any, X: Any, y: Any, weights: np.ndarray, *others: Any):
        super().__init__(model, weights, *others)
        data = model._validate_training_data(X, y)
        ones = np.ones(len(weights))
        task = MulticlassDecomposition(data.X, data.y, ones, None, model.multiclass)
        model._check_feasible(task.replace_weights(weights, model.class_weight))
        model._set_classes(task.classes, task.scheme)
        self._task, self.distinct = task, task.distinct
        workload = describe_workload(task, self._costs[-1] * weights.mean())
        self._create_trainer(data, workload, task.pair_boundaries)

    def _solve_folds(
        self, weights: list[np.ndarray], tests: list[np.ndarray]
    ) -> Iterator[FoldValues]:
        task, sizes, classes = self._task, self._task.problem_sizes, self._task.problem_classes
        folds = [task.replace_weights(each, self.model.class_weight) for each in weights]
        shape = len(self._costs), len(folds)
        coef = np.zeros((*shape, task.output_count, len(self.distinct.rows)))
        intercept = np.tile(task.constant_values, (*shape, 1))
        has_converged = np.ones(intercept.shape, bool)

        def solve_problems(batch: Batch) -> None:
            trainer, problems = self.trainer.select_batch(batch), task.build_problems(batch.indices)
            (rows, signs, outputs), is_member = problems, problems.signs != 0
            problem = pose_soft_margin(IndexedGram(trainer.gram, rows), signs, abs(signs))
            weights = np.stack([fold.compute_weights(problems)[0] for fold in folds], axis=1)
            path = self._solve_path(trainer, problem, weights, self._costs, len(rows) / len(sizes))
            coef[:, :, outputs[is_member], rows[is_member]] = path.coef[:, :, is_member]
            intercept[..., batch.indices] = path.intercept
            has_converged[..., batch.indices] = path.has_converged

        batches = schedule_batches(self.trainer.plan, sizes, classes, len(folds))
        run_batches(solve_problems, batches, classes)
        self.all_rows_coef = coef[:, 0].copy()
        class_sizes = np.diff(task.boundaries) if task.scheme == "ovo" else None
        for index, test in enumerate(tests, 1):
            values = self._compute_values(test, coef[:, index], intercept[:, index], class_sizes)
            converged = np.logical_and.reduce(has_converged[:, index], axis=1)
            yield FoldValues(values, converged, folds[index].class_totals > 0)


class RegressorSearch(KernelSearch):
    """An `SVR`, with the `epsilon` that the model has when its folds are iterated."""

    def __init__(self, model: Any, X: Any, y: Any, weights: np.ndarray, *others: Any):
        super().__init__(model, weights, *others)
        data = model._validate_training_data(X, y)
        targets = data.y.astype(np.float64)
        self.distinct = merge_duplicates(data.X, targets, np.ones(len(weights)), group_by_key=False)
        self._center, self._scale = compute_target_scale(targets, weights)
        self._targets = (targets[None, self.distinct.rows] - self._center) / self._scale
        cost = self._costs[-1] / self._scale * weights.mean()
        workload = Workload(self._targets.size, cost, variables_per_row=REGRESSION_COPIES)
        self._create_trainer(data, workload)

    def _solve_folds(
        self, weights: list[np.ndarray], tests: list[np.ndarray]
    ) -> Iterator[FoldValues]:
        targets, scale, count = self._targets, self._scale, self._targets.size
        trainer = self.trainer.select_single_problem(count)
        qp = pose_regression(targets, np.ones(targets.shape), self.model.epsilon / scale)
        problem = Problem(index_all_rows(trainer.gram, count, REGRESSION_COPIES), qp, np.ones(1))
        fold_weights = self.distinct.sum_groups(np.array(weights))[None]
        path = self._solve_path(trainer, problem, fold_weights, self._costs / scale, 1)
        self.all_rows_coef = scale * path.coef[:, 0]
        for index, test in enumerate(tests, 1):
            values = self._compute_values(test, path.coef[:, index], path.intercept[:, index])
            yield FoldValues(self._center + scale * values, path.has_converged[:, index, 0])
