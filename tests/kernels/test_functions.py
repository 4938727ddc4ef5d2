"""User functions as kernels: traced by JAX if possible, otherwise called on the host."""

import pickle
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.metrics.pairwise import rbf_kernel

import jaxsvm
from jaxsvm import SVC, SVDD, SVR, NuSVC, NuSVR, OneClassSVM
from jaxsvm.kernels import RBF, FeatureMap, Function, Linear, Normalized, Polynomial, check_mercer
from jaxsvm.kernels.base import cast_kernel, compute_kernel_matrix
from jaxsvm.kernels.tracing import Traced, trace_if_possible
from samples import compute_outputs, make_blobs, make_interaction_data, make_word_counts

WIDTHS = np.array([1.0, 2.0, 0.5])


def compute_jax_block(A, B):
    return jnp.exp(-0.5 * ((A * A).sum(1)[:, None] + (B * B).sum(1) - 2 * A @ B.T))


def compute_jax_pair(x, y):
    return jnp.exp(-0.5 * jnp.sum((x - y) ** 2))


def compute_numpy_block(A, B):
    return rbf_kernel(A, B, gamma=0.5)


def compute_numpy_pair(x, y):
    return np.exp(-0.5 * np.dot(x - y, x - y))


RBF_FUNCTIONS = [compute_jax_block, compute_jax_pair, compute_numpy_block, compute_numpy_pair]


@pytest.mark.parametrize("function", RBF_FUNCTIONS)
@pytest.mark.parametrize("model", [SVC(), NuSVC(), SVR(), NuSVR(), OneClassSVM(), SVDD()], ids=repr)
def test_every_signature_matches_the_built_in_kernel(model, function):
    X, y = make_blobs(40, 3, class_count=3)
    fitted_model = clone(model).set_params(kernel=function).fit(X, y)
    expected = compute_outputs(clone(model).set_params(gamma=0.5).fit(X, y), X + 0.1)
    assert fitted_model.duality_gap_ < 1e-5
    X += 0.1
    for fitted in fitted_model, pickle.loads(pickle.dumps(fitted_model)):
        assert_allclose(compute_outputs(fitted, X), expected, atol=1e-7)
        assert_allclose(compute_outputs(fitted, sparse.csr_array(X)), expected, atol=1e-7)


@pytest.mark.parametrize("shift", [0, 1000])
@pytest.mark.parametrize("function", RBF_FUNCTIONS[:3])
def test_large_fits_match_the_built_in_kernel(function, shift):
    X, y = make_blobs(2600, 3, class_count=3)
    actual, expected = SVC(kernel=function).fit(X + shift, y), SVC(gamma=0.5).fit(X, y)
    assert actual.converged_
    assert actual.duality_gap_ < 1
    assert_allclose(compute_outputs(actual, X + shift), compute_outputs(expected, X), atol=1e-2)


@pytest.mark.parametrize("feature_count", [20, 2000])
@pytest.mark.parametrize("function", RBF_FUNCTIONS)
def test_every_signature_accepts_sparse_rows(function, feature_count):
    X, y = make_word_counts(24, feature_count)
    X = sparse.csr_matrix(X / 5)
    expected = compute_outputs(SVC(gamma=0.5).fit(X, y), X)
    model = SVC(kernel=function).fit(X, y)
    assert_allclose(compute_outputs(model, X), expected, atol=1e-7)
    assert_allclose(compute_outputs(model, X.toarray()), expected, atol=1e-7)


def test_a_jax_function_is_compiled_once_and_not_called_for_each_tile():
    calls = []

    def record_call(A, B):
        calls.append(len(A) * len(B))
        return compute_jax_block(A, B)

    X, y = make_blobs(2600, 3)
    SVC(kernel=record_call).fit(X, y).predict(X)
    assert sum(calls) < 500
    compilation_count = compute_kernel_matrix._cache_size()
    SVC(kernel=lambda A, B: compute_jax_block(A, B)).fit(X, y)
    assert compute_kernel_matrix._cache_size() == compilation_count


@pytest.mark.parametrize("wrap", [float, np.atleast_1d])
def test_a_fit_captures_closure_variables_at_fit_time(wrap):
    def compute_kernel(x, y):
        return jnp.exp(-jnp.sum(gamma * (x - y) ** 2))

    (X, y), models = make_blobs(50), {}
    for value in (0.1, 2.0, 0.1):
        gamma = wrap(value)
        models[value] = SVC(kernel=compute_kernel).fit(X, y)
    gamma, X_test = wrap(9.0), np.tile(X, (40, 1))
    for value, model in models.items():
        assert_allclose(
            compute_outputs(model, X_test),
            compute_outputs(SVC(gamma=value).fit(X, y), X_test),
            atol=1e-7,
        )


def test_a_captured_array_may_be_changed_in_place():
    def compute_kernel(x, y):
        return jnp.exp(-jnp.sum(gamma * (x - y) ** 2))

    (X, y), gamma, models = make_blobs(2300), np.zeros(2), {}
    for value in (0.1, 2.0):
        gamma[:] = value
        models[value] = SVC(kernel=compute_kernel).fit(X, y)
    for value, model in models.items():
        assert_allclose(
            compute_outputs(model, X), compute_outputs(SVC(gamma=value).fit(X, y), X), atol=1e-2
        )


@pytest.mark.parametrize(
    ("function", "has_matmul"),
    [
        (compute_jax_pair, True),
        (lambda x, y: jnp.exp(-jnp.square((y - x) / WIDTHS).sum()), True),
        (lambda x, y: 1 / (1 + jnp.linalg.norm(WIDTHS * x - WIDTHS * y) ** 2), True),
        (lambda x, y: (lambda delta: jnp.exp(-delta @ delta))(x - y), True),
        (lambda x, y: jnp.tanh(jnp.sum(x * y * WIDTHS) / 1e6), True),
        (lambda A, B: jnp.exp(-((A[:, None] - B[None]) ** 2).sum(-1)), True),
        (lambda x, y: jnp.exp(-jnp.abs(x - y).sum()), False),
        (lambda x, y: jnp.exp(-((x - y) ** 4).sum()), False),
        (lambda x, y: jnp.exp(-((x - y) ** 2).max()), False),
        (lambda x, y: jnp.exp(-((x[:, None] - y) ** 2).sum(0).min()), False),
        (lambda x, y: jax.nn.relu(1 - jnp.cumsum((x - y) ** 2)[1]), False),
    ],
)
def test_sums_over_features_become_matrix_products_with_the_same_values(function, has_matmul):
    X = (make_blobs(9, 3)[0] + 500).astype(np.float32)
    traced = trace_if_possible(Function(function), X, has_few_rows=False)
    assert isinstance(traced, Traced)
    with jax.enable_x64(True):
        expected = Function(function)(X.astype(float))
    assert_allclose(traced.block(X, X), expected, atol=2e-4)
    text = compute_kernel_matrix.lower(cast_kernel(traced, np.float32), X, X).as_text()
    assert ("dot_general" in text) == has_matmul


@pytest.mark.parametrize(
    ("function", "is_stationary"),
    [
        (compute_jax_block, True),
        (compute_jax_pair, True),
        (lambda x, y: jnp.exp(-jnp.abs((x - y) / WIDTHS).sum()), True),
        (lambda x, y: (x @ y + 1) ** 2, False),
        (lambda x, y: compute_jax_pair(x, y) + 1e-14 * x @ y, False),
        (lambda x, y: jnp.exp(1e-14 * x @ y + 1), False),
        (lambda x, y: compute_jax_pair(x, y) + (x[0] == 7) * (y[0] == 7), False),
        (lambda x, y: compute_jax_pair(jnp.minimum(x, 1e30), jnp.minimum(y, 1e30)), False),
    ],
)
def test_only_functions_of_row_differences_are_stationary(function, is_stationary):
    assert (
        trace_if_possible(Function(function), make_blobs(9, 3)[0], has_few_rows=False).is_stationary
        == is_stationary
    )


def test_a_kernel_that_is_undefined_at_zero_is_unaffected_by_padding():
    def compute_cosine(x, y):
        return x @ y / jnp.sqrt((x @ x) * (y @ y))

    X, y = make_blobs(2300, 3)
    actual, expected = (SVC(kernel=k).fit(X, y) for k in (compute_cosine, Normalized(Linear())))
    assert_allclose(compute_outputs(actual, X), compute_outputs(expected, X), atol=1e-2)


def compute_jaccard(a, b):
    return len(a & b) / len(a | b)


@pytest.mark.parametrize("container", [list, tuple, pd.Series, lambda X: np.array(X, object)])
@pytest.mark.parametrize(
    "kernel", [compute_jaccard, lambda A, B: [[compute_jaccard(a, b) for b in B] for a in A]]
)
def test_a_function_of_python_objects(kernel, container):
    X, y = make_word_counts(50, 40)
    sets = [set(row.indices.tolist()) for row in X]
    model = SVC(kernel=kernel, probability=True).fit(container(sets), y)
    expected = SVC(kernel=jaxsvm.kernels.Tanimoto()).fit(X > 0, y).decision_function(X > 0)
    copies = [set(each) for each in sets]
    for each in sets:
        each.clear()
    assert_allclose(model.decision_function(container(copies)), expected, atol=1e-7)


def test_a_python_function_is_evaluated_on_few_entries_from_one_thread():
    calls = []

    def record_call(A, B):
        calls.append((len(A), np.array(B), threading.get_ident()))
        return compute_numpy_block(A, B)

    X, y = make_blobs(6000, 2, separation=4)
    model = SVC(kernel=record_call).fit(X, y)
    assert sum(row_count * len(B) for row_count, B, _ in calls) < 0.5 * len(X) ** 2
    model.predict(X[:5])
    assert {thread for *_, thread in calls} == {threading.get_ident()}
    calls.clear()
    model.predict(X[:100])
    assert sum(row_count * len(B) for row_count, B, _ in calls) == 100 * len(model.support_)
    assert {tuple(x) for _, B, _ in calls for x in B} == set(map(tuple, X[model.support_]))


def return_wrong_shape(A, B):
    return jnp.ones(len(A))


def compute_jax_nan(x, y):
    return compute_jax_pair(x, y) + 0 * jnp.log(abs(x[0] - 7)) * jnp.log(abs(y[0] - 7))


def compute_numpy_nan(A, B):
    return np.where((np.asarray(A)[:, :1] == 7) | (B[:, 0] == 7), np.nan, compute_numpy_block(A, B))


def compute_batch_dependent_block(A, B):
    return rbf_kernel(A, B, gamma=1 / A.var())


@pytest.mark.parametrize("row_count", [50, 2300])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (return_wrong_shape, r"return_wrong_shape returned shape \(4,\); expected \(4, 5\)"),
        (compute_jax_nan, "compute_jax_nan returned NaN or infinity"),
        (compute_numpy_nan, "compute_numpy_nan returned NaN or infinity"),
        (
            compute_batch_dependent_block,
            "compute_batch_dependent_block gives the same two rows different values",
        ),
        (lambda x, y: x @ y + x[0], "must be symmetric"),
        (FeatureMap(np.ravel), r"feature map ravel returned shape \(16,\)"),
        (FeatureMap(lambda X: X - X.mean(axis=0)), "different values"),
    ],
)
def test_an_invalid_function_is_reported_by_name(function, message, row_count):
    X, y = make_blobs(row_count)
    X[11, 0] = 7
    with pytest.raises(ValueError, match=message):
        SVC(kernel=function).fit(X, y)


@pytest.mark.parametrize("function", [compute_jax_nan, compute_numpy_nan])
def test_a_non_finite_value_in_prediction_is_reported(function):
    with pytest.raises(ValueError, match=f"{function.__name__} returned NaN"):
        SVC(kernel=function).fit(*make_blobs()).predict([[7, 0]])


def test_an_exception_in_the_function_propagates():
    with pytest.raises(KeyError, match="missing"):
        SVC(kernel=lambda a, b: {}["missing"]).fit(["a", "b"], [0, 1])


@pytest.mark.parametrize("row_count", [60, 2300])
def test_an_indefinite_function_converges_with_no_duality_gap(row_count):
    def compute_indefinite_kernel(x, y):
        return jnp.cos(jnp.abs(x - y).sum() ** 2 / 4)

    X, y = make_blobs(row_count)
    model = SVC(kernel=compute_indefinite_kernel).fit(X, y)
    assert model.converged_
    assert np.isnan(model.duality_gap_)
    assert not check_mercer(compute_indefinite_kernel, X[:100])


@pytest.mark.parametrize("row_count", [60, 2300])
def test_a_feature_map_matches_its_kernel_and_has_coef(row_count):
    def compute_quadratic_features(X):
        return jnp.stack([X[:, 0] ** 2, X[:, 1] ** 2, 2**0.5 * X[:, 0] * X[:, 1]], axis=1)

    X, y = make_blobs(row_count)
    mapped, implicit = (
        SVC(kernel=k).fit(X, y) for k in (FeatureMap(compute_quadratic_features), Polynomial(2))
    )
    assert_allclose(compute_outputs(mapped, X), compute_outputs(implicit, X), rtol=1e-2, atol=1e-2)
    expected = np.asarray(compute_quadratic_features(X)) @ mapped.coef_[0] + mapped.intercept_
    assert_allclose(compute_outputs(mapped, X), expected, atol=1e-4)


def test_a_feature_map_of_objects_under_another_kernel():
    words, y = ["a", "bb", "cc", "dddd", "eeeee", "ffffff"], [0, 0, 0, 1, 1, 1]
    length_kernel = FeatureMap(lambda X: [[len(word)] for word in X], RBF(0.5))
    assert_array_equal(SVC(kernel=length_kernel).fit(words, y).predict(["z", "zzzzz"]), [0, 1])


def test_function_parameters_are_differentiable_and_composable():
    X, y = make_blobs(30)
    kernel = Function(lambda gamma, x, y: jnp.exp(-gamma * ((x - y) ** 2).sum()), 0.3)
    actual, expected = (jax.grad(lambda k: k(X).mean())(k) for k in (kernel, RBF(0.3)))
    assert_allclose(actual.params, expected.gamma, rtol=1e-4)
    actual, expected = (SVC(kernel=Normalized(k + Linear())).fit(X, y) for k in (kernel, RBF(0.3)))
    assert_allclose(compute_outputs(actual, X), compute_outputs(expected, X), atol=1e-7)


@pytest.mark.parametrize("xp", [np, jnp], ids=["numpy", "jax"])
def test_a_function_receives_rows_padded_with_nan(xp):
    X, signal, _ = make_interaction_data(150)
    y = signal > 0
    padded = np.where(np.arange(5) < 2 + np.arange(150)[:, None] % 4, X, np.nan)

    def compute_kernel(a, b):
        return xp.exp(-0.2 * ((xp.nan_to_num(a) - xp.nan_to_num(b)) ** 2).sum())

    expected = SVC(gamma=0.2).fit(filled := np.nan_to_num(padded), y).decision_function(filled)
    assert_allclose(
        SVC(kernel=compute_kernel).fit(padded, y).decision_function(padded), expected, atol=1e-6
    )
    with pytest.raises(ValueError, match="returned NaN"):
        SVC(kernel=lambda a, b: xp.exp(-((a - b) ** 2).sum())).fit(padded, y)
