"""Host memory: checks before large allocations, and reusable buffers."""

from math import prod
from threading import local

import numpy as np
import psutil
from numpy.typing import DTypeLike

from jaxsvm.runtime.arrays import allocate_aligned

# Below this size, querying the operating system would slow a small fit.
_MIN_CHECKED_BYTES = 1e7


def require_memory(byte_count: float, purpose: str) -> None:
    """Raise a MemoryError if `byte_count` exceeds the host's available memory."""
    if byte_count <= _MIN_CHECKED_BYTES:
        return
    if byte_count > (free := psutil.virtual_memory().available):
        raise MemoryError(
            f"{purpose} needs about {byte_count / 1e9:.3g} GB of memory, and {free / 1e9:.3g} GB "
            "is free."
        )


class Workspace(local):
    """One reusable buffer for each thread, which avoids the page faults of fresh memory."""

    _buffer = np.zeros(0)

    def get_buffer(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Return an aligned array that stays valid until this thread's next call."""
        if self._buffer.size < prod(shape) or self._buffer.dtype != dtype:
            self._buffer = allocate_aligned((prod(shape),), dtype)
        return self._buffer[: prod(shape)].reshape(shape)
