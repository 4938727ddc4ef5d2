"""Measure one implementation on one workload: `python -m benchmarking.worker JOB RESULT`."""

import pickle
import re
import resource
import runpy
import signal
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from timeit import repeat
from types import SimpleNamespace
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, r2_score

from benchmarking.implementations import Implementation, build_model
from benchmarking.workloads import Task
from optimality import build_reference_kernel, compute_kkt_violation
from public_data import Split

# The other libraries do not expose their dual coefficients in a layout that is checked here.
CHECKED_LIBRARIES = ("jaxsvm", "AOCL-DA", "intelex", "scikit-learn")


@dataclass(frozen=True)
class Job:
    """The input of a worker process."""

    implementation: Implementation
    task: Task
    data_file: Path
    fit_count: int
    fit_timeout: float = 0
    """Seconds after which a fit ends the process with SIGALRM; 0 disables the timer."""


def read_peak_gigabytes() -> float:
    # On Linux, ru_maxrss would include the parent's peak before exec.
    if sys.platform == "linux":
        status = Path("/proc/self/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def convert_data(data: Split, job: Job) -> Split:
    """Convert the data to the implementation's storage and dtype."""
    implementation, (X, y, X_test, y_test) = job.implementation, data
    if implementation.densify:
        X, X_test = X.toarray(), X_test.toarray()
    if X.dtype != object:
        X, X_test = (rows.astype(implementation.dtype, copy=False) for rows in (X, X_test))
    if implementation.library == "AOCL-DA":
        y = y.astype(implementation.dtype)
    return Split(X, y, X_test, y_test)


def compute_violation(model: Any, job: Job, data: Split, order: np.ndarray) -> float:
    """Return the KKT violation of a model that was fitted to the rows `order` of `data`."""
    parameters = job.task.parameters | getattr(model, "best_params_", {})
    model = getattr(model, "best_estimator_", model)
    if not job.task.recompute_violation:
        return float(np.max(model.kkt_violation_))
    if job.implementation.library == "AOCL-DA":
        model.support_, model.dual_coef_ = model.support_vectors_idx, np.atleast_2d(model.dual_coef)
        if job.task.estimator.endswith("SVC"):
            model.classes_ = np.unique(data.y)
            model.class_weight_ = np.ones(len(model.classes_))
    defaults = {"kernel": "rbf", "gamma": None, "degree": 3, "coef0": 0}
    kernel = build_reference_kernel(SimpleNamespace(**defaults | parameters))
    return compute_kkt_violation(model, data.X[order], data.y[order], kernel=kernel)


def measure_job(job: Job) -> dict[str, Any]:
    """Fit `job.fit_count` times with the rows in a new order each time, and check the models."""
    implementation, task = job.implementation, job.task
    if implementation.patch_file:
        runpy.run_path(str(implementation.patch_file))
    data = convert_data(pickle.loads(job.data_file.read_bytes()), job)
    orders = [np.random.default_rng(seed).permutation(len(data.y)) for seed in range(job.fit_count)]
    models, fit_seconds, predict_seconds, outputs = [], [], [], []
    for order in orders:
        model = build_model(implementation, task, is_multilabel=data.y.ndim == 2)
        X, y = data.X[order], data.y[order]
        signal.setitimer(signal.ITIMER_REAL, job.fit_timeout)
        start = time.perf_counter()
        model.fit(X, y)
        fit_seconds.append(time.perf_counter() - start)
        signal.setitimer(signal.ITIMER_REAL, 0)
        # Only a model's first prediction is timed, since it includes any work deferred by `fit`.
        start = time.perf_counter()
        predictions = np.asarray(model.predict(data.X_test))
        predict_seconds.append(time.perf_counter() - start)
        # Near ties can make two correct searches select different candidates.
        outputs.append(model.cv_results_["mean_test_score"] if task.search_grid else predictions)
        models.append(model)
        del X
    compute_score = r2_score if task.estimator.endswith("SVR") else accuracy_score
    test_row = data.X_test[:1]
    result = {
        "warm": min(fit_seconds),
        "cold": fit_seconds[0],
        # The runner measures this separately if the implementation has a disk cache.
        "cold_cached": fit_seconds[0],
        "predict": min(predict_seconds),
        "cold_predict": predict_seconds[0],
        "peak_gb": read_peak_gigabytes(),
        "predict_one_row": min(repeat(lambda: model.predict(test_row), number=1, repeat=5)),
        "score": None
        if task.estimator == "OneClassSVM"
        else compute_score(data.y_test, predictions),
        "device": sys.modules["jax"].devices()[0].device_kind if implementation.is_jaxsvm else None,
        "outputs": outputs,
        "violation": None,
    }
    if implementation.library in CHECKED_LIBRARIES:
        # The check uses the float64 rows, and the models whose times are reported.
        data = pickle.loads(job.data_file.read_bytes())
        indices = {int(np.argmin(fit_seconds))} | ({0} if implementation.is_jaxsvm else set())
        result["violation"] = np.max(
            [compute_violation(models[i], job, data, orders[i]) for i in indices]
        ).item()
    return result


def main() -> None:
    # scikit-learn deprecates `probability`.
    warnings.simplefilter("ignore", FutureWarning)
    job_file, result_file = map(Path, sys.argv[1:])
    result_file.write_bytes(pickle.dumps(measure_job(pickle.loads(job_file.read_bytes()))))


if __name__ == "__main__":
    main()
