"""Run every implementation on a workload, each in a fresh process."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import MutableMapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from benchmarking.draws import draw_workload
from benchmarking.implementations import REPOSITORY, Implementation, select_libraries
from benchmarking.worker import Job
from benchmarking.workloads import Task, Workload
from public_data import Split

# The fields of `worker.measure_job`, or only "error" if the process did not finish.
Measurement = dict[str, Any]

MAX_VIOLATION = 2e-3
UNSET_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "JAX_COMPILATION_CACHE_DIR")
# A library is stopped once one fit takes this multiple of the best library's, plus the margin.
TIMEOUT_FACTOR, TIMEOUT_MARGIN_SECONDS = 1.5, 2.0
FIT_TIMEOUT_ERROR = "slower than another library"
MINIMISED_FIELDS = ("warm", "cold", "cold_cached", "predict", "cold_predict", "predict_one_row")
# The generated workloads that fill jaxsvm's disk cache.
CACHE_FILL_SEED, CACHE_FILL_INDICES = 2**64, range(0, 18, 2)


def is_optimal(measurement: Measurement) -> bool:
    return measurement["violation"] is not None and measurement["violation"] <= MAX_VIOLATION


def build_environment(implementation: Implementation, cache_directory: Path) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in UNSET_VARIABLES}
    paths = implementation.source_directory, REPOSITORY / "scripts", os.environ.get("PYTHONPATH")
    python_path = os.pathsep.join(str(path) for path in paths if path)
    return environment | {"PYTHONPATH": python_path, "XDG_CACHE_HOME": str(cache_directory)}


def run_job(job: Job, cache_directory: Path, timeout: float) -> Measurement:
    """Run a worker process for at most `timeout` seconds."""
    with tempfile.TemporaryDirectory() as directory:
        job_file, result_file = Path(directory, "job"), Path(directory, "result")
        job_file.write_bytes(pickle.dumps(job))
        # -P keeps the current directory, which may contain another jaxsvm, out of sys.path.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "benchmarking.worker", job_file, result_file],
            env=build_environment(job.implementation, cache_directory),
            stdout=sys.__stderr__,
            start_new_session=True,
        )
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            return {"error": f"timeout after {timeout:g} s"}
        finally:
            # The process group includes the workers of a parallel search.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if status:
            return {
                "error": FIT_TIMEOUT_ERROR if status == -signal.SIGALRM else f"exit status {status}"
            }
        return pickle.loads(result_file.read_bytes())


def write_data(data: Split, task: Task, path: Path) -> None:
    """Write a worker's data: strings as arrays, and classes as 0 to k-1 as AOCL-DA requires."""
    X, y, X_test, y_test = data
    if isinstance(X, list):
        X, X_test = np.array(X, object), np.array(X_test, object)
    if task.estimator.endswith("SVC") and y.ndim == 1:
        y, y_test = (np.unique(y).searchsorted(labels) for labels in (y, y_test))
    path.write_bytes(pickle.dumps(Split(X, y, X_test, y_test)))


def merge_repeats(previous: Measurement, current: Measurement) -> Measurement:
    """Keep the best of each time, the worst violation, and any failure."""
    if not previous or "error" in current:
        return previous if previous and current["error"] == FIT_TIMEOUT_ERROR else current
    merged = previous | {name: min(previous[name], current[name]) for name in MINIMISED_FIELDS}
    if current["violation"] is not None:
        merged["violation"] = float(np.maximum(previous["violation"], current["violation"]))
    return merged


def compute_fit_timeout(
    library: Implementation, measurements: list[tuple[Implementation, Measurement]]
) -> float:
    """Return the time after which `library` cannot be the fastest; 0 if it must finish.

    A float64 library is only compared with float64 libraries whose model is optimal, so that
    reference predictions are always available.
    """
    times = [
        measurement["warm"]
        for other, measurement in measurements
        if "warm" in measurement and other.library not in ("jaxsvm", "liblinear")
        if library.dtype == "float32" or (other.dtype == "float64" and is_optimal(measurement))
    ]
    return TIMEOUT_FACTOR * min(times) + TIMEOUT_MARGIN_SECONDS if times else 0


@dataclass
class Runner:
    """The implementations and options of one benchmark run."""

    jaxsvm_implementations: list[Implementation]
    libraries: list[Implementation]
    temporary_directory: Path
    library_cache: MutableMapping[str, Measurement]
    fit_count: int
    library_fit_count: int
    repeat_count: int
    timeout: float

    def run_workload(
        self, workload: Workload, data: Split
    ) -> list[tuple[Implementation, Measurement]]:
        """Measure each implementation `repeat_count` times, interleaving their processes."""
        data_file = self.temporary_directory / "data"
        write_data(data, workload.task, data_file)
        libraries = select_libraries(self.libraries, workload.libraries, data.X)
        workload_hash = (
            joblib.hash((data, workload.task, self.library_fit_count)) if libraries else ""
        )
        cache_keys = {each.name: f"{workload_hash} {each.name}" for each in libraries}
        cached = {
            name: self.library_cache[key]
            for name, key in cache_keys.items()
            if key in self.library_cache
        }
        results = [
            (each, cached.get(each.name, {})) for each in self.jaxsvm_implementations + libraries
        ]
        for repeat_index in range(self.repeat_count):
            # Alternating the order cancels a drift in the machine's speed.
            for index in range(len(results))[:: -1 if repeat_index % 2 else 1]:
                implementation, previous = results[index]
                if implementation.name in cached or "error" in previous:
                    continue
                job = Job(implementation, workload.task, data_file, self.fit_count)
                if not implementation.is_jaxsvm:
                    fit_timeout = compute_fit_timeout(implementation, results)
                    job = replace(job, fit_count=self.library_fit_count, fit_timeout=fit_timeout)
                results[index] = implementation, merge_repeats(previous, self.measure_job(job))
        for implementation, measurement in results:
            if not implementation.is_jaxsvm and measurement.get("error") in (
                None,
                FIT_TIMEOUT_ERROR,
            ):
                self.library_cache[cache_keys[implementation.name]] = measurement
        return results

    def measure_job(self, job: Job) -> Measurement:
        """Run a job with an empty disk cache; if jaxsvm writes to it, also with a filled one."""
        with tempfile.TemporaryDirectory() as directory:
            empty_cache, filled_cache = Path(directory, "empty"), Path(directory, "filled")
            measurement = run_job(job, empty_cache, self.timeout)
            if "error" in measurement or not (
                job.implementation.is_jaxsvm and empty_cache.exists()
            ):
                return measurement
            shutil.copytree(self.fill_disk_cache(job.implementation), filled_cache)
            rerun = run_job(replace(job, fit_count=1), filled_cache, self.timeout)
        if "error" in rerun:
            return rerun
        violation = float(np.maximum(measurement["violation"], rerun["violation"]))
        return measurement | {"cold_cached": rerun["cold"], "violation": violation}

    def fill_disk_cache(self, implementation: Implementation) -> Path:
        """Return a cache directory that the implementation filled once, by fitting other data."""
        directory = self.temporary_directory / f"cache-{joblib.hash(implementation.name)}"
        if not directory.exists():
            directory.mkdir(mode=0o700)
            data_file = self.temporary_directory / "cache-fill-data"
            for index in CACHE_FILL_INDICES:
                workload = draw_workload(CACHE_FILL_SEED, index, None)
                write_data(workload.load_data(None), workload.task, data_file)
                run_job(Job(implementation, workload.task, data_file, 1), directory, self.timeout)
        return directory
