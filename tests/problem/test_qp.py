"""Updates of the dual variables that preserve feasibility."""

import numpy as np
from hypothesis import given
from numpy.testing import assert_allclose

from jaxsvm.problem.feasibility import apply_step
from jaxsvm.problem.formulations import pose_nu_classification
from samples import seeds


@given(seeds)
def test_a_float32_step_preserves_sums_and_bounds_in_a_batch(seed):
    rng = np.random.default_rng(seed)
    signs, weights = np.tile([1.0, -1.0], (3, 20)), rng.uniform(0.1, 2, (3, 40))
    qp = pose_nu_classification(signs, weights, np.ones(3))
    start, end = rng.uniform(0, 0.05, (2, 3, 40)) * (rng.random((2, 3, 40)) < 0.8)
    start, end = (
        signs * each * qp.broadcast_groups(0.1 / qp.sum_groups(each)) for each in (start, end)
    )
    actual = apply_step(qp, start, (end - start).astype(np.float32))
    assert ((qp.lower <= actual) & (actual <= qp.upper)).all()
    assert_allclose(qp.sum_groups(actual), qp.sum_groups(start), atol=1e-15)
    assert_allclose(actual, end, atol=1e-7)
