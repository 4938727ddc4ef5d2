"""Tracing of a kernel that calls a user's function, for evaluation on the device.

`jit` caches by function identity, so it would keep stale values of captured variables. Each fit
therefore retraces the kernel on one pair of rows, and compiled code is cached by the trace's hash.
"""

import hashlib
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxsvm.kernels.base import Kernel, cast_kernel, compute_kernel_matrix, has_user_function
from jaxsvm.kernels.distances import evaluate_expanded
from jaxsvm.kernels.functions import Function
from jaxsvm.kernels.jaxprs import bind_equation, find_polynomials, interpret_jaxpr, list_constants
from jaxsvm.kernels.pairwise import RowBlock, unwrap_rows
from jaxsvm.kernels.rounding import (
    FUNCTION_SENSITIVITY,
    ErrorFactors,
    concatenate_factors,
    get_roundoff,
)
from jaxsvm.runtime.arrays import Array, pytree_dataclass, split_range
from jaxsvm.runtime.containers import (
    Rows,
    compute_median_row,
    is_matrix,
    is_wide_sparse,
    take_rows,
    to_dense,
)
from jaxsvm.runtime.devices import can_run_jax, get_host_backend

_MIN_PADDED_ROWS = 32  # Host rows are padded to this times a power of four, to limit compilations.
_MAX_CACHED_PROGRAMS = 16
_DIAGONAL_CHUNK_ROWS = 512  # The diagonal is computed in chunks of this one compiled size.
# Polynomials are compared at each of these scales, so that no term is negligible at all of them.
_PROBE_SCALES = np.array([[1e-8], [1e-4], [1], [1e4], [1e8]])
_PROBE_RTOL = 1e-9


@dataclass(frozen=True)
class _Program:
    """A kernel's value on one pair of rows, as a jaxpr in each precision that it traces in."""

    digest: bytes
    jaxprs: dict[np.dtype, Any] = field(compare=False, repr=False)
    structure: jax.tree_util.PyTreeDef = field(compare=False, repr=False)


@pytree_dataclass
class Traced(Kernel):
    """`source` as it was when traced, on dense rows of one width."""

    leaves: list[Array]
    origin: Array
    program: _Program = field(metadata={"static": True})
    shift_invariant: bool = field(metadata={"static": True})
    expands_sums: bool = field(default=True, metadata={"static": True})
    """Whether sums over features become matrix products, or are evaluated as written."""

    runs_on_numpy = False

    @property
    def source(self) -> Kernel:
        return self.program.structure.unflatten(self.leaves)

    def block(self, X: Rows, Y: Rows) -> Array:
        X, Y = to_dense(unwrap_rows(X)), to_dense(unwrap_rows(Y))
        if not isinstance(X, jax.Array):
            if self.is_stationary and len(Y):
                origin = compute_median_row(Y).astype(X.dtype)
                X, Y = X - origin, Y - origin
            with get_host_backend(X.dtype.type).activate_device():
                padded = _pad_rows(X), _pad_rows(Y.astype(X.dtype))
                values = compute_kernel_matrix(cast_kernel(self, X.dtype), *padded)
            return np.asarray(values)[: len(X), : len(Y)]
        return jax.vmap(jax.vmap(self._evaluate_pair, (None, 0)), (0, None))(X, Y)

    def _evaluate_pair(self, x: Array, y: Array, relative_error: Array | None = None) -> Array:
        jaxpr = self.program.jaxprs[x.dtype]
        if not self.expands_sums:
            return interpret_jaxpr(jaxpr, [*self.leaves, x, y], lambda v: v, bind_equation)[0]
        # The rows of a stationary kernel are already centered.
        origin = 0 * self.origin if self.is_stationary else self.origin
        return evaluate_expanded(jaxpr, self.leaves, x, y, origin, relative_error)

    def compute_error_factors(self, X: Rows) -> ErrorFactors:
        """Bound the error that expanding the function's squared distances adds in float64.

        A radial kernel that is positive definite in every dimension is steepest at distance zero,
        so the bound is the change in k(x, x) when each distance increases by its error bound.
        """
        X = np.asarray(to_dense(unwrap_rows(X)), float)
        kernel, factors = cast_kernel(self, np.float64), []
        for chunk in split_range(len(X), 1, _DIAGONAL_CHUNK_ROWS):
            with get_host_backend(np.float64).activate_device():
                padded = np.resize(X[chunk], (_DIAGONAL_CHUNK_ROWS, X.shape[1]))
                exact, perturbed = np.asarray(perturb_diagonal(kernel, padded))[:, : len(X[chunk])]
            change = abs(perturbed - exact) / np.where(exact == 0, 1, abs(exact))
            sensitivity = change / get_roundoff(float) + FUNCTION_SENSITIVITY
            factors.append(ErrorFactors(abs(exact) ** 0.5, sensitivity))
        return concatenate_factors(factors)

    @property
    def is_stationary(self) -> bool:
        return self.shift_invariant and self.expands_sums

    @property
    def is_positive_semidefinite(self) -> bool | None:
        return self.source.is_positive_semidefinite

    def check_domain(self, X: Rows) -> None:
        self.source.check_domain(X)

    def __reduce__(self) -> tuple[object, ...]:
        return _trace_kernel, (self.source, self.origin)


@jax.jit
def perturb_diagonal(kernel: Traced, X: Array) -> Array:
    """Return k(x, x), exact and with its distances increased by their error bounds, as (2, n)."""
    errors = jax.numpy.array([0, get_roundoff(X.dtype)], X.dtype)
    evaluate_rows = jax.vmap(kernel._evaluate_pair, (0, 0, None))
    return jax.vmap(evaluate_rows, (None, None, 0))(X, X, errors)


def disable_expansion(kernel: Kernel) -> Kernel:
    """Return the kernel with a user's function evaluated as written."""
    return replace(kernel, expands_sums=False) if isinstance(kernel, Traced) else kernel


def supports_float32(kernel: Kernel) -> bool:
    """Return whether the kernel can be evaluated in float32."""
    if isinstance(kernel, Traced):
        return np.dtype(np.float32) in kernel.program.jaxprs
    return not has_user_function(kernel)


def trace_if_possible(kernel: Kernel, X: Rows, has_few_rows: bool) -> Kernel:
    """Trace a kernel that calls a user's function, or return it unchanged if JAX cannot.

    If `has_few_rows`, a NumPy block function is not traced: it is faster than compilation.
    """
    if not has_user_function(kernel) or not is_matrix(X) or is_wide_sparse(X) or not can_run_jax():
        return kernel
    try:
        pairwise_flags = (f.is_pairwise(X) for f in kernel.walk() if isinstance(f, Function))
        should_trace = not has_few_rows or uses_jax(kernel, X) or any(pairwise_flags)
        return _trace_kernel(kernel, compute_median_row(X)) if should_trace else kernel
    # Non-JAX code can raise any exception on tracers. A real error recurs in the host call.
    except Exception:
        return kernel


def _trace_kernel(kernel: Kernel, origin: Array) -> Traced:
    # JAX reuses its first conversion of a captured array, so float64 must be traced first.
    jaxprs: dict[np.dtype, Any] = {np.dtype(float): _trace_pair(kernel, origin.shape, np.float64)}
    # A captured array converted under the user's 64-bit mode cannot enter a float32 program.
    with suppress(TypeError):
        jaxprs[np.dtype(np.float32)] = _trace_pair(kernel, origin.shape, np.float32)
    digest = hashlib.sha256()
    for jaxpr in jaxprs.values():
        digest.update(str(jaxpr).encode())
        for constant in list_constants(jaxpr):
            digest.update(np.asarray(constant).tobytes())
    leaves, structure = jax.tree.flatten(kernel)
    program = _Program(digest.digest(), jaxprs, structure)
    float64_leaves = jax.tree.leaves(cast_kernel(kernel, np.float64))
    return Traced(leaves, origin, program, _is_stationary(program, float64_leaves, origin))


def _is_stationary(program: _Program, leaves: list[Array], origin: Array) -> bool:
    """Return whether `program` is invariant to a common shift of both rows.

    Polynomials that agree at random points are identical, so unlike a test on the data this cannot
    miss a special case.
    """
    shape = 3, len(_PROBE_SCALES), len(origin)
    x, y, shift = np.random.default_rng(0).normal(size=shape) * _PROBE_SCALES
    with get_host_backend(np.float64).activate_device():
        results = [_compile_polynomials(program)(leaves, x + s, y + s) for s in (0, shift)]
    return all(np.allclose(a, b, _PROBE_RTOL, 0) for a, b in zip(*results, strict=True))


@lru_cache(_MAX_CACHED_PROGRAMS)
def _compile_polynomials(program: _Program) -> Callable[..., list[Array]]:
    jaxpr = program.jaxprs[np.dtype(float)]
    return jax.jit(jax.vmap(partial(find_polynomials, jaxpr), (None, 0, 0)))


def _trace_pair(kernel: Kernel, shape: tuple[int, ...], dtype: type[np.floating]) -> Any:
    def evaluate_pair(kernel: Kernel, x: Array, y: Array) -> Array:
        return kernel.block(x[None], y[None])[0, 0]

    row = jax.ShapeDtypeStruct(shape, dtype)
    with get_host_backend(dtype).activate_device(), warnings.catch_warnings(action="ignore"):
        closed = jax.make_jaxpr(partial(evaluate_pair))(cast_kernel(kernel, dtype), row, row)
    return ClosedJaxpr(closed.jaxpr, [np.array(const) for const in closed.consts])


def uses_jax(kernel: Kernel, X: Rows) -> bool:
    """Return whether a user's function stages any JAX operation on NumPy rows."""
    rows = take_rows(X, np.arange(1))
    rows = RowBlock(rows if is_wide_sparse(X) else to_dense(rows))
    try:
        jax.eval_shape(lambda: kernel.block(rows, rows))
    # Staged values are tracers, on which the host code can raise any exception.
    except Exception:
        return True
    return False


def _pad_rows(X: np.ndarray) -> np.ndarray:
    size = _MIN_PADDED_ROWS
    while size < len(X):
        size *= 4
    return np.resize(X, (size, X.shape[1]))
