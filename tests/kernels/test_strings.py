"""String kernels against their definitions, and in the estimators."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

import jaxsvm
from jaxsvm import SVC, SVDD, SVR, NuSVC, NuSVR, OneClassSVM
from jaxsvm.kernels import RBF, Columns, Normalized, Spectrum, WeightedDegree
from samples import compute_outputs, make_sequences

text_lists = st.lists(
    st.text(st.sampled_from("ab\0é猫😀\ud800"), max_size=9), min_size=1, max_size=6
)


def compute_spectrum(x, y, k):
    a, b = (Counter(s[i : i + k] for i in range(len(s) - k + 1)) for s in (x, y))
    return sum(count * b[word] for word, count in a.items())


def compute_weighted_degree(x, y, d):
    substrings = [(k, i) for k in range(1, d + 1) for i in range(min(len(x), len(y)) - k + 1)]
    return sum(2 * (d - k + 1) / (d * d + d) for k, i in substrings if x[i : i + k] == y[i : i + k])


@pytest.mark.parametrize(
    ("kernel_class", "formula"),
    [(Spectrum, compute_spectrum), (WeightedDegree, compute_weighted_degree)],
)
@given(X=text_lists, Y=text_lists, size=st.integers(1, 11))
def test_values_match_the_definition(kernel_class, formula, X, Y, size):
    expected = np.array([[formula(x, y, size) for y in Y] for x in X])
    assert_allclose(kernel_class(size, normalize=False)(X, Y), expected, atol=1e-5)
    norms = np.sqrt(np.outer(*([formula(s, s, size) for s in Z] for Z in (X, Y))))
    for kernel in (
        kernel_class(size, normalize=True),
        Normalized(kernel_class(size, normalize=False)),
    ):
        assert_allclose(kernel(X, Y), expected / np.where(norms > 0, norms, 1), atol=1e-6)


@pytest.mark.parametrize("model", [SVC(), NuSVC(), SVR(), NuSVR(), OneClassSVM()], ids=repr)
@pytest.mark.parametrize(
    "kernel", [Spectrum(), WeightedDegree() * (Spectrum(2) + 1)], ids=["one", "mixed"]
)
def test_estimators_match_the_precomputed_matrix(model, kernel):
    X, y = make_sequences(80)
    X[:3], X_test = ["", "A", "naïve 猫"], [*make_sequences(9, seed=1)[0], "", "unseen ünïcode"]
    fitted = clone(model).set_params(kernel=kernel).fit(X, y)
    precomputed = clone(model).set_params(kernel="precomputed").fit(np.array(kernel(X)), y)
    expected = compute_outputs(precomputed, np.array(kernel(X_test, X)))
    assert_allclose(
        compute_outputs(fitted, X_test), expected, atol=1e-4 * max(abs(expected).max(), 1)
    )
    assert fitted.support_vectors_.tolist() == [X[row] for row in fitted.support_]
    assert not hasattr(fitted, "coef_")


def test_svdd_on_strings():
    X, _ = make_sequences(200)
    model = SVDD(kernel=Spectrum(2, normalize=False), nu=0.1).fit(X)
    assert 0 < (model.predict(X) < 0).mean() <= 0.1
    assert model.predict(["G" * 40]) == -1


@pytest.mark.parametrize("kernel", [Spectrum(5), Spectrum(2) + Spectrum(5)], ids=["one", "sum"])
def test_thousands_of_strings(kernel):
    model = SVC(kernel=kernel).fit(*make_sequences(2500))
    assert model.converged_
    assert model.score(*make_sequences(300, seed=1)) > 0.95


@pytest.mark.parametrize(
    "container",
    [
        tuple,
        np.array,
        lambda X: pd.Series(X, index=range(99, 39, -1)),
        lambda X: pd.DataFrame({"t": X}),
    ],
)
def test_any_container(container):
    X, y = make_sequences(60)
    model = SVC(kernel=Spectrum())
    expected = compute_outputs(clone(model).fit(X, y), X)
    assert_array_equal(compute_outputs(model.fit(container(X), y), container(X)), expected)
    assert cross_val_score(model, container(X), y, cv=3).mean() > 0.8


def test_a_table_of_text_and_numbers_survives_a_round_trip(tmp_path):
    X, y = make_sequences(60)
    table = pd.DataFrame({"dna": X, "a": y + np.linspace(0, 2, 60), "b": np.arange(60) % 7})
    kernel = Columns(Spectrum(), 0) + 2 * Columns(RBF(0.1), slice(1, None))
    assert_allclose(kernel(table), Spectrum()(X) + 2 * RBF(0.1)(table[["a", "b"]]), atol=1e-5)
    model = SVC(kernel=kernel).fit(table, y)
    jaxsvm.save(model, tmp_path / "model")
    assert_array_equal(
        compute_outputs(jaxsvm.load(tmp_path / "model"), table), compute_outputs(model, table)
    )
    assert model.score(table, y) > 0.9


@pytest.mark.parametrize(
    ("kernel", "X", "message"),
    [
        (Spectrum(), ["abc", None], "row 1 is None"),
        (Spectrum(), ["abc", b"abd"], "row 1 is b'abd'"),
        (Spectrum() + Spectrum(2), ["abc", np.nan], "row 1 is nan"),
        (Spectrum(), [[1.0], [2.0]], "one string per row"),
        (Spectrum(), [["a", "b"], ["c", "d"]], "one string per row"),
        (Spectrum(), "ab", "one item per row"),
        (Spectrum(0), ["abc", "abd"], "k must be a whole number"),
        (WeightedDegree(1.5), ["abc", "abd"], "degree must be a whole number"),
        (Spectrum() + RBF(), ["abc", "abd"], "RBF takes rows of numbers"),
    ],
)
def test_invalid_input_is_reported(kernel, X, message):
    with pytest.raises(ValueError, match=message):
        SVC(kernel=kernel).fit(X, [0, 1])


def test_a_single_string_is_not_read_as_its_characters():
    with pytest.raises(ValueError, match="one item per row"):
        SVC(kernel=Spectrum()).fit(*make_sequences(10)).predict("ACGT")


def test_a_substring_common_to_every_row_has_no_effect():
    texts, y = make_sequences(40)
    padded = [f"{text}|{'z' * 200}" for text in texts]
    model = SVC(kernel=Spectrum(1, normalize=False))
    expected = model.fit(texts, y).decision_function(texts)
    assert_allclose(model.fit(padded, y).decision_function(padded), expected, atol=1e-6)
