"""Kernels on numeric rows: values, derivatives, combinations and input checks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise

from jaxsvm import SVC
from jaxsvm.kernels import (
    RBF,
    ChiSquared,
    Columns,
    Intersection,
    Laplacian,
    Linear,
    Normalized,
    Polynomial,
    Sigmoid,
    Tanimoto,
)
from jaxsvm.kernels.base import compute_kernel_matrix
from jaxsvm.kernels.pairwise import RowBlock
from optimality import compute_kkt_violation
from samples import make_blobs, make_word_counts, seeds

CASES = {
    "linear": (Linear(), pairwise.linear_kernel),
    "poly": (Polynomial(5, 0.3, 1.0), lambda X, Y: pairwise.polynomial_kernel(X, Y, 5, 0.3, 1)),
    "degree 0": (Polynomial(0), lambda X, Y: np.ones((len(X), len(Y)))),
    "rbf": (RBF(0.2), lambda X, Y: pairwise.rbf_kernel(X, Y, 0.2)),
    "sigmoid": (Sigmoid(0.1, -0.5), lambda X, Y: pairwise.sigmoid_kernel(X, Y, 0.1, -0.5)),
    "laplacian": (Laplacian(0.2), lambda X, Y: pairwise.laplacian_kernel(X, Y, 0.2)),
    "combined": (
        1 + np.float64(0.5) * RBF(0.2) * Linear() + Linear() * 2,
        lambda X, Y: 1 + (0.5 * pairwise.rbf_kernel(X, Y, 0.2) + 2) * (X @ Y.T),
    ),
}
MASK = np.arange(300) % 3 == 0
REFERENCES = {
    "chi-squared": (ChiSquared(0.1), lambda X, Y: pairwise.chi2_kernel(X, Y, 0.1)),
    "intersection": (Intersection(), lambda X, Y: np.minimum(X[:, None], Y).sum(axis=2)),
    "laplacian": (Laplacian(0.1), lambda X, Y: pairwise.laplacian_kernel(X, Y, 0.1)),
    "cosine": (Normalized(Linear()), pairwise.cosine_similarity),
    "indices": (
        Columns(RBF(), [5, 1, -1]),
        lambda X, Y: RBF()(X[:, [5, 1, -1]], Y[:, [5, 1, -1]]),
    ),
    "mask": (Columns(Linear(), MASK) * 2, lambda X, Y: 2 * X[:, MASK] @ Y[:, MASK].T),
    "slice": (Columns(Linear(), slice(2, None, 2)), lambda X, Y: X[:, 2::2] @ Y[:, 2::2].T),
}


@pytest.mark.parametrize("feature_count", [1, 19])
@pytest.mark.parametrize("name", CASES)
def test_values_match_scikit_learn(name, feature_count):
    kernel, reference = CASES[name]
    X, Y = (
        make_blobs(7, feature_count, separation=0)[0],
        make_blobs(5, feature_count, separation=0, seed=1)[0],
    )
    expected = reference(X, Y)
    assert_allclose(kernel.block(X, Y), expected, rtol=1e-11)
    assert_allclose(kernel(X, Y), expected, rtol=1e-4, atol=1e-5)
    with jax.enable_x64(True):
        assert_allclose(kernel(Y, X), expected.T, rtol=1e-11)


@given(seeds)
def test_kernels_flagged_positive_semidefinite_have_no_negative_eigenvalue(seed):
    X = make_blobs(12, 3, seed=seed)[0]
    for kernel, _ in CASES.values():
        if kernel.is_positive_semidefinite:
            eigenvalues = np.linalg.eigvalsh(kernel.block(X, X))
            assert eigenvalues[0] > -1e-12 * eigenvalues[-1]


def test_indefinite_kernels_and_their_combinations_are_not_flagged():
    for kernel in (Sigmoid(), Polynomial(coef0=-1), RBF() + Sigmoid(), -1 * RBF()):
        assert not kernel.is_positive_semidefinite


@pytest.mark.parametrize("kernel_class", [RBF, Laplacian])
def test_gradient_in_gamma_includes_zero_distances(kernel_class):
    X = make_blobs(6)[0]
    with jax.enable_x64(True):
        gradient = jax.grad(lambda kernel: (2 * kernel)(X).sum())(kernel_class(0.5)).gamma
        difference = (kernel_class(0.5 + 1e-6)(X).sum() - kernel_class(0.5 - 1e-6)(X).sum()) / 1e-6
    assert_allclose(gradient, difference, rtol=1e-6)


def test_vmap_over_gamma_matches_a_loop():
    X, gammas = make_blobs(6)[0], [0.1, 1.0]
    batched = jax.vmap(lambda gamma: RBF(gamma)(X))(jnp.array(gammas))
    assert_allclose(batched, [RBF(gamma)(X) for gamma in gammas], atol=1e-6)


def test_a_new_gamma_does_not_recompile():
    X = make_blobs(9)[0]
    RBF(0.1)(X)
    compilation_count = compute_kernel_matrix._cache_size()
    RBF(0.7)(X)
    assert compute_kernel_matrix._cache_size() == compilation_count


def test_small_integers_do_not_overflow():
    assert Linear()(np.array([[100, 100]], np.int8)) == 20000


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: RBF()(np.ones(3)), ValueError, "shape"),
        (lambda: RBF()(np.ones((2, 3)), np.ones((2, 4))), ValueError, "3 features but Y has 4"),
        (lambda: Polynomial(-1)(np.ones((2, 3))), ValueError, "degree"),
        (lambda: RBF() + "linear", TypeError, "unsupported operand"),
    ],
)
def test_invalid_input_is_reported(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("name", REFERENCES)
@given(seed=seeds)
def test_dense_and_sparse_values_match_the_reference(name, seed):
    kernel, reference = REFERENCES[name]
    X = make_word_counts(50, 300, seed=seed)[0].toarray()
    X[0] = 0
    expected = reference(X, X[:20])
    for container in np.asarray, sparse.csr_array:
        assert_allclose(kernel(container(X), X[:20]), expected, rtol=1e-4, atol=1e-4)
        rows = RowBlock(container(X[:20]))
        assert_allclose(kernel.block(rows, rows), expected[:20], rtol=1e-4, atol=1e-4)
        assert_allclose(kernel.diagonal(rows), np.diagonal(expected), rtol=1e-4, atol=1e-4)


@given(seeds)
def test_tanimoto_is_jaccard_on_sets(seed):
    X = np.random.default_rng(seed).random((12, 4)) < 0.3
    for container in np.asarray, sparse.csr_array:
        assert_allclose(Tanimoto()(container(X)), 1 - cdist(X, X, "jaccard"), atol=1e-6)


@pytest.mark.parametrize("name", ["chi-squared", "intersection", "cosine", "mask"])
def test_large_fits_are_optimal(name):
    (kernel, reference), (X, y) = REFERENCES[name], make_word_counts(2300, 12)
    X = X.toarray()
    if name == "mask":
        X = make_word_counts(2300, 300)[0].toarray()
    model = SVC(kernel=kernel).fit(X, y)
    assert compute_kkt_violation(model, X, y, kernel=reference) <= 1e-3
    assert model.duality_gap_ >= 0


@pytest.mark.parametrize("kernel", [ChiSquared(), Normalized(Polynomial(2)), Tanimoto() * RBF()])
def test_gradients_are_finite_at_zero_rows(kernel):
    X = np.array([[0, 0], [0, 1], [2, 1]], np.float32)
    assert np.isfinite(jax.grad(lambda X: kernel(X).sum())(X)).all()


def test_histogram_kernels_reject_negative_entries_in_their_own_columns():
    X, y = make_blobs()
    X[:, 0] = abs(X[:, 0])
    model = SVC(kernel=Columns(ChiSquared(), 0) + RBF()).fit(X, y)
    for call in lambda: model.predict(-X), lambda: SVC(kernel=Intersection()).fit(X, y):
        with pytest.raises(ValueError, match="Negative values"):
            call()


@pytest.mark.parametrize("columns", [[2], [], ["a"], [True], [0.5], slice(5, 9)])
def test_out_of_range_columns_are_rejected(columns):
    with pytest.raises(ValueError, match="positions among X's 2 columns"):
        SVC(kernel=Columns(RBF(), columns)).fit(*make_blobs())
