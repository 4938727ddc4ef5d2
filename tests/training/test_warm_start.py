"""Warm starts from an earlier fit."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from jaxsvm import SVC, SVDD, SVR, NuSVC, NuSVR, OneClassSVM
from samples import compute_outputs, make_blobs

parametrize_models = pytest.mark.parametrize(
    "model",
    [SVC(), SVC(multiclass="ovr"), NuSVC(), SVR(), NuSVR(), OneClassSVM(), SVDD()],
    ids=repr,
)


@parametrize_models
def test_a_warm_start_at_the_optimum_takes_few_iterations(model, solver):
    X, y = make_blobs(300, 3, 3, separation=1)
    model = clone(model).set_params(warm_start=True, solver=solver).fit(X, y)
    expected, cold_iteration_count = compute_outputs(model, X), np.sum(model.n_iter_)
    assert np.sum(model.fit(X, y).n_iter_) <= cold_iteration_count / 10
    assert_allclose(compute_outputs(model, X), expected, atol=1e-3)


@pytest.mark.parametrize("C", [0.8, 1.25])
@pytest.mark.parametrize("estimator", [SVC, SVR, NuSVR])
def test_a_warm_start_after_changing_c_matches_a_cold_start(estimator, C):
    X, y = make_blobs(600, 3, separation=1)
    cold = estimator(C=C).fit(X, y)
    warm = estimator(warm_start=True).fit(X, y).set_params(C=C).fit(X, y)
    assert_allclose(compute_outputs(warm, X), compute_outputs(cold, X), atol=1e-6)
    assert warm.n_iter_ < 1.1 * cold.n_iter_


@parametrize_models
@pytest.mark.parametrize("row_count", [90, 120])
def test_a_warm_start_from_other_data_matches_a_cold_start(model, row_count):
    X, y = make_blobs(120, 3, 3, separation=1, seed=1)
    warm = clone(model).set_params(warm_start=True).fit(*make_blobs(row_count, 3, 3)).fit(X, 2 - y)
    assert_allclose(
        compute_outputs(warm, X), compute_outputs(clone(model).fit(X, 2 - y), X), atol=1e-6
    )
