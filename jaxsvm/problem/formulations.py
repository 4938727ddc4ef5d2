"""Each kind of support vector machine, reduced to the one dual problem."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxsvm.problem.qp import DualQP, HostQP, State
from jaxsvm.runtime.arrays import ArrayT, Scalar, get_namespace

# For normal data, the standard deviation is this multiple of the median absolute deviation.
_DEVIATION_PER_MAD = 1.48
# A one-class offset is lowered by at least this fraction of the gradient's size, for its rounding.
_OFFSET_RTOL = 1e-11
# Boundary rows must be inliers, so it is also lowered by this fraction of a prediction's tolerance.
_OFFSET_TOL_FRACTION = 0.5
REGRESSION_COPIES = 2
"""The variables for each row in regression."""


def pose_classification(signs: ArrayT, costs: ArrayT) -> DualQP[ArrayT]:
    """Pose min ½‖w‖² + Σ costᵢ ξᵢ subject to signᵢ (w·φ(xᵢ) + b) ≥ 1 - ξᵢ and ξ ≥ 0.

    Then w = Σ βᵢ φ(xᵢ), and b is minus the multiplier.
    """
    xp = get_namespace(signs)
    return DualQP(
        linear=-signs,
        lower=xp.where(signs < 0, -costs, 0),
        upper=xp.where(signs > 0, costs, 0),
        groups=xp.ones_like(signs, bool)[..., None, :],
        totals=xp.zeros_like(signs[..., :1]),
    )


def pose_nu_classification(signs: ArrayT, bounds: ArrayT, total: ArrayT) -> DualQP[ArrayT]:
    """Pose the nearest points of the two classes' reduced convex hulls, each scaled by `total`.

    The classes' multipliers are ±ρ - b, and β / ρ solves the C-problem with costs bounds / ρ.
    Bounds that cannot be reached give the maximal-margin classifier.
    """
    xp, box = get_namespace(signs), pose_classification(signs, bounds)
    groups = xp.stack([signs > 0, signs < 0], axis=-2)
    return DualQP(0 * signs, box.lower, box.upper, groups, xp.stack([total, -total], axis=-1))


def pose_regression(targets: ArrayT, costs: ArrayT, epsilon: Scalar) -> DualQP[ArrayT]:
    """Pose min ½‖w‖² + Σ costᵢ max(|w·φ(xᵢ) + b - targetᵢ| - epsilon, 0).

    Row i has variables 2i, for lying above the tube, and 2i + 1, for below; its coefficient is
    their sum. b is minus the multiplier.
    """
    xp = get_namespace(targets)
    signs = xp.tile(xp.asarray([1, -1], targets.dtype), targets.shape)
    box = pose_classification(signs, xp.repeat(costs, 2, axis=-1))
    return replace(box, linear=signs * epsilon - xp.repeat(targets, 2, axis=-1))


def split_regression_coef(coef: np.ndarray) -> np.ndarray:
    """Return the variables of `pose_regression` whose sums are `coef`."""
    return np.stack([np.maximum(coef, 0), np.minimum(coef, 0)], axis=-1).reshape(len(coef), -1)


def pose_nu_regression(targets: np.ndarray, costs: np.ndarray, nu: float) -> HostQP:
    """Pose regression with the tube's width chosen too. The two multipliers are -b ∓ epsilon."""
    box = pose_regression(targets, costs, 0.0)
    hulls = pose_nu_classification(np.sign(box.upper + box.lower), 0 * box.upper, costs.sum(-1))
    return replace(box, groups=hulls.groups, totals=nu * hulls.totals / 2)


def pose_one_class(weights: ArrayT, nu: Scalar, diagonal: Scalar = 0.0) -> DualQP[ArrayT]:
    """Pose the plane that separates the data from the origin, whose offset is the multiplier.

    Given K's `diagonal`, pose the smallest enclosing sphere, whose center is Σ βᵢ φ(xᵢ) / Σ β.
    """
    total: Any = nu * weights.sum(axis=-1, keepdims=True)
    box = pose_classification(get_namespace(weights).ones_like(weights), weights)
    return replace(box, linear=0 * weights - total / 2 * diagonal, totals=total)


def compute_target_scale(targets: ArrayT, weights: ArrayT) -> tuple[Any, Any]:
    """Return the targets' weighted median, and the spread that is the scale of `tol`.

    If most targets are equal, the others are too few to justify a looser `tol`, so their spread
    counts only where it is under 1.
    """
    xp = get_namespace(targets)

    def compute_median(values: ArrayT, weights: ArrayT) -> Any:
        order = values.argsort()
        cumulative = weights[order].cumsum()
        return values[order[cumulative.searchsorted(cumulative[-1] / 2)]]

    center = compute_median(targets, weights)
    deviations = abs(targets - center)
    spread = _DEVIATION_PER_MAD * compute_median(deviations, weights)
    if xp is np and spread > 0:
        return center, spread
    others = _DEVIATION_PER_MAD * compute_median(deviations, weights * (deviations > 0))
    return center, xp.where(spread > 0, spread, xp.where((others > 0) & (others < 1), others, 1))


def compute_one_class_tol_scale(qp: DualQP[ArrayT], kernel_scale: ArrayT) -> ArrayT:
    """Return the scale of `tol`: with a small nu or kernel, every gradient is small."""
    xp = get_namespace(qp.totals)
    scale = xp.minimum(qp.totals[..., 0], 1) * xp.minimum(kernel_scale, 1)
    return xp.where(scale > 0, scale, 1)


def compute_one_class_offset(
    qp: DualQP[ArrayT], state: State[ArrayT], error_bound: Scalar, prediction_tol: Scalar
) -> ArrayT:
    """Return an offset that only rows at their upper bound, at most nu of the weight, are below.

    That still holds if the gradient errs by `error_bound`, or predictions by a quarter of
    `prediction_tol`.
    """
    xp = get_namespace(state.beta)
    offset = xp.minimum(qp.estimate_multipliers(state), qp.compute_extremes(state)[0])[..., 0]
    rounding = _OFFSET_RTOL * (abs(state.gradient) + abs(qp.linear)).max(axis=-1)
    allowance = xp.maximum(error_bound, _OFFSET_TOL_FRACTION * prediction_tol)
    return offset - xp.maximum(rounding, allowance)
