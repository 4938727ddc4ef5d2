"""Decomposing a classification task into binary problems."""

import copy
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import column_or_1d

from jaxsvm.problem.duplicates import merge_duplicates
from jaxsvm.problem.labels import compute_class_weights, encode_label_sets, encode_labels
from jaxsvm.runtime.containers import Rows, to_dense


class BinaryProblems(NamedTuple):
    """Binary problems over the distinct rows, as (problems, variables) arrays."""

    rows: np.ndarray
    signs: np.ndarray
    """±1, and 0 for padding."""
    outputs: np.ndarray
    """The row of `dual_coef_` that takes each coefficient."""


class MulticlassDecomposition:
    """The classes, their distinct rows and the binary problems among them.

    `scheme` is "binary", "ovo", "ovr" or "multilabel". Distinct rows are ordered by class, or by
    set of labels, with `boundaries` between them.
    """

    def __init__(self, X: Rows, y: Any, weights: np.ndarray, class_weight: Any, multiclass: str):
        y = to_dense(y)
        if y.ndim == 2 and y.shape[1] > 1:
            self._label_sets, self._codes = encode_label_sets(y)
            self.scheme, self.classes = "multilabel", np.arange(y.shape[1])
        else:
            labels = y if y.ndim == 1 else column_or_1d(y, warn=True)
            self.classes, self._codes = encode_labels(labels)
            self._label_sets = np.eye(len(self.classes), dtype=bool)
            self.scheme = "binary" if len(self.classes) == 2 else multiclass
        self.sample_weights = weights
        self._set_weights(weights, class_weight)
        self.distinct = merge_duplicates(X, self._codes, self.row_weights)
        self._distinct_codes = self._codes[self.distinct.rows]
        self._distinct_weights = self.distinct.weights
        self.boundaries = self._distinct_codes.searchsorted(np.arange(len(self._label_sets) + 1))

        class_count, counts = len(self.classes), np.diff(self.boundaries)
        self._has_pairs = self.scheme in ("binary", "ovo")
        self.output_count = class_count - self._has_pairs
        self.pair_boundaries = self.boundaries.tolist() if self._has_pairs else None
        if self._has_pairs:
            self.problem_classes = np.column_stack(np.triu_indices(class_count, 1))
            side_sizes = counts[self.problem_classes][:, :: -1 if self.scheme == "binary" else 1].T
        else:
            self.problem_classes = np.arange(class_count)[:, None]
            side_sizes = np.array([counts @ self._label_sets, counts @ ~self._label_sets])
        self.problem_sizes = side_sizes.sum(axis=0) * side_sizes.all(axis=0)
        """Each problem's rows, or 0 if a side is empty."""
        self.constant_values = np.sign(side_sizes[0]) - 1.0 * np.sign(side_sizes[1])
        """The decision value of each problem that has an empty side."""

    def _set_weights(self, weights: np.ndarray, class_weight: Any) -> None:
        self.class_weights = np.ones(len(self.classes))
        if self.scheme != "multilabel":
            arguments = class_weight, self.classes, self._codes, weights
            self.class_weights = compute_class_weights(*arguments)
            weights = weights * self.class_weights[self._codes]
        elif isinstance(class_weight, dict):
            raise ValueError('With multi-label targets, class_weight must be None or "balanced".')
        self._balances_labels = self.scheme == "multilabel" and class_weight == "balanced"
        self.row_weights = weights
        self.class_totals = np.bincount(self._codes, weights, len(self._label_sets))

    def replace_weights(self, weights: np.ndarray, class_weight: Any) -> "MulticlassDecomposition":
        """Return a copy in which the same distinct rows have other weights, which may be zero."""
        other = copy.copy(self)
        other._set_weights(weights, class_weight)
        other._distinct_weights = self.distinct.sum_groups(other.row_weights)
        return other

    def build_problems(self, indices: np.ndarray) -> BinaryProblems:
        """Build some problems. A pair's first class is positive; of two classes, the second."""
        if not self._has_pairs:
            signs = 2.0 * self._label_sets[:, indices].T[:, self._distinct_codes] - 1
            rows, outputs = np.broadcast_arrays(np.arange(signs.shape[1]), indices[:, None])
            return BinaryProblems(rows, signs, outputs)
        first, second = self.problem_classes[indices].T[..., None]
        sizes, starts = self.problem_sizes[indices, None], self.boundaries
        offsets, first_size = np.arange(sizes.max()), starts[first + 1] - starts[first]
        in_first = offsets < first_size
        rows = np.where(in_first, starts[first], starts[second] - first_size)
        sign = -1.0 if self.scheme == "binary" else 1.0
        signs = np.where(in_first, sign, -sign) * (offsets < sizes)
        outputs = np.where(in_first, second - 1, first)
        return BinaryProblems(rows + np.minimum(offsets, sizes - 1), signs, outputs)

    def compute_weights(self, problems: BinaryProblems) -> tuple[np.ndarray, np.ndarray]:
        """Return the variables' weights, and the factors that balancing labels has put in them."""
        weights = self._distinct_weights[problems.rows] * abs(problems.signs)
        factors = np.ones((1, 1))
        if self._balances_labels:
            sides = [(weights * (problems.signs == sign)).sum(1, keepdims=True) for sign in (1, -1)]
            totals = np.where(problems.signs > 0, *sides)
            factors = self._distinct_weights.sum() / (2 * np.where(totals > 0, totals, 1))
        return factors * weights, factors

    def count_largest_class(self) -> int:
        """Return the most distinct rows that any class or label has."""
        return int((np.diff(self.boundaries) @ self._label_sets).max())

    def _sum_label_weights(self) -> tuple[np.ndarray, np.ndarray]:
        return self.class_totals @ self._label_sets, self.class_totals @ ~self._label_sets

    def compute_prediction_weights(self) -> np.ndarray:
        """Return the factor of each class's probability in `predict`, or of each label's odds."""
        if not self._balances_labels:
            return self.class_weights.copy()
        positive, negative = self._sum_label_weights()
        ones = np.ones(len(positive))
        return np.divide(negative, positive, out=ones, where=positive * negative > 0)

    def compute_signs(self) -> np.ndarray:
        """Return every row's sign, as (labels, rows), for each class or label against the rest."""
        signs = 2.0 * self._label_sets[self._codes].T - 1
        return signs[1:] if self.scheme == "binary" else signs

    def compute_smallest_side_fraction(self) -> float:
        """Return the smallest fraction of a problem's weight that either of its sides has."""
        totals = self.class_totals[self.class_totals > 0]
        if self.scheme != "multilabel" and len(totals) < 2:
            return 0.0
        if self._has_pairs:
            return totals.min() / (totals.min() + totals.max())
        sides = np.minimum(*self._sum_label_weights())
        return 0.5 if self._balances_labels else (sides[sides > 0] / totals.sum()).min(initial=0.5)

    def describe_problem(self, index: int) -> str:
        """Name a problem by its classes."""
        sides = [repr(name) for name in self.classes[self.problem_classes[index]].tolist()]
        return " against ".join([*sides, "the rest"][:2])

    def sort_support(self, support: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the order of support vectors, by class and then by row, and each class's count."""
        codes = self._codes[support]
        counts = np.bincount(codes, minlength=len(self._label_sets)) @ self._label_sets
        order = np.lexsort((support, 0 * codes if self.scheme == "multilabel" else codes))
        return order, counts.astype(np.int32)
