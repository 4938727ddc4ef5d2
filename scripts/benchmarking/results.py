"""Apply the correctness rule to a workload's measurements, and compute the time ratios."""

from typing import Any

import numpy as np
from scipy.sparse import issparse

from benchmarking.implementations import Implementation
from benchmarking.runner import Measurement, is_optimal
from benchmarking.workloads import Task
from public_data import Split

MIN_AGREEMENT = 0.995
# Two predictions agree within this difference. Class indices differ by at least 1.
PREDICTION_TOLERANCE = 0.02
TIME_FIELDS = ("warm", "cold", "cold_cached", "predict")
FASTEST_LIBRARY = "fastest library"

# One workload's entry in the JSON file.
Result = dict[str, Any]


def select_reference(finished: list[tuple[Implementation, Measurement]]) -> str | None:
    """Name the implementation whose predictions are the reference.

    That is the fastest library if it is optimal, else the float64 library with the smallest
    violation, else an accelerator library, else the last optimal, unpatched jaxsvm.
    """
    libraries = [pair for pair in finished if pair[0].library not in ("jaxsvm", "liblinear")]
    if not libraries:
        names = [
            each.name for each, record in finished if is_optimal(record) and not each.patch_file
        ]
        return names[-1] if names and len(finished) > 1 else None
    fastest = min(libraries, key=lambda pair: pair[1]["warm"])
    float64 = [pair for pair in libraries if pair[0].dtype == "float64"]
    if is_optimal(fastest[1]) or not float64:
        return fastest[0].name
    return min(float64, key=lambda pair: pair[1]["violation"])[0].name


def compute_agreement(actual: Measurement, expected: Measurement) -> float:
    """Return the lowest fraction of agreeing outputs, over fits to the same row order."""
    return min(
        float(
            np.isclose(actual_outputs, expected_outputs, rtol=0, atol=PREDICTION_TOLERANCE).mean()
        )
        for actual_outputs, expected_outputs in zip(
            actual["outputs"], expected["outputs"], strict=False
        )
    )


def describe_workload(task: Task, data: Split) -> str:
    shape = " x ".join(map(str, [len(data.X)] if isinstance(data.X, list) else data.X.shape))
    parts = [task.estimator, shape + " sparse" * issparse(data.X)]
    if task.estimator.endswith("SVC") and data.y.ndim == 1:
        parts.append(f"{len(np.unique(data.y))} classes")
    return ", ".join(parts + [f"{name}={value}" for name, value in task.parameters.items()])


def build_result(task: Task, measurements: list[tuple[Implementation, Measurement]]) -> Result:
    """Check each measurement, and divide the others' times by those of the first."""
    records = {each.name: dict(measurement) for each, measurement in measurements}
    finished = [
        (each, records[each.name]) for each, _ in measurements if "error" not in records[each.name]
    ]
    # With probabilities, jaxsvm predicts the most probable class and LIBSVM the most voted one.
    reference = None if task.parameters.get("probability") else select_reference(finished)
    for _, record in finished:
        record["agreement"] = compute_agreement(record, records[reference]) if reference else None
        if record["violation"] is not None:
            record["correct"] = is_optimal(record) and (
                not reference or record["agreement"] >= MIN_AGREEMENT
            )
    for _, record in finished:
        del record["outputs"]

    subject = records[measurements[0][0].name]
    others = {each.name: records[each.name] for each, _ in measurements[1:] if each.is_jaxsvm}
    compared = {name: record for name, record in others.items() if record.get("correct")}
    # An inexact library still sets the time to beat, and each time is the best of any library.
    libraries = {each.name: record for each, record in finished if not each.is_jaxsvm}
    if libraries:
        best = {field: min(record[field] for record in libraries.values()) for field in TIME_FIELDS}
        compared = {FASTEST_LIBRARY: best} | compared
    return {
        "is_in_means": task.estimator != "OneClassSVM"
        and task.parameters.get("kernel") != "linear",
        "correct": subject.get("correct", False),
        "reference": reference,
        "jaxsvm_implementations": [measurements[0][0].name, *others],
        "fastest_library": min(libraries, key=lambda name: libraries[name]["warm"], default=None),
        "measurements": records,
        "ratios": {
            name: {field: record[field] / subject[field] for field in TIME_FIELDS}
            for name, record in compared.items()
            if subject.get("correct")
        },
    }
