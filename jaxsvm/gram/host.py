"""A kernel matrix that NumPy, SciPy or a user's function evaluates for every request."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import combinations_with_replacement
from typing import Any, TypeAlias

import numpy as np

from jaxsvm.gram.base import Gram, interleave_signs, write_transpose
from jaxsvm.gram.points import Points, make_points
from jaxsvm.kernels.base import Kernel, cast_kernel, evaluate_on_host, has_user_function
from jaxsvm.kernels.rounding import MAX_EXPANDED_SENSITIVITY, ErrorFactors
from jaxsvm.kernels.tracing import disable_expansion
from jaxsvm.runtime.arrays import Array, T, round_up, split_range
from jaxsvm.runtime.containers import Rows, is_on_device, is_wide_sparse
from jaxsvm.runtime.devices import Backend, get_host_backend
from jaxsvm.runtime.memory import Workspace
from jaxsvm.runtime.threads import MAX_THREADS, check_cancelled, get_thread_count, map_in_threads

Tiles: TypeAlias = Sequence[tuple[slice, Any]]
"""Gathered rows, each tile with the range of the requested rows that it holds."""
Groups: TypeAlias = Sequence[tuple[np.ndarray, np.ndarray]]
"""Column indices, each set with its coefficients."""
Blocks: TypeAlias = Iterator[tuple[slice, slice, np.ndarray]]
"""Kernel values, each block with its range of rows and its range of columns."""

# A block this large amortizes a call to a user's function, or matching two sparse tiles' columns.
_BLOCK_SHAPE = 512, 2048
# Dense blocks that are summed at once are smaller, to stay in the processor's cache.
_DENSE_PRODUCT_SHAPE = 256, 1024
# The side of the blocks of a dense submatrix. A power of two would make transposing slow.
_SUBMATRIX_BLOCK_SIDE = 264
# A smaller product takes less time than starting threads.
_MIN_THREADED_VALUES = 1 << 17


class WeightedColumns:
    """Groups of columns with coefficients. Keeps their gathered tiles for repeated products."""

    def __init__(self, groups: Groups):
        self.groups = groups
        self._loaded: dict[Any, Any] = {}

    def gather_once(self, gather: Callable[[Groups], T], backend: Backend) -> T:
        """Apply `gather` to the groups once, with their signs interleaved for float32."""
        if (key := (gather, backend.dtype)) not in self._loaded:
            groups = self.groups
            if not backend.is_float64:
                groups = [(at[i], coef[i]) for at, coef in groups for i in [interleave_signs(coef)]]
            self._loaded[key] = gather(groups)
        return self._loaded[key]

    def allocate_totals(self, row_count: int) -> list[np.ndarray]:
        """Return zeros in the shape of each group's product with `row_count` rows."""
        return [np.zeros((row_count, *coef.shape[1:])) for _, coef in self.groups]


class HostGram(Gram):
    """K[i, j] = kernel(points[i], points[j]), in blocks of any shape with nothing to compile."""

    def __init__(self, kernel: Kernel, points: Points):
        self._unrounded_kernel, self.kernel = kernel, cast_kernel(kernel, points.backend.dtype)
        self.points, self.backend = points, points.backend

    def __len__(self) -> int:
        return len(self.points)

    def gather_tiles(self, columns: np.ndarray) -> Tiles:
        """Gather columns for `iterate_blocks`."""
        return self._gather_blocks(columns, _BLOCK_SHAPE[1])

    def _gather_blocks(self, rows: np.ndarray, size: int) -> Tiles:
        parts = split_range(len(rows), 1, size)
        return [(part, self.points.gather_block(rows[part])) for part in parts]

    def iterate_blocks(self, rows: np.ndarray, tiles: Tiles) -> Blocks:
        """Yield the values between rows and gathered columns."""
        for part in split_range(len(rows), 1, _BLOCK_SHAPE[0]):
            strip = self.points.gather_block(rows[part])
            for span, tile in tiles:
                check_cancelled()
                yield part, span, evaluate_on_host(self.kernel, strip, tile)

    def compute_block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), len(columns)), self.backend.dtype)
        for part, span, values in self.iterate_blocks(rows, self.gather_tiles(columns)):
            out[part, span] = values
        return out

    @np.errstate(all="ignore")
    def compute_diagonal(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self.kernel.diagonal(self.points.gather_block(rows)))

    def compute_submatrix(self, rows: np.ndarray, size: int, workspace: Workspace) -> np.ndarray:
        doublings = (self.points.origin is None) + (len(rows) > 2 * _BLOCK_SHAPE[1])
        # A user's function sees a small problem in one block, so that its symmetry can be checked.
        is_user_function = has_user_function(self.kernel)
        side = _BLOCK_SHAPE[1] if is_user_function else _SUBMATRIX_BLOCK_SIDE << doublings
        evaluate = partial(evaluate_on_host, self.kernel)
        out = workspace.get_buffer((size, size), self.backend.dtype)
        return fill_symmetric(evaluate, self._gather_blocks(rows, side), out)

    def matvec(self, rows: np.ndarray, columns: np.ndarray, coef: np.ndarray) -> np.ndarray:
        return self.multiply_columns(self.points, rows, WeightedColumns([(columns, coef)]))[0]

    def multiply_columns(
        self, queries: Points, rows: np.ndarray, columns: WeightedColumns
    ) -> list[np.ndarray]:
        """Compute kernel(queries[rows], points[columns]) @ coef for each group, in float64."""
        tiles = columns.gather_once(self._gather_weighted_blocks, self.backend)

        @np.errstate(over="ignore", invalid="ignore")
        def multiply_strip(task: tuple[slice, slice]) -> list[np.ndarray]:
            strip = queries.gather_block(rows[task[0]])
            totals = columns.allocate_totals(len(strip))
            for tile, segments in tiles[task[1]]:
                check_cancelled()
                values = evaluate_on_host(self.kernel, strip, tile)
                for group, span, coef in segments:
                    totals[group] += values[:, span] @ coef
            return totals

        if len(rows) * sum(len(tile) for tile, _ in tiles) < _MIN_THREADED_VALUES:
            return multiply_strip((slice(None), slice(None)))
        # Threads take strips of rows or, if there is only one, a fixed partition of the tiles.
        strips = split_evenly(len(rows), self._product_shape[0])
        stride = min(MAX_THREADS, len(tiles)) if len(strips) == 1 else 1
        tasks = [(strip, slice(first, None, stride)) for strip in strips for first in range(stride)]
        totals = columns.allocate_totals(len(rows))
        with np.errstate(over="ignore", invalid="ignore"):
            for task, sums in zip(tasks, map_in_threads(multiply_strip, tasks), strict=True):
                for total, part in zip(totals, sums, strict=True):
                    total[task[0]] += part
        return totals

    @property
    def _product_shape(self) -> tuple[int, int]:
        is_dense = self.points.origin is not None and not is_wide_sparse(self.points.data)
        return _DENSE_PRODUCT_SHAPE if is_dense else _BLOCK_SHAPE

    @np.errstate(over="ignore")
    def _gather_weighted_blocks(self, groups: Groups) -> list[Any]:
        """Return tiles of all groups' columns, each with its (group, range, coefficients)."""
        width, start = self._product_shape[1], 0
        columns = np.concatenate([columns for columns, _ in groups])
        parts = [columns[part] for part in split_range(len(columns), 1, width)]
        segments: list[list[Any]] = [[] for _ in parts]
        for group, (_, coef) in enumerate(groups):
            while len(coef):
                index, offset = divmod(start, width)
                head, coef = coef[: width - offset], coef[width - offset :]
                span, start = slice(offset, offset + len(head)), start + len(head)
                segments[index].append((group, span, head.astype(self.backend.dtype)))
        return list(zip(map_in_threads(self.points.gather_block, parts), segments, strict=True))

    @cached_property
    def error_factors(self) -> ErrorFactors:
        return self.points.compute_error_factors(self._unrounded_kernel)

    @cached_property
    def refined(self) -> "HostGram | None":
        if not self.backend.is_float64:
            refined = type(self)(self._unrounded_kernel, self.points.to_float64())
            # Reusing the factors saves a pass over the rows, unless float32 was out of range.
            if "error_factors" in vars(self) and np.isfinite(self.error_factors).all():
                vars(refined)["error_factors"] = self.error_factors
            return refined
        points = self.points
        if points.origin is None or not is_distant(self.error_factors).any():
            return None
        # Centering rounds the rows, so differences are taken of the rows as given.
        data = np.asarray(points.data) if is_on_device(points.data) else points.data
        points = Points(data, points.order, None, get_host_backend(np.float64))
        return HostGram(disable_expansion(self._unrounded_kernel), points)


def is_distant(factors: ErrorFactors) -> np.ndarray:
    """Mark the rows so far from the origin that the expanded square cancels in float64."""
    return ~(np.asarray(factors.sensitivity) <= MAX_EXPANDED_SENSITIVITY)


def split_evenly(count: int, max_size: int) -> list[slice]:
    """Split a range into equal parts: if several, the same number for each thread."""
    part_count = -(-count // max_size)
    part_count = round_up(part_count, get_thread_count()) if part_count > 1 else 1
    return split_range(count, 1, -(-count // part_count))


def fill_symmetric(
    evaluate: Callable[[Any, Any], Array], tiles: Tiles, out: np.ndarray
) -> np.ndarray:
    """Write the values between all tiles to the corner of `out`, computing one triangle only."""

    def fill_block(pair: tuple[tuple[slice, Any], ...]) -> None:
        (part, tile), (span, other) = pair
        check_cancelled()
        values = crop_block(evaluate(tile, other), part, span)
        out[part, span] = values
        if part != span:
            write_transpose(values, out[span, part])

    map_in_threads(fill_block, list(combinations_with_replacement(tiles, 2)))
    return out


def crop_block(values: Array, rows: slice, columns: slice) -> np.ndarray:
    """Remove the padding from the block of two ranges."""
    return np.asarray(values)[: rows.stop - rows.start, : columns.stop - columns.start]


def compute_sample_matrix(kernel: Kernel, X: Rows, rows: np.ndarray) -> np.ndarray:
    """Compute kernel(X[rows], X[rows]) in float64, with no use of its symmetry."""
    points = make_points(kernel, X, rows, get_host_backend(np.float64))
    block = points.gather_block(np.arange(len(rows)))
    matrix = evaluate_on_host(cast_kernel(kernel, np.float64), block, block)
    if not np.isfinite(matrix).all():
        raise OverflowError
    return matrix
