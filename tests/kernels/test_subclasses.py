"""User subclasses of the built-in kernels."""

import dataclasses

import jax
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import cross_val_score

from jaxsvm import SVC, SVCCV, SVDD
from jaxsvm.kernels import RBF, Linear
from reference import compute_rbf
from samples import make_interaction_data


class SquaredLinear(Linear):
    def block(self, X, Y):
        return (X @ Y.T / 5 + 1) ** 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RegisteredSquaredLinear(Linear):
    def block(self, X, Y):
        return (super().block(X, Y) / 5 + 1) ** 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ModulatedRBF(RBF):
    def block(self, X, Y):
        return super().block(X, Y) * (1 + X[:, :1] @ Y[:, :1].T)


@pytest.mark.parametrize(
    ("kernel", "compute_matrix"),
    [
        (SquaredLinear(), lambda X: (X @ X.T / 5 + 1) ** 2),
        (RegisteredSquaredLinear(), lambda X: (X @ X.T / 5 + 1) ** 2),
        (ModulatedRBF(0.2), lambda X: compute_rbf(X, X) * (1 + X[:, :1] @ X[:, :1].T)),
    ],
    ids=["unregistered", "linear", "rbf"],
)
def test_a_kernel_subclass_uses_its_own_block_method(kernel, compute_matrix):
    X, signal, _ = make_interaction_data(3000)
    X, y = X + 1, signal > 0
    K = compute_matrix(X)
    expected = SVC(kernel="precomputed").fit(K, y).decision_function(K)
    assert_allclose(SVC(kernel=kernel).fit(X, y).decision_function(X), expected, atol=2e-2)
    search = SVCCV(kernel=kernel, Cs=[1], cv=3).fit(X[:300], y[:300])
    scores = cross_val_score(SVC(kernel="precomputed"), K[:300, :300], y[:300], cv=3)
    assert search.best_score_ == pytest.approx(scores.mean())
    inliers = SVDD(kernel=kernel, nu=0.1).fit(X[:300]).predict(X[:300]) == 1
    assert 0.9 <= inliers.mean() < 0.97
