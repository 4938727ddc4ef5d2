"""Estimator parameters: constraints, conversion of JAX values, and nested kernel parameters."""

import dataclasses
from collections.abc import Iterator
from numbers import Real
from typing import Any

import jax
import numpy as np
from sklearn.utils._param_validation import Interval

from jaxsvm.kernels.base import Kernel

Constraints = dict[str, list[Any]]
NON_NEGATIVE = Interval(Real, 0, None, closed="left")
POSITIVE = Interval(Real, 0, None, closed="neither")
POSITIVE_OR_INFINITE = Interval(Real, 0, None, closed="right")
FRACTION = Interval(Real, 0, 1, closed="right")


def convert_parameter(name: str, value: Any) -> Any:
    """Return a zero-dimensional array as a Python scalar, and a `dtype` as its name."""
    if isinstance(value, np.ndarray | jax.Array) and not value.ndim:
        return jax.device_get(value).item()
    if name == "dtype" and isinstance(value, type | np.dtype):
        return np.dtype(value).name
    return value


def list_kernel_parameters(kernel: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield a kernel's fields at any depth, named as scikit-learn names nested parameters."""
    if isinstance(kernel, Kernel) and dataclasses.is_dataclass(kernel):
        for field in dataclasses.fields(kernel):
            name, value = f"{prefix}__{field.name}", getattr(kernel, field.name)
            yield name, value
            yield from list_kernel_parameters(value, name)


def replace_kernel_parameter(kernel: Any, name: str, value: Any) -> Any:
    """Return a copy of an immutable kernel with the parameter "kernel__..." replaced."""
    parameters = dict(list_kernel_parameters(kernel, "kernel"))
    if name not in parameters:
        raise ValueError(
            f"Invalid parameter {name!r} for kernel={kernel!r}. Valid names are {list(parameters)}."
        )

    def replace_field(parent: Any, path: list[str]) -> Any:
        field = replace_field(getattr(parent, path[0]), path[1:]) if path[1:] else value
        return dataclasses.replace(parent, **{path[0]: field})

    return replace_field(kernel, name.split("__")[1:])
