"""Kernel products for rows with few non-zeros, at a cost that does not depend on their width.

In the ELLPACK format a row is a list of fixed-length chunks of (column, value) entries. Its inner
products with a dense tile are a sum of that tile's features, one for each entry, which XLA compiles
to a few vector instructions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self, cast

import jax
import numpy as np
from scipy import sparse

from jaxsvm.gram.host import HostGram, WeightedColumns, crop_block
from jaxsvm.gram.points import Points, find_origin
from jaxsvm.gram.tiled import multiply_tile, prefetch_results
from jaxsvm.kernels.base import Kernel, compute_kernel_matrix
from jaxsvm.kernels.pairwise import InnerProducts, RowBlock, compute_squared_norms, make_row_block
from jaxsvm.kernels.rounding import ErrorFactors
from jaxsvm.runtime.arrays import allocate_aligned, pad, split_range
from jaxsvm.runtime.containers import center_sparse, is_wide_sparse
from jaxsvm.runtime.memory import Workspace

# XLA stops vectorizing a longer sum.
CHUNK_LENGTH = 16
# The one compiled shape.
_TILE_ROWS, _TILE_COLUMNS = 2048, 512
# The host computes fewer float64 values than this before they would have compiled.
_MIN_COMPILED_FLOAT64_VALUES = 1 << 24


@partial(jax.jit, donate_argnames="total")
def add_chunk_products(
    total: jax.Array | None, columns: jax.Array, values: jax.Array, features: jax.Array
) -> jax.Array:
    """Add the products of one chunk of each row with a tile of shape (features, columns)."""
    terms = [
        features.at[columns[:, entry]].get(mode="promise_in_bounds") * values[:, entry, None]
        for entry in range(CHUNK_LENGTH)
    ]
    return sum(terms[1:] if total is None else terms, terms[0] if total is None else total)


class _EllpackMatrix:
    """Sparse rows in chunks. Padding refers to an extra column, and the last chunk is empty."""

    @np.errstate(over="ignore")
    def __init__(self, X: sparse.csr_array, dtype: type):
        counts, self._width = np.diff(X.indptr), X.shape[1]
        self.lengths = np.maximum(-(-counts // CHUNK_LENGTH), 1)
        self._starts = self.lengths.cumsum() - self.lengths
        shape = self.lengths.sum() + 1, CHUNK_LENGTH
        self._columns, self._values = np.full(shape, self._width, np.uint32), np.zeros(shape, dtype)
        indices = np.arange(X.nnz) + (CHUNK_LENGTH * self._starts - X.indptr[:-1]).repeat(counts)
        self._columns.ravel()[indices], self._values.ravel()[indices] = X.indices, X.data
        self._norms: np.ndarray = np.asarray(compute_squared_norms(X), dtype)

    def gather_chunks(self, rows: np.ndarray) -> tuple[list[list[np.ndarray]], np.ndarray]:
        """Return a tile's columns and values, chunk by chunk, and its squared norms."""
        starts, lengths = pad(self._starts[rows], _TILE_ROWS), pad(self.lengths[rows], _TILE_ROWS)
        chunks = [
            [_take_aligned(table, indices) for table in (self._columns, self._values)]
            for chunk in range(lengths.max())
            for indices in [np.where(chunk < lengths, starts + chunk, -1)]
        ]
        return chunks, pad(self._norms[rows], _TILE_ROWS)

    def gather_transpose(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a tile's dense transpose, and its squared norms."""
        lengths = self.lengths[rows]
        owners = np.arange(len(rows)).repeat(lengths)
        chunks = np.arange(len(owners)) + (self._starts[rows] - lengths.cumsum() + lengths)[owners]
        out = allocate_aligned((self._width + 1, _TILE_COLUMNS), self._values.dtype)
        out[self._columns[chunks], owners[:, None]] = self._values[chunks]
        return out, pad(self._norms[rows], _TILE_COLUMNS)


def _take_aligned(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    out = allocate_aligned((len(indices), CHUNK_LENGTH), table.dtype, np.empty)
    return table.take(indices, axis=0, out=out, mode="wrap")


@dataclass(frozen=True)
class EllpackPoints(Points):
    """Points that stay sparse when centered, since the origin is zero in most columns."""

    @cached_property
    def _centered(self) -> sparse.csr_array:
        return center_sparse(self.data, cast(np.ndarray, self.origin))

    @cached_property
    def ellpack(self) -> _EllpackMatrix:
        return _EllpackMatrix(self._centered, self.backend.dtype)

    def to_float64(self) -> Self:
        points = super().to_float64()
        vars(points)["_centered"] = self._centered
        return points

    def gather_block(self, rows: np.ndarray) -> RowBlock:
        block = make_row_block(self._centered, self.order[rows], self.backend.dtype)
        return block if is_wide_sparse(self._centered) else RowBlock(block.rows.toarray())

    def compute_error_factors(self, kernel: Kernel) -> ErrorFactors:
        return Points(self._centered, self.order, None, self.backend).compute_error_factors(kernel)


class EllpackGram(HostGram):
    """The matrix of `EllpackPoints`, for a kernel of inner products and norms."""

    def __init__(self, kernel: Kernel, points: Points):
        if not isinstance(points, EllpackPoints):
            origin = find_origin(kernel, points.data, points.order)
            points = EllpackPoints(points.data, points.order, origin, points.backend)
        super().__init__(kernel, points)

    def compute_submatrix(self, rows: np.ndarray, size: int, workspace: Workspace) -> np.ndarray:
        if len(rows) <= _TILE_ROWS // 4:
            return super().compute_submatrix(rows, size, workspace)
        out = workspace.get_buffer((size, size), self.backend.dtype)
        with self.backend.activate_device():
            calls = (
                (positions, span, compute_kernel_matrix(self.kernel, *operands))
                for positions, _, span, operands in self._iterate_products(
                    self.points, rows, [rows]
                )
            )
            for positions, span, values in prefetch_results(calls):
                out[positions, span] = crop_block(values, slice(0, len(positions)), span)
        return out

    @np.errstate(over="ignore", invalid="ignore")
    def multiply_columns(
        self, queries: Points, rows: np.ndarray, columns: WeightedColumns
    ) -> list[np.ndarray]:
        value_count = len(rows) * sum(len(coef) for _, coef in columns.groups)
        if self.backend.is_float64 and value_count < _MIN_COMPILED_FLOAT64_VALUES:
            return super().multiply_columns(queries, rows, columns)
        groups, coefs = zip(*columns.gather_once(tuple, self.backend), strict=True)
        totals = columns.allocate_totals(len(rows))
        with self.backend.activate_device():
            calls = (
                (positions, group, multiply_tile(self.kernel, *operands, coef))
                for positions, group, span, operands in self._iterate_products(
                    queries, rows, groups
                )
                for coef in [pad(coefs[group][span], _TILE_COLUMNS, self.backend.dtype)]
            )
            for positions, group, product in prefetch_results(calls):
                totals[group][positions] += np.asarray(product)[: len(positions)]
        return totals

    def _iterate_products(
        self, queries: Points, rows: np.ndarray, groups: Sequence[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, int, slice, tuple[InnerProducts, InnerProducts]]]:
        """Yield each tile's positions in `rows`, its group and range of columns, and operands."""
        X, Y = (cast(EllpackPoints, points).ellpack for points in (queries, self.points))
        rows = queries.order[rows]
        # A tile takes as many chunks as its longest row, so rows are sorted by length.
        order = np.argsort(-X.lengths[rows].astype(np.int16), kind="stable")
        parts = [order[part] for part in split_range(len(rows), 1, _TILE_ROWS)]
        tiles = [(positions, *X.gather_chunks(rows[positions])) for positions in parts]
        for group, columns in enumerate(groups):
            for span in split_range(len(columns), 1, _TILE_COLUMNS):
                features, column_norms = Y.gather_transpose(self.points.order[columns[span]])
                for positions, chunks, norms in tiles:
                    total = None
                    for chunk in chunks:
                        total = add_chunk_products(total, *chunk, features)
                    operands = InnerProducts(norms, total), InnerProducts(column_norms)
                    yield positions, group, span, operands
