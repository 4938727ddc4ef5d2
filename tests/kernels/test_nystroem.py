"""The Nyström approximation, and estimators fitted with `rank`."""

import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import jaxsvm
from jaxsvm import SVC, SVDD, SVR, NuSVC, OneClassSVM, kernels
from jaxsvm.functional import from_estimator
from jaxsvm.kernels.nystroem import Nystroem
from optimality import compute_kkt_violation
from samples import compute_outputs, make_blobs, make_sequences, make_word_counts, seeds

X, Y = make_blobs(120, 3, class_count=3, separation=1)


@given(seeds, st.integers(1, 40))
def test_the_approximation_never_exceeds_the_kernel_and_is_exact_at_landmarks(seed, rank):
    A, kernel = make_blobs(50, 3, seed=seed)[0] + 1e4, kernels.RBF(0.3)
    approximation = Nystroem.build(kernel, A, np.ones(50), rank)[0]
    features, landmarks = approximation.transform(A), approximation.landmarks.rows
    assert features.shape == (50, rank)
    assert np.linalg.eigvalsh(kernel.block(A - 1e4, A - 1e4) - features @ features.T)[0] > -1e-8
    expected = kernel.block(A - 1e4, landmarks - 1e4)
    assert_allclose(features @ approximation.transform(landmarks).T, expected, atol=1e-8)


@pytest.mark.parametrize("model", [SVC(), NuSVC(), SVR(), OneClassSVM(), SVDD()], ids=repr)
def test_full_rank_matches_the_exact_model_and_survives_a_round_trip(model, tmp_path):
    full = clone(model).set_params(rank=500).fit(X, Y)
    assert (full.certified_kernel_, model.fit(X, Y).certified_kernel_) == ("approximate", "exact")
    assert_allclose(compute_outputs(full, X), compute_outputs(model, X), atol=1e-5)
    jaxsvm.save(full, tmp_path / "model")
    for loaded in jaxsvm.load(tmp_path / "model"), pickle.loads(pickle.dumps(full)):
        # Loading recomputes the support vectors' features with different block sizes.
        assert_allclose(compute_outputs(loaded, X), compute_outputs(full, X), atol=1e-12)
    with jax.enable_x64(True):
        assert_allclose(
            from_estimator(full).decision_function(X), compute_outputs(full, X), atol=1e-8
        )


def test_the_certificate_is_of_the_approximate_kernel(tmp_path):
    A, y = make_blobs(6000, 3, separation=1)
    model = SVC(rank=20).fit(A, y)
    assert model.converged_
    assert (
        compute_kkt_violation(model, A, y, kernel=model._kernel.block)
        <= 1e-3
        < compute_kkt_violation(model, A, y)
    )
    assert model.score(A, y) > SVC().fit(A, y).score(A, y) - 0.005
    assert not hasattr(model, "coef_")
    with pytest.raises(ValueError, match="LIBSVM"):
        jaxsvm.save_libsvm_model(model, tmp_path / "model")


@pytest.mark.parametrize(
    ("kernel", "data"),
    [("rbf", make_word_counts(90, 5000)), (kernels.Spectrum(), make_sequences(90))],
)
def test_sparse_rows_and_strings(kernel, data, tmp_path):
    jaxsvm.save(SVC(kernel=kernel, rank=90).fit(*data), tmp_path / "model")
    expected = SVC(kernel=kernel).fit(*data)
    assert_allclose(
        compute_outputs(jaxsvm.load(tmp_path / "model"), data[0]),
        compute_outputs(expected, data[0]),
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("kernel", "cause"), [("precomputed", "evaluate"), ("sigmoid", "definite")]
)
def test_kernels_without_an_approximation_are_rejected(kernel, cause):
    with pytest.raises(ValueError, match=cause):
        SVC(kernel=kernel, rank=5).fit(X @ X.T if kernel == "precomputed" else X, Y)


@pytest.mark.parametrize("rank", [4, 16, 200])
def test_low_rank_svdd_rejects_distant_rows(rank):
    X = np.random.default_rng(0).normal(size=(3000, 2))
    model = SVDD(nu=0.05, rank=rank).fit(X)
    assert_array_equal(model.predict([[100, 100], [0, 0]]), [-1, 1])
    assert_array_equal(from_estimator(model).predict(np.array([[100.0, 100], [0, 0]])), [-1, 1])
    assert (model.predict(X) == -1).mean() <= 0.05
