"""Choosing the variables that the host works on next, and how many."""

import numpy as np

from jaxsvm.problem.qp import HostQP, HostState
from jaxsvm.solvers.selection import compute_priorities, find_largest
from jaxsvm.training.plan import Plan

# For each violator, this many variables at their bounds may come to move.
_NEAR_VIOLATORS = 6
# With more free variables than fit, the latest to enter retain this fraction of the working set:
# the first if the last one took over that many steps for each variable, and otherwise the second.
_RETAINED_IF_HARD, _RETAINED_IF_EASY, _HARD_STEPS_PER_VARIABLE = 0.6, 0.1, 1.5
# A working set always has this much capacity for entering variables.
_MIN_ENTERING = 256
# The worst violators of each side of each group that it always has.
_WORST_COUNT = 8
# Expensive rows enter only as many at a time as there are support vectors, within this range.
_EXPENSIVE_ENTERING_RANGE = 512, 1536
# A working set is too small once the first fraction of it is free. It should have the second
# multiple of the free variables to be expected, if the third fraction of violators at zero enter.
_MAX_FREE_FRACTION, _CAPACITY_FACTOR, _ENTERING_FRACTION = 0.8, 1.5, 0.5
# With expensive rows, a forecast of this fraction of support vectors calls for the whole matrix.
_MANY_SUPPORT_FRACTION = 0.4
# A low-rank start pays from this many support vectors, and this many working sets of variables.
_LOW_RANK_MIN_SUPPORT, _LOW_RANK_MIN_WORKING_SETS = 1500, 4


class Selector:
    """Remembers how the working sets of one problem have gone."""

    def __init__(self, qp: HostQP, state: HostState):
        self.max_informative_violation = 2 * abs(qp.linear).max() or np.inf
        self.step_count, self._moved_fraction, self._steps_per_variable = 0, 0.0, 0.0
        self._is_cold = not state.beta.any()

    def record_step(self, has_moved: np.ndarray, iteration_count: int) -> None:
        self.step_count += 1
        self._moved_fraction = float(has_moved.mean())
        self._steps_per_variable = iteration_count / len(has_moved)

    def should_try_low_rank(self, beta: np.ndarray, plan: Plan) -> bool:
        """Return True at most once: when a cold start has gathered many support vectors."""
        if not (plan.has_cheap_tiles and self._is_cold):
            return False
        self._is_cold = int(np.count_nonzero(beta)) <= _LOW_RANK_MIN_SUPPORT
        return not self._is_cold and beta.size > _LOW_RANK_MIN_WORKING_SETS * plan.matrix_size

    def estimate_size(
        self, qp: HostQP, beta: np.ndarray, violations: np.ndarray, copies: int, plan: Plan
    ) -> int:
        """Return the variables that a working set should have, or 0 if its size is adequate.

        Working sets that leave free variables out undo one another's work. Where rows are expensive
        and many will be support vectors, symmetry makes the whole matrix cheaper.
        """
        free_count, support_count = np.count_nonzero(qp.find_free(beta)), np.count_nonzero(beta)
        waiting_count = np.count_nonzero((violations > 0) & (beta == 0))
        if self._is_cold and plan.has_expensive_rows and self.step_count == 1:
            forecast = support_count + self._moved_fraction * waiting_count
            if forecast > _MANY_SUPPORT_FRACTION * len(beta) / copies:
                return len(beta)
        if free_count <= _MAX_FREE_FRACTION * plan.matrix_size:
            return 0
        growth = 1 + _ENTERING_FRACTION * waiting_count / support_count
        return int(_CAPACITY_FACTOR * free_count * growth)

    def select_working_set(
        self,
        qp: HostQP,
        state: HostState,
        violations: np.ndarray,
        entry_times: np.ndarray,
        plan: Plan,
    ) -> np.ndarray:
        """Return ascending indices. `entry_times` is when each variable last left a bound, or 0."""
        size, retained = plan.matrix_size, np.flatnonzero(qp.find_free(state.beta))
        support_count = int(np.count_nonzero(state.beta))
        # Where few support vectors are at a bound the data is clean, and strong violators are the
        # likeliest to stay in the model. That is worth favoring if each row is expensive.
        exponent = plan.has_expensive_rows * len(retained) / max(support_count, 1)
        if len(retained) > size - _MIN_ENTERING:
            is_hard = self._steps_per_variable > _HARD_STEPS_PER_VARIABLE
            count = int(size * (_RETAINED_IF_HARD if is_hard else _RETAINED_IF_EASY))
            retained = retained[find_largest(entry_times[retained], count)]
        is_retained, uniforms = np.zeros(len(violations), bool), np.full(len(violations), 0.5)
        is_retained[retained], violators = True, np.flatnonzero(violations > 0)
        rng = np.random.default_rng(self.step_count)
        uniforms[violators] = rng.uniform(1e-12, 1, len(violators))
        priorities = compute_priorities(
            qp, state, violations, is_retained, uniforms, exponent, _WORST_COUNT
        )
        if not plan.has_expensive_rows:
            return np.sort(find_largest(priorities, size))

        entering_count = int(np.clip(support_count, *_EXPENSIVE_ENTERING_RANGE))
        is_eligible = (entry_times > 0) | (priorities == np.inf)
        unseen = np.flatnonzero(~is_eligible & (violations > 0))
        is_eligible[unseen[find_largest(priorities[unseen], entering_count)]] = True
        candidates = np.flatnonzero(is_eligible)
        size = min(size, len(retained) + 2 * entering_count)
        return np.sort(candidates[find_largest(priorities[candidates], size)])


def find_active_set(
    qp: HostQP, beta: np.ndarray, violations: np.ndarray, violation: float, plan: Plan
) -> np.ndarray:
    """Return the free variables, the violators, and those that are nearest to violating."""
    active, is_free = np.flatnonzero(violations > -violation), qp.find_free(beta)
    violator_count = np.count_nonzero((violations > 0) & ~is_free)
    count = int(np.count_nonzero(is_free) + _NEAR_VIOLATORS * violator_count)
    if plan.has_expensive_rows or count >= len(active):
        return active
    return np.sort(active[find_largest(np.where(is_free, np.inf, violations)[active], count)])
