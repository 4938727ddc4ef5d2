"""A kernel matrix whose values are all in host memory."""

from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from jaxsvm.gram.base import Gram, interleave_signs
from jaxsvm.gram.host import HostGram
from jaxsvm.kernels.rounding import ErrorFactors
from jaxsvm.runtime.arrays import split_range
from jaxsvm.runtime.devices import Backend
from jaxsvm.runtime.memory import Workspace

# Few enough rows to stay in the processor's cache while BLAS packs them.
_ROWS_PER_PRODUCT = 96
# Rows summed in the matrix's own precision before the sum continues in float64.
_ROWS_PER_SUM = 32
# Up to this many entries are faster to copy than a sparse product is to set up.
_MAX_COPIED_ENTRIES = 1 << 19
# Up to this side, a stack of submatrices is fastest as one gather or one batched product.
MAX_BATCHED_SIDE = 64


class MaterializedGram(Gram):
    """K = matrix[order][:, order], read in place: the user's matrix, or the values of `source`."""

    def __init__(
        self, matrix: np.ndarray, order: np.ndarray, backend: Backend, source: Gram | None = None
    ):
        self.matrix, self.order, self.backend, self.source = matrix, order, backend, source

    def compute_block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), len(columns)), self.backend.dtype)
        return self._gather_block(rows, columns, out)

    def compute_diagonal(self, rows: np.ndarray) -> np.ndarray:
        return self.matrix.diagonal()[self.order[rows]]

    def compute_submatrix(self, rows: np.ndarray, size: int, workspace: Workspace) -> np.ndarray:
        is_padded_alike = self.source is not None and size == len(self.matrix)
        if is_padded_alike and np.array_equal(rows, self.order):
            return self.matrix
        out = workspace.get_buffer((size, size), self.backend.dtype)
        return self._gather_block(rows, rows, out)

    def stack_submatrices(self, rows: np.ndarray, size: int, workspace: Workspace) -> np.ndarray:
        if size > MAX_BATCHED_SIDE:
            return super().stack_submatrices(rows, size, workspace)
        out = workspace.get_buffer((len(rows), size, size), self.backend.dtype)
        rows, count = self.order[rows], rows.shape[1]
        out[:, :count, :count] = self.matrix[rows[:, :, None], rows[:, None, :]]
        return out

    def _gather_block(self, rows: np.ndarray, columns: np.ndarray, out: np.ndarray) -> np.ndarray:
        rows, columns = self.order[rows], self.order[columns]
        spanned = self.matrix[:, columns.min() : columns.max() + 1]
        columns = columns - columns.min()
        for part in split_range(len(rows), spanned.shape[1]):
            out[part, : len(columns)] = spanned[rows[part]].take(columns, axis=1, mode="wrap")
        return out

    @np.errstate(over="ignore", invalid="ignore")
    def matvec(self, rows: np.ndarray, columns: np.ndarray, coef: np.ndarray) -> np.ndarray:
        # Whole rows of the matrix are read, so the shorter list selects them.
        if self.backend.is_float64 and 2 * len(rows) < len(columns):
            parts = split_range(len(rows), len(self.matrix), 1 << 20)
            return np.concatenate([self.compute_block(rows[p], columns) @ coef for p in parts])
        totals = sum_matrix_rows(self.matrix, self.order[columns], coef, self.backend.dtype)
        return totals[self.order[rows]]

    @property
    def refined(self) -> Gram | None:
        return None if self.source is None else self.source.refined

    @property
    def roundoff(self) -> float:
        return max(self.backend.roundoff, 0 if self.source is None else self.source.roundoff)

    @cached_property
    def error_factors(self) -> ErrorFactors:
        if self.source is not None:
            return self.source.error_factors
        # By symmetry, an entry is at most the geometric mean of its two rows' largest.
        largest = np.maximum(self.matrix.max(axis=1), -self.matrix.min(axis=1))[self.order]
        return ErrorFactors(np.sqrt(largest, dtype=float), np.ones(len(largest)))


def materialize_gram(source: HostGram, size: int) -> MaterializedGram:
    """Compute a whole matrix, padded to `size`."""
    rows = np.arange(len(source))
    matrix = source.compute_submatrix(rows, size, Workspace())
    return MaterializedGram(matrix, rows, source.backend, source)


@np.errstate(over="ignore", invalid="ignore")
def sum_matrix_rows(
    matrix: np.ndarray, rows: np.ndarray, coef: np.ndarray, dtype: DTypeLike
) -> np.ndarray:
    """Compute matrix[rows].T @ coef, with short sums in `dtype` and their total in float64."""
    is_small = len(rows) * matrix.shape[1] <= _MAX_COPIED_ENTRIES
    if is_small and np.dtype(dtype) == np.float64:
        return matrix.take(rows, axis=0).T @ coef
    order = interleave_signs(coef)
    rows, coef = rows[order], coef[order].astype(dtype)
    if coef.ndim == 1 and matrix.dtype == dtype and not is_small:
        # A sparse product reads the rows in place.
        starts = np.r_[0 : len(rows) : _ROWS_PER_SUM, len(rows)]
        sums = sparse.csr_array((coef, rows, starts), (len(starts) - 1, len(matrix))) @ matrix
        return sums.sum(axis=0, dtype=np.float64)
    totals = np.zeros((*coef.shape[1:], matrix.shape[1]))
    for part in split_range(len(rows), 1, _ROWS_PER_PRODUCT):
        totals += coef[part].T @ matrix.take(rows[part], axis=0)
    return totals.T
