"""Functional fits in float64 under jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from jaxsvm import SVC, SVR, OneClassSVM, kernels
from jaxsvm.functional import Status, fit_one_class, fit_svc, fit_svr, from_estimator
from jaxsvm.kernels import RBF, Linear
from samples import compute_outputs, make_blobs, make_sequences, seeds

X, LABELS = make_blobs(40, 3, separation=0.8)
Y, TARGETS, X_test = 2.0 * LABELS - 1, np.sin(X).sum(axis=1), make_blobs(9, 3, seed=1)[0]
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, 40)
COMMON_ARGUMENTS = {"kernel": RBF(0.4) + 0.1 * Linear(), "X": X, "sample_weight": WEIGHTS}
FITS = {
    "svc": (fit_svc, COMMON_ARGUMENTS | {"y": Y, "C": 2.0}),
    "svr": (fit_svr, COMMON_ARGUMENTS | {"y": TARGETS, "C": 0.7, "epsilon": 0.1}),
    "one-class": (fit_one_class, COMMON_ARGUMENTS | {"nu": 0.3}),
}


@pytest.fixture(autouse=True)
def enable_x64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize(("dtype", "tol", "atol"), [(np.float64, 1e-9, 1e-6), ("f4", 1e-3, 1e-2)])
@pytest.mark.parametrize("row_count", [100, 700])
def test_functional_fits_match_the_estimators(row_count, dtype, tol, atol):
    A, y = make_blobs(row_count, 3, separation=0.8)
    A, targets, weights = A + 50, np.sin(A).sum(axis=1), np.arange(row_count) % 3
    with jax.enable_x64(dtype == np.float64):
        options = {"sample_weight": weights, "tol": tol}
        pairs = [
            (
                fit_svc(RBF(0.5), A, 2 * y - 1, C=3, **options),
                SVC(gamma=0.5, C=3).fit(A, y, weights),
            ),
            (fit_svr(RBF(0.5), A, targets, **options), SVR(gamma=0.5).fit(A, targets, weights)),
            (fit_one_class(RBF(0.5), A, **options), OneClassSVM(gamma=0.5).fit(A, None, weights)),
        ]
        for model, estimator in pairs:
            assert model.converged
            assert model.violation <= tol
            assert model.coef.dtype == dtype
            assert_allclose(model.decision_function(A), compute_outputs(estimator, A), atol=atol)


def compute_scalar_loss(model):
    return jnp.tanh(model.decision_function(X_test)).sum()


@pytest.mark.parametrize("name", FITS)
def test_derivatives_match_finite_differences(name):
    fit, arguments = FITS[name]
    fixed = {"y": Y} if name == "svc" else {}
    arguments = {key: value for key, value in arguments.items() if key not in fixed}
    compute_loss = jax.jit(lambda inputs: compute_scalar_loss(fit(**inputs, **fixed, tol=1e-12)))
    leaves, structure = jax.tree.flatten(arguments)
    gradient, rng = (
        jax.tree.leaves(jax.jit(jax.grad(compute_loss))(arguments)),
        np.random.default_rng(0),
    )
    for index, leaf in enumerate(leaves):
        direction = rng.normal(size=np.shape(leaf))
        losses = [
            compute_loss(
                structure.unflatten([*leaves[:index], leaf + h * direction, *leaves[index + 1 :]])
            )
            for h in (1e-6, -1e-6)
        ]
        assert_allclose((gradient[index] * direction).sum(), (losses[0] - losses[1]) / 2e-6, 1e-4)


def test_forward_and_second_derivatives():
    def compute_loss(gamma):
        return compute_scalar_loss(fit_svc(RBF(gamma), X, Y, tol=1e-12))

    compute_gradient = jax.jit(jax.grad(compute_loss))
    assert_allclose(jax.jit(jax.jacfwd(compute_loss))(0.4), compute_gradient(0.4), 1e-8)
    expected_hessian = (compute_gradient(0.4 + 1e-6) - compute_gradient(0.4 - 1e-6)) / 2e-6
    assert_allclose(jax.jit(jax.hessian(compute_loss))(0.4), expected_hessian, 1e-4)


@pytest.mark.parametrize("name", FITS)
def test_vmap_matches_a_loop(name):
    fit, arguments = FITS[name]
    gammas, masks = np.array([0.1, 0.5, 2.0]), np.arange(40) % 3 != np.arange(3)[:, None]

    @jax.value_and_grad
    def evaluate_fit(gamma, mask):
        return compute_scalar_loss(
            fit(**arguments | {"kernel": RBF(gamma), "sample_weight": mask}, tol=1e-10)
        )

    expected = list(map(jax.jit(evaluate_fit), gammas, masks))
    assert_allclose(jax.jit(jax.vmap(evaluate_fit))(gammas, masks), np.transpose(expected), 1e-6)


@jax.jit
def compute_gradients(A, y, weights, C):
    def compute_loss(gamma, C, A, weights):
        return compute_scalar_loss(fit_svc(RBF(gamma), A, y, C=C, sample_weight=weights, tol=1e-11))

    return jax.grad(compute_loss, (0, 1, 2, 3))(0.4, C, A, weights)


@given(seeds)
def test_duplicate_rows_have_the_derivatives_of_weights(seed):
    A, C = make_blobs(40, 3, separation=0.8, seed=seed)[0], 5.0
    weighted = compute_gradients(A, Y, np.full(40, 2.0), C)
    duplicated = compute_gradients(np.tile(A, (2, 1)), np.tile(Y, 2), np.ones(80), C)
    assert_allclose(duplicated[:2], weighted[:2], 1e-4, 1e-7)
    assert_allclose(duplicated[2][:40] + duplicated[2][40:], weighted[2], 1e-4, 1e-6)
    assert abs(duplicated[2]).max() < 100 * abs(weighted[2]).max()


def test_derivatives_without_a_free_support_vector():
    def compute_loss(C):
        return compute_scalar_loss(fit_svc(RBF(0.4), X, Y, C=C, tol=1e-12))

    assert_array_equal(abs(fit_svc(RBF(0.4), X, Y, C=1e-3).coef), 1e-3)
    gradients = compute_gradients(X, Y, np.ones(40), 1e-3)
    assert all(np.isfinite(part).all() for part in gradients)
    assert_allclose(
        gradients[1], (compute_loss(1e-3 + 1e-7) - compute_loss(1e-3 - 1e-7)) / 2e-7, 1e-4
    )


def test_a_zero_weight_has_its_one_sided_derivative():
    weights = 1.0 * (np.arange(40) >= 8)

    def compute_loss(weights):
        return compute_scalar_loss(fit_svc(RBF(0.4), X, Y, sample_weight=weights, tol=1e-12))

    expected = (compute_loss(np.maximum(weights, 1e-7)) - compute_loss(weights)) / 1e-7
    assert abs(expected) > 1e-3
    assert_allclose(compute_gradients(X, Y, weights, 1.0)[3][:8].sum(), expected, 1e-4)


def test_a_kernel_function_may_capture_a_differentiated_value():
    def compute_loss(make_kernel, gamma):
        return compute_scalar_loss(fit_svc(make_kernel(gamma), X, Y, tol=1e-10))

    def make_function(gamma):
        return lambda a, b: jnp.exp(-gamma * ((a - b) ** 2).sum())

    compute_gradient = jax.jit(jax.grad(compute_loss, 1), static_argnums=0)
    assert_allclose(compute_gradient(make_function, 0.4), compute_gradient(RBF, 0.4), 1e-6)


@pytest.mark.parametrize(
    ("overrides", "status"),
    [
        ({"C": -1.0}, Status.INFEASIBLE),
        ({"y": 1.0 * LABELS}, Status.INFEASIBLE),
        ({"X": X * np.nan}, Status.NON_FINITE),
        ({"max_iter": 3}, Status.OUT_OF_STEPS),
        ({"tol": 1e-30}, Status.STALLED),
    ],
)
def test_failures_have_a_status_and_a_nan_derivative(overrides, status):
    @jax.jit
    def evaluate_fit(arguments):
        def compute_loss(kernel):
            model = fit_svc(kernel, **arguments)
            return compute_scalar_loss(model), model

        return jax.grad(compute_loss, has_aux=True)(RBF(0.4))

    gradient, model = evaluate_fit(
        {"X": X, "y": Y, "C": 1.0, "tol": 1e-3, "max_iter": 10**6} | overrides
    )
    assert model.status == status
    assert np.isnan(gradient.gamma)
    assert np.isfinite(model.coef).all() == (status < Status.INFEASIBLE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_svc(RBF(), X, LABELS), r"\+1 or -1"),
        (lambda: fit_svc(RBF(), X, Y[1:]), "y must have shape"),
        (lambda: fit_svc(RBF(), X, Y, C=np.inf), "C must be finite"),
        (lambda: fit_svr(RBF(), X, Y, sample_weight=-WEIGHTS), "sample_weight"),
        (lambda: fit_one_class(RBF(), X, nu=2), "nu must"),
        (lambda: fit_one_class(RBF(), np.zeros((30000, 1))), "from_estimator"),
        (lambda: fit_one_class(RBF(), csr_array(X)), "dense rows"),
        (lambda: fit_one_class("rbf", X), "Expected a kernel"),
        (lambda: fit_one_class(RBF(), X).predict(X[:, :2]), "2 features"),
        (lambda: from_estimator(SVC(kernel=kernels.Spectrum()).fit(*make_sequences(9))), "strings"),
    ],
)
def test_invalid_input_is_reported(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
