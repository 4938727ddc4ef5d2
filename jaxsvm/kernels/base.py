"""The `Kernel` base class, sums and products of kernels, and block evaluation."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import wraps
from numbers import Real
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from jaxsvm.kernels.pairwise import RowBlock, fill_vector, unwrap_rows, use_guarded_distances
from jaxsvm.kernels.rounding import MAX_FLOAT32_SENSITIVITY, ErrorFactors
from jaxsvm.runtime.arrays import (
    Array,
    get_namespace,
    pytree_dataclass,
    split_range,
    use_default_settings,
)
from jaxsvm.runtime.containers import (
    Rows,
    canonicalize_sparse,
    compute_median_row,
    count_rows,
    find_offset,
    is_matrix,
    is_numeric,
    is_on_device,
    subtract_offset,
    take_rows,
    to_dense,
)

KernelT = TypeVar("KernelT", bound="Kernel")

_DIAGONAL_BLOCK_ROWS = 32  # The default `diagonal` evaluates square blocks of this size.
# Overriding one of _VALUE_METHODS invalidates the _INHERITED_TRAITS of a built-in parent.
_VALUE_METHODS = ("block", "apply_profile", "compute_distances")
_INHERITED_TRAITS = (
    *("diagonal", "base_kernel", "is_stationary", "is_positive_semidefinite"),
    *("requires_features", "compute_error_factors"),
)


class Kernel(ABC):
    """A similarity k(x, y) between rows.

    `k1 + k2`, `k1 * k2`, `c * k` and `k + c` are kernels too.
    """

    __array_ufunc__ = None  # Makes NumPy scalars defer to the reflected operators.

    accepts_objects: ClassVar[bool] = False
    """Whether rows may be non-numeric."""
    is_user_function: ClassVar[bool] = False
    """Whether it calls user-defined code."""
    runs_on_numpy: ClassVar[bool] = True
    """Whether a block of host rows needs no compilation and no padding."""
    requires_features: ClassVar[bool] = True
    """Whether it needs more of two rows than their inner product and their norms."""
    feature_cost: ClassVar[int] = 1
    """The time per feature, relative to a matrix product."""

    def __init_subclass__(cls, **options: object) -> None:
        """Treat a subclass that changes the values as a user's function, with no fast paths."""
        super().__init_subclass__(**options)

        def is_builtin(name: str) -> bool:
            definer = next((parent for parent in cls.__mro__ if name in vars(parent)), Kernel)
            return definer.__module__.startswith("jaxsvm.")

        if all(map(is_builtin, _VALUE_METHODS)):
            return
        cls.is_user_function = True
        for name in filter(is_builtin, _INHERITED_TRAITS):
            setattr(cls, name, vars(Kernel)[name])
        for name in ("block", "diagonal"):
            if not is_builtin(name):
                setattr(cls, name, _wrap_user_method(getattr(cls, name)))

    @abstractmethod
    def block(self, X: Rows, Y: Rows) -> Array:
        """Return the (n, m) values for n and m rows, both on the device or both on the host."""

    def diagonal(self, X: Rows) -> Array:
        """Return k(x, x) for each row."""
        if is_on_device(X := unwrap_rows(X)):
            return jax.vmap(lambda x: self.block(x[None], x[None])[0, 0])(X)
        chunks = split_range(count_rows(X), 1, _DIAGONAL_BLOCK_ROWS)
        blocks = (RowBlock(take_rows(X, np.r_[chunk])) for chunk in chunks)
        return np.concatenate([np.zeros(0), *(self.block(Z, Z).diagonal() for Z in blocks)])

    def compute_error_factors(self, X: Rows) -> ErrorFactors:
        """Bound each row's values and their rounding error.

        This default is for a user's function, whose float64 values are exact by definition.
        """
        xp = get_namespace(diagonal := self.diagonal(X))
        return ErrorFactors(magnitude := xp.abs(diagonal) ** 0.5, xp.ones_like(magnitude))

    @property
    def base_kernel(self) -> "Kernel":
        """The pairwise function, parameter-free if possible, that `apply_profile` maps to k."""
        return self

    def apply_profile(self, values: Array) -> Array:
        """Map values of `base_kernel` elementwise to values of this kernel."""
        return values

    @property
    def is_stationary(self) -> bool:
        """Whether k depends only on x - y, so that data may be centered to preserve precision."""
        return False

    @property
    def is_positive_semidefinite(self) -> bool | None:
        """Whether every matrix of this kernel is positive semi-definite; None if unknown."""
        return None

    @property
    def children(self) -> tuple["Kernel", ...]:
        """The kernels that this one directly contains."""
        return ()

    def walk(self) -> Iterator["Kernel"]:
        """Yield this kernel and all of its descendants."""
        yield self
        for child in self.children:
            yield from child.walk()

    def check_domain(self, X: Rows) -> None:
        """Raise `ValueError` if the concrete rows `X` are outside the kernel's domain."""
        for child in self.children:
            child.check_domain(X)

    def convert_rows(self, X: Rows, name: str = "X") -> Rows:
        """Convert user input to a float matrix or, if the kernel accepts them, to objects."""
        if not is_on_device(X) and self.should_treat_as_objects(X):
            return _convert_objects(X, name, keep_container=has_user_function(self))
        if not is_on_device(X) and not sparse.issparse(X):
            X = np.asarray(X)
        if X.ndim != 2:
            raise ValueError(f"{name} must have shape (rows, features); got shape {X.shape}.")
        if jnp.issubdtype(X.dtype, jnp.complexfloating):
            raise ValueError(f"{name} must be real; got {X.dtype}.")
        X = X.tocsr() if sparse.issparse(X) else X
        return canonicalize_sparse(X if X.dtype in (np.float32, np.float64) else X.astype(float))

    def should_treat_as_objects(self, X: Rows) -> bool:
        """Return whether `X` is non-numeric and the kernel accepts objects."""
        return any(node.accepts_objects for node in self.walk()) and not is_numeric(X)

    @use_default_settings()
    def __call__(self, X: Rows, Y: Rows = None) -> jax.Array:
        """Compute the kernel matrix: for dense rows and built-in kernels, with a jitted function.

        Parameters
        ----------
        X : array or sparse matrix of shape (n, d), or n strings or objects
        Y : m rows of the same kind, default X

        Returns
        -------
        jax.Array of shape (n, m)
            In float32, unless the input is float64 and JAX's 64-bit mode is on.
        """
        X = self.convert_rows(X)
        Y = X if Y is None else self.convert_rows(Y, "Y")
        are_matrices = all(is_on_device(Z) or is_matrix(Z) for Z in (X, Y))
        if are_matrices and X.shape[1] != Y.shape[1]:
            raise ValueError(f"X has {X.shape[1]} features but Y has {Y.shape[1]}.")
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((self, X, Y)))
        for Z in () if is_traced else (X, Y):
            self.check_domain(np.asarray(Z) if is_on_device(Z) else Z)
        are_dense = are_matrices and not sparse.issparse(X) and not sparse.issparse(Y)
        can_jit = are_dense and not has_user_function(self)
        if is_traced or (can_jit and is_on_device(X) and is_on_device(Y)):
            if self.is_stationary and isinstance(Y, np.ndarray) and len(Y):
                offset = find_offset(Y)[None]  # Subtract it before JAX rounds to float32.
                X, Y = X - offset, Y - offset
            return evaluate_guarded(self, jnp.asarray(X), jnp.asarray(Y))
        X, Y = (np.asarray(Z) if is_on_device(Z) else Z for Z in (X, Y))
        dtype = np.result_type(X.dtype, Y.dtype) if are_matrices else np.float64
        kernel = self if has_user_function(self) else cast_kernel(self, np.float64)
        if can_jit:
            origin = compute_median_row(Y) if self.is_stationary and len(Y) else 0
            centered = [(Z - origin).astype(dtype, copy=False) for Z in (X, Y)]
            sensitivities = (kernel.compute_error_factors(Z).sensitivity for Z in centered)
            if min(float(s.max(initial=0)) for s in sensitivities) <= MAX_FLOAT32_SENSITIVITY:
                return compute_kernel_matrix(self, *centered)
        X, Y = (Z.astype(np.float64, copy=False) if are_matrices else Z for Z in (X, Y))
        return jnp.asarray(np.asarray(kernel.block(RowBlock(X), RowBlock(Y)), dtype))

    def __add__(self, other: "Kernel | float") -> "Kernel":
        return _combine_operands(Sum, self, other)

    def __radd__(self, other: float) -> "Kernel":
        return _combine_operands(Sum, other, self)

    def __mul__(self, other: "Kernel | float") -> "Kernel":
        return _combine_operands(Product, self, other)

    def __rmul__(self, other: float) -> "Kernel":
        return _combine_operands(Product, other, self)


@jax.jit
def compute_kernel_matrix(kernel: Kernel, X: Array, Y: Array) -> Array:
    """Evaluate a block on the device."""
    return kernel.block(X, Y)


def evaluate_guarded(kernel: Kernel, X: Array, Y: Array) -> jax.Array:
    """Evaluate a block of uncentered rows on the device, from differences where necessary."""
    with use_guarded_distances(True):
        if not has_user_function(kernel):
            return compute_kernel_matrix(kernel, X, Y)
        # A user's function may capture tracers, so it must bypass the cache of `jit`.
        with jax.default_matmul_precision("highest"):
            return jnp.asarray(kernel.block(X, Y))


@np.errstate(all="ignore")
def evaluate_on_host(kernel: Kernel, X: Rows, Y: Rows) -> np.ndarray:
    """Evaluate a block of host rows. As on the device, the caller checks for overflow."""
    return np.asarray(kernel.block(X, Y))


def prepare_row_blocks(kernel: Kernel, X: Rows, Y: Rows) -> tuple[RowBlock, RowBlock]:
    """Convert matrices to float64 and, if `kernel` is stationary, subtract the offset of `Y`."""
    if is_matrix(X):
        X, Y = X.astype(np.float64, copy=False), Y.astype(np.float64, copy=False)
    if kernel.is_stationary and isinstance(X, np.ndarray) and isinstance(Y, np.ndarray):
        offset = find_offset(Y)
        X, Y = subtract_offset(X, offset), subtract_offset(Y, offset)
    return RowBlock(X), RowBlock(Y)


def has_user_function(kernel: Kernel) -> bool:
    """Return whether `kernel` or any descendant calls user-defined code."""
    return any(node.is_user_function for node in kernel.walk())


def uses_only_inner_products(kernel: Kernel) -> bool:
    """Return whether `kernel` can be evaluated from inner products and norms."""
    return not any(node.requires_features for node in kernel.walk())


@np.errstate(over="ignore")
def cast_kernel(kernel: KernelT, dtype: DTypeLike) -> KernelT:
    """Convert the parameters of `kernel` to `dtype`, so that they cause no type promotion."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, dtype), kernel)


@pytree_dataclass
class Constant(Kernel):
    """k(x, y) = value."""

    value: float = 1.0
    requires_features = False
    is_stationary = True

    def block(self, X: Rows, Y: Rows) -> Array:
        return self.diagonal(X)[:, None] * fill_vector(Y, 1)[None, :]

    def diagonal(self, X: Rows) -> Array:
        return fill_vector(X, self.value)

    def compute_error_factors(self, X: Rows) -> ErrorFactors:
        return ErrorFactors(fill_vector(X, abs(self.value) ** 0.5), fill_vector(X, 1))

    @property
    def is_positive_semidefinite(self) -> bool:
        return bool(self.value >= 0)


@pytree_dataclass
class _BinaryOperation(Kernel):
    """A combination that preserves any property that both operands have."""

    left: Kernel
    right: Kernel
    _operator: ClassVar[Callable[..., Array]]
    requires_features = False

    def block(self, X: Rows, Y: Rows) -> Array:
        return type(self)._operator(self.left.block(X, Y), self.right.block(X, Y))

    def diagonal(self, X: Rows) -> Array:
        return type(self)._operator(self.left.diagonal(X), self.right.diagonal(X))

    @property
    def children(self) -> tuple[Kernel, ...]:
        return self.left, self.right

    @property
    def is_stationary(self) -> bool:
        return self.left.is_stationary and self.right.is_stationary

    @property
    def is_positive_semidefinite(self) -> bool | None:
        right = self.right.is_positive_semidefinite
        return right is not False and self.left.is_positive_semidefinite and right


@pytree_dataclass
class Sum(_BinaryOperation):
    """k(x, y) = left(x, y) + right(x, y)."""

    _operator = operator.add

    def compute_error_factors(self, X: Rows) -> ErrorFactors:
        left, right = (child.compute_error_factors(X) for child in self.children)
        xp = get_namespace(left.magnitude)
        sensitivity = xp.maximum(left.sensitivity, right.sensitivity) + 1
        return ErrorFactors(xp.hypot(left.magnitude, right.magnitude), sensitivity)


@pytree_dataclass
class Product(_BinaryOperation):
    """k(x, y) = left(x, y) right(x, y)."""

    _operator = operator.mul

    def compute_error_factors(self, X: Rows) -> ErrorFactors:
        left, right = (child.compute_error_factors(X) for child in self.children)
        sensitivity = left.sensitivity + right.sensitivity + 1
        return ErrorFactors(left.magnitude * right.magnitude, sensitivity)


def _combine_operands(operation: type[Sum | Product], *operands: Any) -> Kernel:
    if all(isinstance(v, Kernel | Real) or getattr(v, "shape", None) == () for v in operands):
        return operation(*(v if isinstance(v, Kernel) else Constant(v) for v in operands))
    return NotImplemented


def _wrap_user_method(method: Callable[..., Array]) -> Callable[..., Array]:
    """Pass `method` unwrapped rows. On host rows it runs in float64, even if it uses JAX."""

    @wraps(method)
    def call_method(self: Kernel, *rows: Rows) -> Array:
        rows = tuple(map(unwrap_rows, rows))
        if is_on_device(rows[0]):
            return method(self, *rows)
        with jax.enable_x64(True):
            return np.asarray(to_dense(method(self, *rows)))

    return call_method


def _convert_objects(X: Rows, name: str, keep_container: bool) -> Rows:
    """Check that `X` is a sequence, and convert it to an object array unless `keep_container`."""
    if isinstance(X, str | bytes | dict) or not hasattr(X, "__getitem__") or np.isscalar(X):
        raise ValueError(
            f"{name} must be a sequence with one item per row; got {type(X).__name__}."
        )
    if not keep_container:
        return np.array(X, object)
    # A pandas Series becomes a list: its elementwise operators make a pairwise function look like a
    # block function, and its deep copy does not copy the items.
    return X if isinstance(X, np.ndarray) or len(getattr(X, "shape", ())) > 1 else list(X)
