"""A kernel matrix of dense rows that compiled programs evaluate in tiles of fixed shapes."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import jax
import numpy as np

from jaxsvm.gram.host import (
    Blocks,
    Groups,
    HostGram,
    Tiles,
    WeightedColumns,
    crop_block,
    fill_symmetric,
)
from jaxsvm.gram.points import Points
from jaxsvm.kernels.base import Kernel, compute_kernel_matrix, uses_only_inner_products
from jaxsvm.runtime.arrays import Array, T, matmul, pad
from jaxsvm.runtime.containers import Rows
from jaxsvm.runtime.devices import SHARDED_ROWS
from jaxsvm.runtime.memory import Workspace
from jaxsvm.runtime.threads import check_cancelled

# An exponential takes as long as this many features of a matrix product.
_FEATURES_PER_EXPONENTIAL = 32
# From this many features in a value, padding and symmetry matter more than the number of calls.
EXPENSIVE_ENTRY_COST = 192
# In float64, NumPy finishes this many operations, or rows, before a compiled call would start.
_MAX_HOST_OPERATIONS, _MAX_HOST_ROWS = 4e6, 32
# A submatrix up to this side is one compiled call, unless its values are expensive.
_MAX_SINGLE_CALL_SIDE = 3328
# Calls dispatched before their results are read, so that the device is never idle.
_PREFETCHED_CALLS = 2


class TiledGram(HostGram):
    """Fuses the kernel with the product, so that memory never grows as rows × columns."""

    @property
    def _is_expensive(self) -> bool:
        return estimate_entry_cost(self.kernel, self.points.data) >= EXPENSIVE_ENTRY_COST

    def _should_use_host(self, row_count: int, column_count: int) -> bool:
        """Return whether a float64 block is too small to amortize padding and compilation."""
        if not (self.backend.is_float64 and self.kernel.runs_on_numpy):
            return False
        value_count = row_count * column_count
        operations = value_count * (self.points.data.shape[1] + _FEATURES_PER_EXPONENTIAL)
        if row_count <= _MAX_HOST_ROWS or operations <= _MAX_HOST_OPERATIONS:
            return True
        is_small = value_count <= self.backend.tile_shapes.max_blas_values
        return is_small and uses_only_inner_products(self.kernel)

    def gather_tiles(self, columns: np.ndarray) -> Tiles:
        sizes = self.backend.tile_shapes.rows
        return list(_iterate_tiles(self.points, columns, sizes[:-1] or sizes))

    def iterate_blocks(self, rows: np.ndarray, tiles: Tiles) -> Blocks:
        calls = (
            (part, span, self._evaluate_tile(tile, other))
            for part, tile in _iterate_tiles(self.points, rows, self.backend.tile_shapes.columns)
            for span, other in tiles
        )
        for part, span, values in prefetch_results(calls):
            yield part, span, crop_block(values, part, span)

    def _evaluate_tile(self, tile: Array, other: Array) -> jax.Array:
        with self.backend.activate_device():
            return compute_kernel_matrix(self.kernel, tile, other)

    def compute_submatrix(self, rows: np.ndarray, size: int, workspace: Workspace) -> np.ndarray:
        fits_tile = len(rows) <= self.backend.tile_shapes.columns[-1]
        if fits_tile and self._should_use_host(len(rows), len(rows)):
            return super().compute_submatrix(rows, size, workspace)
        is_large = size > _MAX_SINGLE_CALL_SIDE
        if (sides := self.backend.tile_shapes.triangle_sides) and (is_large or self._is_expensive):
            tiles = list(_iterate_tiles(self.points, rows, [sides[is_large]]))
            out = workspace.get_buffer((size, size), self.backend.dtype)
            return fill_symmetric(self._evaluate_tile, tiles, out)
        tile = self.points.gather_tile(rows, size)
        return np.asarray(self._evaluate_tile(tile, tile))

    @np.errstate(over="ignore", invalid="ignore")
    def multiply_columns(
        self, queries: Points, rows: np.ndarray, columns: WeightedColumns
    ) -> list[np.ndarray]:
        if self._should_use_host(len(rows), sum(len(coef) for _, coef in columns.groups)):
            return super().multiply_columns(queries, rows, columns)
        backend, totals = self.backend, columns.allocate_totals(len(rows))
        is_cheap_update = queries is self.points and not self._is_expensive
        sizes = backend.tile_shapes.update_rows if is_cheap_update else backend.tile_shapes.rows
        with backend.activate_device():
            column_tiles = columns.gather_once(self._gather_weighted_tiles, backend)
            products = (
                (totals[group][part], multiply_tile(self.kernel, sharded_tile, other, coef))
                for part, tile in _iterate_tiles(queries, rows, sizes)
                for sharded_tile in [backend.shard_array(tile, SHARDED_ROWS)]
                for group, other, coef in column_tiles
            )
            for total, product in prefetch_results(products):
                total += backend.fetch_array(product)[: len(total)]
        return totals

    def compile_products(self) -> None:
        shapes, width = self.backend.tile_shapes, self.points.data.shape[1]
        describe = partial(jax.ShapeDtypeStruct, dtype=self.backend.dtype)
        with self.backend.activate_device():
            for rows in (size for size in shapes.update_rows[::-1] if size <= len(self)):
                for columns in shapes.columns[::-1]:
                    tiles = describe((rows, width)), describe((columns, width))
                    multiply_tile.lower(self.kernel, *tiles, describe((columns,))).compile()

    def _gather_weighted_tiles(self, groups: Groups) -> list[Any]:
        backend = self.backend
        return [
            (
                group,
                backend.shard_array(tile),
                backend.shard_array(pad(coef[part], len(tile), backend.dtype)),
            )
            for group, (columns, coef) in enumerate(groups)
            for part, tile in _iterate_tiles(self.points, columns, backend.tile_shapes.columns)
        ]

    @property
    def roundoff(self) -> float:
        # Nothing bounds what float32 does to a user's traced function.
        is_bounded = self.backend.is_float64 or self.kernel.runs_on_numpy
        return self.backend.roundoff if is_bounded else np.inf


def estimate_entry_cost(kernel: Kernel, X: Rows) -> int:
    """Return the time of a kernel value on dense rows, in features of a matrix product."""
    return X.shape[1] * max(part.feature_cost for part in kernel.walk())


@jax.jit
def multiply_tile(kernel: Kernel, X: Any, Y: Any, coef: jax.Array) -> Array:
    """Compute kernel(X, Y) @ coef for one tile."""
    values = kernel.block(X, Y)
    # As a sum, XLA fuses the product with the kernel and never writes the tile out.
    return (values * coef[None, :]).sum(axis=1) if coef.ndim == 1 else matmul(values, coef)


def _iterate_tiles(
    points: Points, rows: np.ndarray, sizes: Sequence[int]
) -> Iterator[tuple[slice, Array]]:
    """Cover rows with tiles, each of the largest size that it fills well."""
    # Padding costs in proportion to the features, and one more call a fixed time.
    min_fill = 7 / 8 if points.data.shape[1] > 2 * _FEATURES_PER_EXPONENTIAL else 5 / 8
    start = 0
    while start < len(rows):
        size = max((s for s in sizes if len(rows) - start > min_fill * s), default=sizes[0])
        part = slice(start, min(start + size, len(rows)))
        yield part, points.gather_tile(rows[part], size)
        start += size


def prefetch_results(calls: Iterator[T]) -> Iterator[T]:
    """Dispatch asynchronous calls shortly before their results are read."""
    started = deque(islice(calls, _PREFETCHED_CALLS))
    while started:
        check_cancelled()
        started.extend(islice(calls, 1))
        yield started.popleft()
