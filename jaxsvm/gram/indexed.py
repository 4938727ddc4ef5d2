"""The matrices of a batch of problems, as row indexing and a diagonal shift of one `Gram`."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from jaxsvm.gram.base import Gram
from jaxsvm.gram.dense import sum_copies
from jaxsvm.gram.materialized import MAX_BATCHED_SIDE, sum_matrix_rows
from jaxsvm.kernels.rounding import ErrorFactors
from jaxsvm.runtime.devices import Backend
from jaxsvm.runtime.memory import Workspace

# Rows from which the scale of a problem's kernel values is estimated.
_SCALE_SAMPLE_SIZE = 32


@dataclass(frozen=True)
class IndexedGram:
    """Q[p] = source[rows[p]][:, rows[p]] + diag(shift[p]), for each problem p.

    Class pairs, labels, folds, working sets and regression's doubled variables are all indexing.
    """

    source: Gram
    rows: np.ndarray
    """(problems, variables) Non-decreasing in each problem. Padding repeats the last row."""
    copies: int = 1
    """The number of consecutive variables that every row has."""
    shift: np.ndarray | None = None
    matrices: np.ndarray | None = None
    """Once materialized, the padded submatrices of `source`, with one row for a row's copies."""
    matrix_indices: np.ndarray = field(default_factory=lambda: np.zeros(0, np.intp))
    """Each problem's index in `matrices`."""

    @property
    def backend(self) -> Backend:
        return self.source.backend

    @property
    def roundoff(self) -> float:
        return max(self.source.roundoff, 0 if self.matrices is None else self.backend.roundoff)

    @cached_property
    def error_factors(self) -> ErrorFactors:
        return self.source.error_factors.select(self.rows)

    @cached_property
    def refined(self) -> "IndexedGram | None":
        """The same matrices at the next accuracy, if there is one."""
        source = self.source.refined
        return None if source is None else replace(self, source=source, matrices=None)

    @cached_property
    def _has_common_rows(self) -> bool:
        return len(self.rows) == 1 or bool((self.rows == self.rows[0]).all())

    def select_problems(self, indices: np.ndarray) -> "IndexedGram":
        """Keep or repeat some problems. They share the materialized matrices."""
        shift = None if self.shift is None else self.shift[indices]
        matrix_indices = indices if self.matrices is None else self.matrix_indices[indices]
        return replace(self, rows=self.rows[indices], shift=shift, matrix_indices=matrix_indices)

    def select_variables(self, indices: np.ndarray) -> "IndexedGram":
        """Keep some variables of every problem, given in ascending order."""
        shift = None if self.shift is None else self.shift[:, indices]
        return IndexedGram(self.source, self.rows[:, indices], 1, shift)

    def materialize_submatrices(
        self, size: int, workspace: Workspace | None = None
    ) -> "IndexedGram":
        """Compute each distinct submatrix, padded to `size`, in new memory or in `workspace`."""
        if self.matrices is not None:
            return self
        is_new = np.ones(len(self.rows), bool)
        is_new[1:] = (self.rows[1:] != self.rows[:-1]).any(axis=1)
        rows = self.rows[is_new, :: self.copies]
        matrices = self.source.stack_submatrices(rows, size, workspace or Workspace())
        return replace(self, matrices=matrices, matrix_indices=is_new.cumsum() - 1)

    def estimate_scale(self) -> np.ndarray:
        """Return the size of each problem's kernel values, from a sample of its rows."""
        sample = self.rows[:, :: -(-self.rows.shape[1] // _SCALE_SAMPLE_SIZE)]
        rows, positions = np.unique(sample, return_inverse=True)
        scale = abs(self.source.compute_diagonal(rows)).astype(float)[positions].max(axis=1)
        if not scale.all():
            # An indefinite kernel's diagonal can be zero.
            bound = self.source.error_factors.magnitude[sample].max(axis=1) ** 2
            scale = np.where(scale > 0, scale, np.where(bound > 0, bound, 1))
        if not np.isfinite(scale).all():
            raise OverflowError
        return scale

    @np.errstate(over="ignore", invalid="ignore")
    def matvec(self, beta: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """Compute Q[p] @ beta[p] for each problem. Entries outside `mask` are arbitrary."""
        if self.matrices is not None:
            product = self._multiply_matrices(self.matrices, sum_copies(beta, self.copies))
            product = product.repeat(self.copies, axis=1)
        else:
            mask = np.ones(beta.shape, bool) if mask is None else mask
            product = self._multiply_source(beta, mask)
        return product if self.shift is None else product + self.shift * beta

    def _multiply_matrices(self, matrices: np.ndarray, coef: np.ndarray) -> np.ndarray:
        count, indices = coef.shape[1], self.matrix_indices
        if matrices.shape[1] <= MAX_BATCHED_SIDE:
            return (coef[:, None] @ matrices[indices, :count, :count])[:, 0]
        product = np.zeros(coef.shape)
        # Consecutive problems with one matrix read it once.
        starts = np.flatnonzero(np.diff(indices, prepend=-1)).tolist()
        for start, stop in pairwise([*starts, len(indices)]):
            support = np.flatnonzero(coef[start:stop].any(axis=0))
            weights = coef[start, support] if stop == start + 1 else coef[start:stop, support].T
            sums = sum_matrix_rows(matrices[indices[start]], support, weights, matrices.dtype)
            product[start:stop] = sums[:count].T
        return product

    def _multiply_source(self, beta: np.ndarray, mask: np.ndarray) -> np.ndarray:
        product, is_support = np.zeros(beta.shape), beta != 0
        value_counts = mask.sum(axis=1) * is_support.sum(axis=1)
        problems = np.flatnonzero(value_counts)
        if len(problems) > 1 and self._has_common_rows:
            union = np.logical_or.reduce(mask[problems])
            if union.sum() * is_support[problems].any(axis=0).sum() < value_counts.sum():
                sums = self._multiply_rows(self.rows[0], beta[problems].T, union)
                product[np.ix_(problems, union)] = sums.T
                return product
        for p in problems:
            product[p, mask[p]] = self._multiply_rows(self.rows[p], beta[p], mask[p])
        return product

    def _multiply_rows(self, rows: np.ndarray, coef: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Evaluate each distinct row once, against the distinct rows with non-zero `coef`."""
        columns, rows = rows, rows[mask]
        is_first = np.diff(columns, prepend=-1) > 0
        positions: np.ndarray | slice = slice(None)
        if not is_first.all():
            columns, coef = columns[is_first], np.add.reduceat(coef, np.flatnonzero(is_first))
            is_first = np.diff(rows, prepend=-1) > 0
            rows, positions = rows[is_first], is_first.cumsum() - 1
        support = np.flatnonzero(coef if coef.ndim == 1 else coef.any(axis=1))
        if not len(support):
            return np.zeros((len(rows), *coef.shape[1:]))[positions]
        return self.source.matvec(rows, columns[support], coef[support])[positions]
