"""The gradient, with a bound on each row's error, on which every claim of optimality rests.

A variable whose KKT condition holds by more than its gradient's error adds nothing to the violation
or to the duality gap. Every other row is recomputed, at the first accuracy whose bound is
negligible. docs/solvers.md has the derivation.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxsvm.kernels.rounding import bound_product_error, compute_error_norm, compute_resolution
from jaxsvm.problem.batch import Problem
from jaxsvm.problem.qp import HostState, State

# An error is negligible under the first fraction of `tol`, or the second of a larger violation.
_NEGLIGIBLE_TOL_FRACTION, _NEGLIGIBLE_VIOLATION_FRACTION = 0.05, 1e-3


class Certificate(NamedTuple):
    """Each problem's point and gradient, and how far from optimal they can be."""

    state: HostState
    violation: np.ndarray
    """The KKT violation of that gradient; infinite if the gradient is not finite."""
    violation_bound: np.ndarray
    """The largest KKT violation of any gradient within `error_bound` of it."""
    error_bound: np.ndarray


@np.errstate(over="ignore", invalid="ignore")
def certify_state(
    problem: Problem, state: HostState, tol: float, accumulated_error: np.ndarray | None = None
) -> Certificate:
    """Overwrite `state.gradient` wherever its error could change the violation.

    The gradient is one product with the problem's matrix or, if `accumulated_error` bounds its
    error, a sum of updates. Such a sum is always recomputed where it is near the multiplier.
    """
    gram, qp, (beta, gradient) = problem.gram, problem.qp, state
    is_accumulated, violation = accumulated_error is not None, qp.compute_violation(state)
    scaled_tol = tol * problem.compute_tol_scale(state, violation)[:, None]
    error = bound_gradient_error(problem, state) if accumulated_error is None else accumulated_error
    # A solve that stopped far from `tol` needs no second product.
    is_stale = np.broadcast_to(is_accumulated & (violation[:, None] <= scaled_tol), beta.shape)
    is_final = np.full(beta.shape, not is_accumulated and gram.refined is None)
    is_unchecked = ~is_final
    while True:
        negligible = np.maximum(
            _NEGLIGIBLE_TOL_FRACTION * scaled_tol,
            _NEGLIGIBLE_VIOLATION_FRACTION * violation[:, None],
        )
        is_finite = np.logical_and.reduce(np.isfinite(gradient), axis=1)
        selected = is_finite[:, None] & (is_stale | ~(is_final | (error <= negligible)))
        if selected.any():
            violations = qp.compute_kkt_violations(beta, qp.compute_reduced_gradient(state))
            selected &= violations + error > -scaled_tol
        if not selected.any():
            break
        previous, previous_error, remaining = gradient[selected], error[selected], selected.copy()
        # A fresh product is no more accurate for being repeated.
        tier = gram if is_accumulated else gram.refined
        while tier is not None and remaining.any():
            tier_error = bound_gradient_error(replace(problem, gram=tier), state)
            if (mask := remaining & ((tier.refined is None) | (tier_error <= negligible))).any():
                gradient[mask] = tier.matvec(beta, mask)[mask] + qp.linear[mask]
                error[mask], is_final[mask] = tier_error[mask], tier.refined is None
            remaining, tier = remaining & ~mask, tier.refined
        is_stale, is_unchecked = is_stale & ~selected, is_unchecked & ~selected
        # Each recomputed row tests its bound. If one fails, no other row is trusted.
        if (abs(gradient[selected] - previous) > previous_error + error[selected]).any():
            error[is_unchecked] = np.inf
        violation = qp.compute_violation(state)
    smallest = qp.compute_extremes(State(beta, gradient - error))[0]
    largest = qp.compute_extremes(State(beta, gradient + error))[1]
    bound = np.maximum((largest - smallest).max(axis=1), 0)
    violation, bound = (np.where(is_finite, each, np.inf) for each in (violation, bound))
    return Certificate(state, violation, bound, error)


def bound_gradient_error(
    problem: Problem, state: HostState, total_variation: np.ndarray | None = None
) -> np.ndarray:
    """Bound each variable's error in a gradient that is one product with the problem's matrix.

    With `total_variation`, it is a sum of products whose coefficients' absolute values sum to that.
    """
    gram, product = problem.gram, state.gradient - problem.qp.linear
    if total_variation is None and gram.refined is None:
        return compute_resolution(gram.error_factors, state.beta, product)
    coef = state.beta if total_variation is None else total_variation
    norm = compute_error_norm(gram.error_factors.magnitude, coef)
    return bound_product_error(gram.error_factors, norm, product, gram.roundoff)
