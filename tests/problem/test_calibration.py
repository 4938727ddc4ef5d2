"""Coupling of pairwise probabilities."""

import numpy as np
from numpy.testing import assert_allclose

from jaxsvm.problem.calibration import couple_probabilities


def test_coupling_recovers_consistent_probabilities():
    expected = np.random.default_rng(0).dirichlet(np.ones(5), 20)
    first, second = np.triu_indices(5, 1)
    pair_probabilities = expected[:, first] / (expected[:, first] + expected[:, second])
    assert_allclose(couple_probabilities(pair_probabilities, 5), expected, atol=1e-9)
