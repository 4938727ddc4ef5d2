"""Grouping a fit's problems into batches, and running the batches in threads."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxsvm.gram.host import split_evenly
from jaxsvm.runtime.arrays import split_range
from jaxsvm.runtime.threads import get_thread_count, map_in_threads
from jaxsvm.training.plan import Method, Plan

# The entries of a batch's matrices: as many as memory allows in this range, to amortize its Python.
_BATCH_ENTRIES_RANGE = 1 << 23, 1 << 25
# Its vectors stay in the processor's cache; on the devices, they only have to fit in memory.
_MAX_BATCH_VARIABLES, _MAX_SHARDED_BATCH_VARIABLES = 1 << 15, 1 << 21
# A second, smaller matrix size is compiled if it is smaller by this factor and this many pairs fit.
_MIN_SIZE_RATIO, _MIN_PROBLEMS_PER_SIZE = 1.9, 32


class Batch(NamedTuple):
    """The indices of problems that are solved together, and their plan."""

    indices: np.ndarray
    plan: Plan


def schedule_batches(
    plan: Plan, sizes: np.ndarray, classes: np.ndarray, repeat_count: int = 1
) -> list[Batch]:
    """Group problems by their row counts `sizes`, leaving out those with none.

    `classes` lists each problem's classes, and each is solved `repeat_count` times at once.
    """
    padded_sizes = _assign_matrix_sizes(sizes, plan.dense_sizes)
    others = np.flatnonzero((padded_sizes == 0) & (sizes > 0))
    # In this order, consecutive pairs have no class in common and can run concurrently.
    others = others[np.argsort(classes[others].sum(axis=1) % (classes.max() + 1), kind="stable")]
    max_variables = _MAX_SHARDED_BATCH_VARIABLES * (plan.method is Method.SHARDED)
    parts = split_range(len(others), sizes.max() * repeat_count, max_variables)
    batches = [Batch(others[part], plan) for part in parts]
    for size in plan.dense_sizes[::-1]:
        if len(indices := np.flatnonzero(padded_sizes == size)):
            count = _MAX_BATCH_VARIABLES // (size * repeat_count)
            # Labels have one matrix between them.
            if classes.shape[1] > 1:
                entries = min(plan.cache_bytes / 8, len(indices) * size**2) / get_thread_count()
                count = min(count, math.ceil(np.clip(entries, *_BATCH_ENTRIES_RANGE) / size**2))
            parts, dense_plan = split_evenly(len(indices), max(count, 1)), plan.to_dense(size)
            batches += [Batch(indices[part], dense_plan) for part in parts]
    return batches


def _assign_matrix_sizes(row_counts: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """Return each problem's matrix side, or 0. Each side is compiled, so few are used."""
    assigned = np.zeros(len(row_counts), int)
    while sizes and (fits := (row_counts > 0) & (row_counts <= sizes[-1])).any():
        if assigned.any() and fits.sum() < _MIN_PROBLEMS_PER_SIZE:
            break
        assigned[fits] = size = next(size for size in sizes if size >= row_counts[fits].max())
        sizes = [each for each in sizes if each <= size / _MIN_SIZE_RATIO]
    return assigned


def run_batches(
    solve: Callable[[Batch], object], batches: list[Batch], classes: np.ndarray
) -> None:
    """Apply `solve` to each batch, in threads as far as their plans allow."""

    def list_cache_partitions(batch: Batch) -> list[int]:
        return classes[batch.indices[0]].tolist() if batch.plan.is_serial else []

    # Only class pairs can take turns at separate partitions of a cache.
    is_partitioned = classes.shape[1] > 1 and all(batch.plan.runs_on_host for batch in batches)
    if is_partitioned or not any(batch.plan.is_serial for batch in batches):
        map_in_threads(solve, batches, list_cache_partitions)
    else:
        list(map(solve, batches))
