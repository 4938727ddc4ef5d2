"""Four virtual devices, and two processes on loopback, against one device."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from sharded_fits import MODELS, X, Y
from sklearn.base import clone

from jaxsvm import SVCCV
from samples import compute_outputs

DIRECTORY = Path(__file__).parent
ROOT = DIRECTORY.parents[1]


def run_processes(directory, device_count, *argument_lists):
    paths = os.pathsep.join(map(str, [ROOT, ROOT / "scripts", ROOT / "tests"]))
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(device_count),
        "PYTHONPATH": paths,
    }
    files = [directory / f"{index}.npz" for index in range(len(argument_lists))]
    processes = [
        subprocess.Popen(
            [sys.executable, DIRECTORY / "sharded_fits.py", file, *arguments],
            env=os.environ | environment,
        )
        for file, arguments in zip(files, argument_lists, strict=True)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * len(argument_lists)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [read_arrays(file) for file in files]


def read_arrays(file):
    with np.load(file) as arrays:
        return dict(arrays)


def assert_matches_one_device(results):
    for name in MODELS.keys() & results.keys():
        model, y = MODELS[name]
        assert results[f"{name} violation"] <= 1e-3
        # Two fits within 1e-3 of optimal, compared on their training rows.
        assert_allclose(
            results[name], compute_outputs(clone(model).fit(X, y), X), atol=1e-2, err_msg=name
        )


def test_four_devices(tmp_path):
    (results,) = run_processes(tmp_path, 4, [])
    assert MODELS.keys() <= results.keys()
    assert_matches_one_device(results)
    search = SVCCV(Cs=[0.1, 1], gammas=[0.2], cv=3, refit=False).fit(X, Y // 2)
    assert_allclose(results["search"], search.cv_results_["mean_test_score"], atol=0.002)
    (_, unsharded_bytes), (exchanged_bytes, sharded_bytes), (exchanged_bytes_at_double_size, _) = (
        results["byte_counts"]
    )
    assert sharded_bytes < 0.26 * unsharded_bytes
    assert 0 < exchanged_bytes == exchanged_bytes_at_double_size


def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    first, second = run_processes(tmp_path, 1, [port, "0"], [port, "1"])
    assert_array_equal(first["pairs"], second["pairs"])
    assert_matches_one_device(first)
    assert "same rows" in str(first["error_message"])
