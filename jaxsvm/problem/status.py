"""How a solve ends, on the host and in traced code alike."""

from enum import IntEnum
from typing import Any

import numpy as np

from jaxsvm.runtime.arrays import ArrayT, Scalar, get_namespace

# Every solve ends. This is some hundred times what the benchmark's hardest problem needs.
_BASE_ITERATION_LIMIT, _ITERATION_LIMIT_PER_VARIABLE = 2_000_000, 5_000
RUNNING = -1
"""The status code of a problem that has not ended."""


class Status(IntEnum):
    """How a fit ended. A functional model's `status` is an integer array of these."""

    CONVERGED = 0
    OUT_OF_STEPS = 1
    STALLED = 2
    """Rounding errors exceed `tol`: use float64, a larger `tol` or a smaller C."""
    INFEASIBLE = 3
    """A traced argument is outside its range."""
    NON_FINITE = 4
    OUT_OF_TIME = 5
    """An estimator reached `max_time`."""


def get_default_iteration_limit(variable_count: int) -> int:
    """Return the iterations that a problem may take unless `max_iter` is set."""
    return _BASE_ITERATION_LIMIT + _ITERATION_LIMIT_PER_VARIABLE * variable_count


def determine_status(
    violation: ArrayT, tol: Scalar, is_out_of_steps: Any, is_stalled: Any, is_expired: Any = False
) -> ArrayT:
    """Return each problem's status code. A later condition here overrides an earlier one."""
    xp = get_namespace(violation)
    status = xp.where(is_stalled, Status.STALLED.value, RUNNING)
    status = xp.where(is_expired, Status.OUT_OF_TIME.value, status)
    status = xp.where(is_out_of_steps, Status.OUT_OF_STEPS.value, status)
    status = xp.where(violation <= tol, Status.CONVERGED.value, status)
    return xp.where(xp.isfinite(violation), status, Status.NON_FINITE.value).astype(np.int32)
