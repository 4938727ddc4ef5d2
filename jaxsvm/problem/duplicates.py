"""Exact merging of duplicate rows into one variable, and distribution of its coefficient."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxsvm.runtime.containers import Rows, compare_rows, hash_rows, is_matrix, mix_bits

# Rounding error of the cumulative weights, as a fraction of the group's bound.
_BOUND_RTOL = 1e-11


@dataclass(frozen=True)
class DistinctRows:
    """The rows with positive weight, in groups of equal rows with equal keys.

    Groups are sorted by row hash, within each key if `group_by_key`, so the solver's problem is
    invariant to the order of the input and to repeated rows.
    """

    members: np.ndarray
    """Row indices, sorted by group and ascending within a group."""
    starts: np.ndarray
    """The offset of each group in `members`."""
    member_weights: np.ndarray

    @cached_property
    def rows(self) -> np.ndarray:
        """The first row index of each group."""
        return self.members[self.starts]

    @cached_property
    def member_groups(self) -> np.ndarray:
        """The group index of each of `members`."""
        return self.starts.searchsorted(np.arange(len(self.members)), "right") - 1

    @cached_property
    def weights(self) -> np.ndarray:
        """The total weight of each group."""
        return np.add.reduceat(self.member_weights, self.starts)

    def sum_groups(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` of shape (..., rows) over each group."""
        return np.add.reduceat(values[..., self.members], self.starts, axis=-1)

    def distribute_coef(
        self, coef: np.ndarray, bound_scale: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Distribute (outputs, groups) `coef`; return the support's row indices and coefficients.

        A group's rows are filled in order, each up to its weight times `bound_scale`, which
        broadcasts against `coef`. If that is None, coefficients are proportional to the weights.
        """
        is_used = np.asarray(coef.any(axis=0))[self.member_groups]
        groups = self.member_groups[is_used]
        row_coef = coef[:, groups]
        duplicates = np.flatnonzero(np.bincount(self.member_groups)[groups] > 1)
        groups, group_coef = groups[duplicates], row_coef[:, duplicates]
        weights, totals = self.member_weights[is_used][duplicates], self.weights[groups]
        fractions = weights / totals
        if bound_scale is None:
            row_coef[:, duplicates] *= fractions
        elif len(duplicates):
            preceding = fractions.cumsum() - fractions
            preceding -= preceding[np.searchsorted(groups, groups)]
            scale = np.broadcast_to(bound_scale, coef.shape)[:, groups]
            # With an infinite bound, or no problem, `remaining` is 0 or NaN: not at the bound.
            with np.errstate(invalid="ignore"):
                remaining = abs(group_coef) / (scale * totals) - preceding
                at_bound = remaining >= fractions - _BOUND_RTOL
                filled = np.where(at_bound, weights, remaining * totals)
                filled = np.where(remaining > _BOUND_RTOL, np.sign(group_coef) * scale * filled, 0)
            row_coef[:, duplicates] = np.where((preceding == 0) & ~at_bound, group_coef, filled)
        is_support = row_coef.any(axis=0)
        return self.members[is_used][is_support], row_coef[:, is_support]


def merge_duplicates(
    X: Rows, keys: np.ndarray, weights: np.ndarray, group_by_key: bool = True
) -> DistinctRows:
    """Group equal rows of X with equal `keys` (labels or targets). Non-numeric rows all differ."""
    hashes = hash_rows(X) if is_matrix(X) else mix_bits(np.arange(len(keys)))
    members = np.flatnonzero(weights > 0)
    members = members[np.lexsort((hashes[members], keys[members])[:: 1 if group_by_key else -1])]
    current, previous = members[1:], members[:-1]
    is_duplicate = np.zeros(len(members), bool)
    is_duplicate[1:] = (hashes[current] == hashes[previous]) & (keys[current] == keys[previous])
    if len(candidates := np.flatnonzero(is_duplicate)):
        is_duplicate[candidates] = compare_rows(X, members[candidates], members[candidates - 1])
    return DistinctRows(members, np.flatnonzero(~is_duplicate), weights[members])
