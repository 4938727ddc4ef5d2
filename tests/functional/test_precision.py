"""Functional fits and converted models at JAX's default float32 precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer

from jaxsvm import SVC, SVR
from jaxsvm.functional import Status, fit_one_class, fit_svc, fit_svr, from_estimator
from jaxsvm.kernels import RBF, Linear
from reference import compute_rbf
from samples import make_blobs, make_interaction_data


@pytest.mark.parametrize(
    "estimator",
    [
        SVC(kernel="linear", C=100),
        SVC(kernel="poly", C=1e5, degree=2),
        SVC(C=1e7),
        SVC(probability=True, class_weight={0: 5}),
    ],
    ids=repr,
)
def test_conversion_preserves_predictions(estimator):
    X, y = load_breast_cancer(return_X_y=True)
    model, expected = from_estimator(estimator.fit(X, y)), estimator.decision_function(X)
    assert_allclose(model.decision_function(X), expected, rtol=1e-5, atol=1e-5)
    assert_array_equal(jax.jit(lambda model: model.predict(X))(model), estimator.predict(X))


def test_conversion_preserves_every_digit_of_a_timestamp():
    X, signal, _ = make_interaction_data(200)
    X[::2, 4] += 1.7e12
    estimator = SVC(gamma=0.2).fit(X, signal > 0)
    expected = estimator.decision_function(X)
    assert_allclose(from_estimator(estimator).decision_function(X), expected, atol=1e-4)


@pytest.mark.parametrize("first_label", [2**31, -(2**40)])
def test_conversion_preserves_64_bit_labels(first_label):
    X, signal, _ = make_interaction_data(100)
    estimator = SVC().fit(X, first_label + 3 * np.digitize(signal, [-1, 1]))
    model = from_estimator(estimator)
    assert_array_equal(model.predict(X), estimator.predict(X))
    if first_label > 0:
        assert_array_equal(jax.jit(model.predict)(X), estimator.predict(X))
    else:
        with pytest.raises(ValueError, match="jax_enable_x64"):
            jax.jit(model.predict)(X)


@pytest.mark.parametrize(
    "kernel",
    [RBF(0.2), Linear(), lambda a, b: 1 / (1 + ((a - b) ** 2).sum())],
    ids=["rbf", "linear", "function"],
)
def test_a_functional_fit_ignores_an_offset(kernel):
    X, signal, _ = make_interaction_data(500)
    model = fit_svc(kernel, X + 1.7e9, np.sign(signal))
    assert model.converged
    expected = SVC(kernel=kernel).fit(X, signal > 0).decision_function(X)
    assert_allclose(model.decision_function(X + 1.7e9), expected, atol=1e-2)


def test_a_functional_regression_is_unaffected_by_one_outlying_target():
    X, y, _ = make_interaction_data(500)
    y[0] = 1e6
    model = fit_svr(RBF(0.2), X, y)
    assert model.converged
    assert_allclose(model.predict(X), SVR(gamma=0.2).fit(X, y).predict(X), atol=1e-2)


def test_a_functional_one_class_fit_rejects_at_most_nu():
    X = make_interaction_data(500)[0]
    assert (fit_one_class(RBF(0.2), X, nu=0.02).predict(X) == -1).mean() <= 0.02


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_kernel_values_and_functional_fits_with_distant_rows(convert):
    X, signal, rng = make_interaction_data(500)
    X[:10, 4] = rng.uniform(1e5, 1e6, 10)
    assert_allclose(RBF(0.2)(convert(X)), compute_rbf(X, X), atol=1e-5)
    model = jax.jit(fit_svc)(RBF(0.2), convert(X), np.sign(signal))
    expected = SVC(gamma=0.2).fit(X, signal > 0).decision_function(X)
    assert_allclose(model.decision_function(convert(X)), expected, atol=1e-2)


def test_a_functional_fit_stalls_when_float32_cannot_represent_its_input():
    X, signal, _ = make_interaction_data(500)
    assert fit_svr(RBF(0.2), X, signal + 1.7e9).status == Status.STALLED
    X[::2, 4] += 1.7e9
    assert fit_svc(RBF(0.2), X, np.sign(signal)).status == Status.STALLED


def test_a_float32_fit_certifies_a_function_that_reads_traced_values():
    X, signal, _ = make_interaction_data(60)

    def compute_loss(make_kernel, gamma):
        return (fit_svc(make_kernel(gamma), X, np.sign(signal)).decision_function(X) ** 2).mean()

    def make_function(gamma):
        return lambda a, b: jnp.exp(-gamma * ((a - b) ** 2).sum())

    compute_gradients = jax.jit(jax.vmap(jax.grad(compute_loss, 1), (None, 0)), static_argnums=0)
    gammas = jnp.array([0.1, 0.3])
    assert_allclose(
        compute_gradients(make_function, gammas), compute_gradients(RBF, gammas), rtol=2e-2
    )


def test_a_float32_model_keeps_the_digits_of_distant_rows():
    X, y = make_blobs(200, 3, separation=1)
    # Most timestamps are missing, so the column has no offset to remove.
    X[:, 2] = np.where(np.arange(200) % 5 < 2, 1.7e9 + X[:, 2], 0)
    model = fit_svc(RBF(0.2), X, 2 * y - 1, C=0.01)
    expected = SVC(gamma=0.2, C=0.01).fit(X, y).decision_function(X)
    assert model.converged
    assert_allclose(model.decision_function(X), expected, atol=2e-3)
