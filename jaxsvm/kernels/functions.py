"""A user-defined function as a kernel."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import field
from functools import cached_property, partial
from typing import Any
from warnings import catch_warnings
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxsvm.kernels.base import Kernel
from jaxsvm.kernels.jaxprs import list_nested_jaxprs
from jaxsvm.kernels.pairwise import unwrap_rows
from jaxsvm.runtime.arrays import Array, pytree_dataclass, split_range
from jaxsvm.runtime.containers import Rows, count_rows, is_on_device, take_rows, to_dense
from jaxsvm.runtime.devices import activate_host

_MAX_DENSIFIED_ENTRIES = 1 << 23  # Per chunk, for a function that rejects sparse rows.
# By function and `ndim` of its rows: whether a `jit` inside the function captures an array.
_CAPTURE_CACHE: WeakKeyDictionary[Callable[..., Any], dict[int, bool]] = WeakKeyDictionary()


@pytree_dataclass
class Function(Kernel):
    """k(x, y) = function(x, y), or k(X, Y) = function(X, Y) on blocks: a trial call detects which.

    Estimators wrap a function automatically. Wrap it to combine it with other kernels, or to pass
    it parameters. A function that JAX can trace is jitted; any other runs on the host, and its
    rows may be any objects.

    Parameters
    ----------
    function : callable
    params : pytree, optional
        Passed as `function(params, x, y)`. Its leaves can be differentiated and learned.

    Examples
    --------
    >>> (Function(lambda a, b: len(a & b)) + 1)([{1, 2}, {2}]).tolist()
    [[3.0, 2.0], [2.0, 2.0]]
    """

    function: Callable[..., Any] = field(metadata={"static": True})
    params: Any = None

    accepts_objects = True
    is_user_function = True

    def block(self, X: Rows, Y: Rows) -> Array:
        X, Y = unwrap_rows(X), unwrap_rows(Y)
        shape = count_rows(X), count_rows(Y)
        if not all(shape):
            return np.zeros(shape)
        if is_on_device(X):
            if self._is_blockwise(X):
                return self._check_shape(jnp.asarray(self._call_function(X, Y), X.dtype), shape)
            evaluate_pairs = jax.vmap(jax.vmap(self._call_function, (None, 0)), (0, None))
            return evaluate_pairs(X, Y).astype(X.dtype)
        if self._should_densify(X):
            rows, columns = (split_range(n, X.shape[1], _MAX_DENSIFIED_ENTRIES) for n in shape)
            chunks = (X[i].toarray() for i in rows)
            return np.block([[self.block(A, to_dense(Y[j])) for j in columns] for A in chunks])
        call_block = self._call_function if self._is_blockwise(Y) else self._evaluate_pairs
        values = self._check_shape(np.asarray(to_dense(call_block(X, Y)), np.float64), shape)
        if not np.isfinite(values).all():
            raise ValueError(f"The kernel {self._name} returned NaN or infinity.")
        return values

    def diagonal(self, X: Rows) -> Array:
        X = unwrap_rows(X)
        if is_on_device(X) or self._should_densify(X) or self._is_blockwise(X):
            return super().diagonal(X)
        return np.array([self._call_function(x, x) for x in _list_rows(X)], np.float64)

    def __getstate__(self) -> dict[str, object]:
        return {"function": self.function, "params": self.params}

    def is_pairwise(self, X: Rows) -> bool:
        """Return whether a trial call on this type of container found a pairwise function."""
        return self._probe_results.get(type(X)) is False

    @property
    def _name(self) -> str:
        return get_function_name(self.function)

    def _call_function(self, x: Rows, y: Rows) -> Any:
        return call_user_function(self.function, self.params, x, y)

    def _evaluate_pairs(self, X: Rows, Y: Rows) -> list[np.ndarray]:
        rows, columns = _list_rows(X), _list_rows(Y)
        with activate_host(), _inline_captures(self.function, self.params, (rows[0], columns[0])):
            function = self.function if self.params is None else partial(self.function, self.params)
            return [np.array([function(x, y) for y in columns], np.float64) for x in rows]

    def _check_shape(self, values: Array, shape: tuple[int, int]) -> Array:
        if values.shape != shape:
            raise self._make_shape_error(values.shape, shape)
        return values

    def _make_shape_error(self, shape: tuple[int, ...], expected: tuple[int, int]) -> ValueError:
        return ValueError(
            f"The kernel {self._name} returned shape {shape}; expected {expected}, or a scalar "
            "for one pair of rows."
        )

    @cached_property
    def _probe_results(self) -> dict[type, bool | Exception]:
        """By container type: whether the function accepts blocks, or the exception it raised."""
        return {}

    def _get_probe_result(self, X: Rows) -> bool | Exception:
        if type(X) not in self._probe_results:
            self._probe_results[type(X)] = self._probe_function(X)
        return self._probe_results[type(X)]

    def _should_densify(self, X: Rows) -> bool:
        # One sparse row is 2-D, so a function of two vectors may return wrong values for it.
        return sparse.issparse(X) and self._get_probe_result(X) is not True

    def _is_blockwise(self, X: Rows) -> bool:
        if isinstance(result := self._get_probe_result(X), Exception):
            del self._probe_results[type(X)]
            raise result
        return result

    def _probe_function(self, X: Rows) -> bool | Exception:
        # With as many rows as features, a pairwise function could return a block's shape.
        sizes = (4, 5) if getattr(X, "shape", ())[1:] in ((2,), (3,)) else (2, 3)
        if is_on_device(X):
            function = partial(jax.eval_shape, lambda x, y: self._call_function(x, y))
            blocks = [jax.ShapeDtypeStruct((size, *X.shape[1:]), X.dtype) for size in sizes]
            pair = [jax.ShapeDtypeStruct(X.shape[1:], X.dtype)] * 2
        else:
            function = partial(self._call_function)
            blocks = [take_rows(X, np.arange(size) % count_rows(X)) for size in sizes]
            pair = [] if sparse.issparse(X) else _list_rows(blocks[0])[:2]
        try:
            if (shape := np.shape(function(*blocks))) == sizes:
                return True
            failure: Exception = self._make_shape_error(shape, sizes)
        except Exception as error:
            error.add_note(f"Raised by the kernel {self._name}, on a trial call.")
            failure = error
        with suppress(Exception):
            value = function(*pair)
            if value is not None and np.shape(value) == ():
                return False
        return failure


def convert_to_kernel(kernel: object) -> Kernel:
    """Wrap a function in `Function`; return a kernel unchanged."""
    if not callable(kernel):
        raise TypeError(f"Expected a kernel or a function; got {kernel!r}.")
    if not isinstance(kernel, Kernel):
        return Function(kernel)
    # A subclass that is not registered as a pytree is a leaf, whose parameters are constants.
    if not any(isinstance(leaf, Kernel) for leaf in jax.tree.leaves(kernel)):
        return kernel
    return jax.tree.map(lambda v: Function(v.block) if isinstance(v, Kernel) else v, kernel)


def get_function_name(function: object) -> str:
    """Return the name of `function` for an error message."""
    return getattr(function, "__name__", repr(function))


def call_user_function(function: Callable[..., Any], params: Any, *rows: Rows) -> Any:
    """Call a user's function. On host rows it runs in float64, even if it is written with JAX."""
    arguments = rows if params is None else (params, *rows)
    is_host = not is_on_device(rows[0])
    with activate_host() if is_host else nullcontext(), _inline_captures(function, params, rows):
        values = function(*arguments)
        return np.asarray(values) if is_host and is_on_device(values) else values


def _inline_captures(
    function: Callable[..., Any], params: Any, rows: tuple[Rows, ...]
) -> AbstractContextManager[object]:
    """Disable `jit` for a call outside the user's 64-bit setting, if a `jit` captures an array.

    JAX keeps a captured NumPy array in the precision of its first trace, and that `jit` then fails
    in the other mode: here, or later in the user's code.
    """
    user_mode = jax.enable_x64.get_global()
    is_float = all(isinstance(v, Array) and v.dtype.kind == "f" for v in rows)
    if not is_float or jax.enable_x64.value == user_mode:
        return nullcontext()
    has_captures: dict[int, bool] = {}
    with suppress(TypeError):
        has_captures = _CAPTURE_CACHE.setdefault(function, {})
    if rows[0].ndim not in has_captures:
        has_captures[rows[0].ndim] = False
        # Code that is not written for JAX can raise any exception on tracers.
        with suppress(Exception), jax.enable_x64(user_mode), catch_warnings(action="ignore"):
            shapes = [jax.ShapeDtypeStruct(v.shape, jnp.result_type(float)) for v in rows]
            bound = partial(function) if params is None else partial(function, params)
            nested = list_nested_jaxprs(jax.make_jaxpr(bound)(*shapes))
            has_captures[rows[0].ndim] = any(getattr(jaxpr, "consts", ()) for jaxpr in nested)
    return jax.disable_jit() if has_captures[rows[0].ndim] else nullcontext()


def _list_rows(X: Rows) -> list[Any]:
    return [row for _, row in X.iterrows()] if hasattr(X, "iterrows") else list(X)
