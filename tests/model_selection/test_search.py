"""SVCCV and SVRCV against scikit-learn's grid search."""

import tracemalloc

import numpy as np
import pytest
import sklearn.svm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.datasets import make_moons
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, GroupKFold, ShuffleSplit, TimeSeriesSplit

import jaxsvm
from jaxsvm import SVC, SVCCV, SVRCV, kernels
from samples import compute_outputs, make_blobs, make_sequences, make_word_counts

X, Y = make_blobs(150, 3, 3, separation=0.9)
CS, GAMMAS = [10, 0.3], [0.1, 1]
GRID_PARAMETERS = {"Cs": "C", "gammas": "gamma", "kernels": "kernel", "epsilons": "epsilon"}


def assert_matches_grid_search(search, X, y, reference, atol=1e-6, **fit_params):
    """Compare `cv_results_` and the best estimator with those of `GridSearchCV(reference)`."""
    parameters = search.get_params()
    grid = {
        name: parameters[plural_name]
        for plural_name, name in GRID_PARAMETERS.items()
        if parameters.get(plural_name)
    }
    options = {name: parameters[name] for name in ("cv", "scoring", "refit")}
    expected = GridSearchCV(reference, grid, **options).fit(X, y, **fit_params)
    search.set_params(tol=1e-3 if atol > 1e-6 else 1e-9).fit(X, y, **fit_params)
    assert search.cv_results_["params"] == expected.cv_results_["params"]
    for name, column in expected.cv_results_.items():
        if name.startswith("mean_test"):
            assert_allclose(search.cv_results_[name], column, atol=atol, err_msg=name)
    assert_allclose(search.best_score_, expected.best_score_, atol=atol)
    reference_model = expected.best_estimator_.set_params(**search.best_params_)
    reference_model.fit(X, y, fit_params.get("sample_weight"))
    assert_allclose(
        compute_outputs(search.best_estimator_, X), compute_outputs(reference_model, X), atol=2e-2
    )


@pytest.mark.parametrize(
    "cv", [4, ShuffleSplit(3, train_size=0.5, random_state=0), TimeSeriesSplit(3)]
)
@pytest.mark.parametrize("container", [np.asarray, csr_array])
def test_classification_with_any_splitter(cv, container):
    assert_matches_grid_search(
        SVCCV(Cs=CS, gammas=GAMMAS, cv=cv), container(X), Y, sklearn.svm.SVC(tol=1e-9)
    )


def test_weights_groups_and_several_scores():
    options = {"class_weight": "balanced"}
    scoring = {"f1": "f1", "auc": "roc_auc"}
    search = SVCCV(Cs=CS, gammas=GAMMAS, cv=GroupKFold(3), scoring=scoring, refit="auc", **options)
    fit_params = {"groups": np.arange(150) // 10, "sample_weight": np.arange(150) % 4}
    assert_matches_grid_search(search, X, Y == 0, SVC(**options), **fit_params)


def test_regression():
    search = SVRCV(Cs=CS, gammas=GAMMAS, epsilons=[0.1, 5], cv=3)
    assert_matches_grid_search(search, X, 10 * np.sin(X[:, 0]) + 50, sklearn.svm.SVR(tol=1e-9))


@pytest.mark.parametrize(
    ("rows", "y", "options"),
    [
        (X, Y, {"kernels": ["linear", kernels.Polynomial(2), kernels.RBF(0.2) + 1, rbf_kernel]}),
        (*make_sequences(40), {"kernels": [kernels.Spectrum(2), kernels.WeightedDegree()]}),
        (*make_word_counts(100, 5000), {"gammas": [0.01, 0.1]}),
        (rbf_kernel(X), Y, {"kernel": "precomputed"}),
        (X, Y, {"multiclass": "ovr", "kernel": "laplacian", "gammas": GAMMAS}),
        (X, 1 * (X > 1), {"multiclass": "ovr", "gammas": GAMMAS}),
        (np.repeat(X[:50], 3, 0), Y, {"gammas": GAMMAS}),
    ],
    ids=["kernels", "strings", "sparse", "precomputed", "ovr", "multi-label", "duplicates"],
)
def test_every_input_type(rows, y, options):
    reference_model = SVC(
        **{name: value for name, value in options.items() if name not in GRID_PARAMETERS}
    )
    assert_matches_grid_search(SVCCV(Cs=CS, cv=3, **options), rows, y, reference_model)


def test_scorers_that_need_a_fitted_estimator():
    def score_sparsity(model, X, y):
        return model.score(X[::2], y[::2]) - len(model.support_) / 100

    assert_matches_grid_search(SVCCV(Cs=CS, gammas=[1], cv=3, scoring=score_sparsity), X, Y, SVC())
    search = SVCCV(Cs=CS, gammas=[1], cv=3, scoring="neg_log_loss", probability=True)
    assert_matches_grid_search(search, X, Y, SVC(probability=True))


@pytest.mark.parametrize("cache_size", [None, 4])
def test_large_problems_with_and_without_memory_for_the_full_matrix(cache_size):
    A, y = make_blobs(2600, 4, separation=0.7)
    options = {"Cs": CS, "gammas": [0.2], "cv": 3, "cache_size": cache_size}
    assert_matches_grid_search(SVCCV(**options), A, y, sklearn.svm.SVC(), 0.002)
    assert_matches_grid_search(
        SVRCV(epsilons=[0.1], **options), A, np.sin(A[:, 0]) + y, sklearn.svm.SVR(), 0.002
    )


def test_peak_memory_follows_cache_size():
    A, y = make_blobs(8000, 4, separation=3)
    search = SVCCV(Cs=[1], gammas=[0.2], cv=3, cache_size=20).fit(A, y)
    tracemalloc.start()
    search.fit(A, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The matrix would take 256 MB.
    assert peak_bytes < 50e6


def test_a_search_shows_progress_and_survives_a_round_trip(tmp_path, capsys):
    search = SVCCV(Cs=CS, verbose=True).fit(X, Y)
    assert "100%" in capsys.readouterr().err
    jaxsvm.save(search, tmp_path / "search")
    loaded = jaxsvm.load(tmp_path / "search")
    assert loaded.cv_results_["params"] == search.cv_results_["params"]
    assert_array_equal(loaded.predict(X), search.predict(X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"Cs": [1, -1]}, "Cs must"),
        ({"Cs": []}, "Cs must"),
        ({"kernel": "linear", "gammas": [1]}, "gammas needs"),
        ({"scoring": ["accuracy", "f1_macro"]}, "refit must"),
        ({"cv": []}, "at least one split"),
    ],
)
def test_an_invalid_parameter_is_reported_and_keeps_the_last_fit(options, message):
    search = SVCCV(Cs=[1], cv=2).fit(X, Y)
    with pytest.raises(ValueError, match=message):
        search.set_params(**options).fit(X, Y)
    assert search.best_params_["C"] == 1


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"probability": True}], ids=str)
def test_search_scores_match_separate_fits(options):
    X, y = make_moons(1500, noise=0.3, random_state=0)
    Cs = [1, 1e6] if "dtype" in options else [0.001, 1]
    search = SVCCV(Cs=Cs, gammas=[1.0], cv=3, refit=False, **options).fit(X, y)
    expected = GridSearchCV(SVC(gamma=1.0, **options), {"C": Cs}, cv=3, refit=False).fit(X, y)
    assert_allclose(
        *(each.cv_results_["mean_test_score"] for each in (search, expected)), atol=1e-3
    )
