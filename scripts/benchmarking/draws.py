"""Workloads drawn from a seed: even indices have generated data, and odd indices real data."""

from pathlib import Path

import numpy as np
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from benchmarking.workloads import Workload, define_workload
from public_data import Split, load_dataset, load_fashion

# The length is odd, so that each estimator occurs with both generated and real data.
ESTIMATOR_CYCLE = ("SVC", "SVC", "SVR", "SVC", "NuSVC", "SVC", "SVC", "NuSVR", "SVC")
# Relative frequencies. The smallest data sets are rare because they fit in under 0.2 s.
CLASSIFICATION_DATASETS = {
    **dict.fromkeys(("a9a", "ijcnn1", "cod_rna", "w8a", "letter", "usps", "fashion"), 4),
    "spam": 1,
}
REGRESSION_DATASETS = {"housing": 5, "abalone": 1}
# These have features of very different magnitudes, so they are always rescaled.
UNSCALED_DATASETS = ("spam", "housing", "abalone")
# The range of rows² x (features + KERNEL_OVERHEAD) that takes 0.2 to 3 s to fit on two cores.
MIN_COST, MAX_COST, KERNEL_OVERHEAD = 5e10, 2e11, 60
# Regression has two variables per row, and most rows are support vectors.
REGRESSION_COST_FACTOR = 6
MAX_TEST_ROWS = 5000


def draw_workload(seed: int, index: int, directory: Path | None) -> Workload:
    """Draw a workload that depends only on `seed`, `index` and the data sets in `directory`."""
    rng = np.random.default_rng([seed, index])
    estimator = ESTIMATOR_CYCLE[index % len(ESTIMATOR_CYCLE)]
    is_regression = estimator.endswith("SVR")
    cost = draw_log_uniform(rng, MIN_COST, MAX_COST) / (
        REGRESSION_COST_FACTOR if is_regression else 1
    )
    if index % 2:
        X, y = sample_real_data(rng, is_regression, directory)
    else:
        X, y = generate_data(rng, is_regression, cost)
    if is_regression:
        y = (y - y.mean()) / y.std()
    row_count = min(compute_row_count(cost, X.shape[1]), int(0.85 * len(y)))
    train, test = np.split(rng.permutation(len(y))[: row_count + MAX_TEST_ROWS], [row_count])
    split = Split(X[train], y[train], X[test], y[test])
    return define_workload(lambda _: split, estimator, **draw_parameters(rng, estimator, split))


def round_significant(value: float) -> float:
    return float(f"{value:.2g}")


def draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return round_significant(np.exp(rng.uniform(np.log(low), np.log(high))))


def compute_row_count(cost: float, feature_count: int) -> int:
    return int((cost / (feature_count + KERNEL_OVERHEAD)) ** 0.5)


def draw_parameters(
    rng: np.random.Generator, estimator: str, split: Split
) -> dict[str, float | str]:
    gamma = round_significant(draw_log_uniform(rng, 0.2, 3) / split.X.var(axis=0).sum())
    parameters: dict[str, float | str] = {"gamma": gamma}
    if estimator == "NuSVC":
        # Overlapping classes have a zero margin at small nu: use the upper half of its range.
        counts = np.unique(split.y, return_counts=True)[1]
        max_nu = 2 * counts.min() / (counts.min() + counts.max())
        return parameters | {"nu": round_significant(rng.uniform(0.5, 0.8) * max_nu)}
    parameters["C"] = draw_log_uniform(rng, 0.3, 50 if estimator == "SVC" else 10)
    if estimator == "NuSVR":
        parameters["nu"] = draw_log_uniform(rng, 0.2, 0.7)
    if estimator == "SVC" and rng.random() < 0.15:
        parameters |= {
            "kernel": "poly",
            "coef0": 1.0,
            "gamma": round_significant(0.5 / (split.X**2).sum(axis=1).mean()),
        }
    return parameters


def sample_real_data(
    rng: np.random.Generator, is_regression: bool, directory: Path | None
) -> tuple[np.ndarray, np.ndarray]:
    """Choose a data set, a subset of its classes and a feature scaling."""
    weights = REGRESSION_DATASETS if is_regression else CLASSIFICATION_DATASETS
    name = str(rng.choice(np.repeat(list(weights), list(weights.values()))))
    split = load_fashion(directory) if name == "fashion" else load_dataset(name, directory)
    if not is_regression and len(classes := np.unique(split.y)) > 2:
        # Only Fashion-MNIST has enough rows per class for a subset of very few classes.
        class_count = rng.integers(2 if name == "fashion" else len(classes) // 2, len(classes) + 1)
        split = split.select_classes(*rng.choice(classes, class_count, replace=False))
    X, y = np.concatenate([split.X, split.X_test]), np.concatenate([split.y, split.y_test])
    scalers = [StandardScaler(), MinMaxScaler((-1, 1)), None, None]
    scaler = scalers[rng.integers(2 if name in UNSCALED_DATASETS else len(scalers))]
    return scaler.fit_transform(X) if scaler else X, y.astype(float)


def generate_data(
    rng: np.random.Generator, is_regression: bool, cost: float
) -> tuple[np.ndarray, np.ndarray]:
    """Generate overlapping clusters in a latent space, and project them to noisy features."""
    feature_count = int(draw_log_uniform(rng, 3, 1500))
    row_count = compute_row_count(cost, feature_count) + MAX_TEST_ROWS
    class_count = 2 if rng.random() < 0.6 else int(draw_log_uniform(rng, 3, 40))
    imbalance = draw_log_uniform(rng, 5, 50) if rng.random() < 0.3 else 1
    frequencies = np.geomspace(imbalance, 1, class_count)
    y = rng.choice(class_count, row_count, p=frequencies / frequencies.sum())
    latent_count = min(feature_count, int(rng.integers(3, 20)))
    centres = rng.normal(0, rng.uniform(2, 4) / latent_count**0.5, (class_count, 3, latent_count))
    latent = rng.normal(centres[y, rng.integers(3, size=row_count)])
    X = latent @ rng.normal(size=(latent_count, feature_count))
    X = StandardScaler().fit_transform(rng.normal(X, rng.uniform(0.1, 0.7) * X.std()))
    if not is_regression:
        return X, y
    signal = np.sin(latent @ rng.normal(0, latent_count**-0.5, (latent_count, 3))).sum(axis=1)
    return X, rng.normal(signal, rng.uniform(0.05, 0.5) * signal.std())
