"""The accelerator plan, on JAX's default device: a list of one device forces it on a CPU."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from jaxsvm import SVC, SVCCV, SVDD, SVR, NuSVC, NuSVR, OneClassSVM
from jaxsvm.gram.sharded import ShardedGram
from jaxsvm.runtime import containers, devices
from jaxsvm.training import planner, sharded, trainer
from optimality import compute_kkt_violation
from samples import compute_outputs, make_blobs, make_wide_blobs

DEVICES = jax.devices()[:1]
X, Y = make_blobs(2400, 4, class_count=3, separation=1.2)
WIDE_X, WIDE_Y = make_wide_blobs(2400, 40)


@pytest.fixture(autouse=True)
def sharded_grams(monkeypatch):
    """Use block sizes that are fast on a CPU, and return the list of device Grams created."""
    monkeypatch.setattr(devices, "_ACCELERATOR_TILES", devices.TileShapes((2048,), (2048,), (512,)))
    monkeypatch.setattr(sharded, "WORKING_SET_SIZE", 512)
    monkeypatch.setattr(planner, "WORKING_SET_SIZE", 1024)
    grams, build = [], ShardedGram.__init__
    monkeypatch.setattr(ShardedGram, "__init__", lambda s, *a: build(s, *a) or grams.append(s))
    return grams


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (SVC(C=30), Y),
        (SVC(kernel="poly", gamma=0.1, dtype="float64"), Y == 0),
        (NuSVC(nu=0.4), Y),
        (SVR(), np.sin(X[:, 0])),
        (NuSVR(), np.sin(X[:, 0])),
        (OneClassSVM(nu=0.2), None),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_fits_on_the_device_are_optimal(model, y, sharded_grams):
    model.set_params(device=DEVICES).fit(X, y)
    assert compute_kkt_violation(model, X, y) <= 1e-3
    assert len(sharded_grams) == 1


@pytest.mark.parametrize(
    "model", [SVC(loss="squared_hinge", multiclass="ovr"), SVC(probability=True), SVDD()], ids=repr
)
def test_other_models_match_the_host_plan(model):
    actual = clone(model).set_params(device=DEVICES).fit(X, Y)
    assert_allclose(compute_outputs(actual, X), compute_outputs(model.fit(X, Y), X), atol=1e-2)


def test_search_scores_match_the_host_plan():
    options = {"Cs": [0.1, 1], "gammas": [0.2], "cv": 3, "refit": False}
    actual = SVCCV(device=DEVICES, **options).fit(X, Y).cv_results_["mean_test_score"]
    assert_allclose(actual, SVCCV(**options).fit(X, Y).cv_results_["mean_test_score"], atol=0.002)


@pytest.mark.parametrize(("cache_size", "is_materialized"), [(200, True), (10, False), (0.1, None)])
def test_gram_storage_follows_cache_size(cache_size, is_materialized, sharded_grams):
    model = SVC(device=DEVICES, cache_size=cache_size).fit(X, Y == 0)
    assert compute_kkt_violation(model, X, Y == 0) <= 1e-3
    assert [gram.device_gram.K is not None for gram in sharded_grams] == [is_materialized] * (
        is_materialized is not None
    )


def test_default_cache_size_follows_free_device_memory():
    stats = {"bytes_limit": 9e9, "bytes_in_use": 4e9}
    device = type("Device", (), {"platform": "gpu", "memory_stats": lambda _: stats})()
    hardware = trainer._describe_hardware(devices.Backend(device, np.float32), None, len(X))
    assert hardware.device_bytes == 4e9


@pytest.mark.parametrize(("C", "uses_bfloat16"), [(1, True), (500, False)])
def test_the_lowest_sufficient_precision_is_used_without_float64(
    C, uses_bfloat16, sharded_grams, monkeypatch
):
    monkeypatch.setattr(devices, "has_float64", lambda _: False)
    assert devices.find_backend(DEVICES).to_float64() == devices.get_host_backend(np.float64)
    model = SVC(C=C, device=DEVICES).fit(WIDE_X, WIDE_Y)
    assert compute_kkt_violation(model, WIDE_X, WIDE_Y) <= 1e-3
    assert [gram.uses_bfloat16 for gram in sharded_grams] == [uses_bfloat16]


def test_an_indefinite_kernel_and_sparse_rows_converge():
    assert SVC(kernel="sigmoid", device=DEVICES).fit(X, Y == 0).converged_
    assert compute_kkt_violation(SVC(device=DEVICES).fit(csr_array(X), Y == 0), X, Y == 0) <= 1e-3


@pytest.mark.parametrize("max_iter", [30, 250])
def test_max_iter_is_enforced(max_iter):
    with pytest.warns(ConvergenceWarning):
        model = SVC(device=DEVICES, max_iter=max_iter).fit(X, Y)
    assert model.n_iter_.max() == max_iter


def test_device_rows_are_not_copied_to_the_host(monkeypatch):
    A, y = make_blobs(9000, 4, separation=2.5)
    A, copied_row_counts, take_rows = A.astype(np.float32) + 100, [], containers.take_rows
    expected, rows = SVC().fit(A, y), jnp.asarray(A)

    def record_take_rows(X, indices):
        copied_row_counts.append(len(indices) * containers.is_on_device(X))
        return take_rows(X, indices)

    for name, module in list(sys.modules.items()):
        if name.startswith("jaxsvm.") and vars(module).get("take_rows") is take_rows:
            monkeypatch.setattr(module, "take_rows", record_take_rows)
    model = SVC(device=DEVICES).fit(rows, y)
    assert_allclose(model.gamma_, expected.gamma_, 1e-5)
    assert_allclose(model.decision_function(rows), expected.decision_function(A), atol=1e-2)
    assert len(model.support_) <= sum(copied_row_counts) < 1000
    with pytest.raises(ValueError, match="NaN"):
        model.fit(rows.at[5, 1].set(np.nan), y)
