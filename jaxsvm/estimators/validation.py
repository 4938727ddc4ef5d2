"""Validation of sample weights and kernel settings."""

from typing import Any

import jax
import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from jaxsvm import kernels
from jaxsvm.kernels.base import cast_kernel, evaluate_on_host, has_user_function
from jaxsvm.kernels.functions import convert_to_kernel, get_function_name
from jaxsvm.kernels.mercer import MATRIX_RTOL, check_symmetric
from jaxsvm.kernels.pairwise import make_row_block
from jaxsvm.runtime.arrays import split_range
from jaxsvm.runtime.containers import (
    Rows,
    count_rows,
    is_on_device,
    subsample_indices,
    sum_entries_by_row,
)

# Enough rows to detect an asymmetric or batch-dependent function at negligible cost.
_PROBE_ROWS = 8


def validate_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray:
    """Return one finite weight per row. Negative weights count as zero, as in scikit-learn."""
    if sample_weight is None:
        return np.ones(row_count)
    if np.ndim(np.asarray(sample_weight)) == 0:
        sample_weight = np.full(row_count, sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise ValueError(
            f"sample_weight and X have incompatible shapes: {weights.shape} for {row_count} rows."
        )
    if not (weights > 0).any():
        raise ValueError("Invalid input - all samples have zero or negative weights.")
    return np.maximum(weights, 0)


def resolve_gamma(gamma: str | float, X: Rows, weights: np.ndarray) -> float:
    """Return 1 / n_features for "auto", and that over the weighted variance of X for "scale"."""
    if not isinstance(gamma, str):
        return float(gamma)
    if gamma == "auto":
        return 1 / X.shape[1]
    rows = np.flatnonzero(weights)
    fractions = weights[rows] / weights.sum()
    # Moments about one of the entries avoid cancellation when the data is far from the origin.
    origin, mean, square = np.float64(X[rows[fractions.argmax()], 0]), 0.0, 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        if sparse.issparse(X):
            shifted, zero_counts = X.data - origin, float(X.shape[1]) - np.diff(X.indptr)
            mean = fractions @ (sum_entries_by_row(X, shifted) - zero_counts * origin)[rows]
            square = fractions @ (sum_entries_by_row(X, shifted**2) + zero_counts * origin**2)[rows]
        elif is_on_device(X):
            shifted = X - origin.astype(X.dtype)
            mean, square = (fractions @ np.asarray(v.sum(1))[rows] for v in (shifted, shifted**2))
        else:
            for chunk in split_range(len(rows), X.shape[1]):
                shifted = X[rows[chunk]] - origin
                mean += fractions[chunk] @ shifted.sum(axis=1)
                square += fractions[chunk] @ np.einsum("ij,ij->i", shifted, shifted)
        total_variance = square - mean**2 / X.shape[1]
    if not np.isfinite(total_variance):
        raise OverflowError
    return float(1 / total_variance) if total_variance > np.finfo(float).tiny else 1.0


def build_named_kernel(name: str, degree: int, gamma: Any, coef0: float) -> kernels.Kernel:
    """Build the kernel for one of scikit-learn's kernel names."""
    return {
        "linear": kernels.Linear(),
        "poly": kernels.Polynomial(int(degree), gamma, float(coef0)),
        "rbf": kernels.RBF(gamma),
        "sigmoid": kernels.Sigmoid(gamma, float(coef0)),
        "laplacian": kernels.Laplacian(gamma),
    }[name]


def validate_kernel(kernel: Any) -> kernels.Kernel | None:
    """Check and copy a kernel object, or wrap a function. Return None for a kernel name."""
    if isinstance(kernel, str):
        return None
    kernel = convert_to_kernel(kernel)
    for path, leaf in jax.tree.leaves_with_path(kernel):
        name, value = jax.tree_util.keystr(path), np.asarray(leaf)
        if value.dtype.kind not in "fiu" or not np.isfinite(value).all():
            raise ValueError(f"kernel{name} must be a finite number; got {leaf!r}.")
        if name.endswith(".gamma") and ".params" not in name and (value.ndim or value < 0):
            raise ValueError(f"kernel{name} must be a scalar, zero or more; got {leaf!r}.")
    return jax.tree.map(lambda leaf: leaf if np.isscalar(leaf) else np.array(leaf), kernel)


def check_user_function(kernel: kernels.Kernel, X: Rows) -> None:
    """Check on sample rows that a user function is symmetric and independent of the batch."""
    if not has_user_function(kernel):
        return
    rows = np.resize(subsample_indices(np.arange(count_rows(X)), _PROBE_ROWS), _PROBE_ROWS)
    half, kernel = _PROBE_ROWS // 2, cast_kernel(kernel, np.float64)
    blocks = (make_row_block(X, r) for r in (rows, np.r_[rows[:half], rows[:1].repeat(half)]))
    first, second = (evaluate_on_host(kernel, block, block) for block in blocks)
    check_symmetric(first)
    if abs(first - second)[:half, :half].max() > MATRIX_RTOL * abs(first).max():
        raise ValueError(
            f"The kernel {describe_kernel(kernel)} gives the same two rows different values in "
            "different calls. Precompute any data statistic or random sample that it uses."
        )


def describe_kernel(kernel: kernels.Kernel) -> str:
    """Return the names of the user functions in `kernel`."""
    nodes = (node for node in kernel.walk() if node.is_user_function)
    return ", ".join(get_function_name(vars(node).get("function", type(node))) for node in nodes)
