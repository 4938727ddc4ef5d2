"""Bounds on the rounding error of kernel values and of their weighted sums.

docs/solvers.md derives them, by the probabilistic model of Higham and Mary (2019), "A new approach
to probabilistic rounding error analysis".
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxsvm.runtime.arrays import Array

# Rows above this sensitivity get their float64 distances from differences. The expanded square of
# the other rows has an error of at most 1e-11.
MAX_EXPANDED_SENSITIVITY = 1e5
MAX_FLOAT32_SENSITIVITY = 1024.0  # Above this, the float32 expanded square's error can be 6e-5.
FUNCTION_SENSITIVITY = 4.0  # Units of roundoff for exp or tanh and the adjacent operations.
SUMMATION_SENSITIVITY = 32.0  # Units of roundoff for summing a tile: √(about 1,000 terms).
# A sum of independent errors, each uniform within its bound, exceeds this multiple of the bounds'
# 2-norm with probability under 2 exp(-3·5²/2) = 1e-16.
_TAIL_BOUND_FACTOR = 5.0
_MIN_FLOAT32_MAGNITUDE = 1e-12  # Float32 values below its square lose digits to underflow.


class ErrorFactors(NamedTuple):
    """Per-row factors such that, with the unit roundoff u, for all rows i and j:

    |k(i, j)| ≤ magnitude[i] magnitude[j], and the bounds on what each rounding adds to its computed
    value have a 2-norm of at most that times u sensitivity[i].
    """

    magnitude: Array
    sensitivity: Array

    def select(self, index: Array | slice | tuple[slice, None]) -> "ErrorFactors":
        """Return the factors of the rows at `index`."""
        return ErrorFactors(self.magnitude[index], self.sensitivity[index])


def get_roundoff(dtype: DTypeLike) -> float:
    """Return the unit roundoff of a floating-point type: half of its epsilon."""
    return float(np.finfo(dtype).eps) / 2


def concatenate_factors(chunks: list[ErrorFactors]) -> ErrorFactors:
    """Concatenate the factors of consecutive chunks of rows, in float64 on the host.

    If they come from float32 rows whose values all underflow, the sensitivity is infinite.
    """
    magnitude, sensitivity = (np.concatenate(arrays) for arrays in zip(*chunks, strict=True))
    if magnitude.dtype == np.float32 and magnitude.max() < _MIN_FLOAT32_MAGNITUDE:
        sensitivity[:] = np.inf
    return ErrorFactors(magnitude.astype(float), sensitivity.astype(float))


@np.errstate(over="ignore", invalid="ignore")
def compute_error_norm(magnitude: Array, coef: np.ndarray) -> np.ndarray:
    """Return the 2-norm of a product's coefficients times their magnitudes, along the last axis."""
    return np.sqrt(np.square(magnitude * coef).sum(axis=-1, keepdims=True))


@np.errstate(over="ignore", invalid="ignore")
def bound_product_error(
    factors: ErrorFactors, error_norm: np.ndarray, product: np.ndarray | float, roundoff: float
) -> np.ndarray:
    """Bound the error of `product`, the computed Σⱼ k(i, j) coef[j], for each row i of `factors`.

    `error_norm` is from `compute_error_norm`. The rounding of row i's norm is common to all
    terms, and so scales with the product itself.
    """
    relative_error = roundoff * np.sqrt(factors.sensitivity**2 + SUMMATION_SENSITIVITY**2)
    bound = _TAIL_BOUND_FACTOR * relative_error * (factors.magnitude * error_norm + np.abs(product))
    return np.fmin(bound, np.inf, out=np.asarray(bound))


@np.errstate(over="ignore", invalid="ignore")
def compute_resolution(factors: ErrorFactors, coef: np.ndarray, product: np.ndarray) -> np.ndarray:
    """Return the error of `product`, K @ coef, under the most accurate float64 evaluation."""
    norm = compute_error_norm(factors.magnitude, coef)
    sensitivity = np.minimum(factors.sensitivity, MAX_EXPANDED_SENSITIVITY)
    resolution = get_roundoff(np.float64) * sensitivity * (factors.magnitude * norm + abs(product))
    return np.fmin(resolution, np.inf, out=resolution)
