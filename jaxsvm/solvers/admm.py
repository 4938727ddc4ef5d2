"""A working set solved in few, wide operations, for devices on which each has a launch latency.

ADMM, in its Douglas-Rachford form, alternates a proximal step that keeps the sums with the
projection onto the box. One factorization makes the proximal step a matrix product, so an iteration
is two operations whatever the conditioning, and no loop depends on the data.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_factor, cho_solve

from jaxsvm.problem.qp import DeviceQP
from jaxsvm.runtime.arrays import Array, matmul
from jaxsvm.solvers.projection import project_feasible

ADMM_ITERATIONS, _UNROLLED_ITERATIONS = 100, 10
_OVER_RELAXATION = 1.7
# A variable's penalty is a gradient over its range: the first multiple of the violation's root
# or, if it is at a bound, the second multiple of its KKT slack.
_FREE_PENALTY_FACTOR, _BOUND_PENALTY_FACTOR = 1.5, 5.0
# It is at least this fraction of the typical curvature, or float32 could not factorize the matrix.
_MIN_PENALTY_FRACTION = 1e-4
_PROJECTION_ITERATIONS = 8


def solve_by_admm(
    K: Array, qp: DeviceQP, violation: jax.Array, tol_scale: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return a descent step for a problem from `pose_step`, and the objective's decrease.

    `violation` is the whole problem's. The step is zero if K is indefinite.
    """
    info, can_move, zeros = jnp.finfo(K.dtype), qp.upper > qp.lower, 0 * qp.linear
    tiny, K = info.tiny**0.25, jnp.where(can_move[:, None] & can_move[None, :], K, 0)
    count = jnp.maximum(can_move.sum(dtype=K.dtype), 1)
    mean_diagonal = K.trace() / count
    curvature = mean_diagonal - K.sum() / count**2
    min_penalty = jnp.maximum(_MIN_PENALTY_FRACTION * curvature, 64 * info.eps * mean_diagonal)

    # An unbounded variable moves about as far as its own curvature lets it.
    width = qp.upper - qp.lower
    width = jnp.where(jnp.isfinite(width), width, tol_scale / (mean_diagonal + tiny))
    relative_violation = jnp.maximum(violation / tol_scale, tiny)
    slack = jnp.maximum(-qp.compute_kkt_violations(zeros, qp.linear), 0)
    gradient_scale = jnp.maximum(
        _FREE_PENALTY_FACTOR * tol_scale * relative_violation**0.5,
        _BOUND_PENALTY_FACTOR * slack / relative_violation,
    )
    penalty = jnp.where(can_move, jnp.maximum(gradient_scale / width, min_penalty + tiny), 1)

    factor = cho_factor(K + jnp.diag(penalty), lower=True)
    inverse = cho_solve(factor, jnp.eye(len(K), dtype=K.dtype))
    for members in (qp.groups & can_move[None, :]).astype(K.dtype):
        column = matmul(inverse, members)
        inverse -= jnp.outer(column, column / jnp.maximum(matmul(members, column), tiny))

    def stack_with_rhs(point: jax.Array) -> jax.Array:
        """Stack a point on the proximal step's right-hand side, so one operation yields both."""
        rhs = penalty * (2 * jnp.clip(point, qp.lower, qp.upper) - point) - qp.linear
        return jnp.where(jnp.arange(2)[:, None] == 0, point[None, :], rhs[None, :])

    def run_iteration(_: jax.Array, pair: jax.Array) -> jax.Array:
        clipped = jnp.clip(pair[0], qp.lower, qp.upper)
        return stack_with_rhs(pair[0] + _OVER_RELAXATION * (matmul(pair, inverse)[1] - clipped))

    start = stack_with_rhs(jnp.where(qp.find_free(zeros), 0, -qp.linear / penalty))
    point = lax.fori_loop(0, ADMM_ITERATIONS, run_iteration, start, unroll=_UNROLLED_ITERATIONS)[0]
    step, _ = project_feasible(qp, jnp.where(can_move, point, 0), _PROJECTION_ITERATIONS)
    slope, curvature = matmul(qp.linear, step), matmul(step, matmul(K, step))
    # A shorter step leaves the bounds that this one reaches, so it is taken only to descend.
    length = jnp.where(slope + curvature / 2 < 0, 1, -slope / curvature)
    is_descent = (abs(qp.sum_groups(step)) <= 1e-3 * abs(step).sum()).all() & (slope < 0)
    decrease = -length * (slope + length * curvature / 2)
    return jnp.where(is_descent, length * step, 0), jnp.where(is_descent, decrease, 0)
