"""Setting a fit up: describing its job, planning it, and building the kernel matrix to the plan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import cast

import joblib
import numpy as np
from scipy import sparse

from jaxsvm.gram.base import Gram
from jaxsvm.gram.class_blocks import ClassBlockGram
from jaxsvm.gram.ellpack import EllpackGram
from jaxsvm.gram.host import HostGram, compute_sample_matrix
from jaxsvm.gram.linear import LinearGram
from jaxsvm.gram.materialized import MAX_BATCHED_SIDE, MaterializedGram, materialize_gram
from jaxsvm.gram.points import make_points
from jaxsvm.gram.row_cache import RowCachedGram
from jaxsvm.gram.sharded import ShardedGram
from jaxsvm.gram.tiled import TiledGram, estimate_entry_cost
from jaxsvm.kernels.base import Kernel, has_user_function, uses_only_inner_products
from jaxsvm.kernels.mercer import check_symmetric, is_conditionally_positive_semidefinite
from jaxsvm.kernels.numeric import Linear
from jaxsvm.kernels.tracing import supports_float32
from jaxsvm.problem.batch import Problem
from jaxsvm.runtime.containers import (
    Rows,
    is_matrix,
    is_on_device,
    is_wide_sparse,
    subsample_indices,
    take_rows,
    to_dense,
)
from jaxsvm.runtime.devices import Backend
from jaxsvm.runtime.memory import Workspace, require_memory
from jaxsvm.runtime.threads import get_thread_count
from jaxsvm.training.control import Monitor
from jaxsvm.training.job import DataTraits, Hardware, Job, Options, RoundingProfile, Workload
from jaxsvm.training.plan import (
    SMALL_PROBLEM_SIZE,
    Evaluation,
    Method,
    Plan,
    Precision,
    Storage,
    round_matrix_size,
)
from jaxsvm.training.planner import MAX_SMO_ROWS, plan_fit
from jaxsvm.training.schedule import Batch, schedule_batches
from jaxsvm.training.solve import Solution, solve_batch

# The default cache takes at most this many bytes, and this fraction of the available memory.
_MAX_DEFAULT_CACHE_BYTES, _HOST_MEMORY_FRACTION = 2e9, 0.25
# An accelerator's memory has no other use, so the default takes this fraction of what is free.
_DEVICE_MEMORY_FRACTION = 0.8
# More than a small problem can use. Querying the operating system would slow its fit.
_SMALL_CACHE_BYTES = 2**26
# The solver's vectors for each row, and for each of its coefficients.
_BYTES_PER_ROW, _BYTES_PER_COEFFICIENT = 300, 40
# A value's cost in dense features: typical of text, and presumed of a user's function.
_SPARSE_ENTRY_COST, _USER_FUNCTION_COST = 1e3, 1e6
# A tile takes as long as its longest row, so a high quantile of a sample's non-zeros counts.
_NONZERO_SAMPLE_SIZE, _NONZERO_QUANTILE = 128, 0.85
# The certificate corrects the gradient of the least accurate rows, past this quantile, cheaply.
_TYPICAL_ERROR_QUANTILE = 0.99
# Rows on which a function is tested for definiteness, unless its matrix is in memory.
_DEFINITENESS_SAMPLE_SIZE = 512
# Bytes of blocks within classes that are cached whatever the budget.
_MIN_CLASS_BLOCK_BYTES = 1 << 24

GRAM_TYPES: dict[Evaluation, type[HostGram]] = {
    Evaluation.TILED: TiledGram,
    Evaluation.ELLPACK: EllpackGram,
    Evaluation.HOST: HostGram,
    Evaluation.LINEAR: LinearGram,
}
_count_cores = cache(joblib.cpu_count)


@dataclass(frozen=True)
class Trainer:
    """A kernel matrix with the plan for its problems."""

    gram: Gram
    plan: Plan
    monitor: Monitor
    is_positive_semidefinite: bool
    pair_gram: Gram | None = None
    """Assembles the whole matrices of class pairs."""
    workspace: Workspace | None = None

    def select_batch(self, batch: Batch) -> "Trainer":
        """Return the trainer of one scheduled batch."""
        is_pairs = self.pair_gram is not None and batch.plan.method is Method.DENSE
        gram = cast(Gram, self.pair_gram) if is_pairs else self.gram
        return replace(self, gram=gram, plan=batch.plan)

    def select_single_problem(self, row_count: int) -> "Trainer":
        """Return the trainer of a single problem on every row."""
        (batch,) = schedule_batches(self.plan, np.array([row_count]), np.zeros((1, 1), int))
        return self.select_batch(batch)

    def solve_problems(self, problem: Problem, initial_beta: np.ndarray | None = None) -> Solution:
        return solve_batch(problem, self.plan, self.monitor, initial_beta, self.workspace)


def create_trainer(
    kernel: Kernel | None,
    X: Rows,
    order: np.ndarray,
    workload: Workload,
    options: Options,
    backend: Backend,
    monitor: Monitor,
    boundaries: Sequence[int] | None = None,
) -> Trainer:
    """Plan the problems on X[order], with classes between `boundaries`, and build their matrix.

    With no kernel, X is the precomputed matrix.
    """
    row_bytes = _BYTES_PER_ROW + _BYTES_PER_COEFFICIENT * workload.problems_per_row
    require_memory(len(order) * row_bytes, "This fit")
    hardware = _describe_hardware(backend, options.cache_size, len(order))
    job = Job(describe_data(kernel, X, order), workload, hardware, options)
    plan = plan_fit(job)
    backend = backend.to_host() if plan.runs_on_host else backend
    backend = backend.to_float64() if plan.uses_float64 else backend
    fingerprint = len(order), order @ np.arange(len(order), dtype=float), workload.cost
    if (backend.gather_from_processes(fingerprint) != fingerprint).any():
        raise ValueError("Every process must fit the same model to the same rows.")

    gram: Gram
    if kernel is None:
        gram = MaterializedGram(X, order, backend)
    else:
        gram = GRAM_TYPES[plan.evaluation](kernel, make_points(kernel, X, order, backend))
        gram, plan = _choose_precision(gram, job, plan)
        gram = _add_storage(gram, plan, boundaries or (0, len(order)))
    trainer = Trainer(gram, plan, monitor, _test_definiteness(kernel, X, order, gram))
    if not (workload.has_class_pairs and plan.dense_sizes and boundaries):
        return trainer
    pair_gram = gram.source if isinstance(gram, RowCachedGram) else gram
    if not isinstance(gram, MaterializedGram) or workload.largest_row_count > MAX_BATCHED_SIDE:
        max_bytes = max(plan.cache_bytes / hardware.thread_count, _MIN_CLASS_BLOCK_BYTES)
        pair_gram = ClassBlockGram(pair_gram, boundaries, max_bytes)
    return replace(trainer, pair_gram=pair_gram, workspace=Workspace())


def describe_data(kernel: Kernel | None, X: Rows, order: np.ndarray) -> DataTraits:
    """Describe the rows X[order] under a kernel."""
    if kernel is None:
        return DataTraits(len(order), can_tile=False, is_precomputed=True, supports_float32=False)
    if has_user_function(kernel) or not (is_matrix(X) or is_on_device(X)):
        traits = DataTraits(len(order), entry_cost=_USER_FUNCTION_COST, can_tile=False)
        return replace(traits, uses_only_inner_products=False, supports_float32=False)

    @cache
    def count_nonzeros() -> float:
        sample = to_dense(take_rows(X, subsample_indices(order, _NONZERO_SAMPLE_SIZE)))
        return float(np.quantile(np.count_nonzero(sample, axis=1), _NONZERO_QUANTILE))

    is_wide = is_wide_sparse(X)
    return DataTraits(
        row_count=len(order),
        feature_count=X.shape[1],
        stored_entries_per_row=X.size / max(X.shape[0], 1),
        count_nonzeros=count_nonzeros,
        entry_cost=_SPARSE_ENTRY_COST if is_wide else estimate_entry_cost(kernel, X),
        can_tile=not is_wide,
        is_sparse=sparse.issparse(X),
        is_on_device=is_on_device(X),
        is_linear=type(kernel) is Linear,
        uses_only_inner_products=uses_only_inner_products(kernel),
        supports_float32=supports_float32(kernel),
        is_traced=not kernel.runs_on_numpy,
    )


def _describe_hardware(backend: Backend, cache_size: float | None, row_count: int) -> Hardware:
    def compute_budget(backend: Backend) -> float:
        if cache_size is not None:
            return cache_size * 2**20
        if row_count <= SMALL_PROBLEM_SIZE and backend.is_host:
            return _SMALL_CACHE_BYTES
        if backend.device.platform != "cpu":
            return _DEVICE_MEMORY_FRACTION * backend.query_free_bytes()
        return min(_MAX_DEFAULT_CACHE_BYTES, _HOST_MEMORY_FRACTION * backend.query_free_bytes())

    return Hardware(
        host_bytes=compute_budget(backend.to_host()),
        device_bytes=None if backend.is_host else compute_budget(backend),
        device_count=len(backend.devices) or 1,
        thread_count=get_thread_count(),
        core_count=_count_cores(),
        float32_roundoff=backend.roundoff,
    )


@np.errstate(over="ignore", invalid="ignore")
def _choose_precision(gram: HostGram, job: Job, plan: Plan) -> tuple[HostGram, Plan]:
    """Measure the rows' rounding errors, plan again with them, and refine the matrix to match."""
    if plan.copies_rows:
        gram.points = gram.points.make_working_copy()
    if plan.precision is not Precision.DIFFERENCES:
        magnitude, sensitivity = map(np.asarray, gram.error_factors)
        errors, rank = sensitivity * magnitude**2, int(_TYPICAL_ERROR_QUANTILE * len(gram))
        profile = RoundingProfile(np.partition(errors, rank)[rank], errors.max(), sensitivity.max())
        plan = plan_fit(replace(job, rounding=profile))
    if plan.uses_float64 and not gram.backend.is_float64:
        gram = cast(HostGram, gram.refined)
        gram.points = gram.points.make_working_copy() if plan.copies_rows else gram.points
    if plan.precision is Precision.DIFFERENCES:
        gram = gram.refined or gram
    # A device without float64, or differences, leave the work to the host.
    if gram.backend.is_host and not plan.runs_on_host:
        job = replace(job, hardware=replace(job.hardware, device_bytes=None))
        host_plan = plan_fit(replace(job, options=replace(job.options, dtype="float64")))
        plan = replace(host_plan, precision=plan.precision)
    return gram, plan


def _add_storage(gram: HostGram, plan: Plan, boundaries: Sequence[int]) -> Gram:
    if isinstance(gram, LinearGram) and plan.method is Method.PROXIMAL_POINT:
        # Copied on first use, the rows could be copied by several threads at once.
        _ = gram.features
    match plan.storage:
        case Storage.MATERIALIZED:
            return materialize_gram(gram, round_matrix_size(len(gram)))
        case Storage.ROW_CACHE:
            return RowCachedGram(gram, boundaries, plan.cached_row_count)
        case Storage.SHARDED:
            return ShardedGram(gram, plan.cache_bytes, plan.precision is Precision.BFLOAT16)
    return gram


def _test_definiteness(kernel: Kernel | None, X: Rows, order: np.ndarray, gram: Gram) -> bool:
    """Ask the kernel, or else test a sample of its matrix, which is refused if asymmetric."""
    if kernel is not None and kernel.is_positive_semidefinite is not None:
        return kernel.is_positive_semidefinite
    if isinstance(gram, MaterializedGram) and gram.backend.is_float64:
        rows = subsample_indices(np.arange(len(order)), MAX_SMO_ROWS)
        if not np.isfinite(matrix := gram.compute_block(rows, rows)).all():
            raise OverflowError
    else:
        sample = subsample_indices(order, _DEFINITENESS_SAMPLE_SIZE)
        matrix = compute_sample_matrix(cast(Kernel, kernel), X, sample)
    check_symmetric(matrix)
    return is_conditionally_positive_semidefinite(matrix)
