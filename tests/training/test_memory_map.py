"""Training on rows in a memory-mapped file."""

import tracemalloc

import numpy as np

from jaxsvm import SVC
from jaxsvm.training import planner
from samples import make_blobs


def test_a_memory_map_is_never_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "_ALWAYS_COPIED_BYTES", 0)
    A, y = make_blobs(100_000, 200, separation=0.6)
    np.save(tmp_path / "rows.npy", A.astype(np.float32))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    SVC(cache_size=5).fit(rows[:9000], y[:9000])
    tracemalloc.start()
    model = SVC(cache_size=5).fit(rows, y)
    score, peak_bytes = model.score(rows, y), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.converged_
    assert score > 0.99
    assert peak_bytes < 0.7 * rows.nbytes
