"""Random cases for the fuzzer: an estimator, a kernel, a storage, a size and perturbed data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# Row counts around which the solver, the storage or the prediction changes its method.
ROW_THRESHOLDS = (12, 40, 128, 256, 512, 768, 1280, 2048, 2300, 3328, 4096, 5120, 6144, 8192)
FEATURE_COUNTS = (2, 2, 3, 5, 5, 5, 8, 20, 31, 64, 130, 200, 330)
# rows² x (features + 20) is limited, to bound the cost of the oracle's pairwise differences.
MAX_ORACLE_COST = 2e9
# The row limit for NumPy and precomputed kernels, searches and functional fits.
MAX_SLOW_CASE_ROWS = 3500
TEST_ROW_COUNT = 400

ESTIMATOR_WEIGHTS = {"SVC": 10, "NuSVC": 2, "SVR": 4, "NuSVR": 1, "OneClassSVM": 1.5, "SVDD": 1.5}
KERNEL_WEIGHTS = {
    **{"rbf": 12, "linear": 3, "poly": 2, "laplacian": 1.5, "sigmoid": 0.5, "precomputed": 1},
    **{"sum": 1, "tanimoto": 0.5, "jax_function": 1, "numpy_function": 0.5},
}
STORAGE_WEIGHTS = {"dense": 12, "float32": 2, "sparse": 3, "wide_sparse": 2}
CHECK_WEIGHTS = {"estimator": 8, "search": 1, "functional": 1}


@dataclass
class Case:
    """The inputs of one check. X and `X_test` are dense float64, whatever the storage."""

    seed: tuple[int, int]
    check: str
    estimator: str
    kernel: str
    storage: str
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None = None
    X_test: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    parameters: dict[str, Any] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)

    @property
    def is_classifier(self) -> bool:
        return self.estimator.endswith("SVC")

    def __str__(self) -> str:
        return (
            f"{self.seed[0]}/{self.seed[1]} {self.check} {self.estimator} {self.kernel} "
            f"{self.storage} {self.X.shape} {self.parameters} {self.tags}"
        )


def draw_case(seed: int, index: int, max_rows: int = ROW_THRESHOLDS[-1]) -> Case:
    """Draw a case that depends only on `seed`, `index` and `max_rows`."""
    rng = np.random.default_rng([seed, index])
    check, estimator, kernel, storage = (
        choose_weighted(rng, options)
        for options in (CHECK_WEIGHTS, ESTIMATOR_WEIGHTS, KERNEL_WEIGHTS, STORAGE_WEIGHTS)
    )
    if check == "search":
        estimator = "SVR" if estimator.endswith("SVR") else "SVC"
    if check == "functional":
        estimator = {"SVDD": "OneClassSVM"}.get(estimator, estimator.removeprefix("Nu"))
        kernel = kernel if kernel not in ("precomputed", "numpy_function", "sigmoid") else "rbf"
        storage = "dense"
    if kernel == "precomputed":
        estimator, storage = {"SVDD": "OneClassSVM"}.get(estimator, estimator), "dense"
    if kernel.endswith("function") and storage == "wide_sparse":
        storage = "sparse"
    if check != "estimator" or kernel in ("precomputed", "numpy_function"):
        max_rows = min(max_rows, MAX_SLOW_CASE_ROWS)
    feature_count = choose_uniform(rng, FEATURE_COUNTS)
    row_counts = [
        n
        for n in ROW_THRESHOLDS
        if n <= max_rows and n**2 * (feature_count + 20) <= MAX_ORACLE_COST
    ]
    row_count = int(
        choose_uniform(rng, row_counts) * choose_uniform(rng, (0.9, 1, 1.1))
        + choose_uniform(rng, (0, 1))
    )
    X = rng.normal(size=(row_count + TEST_ROW_COUNT, feature_count))
    if feature_count >= 64 and rng.random() < 0.5:
        X[:, 3:] = rng.random((len(X), feature_count - 3)) < 6 / feature_count
    signal = X[:, 0] * X[:, 1] + X[:, min(2, feature_count - 1)] + 0.3 * rng.normal(size=len(X))
    case = Case((seed, index), check, estimator, kernel, storage, X, signal)
    draw_parameters(rng, case)
    for perturbation_index in rng.permutation(len(DATA_PERTURBATIONS))[
        : choose_uniform(rng, (0, 1, 1, 2, 2, 3))
    ]:
        DATA_PERTURBATIONS[perturbation_index](rng, case.X)
        case.tags.append(DATA_PERTURBATIONS[perturbation_index].__name__)
    if storage == "float32":
        case.X = case.X.astype(np.float32).astype(float)
    case.X, case.X_test = case.X[:row_count], case.X[row_count:]
    case.X_test[::4] *= choose_uniform(rng, (1, 1e2, 1e5))
    case.X_test = case.X_test.astype(np.float32 if storage == "float32" else float).astype(float)
    draw_targets(rng, case, signal[:row_count])
    return case


def choose_uniform(rng: np.random.Generator, options: Sequence[Any]) -> Any:
    return options[int(rng.integers(len(options)))]


def choose_weighted(rng: np.random.Generator, weights: dict[str, Any]) -> str:
    frequencies = np.array(list(weights.values()), float)
    return str(rng.choice(list(weights), p=frequencies / frequencies.sum()))


def draw_parameters(rng: np.random.Generator, case: Case) -> None:
    parameters, is_estimator_check = case.parameters, case.check == "estimator"
    parameters["gamma"] = choose_uniform(rng, (0.2, 1, 1, 1, 5)) / case.X.shape[1]
    if case.kernel == "poly":
        parameters |= {
            "degree": choose_uniform(rng, (2, 3)),
            "coef0": choose_uniform(rng, (0.0, 1.0)),
        }
    if case.estimator in ("SVC", "SVR", "NuSVR"):
        parameters["C"] = choose_uniform(rng, (0.05, 1.0, 1.0, 1.0, 10.0, 100.0))
    if case.estimator not in ("SVC", "SVR"):
        parameters["nu"] = choose_uniform(rng, (0.05, 0.3, 0.5))
    if case.check == "functional":
        return
    options: list[tuple[float, str, Sequence[Any]]] = [
        (0.1, "solver", ("projected_gradient", "projected_gradient", "smo")),
        (0.1, "dtype", ("float32", "float64")),
        (0.1, "cache_size", (2, 30)),
        (0.05, "shrinking", (False,)),
        (0.05, "tol", (1e-2, 1e-5)),
        (0.04 * (is_estimator_check and case.kernel in ("rbf", "laplacian")), "rank", (16, 64)),
    ]
    if case.is_classifier:
        options += [
            (0.15, "class_weight", ("balanced",)),
            (0.15, "multiclass", ("ovr",)),
            (0.15 * is_estimator_check, "probability", (True,)),
            (0.1 * (case.estimator == "SVC"), "loss", ("squared_hinge",)),
        ]
    parameters |= {
        name: choose_uniform(rng, values)
        for probability, name, values in options
        if rng.random() < probability
    }


def add_sentinels(rng: np.random.Generator, X: np.ndarray) -> None:
    rows = rng.random(len(X)) < choose_uniform(rng, (0.015, 0.1))
    X[rows, rng.integers(X.shape[1])] = choose_uniform(rng, (-999, -999, 99999))


def add_distant_rows(rng: np.random.Generator, X: np.ndarray) -> None:
    rows = rng.choice(len(X), 12)
    X[rows, rng.integers(X.shape[1])] = rng.uniform(1, 10, 12) * choose_uniform(
        rng, (1e3, 1e5, 1e5)
    )


def add_distant_groups(rng: np.random.Generator, X: np.ndarray) -> None:
    for _ in range(rng.integers(2, 5)):
        rows = rng.random(len(X)) < choose_uniform(rng, (0.003, 0.02, 0.2))
        X[rows, rng.integers(X.shape[1])] += choose_uniform(rng, (-1, 1)) * 10 ** rng.uniform(
            1.5, 7
        )


def scale_columns(rng: np.random.Generator, X: np.ndarray) -> None:
    columns = rng.choice(X.shape[1], 2)
    X[:, columns] *= 10 ** rng.uniform(-4, 3, 2)


def add_timestamps(rng: np.random.Generator, X: np.ndarray) -> None:
    X[:, -1] += choose_uniform(rng, (1e7, 1.7e9, 1.7e9, 1.7e12))


def add_missing_timestamps(rng: np.random.Generator, X: np.ndarray) -> None:
    X[:, -1] = np.where(rng.random(len(X)) < 0.5, 0, 1.7e9 + choose_uniform(rng, (0, 1)) * X[:, -1])


def duplicate_rows(rng: np.random.Generator, X: np.ndarray) -> None:
    """Copy rows but not their targets, so that duplicate rows have conflicting labels."""
    X[rng.choice(len(X), len(X) // 4)] = X[
        rng.choice(choose_uniform(rng, (3, len(X))), len(X) // 4)
    ]


DATA_PERTURBATIONS: list[Callable[[np.random.Generator, np.ndarray], None]] = [
    *(add_sentinels, add_distant_rows, add_distant_groups, scale_columns),
    *(add_timestamps, add_missing_timestamps, duplicate_rows),
]


def draw_targets(rng: np.random.Generator, case: Case, signal: np.ndarray) -> None:
    row_count, y = len(signal), signal.copy()
    if case.is_classifier:
        max_class_count = (
            2 if case.check == "functional" else row_count // (12 if case.check == "search" else 2)
        )
        class_count = max(min(choose_uniform(rng, (2, 2, 2, 3, 4, 8, 30)), max_class_count), 2)
        # Every fold needs every class, so that the number of decision values is constant.
        class_count = min(class_count, 4) if case.check == "search" else class_count
        # Unscaled rows make each binary problem slow under an unbounded kernel.
        class_count = min(class_count, 8) if case.kernel in ("linear", "poly") else class_count
        is_skewed = rng.random() < 0.25 and row_count > 100 and case.estimator == "SVC"
        quantiles = np.linspace(0.9 if is_skewed else 0, 1, class_count + 1)[1:-1]
        y = np.digitize(signal, np.quantile(signal, quantiles))
        if case.check == "estimator" and case.estimator == "SVC" and rng.random() < 0.2:
            y[rng.choice(row_count, 3, replace=False)] = (
                class_count,
                class_count + 1,
                class_count + 1,
            )
            case.tags.append("tiny_classes")
        case.tags.append(f"{len(set(y))}_classes" + "_skewed" * is_skewed)
    elif case.estimator.endswith("SVR"):
        if rng.random() < 0.4:
            y[signal < 0.5] = 0
            case.tags.append("zero_inflated")
        if rng.random() < 0.4:
            y[rng.choice(row_count, 2)] = choose_uniform(rng, (1e4, 1e7))
            case.tags.append("target_outliers")
    case.y = y
    if rng.random() < 0.25:
        case.weights = rng.lognormal(0, choose_uniform(rng, (0.3, 2)), row_count) * (
            rng.random(row_count) > 0.05
        )
        case.tags.append("weights")
