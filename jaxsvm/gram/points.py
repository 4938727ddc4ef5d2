"""The rows that a kernel is evaluated on, gathered in the form and precision that it needs."""

from dataclasses import dataclass, replace
from typing import Self, cast

import jax
import numpy as np

from jaxsvm.kernels.base import Kernel, cast_kernel, has_user_function
from jaxsvm.kernels.pairwise import RowBlock, make_row_block
from jaxsvm.kernels.rounding import ErrorFactors, concatenate_factors
from jaxsvm.runtime.arrays import Array, allocate_aligned, pad, round_up, split_range
from jaxsvm.runtime.containers import (
    Rows,
    compute_median_row,
    count_rows,
    is_matrix,
    is_on_device,
    is_wide_sparse,
    take_rows,
    to_dense,
)
from jaxsvm.runtime.devices import Backend

# Dense entries, or other rows, whose error factors are computed at a time.
_FACTOR_CHUNK_ENTRIES, _FACTOR_CHUNK_ROWS = 1 << 19, 8192


@dataclass(frozen=True)
class Points:
    """The dense rows `data[order] - origin`; with no origin, `data[order]` in its own container."""

    data: Rows
    order: np.ndarray
    origin: np.ndarray | None
    backend: Backend
    working_copy: Array | None = None
    """All rows, already centered and rounded, on the backend's device."""

    def __len__(self) -> int:
        return len(self.order)

    def replace_data(self, data: Rows) -> Self:
        """Return other rows, to be gathered in the same way."""
        return replace(self, data=data, order=np.arange(count_rows(data)), working_copy=None)

    def to_float64(self) -> Self:
        """Return the same rows in float64."""
        return replace(self, backend=self.backend.to_float64(), working_copy=None)

    def make_working_copy(self) -> Self:
        """Return the same rows with a working copy."""
        grain = 1 << max(len(self).bit_length() - self.backend.tile_shapes.row_bits, 0)
        working_copy = self.gather_tile(np.arange(len(self)), round_up(len(self), grain))
        return replace(self, working_copy=working_copy)

    def gather_block(self, rows: np.ndarray) -> RowBlock:
        """Gather rows for a kernel on the host."""
        if self.origin is None:
            return make_row_block(self.data, self.order[rows], self.backend.dtype)
        return RowBlock(self._gather_dense(rows, len(rows)))

    def gather_tile(self, rows: np.ndarray, size: int) -> Array:
        """Gather dense rows for the device, padded to `size`."""
        if not is_on_device(self.data if self.working_copy is None else self.working_copy):
            return self.backend.put_array(self._gather_dense(rows, size))
        with self.backend.activate_device():
            if self.working_copy is not None:
                return take_device_rows(self.working_copy, pad(rows, size, np.uint32))
            indices = np.resize(self.order[rows], size).astype(np.uint32)
            tile = jax.device_put(take_device_rows(self.data, indices), self.backend.device)
            return center_device_rows(tile, np.asarray(self.origin, self.backend.dtype))

    def _gather_dense(self, rows: np.ndarray, size: int) -> np.ndarray:
        loaded, width = self.working_copy, self.data.shape[1]
        if isinstance(loaded, np.ndarray) and len(rows) == size > 0 and (np.diff(rows) == 1).all():
            return loaded[rows[0] : rows[-1] + 1]
        out = allocate_aligned((size, width), self.backend.dtype, np.empty)
        if isinstance(loaded, np.ndarray):
            return loaded.take(pad(rows, size), axis=0, out=out, mode="clip")
        indices = self.order[rows]
        with np.errstate(over="ignore"):
            for part in split_range(len(rows), width):
                chunk = to_dense(take_rows(self.data, indices[part]))
                # Rows are centered before they are rounded.
                np.subtract(chunk, cast(np.ndarray, self.origin), out=out[part])
        # A kernel need not be finite at zero, so padding repeats a real row.
        out[len(rows) :] = out[0] if len(rows) else 0
        return out

    @np.errstate(all="ignore")
    def compute_error_factors(self, kernel: Kernel) -> ErrorFactors:
        """Compute every row's error factors, in the precision and about the origin of tiles."""
        points = self if kernel.runs_on_numpy or self.backend.is_float64 else self.to_float64()
        kernel = cast_kernel(kernel, points.backend.dtype)
        if is_on_device(self.data) and kernel.runs_on_numpy:
            with self.backend.activate_device():
                rows = center_device_rows(self.data, np.asarray(self.origin, self.backend.dtype))
                factors = jax.device_get(compute_device_error_factors(kernel, rows))
            return concatenate_factors([factors]).select(self.order)
        parts = split_range(len(self), 1, _FACTOR_CHUNK_ROWS)
        if self.origin is not None:
            parts = split_range(len(self), len(self.origin), _FACTOR_CHUNK_ENTRIES)
        blocks = (points.gather_block(np.arange(part.start, part.stop)) for part in parts)
        return concatenate_factors([kernel.compute_error_factors(block) for block in blocks])


def can_tile(kernel: Kernel, X: Rows) -> bool:
    """Return whether a kernel can be evaluated on dense tiles of X."""
    is_numeric_matrix = is_on_device(X) or (is_matrix(X) and not is_wide_sparse(X))
    return is_numeric_matrix and not has_user_function(kernel)


def make_points(kernel: Kernel, X: Rows, order: np.ndarray, backend: Backend) -> Points:
    """Return X[order] as centered dense rows if the kernel allows, and otherwise as they are."""
    return Points(X, order, find_origin(kernel, X, order) if can_tile(kernel, X) else None, backend)


def find_origin(kernel: Kernel, X: Rows, order: np.ndarray) -> np.ndarray:
    """Choose an origin that leaves the kernel's values unchanged and their errors small."""
    return compute_median_row(X, order) if kernel.is_stationary else np.zeros(X.shape[1])


@jax.jit
def take_device_rows(data: jax.Array, rows: jax.Array) -> jax.Array:
    """Gather the rows of one tile."""
    return data.at[rows].get(mode="promise_in_bounds")


@jax.jit
def center_device_rows(rows: jax.Array, origin: jax.Array) -> jax.Array:
    """Subtract the origin, and round to its precision."""
    return (rows - origin[None, :]).astype(origin.dtype)


@jax.jit
def compute_device_error_factors(kernel: Kernel, X: jax.Array) -> ErrorFactors:
    """Compute the error factors of rows that stay on their device."""
    return kernel.compute_error_factors(X)
