"""Probabilities against scikit-learn's log loss and the uncalibrated model's accuracy."""

import numpy as np
import pytest
import sklearn.svm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets
from sklearn.metrics import log_loss
from sklearn.preprocessing import scale

from jaxsvm import SVC, NuSVC
from public_data import load_dataset
from samples import make_blobs

BALANCED = {"class_weight": "balanced"}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("row_count", "class_count"), [(400, 2), (400, 4), (5000, 2)])
@pytest.mark.parametrize(
    "model",
    [SVC(C=10), NuSVC(nu=0.6), SVC(C=10, loss="squared_hinge"), SVC(C=10, multiclass="ovr")],
    ids=repr,
)
def test_log_loss_is_close_to_libsvms(model, row_count, class_count):
    (X, y), (X_test, y_test) = (
        make_blobs(n, 8, class_count, 0.6, seed) for seed, n in enumerate([row_count, 2000])
    )
    probabilities = model.set_params(probability=True).fit(X, y).predict_proba(X_test)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert_array_equal(model.predict(X_test), probabilities.argmax(axis=1))
    reference = sklearn.svm.SVC(C=10, probability=True, random_state=0).fit(X, y)
    max_ratio = 1.25 if model.multiclass == "ovr" and class_count > 2 else 1.05
    assert log_loss(y_test, probabilities) < max_ratio * log_loss(
        y_test, reference.predict_proba(X_test)
    )


def load_rows(name, request):
    if name == "generated":
        return datasets.make_classification(2000, weights=[0.9], random_state=0)
    if hasattr(datasets, f"load_{name}"):
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    else:
        X, y = load_dataset(name, request.getfixturevalue("data_directory"))[:2]
    rows = np.random.default_rng(0).permutation(len(y))[:3000]
    return scale(X[rows]), y[rows]


# scikit-learn deprecates its own probabilities.
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "rare_class", "options"),
    [
        ("generated", None, {"C": 0.05}),
        ("generated", None, BALANCED),
        ("breast_cancer", None, {}),
        ("breast_cancer", None, {"C": 0.01}),
        ("digits", None, {}),
        ("digits", None, {"C": 0.05}),
        ("digits", 8, BALANCED),
        ("digits", 8, {"class_weight": {8: 10}}),
        ("wine", None, {"C": 0.1}),
        ("spam", 1, {"C": 0.05}),
        ("spam", 1, BALANCED),
        ("a9a", None, {"class_weight": {1: 4}}),
        ("ijcnn1", None, {"C": 0.05}),
        ("ijcnn1", None, BALANCED),
        ("letter", None, {"C": 10}),
        ("usps", None, {"C": 0.1}),
    ],
    ids=str,
)
def test_log_loss_is_within_five_percent_of_scikit_learns(name, rare_class, options, request):
    X, y = load_rows(name, request)
    mask = (y != rare_class) | (np.arange(len(y)) % 7 == 0)
    (X, X_test), (y, y_test) = (np.array_split(each[mask], 2) for each in (X, y))
    models = (each(probability=True, random_state=0, **options) for each in (SVC, sklearn.svm.SVC))
    actual, expected = (log_loss(y_test, each.fit(X, y).predict_proba(X_test)) for each in models)
    assert actual <= 1.05 * expected


@pytest.mark.parametrize("class_size", [2, 3, 5, 10, 25])
@pytest.mark.parametrize(
    "model", [SVC(), SVC(C=10), SVC(multiclass="ovr"), NuSVC(), SVC(loss="squared_hinge")], ids=repr
)
def test_probabilities_lower_accuracy_by_at_most_three_points(model, class_size):
    X, y = datasets.load_digits(return_X_y=True)
    train = np.concatenate([np.flatnonzero(y == label)[:class_size] for label in range(10)])
    uncalibrated, calibrated = (
        model.set_params(probability=each).fit(X[train], y[train]).score(X, y)
        for each in (False, True)
    )
    assert calibrated >= uncalibrated - 0.03


@pytest.mark.parametrize("class_count", [2, 3])
def test_an_infinite_c_agrees_with_a_large_one(class_count):
    X, y = make_blobs(90, class_count=class_count, separation=5)
    hard, soft = (SVC(kernel="linear", C=C, probability=True).fit(X, y) for C in (np.inf, 1e6))
    assert_allclose(hard.predict_proba(X), soft.predict_proba(X), atol=1e-2)


def test_sample_weights_shift_probabilities_and_class_weights_shift_predictions():
    X, y = make_blobs(1000, separation=0.7)
    weighted = SVC(probability=True).fit(X, y, 1 + 3 * y)
    class_weighted = SVC(probability=True, class_weight={1: 4}).fit(X, y)
    assert np.average(weighted.predict_proba(X)[:, 1], weights=1 + 3 * y) == pytest.approx(
        0.8, abs=0.02
    )
    assert class_weighted.predict_proba(X)[:, 1].mean() == pytest.approx(0.5, abs=0.02)
    assert (class_weighted.predict(X) == weighted.predict(X)).mean() > 0.97


def test_labels_are_predicted_by_their_weighted_odds():
    X = make_blobs(600, separation=0)[0]
    Y = X + make_blobs(600, separation=0, seed=1)[0] > 2
    model = SVC(multiclass="ovr", probability=True, **BALANCED).fit(X, Y)
    assert_array_equal(model.predict(X), model.predict_proba(X) > Y.mean(axis=0))


@pytest.mark.parametrize("row_count", [200, 4500])
def test_predictions_follow_probabilities_times_class_weights(row_count, solver):
    X, y = make_blobs(row_count, separation=1)[0], np.arange(row_count) % 10 == 1
    model = SVC(class_weight="balanced", probability=True, solver=solver).fit(X, y)
    probabilities = model.predict_proba(X)
    assert_array_equal(model.predict(X), (probabilities * model.class_weight_).argmax(axis=1))
    assert model.predict(X)[y].mean() > 0.6
    assert probabilities[:, 1].mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("sizes", [(1, 1), (2, 3), (1, 3, 30)], ids=str)
def test_probabilities_for_tiny_classes(sizes, solver):
    y = np.repeat(np.arange(len(sizes)), sizes)
    X = 0.1 * make_blobs(len(y), separation=0)[0] + 3 * y[:, None]
    model = SVC(C=10, probability=True, solver=solver).fit(X, y)
    assert_array_equal(model.predict_proba(X).argmax(axis=1), y)
