"""The base of the estimators that select hyperparameters and delegate to the best model."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.model_selection import check_cv
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from jaxsvm.estimators.base import BaseSVM
from jaxsvm.estimators.state import INPUT_ATTRIBUTES, AtomicFitEstimator
from jaxsvm.problem.expansion import FittedModel
from jaxsvm.runtime.containers import count_rows


def _delegate_if_available(method: str) -> Any:
    return available_if(
        lambda self: getattr(vars(self).get("best_estimator_") or self._make_estimator(), method)
    )


class BestEstimatorWrapper(AtomicFitEstimator):
    """A meta-estimator that delegates prediction to `best_estimator_`."""

    best_estimator_: Any
    _optional_attributes: ClassVar[tuple[str, ...]] = (
        *AtomicFitEstimator._optional_attributes,
        *("best_estimator_", "best_index_", "best_score_", "best_params_"),
    )

    cv: Any
    # Only the splitter requests `groups`.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": False}

    def get_metadata_routing(self) -> MetadataRouter:
        """Route `groups`, and any other metadata that it requests, to the splitter `cv`."""
        mapping = MethodMapping().add(caller="fit", callee="split")
        router = MetadataRouter(owner=self).add_self_request(self)
        return router.add(splitter=self.cv, method_mapping=mapping)

    def _make_estimator(self) -> Any:
        """Return the unfitted estimator whose hyperparameters are selected."""
        raise NotImplementedError

    def _get_best_estimator(self) -> Any:
        check_is_fitted(self)
        if "best_estimator_" not in vars(self):
            raise AttributeError("There is no best_estimator_, because refit=False.")
        return self.best_estimator_

    def _describe_model(self) -> FittedModel:
        return self._get_best_estimator()._describe_model()

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self._make_estimator())

    def __getattr__(self, name: str) -> Any:
        """Return a fitted attribute of the best model, such as `coef_` or `converged_`."""
        if name.endswith("_") and not name.startswith("_") and "best_estimator_" in vars(self):
            return getattr(self.best_estimator_, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _commit_search(self, fitted: Self, model: Any) -> None:
        """Commit `fitted`, with the feature count and names that `model` validated."""
        fitted.__dict__.update({n: v for n, v in vars(model).items() if n in INPUT_ATTRIBUTES})
        self._commit_fit(fitted)

    def _list_splits(
        self, X: Any, y: Any, groups: Any, metadata: dict[str, Any]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """List each split's training and test row indices."""
        if metadata and not get_config()["enable_metadata_routing"]:
            raise TypeError(f"fit takes {sorted(metadata)} only with enable_metadata_routing=True.")
        routed = process_routing(self, "fit", **metadata).splitter.split if metadata else {}
        rows = np.arange(count_rows(y))
        splitter = check_cv(self.cv, y, classifier=is_classifier(self))
        splits = [
            [rows[np.asarray(part)] if len(part) else rows[:0] for part in split]
            for split in splitter.split(X, y, **{"groups": groups} | routed)
        ]
        if not splits or not all(len(part) for split in splits for part in split):
            raise ValueError("cv must yield at least one split, each with training and test rows.")
        return [(train, test) for train, test in splits]

    def predict(self, X: Any) -> np.ndarray:
        """Predict with the best model."""
        return self._get_best_estimator().predict(X)

    @_delegate_if_available("decision_function")
    def decision_function(self, X: Any) -> np.ndarray:
        """Evaluate the best model's decision function."""
        return self._get_best_estimator().decision_function(X)

    @_delegate_if_available("predict_proba")
    def predict_proba(self, X: Any) -> np.ndarray:
        """Estimate probabilities with the best model; requires `probability=True`."""
        return self._get_best_estimator().predict_proba(X)

    @_delegate_if_available("predict_log_proba")
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`."""
        return self._get_best_estimator().predict_log_proba(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the best model's accuracy or, for regression, its R²."""
        return self._get_best_estimator().score(X, y, sample_weight)


def get_fitted_svm(model: Any) -> Any:
    """Return `model` if it is a fitted SVM, or its `best_estimator_` if it is a search."""
    model = model._get_best_estimator() if isinstance(model, BestEstimatorWrapper) else model
    if not isinstance(model, BaseSVM):
        raise TypeError(f"Expected one of jaxsvm's support vector machines; got {model!r}.")
    check_is_fitted(model)
    return model
