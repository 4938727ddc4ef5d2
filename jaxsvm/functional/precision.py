"""Float64 arithmetic inside a program that is traced without JAX's 64-bit mode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from jaxsvm.runtime.arrays import Array, use_default_settings


def compute_remainder(array: Any) -> np.ndarray:
    """Return two float32 arrays, stacked, that add up to what float32 takes from a host array."""
    remainder, terms = np.asarray(array, np.float64), []
    with np.errstate(over="ignore", invalid="ignore"):
        for _ in range(2):
            remainder = np.nan_to_num(remainder - remainder.astype(np.float32), posinf=0, neginf=0)
            terms.append(remainder)
        return np.array(terms, np.float32)


def add_remainder(array: Array, remainder: Array | None) -> Any:
    """Add back what `compute_remainder` returned, if there is any."""
    return array if remainder is None else array + remainder[0] + remainder[1]


def call_in_float64(function: Callable[..., Array], *arguments: Any) -> jax.Array:
    """Apply `function` to float32 pytrees in float64, and round its result. It has no derivative.

    A TPU has no float64, and applies it in float32.
    """
    arguments = lax.stop_gradient(arguments)

    def call_in_float32(*arguments: Any) -> Array:
        return lax.stop_gradient(function(*arguments))

    promoted = partial(_call_closed, function)
    return lax.platform_dependent(*arguments, tpu=call_in_float32, default=promoted)


def _call_closed(function: Callable[..., Array], *arguments: Any) -> Array:
    """Trace in float64, so that any tracers that a user's function reads become arguments."""
    with jax.enable_x64(True), use_default_settings():
        shapes = jax.eval_shape(partial(_convert_tree, dtype=jnp.float64), arguments)
        closed = jax.make_jaxpr(function)(*shapes)
    constants = list(closed.consts)
    traced = {i: v for i, v in enumerate(constants) if isinstance(v, jax.core.Tracer)}
    dtypes = {index: value.dtype for index, value in traced.items()}
    jaxpr, constants = closed.jaxpr, [None if i in traced else v for i, v in enumerate(constants)]

    def evaluate_jaxpr(traced: dict[int, Array], arguments: Any) -> Array:
        values = [traced[i].astype(dtypes[i]) if v is None else v for i, v in enumerate(constants)]
        return jax.core.eval_jaxpr(jaxpr, values, *jax.tree.leaves(arguments))[0]

    return _promote_function(evaluate_jaxpr)(lax.stop_gradient(traced), arguments)


def _promote_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that JAX's transforms never rebuild it outside the 64-bit mode."""

    @custom_vmap
    def call_promoted(*arguments: Any) -> Any:
        with jax.enable_x64(True), use_default_settings():
            return _convert_tree(function(*_convert_tree(arguments, jnp.float64)), jnp.float32)

    @call_promoted.def_vmap
    def apply_to_batch(size: int, is_batched: Any, *arguments: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
        result = _promote_function(jax.vmap(function, axes, axis_size=size))(*arguments)
        return result, jax.tree.map(lambda _: True, result)

    @jax.custom_jvp
    def call_as_constant(*arguments: Any) -> Any:
        return call_promoted(*arguments)

    @call_as_constant.defjvp
    def compute_zero_tangent(primals: Any, _: Any) -> tuple[Any, Any]:
        result = call_as_constant(*primals)
        return result, jax.tree.map(jnp.zeros_like, result)

    return call_as_constant


def _convert_tree(tree: Any, dtype: Any) -> Any:
    def convert_leaf(leaf: Array) -> Array:
        return leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(convert_leaf, tree)


@jax.custom_jvp
def replace_value(differentiable: Array, value: Array) -> Array:
    """Return `value`, with the derivative of `differentiable`."""
    return value


replace_value.defjvp(lambda primals, tangents: (replace_value(*primals), tangents[0]))
