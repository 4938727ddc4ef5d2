"""Array types, and helpers that work on both NumPy and JAX arrays."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import DTypeLike

Array: TypeAlias = np.ndarray | jax.Array
Scalar: TypeAlias = Array | np.floating | float
ArrayT = TypeVar("ArrayT", np.ndarray, jax.Array)
T = TypeVar("T")

_ALIGNMENT_BYTES = 64  # XLA's CPU runtime copies host buffers that are not aligned to this.


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def pytree_dataclass(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and register it as a pytree."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True)(cls))


@contextmanager
def use_default_settings() -> Iterator[None]:
    """Restore JAX's default transfer guard and promotion rules, in this thread only."""
    with (
        jax.transfer_guard("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def get_namespace(array: Scalar) -> Any:
    """Return `numpy` for a NumPy array or scalar, and `jax.numpy` otherwise."""
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def matmul(a: Array, b: Array) -> Any:
    """Compute a @ b at full precision; the GPU and TPU defaults are too inexact for a kernel."""
    if get_namespace(a) is np:
        return a @ b
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def get_entry(array: Array, index: Array | int) -> jax.Array:
    """Return `array[index]` for a traced, non-negative `index`, without wraparound logic."""
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def round_up(count: int, divisor: int) -> int:
    """Return the smallest multiple of `divisor` that is at least `count`."""
    return -(-count // divisor) * divisor


def pad(array: ArrayT, size: int, dtype: DTypeLike | None = None) -> ArrayT:
    """Extend the first axis with zeros to `size`."""
    if not isinstance(array, np.ndarray):
        widths = [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array.astype(np.dtype(dtype or array.dtype)), widths)
    padded = np.zeros((size, *array.shape[1:]), dtype or array.dtype)
    padded[: len(array)] = array
    return padded


def allocate_aligned(
    shape: tuple[int, ...], dtype: DTypeLike, allocate: Callable[..., np.ndarray] = np.zeros
) -> np.ndarray:
    """Allocate a host array that JAX's CPU backend can read without a copy."""
    byte_count = prod(shape) * np.dtype(dtype).itemsize
    buffer = allocate(byte_count + _ALIGNMENT_BYTES, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT_BYTES
    return buffer[start : start + byte_count].view(dtype).reshape(shape)


def split_range(count: int, width: int, max_entries: int = 1 << 17) -> list[slice]:
    """Split `count` rows of `width` entries into slices; the default size fits the CPU cache."""
    step = max(1, max_entries // max(1, width))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
