"""Precomputed kernel matrices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import SVC
from samples import make_blobs, make_interaction_data

X, SIGNAL, _ = make_interaction_data(150)
Y = SIGNAL > 0


@pytest.mark.parametrize("trial_count", [64, 1024])
def test_a_noisy_matrix_is_symmetrized(trial_count):
    K = np.random.default_rng(0).binomial(trial_count, rbf_kernel(X)) / trial_count
    actual, expected = (SVC(kernel="precomputed").fit(each, Y) for each in (K, (K + K.T) / 2))
    assert_allclose(actual.decision_function(K), expected.decision_function(K), atol=1e-9)
    for asymmetric in (
        rbf_kernel(X, X[::-1] + 0.1)[:, np.roll(np.arange(150), 7)] ** 2 * np.arange(150),
        np.triu(K),
    ):
        with pytest.raises(ValueError, match="symmetric"):
            SVC(kernel="precomputed").fit(asymmetric, Y)
    with pytest.raises(ValueError, match="same samples"):
        SVC(kernel="precomputed").fit(rbf_kernel(X, make_interaction_data(150, seed=1)[0]), Y)


@pytest.mark.parametrize("row_count", [90, 3000])
def test_a_precomputed_matrix_gives_the_same_model(row_count):
    X, y = make_blobs(row_count, 3, 3, separation=1)
    K = rbf_kernel(X, gamma=0.5)
    precomputed, computed = SVC(kernel="precomputed").fit(K, y), SVC(gamma=0.5).fit(X, y)
    for model in (precomputed, computed):
        model.set_params(decision_function_shape="ovo")
    tolerance = 1e-7 if precomputed.solver_ == "smo" else 1e-2
    assert_allclose(precomputed.decision_function(K), computed.decision_function(X), atol=tolerance)
    assert precomputed.duality_gap_ >= 0
