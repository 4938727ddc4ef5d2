"""Kernels that wrap another: normalized, or applied to transformed rows."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import field
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxsvm.kernels.base import Kernel, has_user_function
from jaxsvm.kernels.functions import call_user_function, convert_to_kernel, get_function_name
from jaxsvm.kernels.numeric import HistogramKernel, Linear
from jaxsvm.kernels.pairwise import RowBlock, apply_cached
from jaxsvm.kernels.rounding import FUNCTION_SENSITIVITY, ErrorFactors
from jaxsvm.runtime.arrays import Array, get_namespace, pytree_dataclass
from jaxsvm.runtime.containers import (
    Rows,
    build_csr,
    canonicalize_sparse,
    count_rows,
    is_matrix,
    is_on_device,
    select_columns,
    subtract_offset,
    to_dense,
)


class _Wrapper(Kernel):
    """A kernel that inherits the definiteness of `kernel`, which may be a function."""

    kernel: Callable[..., Any]
    preserves_stationarity: ClassVar[bool] = False

    @property
    def inner_kernel(self) -> Kernel:
        return convert_to_kernel(self.kernel)

    @property
    def children(self) -> tuple[Kernel, ...]:
        return (self.inner_kernel,)

    @property
    def is_positive_semidefinite(self) -> bool | None:
        return self.inner_kernel.is_positive_semidefinite

    @property
    def is_stationary(self) -> bool:
        return self.preserves_stationarity and self.inner_kernel.is_stationary

    def __post_init__(self) -> None:
        # JAX passes placeholders, and some subclasses define `kernel` as a class attribute.
        if callable(vars(self).get("kernel")):
            object.__setattr__(self, "kernel", self.inner_kernel)


@pytree_dataclass
class Normalized(_Wrapper):
    """k(x, y) = kernel(x, y) / √(kernel(x, x) kernel(y, y)), and 0 unless both are positive."""

    kernel: Callable[..., Any]
    preserves_stationarity = True

    def block(self, X: Rows, Y: Rows) -> Array:
        X_scales, Y_scales = (apply_cached(self._compute_scales, Z, self) for Z in (X, Y))
        return self.inner_kernel.block(X, Y) * X_scales[:, None] * Y_scales[None, :]

    def diagonal(self, X: Rows) -> Array:
        scales = apply_cached(self._compute_scales, X, self)
        return (scales > 0).astype(scales.dtype)

    def compute_error_factors(self, X: Rows) -> ErrorFactors:
        magnitude, sensitivity = self.inner_kernel.compute_error_factors(X)
        # Where the diagonal overflows, the sensitivity is NaN, and no bound holds.
        sensitivity = sensitivity + 0 * magnitude**2
        magnitude = magnitude * apply_cached(self._compute_scales, X, self)
        # Each of the two diagonal values adds half of its relative error.
        return ErrorFactors(magnitude, sensitivity * (1 + magnitude**2) + FUNCTION_SENSITIVITY)

    def _compute_scales(self, X: Rows) -> Array:
        diagonal = self.inner_kernel.diagonal(X if is_on_device(X) else RowBlock(X))
        xp = get_namespace(diagonal)
        return xp.where(diagonal <= 0, 0, 1 / xp.sqrt(xp.where(diagonal <= 0, 1, diagonal)))


class Mapped(_Wrapper):
    """k(x, y) = kernel(transform(x), transform(y)). Estimators transform each row only once."""

    @abstractmethod
    def transform(self, X: Rows) -> Rows:
        """Map rows to the inputs of `inner_kernel`."""

    def block(self, X: Rows, Y: Rows) -> Array:
        return self.inner_kernel.block(self._transform_cached(X), self._transform_cached(Y))

    def diagonal(self, X: Rows) -> Array:
        return self.inner_kernel.diagonal(self._transform_cached(X))

    def compute_error_factors(self, X: Rows) -> ErrorFactors:
        return self.inner_kernel.compute_error_factors(self._transform_cached(X))

    def check_domain(self, X: Rows) -> None:
        # `transform` checks every domain except a histogram kernel's.
        if any(isinstance(node, HistogramKernel) for node in self.walk()):
            self.inner_kernel.check_domain(self.transform(X))

    def _transform_cached(self, X: Rows) -> Rows:
        if is_on_device(X):
            return self.transform(X)
        return apply_cached(lambda rows: RowBlock(self.transform(rows)), X, self)


def apply_feature_maps(kernel: Kernel, X: Rows) -> tuple[Kernel, Rows]:
    """Apply the outer maps of `kernel` to `X`; return the inner kernel and the mapped rows."""
    while isinstance(kernel, Mapped) and type(kernel).block is Mapped.block:
        X = kernel.transform(X)
        kernel = kernel.inner_kernel
    kernel.check_domain(X)
    return kernel, X


@pytree_dataclass
class Columns(Mapped):
    """`kernel` on a subset of columns: an index, a slice, a list of indices or a boolean mask.

    In a table that mixes text and numbers, a string kernel takes one column.

    >>> Columns(Linear(), [1])([[5, 2], [7, 3]]).tolist()
    [[4.0, 6.0], [6.0, 9.0]]
    """

    kernel: Callable[..., Any]
    columns: Any = field(metadata={"static": True})
    preserves_stationarity = True

    def __post_init__(self) -> None:
        super().__post_init__()
        # Static fields must be hashable.
        if isinstance(span := self.columns, slice):
            object.__setattr__(self, "columns", ("slice", span.start, span.stop, span.step))
        elif not isinstance(self.columns, tuple):
            object.__setattr__(self, "columns", tuple(np.atleast_1d(self.columns).tolist()))

    def transform(self, X: Rows) -> Rows:
        if not is_on_device(X) and not is_matrix(X):
            X = np.asarray(X, object)
        if X.ndim != 2:
            raise ValueError(f"Columns takes a table, of shape (rows, columns); got {X.shape}.")
        indices = self._resolve_indices(X.shape[1])
        if is_on_device(X):
            return X[:, indices]
        if sparse.issparse(X):
            distinct, inverse = np.unique(indices, return_inverse=True)
            return canonicalize_sparse(select_columns(X, distinct)[:, inverse])
        X = self.inner_kernel.convert_rows(X.take(indices, axis=1))
        return X if has_user_function(self.inner_kernel) else _check_finite(X, "X contains")

    def _resolve_indices(self, width: int) -> np.ndarray:
        if self.columns[:1] == ("slice",):
            indices = np.arange(*slice(*self.columns[1:]).indices(width))
        else:
            indices = np.array(self.columns)
        if indices.dtype == bool and len(indices) == width:
            indices = np.flatnonzero(indices)
        is_valid = indices.dtype.kind == "i" and ((-width <= indices) & (indices < width)).all()
        if not is_valid or not len(indices):
            raise ValueError(
                f"Columns needs positions among X's {width} columns, or a mask of that length; "
                f"got {self.columns}."
            )
        return indices % width


@pytree_dataclass
class Scaled(Mapped):
    """k(x, y) = kernel(scales·x, scales·y), with a scale for each feature.

    Under a distance kernel the scales are inverse widths, which `KernelLearner` can fit.

    >>> Scaled(Linear(), np.array([1.0, 0.0]))([[5, 2], [7, 3]]).tolist()
    [[25.0, 35.0], [35.0, 49.0]]
    """

    kernel: Callable[..., Any]
    scales: Array
    preserves_stationarity = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.scales, list | tuple):
            object.__setattr__(self, "scales", np.array(self.scales, float))

    def transform(self, X: Rows) -> Rows:
        if not is_on_device(X):
            Linear().check_domain(X)
        if np.shape(self.scales) != X.shape[1:]:
            raise ValueError(
                f"Scaled needs one scale for each of X's {X.shape[1]} features; got shape "
                f"{np.shape(self.scales)}."
            )
        if sparse.issparse(X):
            values = X.data * np.asarray(self.scales)[X.indices]
            return build_csr(values, X.indices, X.indptr, X.shape[1])
        return X * get_namespace(X).asarray(self.scales)[None, :]


@pytree_dataclass
class Shifted(Mapped):
    """k(x, y) = kernel(x - offset, y - offset). A linear `SVDD` or `rank` builds it."""

    kernel: Callable[..., Any]
    offset: RowBlock = field(metadata={"static": True})

    def transform(self, X: Rows) -> Rows:
        if is_on_device(X):
            return X - jnp.asarray(to_dense(self.offset.rows), X.dtype).reshape(1, -1)
        return subtract_offset(X, self.offset.rows)


@pytree_dataclass
class FeatureMap(Mapped):
    """k(x, y) = kernel(φ(x), φ(y)), by default the inner product φ(x)·φ(y).

    Parameters
    ----------
    function : callable
        φ: maps n rows or objects to a dense or sparse (n, features) matrix, row by row.
    kernel : Kernel, default=Linear()
    params : pytree, optional
        Passed as `function(params, X)`. Its leaves can be differentiated and learned.

    Examples
    --------
    >>> FeatureMap(lambda X: X**2)([[1], [2]]).tolist()
    [[1.0, 4.0], [4.0, 16.0]]
    """

    function: Callable[..., Any] = field(metadata={"static": True})
    kernel: Callable[..., Any] = field(default_factory=Linear)
    params: Any = None

    accepts_objects = True
    is_user_function = True

    def transform(self, X: Rows) -> Rows:
        features, row_count = call_user_function(self.function, self.params, X), count_rows(X)
        message_prefix = f"The feature map {get_function_name(self.function)} returned"
        if len(shape := np.shape(features)) != 2 or shape[0] != row_count:
            raise ValueError(f"{message_prefix} shape {shape}; expected ({row_count}, features).")
        if is_on_device(X):
            return features.astype(X.dtype)
        return _check_finite(Linear().convert_rows(features), message_prefix)


def _check_finite(X: Rows, message_prefix: str) -> Rows:
    if is_matrix(X) and not np.isfinite(X.data if sparse.issparse(X) else X).all():
        raise ValueError(f"{message_prefix} NaN or infinity.")
    return X
