"""Pairwise sums over features, the primitives of kernels, for JAX, NumPy and sparse rows."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import DTypeLike
from scipy import sparse

from jaxsvm.runtime.arrays import (
    Array,
    Scalar,
    T,
    get_namespace,
    matmul,
    pytree_dataclass,
    split_range,
    use_default_settings,
)
from jaxsvm.runtime.containers import (
    Rows,
    count_rows,
    drop_empty_columns,
    is_matrix,
    locate_sorted,
    sum_entries_by_row,
    take_rows,
)

Term: TypeAlias = Callable[[Array, Array], Array]

_FEATURES_PER_STEP = 16  # Amortizes a step of the device scan, and is small enough to unroll.
# A sparse column is densified if it is non-zero in both rows of this fraction of a block's pairs.
_MIN_DENSE_PRODUCT_FRACTION = 0.004  # For inner products, where BLAS is fast.
_MIN_DENSE_SUM_FRACTION = 0.15  # For any other sum.

use_bfloat16_products = jax.make_user_context(False)
"""Within `use_bfloat16_products(True)`, inner products on a device keep about 16 bits."""
use_guarded_distances = jax.make_user_context(False)
"""Within `use_guarded_distances(True)`, a device uses differences if the expanded square cancels.

It is for traced rows, whose error the host cannot bound in advance.
"""


class RowBlock:
    """Host rows with a cache of values computed from them, for reuse in many kernel blocks."""

    def __init__(self, rows: Rows):
        self.rows = rows
        self.cache: dict[int, tuple] = {}

    def __len__(self) -> int:
        return count_rows(self.rows)

    def __getstate__(self) -> dict[str, object]:
        return {"rows": self.rows, "cache": {}}


@pytree_dataclass
class InnerProducts:
    """A substitute for rows: their squared norms, and their products with the other operand."""

    norms: Array
    products: Array | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.norms.dtype

    def __len__(self) -> int:
        return len(self.norms)


def make_row_block(X: Rows, rows: np.ndarray, dtype: DTypeLike = np.float64) -> RowBlock:
    """Copy X[rows] into a `RowBlock`, converted to `dtype` if `X` is a matrix."""
    subset = take_rows(X, rows)
    with np.errstate(over="ignore"):
        return RowBlock(subset.astype(dtype, copy=False) if is_matrix(subset) else subset)


def unwrap_rows(X: Rows) -> Rows:
    """Return the rows of a `RowBlock`, or any other container unchanged."""
    return X.rows if isinstance(X, RowBlock) else X


def apply_cached(function: Callable[[Rows], T], X: Rows, key: object = None) -> T:
    """Apply `function` to rows. A `RowBlock` caches the result by `key`, by default `function`."""
    if not isinstance(X, RowBlock):
        return function(X)
    key = function if key is None else key
    if id(key) not in X.cache:
        X.cache[id(key)] = function(X.rows), key  # The reference prevents reuse of the id.
    return X.cache[id(key)][0]


def fill_vector(X: Rows, value: Scalar) -> Array:
    """Return `value` once per row, in the namespace and dtype of `X`."""
    rows = unwrap_rows(X)
    xp = np if isinstance(X, RowBlock) or sparse.issparse(rows) else get_namespace(rows)
    return value * xp.ones(count_rows(rows), rows.dtype if xp is jnp or is_matrix(rows) else float)


def compute_inner_products(X: Rows, Y: Rows) -> Array:
    """Compute X Yᵀ."""
    if isinstance(X, InnerProducts):
        assert X.products is not None  # Only the second operand omits them.
        return X.products
    if use_bfloat16_products.value and isinstance(X, jax.Array):
        return _compute_bfloat16_products(X, Y)
    if not has_sparse_operand(X, Y):
        return matmul(unwrap_rows(X), unwrap_rows(Y).T)
    if not sparse.issparse(unwrap_rows(X)):
        return np.ascontiguousarray((unwrap_rows(Y) @ unwrap_rows(X).T).T)
    (A, B), (rare_A, rare_B) = _partition_columns(X, Y, _MIN_DENSE_PRODUCT_FRACTION)
    total = (rare_A.T.tocsr() @ rare_B).toarray()
    for chunk in split_range(A.shape[0], sum(total.shape), 1 << 21):
        total += A[chunk].toarray().T @ B[chunk].toarray()
    return total


def compute_squared_norms(X: Rows) -> Array:
    """Compute x·x for each row."""
    return X.norms if isinstance(X, InnerProducts) else apply_cached(_sum_squares, X)


@jax.custom_jvp
def compute_squared_distances(X: Array, Y: Array, origin: Array, use_differences: Array) -> Array:
    """Compute ‖x - y‖² on a device: from differences, or by the square expanded about `origin`."""
    return lax.cond(
        use_differences,
        lambda: sum_pairwise_terms(lambda x, y: (x - y) ** 2, X, Y),
        lambda: expand_squared_distances(X - origin, Y - origin),
    )


@compute_squared_distances.defjvp
@use_default_settings()
def _differentiate_squared_distances(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The expanded tangent's error is linear in the rows' norm, and it needs no (n, m, d) array.
    X, Y, origin, _ = primals
    tangent = jax.jvp(expand_squared_distances, (X - origin, Y - origin), tuple(tangents[:2]))[1]
    return compute_squared_distances(*primals), tangent


def expand_squared_distances(X: Rows, Y: Rows) -> Array:
    """Compute ‖x - y‖² as x·x + y·y - 2 x·y, which cancels for rows far from the origin."""
    norm_sums = compute_squared_norms(X)[:, None] + compute_squared_norms(Y)[None, :]
    return norm_sums - 2 * compute_inner_products(X, Y)


def sum_row_terms(term: Callable[[Array], Array], X: Rows) -> Array:
    """Compute Σⱼ term(xⱼ) for each row, where term(0) = 0."""
    if sparse.issparse(X := unwrap_rows(X)):
        return sum_entries_by_row(X, np.asarray(term(X.data)))
    return term(X).sum(axis=1)


def sum_pairwise_terms(term: Term, X: Rows, Y: Rows) -> Array:
    """Compute Σⱼ term(xⱼ, yⱼ) for all pairs of rows, for a symmetric `term` that is 0 at (0, 0)."""
    if has_sparse_operand(X, Y):
        return _sum_sparse_terms(term, X, Y)
    X, Y = unwrap_rows(X), unwrap_rows(Y)
    if get_namespace(X) is np:
        return _sum_host_terms(term, X.T, Y.T)
    # A reduction over a broadcast (n, m, d) array is tens of times slower on CPU.
    width = min(X.shape[1], _FEATURES_PER_STEP)

    def group_features(rows: Array) -> jax.Array:
        features = jnp.pad(rows.T, ((0, -rows.shape[1] % width), (0, 0)))
        return features.reshape(len(features) // width, width, len(rows))

    def add_terms(total: Array, features: tuple[jax.Array, jax.Array]) -> tuple[Array, None]:
        terms = (term(x[:, None], y[None, :]) for x, y in zip(*features, strict=True))
        return sum(terms, total), None

    zeros: Array = jnp.zeros((len(X), len(Y)), jnp.result_type(X, Y))
    return lax.scan(add_terms, zeros, (group_features(X), group_features(Y)))[0]


def has_sparse_operand(X: Rows, Y: Rows) -> bool:
    return sparse.issparse(unwrap_rows(X)) or sparse.issparse(unwrap_rows(Y))


def _compute_bfloat16_products(X: jax.Array, Y: jax.Array) -> jax.Array:
    """Compute X Yᵀ from high and low bfloat16 halves, omitting the product of the low halves.

    This is XLA's BF16_BF16_F32_X3, written explicitly so that a CPU reproduces its errors.
    """

    def stack_halves(rows: jax.Array, order: tuple[int, ...]) -> jax.Array:
        high = lax.reduce_precision(rows, exponent_bits=8, mantissa_bits=7)
        return jnp.hstack([(high, rows - high)[half] for half in order]).astype(jnp.bfloat16)

    A, B = stack_halves(X, (0, 0, 1)), stack_halves(Y, (0, 1, 0))
    return jnp.matmul(A, B.T, preferred_element_type=X.dtype)


def _sum_squares(X: Rows) -> Array:
    if isinstance(X, np.ndarray):
        return np.einsum("ij,ij->i", X, X)
    return sum_row_terms(lambda x: x * x, X)


def _transpose_nonempty_columns(X: Rows) -> tuple[np.ndarray, sparse.csr_array]:
    """Return the indices of the non-empty columns, and those columns as CSR rows."""
    columns, compacted = drop_empty_columns(sparse.csr_array(X))
    return columns, compacted.T.tocsr()


def _partition_columns(X: Rows, Y: Rows, min_fraction: float) -> list[tuple[sparse.csr_array, ...]]:
    """Return the columns non-empty in both `X` and `Y`, transposed: frequent ones, then rare."""
    (X_columns, A), (Y_columns, B) = (apply_cached(_transpose_nonempty_columns, Z) for Z in (X, Y))
    in_A, in_B = locate_sorted(X_columns, Y_columns)
    pair_counts = np.diff(A.indptr)[in_A].astype(np.int64) * np.diff(B.indptr)[in_B]
    is_frequent = pair_counts > min_fraction * A.shape[1] * B.shape[1]
    return [(A[in_A[mask]], B[in_B[mask]]) for mask in (is_frequent, ~is_frequent)]


def _sum_host_terms(term: Term, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """Sum `term` over the first axis of `A`, shape (d, n), and `B`, shape (d, m)."""
    total = np.zeros((A.shape[1], B.shape[1]), np.result_type(A, B))
    B = np.ascontiguousarray(B)
    for chunk in split_range(len(total), total.shape[1], 1 << 15):
        for features in split_range(len(A), total[chunk].size, 1 << 15):
            total[chunk] += term(A[features, chunk, None], B[features, None]).sum(axis=0)
    return total


def _sum_sparse_terms(term: Term, X: Rows, Y: Rows) -> np.ndarray:
    """Sum as if all rows had disjoint supports, then correct the overlapping entries."""

    def evaluate_at_zero(x: Array) -> Array:
        return term(x, x.dtype.type(0))

    def compute_correction(x: Array, y: Array) -> Array:
        return term(x, y) - evaluate_at_zero(x) - evaluate_at_zero(y)

    total = np.add.outer(*(sum_row_terms(evaluate_at_zero, rows) for rows in (X, Y)))
    (A, B), (rare_A, rare_B) = _partition_columns(X, Y, _MIN_DENSE_SUM_FRACTION)
    for chunk in split_range(A.shape[0], sum(total.shape), 1 << 21):
        total += _sum_host_terms(compute_correction, A[chunk].toarray(), B[chunk].toarray())
    entries = rare_A.tocoo()
    for chunk in split_range(entries.nnz, np.diff(rare_B.indptr).max(initial=1), 1 << 21):
        # Row i holds the entries of Y in the same column as the i-th entry of X.
        overlap = rare_B[entries.row[chunk]]
        x, row = (v[chunk].repeat(np.diff(overlap.indptr)) for v in (entries.data, entries.col))
        flat_indices = row.astype(np.intp) * total.shape[1] + overlap.indices
        np.add.at(total.reshape(-1), flat_indices, compute_correction(x, overlap.data))
    return total
