"""Encoding of class labels, and class weights."""

from typing import Any

import numpy as np
from sklearn.utils import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

# One-vs-one already has half a million pairs here; more classes indicate a regression target.
MAX_CLASSES = 1000


def encode_labels(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes, and each row's class index."""
    try:
        classes, codes = np.unique(y, return_inverse=True)
    except TypeError as error:
        raise ValueError(f"The labels in y are missing or of mixed types: {error}") from error
    # scikit-learn's check is slow, always passes repeated integers, and identifies continuous y.
    may_be_invalid = y.dtype.kind not in "biu" or 2 * len(classes) > len(y)
    if y.dtype.kind == "f" or (may_be_invalid and len(classes) <= MAX_CLASSES):
        check_classification_targets(y)
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"y has {len(classes)} classes, and at most {MAX_CLASSES} are supported. "
            "If y is a numeric target, use a regression estimator."
        )
    if len(classes) < 2:
        raise ValueError("The number of classes has to be greater than one; got 1 class.")
    return classes, codes


def encode_label_sets(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an indicator matrix's distinct rows, and each row's index among them."""
    if not np.isin(y, (0, 1)).all():
        raise ValueError("A two-dimensional y must be a multi-label indicator of zeros and ones.")
    # Rows compare many times faster as packed bits.
    packed = np.ascontiguousarray(np.packbits(y.astype(bool), axis=1))
    _, first_rows, codes = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], True, True)
    return y[first_rows].astype(bool), codes


def compute_class_weights(
    class_weight: Any, classes: np.ndarray, codes: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return each class's multiplier. "balanced" equalizes the classes with positive weight."""
    factors = np.ones(len(classes))
    if isinstance(class_weight, str):
        totals = np.bincount(codes, weights, len(classes))
        np.divide(totals.sum() / np.count_nonzero(totals), totals, out=factors, where=totals > 0)
    elif class_weight is not None:
        factors = compute_class_weight(class_weight, classes=classes, y=classes)
        if not (np.isfinite(factors) & (factors >= 0)).all():
            raise ValueError(f"class_weight must be finite and not negative; got {class_weight}.")
    return factors
