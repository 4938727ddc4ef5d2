"""Evaluation of a traced pairwise function with its sums over features as matrix products.

Over all pairs of rows, `((x - y) ** 2).sum()` and `(x * y).sum()` are 7 to 20 times slower on CPU
than the matrix product that gives the same values. This interpreter tracks which values of a jaxpr
have those forms, and computes their sums from inner products, which `vmap` makes one matrix
product. Other operations are evaluated unchanged.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxsvm.kernels.jaxprs import bind_equation, interpret_jaxpr
from jaxsvm.runtime.arrays import Array, matmul

_X, _Y = frozenset("x"), frozenset("y")
_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze")


class _Form(NamedTuple):
    """A value in terms of vectors a(x) and b(y): "sum" a + b, "square" (a + b)², "product" a b."""

    kind: str
    a: Array
    b: Array


@dataclass(frozen=True)
class _Value:
    """An array, the rows that it depends on, and its form if it has one."""

    array: Array
    dependencies: frozenset[str] = frozenset()
    form: _Form | None = None


def evaluate_expanded(
    jaxpr: Any,
    leaves: Sequence[Array],
    x: Array,
    y: Array,
    origin: Array,
    relative_error: Array | None = None,
) -> Array:
    """Evaluate the jaxpr of a function of a kernel's leaves and two rows.

    A first evaluation at `origin`, a central row, records the center of each distance's terms.
    With `relative_error`, each distance comes from differences, plus that multiple of the error
    bound of its expanded square in units of roundoff.
    """
    centers: deque[Array] = deque()

    def record_center(array: Array, form: _Form) -> Array:
        centers.extend([form.a] * (form.kind == "square"))
        return array.sum()

    def expand_sum(_: Array, form: _Form) -> Array:
        if form.kind == "product":
            return matmul(form.a, form.b)
        shift = lax.stop_gradient(centers.popleft())
        a, b = form.a - shift, form.b + shift
        norms = (a * a).sum() + (b * b).sum()
        if relative_error is None:
            return jnp.maximum(norms + 2 * matmul(a, b), 0)
        return ((a + b) ** 2).sum() + relative_error * 2 * (a.size + 4) ** 0.5 * norms

    def evaluate_pair(x: Array, y: Array, sum_form: Callable[[Array, _Form], Array]) -> Array:
        arguments = [*map(_Value, leaves), _Value(x, _X), _Value(y, _Y)]
        (output,) = interpret_jaxpr(jaxpr, arguments, _Value, partial(_apply_equation, sum_form))
        return output.array

    evaluate_pair(origin, origin, record_center)
    return evaluate_pair(x, y, expand_sum)


def _apply_equation(
    sum_form: Callable[[Array, _Form], Array], equation: Any, inputs: list[_Value]
) -> list[_Value]:
    """Evaluate one equation, with `sum_form` for the sum of a "square" or a "product"."""
    name, arrays = equation.primitive.name, bind_equation(equation, [v.array for v in inputs])
    dependencies = frozenset().union(*(value.dependencies for value in inputs))
    is_pairwise = dependencies == _X | _Y and not equation.primitive.multiple_results
    if not is_pairwise or not jnp.issubdtype(arrays[0].dtype, jnp.floating):
        return [_Value(array, dependencies) for array in arrays]
    result, first = arrays[0], inputs[0]
    if result.size == 1 and (form := first.form):
        is_norm = name == "dot_general" and first is inputs[-1] and first.array.ndim == 1
        if (form.kind == "sum" and is_norm) or (form.kind != "sum" and name == "reduce_sum"):
            total = sum_form(first.array, form._replace(kind="square") if is_norm else form)
            return [_Value(total.astype(result.dtype).reshape(result.shape), dependencies)]
    return [_Value(result, dependencies, _propagate_form(equation, inputs, result))]


def _propagate_form(equation: Any, inputs: list[_Value], result: Array) -> _Form | None:
    """Return the form of an equation's `result`, or None if it has none."""

    def flatten_value(value: _Value) -> Array:
        return jnp.broadcast_to(value.array, result.shape).ravel()

    name, first, last = equation.primitive.name, inputs[0], inputs[-1]
    if name in ("add", "sub", "mul") and {first.dependencies, last.dependencies} == {_X, _Y}:
        kind, sign = "product" if name == "mul" else "sum", -1 if name == "sub" else 1
        return _Form(kind, flatten_value(first), sign * flatten_value(last))
    if name == "mul" and last.form and not first.dependencies:
        first, last = last, first
    if (form := first.form) is None or form.a.size != result.size:
        return None
    if name in _RESHAPES:
        return form
    is_square = name == "square" or (name, equation.params.get("y")) == ("integer_pow", 2)
    if form.kind == "sum" and (is_square or (name == "mul" and first is last)):
        return form._replace(kind="square")
    if name in ("mul", "div") and not last.dependencies and form.kind != "square":
        factor = flatten_value(last) if name == "mul" else 1 / flatten_value(last)
        b = form.b * factor if form.kind == "sum" else form.b
        return _Form(form.kind, form.a * factor, b)
    return None
