"""Peak memory, insufficient memory, and inputs with millions of rows."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose

from jaxsvm import SVC
from samples import make_blobs, make_interaction_data


def test_peak_host_memory_is_far_below_the_full_matrix():
    X, y = make_blobs(30_000, 3)
    tracemalloc.start()
    SVC().fit(X, y).predict(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.03 * 4 * len(X) ** 2


def test_a_thousand_classes_take_bounded_memory():
    rows, labels = make_interaction_data(2000)[0], np.arange(2000) // 2
    tracemalloc.start()
    model = SVC().fit(rows, labels)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.converged_
    assert peak_bytes < 400e6


def test_millions_of_rows_do_not_overflow_offsets():
    X, y = make_blobs(4000, 1, separation=0.3)
    model = SVC().fit(X, y)
    assert len(model.support_) > 1024
    values = model.decision_function(np.tile(X[:1000], (3000, 1)))
    assert_allclose(values[-1000:], values[:1000], atol=1e-4)


@pytest.mark.parametrize(
    ("model", "dtype", "cause"),
    [
        (SVC(), np.uint8, "its copy"),
        (SVC(rank=200), float, "rank=200"),
        (SVC(kernel="linear"), float, "linear kernel"),
        (SVC(multiclass="ovr"), float, "This fit"),
    ],
)
def test_insufficient_memory_is_reported_with_the_required_size(model, dtype, cause, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2e7))
    A, y = make_blobs(20_000, 150, class_count=50 if model.multiclass == "ovr" else 2)
    with pytest.raises(MemoryError, match=rf"{cause}.* needs about [\d.]+ GB.* 0.02 GB is free"):
        model.fit(abs(A).astype(dtype), y)
