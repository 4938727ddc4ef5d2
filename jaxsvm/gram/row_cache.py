"""A bounded cache of kernel rows, for values that are slower to compute than to read."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from jaxsvm.gram.base import GramWrapper, write_transpose
from jaxsvm.gram.host import HostGram, Tiles
from jaxsvm.gram.materialized import sum_matrix_rows
from jaxsvm.kernels.base import has_user_function
from jaxsvm.runtime.arrays import split_range
from jaxsvm.runtime.memory import Workspace
from jaxsvm.runtime.threads import map_in_threads

# A missing row is stored if a request covers this fraction of it, and is otherwise only computed.
_MIN_FILL_FRACTION = 0.5
# With fewer of its rows cached, a submatrix is faster to compute in symmetric tiles.
_MIN_HIT_FRACTION = 0.125
# Columns in a partition: whole tiles, and several partitions to a large class for the threads.
_PARTITION_WIDTH = 6144
# Columns of a submatrix that one thread fills at a time.
_STRIP_WIDTH = 1024


class _Partition:
    """The most recently used rows of K, over one range of its columns."""

    def __init__(self, source: HostGram, start: int, stop: int, capacity: int):
        self.source, self.start, self.width = source, start, stop - start
        # The operating system provides the memory only as rows are written.
        self._values = np.empty((capacity, self.width), source.backend.dtype)
        self.slots = np.full(len(source), -1, np.int32)
        self._row_of_slot = np.full(capacity, -1, np.intp)
        self._last_used, self._clock = np.zeros(capacity, np.int64), 0
        self._tiles = source.gather_tiles(np.arange(start, stop))

    def read_block(self, rows: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
        """Write K[rows][:, columns] to `out`."""
        slots, offsets = self.slots[rows], columns - columns[0]
        hits, misses = np.flatnonzero(slots >= 0), np.flatnonzero(slots < 0)
        spanned = self._values[:, columns[0] - self.start : columns[-1] + 1 - self.start]
        is_contiguous = np.array_equal(offsets, np.arange(spanned.shape[1]))
        for part in split_range(len(hits), spanned.shape[1]):
            values = spanned[slots[hits[part]]]
            out[hits[part]] = values if is_contiguous else values.take(offsets, axis=1, mode="wrap")
        if len(misses):
            self._compute_rows(rows[misses], self.source.gather_tiles(columns), out, misses)

    def sum_rows(self, rows: np.ndarray, coef: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Compute coef @ K[rows][:, columns]."""
        # A user's function is so slow that its values are never computed without being stored.
        if len(columns) >= _MIN_FILL_FRACTION * self.width or has_user_function(self.source.kernel):
            self._store_rows(rows)
        slots = self.slots[rows]
        is_hit = slots >= 0
        total = sum_matrix_rows(self._values, slots[is_hit], coef[is_hit], self._values.dtype)
        total = total[columns - self.start]
        if not is_hit.all():
            total += self.source.matvec(columns, rows[~is_hit], coef[~is_hit])
        return total

    def _store_rows(self, rows: np.ndarray) -> None:
        """Store as many of these rows as fit, evicting the least recently used others."""
        self._clock += 1
        slots = self.slots[rows]
        self._last_used[slots[slots >= 0]] = self._clock
        if (slots >= 0).all():
            return
        evictable_count = (self._last_used < self._clock).sum()
        missing = np.unique(rows[slots < 0])[:evictable_count]
        slots = np.argsort(self._last_used, kind="stable")[: len(missing)]
        evicted = self._row_of_slot[slots]
        self.slots[evicted[evicted >= 0]] = -1
        self.slots[missing], self._row_of_slot[slots] = slots, missing
        self._last_used[slots] = self._clock
        self._compute_rows(missing, self._tiles, self._values, slots)

    def _compute_rows(
        self, rows: np.ndarray, tiles: Tiles, out: np.ndarray, indices: np.ndarray
    ) -> None:
        for part, span, values in self.source.iterate_blocks(rows, tiles):
            out[indices[part], span] = values


class RowCachedGram(GramWrapper):
    """Caches `capacity` rows of `source` in partitions, each of which is a range of columns.

    No partition crosses a class boundary, so a class pair touches only its own columns, and the
    values within a class serve every pair. Concurrent problems must have no class in common.
    """

    def __init__(self, source: HostGram, boundaries: Sequence[int], capacity: int):
        super().__init__(source)
        self._partitions = [
            _Partition(source, start, min(start + _PARTITION_WIDTH, stop), capacity)
            for first, stop in pairwise(boundaries)
            for start in range(first, stop, _PARTITION_WIDTH)
        ]

    def compute_submatrix(self, rows: np.ndarray, size: int, workspace: Workspace) -> np.ndarray:
        runs = self._split_by_partition(rows)
        if (runs[0][0].slots[rows] >= 0).mean() < _MIN_HIT_FRACTION:
            return self.source.compute_submatrix(rows, size, workspace)
        out = workspace.get_buffer((size, size), self.backend.dtype)
        # Narrow strips follow the diagonal closely, and balance the threads.
        strips = [
            (partition, slice(start, min(start + _STRIP_WIDTH, run.stop)))
            for partition, run in runs
            for start in range(run.start, run.stop, _STRIP_WIDTH)
        ]

        def fill_strip(task: tuple[_Partition, slice]) -> None:
            partition, span = task
            partition.read_block(rows[: span.stop], rows[span], out[: span.stop, span])
            write_transpose(out[: span.start, span], out[span, : span.start])

        map_in_threads(fill_strip, strips[::-1])
        return out

    def matvec(self, rows: np.ndarray, columns: np.ndarray, coef: np.ndarray) -> np.ndarray:
        if coef.ndim == 2:
            return self.source.matvec(rows, columns, coef)
        # By symmetry, the cached rows with the indices `columns` are those columns.
        runs = self._split_by_partition(rows)
        sums = map_in_threads(lambda run: run[0].sum_rows(columns, coef, rows[run[1]]), runs)
        return np.concatenate(sums)

    def _split_by_partition(self, rows: np.ndarray) -> list[tuple[_Partition, slice]]:
        cuts = [*rows.searchsorted([each.start for each in self._partitions]), len(rows)]
        runs = zip(self._partitions, pairwise(cuts), strict=True)
        return [(partition, slice(*ends)) for partition, ends in runs if ends[0] < ends[1]]
