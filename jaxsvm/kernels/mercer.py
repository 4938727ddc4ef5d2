"""Checks of Mercer's condition: that a kernel matrix is symmetric and positive semi-definite."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import eigvalsh, lapack
from sklearn.utils import check_array

from jaxsvm.kernels.base import cast_kernel, evaluate_on_host, prepare_row_blocks
from jaxsvm.kernels.functions import convert_to_kernel
from jaxsvm.kernels.tracing import trace_if_possible
from jaxsvm.runtime.arrays import split_range
from jaxsvm.runtime.containers import Rows, count_rows, take_rows
from jaxsvm.runtime.memory import require_memory

# Tolerated asymmetry or indefiniteness, relative to the largest entry; it covers float32 rounding.
MATRIX_RTOL = 1e-5
_MAX_NOISE_RATIO = 0.5  # Of ‖K - Kᵀ‖ to the centered ‖K + Kᵀ‖; mismatched rows give about 1.
_ROWS_PER_CHUNK = 128  # A chunk and its transpose fit in the CPU cache.


@dataclass(frozen=True)
class MercerReport:
    """The result of `check_mercer`. It is true if the condition holds."""

    symmetric: bool
    positive_semidefinite: bool
    asymmetry: float
    """The largest |K[i, j] - K[j, i]|."""
    min_eigenvalue: float
    """Of (K + Kᵀ) / 2. Subtracting it from the diagonal would make it semi-definite."""
    max_eigenvalue: float
    negative_share: float
    """The negative eigenvalues' fraction of the sum of all absolute eigenvalues."""
    n_samples: int
    """The number of rows tested."""

    def __bool__(self) -> bool:
        return self.symmetric and self.positive_semidefinite


def check_mercer(
    kernel: Callable[..., Any] | str, X: Rows, *, tol: float = MATRIX_RTOL, max_samples: int = 4096
) -> MercerReport:
    """Test a kernel's matrix on X, in float64. Passing proves nothing about other rows.

    Parameters
    ----------
    kernel : Kernel, callable or "precomputed"
    X : rows of any kind that the kernel takes, or the square matrix if precomputed
    tol : float, default=1e-5
        Asymmetry and negative eigenvalues up to this fraction of the largest entry are tolerated.
    max_samples : int, default=4096
        The cost is cubic, so if X has more rows, a seeded random sample of this size is tested.

    Examples
    --------
    >>> report = check_mercer(lambda x, y: -abs(x - y).sum(), [[0], [1]])
    >>> bool(report), report.symmetric, report.min_eigenvalue, report.negative_share
    (False, True, -1.0, 0.5)
    """
    is_precomputed = isinstance(kernel, str) and kernel == "precomputed"
    if is_precomputed:
        X = check_array(X, input_name="X")
        check_square(X)
    else:
        source = cast_kernel(convert_to_kernel(kernel), np.float64)
        X = source.convert_rows(X)
    if not (count := min(count_rows(X), max_samples)) > 0:
        raise ValueError("check_mercer needs at least one row, and a positive max_samples.")
    rows = np.sort(np.random.default_rng(0).choice(count_rows(X), count, replace=False))
    X = take_rows(X, rows)
    if is_precomputed:
        K = X.take(rows, axis=1).astype(np.float64)
    else:
        source.check_domain(X)
        block = prepare_row_blocks(source, X, X)[0]
        with np.errstate(all="ignore"):  # Tracing makes trial calls of a user's function.
            traced = trace_if_possible(source, block.rows, has_few_rows=True)
        K = evaluate_on_host(traced, block, block)
        if not np.isfinite(K).all():
            raise ValueError(f"The kernel {source} returned NaN or infinity on X.")
    eigenvalues = eigvalsh((K + K.T) / 2)
    atol, asymmetry = tol * abs(K).max(), _compute_asymmetry(K)
    negative_sum = abs(eigenvalues[eigenvalues < -atol].sum())
    return MercerReport(
        symmetric=bool(asymmetry <= atol),
        positive_semidefinite=not negative_sum,
        asymmetry=asymmetry,
        min_eigenvalue=float(eigenvalues[0]),
        max_eigenvalue=float(eigenvalues[-1]),
        negative_share=float(negative_sum and negative_sum / abs(eigenvalues).sum()),
        n_samples=count,
    )


def check_square(matrix: np.ndarray) -> None:
    """Raise `ValueError` unless the precomputed `matrix` is square."""
    rows, columns = matrix.shape
    if rows != columns:
        raise ValueError(
            f"Precomputed matrix must be a square matrix. Input is a {rows}x{columns} matrix."
        )


def check_symmetric(matrix: np.ndarray) -> None:
    """Raise `ValueError` unless `matrix` is symmetric within `MATRIX_RTOL`."""
    if (asymmetry := _compute_asymmetry(matrix)) > MATRIX_RTOL * max(matrix.max(), -matrix.min()):
        raise ValueError(
            f"A kernel must be symmetric, but k(x, y) and k(y, x) differ by up to {asymmetry:.3g}."
        )


def symmetrize_matrix(matrix: np.ndarray) -> np.ndarray:
    """Return the symmetric part of `matrix`; raise `ValueError` if its asymmetry exceeds noise."""
    atol = 4 * np.finfo(matrix.dtype).eps * max(matrix.max(), -matrix.min())
    if (asymmetry := _compute_asymmetry(matrix)) <= atol:
        return matrix
    require_memory(matrix.nbytes, "The symmetric part of the precomputed matrix")
    symmetric, mean = np.empty_like(matrix), matrix.mean(dtype=float)
    noise = signal = 0.0
    for chunk in split_range(len(matrix), 1, _ROWS_PER_CHUNK):
        symmetric[chunk] = matrix[chunk] / 2 + matrix[:, chunk].T / 2
        noise += np.square(matrix[chunk] - symmetric[chunk], dtype=float).sum()
        signal += np.square(symmetric[chunk] - mean).sum()
    if noise > _MAX_NOISE_RATIO**2 * signal and asymmetry > MATRIX_RTOL * abs(mean):
        raise ValueError(
            f"A kernel matrix must be symmetric, but K and K.T differ by up to {asymmetry:.3g}, "
            "too much for noise. Its rows and columns must be the same samples in the same order."
        )
    return symmetric


def _compute_asymmetry(matrix: np.ndarray) -> float:
    """Return the largest |K[i, j] - K[j, i]|."""
    chunks = split_range(len(matrix), 1, _ROWS_PER_CHUNK)
    return float(max(abs(matrix[i, i.start :] - matrix[i.start :, i].T).max() for i in chunks))


def is_conditionally_positive_semidefinite(matrix: np.ndarray) -> bool:
    """Return whether βᵀKβ ≥ 0 wherever Σβ = 0, which makes an SVM's dual convex."""
    ridge = MATRIX_RTOL * abs(matrix).max() + np.finfo(float).tiny
    centered = matrix - matrix.mean(axis=0, dtype=np.float64)
    centered -= centered.mean(axis=1, keepdims=True)
    centered[np.diag_indices(len(centered))] += ridge
    return not lapack.dpotrf(centered.T, overwrite_a=True, clean=False)[1]
