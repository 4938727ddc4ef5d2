"""JAX values as parameters, and nested kernel parameters."""

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from jaxsvm import SVC, SVCCV
from jaxsvm.kernels import RBF, Linear
from samples import make_interaction_data

X, SIGNAL, _ = make_interaction_data(150)
Y = SIGNAL > 0


def test_parameters_may_be_jax_values():
    C = jnp.logspace(0, 1, 2)[1]
    model = SVC(C=C, gamma=jnp.float32(0.5), degree=jnp.int32(2), dtype=jnp.float32).fit(X, Y)
    assert model.C is C
    assert_allclose(model.dual_coef_, SVC(C=10, gamma=0.5).fit(X, Y).dual_coef_, atol=1e-4)
    assert (
        SVCCV(Cs=jnp.logspace(0, 1, 2), gammas=jnp.ones(1), tol=jnp.array(1e-3))
        .fit(X, Y)
        .converged_
    )
    if jax.default_backend() == "gpu":
        assert SVC(device="cuda").fit(X, Y).converged_
    else:
        with pytest.raises(ValueError, match="the `cuda` extra"):
            SVC(device="cuda").fit(X, Y)


def test_kernel_parameters_are_nested_parameters():
    kernel, gammas = RBF() + 2 * Linear(), [0.01, 0.3]
    search = GridSearchCV(SVC(kernel=RBF()), {"kernel__gamma": gammas}).fit(X, Y)
    assert search.best_estimator_.kernel == RBF(0.3)
    pipeline = make_pipeline(SVC(kernel=kernel))
    pipeline.set_params(svc__kernel__left__gamma=0.3, svc__kernel__right__left__value=5)
    assert pipeline[0].kernel == RBF(0.3) + 5 * Linear()
    assert pipeline.get_params()["svc__kernel__left__gamma"] == 0.3
    assert kernel.left.gamma == 1
    with pytest.raises(ValueError, match="kernel__width"):
        SVC(kernel=kernel).set_params(kernel__width=1)
