"""scikit-learn's contract: its estimator checks, its own SVM tests, and its meta-estimators."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import sklearn.svm
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxsvm
from jaxsvm import SVC, SVDD, SVR, NuSVC, NuSVR, OneClassSVM, SupportVectorClustering
from samples import make_blobs

INFEASIBLE_NU = dict.fromkeys(
    [
        "check_sample_weight_equivalence_on_dense_data",
        "check_sample_weight_equivalence_on_sparse_data",
        "check_class_weight_classifiers",
    ],
    "its data makes nu=0.5 infeasible",
)


@parametrize_with_checks(
    [
        *(cls() for cls in (SVC, NuSVC, SVR, NuSVR, OneClassSVM, SVDD, SupportVectorClustering)),
        SVC(probability=True),
        *(cls(Cs=[1, 10], gammas=["scale"], cv=2) for cls in (jaxsvm.SVCCV, jaxsvm.SVRCV)),
        SVC(multiclass="ovr", loss="squared_hinge"),
    ],
    expected_failed_checks=lambda model: INFEASIBLE_NU if isinstance(model, NuSVC) else {},
    xfail_strict=True,
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_scikit_learns_own_svm_tests(tmp_path):
    upstream = Path(sklearn.svm.__file__).parent / "tests"
    paths = os.pathsep.join(map(str, [Path(__file__).parents[1], Path(jaxsvm.__file__).parents[1]]))
    options = ["-q", "-p", "upstream_plugin", "-p", "no:cacheprovider", "--tb=short"]
    options += ["--confcutdir", upstream.parents[1]]
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            *options,
            upstream / "test_svm.py",
            upstream / "test_sparse.py",
        ],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= 232


def test_a_pipeline_in_a_search_over_two_processes():
    X, y = make_blobs(120, 3, class_count=3, separation=1)
    actual, expected = (
        GridSearchCV(make_pipeline(StandardScaler(), model), {"svc__C": [0.01, 1]}, n_jobs=2).fit(
            X, y
        )
        for model in (SVC(device=jax.devices()[0]), sklearn.svm.SVC(tol=1e-9))
    )
    assert_allclose(actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])


def test_calibrated_classifier():
    X, y = make_blobs(150, class_count=3)
    actual, expected = (
        CalibratedClassifierCV(model).fit(X, y).predict_proba(X)
        for model in (SVC(), sklearn.svm.SVC(tol=1e-9))
    )
    assert_allclose(actual, expected, atol=1e-4)


def test_clone_keeps_kernels_and_devices():
    model = SVC(kernel=jaxsvm.kernels.RBF(2.0) + 1, device=jax.devices()[0]).fit(*make_blobs())
    assert clone(model).get_params() == model.get_params()
    assert not hasattr(clone(model), "support_")
