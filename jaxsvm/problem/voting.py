"""One-vs-one: scikit-learn's layout of coefficients, and voting.

Pairs are ordered (0, 1), (0, 2), ..., (1, 2), ..., and a positive value favors the first class.
A support vector of class c has one coefficient for each other class, in ascending order.
"""

from functools import lru_cache

import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array

from jaxsvm.runtime.arrays import ArrayT, get_namespace

# A pair with an empty class can have an infinite decision value, which is clipped to this.
_MAX_CONFIDENCE = 1e30


@lru_cache(8)
def get_pair_indices(class_count: int) -> np.ndarray:
    """Return the pair index of each coefficient of each class, shape (classes, classes - 1)."""
    table = np.zeros((class_count, class_count), np.intp)
    table[np.triu_indices(class_count, 1)] = np.arange(class_count * (class_count - 1) // 2)
    return (table + table.T)[~np.eye(class_count, dtype=bool)].reshape(class_count, class_count - 1)


def count_votes(values: ArrayT, class_count: int) -> ArrayT:
    """Count each class's votes from (rows, pairs) values. A pair whose value is zero abstains."""
    as_first = _sum_by_class(values > 0, class_count, 1, 0)
    return as_first + _sum_by_class(values < 0, class_count, 0, 1)


def compute_vote_scores(values: ArrayT, class_count: int) -> ArrayT:
    """Return the votes plus a confidence within ±1/3, which can only break ties."""
    finite = get_namespace(values).clip(values, -_MAX_CONFIDENCE, _MAX_CONFIDENCE)
    confidence = _sum_by_class(finite, class_count, 1, -1)
    return count_votes(values, class_count) + confidence / (3 * (abs(confidence) + 1))


def find_unambiguous_votes(values: np.ndarray, errors: np.ndarray, class_count: int) -> np.ndarray:
    """Mask the rows whose vote has the same argmax for all values within `values ± errors`."""
    has_known_sign = abs(values) > errors
    mask = np.array(has_known_sign.all(axis=1))
    values, has_known_sign = values[~mask], has_known_sign[~mask]
    min_votes = count_votes(np.where(has_known_sign, values, 0), class_count)
    max_votes = min_votes + _sum_by_class(~has_known_sign, class_count, 1, 1)
    mask[~mask] = (max_votes >= min_votes.max(axis=1, keepdims=True)).sum(axis=1) == 1
    return mask


def _sum_by_class(values: ArrayT, class_count: int, first: int, second: int) -> ArrayT:
    """Add each pair's value, times `first` and `second`, to its first and second class."""
    if isinstance(values, np.ndarray):
        return (_get_incidence_matrix(class_count, first, second) @ values.T).T
    leading, trailing = np.triu_indices(class_count, 1)
    totals = jnp.zeros((values.shape[0], class_count), (1 * values).dtype)
    return totals.at[:, leading].add(first * values).at[:, trailing].add(second * values)


@lru_cache(8)
def _get_incidence_matrix(class_count: int, first: int, second: int) -> csr_array:
    factors = np.where(np.tri(class_count, class_count - 1, -1), second, first).astype(np.int16)
    indptr = np.arange(class_count + 1) * (class_count - 1)
    entries = factors.ravel(), get_pair_indices(class_count).ravel(), indptr
    return csr_array(entries, (class_count, factors.size // 2))
