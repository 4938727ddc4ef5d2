"""The KKT violation of a fitted model, recomputed in float64 from its public attributes."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.metrics.pairwise import pairwise_kernels
from threadpoolctl import threadpool_limits

KernelFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]
# Relative tolerance for a coefficient to be at its bound, which float32 libraries round.
BOUND_RTOL = 1e-6
TILE_ROWS, TILE_COLUMNS = 1024, 1024


def compute_linear_kernel(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    return pairwise_kernels(A, B, metric="linear")


def build_reference_kernel(model: Any) -> KernelFunction:
    """Rebuild a model's named kernel from scikit-learn's pairwise functions."""
    if model.kernel == "linear":
        return compute_linear_kernel
    gamma = getattr(model, "gamma_", model.gamma)
    options = {"gamma": gamma, "degree": model.degree, "coef0": model.coef0}

    def compute_kernel(A: np.ndarray, B: np.ndarray) -> np.ndarray:
        if model.kernel == "rbf" and not issparse(A):
            A, B = A - B.mean(axis=0), B - B.mean(axis=0)
        return pairwise_kernels(A, B, metric=model.kernel, filter_params=True, **options)

    return compute_kernel


def compute_kernel_product(kernel: KernelFunction, X: np.ndarray, beta: np.ndarray) -> np.ndarray:
    """Compute Kβ over the rows of X, in bounded memory."""
    is_support = beta != 0
    if not is_support.any():
        return np.zeros(X.shape[0])
    vectors, coef = X[is_support], beta[is_support]
    if kernel is compute_linear_kernel:
        return X @ (vectors.T @ coef)
    column_slices = [
        slice(start, start + TILE_COLUMNS) for start in range(0, len(coef), TILE_COLUMNS)
    ]
    column_tiles = [(vectors[columns], coef[columns]) for columns in column_slices]

    def compute_row_tile(start: int) -> np.ndarray:
        rows = X[start : start + TILE_ROWS]
        return np.sum(
            [kernel(rows, tile_vectors) @ weights for tile_vectors, weights in column_tiles], axis=0
        )

    starts = range(0, X.shape[0], TILE_ROWS)
    if len(starts) < 4:
        return np.concatenate([compute_row_tile(start) for start in starts])
    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as pool:
        return np.concatenate(list(pool.map(compute_row_tile, starts)))


def compute_box_violation(
    gradient: np.ndarray, beta: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> float:
    """Return the largest gradient of a decreasable variable less the smallest of an increasable."""
    tolerance = BOUND_RTOL * np.nan_to_num(upper - lower, posinf=0)
    if (beta < lower - tolerance).any() or (beta > upper + tolerance).any():
        return np.inf
    decreasable = gradient[beta > lower + tolerance * (lower != 0)]
    increasable = gradient[beta < upper - tolerance * (upper != 0)]
    return float(max(decreasable.max(initial=-np.inf) - increasable.min(initial=np.inf), 0))


def compute_kkt_violation(
    model: Any,
    X: np.ndarray,
    y: Any,
    weights: np.ndarray | None = None,
    kernel: KernelFunction | None = None,
) -> float:
    """Return the maximum violation over a model's problems; inf if one is infeasible."""
    kernel = kernel or build_reference_kernel(model)
    weights = np.ones(X.shape[0]) if weights is None else weights
    is_sparse = issparse(model.dual_coef_)
    coef = np.zeros((model.dual_coef_.shape[0], X.shape[0]))
    coef[:, model.support_] = model.dual_coef_.toarray() if is_sparse else model.dual_coef_
    if hasattr(model, "classes_"):
        return compute_classifier_violation(model, kernel, X, y, weights, coef)
    beta = coef[0]
    product = compute_kernel_product(kernel, X, beta)
    if hasattr(model, "offset_"):
        is_feasible = np.isclose(beta.sum(), model.nu * weights.sum(), rtol=BOUND_RTOL)
        return compute_box_violation(product, beta, 0 * weights, weights) if is_feasible else np.inf
    if abs(beta.sum()) > BOUND_RTOL * abs(beta).sum():
        return np.inf
    epsilon, upper_bounds = getattr(model, "epsilon", 0), model.C * weights
    positive_part = product - y + epsilon, np.maximum(beta, 0), 0 * upper_bounds, upper_bounds
    negative_part = product - y - epsilon, np.minimum(beta, 0), -upper_bounds, 0 * upper_bounds
    if type(model).__name__ == "NuSVR":
        return max(compute_box_violation(*positive_part), compute_box_violation(*negative_part))
    return compute_box_violation(*np.concatenate([positive_part, negative_part], axis=1))


def compute_classifier_violation(
    model: Any,
    kernel: KernelFunction,
    X: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    coef: np.ndarray,
) -> float:
    class_indices = np.searchsorted(model.classes_, y)
    weights = np.asarray(model.class_weight_)[class_indices] * weights
    coef = -coef if len(model.classes_) == 2 else coef
    max_violation = 0.0
    for first, second in combinations(range(len(model.classes_)), 2):
        rows = np.flatnonzero((class_indices == first) | (class_indices == second))
        signs = np.where(class_indices[rows] == first, 1.0, -1.0)
        beta = np.where(signs > 0, coef[second - 1, rows], coef[first, rows])
        if abs(beta.sum()) > BOUND_RTOL * abs(beta).sum():
            return np.inf
        # NuSVC solves the C-SVC problem with this C and one equality multiplier per class.
        is_nu = type(model).__name__ == "NuSVC"
        C = abs(beta).sum() / (model.nu * weights[rows].sum()) if is_nu else model.C
        bounds = signs * C * weights[rows]
        gradient = compute_kernel_product(kernel, X[rows], beta) - signs
        problem = np.stack([gradient, beta, np.minimum(bounds, 0), np.maximum(bounds, 0)])
        groups = (signs > 0, signs < 0) if is_nu else (signs != 0,)
        max_violation = max(
            max_violation, *(compute_box_violation(*problem[:, group]) for group in groups)
        )
    return max_violation
