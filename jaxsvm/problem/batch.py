"""A batch of dual problems over one kernel matrix. A single fit is a batch of one."""

from dataclasses import dataclass

import numpy as np

from jaxsvm.gram.indexed import IndexedGram
from jaxsvm.problem.qp import HostQP, HostState, State


@dataclass(frozen=True)
class Problem:
    """Problems with equally many variables, along the first axis of every array."""

    gram: IndexedGram
    qp: HostQP
    tol_scale: np.ndarray
    """The size that `tol` is relative to; if `uses_margin_scale`, the smallest non-zero margin."""
    uses_margin_scale: bool = False
    """Whether `tol` is relative to the margin of a nu-classifier, which is found by solving."""
    min_squared_norm: np.ndarray | None = None
    """(problems, 2) The ‖w‖² under which there is no margin, in float32 and in float64."""

    def __len__(self) -> int:
        return len(self.tol_scale)

    @property
    def variable_count(self) -> int:
        return self.qp.linear.shape[1]

    def select_problems(self, indices: np.ndarray) -> "Problem":
        """Keep or repeat some problems."""
        gram, qp = self.gram.select_problems(indices), self.qp.select_problems(indices)
        norms = None if self.min_squared_norm is None else self.min_squared_norm[indices]
        return Problem(gram, qp, self.tol_scale[indices], self.uses_margin_scale, norms)

    def select_variables(self, indices: np.ndarray) -> "Problem":
        """Restrict the problems to some variables, for a working set or an active set."""
        gram, qp = self.gram.select_variables(indices), self.qp.select_variables(indices)
        return Problem(gram, qp, self.tol_scale, self.uses_margin_scale)

    def compute_state(self, beta: np.ndarray) -> HostState:
        """Pair β with its gradient, computed from scratch."""
        return State(beta, self.qp.linear + (self.gram.matvec(beta) if beta.any() else 0))

    def compute_margin(self, state: HostState) -> np.ndarray:
        """Return ρ, half the difference between a nu-classifier's two multipliers."""
        return self.qp.estimate_multipliers(state) @ np.array([0.5, -0.5])

    @np.errstate(over="ignore", invalid="ignore")
    def compute_tol_scale(self, state: HostState, violation: np.ndarray) -> np.ndarray:
        """Return each problem's scale of `tol`, which is infinite if there is no margin.

        While the violation exceeds the margin, it is its own scale.
        """
        if not self.uses_margin_scale:
            return self.tol_scale
        scale = np.maximum(abs(self.compute_margin(state)), violation)
        has_no_margin = scale <= self.tol_scale
        if self.min_squared_norm is not None:
            threshold = self.min_squared_norm[:, int(self.gram.backend.is_float64)]
            has_no_margin |= (state.beta * state.gradient).sum(axis=1) < threshold
        return np.where(has_no_margin, np.inf, scale)
