"""The description of a fit from which its plan follows. It holds numbers and flags, never data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Options:
    """The estimator parameters that reach the solver."""

    solver: str = "auto"
    dtype: str = "auto"
    tol: float = 1e-3
    max_iter: int = -1
    shrinking: bool = True
    cache_size: float | None = None


@dataclass(frozen=True)
class DataTraits:
    """The rows and the kernel, as far as they decide what a kernel value costs."""

    row_count: int
    feature_count: int = 0
    """0 if the rows are not numbers."""
    stored_entries_per_row: float = 0
    count_nonzeros: Callable[[], float] = field(default=lambda: np.inf, compare=False, repr=False)
    """Returns the non-zeros of a long row. It is a function because few plans need the sample."""
    entry_cost: float = 0
    """The time to compute a kernel value, in features of a dense matrix product."""
    can_tile: bool = True
    """Whether compiled dense tiles can compute kernel values."""
    is_sparse: bool = False
    is_on_device: bool = False
    is_precomputed: bool = False
    is_linear: bool = False
    uses_only_inner_products: bool = True
    supports_float32: bool = True
    is_traced: bool = False
    """Whether the kernel is a user's JAX function, which only compiled tiles evaluate."""


@dataclass(frozen=True)
class Workload:
    """The problems that share the kernel matrix."""

    largest_row_count: int
    """The rows of the largest problem."""
    cost: float = 1.0
    """A typical bound on a coefficient: C times the mean weight."""
    problem_count: int = 1
    problems_per_row: int = 1
    has_class_pairs: bool = False
    """Whether there are several problems, each on two classes' rows."""
    variables_per_row: int = 1
    is_search: bool = False
    """Whether each problem is solved many times, from nearby starts."""


@dataclass(frozen=True)
class Hardware:
    """The requested devices, and the memory for kernel values."""

    host_bytes: float
    device_bytes: float | None = None
    """For each device; None if the device is the host."""
    device_count: int = 1
    thread_count: int = 1
    core_count: int = 1
    float32_roundoff: float = 2.0**-24


class RoundingProfile(NamedTuple):
    """The rows' error factors, summarized. Times a unit roundoff, each is an error in a value."""

    typical_error: float
    max_error: float
    max_relative_error: float


@dataclass(frozen=True)
class Job:
    """Everything that `plan_fit` may depend on."""

    data: DataTraits
    workload: Workload
    hardware: Hardware
    options: Options = field(default_factory=Options)
    rounding: RoundingProfile | None = None
    """Unknown until the rows have been read in the form that the plan chooses."""
