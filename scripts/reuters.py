"""Assign Reuters topics by SVMs, nearest neighbours and decision trees, after Joachims (1998)."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from joblib import Parallel, delayed
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeClassifier

import experiment
from experiment import SEED, Result, Settings, Trial, build_grid, print_trial
from jaxsvm import SVC
from public_data import Split, compute_break_even, load_reuters

VALIDATION_FRACTION = 1 / 3
# Added to the neighbours' weights, so that they have a positive sum for an all-zero row.
MIN_WEIGHT = 1e-9


def score_with_svm(X: Any, y: np.ndarray, X_test: Any, **settings: Any) -> np.ndarray:
    """Score the topics by the decision values of one multi-label fit."""
    return SVC(multiclass="ovr", **settings).fit(X, y).decision_function(X_test)


def score_with_neighbours(X: Any, y: np.ndarray, X_test: Any, k: int) -> np.ndarray:
    """Score a topic by its frequency in the k nearest documents, weighted by cosine similarity."""
    model = KNeighborsRegressor(
        k, metric="cosine", weights=lambda distances: 1 - distances + MIN_WEIGHT
    )
    return model.fit(X, y).predict(X_test)


def score_with_trees(X: Any, y: np.ndarray, X_test: Any, min_samples_leaf: int) -> np.ndarray:
    """Score a topic by its frequency in the leaf, with one tree per topic."""

    def predict_topic(topic: np.ndarray) -> np.ndarray:
        tree = DecisionTreeClassifier(
            criterion="entropy", min_samples_leaf=min_samples_leaf, random_state=SEED
        )
        return tree.fit(X, topic).predict_proba(X_test) @ tree.classes_

    return np.column_stack(Parallel(-1, prefer="threads")(map(delayed(predict_topic), y.T)))


class Method(NamedTuple):
    compute_scores: Callable[..., np.ndarray]
    published: str
    candidates: list[Settings]


METHODS = {
    "SVM": Method(
        score_with_svm,
        "above 86%",
        build_grid(kernel=["linear"], C=[0.5, 1, 2, 4])
        + build_grid(kernel=["rbf"], gamma=[0.5], C=[2, 8]),
    ),
    "nearest neighbours": Method(
        score_with_neighbours, "about 80%", build_grid(k=[1, 5, 15, 30, 60])
    ),
    "decision trees": Method(
        score_with_trees, "about 80%", build_grid(min_samples_leaf=[2, 5, 12])
    ),
}


def evaluate_method(method: Method, settings: Settings, data: Split) -> float:
    return compute_break_even(
        data.y_test, method.compute_scores(data.X, data.y, data.X_test, **settings)
    )


def run_experiment(data: Split) -> list[Result]:
    """Choose each method's settings on part of the training set, refit to all of it, and test."""
    X, X_validation, y, y_validation = train_test_split(
        data.X, data.y, test_size=VALIDATION_FRACTION, random_state=SEED
    )
    validation_split, results = Split(X, y, X_validation, y_validation), []
    for name, method in METHODS.items():
        trials = [
            print_trial(Trial(settings, evaluate_method(method, settings, validation_split)))
            for settings in method.candidates
        ]
        chosen = max(trials, key=attrgetter("validation"))
        measured = evaluate_method(method, chosen.settings, data)
        results.append(Result(name, measured, method.published, chosen, trials))
    return results


def main(arguments: Sequence[str] | None = None) -> None:
    experiment.run_command(
        "Reuters", "micro-averaged break-even point", load_reuters, run_experiment, arguments
    )


if __name__ == "__main__":
    main()
