"""Progress output, max_iter, max_time and the convergence history."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from jaxsvm import SVC, SVDD, SVR, NuSVC, NuSVR, OneClassSVM, SupportVectorClustering
from optimality import compute_kkt_violation
from samples import compute_outputs, make_blobs, make_interaction_data

parametrize_models = pytest.mark.parametrize(
    "model",
    [SVC(), SVC(multiclass="ovr"), NuSVC(), SVR(), NuSVR(), OneClassSVM(), SVDD()],
    ids=repr,
)


def test_only_verbose_shows_a_progress_bar(capsys):
    SVC().fit(*make_blobs(class_count=3))
    assert capsys.readouterr() == ("", "")
    SVC(verbose=True).fit(*make_blobs(class_count=3))
    assert "SVC: 100%" in capsys.readouterr().err


@parametrize_models
def test_max_time_gives_a_usable_model_that_resumes(model):
    X, y = make_blobs(9000, 3, 3, separation=1.5)
    model = clone(model).set_params(max_time=0, warm_start=True)
    with pytest.warns(ConvergenceWarning, match="max_time=0"):
        model.fit(X, y)
    assert not model.converged_
    assert np.ptp(compute_outputs(model, X)) > 0
    assert model.set_params(max_time=None).fit(X, y).converged_


def test_history_runs_from_the_initial_to_the_certified_violation():
    model = SVC().fit(*make_blobs(9000, 4, class_count=3, separation=1))
    assert [curve[0].tolist() for curve in model.history_] == [[0, 2]] * 3
    assert [curve[-1, 0] for curve in model.history_] == model.n_iter_.tolist()
    assert max(curve[-1, 1] for curve in model.history_) == model.kkt_violation_


def test_max_time_lowers_the_rank():
    rows, signal, _ = make_interaction_data(4000, 20)
    with pytest.warns(ConvergenceWarning, match="max_time=0") as caught:
        model = SVC(rank=2000, max_time=0).fit(rows, signal > 0)
    assert "rank of only 32" in str(caught[0].message)
    assert not model.converged_
    assert model.score(rows, signal > 0) > 0.6


def test_max_time_stops_cluster_labeling():
    with pytest.warns(ConvergenceWarning) as caught:
        model = SupportVectorClustering(max_time=0).fit(make_interaction_data(3000)[0])
    assert "segments" in str(caught[-1].message)
    assert len(model.labels_) == 3000


def test_after_max_time_a_class_pair_updates_few_variables():
    rows, signal, _ = make_interaction_data(9000, 20)
    labels = np.digitize(signal, np.quantile(signal, np.arange(1, 6) / 6))
    with pytest.warns(ConvergenceWarning, match="max_time=0"):
        model = SVC(max_time=0).fit(rows, labels)
    assert 0 < np.count_nonzero(model.dual_coef_) <= 128 * len(model.intercept_)


@pytest.mark.parametrize("row_count", [200, 5000])
def test_max_iter_gives_a_usable_model_and_an_accurate_certificate(row_count, solver):
    X, y = make_blobs(row_count)
    with pytest.warns(ConvergenceWarning, match="max_iter=5"):
        model = SVC(max_iter=5, solver=solver).fit(X, y)
    assert (model.converged_, model.fit_status_, model.n_iter_) == (False, 1, [5])
    assert model.kkt_violation_ == pytest.approx(compute_kkt_violation(model, X, y), rel=1e-3)
    assert abs(model.dual_coef_.sum()) < 1e-9
    assert 0 < abs(model.dual_coef_).max() <= 1
    # Five iterations update ten arbitrary rows. One iteration per five rows predicts accurately.
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert SVC(max_iter=40, solver=solver).fit(X[:200], y[:200]).score(X, y) > 0.85


def test_an_unreachable_tolerance_ends_with_a_warning(solver):
    X, y = make_blobs(300, separation=1)
    with pytest.warns(ConvergenceWarning, match="precision"):
        model = SVC(tol=1e-300, solver=solver).fit(X, y)
    assert model.kkt_violation_ < 1e-10
