"""The devices that compute kernel values, with their precision and tile shapes."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsvm.runtime.arrays import Array, round_up, use_default_settings

MESH_AXIS = "devices"
REPLICATED = PartitionSpec()
SHARDED_ROWS = PartitionSpec(MESH_AXIS)
SHARDED_COLUMNS = PartitionSpec(None, MESH_AXIS)

_EXTRA_BY_PLATFORM = {"gpu": "cuda", "cuda": "cuda", "tpu": "tpu"}
PLATFORMS = {"cpu", *_EXTRA_BY_PLATFORM}
# A TPU's exp errs by up to 116 units in the last place, which scales the error bound by this.
_TPU_ERROR_FACTOR = 8


class TileShapes(NamedTuple):
    """The sides of compiled tiles. There are few, because each combination is compiled."""

    rows: tuple[int, ...]
    update_rows: tuple[int, ...]
    """The subset of `rows` for gradient updates whose padding is cheap to compute."""
    columns: tuple[int, ...]
    triangle_sides: tuple[int, ...] = ()
    """For one triangle of a small and of a large submatrix, if symmetry saves time."""
    max_blas_values: int = 0
    """The host's BLAS computes this many float64 values before a tile would have compiled."""
    row_bits: int = 4
    """The significant bits of a working copy's row count, which bound the compiled shapes."""


# The largest tile fits the last-level cache on a CPU, and takes 128 MB on an accelerator.
_HOST_TILES = TileShapes((128, 512, 2048, 4096), (512, 4096), (128, 512), (256, 1040), 1 << 23, 64)
_ACCELERATOR_TILES = TileShapes((2048, 16384), (2048, 16384), (512, 2048))


class _ForkState:
    """XLA's threads do not survive a fork, so a child cannot use a JAX that its parent started."""

    has_lost_threads = False


def _record_fork() -> None:
    # JAX has no public query that would not itself start the backends.
    bridge = sys.modules.get("jax._src.xla_bridge")
    _ForkState.has_lost_threads = bool(getattr(bridge, "_backends", True))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)


def can_run_jax() -> bool:
    """Return False in a process that was forked after JAX had started."""
    return not _ForkState.has_lost_threads


def require_jax(operation: str) -> None:
    """Raise, instead of hanging, in a process where JAX cannot run."""
    if not can_run_jax():
        raise RuntimeError(
            f"{operation} needs JAX, whose threads did not survive this process's fork. Start "
            'processes with multiprocessing.get_context("spawn"), or fork before JAX is first used.'
        )


@dataclass(frozen=True)
class Backend:
    """Devices and a floating-point type."""

    device: Any
    """This process's device for work that is not sharded."""
    dtype: type[np.floating]
    devices: tuple[Any, ...] = ()
    """The devices that the user listed, of any process."""

    @property
    def is_host(self) -> bool:
        """Whether the device is the host's own cores and memory."""
        return is_host_device(self.device) and not self.devices

    @property
    def tile_shapes(self) -> TileShapes:
        if self.is_host:
            return _HOST_TILES
        rows = tuple(round_up(count, self.mesh.size) for count in _ACCELERATOR_TILES.rows)
        return TileShapes(rows, rows, _ACCELERATOR_TILES.columns)

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices or [self.device]), (MESH_AXIS,))

    @property
    def spans_processes(self) -> bool:
        return len({device.process_index for device in self.devices}) > 1

    @property
    def is_float64(self) -> bool:
        return self.dtype is np.float64

    @property
    def itemsize(self) -> int:
        return 8 if self.is_float64 else 4

    @property
    def roundoff(self) -> float:
        """The unit roundoff with which this device's kernel values are bounded."""
        factor = _TPU_ERROR_FACTOR if self.device.platform == "tpu" else 1
        return factor * float(np.finfo(self.dtype).eps) / 2

    def to_float64(self) -> "Backend":
        """Switch to float64, on the host if this device has none."""
        if has_float64(self.device):
            return replace(self, dtype=np.float64)
        return get_host_backend(np.float64)

    def to_host(self) -> "Backend":
        """Switch to the host's cores."""
        return self if self.is_host else get_host_backend(self.dtype)

    def put_array(self, array: Array) -> Array:
        """Copy an array to the device. The host's backend reads NumPy arrays in place."""
        if self.is_host:
            return array
        with self.activate_device():
            return jax.device_put(array)

    def shard_array(self, array: Array, layout: PartitionSpec = REPLICATED) -> Array:
        """Distribute an array that every process has over the devices."""
        if self.is_host or (len(self.devices) < 2 and isinstance(array, jax.Array)):
            return array
        with self.activate_device():
            sharding = NamedSharding(self.mesh, layout)
            return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    def fetch_array(self, array: Array) -> np.ndarray:
        """Wait for an array, and copy all of it to the host."""
        if not self.spans_processes or getattr(array, "is_fully_replicated", True):
            return np.asarray(array)
        with self.activate_device():
            return multihost_utils.process_allgather(array, tiled=True)

    def gather_from_processes(self, values: Sequence[float]) -> np.ndarray:
        """Return every process's `values`, with shape (processes, values)."""
        array = np.array(values, np.float64)
        if not self.spans_processes:
            return array[None]
        return multihost_utils.process_allgather(array.view(np.uint32)).view(np.float64)

    def query_free_bytes(self) -> float:
        """Return the smallest free memory of any of the devices."""
        devices = self.mesh.local_devices if self.devices else [self.device]
        free_bytes = min(
            stats["bytes_limit"] - stats["bytes_in_use"]
            if stats and "bytes_limit" in stats
            else psutil.virtual_memory().available / len(devices)
            for stats in (device.memory_stats() for device in devices)
        )
        return float(self.gather_from_processes([free_bytes]).min())

    @contextmanager
    def activate_device(self) -> Iterator[None]:
        """Configure JAX for this backend, in this thread and for this block only."""
        require_jax("This computation")
        default_device = jax.default_device(self.device)
        with default_device, jax.enable_x64(self.is_float64), use_default_settings():
            yield


def get_host_backend(dtype: type[np.floating]) -> Backend:
    """Return the backend of the host's cores."""
    return Backend(jax.local_devices(backend="cpu")[0], dtype)


def activate_host() -> AbstractContextManager[Any]:
    """Make any JAX code in a user's function run on the host in float64."""
    return get_host_backend(np.float64).activate_device() if can_run_jax() else jax.enable_x64(True)


def is_host_device(device: Any) -> bool:
    """Return whether a device is the CPU."""
    return device.platform == "cpu"


def has_float64(device: Any) -> bool:
    """Return whether a device computes in float64."""
    return device.platform in ("cpu", "gpu")


def find_backend(device: Any, dtype: type[np.floating] = np.float32) -> Backend:
    """Resolve None, a platform's name, a device or a list of devices."""
    if not isinstance(device, list | tuple):
        return Backend(_find_device(device), dtype)
    devices = tuple(map(_find_device, device))
    local_devices = [each for each in devices if each.process_index == jax.process_index()]
    platforms = {each.platform for each in devices}
    if not local_devices or len(set(devices)) < len(devices) or len(platforms) > 1:
        raise ValueError(
            "device must list distinct devices of one kind, at least one of them this process's; "
            f"got {device!r}."
        )
    processes = sorted({each.process_index for each in devices})
    if len(processes) not in (1, jax.process_count()):
        raise ValueError(
            f"device must span 1 or all {jax.process_count()} processes; got process indices "
            f"{processes}."
        )
    return Backend(local_devices[0], dtype, devices)


def get_platform_name(device: Any) -> Any:
    """Return the platform of a device or device list, which is valid in another process too."""
    first = device[0] if isinstance(device, list | tuple) and device else device
    return getattr(first, "platform", first)


def _find_device(device: Any) -> Any:
    if device is None:
        device = jax.default_device.value
    if isinstance(device, jax.Device):
        return device
    if device not in (None, *PLATFORMS):
        raise ValueError(f"device must be one of {sorted(PLATFORMS)} or a Device; got {device!r}.")
    try:
        return jax.local_devices(backend=device)[0]
    except RuntimeError as error:
        if device not in _EXTRA_BY_PLATFORM:
            raise
        raise ValueError(
            f"device={device!r}, but JAX finds no {device.upper()}. Install jaxsvm with the "
            f"`{_EXTRA_BY_PLATFORM[device]}` extra on a machine that has one, or pass device=None."
        ) from error
