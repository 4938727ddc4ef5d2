"""The ADMM solver for working sets on an accelerator."""

import jax
import numpy as np
from hypothesis import given
from numpy.testing import assert_allclose

from jaxsvm import kernels
from jaxsvm.problem.formulations import pose_classification
from jaxsvm.solvers.admm import solve_by_admm
from samples import make_blobs, seeds


@given(seeds)
def test_an_admm_step_is_feasible_and_decreases_the_objective(seed):
    rng, (A, y) = np.random.default_rng(seed), make_blobs(64, 3, separation=0.5, seed=seed)
    costs = 10 ** rng.uniform(-2, 2) * rng.integers(0, 3, 64)
    qp = pose_classification(np.float32(2 * y - 1), np.float32(costs))
    K = np.asarray(kernels.RBF(10 ** rng.uniform(-2, 1))(A))
    step, objective_decrease = map(np.asarray, jax.jit(solve_by_admm)(K, qp, 2.0, 1.0))
    assert ((qp.lower <= step) & (step <= qp.upper)).all()
    assert abs(step.sum()) <= 1e-5 * abs(step).sum()
    assert objective_decrease > 0
    assert_allclose(-objective_decrease, qp.linear @ step + step @ K @ step / 2, 1e-2)
