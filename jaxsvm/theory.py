"""Analysis of a fitted model: its slacks, and bounds on its leave-one-out error."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.utils import column_or_1d

from jaxsvm.estimators.classifiers import SVC
from jaxsvm.estimators.inputs import validate_prediction_data
from jaxsvm.estimators.novelty import SVDD
from jaxsvm.estimators.validation import validate_sample_weight
from jaxsvm.model_selection.base import get_fitted_svm
from jaxsvm.problem.formulations import compute_target_scale
from jaxsvm.runtime.containers import count_rows, hash_rows, is_matrix, take_rows, to_dense

__all__ = ["Bounds", "Margins", "leave_one_out_bounds", "margins"]

# The relative error of the decision values and coefficients of a fully converged fit.
_SOLUTION_RTOL = 1e-8


@dataclass(frozen=True)
class Margins:
    """The position of the training rows relative to the margin.

    Arrays have shape (n_samples,) for a model with one decision function, and otherwise
    (n_samples, n_problems), with a column for each class pair, class or label. A row has no slack
    in a pair of other classes.
    """

    slack: np.ndarray
    """A row's violation of its margin, the tube or the boundary, in decision values."""
    on_margin: np.ndarray
    """Support vectors with no slack, up to the accuracy of the fit."""
    inside_margin: np.ndarray
    """The other support vectors: inside or beyond the margin, outside the tube, or outliers."""
    misclassified: np.ndarray
    """Rows on the wrong side of the boundary; none in regression."""
    width: float
    """The margin's distance from the boundary in decision values: 1, epsilon, or 0."""


@dataclass(frozen=True)
class Bounds:
    """Upper bounds on the leave-one-out error rate. They may exceed 1."""

    support_vector: float | None
    radius_margin: float | None
    radius: float | None
    """The radius of a sphere enclosing the data in feature space; None with `radius_margin`."""
    unmet: tuple[str, ...]
    """The unmet conditions that make a bound None."""


def margins(model: Any, X: Any, y: Any = None, sample_weight: Any = None) -> Margins:
    """Find the slacks, and which support vectors are on or inside the margin.

    Parameters
    ----------
    model : fitted classifier, regressor or novelty detector, or a search for one
    X, y, sample_weight
        The arguments of `fit`.

    Examples
    --------
    >>> X, y = [[0], [1], [2], [3], [4]], [0, 0, 1, 0, 1]
    >>> result = margins(SVC(kernel="linear").fit(X, y), X, y)
    >>> result.slack.round(2).tolist(), result.on_margin.tolist()
    ([0.0, 0.0, 1.33, 1.33, 0.0], [False, True, False, False, True])
    """
    model = get_fitted_svm(model)
    values = _compute_training_values(model, X, y)
    is_support, is_misclassified = _expand_coef(model) != 0, np.zeros(values.shape, bool)
    tol_scale, width = 1.0, 1.0
    if is_classifier(model):
        signs = _compute_signs(model, y)
        slack, is_misclassified = abs(signs) - signs * values, signs * values < 0
    elif is_regressor(model):
        targets = column_or_1d(y, dtype=np.float64)
        weights = validate_sample_weight(sample_weight, len(targets))
        tol_scale = float(compute_target_scale(targets, weights)[1])
        errors = abs(values - targets[:, None])
        # NuSVR's tube passes through the support vector with the smallest error.
        width = getattr(model, "epsilon", errors[is_support].min(initial=errors.max()))
        slack = errors - width
    else:
        slack, width = -model.decision_function(X)[:, None], 0.0
        is_misclassified = slack > 0
    violation = getattr(model, "kkt_violation_", model.tol)
    error_bound = (violation + _SOLUTION_RTOL) * tol_scale + model._prediction_tol
    is_inside = is_support & (slack > (error_bound if width or is_regressor(model) else 0))
    arrays = np.maximum(slack, 0), is_support & ~is_inside, is_inside, is_misclassified
    slack, *masks = (array[:, 0] if values.shape[1] == 1 else array for array in arrays)
    return Margins(slack, masks[0], masks[1], masks[2], float(width))


def leave_one_out_bounds(model: Any, X: Any, y: Any, sample_weight: Any = None) -> Bounds:
    """Bound the leave-one-out error of an `SVC`, with no further fits of it.

    Both bounds need a converged fit and a positive semi-definite kernel. They apply to refits that
    keep C, the kernel's parameters and the weights fixed: `gamma="scale"` and
    `class_weight="balanced"` are not recomputed. Rows of zero weight are not counted.

    - **Support vectors** / n. Leaving out any other row changes nothing. A problem whose support
      vectors are all at their bounds adds two rows, those that limit its intercept.
    - **Radius-margin**, 4R²‖w‖² / n, summed over problems. It needs a hard margin: `C=inf`, or
      `loss="squared_hinge"`, which is a hard margin once 1 / 2C is added to the kernel's diagonal.

    Parameters
    ----------
    model : fitted SVC, or a search for one
    X, y, sample_weight
        The arguments of `fit`.

    Examples
    --------
    >>> X, y = np.r_[0:1:10j, 9:10:10j][:, None], np.arange(20) // 10
    >>> bounds = leave_one_out_bounds(SVC(kernel="linear", C=np.inf).fit(X, y), X, y)
    >>> bounds.support_vector, round(bounds.radius_margin, 4)
    (0.1, 0.3125)
    """
    model = get_fitted_svm(model)
    if not isinstance(model, SVC) or model.scheme_ == "multilabel":
        raise TypeError(
            f"The bounds are for an SVC with one label per row; got {model!r}. Other models solve "
            "a different problem when a row is left out, or have no error rate."
        )
    _compute_training_values(model, X, y)
    signs, alpha = _compute_signs(model, y), abs(_expand_coef(model))
    codes = model.classes_.searchsorted(column_or_1d(y))
    weights = validate_sample_weight(sample_weight, len(codes)) * model.class_weight_[codes]
    rows = np.flatnonzero(weights)
    conditions = {
        "The fit has not converged.": model.converged_,
        "The kernel is not positive semi-definite.": not np.isnan(model.duality_gap_),
        "A class has one row, so a refit omits the class.": 1 not in np.bincount(codes[rows]),
    }
    if unmet := tuple(message for message, is_met in conditions.items() if not is_met):
        return Bounds(None, None, None, unmet)

    if np.isfinite(model.C) and not model._uses_squared_hinge:
        upper_bounds = model.C * (weights + (weights == 0))
        is_free = (alpha > 0) & (alpha / (1 - _SOLUTION_RTOL) < upper_bounds[:, None])
        is_degenerate = ~is_free.any(axis=0) & signs[rows].any(axis=0)
        fraction = float(len(model.support_) + 2 * is_degenerate.sum()) / len(rows)
        reason = 'The radius-margin bound needs C=inf or loss="squared_hinge".'
        return Bounds(fraction, None, None, (reason,))
    max_diagonal_shift = 1 / (2 * model.C * weights[rows].min())
    squared_radius = _compute_squared_radius(model, X, rows) + max_diagonal_shift
    # At a hard margin's optimum, ‖w‖² = Σα.
    bound = 4 * squared_radius * alpha.sum() / len(rows)
    return Bounds(len(model.support_) / len(rows), float(bound), float(squared_radius**0.5), ())


def _compute_training_values(model: Any, X: Any, y: Any) -> np.ndarray:
    """Check that X and y are the training set; return its (rows, problems) decision values."""
    if not hasattr(model, "shape_fit_"):
        raise ValueError("A model from a LIBSVM file does not record its training rows.")
    values, row_count = model._compute_decision_values(X), model.shape_fit_[0]
    is_same = len(values) == row_count
    if is_same and model._kernel is not None and is_matrix(model.support_vectors_):
        vectors = take_rows(validate_prediction_data(model, X), model.support_)
        is_same = (hash_rows(vectors) == hash_rows(model.support_vectors_)).all()
    if not is_same:
        raise ValueError(f"X must be the model's {row_count} training rows, in the same order.")
    if model.__sklearn_tags__().target_tags.required and (y is None or count_rows(y) != row_count):
        raise ValueError(f"y must be the model's {row_count} training targets.")
    return values


def _expand_coef(model: Any) -> np.ndarray:
    """Return the dual coefficients of all training rows, shape (rows, problems)."""
    coef = np.zeros((model.shape_fit_[0], len(model.intercept_)))
    coef[model.support_] = model._get_coef_by_problem()
    return coef


def _compute_signs(model: Any, y: Any) -> np.ndarray:
    """Return each row's label in each binary problem: ±1, or 0 if the problem excludes it."""
    if model.scheme_ == "multilabel":
        return 2.0 * np.asarray(to_dense(y)) - 1
    one_hot = 1.0 * (column_or_1d(y)[:, None] == model.classes_)
    if not one_hot.any(axis=1).all():
        raise ValueError(f"y has labels that are not among the model's classes, {model.classes_}.")
    if model.scheme_ == "ovo":
        first, second = np.triu_indices(len(model.classes_), 1)
        return one_hot[:, first] - one_hot[:, second]
    return 2 * one_hot[:, -len(model.intercept_) :] - 1


def _compute_squared_radius(model: SVC, X: Any, rows: np.ndarray) -> float:
    """Return the maximum squared distance of `rows` from the center of their SVDD."""
    kernel, X = model._kernel, validate_prediction_data(model, X)
    if kernel is None:
        matrix, X = X, np.arange(len(X))[:, None]

        def kernel(A: np.ndarray, B: np.ndarray) -> np.ndarray:
            return matrix[np.ix_(A[:, 0].astype(int), B[:, 0].astype(int))]

    X, sphere = take_rows(X, rows), SVDD(kernel=kernel, nu=1 / len(rows), device=model.device)
    return float(-sphere.fit(X).score_samples(X).min())
