"""The parameters, metadata routing and fitted attributes of SVCCV and SVRCV."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.feature_selection import RFE
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxsvm import SVC, SVCCV, SVR, SVRCV
from samples import make_interaction_data

X, SIGNAL, _ = make_interaction_data(150)
Y = SIGNAL > 0


def test_a_search_accepts_grid_search_parameters():
    options = {"scoring": "f1", "refit": "f1", "cv": 3, "return_train_score": True}
    search = SVCCV(Cs=3, kernels=["rbf", "linear"], gammas=[0.1, 1], tol=1e-6, **options).fit(X, Y)
    grid = {"C": [1e-4, 1, 1e4], "kernel": ["rbf", "linear"], "gamma": [0.1, 1]}
    expected = GridSearchCV(SVC(), grid, **options).fit(X, Y)
    assert search.cv_results_["params"] == expected.cv_results_["params"]
    for name in ("mean_test_score", "split1_train_score", "std_train_score", "rank_test_score"):
        assert_allclose(search.cv_results_[name], expected.cv_results_[name], err_msg=name)
    assert SVCCV(Cs=[1, 2], gamma=1, cv=2, refit=lambda results: 1).fit(X, Y).C_ == 2


@pytest.mark.parametrize(
    "options",
    [{"loss": "squared_hinge"}, {"rank": 10}, {"max_time": 600, "solver": "smo"}],
    ids=str,
)
def test_a_search_accepts_every_parameter_of_its_estimator(options):
    assert SVC().get_params().keys() <= SVCCV().get_params().keys()
    assert SVR().get_params().keys() <= SVRCV().get_params().keys()
    search = SVCCV(Cs=[0.1, 10], gamma=0.2, cv=3, **options).fit(X, Y)
    expected = GridSearchCV(SVC(gamma=0.2, **options), {"C": [0.1, 10]}, cv=3).fit(X, Y)
    assert_allclose(search.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])
    assert_array_equal(search.predict(X), expected.predict(X))


def test_groups_are_routed_to_the_splitter():
    groups, search = np.arange(150) // 10, SVCCV(Cs=[1, 10], gammas=[0.2], cv=GroupKFold(3))
    expected = clone(search).fit(StandardScaler().fit_transform(X), Y, groups=groups).best_score_
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), search)
        assert pipeline.fit(X, Y, groups=groups)[-1].best_score_ == expected
        scores = cross_validate(search, X, Y, cv=GroupKFold(2), params={"groups": groups})
        assert scores["test_score"].min() > 0.6
        search.set_params(cv=GroupKFold(3).set_split_request(groups="patients"))
        assert pipeline.fit(X, Y, patients=groups)[-1].best_score_ == expected


def test_a_search_has_the_attributes_of_its_best_model():
    selector = RFE(SVCCV(kernel="linear", Cs=[0.1, 1], cv=3), n_features_to_select=1).fit(X, Y)
    search = selector.estimator_
    assert selector.support_[2]
    assert (search.C_, search.converged_) == (search.best_params_["C"], True)
    assert_array_equal(search.support_, search.best_estimator_.support_)
    assert not hasattr(search.set_params(refit=False).fit(X, Y), "coef_")
