"""Newton's method on the free variables, with an active set of bounds.

With the variables at their bounds fixed, the optimum is one linear solve away. That finishes SMO
exactly, and solves the ill-conditioned problems on which first-order and pairwise steps are slow.
The shapes change from call to call, so this runs on the host, in float64.
"""

import numpy as np
from scipy.linalg import blas, lapack

from jaxsvm.problem.qp import HostQP
from jaxsvm.runtime.threads import check_cancelled

# A Cholesky factorization that fails is retried with this much more on the diagonal.
_JITTER_GROWTH = 30.0


def compute_newton_step(K: np.ndarray, qp: HostQP, max_bound_count: int) -> np.ndarray:
    """Return a descent step for a problem from `pose_step`.

    It follows the Newton direction to the first bound, fixes that variable, and continues with the
    rest, for at most `max_bound_count` bounds. One factorization K + εI = UᵀU serves them all: in
    the coordinates Uβ, each constraint is one more direction to project out. Every segment is an
    exact line search on K itself, so the objective decreases even if K is singular or indefinite.
    """
    size, factor, K = len(K), factorize_cholesky(K), K.astype(np.float64, copy=False)
    basis, rank = np.zeros((len(qp.groups) + max_bound_count, size)), 0

    def whiten_vector(vector: np.ndarray) -> np.ndarray:
        """Map to the coordinates Uβ and remove the constrained directions, twice for accuracy."""
        vector = blas.dtrsv(factor, vector, trans=1)
        for _ in range(2):
            vector -= (basis[:rank] @ vector) @ basis[:rank]
        return vector

    step, gradient, is_free = np.zeros(size), qp.linear.astype(np.float64), qp.groups.copy()
    constraints = [members.astype(np.float64) for members in qp.groups if members.any()]
    for _ in range(max_bound_count):
        check_cancelled()
        for constraint in constraints:
            normal = whiten_vector(constraint)
            basis[rank] = normal / max(np.linalg.norm(normal), np.finfo(float).tiny)
            rank += 1
        direction = -blas.dtrsv(factor, whiten_vector(gradient)) * is_free.any(axis=0)
        direction -= (is_free @ direction / np.maximum(is_free.sum(axis=1), 1)) @ is_free
        gradient_change = K @ direction
        slope, curvature = gradient @ direction, direction @ gradient_change
        if not slope < 0:
            break
        bounds = np.where(direction > 0, qp.upper, qp.lower)
        limits = np.divide(bounds - step, direction, np.full(size, np.inf), where=direction != 0)
        blocking = limits.argmin()
        length = min(-slope / curvature if curvature > 0 else np.inf, max(limits[blocking], 0))
        if not np.isfinite(length):
            break
        step += length * direction
        gradient += length * gradient_change
        if length < limits[blocking]:
            break
        step[blocking], is_free[:, blocking] = bounds[blocking], False
        constraints = [np.eye(1, size, blocking)[0]]
    return step


def factorize_cholesky(K: np.ndarray) -> np.ndarray:
    """Return the Cholesky factor of K plus the smallest jitter that its rounding errors require."""
    info = np.finfo(K.dtype)
    jitter = max(float(info.eps) * np.sqrt(len(K)) * float(abs(K).max()), float(info.tiny) ** 0.25)
    # This ends: a finite matrix is diagonally dominant once the jitter is large enough.
    while True:
        shifted = np.array(K.T, np.float64, order="F")
        shifted[np.diag_indices(len(K))] += jitter
        factor, has_failed = lapack.dpotrf(shifted, overwrite_a=True, clean=False)
        if not has_failed or not np.isfinite(jitter):
            return factor
        jitter *= _JITTER_GROWTH
