"""Support vector machines that choose C and their kernel by cross-validation."""

import warnings
from dataclasses import fields
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import check_scoring
from sklearn.utils import indexable

from jaxsvm.estimators.base import estimator_dataclass
from jaxsvm.estimators.classifiers import SVC
from jaxsvm.estimators.inputs import WarmStart
from jaxsvm.estimators.parameters import Constraints
from jaxsvm.estimators.regressors import SVR
from jaxsvm.estimators.state import DeviceEstimator
from jaxsvm.estimators.validation import validate_sample_weight
from jaxsvm.model_selection.base import BestEstimatorWrapper
from jaxsvm.model_selection.candidates import CandidateScorer, SearchData
from jaxsvm.model_selection.grid import Grid, build_grids
from jaxsvm.model_selection.kernel_search import ClassifierSearch, KernelSearch, RegressorSearch
from jaxsvm.model_selection.scoring import build_cv_results
from jaxsvm.runtime.containers import to_dense
from jaxsvm.training.control import monitor_fit

_PARAMETERS = """
    Cs : list of float or int, optional
        By default 1/4, 1, 4, ..., 1024, over the kernel's scale and, for regression, times the
        targets' spread. That list grows, by up to 8 values, while its end scores best. An integer
        is that many values from 1e-4 to 1e4, as in `LogisticRegressionCV`.
    gammas : list of float, optional
        For kernels given by name. By default 1/64, 1/16, ..., 4 times gamma="scale", which grows
        likewise by up to 4 values.
    kernels : list of kernels, functions or names, optional
        Searched in place of `kernel`.
    cv : int, splitter or iterable of splits, default=10
        As in scikit-learn: a number of folds is stratified for classes, and not shuffled.
    scoring : str, callable, list or dict, optional
        Any of scikit-learn's forms; by default accuracy or R². A scorer that needs more than
        predictions or decision values on the test rows costs a separate fit for each fold.
    refit : bool, str or callable, default=True
        Fit the best candidate to all the data. With several scores, name the one that decides. A
        callable takes `cv_results_` and returns the best index.
    return_train_score : bool, default=False
        Score the training rows too.
    verbose : bool, default=False
        Show a progress bar.
    **others
        As in the underlying estimator. `C`, `gamma` or `epsilon` fixes that parameter. `rank`,
        `max_time` and the squared hinge cost a separate fit for each fold.

    Attributes
    ----------
    best_params_, best_score_, best_index_, best_estimator_, cv_results_, n_splits_
        As in `GridSearchCV`, without the timings: the fits share their work.
    C_, coef_, support_, converged_, ...
        The best C, and every fitted attribute of `best_estimator_`.
"""
# The underlying estimator's parameters that a search chooses, unless they are given.
_SEARCHED_PARAMETERS = ("C", "gamma", "epsilon")


@estimator_dataclass
class BaseSearch(BestEstimatorWrapper, DeviceEstimator):
    """A grid search whose fits share kernel values and start from one another."""

    Cs: Any = None
    gammas: Any = None
    kernels: Any = None
    cv: Any = 10
    scoring: Any = None
    refit: Any = True
    return_train_score: bool = False
    verbose: bool = False
    kernel: Any = "rbf"
    degree: int = 3
    coef0: float = 0.0
    tol: float = 1e-3
    cache_size: float | None = None
    max_iter: int = -1
    device: Any = None
    dtype: str = "auto"
    C: float | None = None
    gamma: str | float | None = None
    shrinking: bool = True
    max_time: float | None = None
    warm_start: bool = False
    solver: str = "auto"
    rank: int | None = None

    _estimator_class: ClassVar[Any]
    _search_type: ClassVar[type[KernelSearch]]
    _parameter_constraints: ClassVar[Constraints] = {
        "kernels": [list, tuple, None],
        "cv": ["cv_object"],
        "scoring": [str, callable, list, tuple, set, dict, None],
        "refit": ["boolean", str, callable],
        "return_train_score": ["boolean"],
        "verbose": ["verbose"],
    }

    def _make_estimator(self, **parameters: Any) -> Any:
        names = {field.name for field in fields(self._estimator_class)}
        names -= {"verbose", *_SEARCHED_PARAMETERS}
        return self._estimator_class(**{name: getattr(self, name) for name in names} | parameters)

    @property
    def C_(self) -> float:
        """The best C."""
        return self.best_params_["C"]

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, **metadata: Any
    ) -> Self:
        """Search, and refit. If this raises or is interrupted, an earlier fit is left as it was.

        Parameters
        ----------
        X, y
            As for the underlying estimator.
        sample_weight : array-like of shape (n_samples,), optional
            Weighs the fits, and the scores if the scorer takes weights.
        groups : array-like of shape (n_samples,), optional
            Passed to the splitter.
        **metadata
            With scikit-learn's metadata routing, whatever else the splitter requests.
        """
        search = self._copy_for_fit()
        if self.kernels is not None and (not self.kernels or "precomputed" in self.kernels):
            raise ValueError('kernels must list one or more kernels, and none "precomputed".')
        # Each kernel's parameters are validated before any is fitted.
        for kernel in self.kernels or [self.kernel]:
            model = search._make_estimator(kernel=kernel)._copy_for_fit()
        with model._enter_fit():
            data = model._validate_training_data(X, y)
            weights = validate_sample_weight(sample_weight, data.row_count)
            grids = build_grids(search, data, weights)
        (X,), y = indexable(X), to_dense(data.y)
        splits = search._list_splits(X, y, groups, metadata)
        if not all(weights[train].any() for train, _ in splits):
            raise ValueError("A split's training rows all have zero weight.")
        sample_weight = None if sample_weight is None else weights
        with monitor_fit(type(self).__name__, None, self.verbose) as monitor:
            start = search._run_search(
                CandidateScorer(search, SearchData(X, y, sample_weight, weights, splits), monitor),
                grids,
            )
        if self.refit:
            best = search._make_estimator(**search.best_params_)
            search.best_estimator_ = best._fit_from(start, X, y, sample_weight)
        self._commit_search(search, model)
        return self

    def _run_search(self, scorer: CandidateScorer, grids: list[Grid]) -> WarmStart | None:
        """Set the results, growing the best grid while it may; return a start for the refit."""
        while True:
            by_grid = [each.list_candidates() for each in grids]
            scorer.score_candidates(candidates := list(chain(*by_grid)))
            scores = list(map(scorer.get_scores, candidates))
            self.cv_results_, self.n_splits_ = build_cv_results(candidates, scores), len(scores[0])
            if (metric := self._find_deciding_metric(scores[0][0])) is None:
                break
            means = np.nan_to_num(self.cv_results_[f"mean_test_{metric}"], nan=-np.inf)
            tables = np.split(means, np.cumsum(list(map(len, by_grid)))[:-1])
            best_grid = int(np.argmax([table.max() for table in tables]))
            if not grids[best_grid].grow_axes(tables[best_grid]):
                break
        if scorer.unconverged_count:
            warnings.warn(
                f"{scorer.unconverged_count} of {len(candidates) * self.n_splits_} fits ended "
                f"above tol={self.tol:g}, so their scores may be off. Scale the data, omit the "
                "largest Cs, or raise max_iter.",
                ConvergenceWarning,
                stacklevel=3,
            )
        if metric is None and not callable(self.refit):
            return None
        self._choose_best(metric)
        return scorer.get_start(self.best_params_)

    def _find_deciding_metric(self, scores: dict[str, float]) -> str | None:
        metrics = [name.removeprefix("test_") for name in scores if name.startswith("test_")]
        if self.refit in metrics:
            return str(self.refit)
        # As in GridSearchCV, any string means True if there is only one, unnamed score.
        is_wrong_name = isinstance(self.refit, str) and metrics != ["score"]
        if is_wrong_name or (self.refit and not callable(self.refit) and len(metrics) > 1):
            raise ValueError(f"refit must be False or name one of {metrics}; got {self.refit!r}.")
        return metrics[0] if len(metrics) == 1 else None

    def _choose_best(self, metric: str | None) -> None:
        candidates = self.cv_results_["params"]
        if callable(self.refit):
            index = self.refit(self.cv_results_)
            if not isinstance(index, int | np.integer) or not 0 <= index < len(candidates):
                raise ValueError(
                    f"refit must return an index below {len(candidates)}; got {index!r}."
                )
            self.best_index_, self.best_params_ = int(index), candidates[index]
            return
        self.best_index_ = int(self.cv_results_[f"rank_test_{metric}"].argmin())
        self.best_score_ = float(self.cv_results_[f"mean_test_{metric}"][self.best_index_])
        self.best_params_ = candidates[self.best_index_]
        if np.isnan(self.best_score_):
            raise ValueError(
                "Every candidate has a NaN score on some split. Are there too many folds for the "
                "data, so that some have too few test rows or classes for the scorer?"
            )

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Score the best model as the search did."""
        model = self._get_best_estimator()
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        scores = check_scoring(model, self.scoring)(model, X, y, **weights)
        if not isinstance(scores, dict):
            return scores
        return scores.get(self._find_deciding_metric({f"test_{n}": 0 for n in scores}), scores)


@estimator_dataclass
class SVCCV(BaseSearch):
    __doc__ = f"""`SVC` with C and the kernel chosen by cross-validation.

    With `probability=True`, a scorer that calls `predict` costs a calibrated fit for each fold.

    Parameters
    ----------{_PARAMETERS}
    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> search = SVCCV(Cs=[0.01, 10], gammas=[0.1], cv=5).fit(*load_iris(return_X_y=True))
    >>> search.best_params_, round(search.best_score_, 2)
    ({{'C': 10.0, 'gamma': 0.1}}, 0.98)
    """

    loss: str = "hinge"
    class_weight: Any = None
    multiclass: str = "ovo"
    probability: bool = False
    decision_function_shape: str = "ovr"
    break_ties: bool = False
    random_state: Any = None

    _estimator_class: ClassVar[Any] = SVC
    _search_type: ClassVar[type[KernelSearch]] = ClassifierSearch


@estimator_dataclass
class SVRCV(BaseSearch):
    __doc__ = f"""`SVR` with C, epsilon and the kernel chosen by cross-validation.

    Parameters
    ----------
    epsilons : list of float, optional
        By default 0.1 alone, or a tenth of the targets' spread if that is under 0.5.{_PARAMETERS}
    Examples
    --------
    >>> X = np.random.default_rng(0).uniform(-3, 3, (100, 1))
    >>> SVRCV(epsilons=[0.01, 1]).fit(X, np.sin(X[:, 0])).best_params_["epsilon"]
    0.01
    """

    epsilons: Any = None
    epsilon: float | None = None

    _estimator_class: ClassVar[Any] = SVR
    _search_type: ClassVar[type[KernelSearch]] = RegressorSearch
