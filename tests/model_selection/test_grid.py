"""The default parameter grid."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer

from jaxsvm import SVCCV, SVRCV
from jaxsvm.kernels import RBF
from reference import compute_rbf
from samples import make_blobs, make_interaction_data

X, Y = make_blobs(150, 3, 3, separation=0.9)


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_default_grid_follows_the_scale_of_the_data(scale):
    scaled, unscaled = (SVCCV(cv=3).fit(rows, Y == 0).best_score_ for rows in (scale * X, X))
    assert_allclose(scaled, unscaled)
    search = SVRCV(cv=2, epsilons=[0.1 * scale]).fit(scale * X, scale * np.sin(X[:, 0]))
    assert search.best_score_ > 0.9


def test_the_default_grid_grows_while_the_best_candidate_is_on_its_boundary():
    search = SVCCV(kernel="linear").fit(*load_breast_cancer(return_X_y=True))
    assert search.best_score_ > 0.95
    assert len(search.cv_results_["params"]) <= 7 + 8


@pytest.mark.parametrize("factor", [1e-6, 1e4])
def test_the_default_grid_follows_the_scale_of_a_kernel(factor):
    X, signal, _ = make_interaction_data(200)
    K, y = compute_rbf(X, X), signal > 0
    expected = SVCCV(kernel="precomputed", cv=3).fit(K, y)
    for search, rows in (
        (SVCCV(kernel="precomputed"), factor * K),
        (SVCCV(kernels=[factor * RBF(0.2)]), X),
    ):
        search.set_params(cv=3).fit(rows, y)
        assert search.best_score_ == pytest.approx(expected.best_score_)
        assert search.best_params_["C"] * factor == pytest.approx(expected.best_params_["C"])
