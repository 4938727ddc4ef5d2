"""Applying any scikit-learn scorer to a fold whose decision values are already known."""

from collections.abc import Callable
from functools import cached_property
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata
from sklearn.utils.metaestimators import _safe_split

from jaxsvm.estimators.classifiers import SVC
from jaxsvm.estimators.regressors import SVR


class _Subset(NamedTuple):
    """The rows that one kind of score is computed on."""

    X: Any
    y: Any
    weights: Any
    span: slice
    """Where they are in `Fold.scored_rows`."""


class Fold:
    """One split of the user's data."""

    def __init__(
        self, model: Any, X: Any, y: Any, weights: Any, split: tuple[Any, Any], scores_train: bool
    ):
        self._arguments, self._weights, (self.train, test) = (model, X, y), weights, split
        self.scored_rows = np.concatenate([test, self.train]) if scores_train else test
        self._spans = {"test": slice(len(test))}
        self._spans |= {"train": slice(len(test), None)} if scores_train else {}

    @cached_property
    def subsets(self) -> dict[str, _Subset]:
        """A copy of the test rows, and of the training rows if those are scored."""
        subsets = {}
        for name, span in self._spans.items():
            X, y = _safe_split(*self._arguments, rows := self.scored_rows[span], self.train)
            subsets[name] = _Subset(X, y, self._select_weights(rows), span)
        return subsets

    def release_subsets(self) -> None:
        """Free the copies of the rows."""
        del self.subsets

    def _select_weights(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self._weights is None else self._weights[rows]

    def fit_model(self, model: Any) -> Any:
        """Fit a model to the training rows."""
        X, y = _safe_split(*self._arguments, self.train)
        return model.fit(X, y, self._select_weights(self.train))

    def score_model(self, scorer: Any, model: Any) -> dict[str, float]:
        """Score a model on each subset, with the rows' weights if the scorer accepts any."""
        accepts_weights = getattr(scorer, "_accept_sample_weight", None)
        results = dict[str, float]()
        is_weighted = self._weights is not None and (
            accepts_weights()
            if accepts_weights
            else "sample_weight" in signature(scorer).parameters
        )
        for kind, (X, y, weights, _) in self.subsets.items():
            scores = scorer(model, X, y, **{"sample_weight": weights} if is_weighted else {})
            named = scores if isinstance(scores, dict) else {"score": scores}
            results |= {f"{kind}_{name}": score for name, score in named.items()}
        return results


class _DeferredFit:
    """A fold's model that knows its values on the scored rows, and is fitted only if it must be."""

    _fold: Fold
    _values: np.ndarray
    _unfitted: Any

    @cached_property
    def _fitted(self) -> Any:
        return self._fold.fit_model(self._unfitted._copy_for_fit())

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.endswith("__") or not (name.endswith("_") or name in ("_cache", "_kernel")):
            raise AttributeError(name)
        return getattr(self._fitted, name)

    def _map_decision_values(self, X: Any, convert: Callable[..., np.ndarray], *_: Any) -> Any:
        for subset in self._fold.subsets.values():
            if subset.X is X:
                return convert(self._values[subset.span], X)
        return self._fitted._map_decision_values(X, convert)


class _DeferredSVC(_DeferredFit, SVC):
    _trained_classes: np.ndarray

    def _find_possible_classes(self) -> np.ndarray:
        return self._trained_classes

    def predict(self, X: Any) -> np.ndarray:
        # With probabilities, it depends on a calibration that only a real fit has.
        is_calibrated = hasattr(self._unfitted, "predict_proba")
        return self._fitted.predict(X) if is_calibrated else super().predict(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._fitted.predict_proba(X)


class _DeferredSVR(_DeferredFit, SVR):
    pass


def defer_fit(unfitted: Any, fold: Fold, values: np.ndarray, trained_classes: Any) -> Any:
    """Return `unfitted` as if fitted to a fold, given its values on the fold's scored rows."""
    model: Any = object.__new__(_DeferredSVC if isinstance(unfitted, SVC) else _DeferredSVR)
    state = vars(unfitted) | {"_unfitted": unfitted, "_fold": fold, "_values": values}
    vars(model).update(state, _trained_classes=trained_classes)
    if hasattr(unfitted, "predict_proba"):
        del model.probA_, model.probB_
    return model


def build_cv_results(
    candidates: list[dict[str, Any]], scores: list[list[dict[str, float]]]
) -> dict[str, Any]:
    """Arrange each candidate's scores on each split as `GridSearchCV.cv_results_` does."""
    results: dict[str, Any] = {}
    for name in candidates[0]:
        dtype = object if name == "kernel" else float
        column = np.fromiter((each[name] for each in candidates), dtype)
        results[f"param_{name}"] = np.ma.MaskedArray(column, mask=False)
    results["params"] = candidates
    for metric in scores[0][0]:
        table = np.array([[split[metric] for split in row] for row in scores], float)
        results |= {f"split{n}_{metric}": column for n, column in enumerate(table.T)}
        means = results[f"mean_{metric}"] = table.mean(axis=1)
        results[f"std_{metric}"] = table.std(axis=1)
        if metric.startswith("test_"):
            ranks = rankdata(-np.where(np.isnan(means), -np.inf, means), method="min")
            results[f"rank_{metric}"] = ranks.astype(np.int32)
    return results
