"""Euclidean projection onto the box and the equality constraints together."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsvm.problem.qp import DeviceQP

# Bisection alone would exhaust a float64 bracket in about this many iterations.
_MAX_ITERATIONS = 100
# A sum is met when it is within this many units of rounding of its terms.
_SUM_ULPS = 4


class _RootSearch(NamedTuple):
    shift: jax.Array
    low: jax.Array
    high: jax.Array
    is_unmet: jax.Array
    iteration_count: jax.Array


def project_feasible(
    qp: DeviceQP, point: jax.Array, iteration_count: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """Return the feasible point nearest to `point`, and whether rounding allowed finding it.

    It is clip(point - shift, lower, upper), with one shift for each group. A group's sum is
    piecewise linear and decreasing in its shift, so Newton's method, kept inside a bracket, finds
    the root in a few iterations. A fixed `iteration_count` saves synchronizing after each.
    """
    eps = jnp.finfo(point.dtype).eps

    def clip_point(shift: jax.Array) -> jax.Array:
        return jnp.minimum(jnp.maximum(point - qp.broadcast_groups(shift), qp.lower), qp.upper)

    def refine_shift(search: _RootSearch) -> _RootSearch:
        shift, beta = search.shift, clip_point(search.shift)
        excess = qp.sum_groups(beta) - qp.totals
        slope = qp.sum_groups(qp.find_free(beta).astype(point.dtype))
        is_unmet = abs(excess) > _SUM_ULPS * eps * (qp.sum_groups(abs(beta)) + slope * abs(shift))
        low = jnp.where(excess > 0, shift, search.low)
        high = jnp.where(excess > 0, search.high, shift)
        newton = shift + excess / jnp.maximum(slope, 1)
        is_bracketed = (slope > 0) & (newton > low) & (newton < high)
        shift = jnp.where(is_unmet, jnp.where(is_bracketed, newton, (low + high) / 2), shift)
        return _RootSearch(shift, low, high, is_unmet.any(), search.iteration_count + 1)

    # Since lower ≤ 0 ≤ upper, this brackets the root even when bounds are infinite.
    radius = abs(point).max() + abs(qp.totals)
    search = _RootSearch(0 * radius, -radius, radius, jnp.bool_(True), jnp.int32(0))
    if iteration_count is None:
        search = lax.while_loop(
            lambda s: s.is_unmet & (s.iteration_count < _MAX_ITERATIONS), refine_shift, search
        )
    else:
        search = lax.fori_loop(0, iteration_count, lambda _, s: refine_shift(s), search)
    return clip_point(search.shift), ~search.is_unmet
