"""The dual problem, and its optimality conditions.

    minimize    ½ βᵀQβ + pᵀβ
    subject to  lower ≤ β ≤ upper,  and a fixed sum of β over each of some disjoint groups.

Variables are signed (βᵢ = yᵢαᵢ for classification) and lower ≤ 0 ≤ upper always. Padding, held-out
rows and zero weights are variables with both bounds at zero. With g = Qβ + p, a feasible β is
optimal if each group has a *multiplier* such that g is at least the multiplier wherever β can
increase, and at most the multiplier wherever β can decrease. A model's intercept is its negative.

Everything here takes NumPy or JAX arrays, of one problem or of a batch along a leading axis.
"""

from typing import Any, Generic, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxsvm.runtime.arrays import Array, ArrayT, get_namespace, pad, pytree_dataclass

# A variable this many units of rounding from a bound is on it.
_SNAP_ULPS = 8
Index: TypeAlias = Array | slice | int


class State(NamedTuple, Generic[ArrayT]):
    """A feasible point and the objective's gradient there."""

    beta: ArrayT
    gradient: ArrayT

    def select_variables(self: Any, indices: Index) -> "State[ArrayT]":
        return State(self.beta[..., indices], self.gradient[..., indices])

    def select_problems(self: Any, indices: Index) -> "State[ArrayT]":
        return State(self.beta[indices], self.gradient[indices])

    def compute_decrease(self: Any, earlier: "State[ArrayT]") -> ArrayT:
        """Return how far the objective has decreased since an earlier state."""
        return ((earlier.beta - self.beta) * (earlier.gradient + self.gradient)).sum(axis=-1) / 2


@pytree_dataclass
class DualQP(Generic[ArrayT]):
    """Everything about a dual problem except Q, which solvers take beside it."""

    linear: ArrayT
    """(n,) The vector p."""
    lower: ArrayT
    upper: ArrayT
    groups: ArrayT
    """(groups, n) Boolean membership. Only padding may be in no group."""
    totals: ArrayT
    """(groups,) The sum that each group must keep."""

    def broadcast_groups(self, values: ArrayT) -> ArrayT:
        """Give each variable its group's value or, for one group, what broadcasts to that."""
        if self.groups.shape[-2] == 1:
            return values
        return get_namespace(values).where(self.groups, values[..., None], 0).sum(axis=-2)

    def sum_groups(self, values: ArrayT) -> ArrayT:
        """Sum a vector over each group."""
        if self.groups.shape[-2] == 1:
            return values.sum(axis=-1, keepdims=True)
        return get_namespace(values).where(self.groups, values[..., None, :], 0).sum(axis=-1)

    def find_free(self, beta: ArrayT) -> ArrayT:
        """Mark the variables strictly between their bounds."""
        return (beta > self.lower) & (beta < self.upper)

    def compute_extremes(self, state: State[ArrayT]) -> tuple[ArrayT, ArrayT]:
        """Per group: the min gradient where β can increase, the max where it can decrease."""
        xp, (beta, gradient) = get_namespace(state.beta), state
        up = xp.where(beta < self.upper, gradient, np.inf)[..., None, :]
        down = xp.where(beta > self.lower, gradient, -np.inf)[..., None, :]
        if self.groups.shape[-2] > 1:
            up, down = xp.where(self.groups, up, np.inf), xp.where(self.groups, down, -np.inf)
        return up.min(axis=-1), down.max(axis=-1)

    def compute_violation(self, state: State[ArrayT]) -> ArrayT:
        """Return the KKT violation as LIBSVM measures it: zero exactly at an optimum."""
        smallest, largest = self.compute_extremes(state)
        return get_namespace(smallest).maximum((largest - smallest).max(axis=-1), 0)

    def estimate_multipliers(self, state: State[ArrayT]) -> ArrayT:
        """Per group: the mean free gradient or, with none free, the middle of the extremes."""
        xp, is_free = get_namespace(state.beta), self.find_free(state.beta).astype(state.beta.dtype)
        count = self.sum_groups(is_free)
        mean = self.sum_groups(is_free * state.gradient) / xp.maximum(count, 1)
        if xp is np and count.all():
            return mean
        extremes = xp.stack(self.compute_extremes(state))
        is_finite = xp.isfinite(extremes)
        middle = xp.where(is_finite, extremes, 0).sum(axis=0) / xp.maximum(is_finite.sum(axis=0), 1)
        return xp.where(count > 0, mean, middle)

    def compute_reduced_gradient(self, state: State[ArrayT]) -> ArrayT:
        """Return the gradient minus its group's multiplier."""
        return state.gradient - self.broadcast_groups(self.estimate_multipliers(state))

    def compute_kkt_violations(self, beta: ArrayT, reduced_gradient: ArrayT) -> ArrayT:
        """Return each variable's signed KKT violation.

        It is negative where `beta` is at a bound and `reduced_gradient` has the optimal sign.
        """
        xp = get_namespace(beta)
        return xp.maximum(
            xp.where(beta < self.upper, -reduced_gradient, -np.inf),
            xp.where(beta > self.lower, reduced_gradient, -np.inf),
        )

    def compute_duality_gap(self, state: State[ArrayT]) -> ArrayT:
        """Return primal minus dual objective, as a sum of non-negative terms that cannot cancel."""
        xp, reduced = get_namespace(state.beta), self.compute_reduced_gradient(state)
        bound = xp.where(reduced > 0, self.lower, xp.where(reduced < 0, self.upper, state.beta))
        return (reduced * (state.beta - bound)).sum(axis=-1)

    def select_variables(self, indices: Index) -> "DualQP[ArrayT]":
        """Keep some variables, with the totals unchanged."""
        arrays = self.linear, self.lower, self.upper, self.groups
        linear, lower, upper, groups = (array[..., indices] for array in arrays)
        return DualQP(linear, lower, upper, groups, self.totals)

    def select_problems(self, indices: Index) -> "DualQP[ArrayT]":
        """Keep or repeat some problems of a batch."""
        return DualQP(*(array[indices] for array in vars(self).values()))

    def pose_step(self, beta: ArrayT, reduced_gradient: ArrayT) -> "DualQP[ArrayT]":
        """Pose the problem of the best *step* from `beta`.

        Its solution starts at zero and its gradient excludes the multiplier, so float32 spends all
        its digits on the remaining error.
        """
        bounds = self.lower - beta, self.upper - beta
        return DualQP(reduced_gradient, *bounds, self.groups, 0 * self.totals)

    def pad_variables(self, size: int) -> "DualQP[ArrayT]":
        """Extend one problem to `size` with variables that cannot move."""
        linear, lower, upper = (pad(each, size) for each in (self.linear, self.lower, self.upper))
        return DualQP(linear, lower, upper, pad(self.groups.T, size).T, self.totals)

    def get_zero_state(self) -> State[ArrayT]:
        """Return the state at β = 0, which is feasible if the totals are zero."""
        return State(get_namespace(self.linear).zeros_like(self.linear), self.linear)

    def add_step(self, beta: ArrayT, step: ArrayT) -> ArrayT:
        """Add a step, landing exactly on any bound that it reaches up to its own rounding."""
        xp, moved = get_namespace(beta), beta + step
        rounding = _SNAP_ULPS * xp.finfo(step.dtype).eps * abs(step)
        moved = xp.where(moved <= self.lower + rounding, self.lower, moved)
        return xp.where(moved >= self.upper - rounding, self.upper, moved)


HostQP: TypeAlias = DualQP[np.ndarray]
HostState: TypeAlias = State[np.ndarray]
DeviceQP: TypeAlias = DualQP[jax.Array]
DeviceState: TypeAlias = State[jax.Array]
