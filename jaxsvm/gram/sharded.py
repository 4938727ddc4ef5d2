"""Rows, and their kernel matrix if it fits, sharded over devices and kept there."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from jaxsvm.gram.base import GramWrapper, interleave_signs
from jaxsvm.gram.host import HostGram
from jaxsvm.gram.tiled import multiply_tile
from jaxsvm.kernels.base import Kernel
from jaxsvm.kernels.pairwise import use_bfloat16_products
from jaxsvm.runtime.arrays import Array, matmul, pad, round_up, split_range
from jaxsvm.runtime.devices import MESH_AXIS, REPLICATED, SHARDED_COLUMNS, SHARDED_ROWS
from jaxsvm.runtime.threads import check_cancelled

# The rows may take this fraction of the budget, and temporaries as much; the matrix takes the rest.
WORKING_FRACTION = 0.25
# A tile of this many values keeps any device busy.
_MAX_TILE_ENTRIES = 1 << 28
# Smaller shards would only add compiled shapes.
_MIN_SHARD_SIZE = 64
# A call multiplies by up to this many column tiles, if its result has at most that many entries.
_TILES_PER_CALL, _MAX_MULTI_TILE_RESULT = 8, 1 << 19


class DeviceGram(NamedTuple):
    """With D devices, row r is row r // D of device r % D, so each has a part of every class."""

    kernel: Kernel
    X: jax.Array
    """Sharded by row."""
    K: jax.Array | None
    """Sharded by column. Both axes are in the order of X."""

    def multiply_vectors(
        self, rows: jax.Array, vectors: jax.Array, indices: Any, coef: jax.Array, tile_size: int
    ) -> jax.Array:
        """Within `shard_map`, compute kernel(local rows, vectors) @ coef for each problem.

        `indices` are the positions of `vectors` in X.
        """
        if (K := self.K) is not None:
            scatter = jax.vmap(lambda at, values: jnp.zeros(len(K), K.dtype).at[at].add(values))
            return jnp.take_along_axis(matmul(scatter(indices, coef), K), rows, axis=1)

        def multiply_part(part: jax.Array, vectors: jax.Array, coef: jax.Array) -> jax.Array:
            return multiply_tile(self.kernel, self.X[part], vectors, coef)

        parts = rows.reshape(len(rows), -1, tile_size).swapaxes(0, 1)
        totals = lax.map(lambda part: jax.vmap(multiply_part)(part, vectors, coef), parts)
        return totals.swapaxes(0, 1).reshape(*rows.shape, *coef.shape[2:])


DEVICE_GRAM_LAYOUT = DeviceGram._make([REPLICATED, SHARDED_ROWS, SHARDED_COLUMNS])


def map_shards(function: Callable[..., Any], mesh: Mesh, inputs: Any, outputs: Any) -> Any:
    """Run a function on each device's shard of its arguments."""
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


@partial(jax.jit, static_argnames=("mesh", "tile_size"))
def compute_sharded_matrix(kernel: Kernel, X: jax.Array, mesh: Mesh, tile_size: int) -> jax.Array:
    """Compute each device's columns of kernel(X, X), `tile_size` rows at a time."""

    def compute_columns(kernel: Kernel, shard: jax.Array) -> Array:
        tiles = lax.all_gather(shard, MESH_AXIS, tiled=True).reshape(-1, tile_size, shard.shape[1])
        return lax.map(lambda tile: kernel.block(tile, shard), tiles).reshape(-1, len(shard))

    return map_shards(compute_columns, mesh, (REPLICATED, SHARDED_ROWS), SHARDED_COLUMNS)(kernel, X)


@partial(jax.jit, static_argnames=("mesh", "tile_size"))
def compute_partial_sums(
    gram: DeviceGram, rows: Array, columns: Array, coef: Array, mesh: Mesh, tile_size: int
) -> jax.Array:
    """Compute kernel(local rows, tile) @ coef for each tile of `columns`, for the host to sum."""

    def multiply_shard(
        gram: DeviceGram, rows: jax.Array, columns: jax.Array, coef: jax.Array
    ) -> Array:
        is_local = columns % mesh.size == lax.axis_index(MESH_AXIS)
        local_vectors = jnp.where(is_local[..., None], gram.X[columns // mesh.size], 0)
        vectors = lax.psum(local_vectors, MESH_AXIS)
        return lax.map(
            lambda tile: gram.multiply_vectors(
                rows[None], tile[0][None], None, tile[1][None], tile_size
            )[0],
            (vectors, coef),
        )

    in_specs = DEVICE_GRAM_LAYOUT, SHARDED_ROWS, REPLICATED, REPLICATED
    return map_shards(multiply_shard, mesh, in_specs, SHARDED_COLUMNS)(gram, rows, columns, coef)


class ShardedGram(GramWrapper):
    """Keeps the rows of `source` on the devices, each of which has `max_bytes` for the matrix."""

    def __init__(self, source: HostGram, max_bytes: float, uses_bfloat16: bool):
        super().__init__(source)
        self._max_bytes, self.uses_bfloat16 = max_bytes, uses_bfloat16
        self.working_entries = WORKING_FRACTION * max_bytes / self.backend.itemsize
        mesh = self.backend.mesh
        shard_size = compute_shard_size(np.arange(len(source)), mesh.size)
        # Padding repeats the first row, as a kernel need not be finite at zero.
        indices = np.arange(shard_size * mesh.size).reshape(shard_size, mesh.size).T
        indices[indices >= len(source)] = 0
        with self.backend.activate_device():
            shards = [
                jax.device_put(source.points.gather_tile(rows, shard_size), device)
                for device, rows in zip(mesh.devices, indices, strict=True)
                if device in mesh.local_devices
            ]
            shape, sharding = (indices.size, shards[0].shape[1]), NamedSharding(mesh, SHARDED_ROWS)
            X = jax.make_array_from_single_device_arrays(shape, sharding, shards)
        self._rows_only = DeviceGram(source.kernel, X, None)

    @cached_property
    def device_gram(self) -> DeviceGram:
        """The rows, with their matrix if that fits."""
        backend, (kernel, X, _) = self.backend, self._rows_only
        shard_size = len(X) // backend.mesh.size
        # Computing the matrix brings all the rows to each device for a while.
        entries = len(X) * (shard_size + X.shape[1]) + 2 * self.working_entries
        if entries * backend.itemsize > self._max_bytes:
            return self._rows_only
        with backend.activate_device(), use_bfloat16_products(self.uses_bfloat16):
            tile_size = self.choose_tile_size(shard_size, shard_size)
            K = compute_sharded_matrix(kernel, X, backend.mesh, tile_size)
            # Its collective must finish before the solver starts another.
            return DeviceGram(kernel, X, K.block_until_ready())

    def choose_tile_size(self, row_count: int, column_count: int) -> int:
        """Halve `row_count` until a tile fits in half the working memory."""
        max_entries = min(self.working_entries / 2, _MAX_TILE_ENTRIES)
        while row_count % 2 == 0 and row_count * column_count > max_entries:
            row_count //= 2
        return row_count

    @np.errstate(over="ignore", invalid="ignore")
    def matvec(self, rows: np.ndarray, columns: np.ndarray, coef: np.ndarray) -> np.ndarray:
        backend, device_count, outputs = self.backend, self.backend.mesh.size, coef.shape[1:]
        shard_size, width = compute_shard_size(rows, device_count), backend.tile_shapes.columns[-1]
        positions = shard_rows(rows, device_count, shard_size)
        local_rows = np.zeros(device_count * shard_size, np.int32)
        local_rows[positions], total = rows // device_count, np.zeros((len(rows), *outputs))
        order = interleave_signs(coef)
        tile_count = _TILES_PER_CALL if total.size <= _MAX_MULTI_TILE_RESULT else 1
        for part in split_range(len(columns), 1, tile_count * width):
            check_cancelled()
            size = width << ((part.stop - part.start - 1) // width).bit_length()
            with backend.activate_device():
                sums = compute_partial_sums(
                    self._rows_only,
                    backend.shard_array(local_rows, SHARDED_ROWS),
                    pad(columns[order[part]], size, np.int32).reshape(-1, width),
                    pad(coef[order[part]], size, backend.dtype).reshape(-1, width, *outputs),
                    backend.mesh,
                    self.choose_tile_size(shard_size, width),
                )
                total += backend.fetch_array(sums).sum(axis=0, dtype=np.float64)[positions]
        return total


def compute_shard_size(rows: np.ndarray, device_count: int) -> int:
    """Return the capacity for any device's part of `rows`, rounded to three significant bits."""
    largest = int(np.bincount(rows % device_count, minlength=1).max())
    return round_up(max(largest, 1), max(1 << max(largest.bit_length() - 3, 0), _MIN_SHARD_SIZE))


def shard_rows(rows: np.ndarray, device_count: int, shard_size: int) -> np.ndarray:
    """Return each row's position in an array that has `shard_size` entries for each device."""
    devices = rows % device_count
    order = np.argsort(devices, kind="stable")
    positions = np.empty(len(order), np.intp)
    positions[order] = np.arange(len(order)) - devices[order].searchsorted(devices[order])
    return positions + devices * shard_size
