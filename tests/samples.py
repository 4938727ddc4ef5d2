"""Seeded test data, and model outputs in a comparable form."""

import numpy as np
from hypothesis import strategies as st
from scipy import sparse

seeds = st.integers(0, 2**31)
solvers = st.sampled_from(["smo", "projected_gradient"])


def make_blobs(row_count=60, feature_count=2, class_count=2, separation=2.0, seed=0):
    """Return unit-variance Gaussian classes whose means differ by `separation` per feature."""
    y = np.arange(row_count) % class_count
    noise = np.random.default_rng(seed).normal(size=(row_count, feature_count))
    return noise + separation * y[:, None], y


def make_wide_blobs(row_count, feature_count, class_count=2, seed=0):
    """Return overlapping classes in 6 dimensions, embedded linearly in `feature_count`."""
    X, y = make_blobs(row_count, 6, class_count, 0.8, seed)
    return X @ np.random.default_rng(seed).normal(size=(6, feature_count)), y


def make_classes(sizes, feature_count=6, seed=0):
    """Return Gaussian classes with random means and `sizes` rows each, sorted by class."""
    rng, y = np.random.default_rng(seed), np.arange(len(sizes)).repeat(sizes)
    means = rng.normal(size=(len(sizes), feature_count))
    return means[y] + rng.normal(size=(len(y), feature_count)), y


def compute_outputs(model, X):
    """Return decision values or regression predictions, without discontinuous voting."""
    if hasattr(model, "decision_function_shape"):
        model.set_params(decision_function_shape="ovo")
    return getattr(model, "decision_function", model.predict)(X)


def make_word_counts(row_count, feature_count, class_count=2, seed=0):
    """Return sparse counts with Zipf-distributed column indices that depend on the class."""
    rng, y = np.random.default_rng(seed), np.arange(row_count) % class_count
    shape = row_count, 20
    words = (rng.zipf(1.3, shape) + 3 * y[:, None] * (rng.random(shape) < 0.3)) % feature_count
    entries = np.ones(words.size), (np.arange(row_count).repeat(20), words.ravel())
    return sparse.csr_array(entries, (row_count, feature_count)), y


def make_sequences(row_count, seed=0):
    """Return DNA strings of varying length; those of class 1 have a motif at index 3."""
    rng, y = np.random.default_rng(seed), np.arange(row_count) % 2
    strings = ("".join(rng.choice(list("ACGT"), rng.integers(12, 30))) for _ in y)
    return [s[:3] + "TATATA" * label + s[3:] for s, label in zip(strings, y, strict=True)], y


def make_interaction_data(row_count, feature_count=5, seed=0):
    """Return normal rows, a noisy signal with one interaction, and the generator that drew them."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, feature_count))
    return X, X[:, 0] * X[:, 1] + X[:, 2] + 0.3 * rng.normal(size=row_count), rng


def append_empty_columns(X):
    """Return `X` as a CSR array with 100,000 additional zero columns."""
    return sparse.hstack([sparse.csr_array(X), sparse.csr_array((len(X), 100_000))], "csr")
