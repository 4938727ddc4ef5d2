"""The inputs of the displays: models inside meta-estimators, and rows as coordinates."""

from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.pipeline import Pipeline
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from jaxsvm.estimators.base import BaseSVM
from jaxsvm.estimators.clustering import SupportVectorClustering
from jaxsvm.runtime.containers import is_matrix, is_numeric, to_dense

Step = Callable[[Any], Any]

# A step's `transform` may differ from its `fit_transform` by this fraction of the largest value.
_TRANSFORM_RTOL = 1e-4


class InnerModel(NamedTuple):
    """An estimator, and the pipeline steps that precede it."""

    model: Any
    steps: list[Step]

    def transform(self, X: Any) -> Any:
        """Apply the pipeline steps to X."""
        for step in self.steps:
            X = step(X)
        return X

    def transform_training_rows(self, X: Any) -> Any:
        """Transform the training rows, and restore the support vectors among them bit for bit."""
        X, model, vectors = self.transform(X), self.model, self.model.support_vectors_
        is_dense = is_matrix(vectors) and not (sparse.issparse(vectors) or sparse.issparse(X))
        is_same_shape = getattr(X, "shape", ()) == getattr(model, "shape_fit_", None)
        if not (self.steps and is_dense and vectors.size and is_same_shape):
            return X
        rows = np.array(X, float)
        if abs(rows[model.support_] - vectors).max() <= _TRANSFORM_RTOL * abs(vectors).max():
            rows[model.support_] = vectors
        return copy_column_names(X, rows)


def find_model(
    estimator: Any, cls: Any = BaseSVM, expected: str = "a jaxsvm estimator"
) -> InnerModel:
    """Find a fitted instance of `cls` inside pipelines, searches and clusterings."""
    for fitted in _unwrap_estimator(estimator, []):
        if isinstance(fitted.model, cls):
            check_is_fitted(fitted.model)
            return fitted
    actual = type(fitted.model)
    raise TypeError(
        f"This display needs {expected}, or a pipeline that ends in one; got "
        f"{actual.__name__} from {actual.__module__.partition('.')[0]}."
    )


def _unwrap_estimator(model: Any, steps: list[Step]) -> Iterator[InnerModel]:
    yield InnerModel(model, steps)
    if isinstance(model, Pipeline):
        yield from _unwrap_estimator(
            model[-1], [*steps, model[:-1].transform] if len(model) > 1 else steps
        )
    elif hasattr(model, "fit") and not isinstance(model, BaseSVM | type):
        check_is_fitted(model)
        if isinstance(model, SupportVectorClustering):
            yield InnerModel(model.sphere_, [*steps, to_coordinates])
        elif hasattr(model, "best_estimator_"):
            yield from _unwrap_estimator(model.best_estimator_, steps)
        elif getattr(model, "refit", True) is False:
            raise ValueError("The search has no model to draw, because refit=False.")


def to_coordinates(X: Any) -> np.ndarray:
    """Convert rows to a dense matrix of floats."""
    return to_dense(check_array(X, accept_sparse=True, dtype=np.float64, input_name="X"))


def count_features(X: Any) -> int | None:
    """Count the columns, or return None if the rows are not numeric."""
    return np.shape(X)[1] if is_numeric(X) else None


def get_feature_names(X: Any) -> list[str]:
    """Return a data frame's column names, or else names made from the column indices."""
    return list(map(str, getattr(X, "columns", (f"feature {i}" for i in range(np.shape(X)[1])))))


def copy_column_names(X: Any, points: np.ndarray) -> Any:
    """Return `points` with the column names of X, which a fitted model expects."""
    return type(X)(dict(zip(X.columns, points.T, strict=True))) if hasattr(X, "columns") else points


def check_count(name: str, value: Any, minimum: int) -> None:
    """Raise a ValueError unless `value` is an integer of at least `minimum`."""
    if not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer >= {minimum}; got {value!r}.")
