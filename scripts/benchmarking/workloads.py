"""The description of a workload, and the named workloads by group."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_iris

import public_data
from public_data import Split, generate_moons, load_dataset, load_fashion, load_housing

DataLoader = Callable[[Path | None], Split]


@dataclass(frozen=True)
class Task:
    """What to fit, independent of the data and of the implementation. It must be picklable."""

    estimator: str
    parameters: dict[str, Any] = field(default_factory=dict)
    search_grid: dict[str, list[float]] | None = None
    """Values of C and gamma for a cross-validated search around the estimator."""
    use_builtin_search: bool = True
    """Whether jaxsvm searches with `SVCCV` or `SVRCV`, instead of `GridSearchCV`."""
    build_kernel: Callable[[], Any] | None = None
    """Builds jaxsvm's `kernel` argument in the worker process, where jaxsvm is imported."""
    recompute_violation: bool = True
    """False where `optimality` is inapplicable or too slow; `kkt_violation_` is used instead."""


@dataclass(frozen=True)
class Workload:
    """A task, its data, and the libraries that can run it (None for all kernel libraries)."""

    load_data: DataLoader
    task: Task
    libraries: tuple[str, ...] | None = None

    def replace_task(self, **changes: Any) -> "Workload":
        return replace(self, task=replace(self.task, **changes))


def define_workload(load_data: DataLoader, estimator: str, **parameters: Any) -> Workload:
    # The other libraries have no one-class SVM of their own.
    libraries = ("scikit-learn",) if estimator == "OneClassSVM" else None
    return Workload(load_data, Task(estimator, parameters), libraries)


def define_linear(load_data: DataLoader, *libraries: str, **parameters: Any) -> Workload:
    return Workload(load_data, Task("SVC", {"kernel": "linear", **parameters}), libraries)


def define_search(load_data: DataLoader, estimator: str, feature_count: int) -> Workload:
    """Define a search over seven values of C and five of gamma."""
    grid = {
        "C": [4.0**power for power in range(-1, 6)],
        "gamma": [4.0**power / feature_count for power in range(-3, 2)],
    }
    # GridSearchCV does not accept AOCL-DA's estimators.
    return Workload(load_data, Task(estimator, search_grid=grid), ("intelex", "scikit-learn"))


def define_string_workload(dataset: str, kernel_name: str, **parameters: Any) -> Workload:
    build_kernel = partial(build_string_kernel, kernel_name)
    task = Task("SVC", parameters, build_kernel=build_kernel, recompute_violation=False)
    return Workload(partial(public_data.load_texts, dataset), task, ())


def build_string_kernel(name: str) -> Any:
    from jaxsvm import kernels

    return getattr(kernels, name)()


def build_rbf_function(signature: str, gamma: float) -> Any:
    """Write the RBF kernel as a user would: on blocks of rows or on a pair of rows."""
    import jax.numpy as jnp

    return {
        "block": lambda A, B: jnp.exp(
            -gamma * ((A * A).sum(1)[:, None] + (B * B).sum(1) - 2 * A @ B.T)
        ),
        "pair": lambda a, b: jnp.exp(-gamma * jnp.sum((a - b) ** 2)),
    }[signature]


def load_standardised(name: str, directory: Path | None) -> Split:
    return load_dataset(name, directory).standardise_features()


def load_sparse(name: str, directory: Path | None) -> Split:
    return load_dataset(name, directory).to_sparse()


def load_shirts(directory: Path | None) -> Split:
    return load_fashion(directory).select_classes(0, 6)


def load_iris_split(_: Path | None) -> Split:
    X, y = load_iris(return_X_y=True)
    return Split(X, y, X, y)


def load_spam_subset(row_count: int, directory: Path | None) -> Split:
    split = load_standardised("spam", directory)
    indices = np.random.default_rng(0).permutation(len(split.y))[:row_count]
    return split._replace(X=split.X[indices], y=split.y[indices])


def bind_generator(generate: Callable[..., Split], *arguments: Any) -> DataLoader:
    """Adapt a data generator, which needs no data directory, to a `DataLoader`."""
    return lambda _: generate(*arguments)


SVC = {
    "a9a": define_workload(partial(load_dataset, "a9a"), "SVC", C=1, gamma=0.05),
    "ijcnn1": define_workload(partial(load_dataset, "ijcnn1"), "SVC", C=32, gamma=2),
    "cod-rna": define_workload(partial(load_dataset, "cod_rna"), "SVC", C=10, gamma=0.125),
    "w8a": define_workload(partial(load_dataset, "w8a"), "SVC", C=32, gamma=2**-7),
    "shirts": define_workload(load_shirts, "SVC", C=10, gamma=0.01),
    "moons": define_workload(bind_generator(generate_moons), "SVC", C=100, gamma=1),
    "usps": define_workload(partial(load_dataset, "usps"), "SVC", kernel="poly", C=10, gamma=2**-8),
    "letter": define_workload(partial(load_standardised, "letter"), "SVC", C=10, gamma=0.125),
    "fashion": define_workload(load_fashion, "SVC", C=10, gamma=0.01),
}
FAMILY = {
    "housing-svr": define_workload(load_housing, "SVR", C=10, gamma=0.5),
    "housing-nusvr": define_workload(load_housing, "NuSVR", C=1, nu=0.5, gamma=0.5),
    "a9a-nusvc": define_workload(SVC["a9a"].load_data, "NuSVC", nu=0.35, gamma=0.05),
    "cod-rna-oneclass": define_workload(
        SVC["cod-rna"].load_data, "OneClassSVM", nu=0.1, gamma=0.125
    ),
}
PROBABILITY = {
    f"{name}-probability": SVC[name].replace_task(
        parameters=SVC[name].task.parameters | {"probability": True}
    )
    for name in ("ijcnn1", "letter")
}
SPARSE = {
    "a9a-sparse": Workload(partial(load_sparse, "a9a"), SVC["a9a"].task),
    "w8a-sparse": Workload(partial(load_sparse, "w8a"), SVC["w8a"].task),
    "movies-sparse": define_workload(public_data.load_movies, "SVC", C=10, gamma=1),
}
LINEAR = {
    "reuters": define_linear(public_data.load_reuters, "liblinear", multiclass="ovr").replace_task(
        recompute_violation=False
    ),
    "movies-linear": define_linear(public_data.load_movies, "intelex", "scikit-learn", "liblinear"),
    "linear-50k": define_linear(bind_generator(public_data.generate_dense, 50_000), "liblinear"),
    "linear-500k": define_linear(bind_generator(public_data.generate_dense, 500_000), "liblinear"),
    "million-columns-linear": define_linear(
        bind_generator(public_data.generate_sparse), "liblinear"
    ),
}
KERNELS = {
    "sms": define_string_workload("sms_spam", "Spectrum", C=10),
    "splice": define_string_workload("splice", "WeightedDegree"),
} | {
    f"{name}-{signature}-function": SVC[name].replace_task(
        build_kernel=partial(build_rbf_function, signature, SVC[name].task.parameters["gamma"])
    )
    for name in ("ijcnn1", "shirts")
    for signature in ("block", "pair")
}
SEARCH = {
    "search-spam": define_search(partial(load_standardised, "spam"), "SVC", 57),
    "search-abalone": define_search(partial(load_standardised, "abalone"), "SVR", 8),
    "search-usps": define_search(partial(load_dataset, "usps"), "SVC", 256),
}
SMALL = {
    f"iris-{estimator.lower()}": define_workload(load_iris_split, estimator, gamma=0.25)
    for estimator in ("SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM")
} | {
    f"gridsearchcv-{row_count}": define_search(
        partial(load_spam_subset, row_count), "SVC", 57
    ).replace_task(use_builtin_search=False)
    for row_count in (100, 1000)
}
SCALE = {
    f"rows-1e{power}{suffix}": Workload(
        bind_generator(generate_moons, 10**power, 0.2),
        Task("SVC", {"C": 1, "gamma": 1, **options}, recompute_violation=power < 6 and not options),
        ("AOCL-DA", "intelex") if power < 6 and not options else (),
    )
    for power in (4, 5, 6)
    for suffix, options in (("", {}), ("-rank-64", {"rank": 64}))
} | {
    "million-columns-rbf": Workload(
        bind_generator(public_data.generate_sparse), Task("SVC", recompute_violation=False), ()
    )
}
GROUPS = {
    "svc": SVC,
    "family": FAMILY,
    "probability": PROBABILITY,
    "sparse": SPARSE,
    "linear": LINEAR,
    "kernels": KERNELS,
    "search": SEARCH,
    "small": SMALL,
    "scale": SCALE,
}
WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}
GROUP_NAMES = {name: group_name for group_name, group in GROUPS.items() for name in group}
