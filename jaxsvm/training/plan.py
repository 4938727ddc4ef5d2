"""How a fit is carried out, and the transitions to a new plan that its iterates can call for."""

from dataclasses import dataclass, replace
from enum import StrEnum

from jaxsvm.gram.materialized import MAX_BATCHED_SIDE
from jaxsvm.runtime.arrays import round_up
from jaxsvm.solvers.loop import HEADROOM, MAX_RETRIES
from jaxsvm.training.job import Options

# Matrices are padded to these sides. They are few, because the solver is compiled for each.
TINY_SIZES = (4, 8, 16, 32, MAX_BATCHED_SIDE)
MATRIX_SIZES = (128, 256, 512, 768, 1280, 2048)
PAIR_SIZES = (*MATRIX_SIZES, 2560, 3328, 4096, 5120)
# A working set's matrix stays in the last-level cache. Cached rows are cheap enough for more.
WORKING_SET_SIZE, CACHED_WORKING_SET_SIZE = 2048, 3328
# After its certificate has contradicted it, the solver aims at this fraction of the target.
_RETRY_HEADROOM = 0.33
# SMO continues to this violation.
EXACT_VIOLATION = 1e-9
# Up to this many variables, pairwise steps reach rounding level sooner than a Newton step would.
SMALL_PROBLEM_SIZE = 512
# The whole matrix replaces a working set that would have this fraction of its side.
_MIN_MATERIALIZED_FRACTION = 1 / 3


class Method(StrEnum):
    """The `Solver` that the loop runs."""

    DENSE = "pairwise and Newton steps on the whole matrix"
    WORKING_SETS = "pairwise and Newton steps on working sets"
    PROXIMAL_POINT = "proximal-point steps through the weight vector"
    SHARDED = "ADMM on working sets, on the devices"


class Evaluation(StrEnum):
    """What computes kernel values."""

    TILED = "compiled dense tiles"
    ELLPACK = "compiled sparse tiles"
    HOST = "NumPy, SciPy or Python"
    LINEAR = "the weight vector"
    PRECOMPUTED = "the precomputed matrix"


class Storage(StrEnum):
    """Where kernel values are kept."""

    RECOMPUTED = "recomputed"
    ROW_CACHE = "cached by row"
    MATERIALIZED = "all in memory"
    SHARDED = "on the devices"


class Precision(StrEnum):
    """The accuracy of kernel values."""

    BFLOAT16 = "three bfloat16 products"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    DIFFERENCES = "float64, from differences where they are needed"


@dataclass(frozen=True)
class Plan:
    """Every choice that affects a fit's speed. None of them affects what its certificate means."""

    options: Options
    method: Method
    evaluation: Evaluation
    storage: Storage
    precision: Precision
    runs_on_host: bool
    matrix_size: int
    """The side of a working set's matrix or, for `Method.DENSE`, of a whole problem's."""
    max_matrix_size: float = 0
    """The side to which that may grow."""
    dense_sizes: tuple[int, ...] = ()
    """A problem that fits one of these sides is solved by `Method.DENSE`."""
    min_block_variables: int = 0
    """From this many variables, pairwise steps work on blocks of the matrix."""
    cache_bytes: float = 0
    cached_row_count: int = 0
    copies_rows: bool = False
    """Whether a centered, rounded working copy of the rows is made."""
    uses_smo: bool = False
    """Whether to continue to `EXACT_VIOLATION`."""
    detects_touching_hulls: bool = False
    has_cheap_tiles: bool = False
    """Whether compiled tiles compute values faster than a cache could serve them."""
    may_use_float64: bool = True
    retry_count: int = 0

    def __str__(self) -> str:
        size = "" if self.method is Method.PROXIMAL_POINT else f" (side {self.matrix_size})"
        device = "the host" if self.runs_on_host else "the devices"
        return (
            f"{self.method}{size}; kernel values from {self.evaluation} on {device}, in "
            f"{self.precision}, {self.storage}"
        )

    @property
    def solver_name(self) -> str:
        return "smo" if self.uses_smo else "projected_gradient"

    @property
    def uses_float64(self) -> bool:
        return self.precision in (Precision.FLOAT64, Precision.DIFFERENCES)

    @property
    def has_expensive_rows(self) -> bool:
        """Whether the solver should request few new rows at a time."""
        return self.storage is Storage.ROW_CACHE

    @property
    def is_serial(self) -> bool:
        """Whether problems on the same rows must take turns: at a row cache, or on the devices."""
        uses_cache = self.has_expensive_rows and self.method is not Method.DENSE
        return uses_cache or self.method is Method.SHARDED

    @property
    def target_violation(self) -> float:
        return min(self.options.tol, EXACT_VIOLATION) if self.uses_smo else self.options.tol

    @property
    def headroom(self) -> float:
        return _RETRY_HEADROOM if self.retry_count else HEADROOM

    @property
    def polish_below(self) -> float:
        """The violation under which the solver takes the free variables to their exact values."""
        return self.target_violation if self.uses_smo else -1.0

    def to_dense(self, size: int) -> "Plan":
        """Solve problems whose whole matrices have this side."""
        return replace(self, method=Method.DENSE, matrix_size=size)

    def to_working_sets(self) -> "Plan":
        """Continue on the host's working sets, whose Newton steps cope with any conditioning."""
        size = min(self.matrix_size, CACHED_WORKING_SET_SIZE)
        return replace(self, method=Method.WORKING_SETS, matrix_size=size)

    def to_auxiliary(self, tol: float | None = None) -> "Plan":
        """Solve only to `tol`, for a start or for held-out values."""
        options = replace(self.options, tol=tol or self.options.tol)
        return replace(self, options=options, uses_smo=False, retry_count=0)

    def divide_memory(self, count: float) -> "Plan":
        """Leave each of `count` concurrent problems its part of the memory."""
        return replace(self, max_matrix_size=self.max_matrix_size / count**0.5)

    def grow_working_set(self, size: int, row_count: int | None) -> "Plan":
        """Grow to `size` variables or, given its `row_count`, to the whole problem."""
        whole_size = _round_large_size(row_count or 0)
        is_most = row_count is not None and size >= _MIN_MATERIALIZED_FRACTION * row_count
        if is_most and whole_size <= self.max_matrix_size:
            return self.to_dense(whole_size)
        # A row cache continues to fill, and beside it a working set gets a quarter of the memory.
        limit = self.max_matrix_size / (1 + self.has_expensive_rows)
        size = _round_large_size(size)
        return replace(self, matrix_size=size) if self.matrix_size < size <= limit else self

    def adapt_to_deadline(self) -> "Plan":
        """Compute no large matrix: the smallest working set still gives a usable model."""
        is_cheap = self.method is Method.DENSE and (
            self.matrix_size <= MATRIX_SIZES[0] or self.storage is Storage.MATERIALIZED
        )
        if is_cheap or self.method in (Method.PROXIMAL_POINT, Method.SHARDED):
            return self
        return replace(self.to_working_sets(), matrix_size=MATRIX_SIZES[0], max_matrix_size=0)

    def tighten_tolerance(self) -> "Plan | None":
        """Retry, after the certificate has found a converged solver's gradient to be wrong."""
        is_exhausted = self.retry_count >= MAX_RETRIES
        return None if is_exhausted else replace(self, retry_count=self.retry_count + 1)

    def choose_fallback(self) -> "Plan | None":
        """Switch to a more robust method at the same precision, if there is one."""
        is_fastest = self.method in (Method.PROXIMAL_POINT, Method.SHARDED)
        return replace(self.to_working_sets(), retry_count=0) if is_fastest else None

    def refine_precision(self) -> "Plan":
        """Continue at the next accuracy, whose values are not stored."""
        plan = replace(
            self if self.uses_float64 else self.divide_memory(2),
            precision=Precision.DIFFERENCES if self.uses_float64 else Precision.FLOAT64,
            storage=Storage.RECOMPUTED,
            retry_count=0,
        )
        fits = plan.matrix_size <= max(plan.max_matrix_size, WORKING_SET_SIZE)
        return plan if plan.method is Method.DENSE and fits else plan.to_working_sets()


def round_matrix_size(row_count: int) -> int:
    """Round up to one of `MATRIX_SIZES` or, past those, to four significant bits."""
    grain = 1 << max(row_count.bit_length() - 4, 0)
    return next((size for size in MATRIX_SIZES if size >= row_count), round_up(row_count, grain))


def _round_large_size(size: int) -> int:
    """Round up to three significant bits: each size takes half a second to compile."""
    return round_up(size, 1 << max(size.bit_length() - 3, 10))
