"""Conversion of a classifier's decision values to classes and probabilities, in NumPy or JAX."""

from dataclasses import field
from typing import Any

import jax
import numpy as np
from scipy.special import expit

from jaxsvm.problem.calibration import couple_probabilities
from jaxsvm.problem.voting import compute_vote_scores, count_votes, find_unambiguous_votes
from jaxsvm.runtime.arrays import Array, ArrayT, get_namespace, pytree_dataclass


@pytree_dataclass
class DecisionRule:
    """The inputs of `predict` other than the (rows, problems) decision values."""

    tie_order: Array
    """The class indices by descending priority in a tie."""
    is_possible: Array
    """The mask of the classes with positive training weight."""
    sigmoids: Array
    """(2, problems) LIBSVM's A and B; (2, 0) without probabilities."""
    weights: Array
    """The factor of each class's probability, or of each label's odds."""
    zero_signs: Array
    """The sign assigned to a decision value of exactly zero, for each pair: 0 abstains."""
    scheme: str = field(metadata={"static": True})
    break_ties: bool = field(metadata={"static": True})

    @property
    def is_calibrated(self) -> bool:
        return bool(self.sigmoids.shape[1])

    @property
    def uses_signs_only(self) -> bool:
        """Whether `choose_classes` depends only on the signs of the values."""
        uses_votes = self.scheme == "ovo" and not self.break_ties
        return not self.is_calibrated and (uses_votes or self.scheme in ("binary", "multilabel"))

    def choose_classes(self, values: ArrayT) -> ArrayT:
        """Return each row's class index or, for multi-label targets, its label indicator."""
        xp = get_namespace(values)
        if self.scheme == "multilabel":
            logits = self._compute_logits(values) if self.is_calibrated else values
            return (logits + self.is_calibrated * xp.log(self.weights) > 0).astype(int)
        if self.is_calibrated:
            values = xp.multiply(self.compute_probabilities(values), self.weights)
        elif self.scheme == "binary":
            return (xp.where(values == 0, self.zero_signs, values)[:, 0] >= 0).astype(int)
        elif self.scheme == "ovo":
            compute_scores = compute_vote_scores if self.break_ties else count_votes
            if xp is not np or self.zero_signs.any():
                values = xp.where(values == 0, self.zero_signs, values)
            values = compute_scores(values, len(self.tie_order))
        ordered = xp.where(self.is_possible, values, -np.inf)[:, self.tie_order]
        return xp.asarray(self.tie_order)[ordered.argmax(axis=1)]

    def find_unambiguous_rows(self, values: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Mask the rows whose class is constant within `values ± errors`, if `uses_signs_only`."""
        if self.scheme == "ovo" and self.is_possible.all():
            return find_unambiguous_votes(values, errors, len(self.tie_order))
        return ((abs(values) > errors) | (errors == 0)).all(axis=1)

    def compute_probabilities(self, values: ArrayT) -> ArrayT:
        """Return the probability of each class, or of each label."""
        xp, logits = get_namespace(values), self._compute_logits(values)
        sigmoid: Any = expit if xp is np else jax.nn.sigmoid
        if self.scheme == "binary":
            return sigmoid(xp.hstack([-logits, logits]))
        probabilities = sigmoid(logits)
        if self.scheme == "multilabel":
            return probabilities
        if self.scheme == "ovo":
            probabilities = couple_probabilities(probabilities, len(self.tie_order))
        probabilities = xp.maximum(probabilities, np.finfo(values.dtype).tiny) * self.is_possible
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def _compute_logits(self, values: ArrayT) -> ArrayT:
        A, B = self.sigmoids
        # With two classes, LIBSVM's sigmoid is for the first, on values of the opposite sign.
        return (B if self.scheme == "binary" else -B) - A * values
