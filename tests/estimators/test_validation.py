"""Accepted input types, and errors for invalid input."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

from jaxsvm import SVC, kernels
from samples import make_blobs

X, Y = make_blobs(20, 3)
INVALID_FITS = [
    ({}, (np.where(X > 2, np.nan, X), Y), "NaN"),
    ({}, (np.where(X > 2, np.inf, X), Y), "infinity"),
    ({}, (X[:0], Y[:0]), "0 sample"),
    ({}, (X[:, :0], Y), "0 feature"),
    ({}, (X[:, 0], Y), "2D array"),
    ({}, (X, Y[1:]), "inconsistent numbers"),
    ({}, (X, 0 * Y), "1 class"),
    ({}, (X, X[:, 0]), "continuous"),
    ({}, (X, np.where(Y, np.nan, 0)), "NaN"),
    ({}, (X, np.where(Y, None, "a")), "missing or of mixed types"),
    ({}, (X, Y, np.ones(3)), "sample_weight"),
    ({}, (X, Y, np.full(20, np.nan)), "sample_weight contains NaN"),
    ({}, (X, Y, Y), "same class"),
    ({"C": 0}, (X, Y), "'C'"),
    ({"C": np.nan}, (X, Y), "'C'"),
    ({"gamma": -1}, (X, Y), "'gamma'"),
    ({"kernel": "gauss"}, (X, Y), "'kernel'"),
    ({"kernel": kernels.RBF(np.nan)}, (X, Y), "gamma must be a finite"),
    ({"kernel": kernels.RBF(-1) + 1}, (X, Y), "gamma must be .* zero or more"),
    ({"solver": "newton"}, (X, Y), "'solver'"),
    ({"device": "tpu"}, (X, Y), "no TPU.*extra"),
    ({"class_weight": {0: -1}}, (X, Y), "class_weight"),
    ({"class_weight": {5: 2}}, (X, Y), "class_weight"),
    ({"kernel": "precomputed"}, (X, Y), "square"),
    ({"kernel": "precomputed"}, (np.tri(20), Y), "symmetric"),
    ({"kernel": "poly", "degree": 400, "gamma": 10}, (X, Y), "overflows.*degree or gamma"),
]


def test_too_many_classes_are_rejected():
    with pytest.raises(ValueError, match="47000 classes"):
        SVC().fit(make_blobs(47000)[0], np.arange(47000))


@pytest.mark.parametrize(
    "convert",
    [jnp.asarray, pd.DataFrame, np.asfortranarray, np.ndarray.tolist, np.float32, np.int8],
)
def test_row_containers_and_dtypes(convert):
    X, y = make_blobs()
    X = np.round(20 * X)
    expected = SVC().fit(X, y).decision_function(X)
    assert_allclose(SVC().fit(convert(X), y).decision_function(convert(X)), expected, atol=1e-9)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["é", "$b"]),
        np.array([True, False]),
        np.array([7.0, -3.0]),
        np.array([2**62 + 1, 2**62]),
        pd.Categorical(["x", "y"]),
        pd.array(["x", "y"], "string"),
        jnp.array([4, 2]),
    ],
    ids=str,
)
def test_label_containers_and_dtypes(labels):
    X, y = make_blobs(separation=8)
    assert list(SVC().fit(X, labels[y]).predict(X)) == list(labels[y])


def test_column_names_are_checked():
    X, y = make_blobs()
    frame = pd.DataFrame(X, columns=["a", "b"])
    with pytest.raises(ValueError, match="feature names"):
        SVC().fit(frame, y).predict(frame[["b", "a"]])


@pytest.mark.parametrize(
    ("options", "data", "message"), INVALID_FITS, ids=[m for *_, m in INVALID_FITS]
)
def test_invalid_input_is_reported_and_keeps_the_last_fit(options, data, message):
    valid_X, labels = make_blobs(class_count=3)
    model = SVC().fit(valid_X, labels)
    expected = model.decision_function(valid_X)
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(*data)
    assert_array_equal(model.decision_function(valid_X), expected)


def test_invalid_input_to_predict_is_reported():
    with pytest.raises(NotFittedError):
        SVC().predict(X)
    model = SVC(kernel="poly").fit(X, Y)
    for rows, message in ((X[:, :2], "2 features"), (X * np.nan, "NaN"), (X * 1e200, "overflows")):
        with pytest.raises(ValueError, match=message):
            model.predict(rows)
