"""Scoring the candidates of a search on every split."""

import warnings
from collections import defaultdict
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import check_scoring

from jaxsvm.estimators.inputs import WarmStart
from jaxsvm.model_selection.grid import uses_gamma
from jaxsvm.model_selection.kernel_search import Split
from jaxsvm.model_selection.scoring import Fold, defer_fit
from jaxsvm.training.control import Monitor
from jaxsvm.training.planner import should_use_smo

CandidateKey: TypeAlias = tuple[int, float | None, float | None, float]
"""The identity of a candidate's kernel, and its gamma, epsilon and C."""


class SearchData(NamedTuple):
    """The user's data, and how it is split."""

    X: Any
    y: np.ndarray
    sample_weight: np.ndarray | None
    weights: np.ndarray
    """`sample_weight`, or ones."""
    splits: list[Split]


class CandidateScorer:
    """The scores of the candidates that have been tried."""

    def __init__(self, search: Any, data: SearchData, monitor: Monitor):
        self._search, self._data, self._monitor = search, data, monitor
        self._scores: dict[CandidateKey, list[dict[str, float]]] = defaultdict(list)
        self._starts: dict[CandidateKey, WarmStart] = {}
        self.unconverged_count = 0

    def get_scores(self, candidate: dict[str, Any]) -> list[dict[str, float]]:
        """Return each split's scores, named as in `cv_results_`, such as "test_score"."""
        return self._scores[self._get_key(candidate)]

    def get_start(self, candidate: dict[str, Any]) -> WarmStart | None:
        """Return the solution on all the data, if the search found it."""
        return self._starts.get(self._get_key(candidate))

    def score_candidates(self, candidates: list[dict[str, Any]]) -> None:
        """Score the candidates that are new, one kernel after another."""
        by_kernel: dict[Any, dict[CandidateKey, dict[str, Any]]] = defaultdict(dict)
        for candidate in candidates:
            if (key := self._get_key(candidate)) not in self._scores:
                by_kernel[key[:2]][key] = candidate
        self._monitor.problem_count = max(len(candidates) * len(self._data.splits), 1)
        for group in by_kernel.values():
            model = self._search._make_estimator(**next(iter(group.values())))._copy_for_fit()
            # These change the problem in a way that its weights cannot express.
            is_separate = model.rank or model.max_time is not None
            is_separate = is_separate or getattr(model, "_uses_squared_hinge", False)
            with model._enter_fit():
                (self._fit_separately if is_separate else self._fit_together)(model, group)

    def _get_key(self, candidate: dict[str, Any]) -> CandidateKey:
        kernel = candidate.get("kernel", self._search.kernel)
        gamma = candidate.get("gamma") if uses_gamma(kernel) else None
        return id(kernel), gamma, candidate.get("epsilon"), candidate["C"]

    def _fit_separately(self, model: Any, candidates: dict[CandidateKey, dict[str, Any]]) -> None:
        for split in self._data.splits:
            fold = self._make_fold(model, split)
            for key, candidate in candidates.items():
                with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                    fitted = fold.fit_model(self._search._make_estimator(**candidate))
                self.unconverged_count += not fitted.converged_
                self._record_scores(key, fold, fitted)
                self._monitor.advance_progress(1)

    def _fit_together(self, model: Any, candidates: dict[CandidateKey, dict[str, Any]]) -> None:
        (X, y, _, weights, splits), kernel_key = self._data, next(iter(candidates))[:2]
        if model.dtype == "float32" and should_use_smo(
            model.solver, min(len(s[0]) for s in splits)
        ):
            # A separate fit of such a fold is always in float64.
            model.dtype = "auto"
        costs = np.unique([key[3] for key in candidates])
        search = self._search._search_type(model, X, y, weights, costs, self._monitor)
        for epsilon in dict.fromkeys(key[2] for key in candidates):
            vars(model).update({} if epsilon is None else {"epsilon": epsilon})
            keys = [(*kernel_key, epsilon, C) for C in costs.tolist()]
            folds = [self._make_fold(model, split) for split in splits]
            results = search.iterate_folds([(fold.train, fold.scored_rows) for fold in folds])
            for fold, result in zip(folds, results, strict=True):
                if not np.isfinite(result.values).all():
                    raise OverflowError
                self.unconverged_count += int((~result.has_converged).sum())
                for key, values in zip(keys, result.values, strict=True):
                    model.C = key[3]
                    deferred = defer_fit(model, fold, values, result.trained_classes)
                    self._record_scores(key, fold, deferred)
                fold.release_subsets()
            for key, coef in zip(keys, search.all_rows_coef, strict=True):
                self._starts[key] = WarmStart(len(y), search.distinct.rows, sparse.csr_array(coef))

    def _make_fold(self, model: Any, split: Split) -> Fold:
        X, y, sample_weight = self._data[:3]
        return Fold(model, X, y, sample_weight, split, self._search.return_train_score)

    def _record_scores(self, key: CandidateKey, fold: Fold, model: Any) -> None:
        with config_context(skip_parameter_validation=True):
            scores = fold.score_model(check_scoring(model, self._search.scoring), model)
        # A `refit` that names no score is rejected now, not when the search is over.
        self._search._find_deciding_metric(scores)
        self._scores[key].append(scores)
