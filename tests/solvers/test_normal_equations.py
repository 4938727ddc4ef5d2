"""The normal equations of the linear kernel's Newton step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from jaxsvm.solvers.normal_equations import CenteredMatrix


@pytest.mark.parametrize("shape", [(30, 8), (8, 30), (600, 400), (300, 900)])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_the_normal_equations_match_a_dense_solve(container, shape):
    rng = np.random.default_rng(0)
    A = rng.normal(size=shape) * (rng.random(shape) < 6 / shape[1])
    groups, row_weights = np.eye(2)[np.arange(len(A)) % 2].T, rng.uniform(1, 2, len(A))
    group_weights, rhs = (
        groups * row_weights / (groups @ row_weights)[:, None],
        rng.normal(size=shape[1]),
    )
    system = CenteredMatrix(
        container(A), row_weights**0.5, groups, group_weights, group_weights @ A
    )
    B = row_weights[:, None] ** 0.5 * (A - groups.T @ group_weights @ A)
    matrix = np.eye(shape[1]) + B.T @ B
    assert_allclose(matrix @ system.solve_directly(rhs), rhs, atol=1e-9)
    approximate, has_converged = system.solve_iteratively(rhs, 100)
    assert has_converged
    assert np.linalg.norm(matrix @ approximate - rhs) <= 0.2 * np.linalg.norm(rhs)
