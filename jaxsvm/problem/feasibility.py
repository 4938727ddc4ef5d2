"""Keeping β feasible: at a start, and after a step that was computed with rounding errors."""

import numpy as np

from jaxsvm.problem.qp import DualQP, HostQP
from jaxsvm.runtime.arrays import ArrayT, get_namespace

# Relative to β: how far float32 steps may leave it from a vertex, and the rounding of its sums.
_VERTEX_RTOL, _SUM_RTOL = 1e-5, 1e-13
# A deficit under this fraction of Σ|β| is rounding error.
_DEFICIT_RTOL = 1e-14


def fill_in_order(amount: ArrayT, capacity: ArrayT) -> ArrayT:
    """Distribute `amount` along the last axis, filling each finite `capacity` in turn."""
    return get_namespace(capacity).clip(amount - (capacity.cumsum(axis=-1) - capacity), 0, capacity)


def make_feasible(qp: HostQP, beta: np.ndarray) -> np.ndarray:
    """Clip to the bounds, and meet each total by moving few variables: free, then non-zero."""
    beta = np.clip(beta, qp.lower, qp.upper)
    deficits = qp.totals - qp.sum_groups(beta)
    deficits *= abs(deficits) > _DEFICIT_RTOL * abs(beta).sum(axis=-1, keepdims=True)
    for group in range(deficits.shape[-1]):
        if not (deficit := deficits[..., group, None]).any():
            continue
        distance = abs(np.where(deficit > 0, qp.upper, qp.lower) - beta)
        capacity = np.where(qp.groups[..., group, :], np.minimum(distance, abs(deficit)), 0)
        order = np.argsort((beta == 0).astype(np.int8) - qp.find_free(beta), kind="stable")
        filled = fill_in_order(abs(deficit), np.take_along_axis(capacity, order, -1))
        np.put_along_axis(capacity, order, filled * (filled >= _DEFICIT_RTOL * abs(deficit)), -1)
        beta = qp.add_step(beta, np.sign(deficit) * capacity)
    return beta


def apply_step(qp: DualQP[ArrayT], beta: ArrayT, step: ArrayT) -> ArrayT:
    """Add a step, and distribute the drift that its rounding left in the sums."""
    xp, moved = get_namespace(beta), qp.add_step(beta, step)
    info = xp.finfo(moved.dtype)
    rounding = 4 * info.eps * qp.sum_groups(abs(moved) + abs(beta))
    # Variables at their bounds stay there unless the free ones lack the capacity.
    for can_absorb in (qp.find_free(moved), step != 0):
        drift = qp.sum_groups(moved - beta)
        drift = xp.where(abs(drift) <= rounding, 0, drift)
        if xp is np and not drift.any():
            break
        capacity = xp.clip(-qp.broadcast_groups(drift), qp.lower - moved, qp.upper - moved)
        capacity *= can_absorb
        fraction = abs(drift) / xp.maximum(abs(qp.sum_groups(capacity)), abs(drift) + info.tiny)
        moved = qp.add_step(moved, capacity * qp.broadcast_groups(fraction))
    return moved


@np.errstate(invalid="ignore")
def snap_to_vertex(qp: HostQP, beta: np.ndarray) -> np.ndarray:
    """Put every variable on a bound, if only rounding keeps any off one; else return β itself.

    With no free variable the intercept is the middle of an interval, and with one it is at an end.
    """
    vertex = np.where(beta - qp.lower < qp.upper - beta, qp.lower, qp.upper)
    distance = abs(vertex - beta).max(axis=-1)
    should_snap = (distance > 0) & (distance <= _VERTEX_RTOL * abs(beta).max(axis=-1))
    if should_snap.any():
        infeasibility = abs(qp.sum_groups(vertex) - qp.totals)
        should_snap &= (infeasibility <= _SUM_RTOL * qp.sum_groups(abs(beta))).all(axis=-1)
    return np.where(should_snap[..., None], vertex, beta) if should_snap.any() else beta
