"""Kernels on numeric rows, dense or sparse."""

from abc import abstractmethod
from dataclasses import field

import jax
import numpy as np
from jax import lax
from scipy import sparse
from scipy.spatial.distance import cdist

from jaxsvm.kernels.base import Kernel
from jaxsvm.kernels.pairwise import (
    InnerProducts,
    RowBlock,
    apply_cached,
    compute_inner_products,
    compute_squared_distances,
    compute_squared_norms,
    expand_squared_distances,
    fill_vector,
    has_sparse_operand,
    sum_pairwise_terms,
    sum_row_terms,
    unwrap_rows,
    use_guarded_distances,
)
from jaxsvm.kernels.rounding import (
    FUNCTION_SENSITIVITY,
    MAX_EXPANDED_SENSITIVITY,
    MAX_FLOAT32_SENSITIVITY,
    ErrorFactors,
    get_roundoff,
)
from jaxsvm.runtime.arrays import Array, get_namespace, pytree_dataclass, split_range
from jaxsvm.runtime.containers import Rows, drop_empty_columns, is_matrix, is_on_device

_PAIRWISE_TERM_COST = 6  # The time of `sum_pairwise_terms` relative to a matrix product.
_MAX_AUGMENTED_FEATURES = 30  # Up to this width, appending norms is faster than three passes.
_MIN_DENSE_FRACTION = 0.02  # From this density, dense differences are faster than sparse ones.
_NEGLIGIBLE_EXPONENT = 40  # exp(-40) is below float64's roundoff.


def _compute_sum_sensitivity(X: Rows) -> Array:
    """Return the units of roundoff in a sum over each row's features, including their rounding."""
    rows = unwrap_rows(X)
    term_count = np.diff(rows.indptr) if sparse.issparse(rows) else rows.shape[1]
    return fill_vector(X, 1) * (term_count + 4) ** 0.5


class _NumericKernel(Kernel):
    def check_domain(self, X: Rows) -> None:
        if not is_matrix(X):
            raise ValueError(f"{type(self).__name__} takes rows of numbers; got non-numeric rows.")


class _InnerProductKernel(_NumericKernel):
    """A function of x·y."""

    requires_features = False

    @property
    def base_kernel(self) -> Kernel:
        return Linear()

    def block(self, X: Rows, Y: Rows) -> Array:
        return self.apply_profile(compute_inner_products(X, Y))

    def diagonal(self, X: Rows) -> Array:
        return self.apply_profile(compute_squared_norms(X))


@pytree_dataclass
class Linear(_InnerProductKernel):
    """k(x, y) = x·y."""

    is_positive_semidefinite = True

    def compute_error_factors(self, X: Rows) -> ErrorFactors:
        return ErrorFactors(compute_squared_norms(X) ** 0.5, _compute_sum_sensitivity(X))


@pytree_dataclass
class Polynomial(_InnerProductKernel):
    """k(x, y) = (gamma x·y + coef0)^degree, for a non-negative integer `degree`."""

    degree: int = field(default=3, metadata={"static": True})
    gamma: float = 1.0
    coef0: float = 0.0

    def apply_profile(self, values: Array) -> Array:
        return _compute_power(self.gamma * values + self.coef0, self.degree)

    def compute_error_factors(self, X: Rows) -> ErrorFactors:
        bound = abs(self.gamma) * compute_squared_norms(X) + abs(self.coef0)
        sensitivity = self.degree * (_compute_sum_sensitivity(X) + 1)
        return ErrorFactors(_compute_power(bound**0.5, self.degree), sensitivity)

    @property
    def is_positive_semidefinite(self) -> bool:
        return bool(self.gamma >= 0 and self.coef0 >= 0)


@pytree_dataclass
class Sigmoid(_InnerProductKernel):
    """k(x, y) = tanh(gamma x·y + coef0). Its matrices are usually indefinite."""

    gamma: float = 1.0
    coef0: float = 0.0
    is_positive_semidefinite = False

    def apply_profile(self, values: Array) -> Array:
        return get_namespace(values).tanh(self.gamma * values + self.coef0)

    def compute_error_factors(self, X: Rows) -> ErrorFactors:
        # |tanh z| ≤ |z|, and tanh does not amplify an error in z.
        bound = abs(self.gamma) * compute_squared_norms(X) + abs(self.coef0)
        return ErrorFactors(bound**0.5, _compute_sum_sensitivity(X) + FUNCTION_SENSITIVITY)


@pytree_dataclass
class Tanimoto(_NumericKernel):
    """k(x, y) = x·y / (x·x + y·y - x·y), and 1 between zero rows: Jaccard's index on 0/1 rows."""

    requires_features = False
    is_positive_semidefinite = True

    def block(self, X: Rows, Y: Rows) -> Array:
        products = compute_inner_products(X, Y)
        union = compute_squared_norms(X)[:, None] + compute_squared_norms(Y)[None, :] - products
        return (products + (union == 0)) / (union + (union == 0))

    def compute_error_factors(self, X: Rows) -> ErrorFactors:
        # The denominator is at least |x·y| and a third of the sum of its terms' magnitudes.
        return ErrorFactors(fill_vector(X, 1), 4 * _compute_sum_sensitivity(X))

    def diagonal(self, X: Rows) -> Array:
        return fill_vector(X, 1)


@pytree_dataclass
class _DistanceKernel(_NumericKernel):
    """k(x, y) = exp(-gamma distance(x, y))."""

    gamma: float = 1.0
    is_stationary = True

    @abstractmethod
    def compute_distances(self, X: Rows, Y: Rows) -> Array:
        """Compute the distance between each pair of rows."""

    @abstractmethod
    def _compute_paired_distances(self, A: sparse.csr_array, B: sparse.csr_array) -> Array:
        """Compute the distance between each A[i] and B[i] from their difference."""

    def block(self, X: Rows, Y: Rows) -> Array:
        return self._correct_distant_rows(self.apply_profile(self.compute_distances(X, Y)), X, Y)

    def diagonal(self, X: Rows) -> Array:
        return fill_vector(X, 1)

    def compute_error_factors(self, X: Rows) -> ErrorFactors:
        return ErrorFactors(fill_vector(X, 1), self._compute_sensitivity(X))

    def _compute_sensitivity(self, X: Rows) -> Array:
        # ‖y‖₁ ≤ 3‖x‖₁ + the distance, and the kernel decays faster than that distance grows.
        bound = 4 * abs(self.gamma) * sum_row_terms(_compute_abs, X) + 1
        return _compute_sum_sensitivity(X) * bound + FUNCTION_SENSITIVITY

    def _correct_dense_block(self, values: np.ndarray, X: np.ndarray, Y: np.ndarray) -> Array:
        return values

    def _find_distant_rows(self, X: Rows) -> np.ndarray:
        return np.flatnonzero(self._compute_sensitivity(X) > MAX_EXPANDED_SENSITIVITY)

    def _correct_distant_rows(self, values: Array, X: Rows, Y: Rows) -> Array:
        """Recompute, from differences, float64 host `values` between rows far from the origin.

        The error bound of either row holds for a value, so one row near the origin is sufficient.
        """
        if not isinstance(values, np.ndarray) or values.dtype != np.float64:
            return values
        if not len(columns := apply_cached(self._find_distant_rows, Y, self)):
            return values
        if len(rows := apply_cached(self._find_distant_rows, X, self)):
            A, B, index = unwrap_rows(X)[rows], unwrap_rows(Y)[columns], np.ix_(rows, columns)
            if has_sparse_operand(A, B):
                values[index] = self._evaluate_sparse_pairs(*map(sparse.csr_array, (A, B)))
            else:
                values[index] = self._correct_dense_block(values[index], A, B)
        return values

    def _evaluate_sparse_pairs(self, A: sparse.csr_array, B: sparse.csr_array) -> Array:
        """Evaluate a block, from differences for each pair whose value may not be negligible."""
        stacked = drop_empty_columns(sparse.vstack([A, B], "csr"))[1]
        if stacked.nnz >= _MIN_DENSE_FRACTION * stacked.shape[0] * stacked.shape[1]:
            return self.block(*map(RowBlock, np.split(stacked.toarray(), [A.shape[0]])))
        distances = np.asarray(self.compute_distances(A, B))
        sensitivities = np.add.outer(*map(self._compute_sensitivity, (A, B)))
        min_exponents = self.gamma * distances - 4 * get_roundoff(float) * sensitivities
        rows, columns = np.nonzero(~(min_exponents > _NEGLIGIBLE_EXPONENT))
        for chunk in split_range(len(rows), A.nnz // A.shape[0] + B.nnz // B.shape[0], 1 << 21):
            i, j = rows[chunk], columns[chunk]
            distances[i, j] = self._compute_paired_distances(A[i], B[j])
        return self.apply_profile(distances)

    @property
    def base_kernel(self) -> Kernel:
        return _PairwiseDistance(type(self)())

    def apply_profile(self, values: Array) -> Array:
        xp = get_namespace(values)
        return xp.exp(-self.gamma * xp.maximum(values, 0))

    @property
    def is_positive_semidefinite(self) -> bool:
        return bool(self.gamma >= 0)


@pytree_dataclass
class _PairwiseDistance(Kernel):
    """The distance function of `kernel`."""

    kernel: _DistanceKernel

    def block(self, X: Rows, Y: Rows) -> Array:
        return self.kernel.compute_distances(X, Y)

    @property
    def is_stationary(self) -> bool:
        return self.kernel.is_stationary


@pytree_dataclass
class RBF(_DistanceKernel):
    """k(x, y) = exp(-gamma ‖x - y‖²)."""

    requires_features = False

    def compute_distances(self, X: Rows, Y: Rows) -> Array:
        return expand_squared_distances(X, Y)

    def _compute_sensitivity(self, X: Rows) -> Array:
        # With s = √gamma ‖x‖ and t = √gamma ‖x - y‖, the magnitudes of the exponent's terms sum to
        # at most (2s + t)², and (2s + t)² exp(-t²) ≤ (2s + 0.61)² for all t.
        bound = (2 * (abs(self.gamma) * compute_squared_norms(X)) ** 0.5 + 0.61) ** 2
        return _compute_sum_sensitivity(X) * bound + FUNCTION_SENSITIVITY

    def _compute_paired_distances(self, A: sparse.csr_array, B: sparse.csr_array) -> Array:
        return compute_squared_norms(A - B)

    def _correct_dense_block(self, values: np.ndarray, X: np.ndarray, Y: np.ndarray) -> Array:
        return self.apply_profile(cdist(X, Y, "sqeuclidean"))

    def _evaluate_guarded(self, X: jax.Array, Y: jax.Array) -> Array:
        origin = lax.stop_gradient(Y.sum(axis=0, keepdims=True) / max(len(Y), 1))
        limit = MAX_EXPANDED_SENSITIVITY if X.dtype == np.float64 else MAX_FLOAT32_SENSITIVITY
        # Either row's bound holds for a value. Using Y's keeps the branch out of a `vmap` over X.
        use_differences = self._compute_sensitivity(Y - origin).max(initial=0) > limit
        return self.apply_profile(compute_squared_distances(X, Y, origin, use_differences))

    def _compute_exponent(self, X: Rows, Y: Rows) -> Array:
        """Compute -gamma ‖x - y‖² as 2 gamma x·y - gamma x·x - gamma y·y."""
        A, B, scale = unwrap_rows(X), unwrap_rows(Y), 2 * self.gamma
        are_dense = isinstance(A, Array) and isinstance(B, Array)
        if are_dense and A.shape[1] <= min(_MAX_AUGMENTED_FEATURES, len(A), len(B)):
            A, B = self._append_norms(X, 1, 0), self._append_norms(Y, scale, 1)
            return compute_inner_products(A, B)
        if isinstance(X, RowBlock | InnerProducts):
            exponent = compute_inner_products(X, Y)
            exponent *= scale
        else:
            # Scaling the smaller operand is cheaper than scaling the product.
            A, B = (scale * X, Y) if len(X) < len(Y) else (X, scale * Y)
            exponent = compute_inner_products(A, B)
        exponent -= (self.gamma * compute_squared_norms(X))[:, None]
        exponent -= (self.gamma * compute_squared_norms(Y))[None, :]
        return exponent

    def _append_norms(self, X: Rows, scale: float, index: int) -> Array:
        """Return scale·x with two more columns: -gamma x·x at `index`, and 1 in the other."""
        rows, columns = unwrap_rows(X), [fill_vector(X, 1)[:, None]]
        columns.insert(index, -self.gamma * compute_squared_norms(X)[:, None])
        return get_namespace(rows).concatenate([scale * rows, *columns], axis=1)

    def block(self, X: Rows, Y: Rows) -> Array:
        if is_on_device(X) and use_guarded_distances.value:
            return self._evaluate_guarded(X, Y)
        if is_on_device(X) and len(X) == len(Y) == 1:
            # A matrix product gains nothing for one pair. `Traced` is built from this form.
            return self.apply_profile(((X - Y) ** 2).sum())[None, None]
        exponent = self._compute_exponent(X, Y)
        xp = get_namespace(exponent)
        out = {"out": exponent} if xp is np else {}
        # Rounding can make a squared distance negative.
        return self._correct_distant_rows(xp.exp(xp.minimum(exponent, 0, **out), **out), X, Y)


@pytree_dataclass
class Laplacian(_DistanceKernel):
    """k(x, y) = exp(-gamma ‖x - y‖₁)."""

    feature_cost = _PAIRWISE_TERM_COST

    def compute_distances(self, X: Rows, Y: Rows) -> Array:
        A, B = unwrap_rows(X), unwrap_rows(Y)
        if is_matrix(A) and is_matrix(B) and not has_sparse_operand(A, B):
            return cdist(A, B, "cityblock").astype(A.dtype, copy=False)
        return sum_pairwise_terms(lambda x, y: _compute_abs(x - y), X, Y)

    def _compute_paired_distances(self, A: sparse.csr_array, B: sparse.csr_array) -> Array:
        return sum_row_terms(_compute_abs, A - B)


class HistogramKernel(_NumericKernel):
    """A kernel on non-negative rows."""

    feature_cost = _PAIRWISE_TERM_COST
    is_stationary = False

    def check_domain(self, X: Rows) -> None:
        super().check_domain(X)
        if (min_value := (X.data if sparse.issparse(X) else X).min(initial=0)) < 0:
            raise ValueError(
                f"Negative values in data: {type(self).__name__} compares histograms, but X "
                f"contains {min_value:g}."
            )


@pytree_dataclass
class ChiSquared(HistogramKernel, _DistanceKernel):
    """k(x, y) = exp(-gamma Σ (xⱼ - yⱼ)² / (xⱼ + yⱼ)), for non-negative rows."""

    def compute_distances(self, X: Rows, Y: Rows) -> Array:
        return sum_pairwise_terms(lambda x, y: (x - y) ** 2 / (x + y + (x + y == 0)), X, Y)

    def _compute_paired_distances(self, A: sparse.csr_array, B: sparse.csr_array) -> Array:
        return sum_row_terms(lambda x: x, (A - B).power(2).multiply((A + B).power(-1)))


@pytree_dataclass
class Intersection(HistogramKernel):
    """k(x, y) = Σ min(xⱼ, yⱼ), for non-negative rows."""

    is_positive_semidefinite = True

    def block(self, X: Rows, Y: Rows) -> Array:
        return sum_pairwise_terms(lambda x, y: get_namespace(x).minimum(x, y), X, Y)

    def diagonal(self, X: Rows) -> Array:
        return sum_row_terms(lambda x: x, X)

    def compute_error_factors(self, X: Rows) -> ErrorFactors:
        return ErrorFactors(self.diagonal(X) ** 0.5, _compute_sum_sensitivity(X))


def _compute_abs(values: Array) -> Array:
    return get_namespace(values).abs(values)


def _compute_power(base: Array, degree: int) -> Array:
    """Compute base^degree by repeated squaring; NumPy's `**` has a fast path only for squares."""
    if degree < 0 or degree != int(degree):
        raise ValueError(f"degree must be a whole number, zero or more; got {degree!r}.")
    if degree <= 2:
        return base ** int(degree)
    even_power = _compute_power(base * base, degree // 2)
    return even_power * base if degree % 2 else even_power
