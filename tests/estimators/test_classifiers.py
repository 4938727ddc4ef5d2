"""Classifiers: fitted attributes, multiclass schemes and multi-label targets."""

import numpy as np
import pytest
import sklearn.svm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.datasets import make_multilabel_classification
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.multiclass import OneVsRestClassifier

from jaxsvm import SVC, kernels
from optimality import compute_kkt_violation
from samples import make_blobs, make_wide_blobs


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_multi_label_matches_one_fit_per_label(class_weight, solver):
    X, Y = make_multilabel_classification(120, random_state=0)
    X, Y = np.r_[X, X[:9]], np.r_[Y, Y[:9]]
    options = {"class_weight": class_weight, "tol": 1e-6}
    actual = SVC(multiclass="ovr", solver=solver, **options).fit(X, csr_array(Y))
    expected = OneVsRestClassifier(sklearn.svm.SVC(**options)).fit(X, Y)
    assert_allclose(actual.decision_function(X), expected.decision_function(X), atol=1e-4)
    assert_array_equal(actual.predict(X), expected.predict(X))


def test_constant_label_columns_give_constant_predictions():
    X, y = make_blobs(separation=6)
    Y = np.c_[y, 0 * y, 0 * y + 1]
    model = SVC(multiclass="ovr", probability=True).fit(X, Y)
    assert_array_equal(model.predict(X), Y)
    assert_array_equal(model.predict_proba(X).round(), Y)


@pytest.mark.parametrize(
    "data", [make_blobs(150, class_count=3), make_wide_blobs(3000, 200, 3)], ids=["small", "cached"]
)
def test_one_vs_rest_matches_scikit_learn(data):
    actual, expected = SVC(multiclass="ovr"), OneVsRestClassifier(sklearn.svm.SVC(tol=1e-5))
    values = [model.fit(*data).decision_function(data[0]) for model in (actual, expected)]
    assert_allclose(*values, atol=1e-2)
    assert_array_equal(actual.predict(data[0]), values[0].argmax(axis=1))


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf"])
def test_attributes_match_scikit_learn(kernel, class_count):
    X, y = make_blobs(120, 5, class_count, separation=0.7)
    options = {"kernel": kernel, "coef0": 1, "class_weight": {0: 2}, "tol": 1e-8}
    actual, expected = SVC(**options).fit(X, y), sklearn.svm.SVC(**options).fit(X, y)
    for name in ("support_", "n_support_", "support_vectors_", "classes_", "class_weight_"):
        assert_array_equal(getattr(actual, name), getattr(expected, name), strict=True)
    # LIBSVM stores its kernel values in float32.
    for name in ["dual_coef_", "intercept_"] + ["coef_"] * (kernel == "linear"):
        assert_allclose(getattr(actual, name), getattr(expected, name), atol=2e-3)
    assert hasattr(actual, "coef_") == (kernel == "linear")
    assert (actual.n_iter_.shape, actual.shape_fit_) == (
        expected.n_iter_.shape,
        expected.shape_fit_,
    )

    X_test = make_blobs(200, 5, class_count, separation=0.7, seed=1)[0]
    for shape, break_ties in (("ovo", False), ("ovr", False), ("ovr", True)):
        for model in (actual, expected):
            model.set_params(decision_function_shape=shape, break_ties=break_ties)
        assert_allclose(
            actual.decision_function(X_test), expected.decision_function(X_test), atol=2e-3
        )
        assert_array_equal(actual.predict(X_test), expected.predict(X_test))


@pytest.mark.parametrize("kernel", ["laplacian", kernels.RBF(0.3) + 0.5 * kernels.Polynomial(2)])
def test_kernels_that_scikit_learn_lacks_are_optimal(kernel, solver):
    X, y = make_blobs(200, 3, separation=1)
    model = SVC(kernel=kernel, solver=solver).fit(X, y)
    function = None if isinstance(kernel, str) else kernel.block
    assert compute_kkt_violation(model, X, y, kernel=function) <= 1e-3


def test_the_duality_gap_is_primal_minus_dual(solver):
    X, y = make_blobs(300, 3, separation=1)
    model = SVC(C=3, solver=solver).fit(X, y)
    beta = model.dual_coef_[0]
    norm = beta @ rbf_kernel(model.support_vectors_, gamma=model.gamma_) @ beta
    slacks = np.maximum(1 - (2 * y - 1) * model.decision_function(X), 0)
    gap = (norm / 2 + 3 * slacks.sum()) - (abs(beta).sum() - norm / 2)
    use_smo = solver == "smo"
    assert model.converged_ is True
    assert model.solver_ == solver
    assert model.duality_gap_ == pytest.approx(gap, abs=1e-9 if use_smo else 1e-3)
    assert model.margin_ == pytest.approx(norm**-0.5, rel=1e-5)
    assert model.kkt_violation_ <= (1e-9 if use_smo else 1e-3)
    assert model.kkt_violation_ == pytest.approx(compute_kkt_violation(model, X, y), abs=5e-5)
