"""Reference implementations that share no code with jaxsvm."""

import clarabel
import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist


def compute_rbf(A, B, gamma=0.2):
    """Return the RBF kernel matrix, computed from row differences in float64."""
    return np.exp(-gamma * cdist(A, B, "sqeuclidean"))


def solve_qp(K, qp):
    """Minimize ½ βᵀKβ + pᵀβ with Clarabel; `qp` is any object with a DualQP's fields."""
    identity = sparse.eye_array(len(K), format="csr")
    is_fixed = qp.lower == qp.upper
    has_upper, has_lower = np.isfinite(qp.upper) & ~is_fixed, np.isfinite(qp.lower) & ~is_fixed
    constraint_rows = [
        sparse.csr_array(qp.groups * 1.0),
        identity[is_fixed],
        identity[has_upper],
        -identity[has_lower],
    ]
    right_hand_sides = [qp.totals, qp.lower[is_fixed], qp.upper[has_upper], -qp.lower[has_lower]]
    cones = [
        clarabel.ZeroConeT(len(qp.totals) + int(is_fixed.sum())),
        clarabel.NonnegativeConeT(int(has_upper.sum() + has_lower.sum())),
    ]
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-14
    hessian, constraints = (
        sparse.csc_matrix(np.triu(K)),
        sparse.csc_matrix(sparse.vstack(constraint_rows)),
    )
    solver = clarabel.DefaultSolver(
        hessian, qp.linear, constraints, np.concatenate(right_hand_sides), cones, settings
    )
    solution = solver.solve()
    assert str(solution.status) in ("Solved", "AlmostSolved")
    return np.array(solution.x)
