"""The linear kernel's matrix K = AAᵀ, whose products go through the weight vector."""

from functools import cached_property

import numpy as np
from scipy import sparse

from jaxsvm.gram.host import HostGram
from jaxsvm.kernels.rounding import get_roundoff
from jaxsvm.runtime.arrays import split_range
from jaxsvm.runtime.containers import (
    MAX_DENSIFIED_BYTES,
    MAX_GATHER_FRACTION,
    Rows,
    drop_empty_columns,
    is_wide_sparse,
    take_rows,
)
from jaxsvm.runtime.memory import require_memory

# Bytes for each entry of A: its float64 value, and the solver's copy of the active rows.
_BYTES_PER_ENTRY = 14


class LinearGram(HostGram):
    """A product is in float64 whatever the backend's type, and costs one pass over A."""

    @cached_property
    def features(self) -> Rows:
        """A, in float64 and without the columns that sparse rows leave empty."""
        X, order = self.points.data, self.points.order
        byte_count = _BYTES_PER_ENTRY * X.size * len(order) / X.shape[0]
        require_memory(byte_count, "The linear kernel's copy of the rows")
        A = take_rows(X, order).astype(np.float64, copy=False)
        if not sparse.issparse(A):
            return A
        A = drop_empty_columns(A)[1]
        is_small = 8 * A.shape[0] * A.shape[1] <= MAX_DENSIFIED_BYTES
        return A.toarray() if is_small and not is_wide_sparse(A) else A

    @np.errstate(over="ignore", invalid="ignore")
    def matvec(self, rows: np.ndarray, columns: np.ndarray, coef: np.ndarray) -> np.ndarray:
        if coef.ndim == 2:
            return np.column_stack([self.matvec(rows, columns, each) for each in coef.T])
        weights = self._compute_weights(columns, coef)
        if len(rows) < MAX_GATHER_FRACTION * len(self):
            return take_rows(self.features, rows) @ weights
        return (self.features @ weights)[rows]

    @cached_property
    def _largest_entry(self) -> float:
        entries = self.features.data if sparse.issparse(self.features) else self.features
        return float(max(entries.max(initial=0), -entries.min(initial=0)))

    def _compute_weights(self, rows: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """Compute coef @ A[rows] with no error from its additions, which grows with their count.

        Each term is split into a multiple of `offset`'s last digit, whose sums are exact, and a
        remainder so small that its sums' errors are negligible.
        """
        A, offset = self.features, 4 * self._largest_entry * abs(coef).sum()
        totals = np.zeros((2, A.shape[1]))
        for part in split_range(len(rows), max(A.size // A.shape[0], 1)):
            terms = sparse.diags_array(coef[part]) @ take_rows(A, rows[part])
            entries = terms.data if sparse.issparse(terms) else terms
            leading = (entries + offset) - offset
            for total, values in zip(totals, (leading, entries - leading), strict=True):
                entries[:] = values
                total += terms.sum(axis=0)
        return totals.sum(axis=0)

    @property
    def roundoff(self) -> float:
        return get_roundoff(np.float64)
