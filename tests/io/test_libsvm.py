"""LIBSVM model files: both directions of exchange, corner cases and corrupted files."""

import re

import numpy as np
import pytest
from libsvm import svm, svmutil
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_iris

import jaxsvm
from jaxsvm import SVC, SVDD, SVR, NuSVC, NuSVR, OneClassSVM
from samples import compute_outputs, make_blobs, make_word_counts

X, Y = make_blobs(80, 3, 4, separation=1)
X_test = make_blobs(300, 3, 4, separation=1, seed=1)[0]
KERNELS = ["linear", "poly", "rbf", "sigmoid", "precomputed"]
IRIS_X, IRIS_Y = load_iris(return_X_y=True)
HEADER = "svm_type c_svc\nkernel_type linear\n"


def to_libsvm_rows(rows, kernel):
    if kernel != "precomputed":
        return rows.tolist()
    return [dict(enumerate([index, *row])) for index, row in enumerate(rows.tolist(), 1)]


def assert_libsvm_agrees(model, model_path, rows):
    libsvm_model, inputs = (
        svmutil.svm_load_model(str(model_path)),
        to_libsvm_rows(rows, model.kernel),
    )
    if hasattr(model, "predict_proba"):
        probabilities = np.array(svmutil.svm_predict([], inputs, libsvm_model, "-q -b 1")[2])
        # LIBSVM couples iteratively, to a tolerance of 0.005 / class count.
        assert_allclose(
            model.predict_proba(rows),
            probabilities[:, np.argsort(libsvm_model.get_labels())],
            atol=1e-2,
        )
    else:
        # svmutil.svm_predict overruns its buffer on a nu-classifier with several classes.
        nodes = (
            svm.gen_svm_nodearray(row, isKernel=model.kernel == "precomputed")[0] for row in inputs
        )
        labels = [svm.libsvm.svm_predict(libsvm_model, row) for row in nodes]
        assert_allclose(model.predict(rows), labels, atol=1e-9)


def make_libsvm_data(kernel, class_count):
    # Labels first appear out of order, and the last column is always zero.
    y = np.array([3, -1, 7, 0])[Y % class_count]
    X_train = np.c_[X, np.zeros(len(X))]
    return (
        (X @ X.T, y, X_test @ X.T)
        if kernel == "precomputed"
        else (X_train, y, np.c_[X_test, X_test[:, 0]])
    )


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "model", [SVC(), SVC(probability=True), NuSVC(nu=0.95), OneClassSVM(), SVR(), NuSVR()], ids=repr
)
def test_libsvm_predicts_with_saved_models(model, kernel, class_count, model_path):
    X_train, y, X_query = make_libsvm_data(kernel, class_count)
    model = clone(model).set_params(kernel=kernel, gamma=0.05, coef0=0.1).fit(X_train, y)
    jaxsvm.save_libsvm_model(model, model_path)
    assert_libsvm_agrees(model, model_path, X_query)
    assert_allclose(
        compute_outputs(jaxsvm.load_libsvm_model(model_path), X_query),
        compute_outputs(model, X_query),
        atol=1e-9,
    )


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("options", ["-s 0", "-s 0 -b 1", "-s 1 -n 0.95", "-s 2", "-s 3", "-s 4"])
def test_loaded_models_predict_as_libsvm_does(options, kernel, class_count, model_path):
    X_train, y, X_query = make_libsvm_data(kernel, class_count)
    problem = svmutil.svm_problem(
        y.tolist(), to_libsvm_rows(X_train, kernel), kernel == "precomputed"
    )
    trained = svmutil.svm_train(problem, f"-q -g 0.05 -t {KERNELS.index(kernel)} {options}")
    svmutil.svm_save_model(str(model_path), trained)
    model = jaxsvm.load_libsvm_model(model_path)
    assert_libsvm_agrees(model, model_path, X_query)
    jaxsvm.save(model, model_path.with_suffix(".own"))
    assert_array_equal(
        jaxsvm.load(model_path.with_suffix(".own")).predict(X_query), model.predict(X_query)
    )


def test_a_libsvm_model_with_no_support_vectors(model_path):
    model = SVR(epsilon=9).fit(X, Y)
    jaxsvm.save_libsvm_model(model, model_path)
    assert_array_equal(jaxsvm.load_libsvm_model(model_path).predict(X_test), model.predict(X_test))


def test_a_libsvm_file_saved_on_windows(model_path):
    model = SVC().fit(X, Y)
    jaxsvm.save_libsvm_model(model, model_path)
    model_path.write_text(model_path.read_text() + "\n", "utf-8-sig", newline="\r\n")
    assert_array_equal(jaxsvm.load_libsvm_model(model_path).predict(X_test), model.predict(X_test))


@pytest.mark.parametrize(
    ("corrupt_text", "message"),
    [
        (lambda text: "", "no line 'SV'"),
        (lambda text: text[: len(text) // 2], "total_sv"),
        (lambda text: text.replace("gamma", "width"), "no line 'gamma'"),
        (lambda text: text.replace("rho ", "rho 1 "), "line 6"),
        (lambda text: text.replace(" 2:", " 2;", 1), "line 10"),
        (lambda text: text.replace("rbf", "wavelet"), "unknown"),
    ],
)
def test_corrupted_files_are_rejected(corrupt_text, message, model_path):
    jaxsvm.save_libsvm_model(SVC().fit(X, Y), model_path)
    model_path.write_text(corrupt_text(model_path.read_text()))
    with pytest.raises(ValueError, match=message):
        jaxsvm.load_libsvm_model(model_path)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (SVDD(), Y, "no counterpart"),
        (SVC(kernel="laplacian"), Y, "lacks"),
        (SVC(multiclass="ovr"), Y, "one-vs-one"),
        (SVC(), Y.astype(str), "integers"),
    ],
)
def test_models_that_the_format_cannot_represent_are_rejected(model, y, message, model_path):
    with pytest.raises(ValueError, match=message):
        jaxsvm.save_libsvm_model(model.fit(X, y), model_path)
    assert not model_path.exists()


def predict_with_libsvm(path, rows, first_index=1):
    model = svmutil.svm_load_model(str(path))
    nodes = (svm.gen_svm_nodearray(dict(enumerate(row, first_index)))[0] for row in rows.tolist())
    return [svm.libsvm.svm_predict(model, row) for row in nodes]


def assert_round_trips_agree(path, rows, first_index=1):
    expected, model = predict_with_libsvm(path, rows, first_index), jaxsvm.load_libsvm_model(path)
    assert_array_equal(model.predict(rows), expected)
    jaxsvm.save(model, path)
    jaxsvm.save_libsvm_model(model := jaxsvm.load(path), path)
    assert_array_equal(model.predict(rows), expected)
    assert_array_equal(jaxsvm.load_libsvm_model(path).predict(rows), expected)
    assert_array_equal(predict_with_libsvm(path, rows, first_index), expected)


def train_with_libsvm(path, labels, options="", first_index=1):
    rows = [dict(enumerate(row, first_index)) for row in IRIS_X.tolist()]
    svmutil.svm_save_model(str(path), svmutil.svm_train(labels.tolist(), rows, f"-q {options}"))


def test_a_model_with_feature_index_zero(tmp_path):
    train_with_libsvm(tmp_path / "model", IRIS_Y, first_index=0)
    assert_round_trips_agree(tmp_path / "model", IRIS_X, first_index=0)


@pytest.mark.parametrize(
    "body",
    [
        "nr_class 2\ntotal_sv 2\nrho 0\nlabel 1 -1\nnr_sv 1 1\nSV\n1 1:1 \n-1 1:-1 \n",
        "nr_class 2\ntotal_sv 2\nrho 0\nlabel -1 1\nnr_sv 1 1\nSV\n1 1:1 \n-1 1:-1 \n",
        "nr_class 3\ntotal_sv 3\nrho -1 1 -1\nlabel 3 1 2\nnr_sv 1 1 1\nSV\n"
        "1 1 1:1 \n-1 1 2:1 \n-1 -1 1:-1 \n",
    ],
    ids=["1 -1", "-1 1", "3 1 2"],
)
def test_ties_are_broken_as_in_libsvm(body, tmp_path):
    (tmp_path / "model").write_text(HEADER + body)
    assert_round_trips_agree(tmp_path / "model", np.mgrid[-2:2.5:0.5, -2:2.5:0.5].reshape(2, -1).T)


@pytest.mark.parametrize("options", ["-w1 0", "-w0 0 -w2 0"])
def test_a_class_with_zero_weight_has_an_infinite_rho(options, tmp_path):
    train_with_libsvm(tmp_path / "model", IRIS_Y, options)
    assert re.search("inf|nan", (tmp_path / "model").read_text())
    assert_round_trips_agree(tmp_path / "model", IRIS_X)


def test_a_model_of_one_class(tmp_path):
    train_with_libsvm(tmp_path / "model", np.full(len(IRIS_X), 7))
    assert_round_trips_agree(tmp_path / "model", IRIS_X)


@pytest.mark.parametrize("removed_byte_count", [2, 3, 7])
def test_a_file_truncated_inside_its_last_line_is_rejected(removed_byte_count, tmp_path):
    train_with_libsvm(path := tmp_path / "model", IRIS_Y)
    path.write_bytes(path.read_bytes()[:-removed_byte_count])
    with pytest.raises(ValueError, match=r"line,? \d+"):
        jaxsvm.load_libsvm_model(path)


@pytest.mark.parametrize("serial", ["0", "-3", "1.5"])
def test_an_invalid_serial_number_is_rejected(serial, tmp_path):
    jaxsvm.save_libsvm_model(
        jaxsvm.SVC(kernel="precomputed").fit(IRIS_X @ IRIS_X.T, IRIS_Y), path := tmp_path / "m"
    )
    path.write_text(re.sub(r" 0:\d+", f" 0:{serial}", path.read_text(), count=1))
    with pytest.raises(ValueError, match="serial number"):
        jaxsvm.load_libsvm_model(path)


def test_wide_sparse_models_survive_a_round_trip(tmp_path):
    X, y = make_word_counts(80, 1_000_000)
    model = SVC(gamma=0.02).fit(X, y)
    jaxsvm.save_libsvm_model(model, tmp_path / "model")
    loaded = jaxsvm.load_libsvm_model(tmp_path / "model")
    assert sparse.issparse(loaded.support_vectors_)
    assert_allclose(compute_outputs(loaded, X), compute_outputs(model, X), atol=1e-9)
