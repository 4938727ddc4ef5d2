"""Sparse input gives the dense model, in memory proportional to the non-zeros."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.metrics.pairwise import rbf_kernel

import jaxsvm
from jaxsvm import SVC, SVDD, SVR, NuSVC, NuSVR, OneClassSVM, kernels
from optimality import build_reference_kernel, compute_kkt_violation
from samples import compute_outputs, make_word_counts

MODELS = [SVC(), NuSVC(nu=0.3), SVR(), NuSVR(), OneClassSVM(nu=0.2), SVDD(nu=0.2)]
KERNELS = [
    "linear",
    "poly",
    "rbf",
    "laplacian",
    kernels.ChiSquared(0.1),
    kernels.Intersection(),
    kernels.Tanimoto(),
    kernels.Normalized(kernels.Polynomial(2, coef0=1)) + kernels.Columns(kernels.RBF(), slice(9)),
]


def make_one_hot_data(row_count, field_count=12, level_count=10):
    rng = np.random.default_rng(0)
    codes = rng.integers(level_count, size=(row_count, field_count))
    score = np.sin(codes).sum(axis=1) + rng.normal(size=row_count)
    return np.eye(level_count)[codes].reshape(row_count, -1), score


@pytest.mark.parametrize("container", [np.asarray, csr_array])
@pytest.mark.parametrize("offset", [0, 1e6])
@pytest.mark.parametrize("estimator", [SVC, SVR])
def test_one_hot_rows_are_optimal_even_with_an_offset_column(estimator, offset, container):
    X, score = make_one_hot_data(3000)
    X[:, 0] += offset
    y = score > 1 if estimator is SVC else score / score.std()
    model = estimator(gamma=0.05, device="cpu").fit(container(X), y)
    assert compute_kkt_violation(model, X, y) <= 1e-3
    coef = model.dual_coef_.toarray() if container is csr_array else model.dual_coef_
    expected = build_reference_kernel(model)(X, X[model.support_]) @ coef[0] + model.intercept_
    evaluate = getattr(model, "decision_function", model.predict)
    assert_allclose(evaluate(container(X)), expected, atol=1e-3)


def assert_matches_dense_fit(model, X, y, atol):
    sparse_model, dense_model = clone(model).fit(X, y), clone(model).fit(X.toarray(), y)
    assert sparse_model.converged_
    assert sparse.issparse(sparse_model.support_vectors_)
    expected = compute_outputs(dense_model, X[:100].toarray())
    for fitted, rows in (
        (sparse_model, X[:100]),
        (sparse_model, X[:100].toarray()),
        (dense_model, X[:100]),
    ):
        assert_allclose(
            compute_outputs(fitted, rows), expected, atol=atol * max(abs(expected).max(), 1)
        )


@pytest.mark.parametrize("feature_count", [30, 2000])
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_every_estimator_matches_its_dense_fit(model, feature_count):
    assert_matches_dense_fit(model, *make_word_counts(120, feature_count, class_count=3), 1e-6)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: repr(kernel)[:12])
def test_every_kernel_matches_its_dense_fit(kernel):
    assert_matches_dense_fit(SVC(kernel=kernel), *make_word_counts(120, 2000), 1e-6)


@pytest.mark.parametrize(
    ("feature_count", "cache_size"), [(40, None), (150, None), (3000, None), (3000, 1)]
)
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_large_fits_are_optimal(kernel, feature_count, cache_size):
    X, y = make_word_counts(2600, feature_count, class_count=3)
    model = SVC(kernel=kernel, cache_size=cache_size).fit(X, y)
    assert model.solver_ == "projected_gradient"
    assert compute_kkt_violation(model, X, y) <= 1e-3


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_a_multi_label_fit_matches_a_single_label_fit(kernel, loss):
    X, y = make_word_counts(2200, 3000, class_count=9)
    labels = np.eye(9, dtype=int)[y]
    multi_label = SVC(kernel=kernel, loss=loss, multiclass="ovr").fit(X, sparse.csr_array(labels))
    single_label = SVC(kernel=kernel, loss=loss).fit(X, labels[:, 4])
    assert multi_label.converged_
    assert_allclose(
        multi_label.decision_function(X)[:, 4], single_label.decision_function(X), atol=5e-3
    )


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "lil", "dok", "bsr"])
def test_every_sparse_format_is_accepted(sparse_format, kind):
    X, y = make_word_counts(60, 500)
    converted = getattr(sparse, f"{sparse_format}_{kind}")(X.astype(np.int16))
    assert_array_equal(
        compute_outputs(SVC().fit(converted, y), converted), compute_outputs(SVC().fit(X, y), X)
    )


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_duplicate_and_unsorted_entries_are_read_and_not_modified(kernel, dtype):
    X, y = make_word_counts(60, 500)
    # Each row has unsorted indices, every entry stored twice, and an explicit zero.
    rows = [(np.r_[r.data[::-1], r.data, 0], np.r_[r.indices[::-1], r.indices, 7]) for r in X]
    data, indices = map(np.concatenate, zip(*rows, strict=True))
    noncanonical = sparse.csr_array(
        (data.astype(dtype), indices, 2 * X.indptr + np.arange(61)), X.shape
    )
    noncanonical.indices, noncanonical.indptr = (
        noncanonical.indices.astype(np.int64),
        noncanonical.indptr.astype(np.int64),
    )
    original = noncanonical.data.copy(), noncanonical.indices.copy()
    actual, expected = SVC(kernel=kernel).fit(noncanonical, y), SVC(kernel=kernel).fit(2 * X, y)
    assert_allclose(
        compute_outputs(actual, noncanonical), compute_outputs(expected, 2 * X), atol=1e-6
    )
    assert_array_equal(noncanonical.data, original[0])
    assert_array_equal(noncanonical.indices, original[1])


@pytest.mark.parametrize("row_count", [100, 2300])
@pytest.mark.parametrize("kernel", ["linear", "rbf", "laplacian"])
def test_column_indices_beyond_32_bits_take_bounded_memory(kernel, row_count, tmp_path):
    X, y = make_word_counts(row_count, 1000)
    wide = sparse.csr_array(
        (X.data, X.indices.astype(np.int64) << 30, X.indptr), (row_count, 1 << 41)
    )
    tracemalloc.start()
    model = SVC(kernel=kernel, gamma=0.02).fit(wide, y)
    values, peak_bytes = model.decision_function(wide), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 400e6
    assert_allclose(values, compute_outputs(clone(model).fit(X, y), X), atol=5e-3)
    jaxsvm.save(model, tmp_path / "model")
    for copy in jaxsvm.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.decision_function(wide), values)
    if kernel == "linear":
        assert model.coef_.shape == (1, 1 << 41)
        assert set(model.coef_.indices) <= set(wide.indices)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("feature_count", [5, 5000])
def test_a_matrix_of_zeros_predicts_the_larger_class(kernel, feature_count):
    X, y = sparse.csr_array((9, feature_count)), np.arange(9) % 3 > 0
    assert SVC(kernel=kernel).fit(X, y).predict(X).all()


def test_short_wide_rows_with_a_timestamp_column_are_optimal():
    rng, count = np.random.default_rng(0), 2200
    words = sparse.random_array((count, 1000), density=0.004, format="csr", rng=0)
    times, y = rng.uniform(0, 30, (count, 1)), rng.random(count) < 0.1
    y ^= np.sin(times[:, 0]) > 0
    model = SVC(gamma=0.3).fit(sparse.hstack([words, 1.7e9 + times], "csr"), y)
    signs, beta = 2.0 * y - 1, np.zeros(count)
    beta[model.support_] = model.dual_coef_.toarray()[0]
    K = rbf_kernel(words, gamma=0.3) * np.exp(-0.3 * (times - times.T) ** 2)
    gradient, upper = K @ beta - signs, np.maximum(signs, 0)
    assert gradient[beta > upper - 1].max() - gradient[beta < upper].min() <= model.tol
