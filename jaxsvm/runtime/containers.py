"""Operations on row containers: a host or device matrix, a CSR matrix, or a list of objects.

Nothing here costs time or memory in proportion to a sparse matrix's width, which may be 2⁶³.
"""

from typing import Any, TypeAlias

import jax
import numpy as np
from scipy import sparse
from sklearn.utils import _safe_indexing

from jaxsvm.runtime.arrays import get_namespace, pad, split_range

Rows: TypeAlias = Any  # A user's kernel may accept any container.

MAX_GATHER_FRACTION = 0.25  # For a larger fraction of the rows, multiplying all rows is faster.
MAX_DENSIFIED_BYTES = 1 << 25  # Up to this dense size, SciPy's call overhead dominates.
_MAX_DENSE_TILE_WIDTH = 320  # Up to this width, sparse rows multiply faster as dense tiles.
_MIN_DENSE_TILE_DENSITY = 0.05  # From this density they do so at any width.
_MAX_TABLE_COLUMNS_PER_ENTRY = 16  # Up to this ratio, a lookup table is faster than sorting.
_MAX_MEDIAN_ROWS = 63
_MIN_OFFSET_RATIO = 32  # A column has an offset if |median| / interquartile range exceeds this.


def is_on_device(X: Rows) -> bool:
    """Return whether `X` is a JAX array."""
    return isinstance(X, jax.Array)


def count_rows(X: Rows) -> int:
    return X.shape[0] if hasattr(X, "shape") else len(X)


def take_rows(X: Rows, rows: np.ndarray) -> Rows:
    """Copy X[rows] into the same type of container, or from a device to the host."""
    if is_on_device(X):
        # Padding to a power of two bounds the number of compiled shapes.
        return np.asarray(X[pad(rows, 1 << len(rows).bit_length(), np.int32)])[: len(rows)]
    if isinstance(X, np.ndarray):
        return X.take(rows, axis=0)
    return X[rows] if sparse.issparse(X) else _safe_indexing(X, rows)


def sum_weighted_rows(X: Rows, rows: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """Compute coef @ X[rows]."""
    if len(rows) < MAX_GATHER_FRACTION * X.shape[0]:
        return coef @ take_rows(X, rows)
    return np.bincount(rows, coef, X.shape[0]) @ X


def subsample_indices(rows: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced entries of `rows`."""
    return rows[:: max(-(-count_rows(rows) // max_count), 1)]


def compute_median_row(X: Rows, rows: np.ndarray | None = None) -> np.ndarray:
    """Return the column medians of a subsample of X[rows]: a center that is robust to outliers."""
    rows = np.arange(count_rows(X)) if rows is None else rows
    sample = np.sort(to_dense(take_rows(X, subsample_indices(rows, _MAX_MEDIAN_ROWS))), axis=0)
    # Rows for a user's function may be padded with NaN or infinity.
    median = sample[len(sample) // 2].astype(np.float64)
    return np.where(np.isfinite(median), median, 0)


def find_offset(X: Rows) -> Rows:
    """Return each column's median where it far exceeds the interquartile range, and 0 elsewhere.

    It has shape (features,) for dense rows, traced ones too, and is one sparse row for sparse rows.
    """
    sample = subsample_indices(X, _MAX_MEDIAN_ROWS)
    if sparse.issparse(X):
        columns, compacted = drop_empty_columns(sample)
        frequent = np.flatnonzero(2 * np.bincount(compacted.indices) > compacted.shape[0])
        offset = find_offset(compacted[:, frequent].toarray())
        used = np.flatnonzero(offset)
        return build_csr(offset[used], columns[frequent[used]], np.r_[0, len(used)], X.shape[1])
    xp, last = get_namespace(X), len(sample) - 1
    ordered = xp.sort(sample, axis=0)
    median, iqr = ordered[last // 2], ordered[last - last // 4] - ordered[last // 4]
    # A constant column of small magnitude, such as a bias or an indicator, is not an offset.
    return xp.where(abs(median) > _MIN_OFFSET_RATIO * xp.where(iqr > 0, iqr, 1), median, 0)


def subtract_offset(X: Rows, offset: Rows) -> Rows:
    """Subtract `offset` from each row in float64, or return `X` itself if `offset` is zero."""
    if not (offset.nnz if sparse.issparse(offset) else offset.any()):
        return X
    if not sparse.issparse(X):
        return X - to_dense(offset).astype(np.float64)
    row = sparse.csr_array(offset.reshape(1, -1), dtype=np.float64)
    return canonicalize_sparse(sparse.csr_array(X) - row[np.zeros(X.shape[0], np.intp)])


def to_dense(X: Rows) -> Rows:
    """Convert a sparse matrix to an array; return any other container unchanged."""
    return X.toarray() if sparse.issparse(X) else X


def center_sparse(X: Rows, origin: np.ndarray) -> sparse.csr_array:
    """Return X - origin as a CSR matrix, for an `origin` that equals the majority of entries."""
    if sparse.issparse(X):
        return subtract_offset(sparse.csr_array(X, dtype=np.float64), origin)
    flat_indices = np.flatnonzero(origin != X)
    columns = flat_indices % X.shape[1]
    indptr = flat_indices.searchsorted(np.arange(len(X) + 1) * X.shape[1])
    return build_csr(X.take(flat_indices) - origin[columns], columns, indptr, X.shape[1])


def is_matrix(X: Rows) -> bool:
    """Return whether `X` is a sparse matrix or a 2-D NumPy array of floats."""
    return sparse.issparse(X) or (isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind == "f")


def is_numeric(X: Rows) -> bool:
    """Return whether `X` is sparse or converts to a 2-D numeric array."""
    if sparse.issparse(X):
        return True
    if isinstance(X, list | tuple) and X and isinstance(X[0], str):
        return False  # Conversion would pad every string to the maximum length.
    try:
        array = np.asarray(X)
    except (TypeError, ValueError):
        return False
    return array.ndim == 2 and array.dtype.kind in "biufc"


def is_wide_sparse(X: Rows) -> bool:
    """Return whether `X` is so wide and sparse that its tiles should stay sparse."""
    is_wide = sparse.issparse(X) and X.shape[1] > _MAX_DENSE_TILE_WIDTH
    return is_wide and X.nnz < _MIN_DENSE_TILE_DENSITY * X.shape[0] * X.shape[1]


def canonicalize_sparse(X: Rows) -> Rows:
    """Sort a CSR matrix's indices and sum duplicates, in a copy unless it is already canonical."""
    if sparse.issparse(X) and not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def drop_empty_columns(X: sparse.csr_array) -> tuple[np.ndarray, sparse.csr_array]:
    """Return the indices of the non-empty columns, and the matrix of those columns."""
    if X.shape[1] > _MAX_TABLE_COLUMNS_PER_ENTRY * X.nnz:
        columns, indices = np.unique(X.indices, return_inverse=True)
    else:
        used = np.zeros(X.shape[1], bool)
        used[X.indices] = True
        columns, indices = np.flatnonzero(used), (used.cumsum(dtype=X.indices.dtype) - 1)[X.indices]
    return columns, build_csr(X.data, indices, X.indptr, len(columns))


def select_columns(X: Rows, columns: np.ndarray) -> Rows:
    """Return X[:, columns] for sorted `columns`."""
    if not sparse.issparse(X) or X.shape[1] <= _MAX_TABLE_COLUMNS_PER_ENTRY * X.nnz:
        return X[:, columns]
    found, indices = locate_sorted(X.indices, columns)
    return build_csr(X.data[found], indices, found.searchsorted(X.indptr), len(columns))


def locate_sorted(queries: np.ndarray, sorted_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index arrays (i, j) of all matches queries[i] == sorted_keys[j]."""
    indices = sorted_keys.searchsorted(queries)
    found = np.flatnonzero(indices < len(sorted_keys))
    found = found[sorted_keys.take(indices[found]) == queries[found]]
    return found, indices[found]


def build_csr(
    values: np.ndarray, columns: np.ndarray, indptr: np.ndarray, width: int
) -> sparse.csr_array:
    """Build a CSR matrix, with 32-bit indices if they suffice."""
    dtype = sparse.get_index_dtype(maxval=max(width, len(values)))
    arrays = values, columns.astype(dtype, copy=False), indptr.astype(dtype, copy=False)
    return sparse.csr_array(arrays, (len(indptr) - 1, width))


def sum_entries_by_row(X: sparse.csr_array, values: np.ndarray) -> np.ndarray:
    """Sum `values`, which has one element per stored entry of `X`, over each row."""
    sums = np.zeros(X.shape[0], values.dtype)
    nonempty = np.flatnonzero(np.diff(X.indptr))
    sums[nonempty] = np.add.reduceat(values, X.indptr[nonempty])
    return sums


def mix_bits(values: np.ndarray) -> np.ndarray:
    """Hash 64-bit integers bijectively with SplitMix64's output function."""
    bits = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def hash_rows(X: Rows) -> np.ndarray:
    """Hash each row of a matrix; the dense and sparse forms of a row have the same hash."""

    def fold_bits(values: np.ndarray) -> np.ndarray:
        # Adding zero turns -0.0 into 0.0; small integers have only high bits, so fold those down.
        bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)
        return np.bitwise_xor(bits, bits >> np.uint64(32), out=bits)

    if sparse.issparse(X):
        return sum_entries_by_row(X, fold_bits(X.data) * mix_bits(X.indices))
    factors, hashes = mix_bits(np.arange(X.shape[1])), np.zeros(len(X), np.uint64)
    for chunk in split_range(len(X), X.shape[1], 1 << 15):
        hashes[chunk] = np.einsum("ij,j->i", fold_bits(X[chunk]), factors)
    return hashes


def compare_rows(X: Rows, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return, for each i, whether X[first[i]] equals X[second[i]]."""
    if sparse.issparse(X):
        return np.diff((X[first] != X[second]).indptr) == 0
    is_equal = np.zeros(len(first), bool)
    for chunk in split_range(len(first), X.shape[1]):
        is_equal[chunk] = (X[first[chunk]] == X[second[chunk]]).all(axis=1)
    return is_equal
