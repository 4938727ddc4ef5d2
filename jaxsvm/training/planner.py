"""Pure functions from the description of a job to its plan, with the constants that they use."""

from typing import cast

import numpy as np

from jaxsvm.gram.ellpack import CHUNK_LENGTH
from jaxsvm.gram.sharded import WORKING_FRACTION
from jaxsvm.gram.tiled import EXPENSIVE_ENTRY_COST
from jaxsvm.runtime.containers import MAX_DENSIFIED_BYTES
from jaxsvm.training.job import DataTraits, Job, RoundingProfile
from jaxsvm.training.plan import (
    CACHED_WORKING_SET_SIZE,
    PAIR_SIZES,
    SMALL_PROBLEM_SIZE,
    TINY_SIZES,
    WORKING_SET_SIZE,
    Evaluation,
    Method,
    Plan,
    Precision,
    Storage,
    round_matrix_size,
)

# solver="auto" is SMO up to this many distinct rows.
MAX_SMO_ROWS = 2048
# Pairwise steps on blocks beat those on a whole matrix past this many variables, but take three
# times as long to compile. From a search's nearby starts they win on any but a small problem.
_MIN_BLOCK_VARIABLES = CACHED_WORKING_SET_SIZE + 1
# This many problems on all the rows will between them need most of the matrix.
_MIN_PROBLEMS_TO_MATERIALIZE = 8
# From this many class pairs, the tiny sizes amortize their compilation.
_MIN_PAIRS_FOR_TINY_SIZES = 256
# A cache of fewer rows is overwritten before it is read.
_MIN_CACHED_ROWS = 512
# A working copy of the rows up to this size is made whatever the budget.
_ALWAYS_COPIED_BYTES = 2**26

# With fewer features, a matrix product is not what a kernel value costs.
_MIN_BFLOAT16_FEATURES = 32
_BFLOAT16_ROUNDOFF, _FLOAT64_ROUNDOFF = 2.0**-18, 2.0**-53
# Values rarely err by more than this fraction of their bound. A wrong estimate only costs time.
_TYPICAL_ERROR_FRACTION = 0.25
# The solver converges on the certificate's corrections while no relative error exceeds this.
_MAX_RELATIVE_ERROR = 0.01
# Float64 leaves the expanded square once its bound passes this fraction of the allowed error.
_EXPANDED_ERROR_FRACTION = 1e-3
# Many problems of up to this many rows are faster to solve in float64 than to certify in it.
_MAX_FLOAT64_BATCH_ROWS = 256

# An ELLPACK chunk takes as long as this many features of a matrix product.
_CHUNK_COST = 36
# ELLPACK must be this much faster than other products, and more so than ones that would be cached.
_MIN_ELLPACK_GAIN, _MIN_ELLPACK_GAIN_OVER_CACHE = 1.5, 3
# The dense transpose of a wider tile would not stay in the processor's cache.
_MAX_ELLPACK_FEATURES = 4096

# A solve through the weight vector costs this many features of a matrix product for each entry of
# the data. With fewer columns than this fraction of the rows, nothing else copes with the low rank.
_PROXIMAL_POINT_COST, _LOW_RANK_FRACTION = 4e4, 0.25

# NumPy computes this many values in float64 before float32 tiles would be ready...
_MAX_UNCOMPILED_VALUES = 1 << 17
# ...or the second number of them for up to this many rows, which tiles would pad.
_FEW_ROWS, _MAX_FEW_ROW_VALUES = 8, 1 << 20
# Converting to ELLPACK pays from this many predicted rows, and this many vectors in a term.
_MIN_ELLPACK_ROWS, _MIN_ELLPACK_VECTORS = 1024, 256


def should_use_smo(solver: str, row_count: int) -> bool:
    """Resolve the `solver` parameter for a fit of this many distinct rows."""
    return solver == "smo" or (solver == "auto" and row_count <= MAX_SMO_ROWS)


def plan_fit(job: Job) -> Plan:
    """Choose how to carry out a job."""
    data, workload, hardware, options = job.data, job.workload, job.hardware, job.options
    uses_smo = should_use_smo(options.solver, data.row_count) and not workload.is_search
    variable_count = workload.largest_row_count * workload.variables_per_row
    # Work that is one small step after another is faster on the host.
    is_serial = uses_smo or (workload.is_search and variable_count <= SMALL_PROBLEM_SIZE)
    runs_on_host = hardware.device_bytes is None or is_serial or data.is_linear or not data.can_tile
    budget = hardware.host_bytes if runs_on_host else cast(float, hardware.device_bytes)

    requires_float64 = uses_smo or options.dtype == "float64" or not data.supports_float32
    # Such a matrix is computed once, in the most accurate way.
    is_small_float64 = requires_float64 and data.row_count <= MAX_SMO_ROWS
    uses_weights = data.is_linear and not (uses_smo or is_small_float64)
    uses_weights = uses_weights and _should_use_proximal_point(job)
    precision = Precision.DIFFERENCES
    if not (uses_smo or is_small_float64):
        precision = _choose_precision(job, requires_float64 or uses_weights, runs_on_host)
    itemsize = 4 if precision in (Precision.BFLOAT16, Precision.FLOAT32) else 8

    storage = Storage.MATERIALIZED
    if uses_weights:
        storage = Storage.RECOMPUTED
    elif not runs_on_host:
        row_bytes = data.row_count / hardware.device_count * data.feature_count * itemsize
        storage = Storage.SHARDED if row_bytes <= WORKING_FRACTION * budget else Storage.RECOMPUTED
    elif not (is_small_float64 or data.is_precomputed):
        storage = _choose_host_storage(job, itemsize)
    if precision is Precision.BFLOAT16 and storage is not Storage.SHARDED:
        precision = Precision.FLOAT32
    method = Method.SHARDED if storage is Storage.SHARDED else Method.WORKING_SETS
    method = Method.PROXIMAL_POINT if uses_weights else method

    max_size = CACHED_WORKING_SET_SIZE if storage is Storage.ROW_CACHE else WORKING_SET_SIZE
    concurrency = min(workload.problems_per_row, hardware.thread_count)
    max_matrix_size = runs_on_host * (budget / concurrency / itemsize) ** 0.5
    is_dense = runs_on_host and not uses_weights
    evaluation = _choose_evaluation(job, runs_on_host, is_small_float64)
    copy_bytes = data.row_count * data.feature_count * itemsize
    max_copy_bytes = MAX_DENSIFIED_BYTES if data.is_sparse else max(budget, _ALWAYS_COPIED_BYTES)
    is_host_tiled = runs_on_host and evaluation is Evaluation.TILED
    is_blas = evaluation is Evaluation.HOST and data.can_tile
    gathers_often = (is_host_tiled or is_blas) and not is_small_float64
    return Plan(
        options,
        method,
        evaluation,
        storage,
        precision,
        runs_on_host,
        matrix_size=min(round_matrix_size(variable_count), max_size) if runs_on_host else max_size,
        max_matrix_size=0 if uses_smo else max_matrix_size,
        dense_sizes=_list_dense_sizes(job, storage, max_matrix_size) if is_dense else (),
        min_block_variables=SMALL_PROBLEM_SIZE + 1 if workload.is_search else _MIN_BLOCK_VARIABLES,
        cache_bytes=budget,
        cached_row_count=int(min(budget / (data.row_count * itemsize), data.row_count)),
        copies_rows=gathers_often and copy_bytes <= max_copy_bytes,
        uses_smo=uses_smo,
        detects_touching_hulls=not (uses_smo or data.is_linear),
        has_cheap_tiles=is_host_tiled and data.entry_cost < EXPENSIVE_ENTRY_COST,
        may_use_float64=options.dtype != "float32",
    )


def _choose_precision(job: Job, requires_float64: bool, runs_on_host: bool) -> Precision:
    """Choose the first accuracy at which the solver is likely to reach `tol`."""
    workload, rounding = job.workload, job.rounding or RoundingProfile(0, 0, 0)
    allowed_error = job.options.tol / workload.cost

    def estimate_error(roundoff: float) -> float:
        is_usable = roundoff * rounding.max_relative_error <= _MAX_RELATIVE_ERROR
        if not (is_usable and np.isfinite(rounding.max_error)):
            return np.inf
        return _TYPICAL_ERROR_FRACTION * roundoff * rounding.typical_error

    if not requires_float64:
        error = estimate_error(job.hardware.float32_roundoff)
        # Even dtype="float32" is overridden where float32 values would be noise.
        if job.options.dtype == "float32" and np.isfinite(error):
            return Precision.FLOAT32
        is_many_small = workload.has_class_pairs or workload.is_search
        is_many_small &= runs_on_host and workload.largest_row_count <= _MAX_FLOAT64_BATCH_ROWS
        if error <= allowed_error and not is_many_small:
            is_matmul_bound = not runs_on_host and job.data.entry_cost >= _MIN_BFLOAT16_FEATURES
            is_enough = job.rounding and estimate_error(_BFLOAT16_ROUNDOFF) <= allowed_error
            return Precision.BFLOAT16 if is_matmul_bound and is_enough else Precision.FLOAT32
    is_enough = _FLOAT64_ROUNDOFF * rounding.max_error <= _EXPANDED_ERROR_FRACTION * allowed_error
    return Precision.FLOAT64 if is_enough else Precision.DIFFERENCES


def _has_pairs_within(job: Job, row_count: int) -> bool:
    return job.workload.has_class_pairs and job.workload.largest_row_count <= row_count


def _fits_in_memory(job: Job, itemsize: int) -> bool:
    return round_matrix_size(job.data.row_count) ** 2 * itemsize <= job.hardware.host_bytes


def _should_use_proximal_point(job: Job) -> bool:
    data, workload = job.data, job.workload
    is_small_search = workload.is_search and data.row_count <= MAX_SMO_ROWS
    if _has_pairs_within(job, SMALL_PROBLEM_SIZE) or (is_small_search and _fits_in_memory(job, 8)):
        return False
    cost = _PROXIMAL_POINT_COST * workload.problems_per_row * data.stored_entries_per_row
    is_low_rank = data.feature_count < _LOW_RANK_FRACTION * data.row_count
    is_faster = cost < data.entry_cost * data.row_count and not workload.is_search
    return is_faster or is_low_rank or not _fits_in_memory(job, 4)


def _should_materialize(job: Job) -> bool:
    """Return whether the problems are best served by one whole matrix, if that fits."""
    data, workload = job.data, job.workload
    if workload.is_search:
        return True
    if _has_pairs_within(job, PAIR_SIZES[-1]):
        # Sparse rows and user functions are slow in small blocks, and any kernel in tiny ones.
        return _has_pairs_within(job, TINY_SIZES[-1] if data.can_tile else SMALL_PROBLEM_SIZE)
    has_many_labels = not workload.has_class_pairs
    has_many_labels &= workload.problem_count >= _MIN_PROBLEMS_TO_MATERIALIZE
    is_expensive = data.entry_cost >= EXPENSIVE_ENTRY_COST
    is_small = is_expensive and data.row_count <= CACHED_WORKING_SET_SIZE
    return has_many_labels or is_small or data.is_linear


def _should_cache_rows(job: Job, itemsize: int) -> bool:
    data = job.data
    has_capacity = job.hardware.host_bytes >= _MIN_CACHED_ROWS * data.row_count * itemsize
    is_expensive = data.entry_cost >= EXPENSIVE_ENTRY_COST and not data.is_linear
    return is_expensive and has_capacity and not _should_use_ellpack(data)


def _choose_host_storage(job: Job, itemsize: int) -> Storage:
    if _should_materialize(job) and _fits_in_memory(job, itemsize):
        return Storage.MATERIALIZED
    return Storage.ROW_CACHE if _should_cache_rows(job, itemsize) else Storage.RECOMPUTED


def _should_use_ellpack(data: DataTraits) -> bool:
    if not data.uses_only_inner_products or data.is_on_device:
        return False
    if not _MIN_ELLPACK_GAIN * _CHUNK_COST < data.feature_count <= _MAX_ELLPACK_FEATURES:
        return False
    cost = min(data.feature_count, data.entry_cost)
    gain = _MIN_ELLPACK_GAIN_OVER_CACHE if cost >= EXPENSIVE_ENTRY_COST else _MIN_ELLPACK_GAIN
    return gain * _CHUNK_COST * (data.count_nonzeros() // CHUNK_LENGTH + 1) < cost


def _choose_evaluation(job: Job, runs_on_host: bool, is_small_float64: bool) -> Evaluation:
    """Choose without regard to `job.rounding`, which is measured on the rows in this form."""
    data, hardware = job.data, job.hardware
    if data.is_precomputed or data.is_linear:
        return Evaluation.PRECOMPUTED if data.is_precomputed else Evaluation.LINEAR
    if not runs_on_host:
        return Evaluation.TILED
    # Blocks that are kept have uneven shapes, which suit BLAS. Compiled tiles are faster for
    # products that are summed at once, and use any number of cores.
    keeps_blocks = is_small_float64 or _has_pairs_within(job, PAIR_SIZES[-1])
    if not keeps_blocks and _should_use_ellpack(data):
        return Evaluation.ELLPACK
    keeps_blocks |= hardware.core_count <= hardware.thread_count and _should_cache_rows(job, 4)
    uses_blas = keeps_blocks and data.uses_only_inner_products and not data.is_on_device
    return Evaluation.HOST if uses_blas or not data.can_tile else Evaluation.TILED


def _list_dense_sizes(job: Job, storage: Storage, max_size: float) -> tuple[int, ...]:
    workload = job.workload
    size = round_matrix_size(workload.largest_row_count)
    if workload.has_class_pairs:
        sizes = TINY_SIZES * (workload.problem_count >= _MIN_PAIRS_FOR_TINY_SIZES) + PAIR_SIZES
        return tuple(each for each in sizes if each <= max(max_size, WORKING_SET_SIZE))
    if storage is Storage.MATERIALIZED and not job.data.is_precomputed:
        return (size,)
    # A search repays gathering its own copy of a precomputed matrix.
    is_small = size * workload.variables_per_row <= WORKING_SET_SIZE
    return (size,) if is_small or (workload.is_search and size <= max_size) else ()


def plan_prediction(
    vectors: DataTraits, term_count: int, row_count: int, is_on_device: bool, is_host: bool
) -> tuple[Evaluation, bool]:
    """Choose how to evaluate a model on some rows; also return whether to try float32 first."""
    if not vectors.can_tile:
        return Evaluation.HOST, False
    if vectors.is_traced:
        # Nothing bounds what float32 does to a user's function.
        return Evaluation.TILED, False
    limit = _MAX_FEW_ROW_VALUES if row_count <= _FEW_ROWS else _MAX_UNCOMPILED_VALUES
    if row_count * vectors.row_count <= limit and not is_on_device:
        return Evaluation.HOST, False
    is_large = row_count >= _MIN_ELLPACK_ROWS
    is_large &= vectors.row_count >= _MIN_ELLPACK_VECTORS * term_count
    if is_large and is_host and not is_on_device and _should_use_ellpack(vectors):
        return Evaluation.ELLPACK, True
    return Evaluation.TILED, True
