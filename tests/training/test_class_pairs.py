"""One-vs-one fits with many, small or unequal classes."""

import sys
from itertools import combinations

import jax
import numpy as np
import pytest
import sklearn.svm
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from sklearn.base import clone

from jaxsvm import SVC, NuSVC
from optimality import compute_kkt_violation
from samples import make_blobs, make_classes, make_interaction_data


@pytest.mark.parametrize("model", [SVC(C=3), NuSVC(nu=0.2)], ids=repr)
@pytest.mark.parametrize(
    "sizes",
    [[3] * 30, [20] * 12, [70] * 40, [700, 600, 500, 300, 200]],
    ids=lambda sizes: str(sizes[0]),
)
def test_a_multiclass_fit_matches_separate_binary_fits(model, sizes):
    X, y = make_classes(sizes)
    model = clone(model).set_params(decision_function_shape="ovo").fit(X, y)
    use_smo = model.solver_ == "smo"
    assert compute_kkt_violation(model, X, y) <= (1e-9 if use_smo else model.tol)
    binary = clone(model).set_params(gamma=model.gamma_, solver=model.solver_)
    actual = model.decision_function(X[::7])
    for index, pair in enumerate(combinations(range(len(sizes)), 2)):
        mask = np.isin(y, pair)
        binary.fit(X[mask], y[mask])
        # A one-vs-one column is positive for its first class, a binary model for its second.
        expected = -binary.decision_function(X[::7])
        assert_allclose(actual[:, index], expected, atol=1e-7 if use_smo else 5e-3)
        assert_allclose(model.margin_[index], binary.margin_, rtol=2e-3)
    assert 0 <= model.duality_gap_ * model.margin_.min() ** 2 < (1e-9 if use_smo else 1e-2)


def test_ill_conditioned_pairs_are_optimal_and_have_a_consistent_history():
    X, y = make_blobs(450, 2, class_count=3, separation=0.5)
    model = SVC(C=1e5, gamma=0.05).fit(X, y)
    assert compute_kkt_violation(model, X, y) <= 1e-6
    for curve, iteration_count in zip(model.history_, model.n_iter_, strict=True):
        assert (np.diff(curve[:, 0]) > 0).all()
        assert curve[-1, 0] == iteration_count


@pytest.mark.parametrize("container", [np.asarray, csr_array])
def test_very_unequal_class_sizes_are_optimal(container):
    X, y = make_classes([5200, 300, *[12] * 12])
    assert compute_kkt_violation(SVC().fit(container(X), y), X, y) <= 1e-3


def test_tiny_ill_conditioned_pairs_are_optimal():
    X, y = make_classes([6] * 24, feature_count=1)
    assert compute_kkt_violation(SVC(C=1e7, gamma=0.01).fit(X, y), X, y) <= 1e-3


def test_many_small_sizes_compile_few_programs():
    X, y = make_blobs(330, 4, class_count=3, separation=1)
    compilations = []

    def record_compilation(event, _, **__):
        compilations.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        for row_count in range(30, 330):
            SVC().fit(X[:row_count], y[:row_count]).predict(X[:row_count])
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    assert len(compilations) <= 3


@pytest.mark.parametrize(
    "model",
    [
        SVC(),
        NuSVC(),
        SVC(C=np.inf),
        SVC(loss="squared_hinge"),
        SVC(probability=True, max_iter=1000),
    ],
    ids=repr,
)
def test_many_small_classes_need_few_python_calls_per_pair(model):
    rows, labels, calls = make_interaction_data(400)[0], np.arange(400) // 2, []
    model.fit(rows, labels)
    sys.setprofile(lambda *_: calls.append(None))
    try:
        model.fit(rows, labels)
    finally:
        sys.setprofile(None)
    assert len(calls) < 5 * len(model.intercept_)
    assert model.converged_
    if not model.probability and getattr(model, "loss", "hinge") == "hinge":
        reference = getattr(sklearn.svm, type(model).__name__)(tol=1e-9)
        reference.set_params(**{"C": model.C} if isinstance(model, SVC) else {}).fit(rows, labels)
        assert_allclose(
            model.dual_coef_.sum(axis=0), reference.dual_coef_.sum(axis=0), rtol=1e-3, atol=1e-3
        )
