"""One proximal-point step for Q = AAᵀ + diag(shift), by Newton's method on w = Aᵀβ.

The step δ = clip(-σ · the gradient *after* the step) is stable for any length σ, so a few ever
longer ones reach the optimum. δ is a piecewise linear function of w and the groups' multipliers,
and Newton's method makes those agree with it. Its equations have one unknown for each feature, and
terms from the free rows only. Li, Sun and Toh (2018), "A highly efficient semismooth Newton
augmented Lagrangian method for solving Lasso problems", have the scheme.

Shapes change from step to step, so this runs on the host, in float64.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from jaxsvm.kernels.pairwise import compute_squared_norms
from jaxsvm.problem.qp import HostQP
from jaxsvm.runtime.containers import Rows, subsample_indices, sum_weighted_rows, take_rows
from jaxsvm.runtime.threads import check_cancelled
from jaxsvm.solvers.normal_equations import CenteredMatrix

# A step is accepted when w and β disagree by this fraction of it.
_STEP_RTOL = 0.3
# The line search tries these lengths in turn while it finds little curvature, and is this accurate.
_BRACKET_LENGTHS, _LINE_SEARCH_RTOL = 16.0 ** np.arange(12), 0.03
# Past this many unknowns, a factorization takes too much memory.
_MAX_FACTORIZED_SIZE = 4096
# A factorization that costs under the first number of CG iterations is chosen outright.
_MIN_CG_ITERATIONS, _MAX_CG_ITERATIONS = 15, 500
# BLAS does this many multiply-adds in a matrix product while a vector product reads one entry.
_MATMUL_SPEEDUP = 20
# In the first iterations, a sample of this many free rows per feature represents them all.
_SAMPLED_ITERATIONS, _ROWS_PER_FEATURE, _MIN_SAMPLE_SIZE = 4, 200, 32768
_CURVATURE_SAMPLE_SIZE = 256


class PrimalState(NamedTuple):
    """A weight vector w and multipliers, by how far β is from agreeing with them."""

    reduced_gradient: np.ndarray
    """Aw + shift·β + p, minus the multiplier."""
    multipliers: np.ndarray
    weight_residual: np.ndarray
    """w - Aᵀβ."""
    sum_residual: np.ndarray
    """Each group's sum of β, minus its total."""


class SemismoothNewton:
    """Finds directions by conjugate gradients until they prove slower than factorizing."""

    def __init__(self, A: Rows):
        sample = take_rows(A, subsample_indices(np.arange(A.shape[0]), _CURVATURE_SAMPLE_SIZE))
        mean, size = sample.mean(axis=0), float(compute_squared_norms(sample).mean())
        self.curvature = max(size - mean @ mean, np.finfo(float).eps * size) or 1.0
        """A typical row's squared distance from the mean."""
        self._should_factorize = False

    def compute_step(
        self,
        A: Rows,
        qp: HostQP,
        lengths: np.ndarray,
        primal: PrimalState,
        max_iter: int,
        is_expired: Callable[[], bool],
    ) -> tuple[np.ndarray, PrimalState, int]:
        """Return the step for a problem from `pose_step`, its primal state and its iterations."""
        step, count = np.zeros(len(lengths)), 0
        while True:
            point = -lengths * primal.reduced_gradient
            change = (clipped := np.clip(point, qp.lower, qp.upper)) - step
            changed, step = np.flatnonzero(change), clipped
            residual = primal.weight_residual - sum_weighted_rows(A, changed, change[changed])
            excess = primal.sum_residual + qp.sum_groups(change)
            primal = primal._replace(weight_residual=residual, sum_residual=excess)
            error = residual @ residual + self.curvature * (excess @ excess)
            is_accurate = not error > _STEP_RTOL**2 * (step @ (step / lengths))
            if count >= max_iter or (count and (is_accurate or is_expired())):
                return step, primal, count
            check_cancelled()
            count += 1

            sample = free = np.flatnonzero(point == step)
            if count <= _SAMPLED_ITERATIONS:
                sample_size = max(_ROWS_PER_FEATURE * A.shape[1], _MIN_SAMPLE_SIZE)
                sample = subsample_indices(free, sample_size)
            weights = lengths[sample] * (len(free) / max(len(sample), 1))
            rows = A if len(sample) == len(lengths) else take_rows(A, sample)
            direction, shift = self._compute_direction(rows, weights, qp.groups[:, sample], primal)
            values = A @ direction - qp.broadcast_groups(shift)
            if not (slope := residual @ direction + excess @ shift) < 0:
                return step, primal, count
            velocity, curvature = -lengths * values, direction @ direction
            t = _search_line(qp, point, step, velocity, values, slope, curvature)
            dual = primal.reduced_gradient + t * values, primal.multipliers + t * shift
            primal = PrimalState(*dual, residual + t * direction, excess)

    def _compute_direction(
        self, A: Rows, lengths: np.ndarray, groups: np.ndarray, primal: PrimalState
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the changes in w and the multipliers, from the free rows and their step lengths.

        With the multipliers eliminated the matrix is I + BᵀB, where B is A minus each group's mean.
        """
        totals = groups @ lengths
        # A group with no free row moves as if it had one, and the line search sets the distance.
        totals = np.where(totals > 0, totals, 1 / self.curvature)
        mean_weights = groups * lengths / totals[:, None]
        B = CenteredMatrix(A, np.sqrt(lengths), groups * 1.0, mean_weights, mean_weights @ A)
        direction = self._solve_system(B, -primal.weight_residual - primal.sum_residual @ B.means)
        return direction, B.means @ direction - primal.sum_residual / totals

    def _solve_system(self, B: CenteredMatrix, rhs: np.ndarray) -> np.ndarray:
        size, entry_count = min(B.A.shape), B.A.size
        if not entry_count:
            return rhs
        if size > _MAX_FACTORIZED_SIZE:
            return B.solve_iteratively(rhs, _MAX_CG_ITERATIONS)[0]
        factorization_cost = (entry_count * size + size**3 / 6) / _MATMUL_SPEEDUP
        break_even = factorization_cost / (2 * entry_count + 5 * len(rhs))
        if break_even > _MIN_CG_ITERATIONS and not self._should_factorize:
            solution, has_converged = B.solve_iteratively(rhs, int(break_even))
            if has_converged:
                return solution
            self._should_factorize = True
        return B.solve_directly(rhs)


def _search_line(
    qp: HostQP,
    point: np.ndarray,
    step: np.ndarray,
    velocity: np.ndarray,
    values: np.ndarray,
    slope: float,
    curvature: float,
) -> float:
    """Minimize, along a direction, the convex function whose gradient Newton's method zeroes.

    The step goes from `step` as clip(point + t·velocity), and the gradient changes by t·values.
    """

    def compute_derivative(t: float) -> float:
        return slope + t * curvature - weights @ (np.clip(start + t * speed, lower, upper) - old)

    for length in _BRACKET_LENGTHS:
        moving = np.flatnonzero(np.clip(point + length * velocity, qp.lower, qp.upper) != step)
        start, speed, lower, upper, old, weights = (
            vector[moving] for vector in (point, velocity, qp.lower, qp.upper, step, values)
        )
        if not (derivative := compute_derivative(length)) < slope / 2:
            break
    if not derivative > 0:
        return length
    return brentq(compute_derivative, 0, length, xtol=1e-300, rtol=_LINE_SEARCH_RTOL, disp=False)
