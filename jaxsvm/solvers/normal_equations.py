"""Solving (I + BᵀB) x = b for a dense or sparse B whose groups of rows have been centered."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import cho_solve
from scipy.sparse.linalg import LinearOperator, cg

from jaxsvm.kernels.pairwise import compute_inner_products
from jaxsvm.runtime.arrays import split_range
from jaxsvm.runtime.containers import Rows, is_wide_sparse, to_dense
from jaxsvm.runtime.threads import MAX_THREADS, check_cancelled, map_in_threads
from jaxsvm.solvers.active_set import factorize_cholesky

# Conjugate gradients stop at this fraction of the initial residual.
_CG_RTOL = 0.2
# The weight of the diagonal in the preconditioner, which is otherwise the identity.
_DIAGONAL_WEIGHT = 0.01
_ROWS_PER_PRODUCT = 2048


class CenteredMatrix(NamedTuple):
    """B = diag(row_scales) (A - groupsᵀ means), which is never formed if A is sparse."""

    A: Rows
    row_scales: np.ndarray
    groups: np.ndarray
    mean_weights: np.ndarray
    means: np.ndarray
    """mean_weights @ A"""

    def matvec(self, vector: np.ndarray) -> np.ndarray:
        values = self.A @ vector
        return self.row_scales * (values - (self.mean_weights @ values) @ self.groups)

    def rmatvec(self, values: np.ndarray) -> np.ndarray:
        values = self.row_scales * values
        return (values - (self.groups @ values) @ self.mean_weights) @ self.A

    def solve_iteratively(self, rhs: np.ndarray, max_iter: int) -> tuple[np.ndarray, bool]:
        """Solve roughly by conjugate gradients; also return whether `max_iter` was enough."""
        weights = self.row_scales**2
        diagonal = weights @ self.A**2 - self.groups @ weights @ self.means**2
        scales = 1 + _DIAGONAL_WEIGHT * np.maximum(diagonal, 0)
        # Transposing a sparse matrix takes as long as a small product, so it is done once.
        transposed, shape = self.A.T, (len(rhs),) * 2

        def apply_system(vector: np.ndarray) -> np.ndarray:
            check_cancelled()
            return vector + transposed @ (self.row_scales * self.matvec(vector))

        system = LinearOperator(shape, apply_system, dtype=float)
        preconditioner = LinearOperator(shape, lambda vector: vector / scales, dtype=float)
        solution, has_failed = cg(system, rhs, rtol=_CG_RTOL, maxiter=max_iter, M=preconditioner)
        return solution, not has_failed

    def solve_directly(self, rhs: np.ndarray) -> np.ndarray:
        """Solve by a factorization, of I + BBᵀ if that is smaller."""
        if self.A.shape[0] >= self.A.shape[1]:
            return _solve_shifted(self._compute_column_products(), rhs)
        return rhs - self.rmatvec(_solve_shifted(self._compute_row_products(), self.matvec(rhs)))

    def _compute_column_products(self) -> np.ndarray:
        if is_wide_sparse(self.A):
            scaled = (sparse.diags_array(self.row_scales) @ self.A).T.tocsr()
            correction = self.means.T * (self.groups @ self.row_scales**2) @ self.means
            return np.asarray(compute_inner_products(scaled, scaled)) - correction

        def sum_products(parts: list[slice]) -> np.ndarray:
            matrix = np.zeros((self.A.shape[1],) * 2)
            for part in parts:
                check_cancelled()
                B = self._compute_rows(part)
                matrix += B.T @ B
            return matrix

        parts = split_range(len(self.row_scales), 1, _ROWS_PER_PRODUCT)
        stride = min(len(parts), MAX_THREADS)
        return np.sum(map_in_threads(sum_products, [parts[i::stride] for i in range(stride)]), 0)

    def _compute_row_products(self) -> np.ndarray:
        if not sparse.issparse(self.A):
            B = self._compute_rows(slice(None))
            return B @ B.T
        matrix = np.asarray(compute_inner_products(self.A, self.A))
        for _ in range(2):
            matrix = (matrix - self.groups.T @ (self.mean_weights @ matrix)).T * self.row_scales
        return matrix

    def _compute_rows(self, part: slice) -> np.ndarray:
        B = to_dense(self.A[part]) - np.dot(self.groups[:, part].T, self.means)
        return np.multiply(B, self.row_scales[part, None], out=B)


def _solve_shifted(matrix: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """Solve (I + matrix) x = rhs, at a unit diagonal so that the features' scales do not matter."""
    matrix[np.diag_indices(len(matrix))] += 1
    scales = abs(matrix.diagonal()) ** -0.5
    factor = factorize_cholesky(matrix * scales * scales[:, None])
    return scales * cho_solve((factor, False), scales * rhs, check_finite=False)
