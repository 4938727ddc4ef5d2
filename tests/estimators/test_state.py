"""Fitted state: pickling, copying, editing and subclassing."""

import copy
import pickle

import joblib
import numpy as np
import pytest
import skops.io
from numpy.testing import assert_array_equal
from sklearn.metrics.pairwise import rbf_kernel

import jaxsvm
from jaxsvm import SVC, SVCCV, SVR, NuSVR, OneClassSVM
from reference import compute_rbf
from samples import compute_outputs, make_blobs, make_interaction_data


def test_skops_saves_a_multiclass_model():
    X, signal, _ = make_interaction_data(150)
    model = SVC(probability=True).fit(X, np.digitize(signal, [-1, 1]))
    expected, content = model.predict_proba(X), skops.io.dumps(model)
    loaded = skops.io.loads(content, trusted=skops.io.get_untrusted_types(data=content))
    assert_array_equal(loaded.predict_proba(X), expected)


@pytest.mark.parametrize("kernel", ["rbf", "poly", rbf_kernel])
def test_changing_inputs_or_parameters_does_not_change_predictions(kernel, solver):
    X, y = make_blobs()
    X_test, model = X.copy(), SVC(kernel=kernel, solver=solver).fit(X, y)
    expected = compute_outputs(model, X_test)
    X[:] = 0
    model.set_params(kernel="sigmoid", gamma=9, degree=1, multiclass="ovr")
    assert_array_equal(compute_outputs(model, X_test), expected)


def test_pickle_keeps_predictions(solver):
    X, y = make_blobs(700, class_count=3)
    model = SVC(solver=solver).fit(X, y)
    copy = pickle.loads(pickle.dumps(model))
    assert_array_equal(copy.decision_function(X), model.decision_function(X))


@pytest.mark.parametrize("name", ["intercept_", "dual_coef_", "support_vectors_"])
@pytest.mark.parametrize("in_place", [True, False])
def test_editing_a_fitted_attribute_takes_effect_everywhere_or_is_rejected(
    name, in_place, tmp_path
):
    X, signal, _ = make_interaction_data(100)
    model = pickle.loads(pickle.dumps(SVC().fit(X, signal > 0)))
    before = model.decision_function(X)
    if in_place and name != "intercept_":
        with pytest.raises(ValueError, match="read-only"):
            getattr(model, name)[:] += 1
        return
    setattr(model, name, np.add(value := getattr(model, name), 1, out=value if in_place else None))
    jaxsvm.save(model, tmp_path / "model")
    assert abs(model.decision_function(X) - before).max() > 0.5
    for each in (
        jaxsvm.load(tmp_path / "model"),
        pickle.loads(pickle.dumps(model)),
        copy.copy(model),
    ):
        assert_array_equal(each.decision_function(X), model.decision_function(X))


@pytest.mark.parametrize("parent", [SVC, NuSVR, OneClassSVM, SVCCV, jaxsvm.SupportVectorClustering])
def test_a_subclass_keeps_its_own_state(parent):
    class RowCountingEstimator(parent):
        def fit(self, X, y):
            self.row_count_ = len(X)
            return super().fit(X, y)

    X, signal, _ = make_interaction_data(60)
    assert RowCountingEstimator().fit(X, signal > 0).row_count_ == 60


@pytest.mark.parametrize(
    "model", [SVC(), SVC(kernel="linear"), SVR(rank=20), SVC(kernel=compute_rbf)], ids=range(4)
)
def test_predict_leaves_the_pickle_unchanged(model):
    X, signal, _ = make_interaction_data(2100)
    before = joblib.hash(model.fit(X, np.digitize(signal, [-1, 1])))
    model.predict(X), model.predict(X[:1])
    assert joblib.hash(model) == before
