"""Interpretation and inspection of jaxprs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax import lax
from jax.dtypes import canonicalize_dtype
from jax.extend.core import Literal

from jaxsvm.runtime.arrays import Array, T

_POLYNOMIAL_OPS = {
    *("add", "sub", "mul", "neg", "square", "integer_pow", "dot_general", "reduce_sum"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "concatenate"),
}
_CONSTANT, _POLYNOMIAL, _OPAQUE = range(3)  # How a value depends on the rows.


def interpret_jaxpr(
    closed: Any,
    arguments: Sequence[T],
    wrap_constant: Callable[[Array], T],
    apply_equation: Callable[[Any, list[T]], list[T]],
) -> list[T]:
    """Evaluate a closed jaxpr, inlining `jit` calls, on values of the caller's type `T`."""
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.constvars, map(wrap_constant, closed.consts), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read_variable(variable: Any) -> T:
        return wrap_constant(variable.val) if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        inputs = [read_variable(variable) for variable in equation.invars]
        if equation.primitive.name == "jit":
            nested = equation.params["jaxpr"]
            outputs = interpret_jaxpr(nested, inputs, wrap_constant, apply_equation)
        else:
            outputs = apply_equation(equation, inputs)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read_variable(variable) for variable in jaxpr.outvars]


def list_nested_jaxprs(jaxpr: Any) -> Iterator[Any]:
    """Yield the jaxprs inside a jaxpr at any depth: those of `jit`, loops and custom rules."""
    for equation in jaxpr.eqns:
        for parameter in equation.params.values():
            for nested in parameter if isinstance(parameter, tuple | list) else (parameter,):
                if hasattr(nested, "eqns"):
                    yield nested
                    yield from list_nested_jaxprs(nested)


def list_constants(jaxpr: Any) -> Iterator[Array]:
    """Yield the values that a jaxpr's text may abbreviate or omit, at any depth."""
    for subjaxpr in (jaxpr, *list_nested_jaxprs(jaxpr)):
        yield from getattr(subjaxpr, "consts", ())
        variables = (variable for equation in subjaxpr.eqns for variable in equation.invars)
        yield from (variable.val for variable in variables if isinstance(variable, Literal))


def bind_equation(equation: Any, arrays: list[Array]) -> list[Array]:
    """Evaluate one equation, with any matrix product at full precision."""
    primitive, params = equation.primitive, equation.params
    if primitive.name == "dot_general" and params["precision"] is None:
        params = {**params, "precision": (lax.Precision.HIGHEST,) * 2}
    result = primitive.bind(*arrays, **primitive.get_bind_params(params))
    if primitive.multiple_results:
        return result
    # JAX may have recorded a captured array in the other precision, with no conversion.
    return [result.astype(canonicalize_dtype(equation.outvars[0].aval.dtype))]


def find_polynomials(closed: Any, leaves: Sequence[Array], x: Array, y: Array) -> list[Array]:
    """Evaluate the polynomials in x and y that carry all of a function's dependence on them."""
    polynomials: list[Array] = []

    def apply_equation(equation: Any, inputs: list[tuple[Array, int]]) -> list[tuple[Array, int]]:
        name, kind = equation.primitive.name, max((kind for _, kind in inputs), default=_CONSTANT)
        is_polynomial = inputs[1][1] == _CONSTANT if name == "div" else name in _POLYNOMIAL_OPS
        if kind == _OPAQUE or (kind == _POLYNOMIAL and not is_polynomial):
            polynomials.extend(array for array, input_kind in inputs if input_kind == _POLYNOMIAL)
            kind = _OPAQUE
        return [(array, kind) for array in bind_equation(equation, [v for v, _ in inputs])]

    arguments = [*((leaf, _CONSTANT) for leaf in leaves), (x, _POLYNOMIAL), (y, _POLYNOMIAL)]
    outputs = interpret_jaxpr(closed, arguments, lambda array: (array, _CONSTANT), apply_equation)
    return polynomials + [array for array, kind in outputs if kind == _POLYNOMIAL]
