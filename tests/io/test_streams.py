"""Saving to and loading from buffers and named pipes."""

import io
import os

import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import load_iris

import jaxsvm
from jaxsvm import SVC
from samples import make_interaction_data

IRIS_X, IRIS_Y = load_iris(return_X_y=True)


@pytest.mark.parametrize("name", ["save", "save_libsvm_model"])
def test_saving_to_and_loading_from_a_buffer(name):
    model, buffer = jaxsvm.SVC().fit(IRIS_X, IRIS_Y), io.BytesIO()
    getattr(jaxsvm, name)(model, buffer)
    buffer.seek(0)
    assert_array_equal(
        getattr(jaxsvm, name.replace("save", "load"))(buffer).predict(IRIS_X), model.predict(IRIS_X)
    )


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("name", ["save", "save_libsvm_model"])
def test_saving_to_a_named_pipe_writes_to_it(name, tmp_path):
    X, signal, _ = make_interaction_data(30)
    model, pipe = SVC().fit(X, signal > 0), tmp_path / "pipe"
    os.mkfifo(pipe)
    # The model fits in the pipe's buffer.
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        getattr(jaxsvm, name)(model, pipe)
        assert pipe.is_fifo()
        loaded = getattr(jaxsvm, name.replace("save", "load"))(reader)
    assert_array_equal(loaded.predict(X), model.predict(X))
