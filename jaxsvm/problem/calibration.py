"""Probability calibration of decision values.

Platt (1999), "Probabilistic outputs for support vector machines", and the second method of Wu, Lin
and Weng (2004), "Probability estimates for multi-class classification by pairwise coupling".
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from jaxsvm.runtime.arrays import ArrayT, get_namespace

# Newton's method on two parameters reaches this gradient tolerance well within these limits.
_MAX_NEWTON_STEPS, _MAX_BACKTRACKING_STEPS, _GRADIENT_TOL = 50, 30, 1e-7
# A probability must increase with the decision value, even if the held-out values disagree.
_MIN_SLOPE = 1e-3
# As in LIBSVM, pairwise probabilities exclude 0 and 1, which keeps coupling well posed.
_MIN_PROBABILITY = 1e-7
# Over this range of minority class sizes, the weight of the free-offset sigmoid rises from 0 to 1.
_FREE_OFFSET_ROW_RANGE = (8, 24)
# Below that range, its weight is positive only if the likelihood ratio statistic exceeds this.
_MIN_TEST_STATISTIC = 0.1
# Over this range of sizes of the largest class, the weight of the pooled slope falls from 1 to 0.
_POOLED_SLOPE_ROW_RANGE = (4, 12)
# Platt's targets oversmooth such small samples: the coupled argmax would differ from the vote.
_POOLED_SLOPE_FACTOR = 1.5


class SigmoidEstimate(NamedTuple):
    """Two sigmoids expit(slope·value + offset), for one problem or for each of a batch.

    The first has a free offset. The second preserves the uncalibrated decision boundary.
    """

    slope: np.ndarray
    offset: np.ndarray
    boundary_slope: np.ndarray
    boundary_offset: np.ndarray
    test_statistic: np.ndarray
    """The likelihood ratio statistic of the first sigmoid against the second."""
    row_count: np.ndarray
    """The size of the minority class."""


CONSTANT_SIGMOID = SigmoidEstimate(*np.array([40.0, 0.0, np.nan, 0.0, np.inf, np.inf]))
"""Maps the constant decision value ±1 of a problem with an empty class to probability 1 or 0."""


def estimate_sigmoid(
    held_out_values: np.ndarray,
    training_values: np.ndarray,
    signs: np.ndarray,
    weights: np.ndarray,
    costs: np.ndarray,
) -> SigmoidEstimate:
    """Fit both sigmoids along the last axis, where padding has a sign of zero.

    `weights` are the sample weights, and `costs` their products with the class weights.
    """
    masks = np.stack([signs > 0, signs < 0])
    row_counts, totals = masks.sum(axis=-1), (masks * weights).sum(axis=-1)
    # Platt's targets are smoothed according to the sample size.
    positives, negatives = np.maximum(totals, row_counts)[..., None]
    targets = np.where(signs > 0, 1 - 1 / (positives + 2), 1 / (negatives + 2))
    sample = targets, weights / weights.sum(axis=-1, keepdims=True)
    # `predict` multiplies the odds by the ratio of the class weights, which this offset cancels.
    positive_cost, negative_cost = (masks * costs).sum(axis=-1) / totals
    boundary_offset = np.log(negative_cost / positive_cost)
    slope, offset, loss = _fit_logistic(held_out_values, *sample)
    boundary_slope, _, boundary_loss = _fit_logistic(held_out_values, *sample, boundary_offset)
    # A small sample of held-out values can rank the classes in reverse.
    min_slope = _fit_logistic(training_values, *sample, boundary_offset)[0]
    boundary = np.maximum(boundary_slope, min_slope), boundary_offset
    statistic = 2 * row_counts.sum(axis=0) * (boundary_loss - loss)
    return SigmoidEstimate(slope, offset, *boundary, statistic, row_counts.min(axis=0))


def combine_sigmoids(
    estimates: SigmoidEstimate, max_class_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each problem's slope and offset, shrunk to its boundary if a class is small."""
    slope, offset, boundary_slope, boundary_offset, statistic, row_count = estimates
    unpooled = np.interp(max_class_size, _POOLED_SLOPE_ROW_RANGE, (0, 1))
    is_fitted = ~np.isnan(boundary_slope)
    pooled = _POOLED_SLOPE_FACTOR * np.median(boundary_slope[is_fitted]) if is_fitted.any() else 1
    shrunk = np.where(is_fitted, boundary_slope, pooled) ** unpooled * pooled ** (1 - unpooled)
    significance = 1 - _MIN_TEST_STATISTIC / np.maximum(statistic, _MIN_TEST_STATISTIC)
    min_weight = np.interp(row_count, _FREE_OFFSET_ROW_RANGE, (0, 1))
    weight = np.maximum(unpooled * (row_count > 1) * significance, min_weight)
    return weight * slope + (1 - weight) * shrunk, weight * offset + (1 - weight) * boundary_offset


def _fit_logistic(
    values: np.ndarray, targets: np.ndarray, weights: np.ndarray, offset: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the slope, the offset (free if None) and the log loss; `weights` sum to 1."""

    def compute_mean(terms: np.ndarray) -> np.ndarray:
        return np.einsum("...i,...i->...", weights, terms)[..., None]

    def compute_loss(slope: np.ndarray, shift: np.ndarray) -> np.ndarray:
        logits = slope * scaled + shift
        # Equal to logaddexp(0, logits), and several times faster.
        return compute_mean(np.log1p(np.exp(-abs(logits))) + ((logits > 0) - targets) * logits)

    is_free = offset is None
    center = is_free * compute_mean(values)
    scale = np.sqrt(compute_mean((values - center) ** 2))
    scale[~(scale > 1e-12 * abs(center))] = 1
    scaled, base_rate = (values - center) / scale, compute_mean(targets)
    base_logit = np.log(base_rate / (1 - base_rate))
    slope, shift = np.zeros(scale.shape), base_logit if is_free else np.asarray(offset)[..., None]
    loss = compute_loss(slope, shift)
    for _ in range(_MAX_NEWTON_STEPS):
        predicted = expit(slope * scaled + shift)
        residuals, curvatures = predicted - targets, predicted * (1 - predicted) + 1e-12
        slope_grad, shift_grad = compute_mean(residuals * scaled), is_free * compute_mean(residuals)
        if not (is_active := np.maximum(abs(slope_grad), abs(shift_grad)) > _GRADIENT_TOL).any():
            break
        # Centered on the curvature-weighted mean, the Hessian is diagonal.
        mean = is_free * compute_mean(curvatures * scaled) / compute_mean(curvatures)
        variance = compute_mean(curvatures * (scaled - mean) ** 2) + 1e-12
        slope_step = is_active * (slope_grad - mean * shift_grad) / variance
        shift_step = is_active * shift_grad / compute_mean(curvatures) - mean * slope_step
        for _ in range(_MAX_BACKTRACKING_STEPS):
            new_loss = compute_loss(slope - slope_step, shift - shift_step)
            if not (is_rejected := new_loss > loss + 1e-15).any():
                break
            slope_step, shift_step = slope_step / (1 + is_rejected), shift_step / (1 + is_rejected)
        slope, shift, loss = slope - slope_step, shift - shift_step, new_loss
    if is_free:
        shift = np.where(slope > _MIN_SLOPE, shift, base_logit)
    slope = np.maximum(slope, _MIN_SLOPE)
    loss, slope = compute_loss(slope, shift), slope / scale
    return slope[..., 0], (shift - slope * center)[..., 0], loss[..., 0]


def couple_probabilities(pairwise: ArrayT, class_count: int) -> ArrayT:
    """Convert (rows, pairs) probabilities of each pair's first class to (rows, classes).

    With rᵢⱼ = P(i | i or j), minimizes Σ (rⱼᵢ pᵢ - rᵢⱼ pⱼ)² subject to Σ p = 1.
    """
    xp, identity = get_namespace(pairwise), np.eye(class_count, dtype=pairwise.dtype)
    clipped = xp.clip(pairwise, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    first, second = np.triu_indices(class_count, 1)
    table = np.full((class_count, class_count), 2 * len(first))
    table[first, second], table[second, first] = np.arange(2 * len(first)).reshape(2, -1)
    r = xp.take(xp.concatenate([clipped, 1 - clipped, 0 * clipped[:, :1]], axis=1), table, axis=1)
    # Adding the squared constraint makes the matrix positive definite and only rescales p.
    system = 1 - r * r.transpose(0, 2, 1) + identity * (r**2).sum(axis=1)[:, None]
    solution = xp.linalg.solve(system, xp.ones_like(system[..., :1]))[..., 0]
    solution = xp.maximum(solution, np.finfo(clipped.dtype).tiny)
    return solution / solution.sum(axis=1, keepdims=True)
