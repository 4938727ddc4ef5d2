"""Invariants of every fit, on seeded data."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.base import clone

from jaxsvm import SVC, SVDD, SVR, NuSVC, NuSVR, OneClassSVM
from samples import compute_outputs, make_blobs, seeds, solvers

parametrize_models = pytest.mark.parametrize(
    "model",
    [
        SVC(gamma=0.5),
        SVC(gamma=0.5, loss="squared_hinge", multiclass="ovr"),
        NuSVC(gamma=0.5, nu=0.4),
        SVR(gamma=0.5),
        NuSVR(gamma=0.5),
        OneClassSVM(gamma=0.5),
        SVDD(gamma=0.5),
    ],
    ids=repr,
)
limit_examples = settings(max_examples=6)


def make_data(seed):
    return make_blobs(90, 3, 3, 1, seed)


@parametrize_models
@limit_examples
@given(seed=seeds, solver=solvers)
def test_fits_are_invariant_to_row_order(model, seed, solver):
    (X, y), model = make_data(seed), clone(model).set_params(solver=solver)
    order = np.random.default_rng(seed).permutation(len(X))
    assert_allclose(
        compute_outputs(model.fit(X[order], y[order]), X),
        compute_outputs(model.fit(X, y), X),
        atol=1e-9,
    )


@parametrize_models
@limit_examples
@given(seed=seeds, solver=solvers)
def test_weights_equal_repeated_rows(model, seed, solver):
    (X, y), model = make_data(seed), clone(model).set_params(solver=solver, gamma="scale")
    counts = np.random.default_rng(seed).integers(0, 4, len(X))
    repeated = compute_outputs(model.fit(X.repeat(counts, axis=0), y.repeat(counts)), X)
    tolerance = 1e-7 if solver == "smo" else 1e-2
    assert_allclose(compute_outputs(model.fit(X, y, counts), X), repeated, atol=tolerance)


@parametrize_models
@limit_examples
@given(seed=seeds, solver=solvers, shift=st.sampled_from([-1e3, 1e6]))
def test_rbf_is_invariant_to_translation(model, seed, solver, shift):
    (X, y), model = make_data(seed), clone(model).set_params(solver=solver)
    actual = compute_outputs(model.fit(X + shift, y), X + shift)
    assert_allclose(
        actual, compute_outputs(model.fit(X, y), X), atol=1e-6 if solver == "smo" else 1e-2
    )


@parametrize_models
@limit_examples
@given(seed=seeds)
def test_the_two_solvers_agree(model, seed):
    X, y = make_data(seed)
    expected = clone(model).set_params(solver="smo").fit(X, y)
    actual = clone(model).set_params(solver="projected_gradient", tol=1e-5).fit(X, y)
    assert_allclose(compute_outputs(actual, X), compute_outputs(expected, X), atol=1e-3)
