"""Dual coefficients of duplicate rows, which are merged for training."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxsvm import SVC
from optimality import compute_kkt_violation
from samples import make_blobs, seeds, solvers

class_counts = st.integers(2, 4)
costs = st.sampled_from([0.01, 1, 100])


@given(seeds, class_counts, costs, solvers)
def test_weighted_duplicate_rows_get_optimal_coefficients(seed, class_count, C, solver):
    X, y = make_blobs(150, 2, class_count, 1, seed)
    X, weights = np.round(X), np.random.default_rng(seed).choice([0, 0.1, 1, 7], 150)
    model = SVC(C=C, solver=solver).fit(X, y, weights)
    assert compute_kkt_violation(model, X, y, weights) <= (1e-9 if solver == "smo" else 1e-3)
    assert (weights[model.support_] > 0).all()
    assert model.dual_coef_.any(axis=0).all()


def test_duplicate_rows_reach_their_bounds_in_row_order():
    model = SVC(kernel="linear", C=0.8).fit([[0]] * 4 + [[1]] * 4, [0] * 4 + [1] * 4)
    assert_array_equal(model.support_, [0, 1, 2, 4, 5, 6])
    assert_allclose(model.dual_coef_, [[-0.8, -0.8, -0.4, 0.8, 0.8, 0.4]])
