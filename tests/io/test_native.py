"""The native file format: round trips, older versions and corrupted files."""

import io
import json
from pathlib import Path

import jax
import joblib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError

import jaxsvm
from jaxsvm import SVC, SVDD, SVR, NuSVC, NuSVR, OneClassSVM, kernels
from jaxsvm.io import native
from samples import compute_outputs, make_blobs

TESTS_DIRECTORY = Path(__file__).parents[1]
X, Y = make_blobs(80, 3, 4, separation=1)
X_test = make_blobs(300, 3, 4, separation=1, seed=1)[0]
MODELS = {
    "svc": SVC(probability=True, class_weight={1: 2}, random_state=np.random.RandomState(0)),
    "ovr": SVC(multiclass="ovr", kernel=kernels.RBF(0.3) + 2 * kernels.Linear()),
    "hard": SVC(C=np.inf, gamma=1, device=jax.devices()[0]),
    "nu-svc": NuSVC(solver="projected_gradient"),
    "svr": SVR(kernel="poly"),
    "no-support": SVR(epsilon=9),
    "nu-svr": NuSVR(kernel="linear"),
    "one-class": OneClassSVM(kernel="sigmoid"),
    "svdd": SVDD(kernel="laplacian"),
}
IRIS_X, IRIS_Y = load_iris(return_X_y=True)


@pytest.mark.parametrize("container", [np.asarray, csr_array])
@pytest.mark.parametrize("module", [jaxsvm, joblib])
@pytest.mark.parametrize("name", MODELS)
def test_a_round_trip_preserves_the_model(name, module, container, model_path):
    model = clone(MODELS[name]).fit(container(X), Y)
    (jaxsvm.save if module is jaxsvm else joblib.dump)(model, model_path)
    loaded = module.load(model_path)
    assert vars(loaded).keys() == vars(model).keys()
    assert_array_equal(compute_outputs(loaded, X_test), compute_outputs(model, X_test))
    assert_array_equal(loaded.predict(X_test), model.predict(X_test))
    assert_allclose(
        compute_outputs(loaded.fit(X, Y), X_test), compute_outputs(model, X_test), atol=1e-2
    )


def test_a_round_trip_preserves_text_labels_column_names_and_clusters(model_path):
    frame, labels = pd.DataFrame(X, columns=["é", "$", ""]), pd.Series(list("aß=\n"))[Y]
    model = SVC(class_weight={"ß": 2}).fit(frame, labels)
    jaxsvm.save(model, model_path)
    assert jaxsvm.load(model_path).get_params() == model.get_params()
    assert_array_equal(jaxsvm.load(model_path).predict(frame), model.predict(frame))
    clusters = jaxsvm.SupportVectorClustering().fit(X)
    jaxsvm.save(clusters, model_path)
    assert_array_equal(jaxsvm.load(model_path).labels_, clusters.labels_)
    assert_array_equal(
        jaxsvm.load(model_path).sphere_.predict(X_test), clusters.sphere_.predict(X_test)
    )


@pytest.mark.parametrize("name", MODELS)
def test_files_of_format_1_load(name):
    """These files represent models that users have saved, so they are never regenerated."""
    directory = TESTS_DIRECTORY / "format-1"
    with np.load(directory / "expected.npz") as expected:
        values = compute_outputs(jaxsvm.load(directory / f"{name}.jaxsvm"), expected["rows"])
        assert_allclose(values, expected[name], atol=1e-8)


@pytest.mark.parametrize("name", ["strings", "sparse", "derived", "rank", "search", "learner"])
def test_files_of_format_2_load(name):
    directory = TESTS_DIRECTORY / "format-2"
    model = jaxsvm.load(directory / f"{name}.jaxsvm")
    with np.load(directory / "expected.npz") as expected:
        values = compute_outputs(model, expected["texts" if name == "strings" else "rows"])
        assert_allclose(values, expected[name], atol=1e-8)
    assert getattr(model, "best_estimator_", model).history_[0][-1, 1] <= 1e-3


@pytest.mark.parametrize(
    ("version", "name"),
    [(v, name) for v in (2, 3) for name in ("weighted", "labels", "sphere", "libsvm", "offset")],
)
def test_saved_models_keep_their_predictions(version, name):
    """Each directory's `predictions.npz` is what the release that wrote its files predicted."""
    directory = TESTS_DIRECTORY / f"format-{version}"
    model = jaxsvm.load(directory / f"{name}.jaxsvm")
    with np.load(directory / "predictions.npz") as expected:
        rows = expected["rows"] + [0, 0, 100 * (name == "offset")]
        assert_array_equal(model.predict(rows), expected[f"{name}_labels"])
        values = getattr(model, "predict_proba", model.decision_function)(rows)
        assert_allclose(values, expected[f"{name}_values"], atol=1e-7)


@settings(max_examples=60)
@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_corruption_is_reported_or_has_no_effect(
    tmp_path_factory, offset_fraction, should_truncate
):
    model_path, model = tmp_path_factory.mktemp("corrupted") / "model", SVC().fit(X, Y)
    jaxsvm.save(model, model_path)
    content = bytearray(model_path.read_bytes())
    offset = int(offset_fraction * len(content))
    content[offset] ^= 0x55
    model_path.write_bytes(content[:offset] if should_truncate else content)
    try:
        assert_array_equal(
            compute_outputs(jaxsvm.load(model_path), X_test), compute_outputs(model, X_test)
        )
    except ValueError as error:
        assert "damaged" in str(error)  # noqa: PT017


def test_newer_and_pickled_files_are_rejected(model_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(native, "FORMAT_VERSION", 99)
        jaxsvm.save(SVC().fit(X, Y), model_path)
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        jaxsvm.load(model_path)
    buffer = io.BytesIO()
    np.savez(buffer, jaxsvm=np.array([{}], object))
    model_path.write_bytes(buffer.getvalue())
    with pytest.raises(ValueError, match="allow_pickle=False"):
        jaxsvm.load(model_path)


def test_a_failed_save_preserves_the_existing_file(model_path, monkeypatch):
    model_path.write_text("old")
    with pytest.raises(TypeError, match="never code"):
        jaxsvm.save(SVC(kernel=lambda A, B: A @ B.T).fit(X, Y), model_path)
    with pytest.raises(NotFittedError):
        jaxsvm.save(SVC(), model_path)

    def raise_disk_full(file, **_):
        file.write(b"half")
        raise OSError("disk full")

    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match="disk full"):
        jaxsvm.save(SVC().fit(X, Y), model_path)
    assert [file.read_text() for file in model_path.parent.iterdir()] == ["old"]


@pytest.mark.parametrize(
    "name", ["support_", "support_vectors_", "dual_coef_", "intercept_", "n_support_", "probB_"]
)
def test_a_file_with_inconsistent_array_shapes_is_rejected(name, tmp_path):
    jaxsvm.save(jaxsvm.SVC(probability=True).fit(IRIS_X, IRIS_Y), path := tmp_path / "model.npz")
    with np.load(path) as archive:
        arrays = dict(archive)
    member = json.loads(arrays["jaxsvm"].tobytes())["model"][3][name][1]
    np.savez(path, **arrays | {member: arrays[member][:-1]})
    with pytest.raises(ValueError, match=r"damaged.*has shape"):
        jaxsvm.load(path)


def rewrite_fitted_state(source, destination, change_state):
    with np.load(source) as archive:
        arrays = dict(archive)
    description = json.loads(arrays["jaxsvm"].tobytes())
    change_state(description["model"][3])
    arrays["jaxsvm"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    np.savez(destination, **arrays)


def test_an_older_file_keeps_the_users_own_attribute(tmp_path):
    source, path = TESTS_DIRECTORY / "format-1" / "svc.jaxsvm", tmp_path / "model.npz"
    rewrite_fitted_state(source, path, lambda state: state.update(note_="first run"))
    assert jaxsvm.load(path).note_ == "first run"


@pytest.mark.parametrize(
    ("change_state", "message"),
    [
        (lambda state: state.update(predict=1), "unknown keys"),
        (lambda state: state.update(_cache=1), "unknown keys"),
        (lambda state: state.pop("_precedence"), "required keys"),
    ],
)
def test_a_file_outside_the_schema_is_rejected(change_state, message, tmp_path):
    source, path = TESTS_DIRECTORY / "format-1" / "svc.jaxsvm", tmp_path / "model.npz"
    rewrite_fitted_state(source, path, change_state)
    with pytest.raises(ValueError, match=message):
        jaxsvm.load(path)
