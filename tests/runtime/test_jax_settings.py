"""Fits under the user's global JAX settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info

from jaxsvm import SVC, SVCCV
from jaxsvm.functional import fit_one_class, fit_svc, fit_svr
from jaxsvm.kernels import RBF
from samples import make_blobs, make_interaction_data

X, SIGNAL, _ = make_interaction_data(150)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.transfer_guard("disallow"),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.numpy_rank_promotion("raise"),
    ],
    ids=["transfers", "dtypes", "ranks"],
)
def test_fits_work_under_the_users_jax_guards(setting):
    rows, signal, _ = make_interaction_data(2500)
    signs, gamma = np.sign(SIGNAL), jnp.float32(0.2)

    def compute_intercepts(gamma):
        models = (
            fit_svc(RBF(gamma), X, signs),
            fit_svr(RBF(gamma), X, SIGNAL),
            fit_one_class(RBF(gamma), X),
        )
        return sum(model.intercept for model in models)

    with setting():
        assert SVC().fit(rows, np.digitize(signal, [-1, 1])).predict(rows).shape == (2500,)
        assert SVCCV(Cs=[1], gammas=[0.2], cv=2).fit(rows, signal > 0).converged_
        labels, gradient = (
            fit_svc(RBF(0.2), X, signs).predict(X),
            jax.jit(jax.grad(compute_intercepts))(gamma),
        )
    assert (labels == signs).mean() > 0.8
    assert np.isfinite(gradient)


@pytest.mark.parametrize("x64", [False, True])
def test_global_settings_are_preserved_and_have_no_effect(x64, solver):
    X, y = make_blobs(700, class_count=3)
    model = SVC(solver=solver)
    expected, initial_threads = model.fit(X, y).decision_function(X), threadpool_info()
    with jax.enable_x64(x64), jax.default_matmul_precision("bfloat16"):
        settings = dict(jax.config.values)
        assert_array_equal(model.fit(X, y).decision_function(X), expected)
        assert jax.config.values == settings
    assert threadpool_info() == initial_threads
