"""jaxsvm's model format: a NumPy .npz archive of non-object arrays, with a JSON description.

Loading executes no code: nothing is unpickled, and only allowlisted classes are constructed.
"""

import dataclasses
import io
import json
import zipfile
from typing import Any

import jax
import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_is_fitted

from jaxsvm import kernels
from jaxsvm.estimators.parameters import convert_parameter
from jaxsvm.io.atomic import PathOrFile, open_source, write_atomically
from jaxsvm.io.schema import SCHEMAS, get_fitted_state, restore_fitted_state
from jaxsvm.kernels.derived import Shifted
from jaxsvm.kernels.nystroem import Nystroem
from jaxsvm.kernels.pairwise import RowBlock
from jaxsvm.runtime.devices import get_platform_name

FORMAT_VERSION = 3

_ESTIMATORS: dict[str, Any] = {cls.__name__: cls for cls in SCHEMAS}
_KERNELS: dict[str, Any] = {
    cls.__name__: cls
    for cls in (*vars(kernels).values(), Nystroem, Shifted)
    if dataclasses.is_dataclass(cls) and not getattr(cls, "is_user_function", True)
}
_SPARSE = {cls.__name__: cls for cls in (sparse.csr_array, sparse.csr_matrix)}


def save(model: Any, path: PathOrFile) -> None:
    """Write a fitted estimator to a path, atomically, or to an open binary file.

    Raises
    ------
    TypeError
        If the model contains code, such as a Python function as its kernel.
    """
    check_is_fitted(model)
    arrays: dict[str, Any] = {}
    description = json.dumps({"version": FORMAT_VERSION, "model": _encode_value(model, arrays)})
    with write_atomically(path) as file:
        np.savez(file, jaxsvm=np.frombuffer(description.encode(), np.uint8), **arrays)


def load(path: PathOrFile) -> Any:
    """Read what `save` wrote, from a path or an open binary file.

    The estimator predicts on JAX's default device.

    Raises
    ------
    ValueError
        If the file is damaged, is not a jaxsvm model, or is from a newer jaxsvm.
    """
    with open_source(path) as source:
        file = source if source.seekable() else io.BytesIO(source.read())
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                if member := zipfile.ZipFile(file).testzip():
                    raise ValueError(f"the checksum of {member} does not match")
                description = json.loads(arrays["jaxsvm"].tobytes())
                version = description["version"]
                if version <= FORMAT_VERSION:
                    check_is_fitted(model := _decode_value(description["model"], arrays, version))
                    return model
        # The zip, array and JSON readers raise many exception types for a corrupt file.
        except Exception as error:
            raise ValueError(f"{path} is damaged or is not a jaxsvm model: {error!r}") from error
    raise ValueError(
        f"{path} has format version {version}, from a newer jaxsvm; this one reads up to version "
        f"{FORMAT_VERSION}. Upgrade jaxsvm."
    )


def _encode_value(value: Any, arrays: dict[str, Any]) -> Any:
    """Encode `value` as a JSON scalar or as [kind, parts...], adding its arrays to `arrays`."""

    def encode_fields(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: _encode_value(part, arrays) for name, part in fields.items()}

    def encode_items(parts: Any) -> list[Any]:
        return [_encode_value(part, arrays) for part in parts]

    kind = type(value).__name__
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return ["objects", encode_items(value)]
    if isinstance(value, np.ndarray | jax.Array):
        arrays[name := f"array{len(arrays)}"] = np.asarray(value)
        return ["array", name]
    if isinstance(value, dict):
        return ["dict", encode_items(value.items())]
    if type(value) in (tuple, list):
        return [kind, encode_items(value)]
    if isinstance(value, RowBlock):
        return ["rows", _encode_value(value.rows, arrays)]
    if isinstance(value, np.random.RandomState):
        return ["random state", encode_items(value.get_state())]
    if _SPARSE.get(kind) is type(value):
        parts = value.data, value.indices, value.indptr, value.shape
        return ["sparse", kind, encode_items(parts)]
    if _KERNELS.get(kind) is type(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return ["kernel", kind, encode_fields(fields)]
    if _ESTIMATORS.get(kind) is type(value):
        parameters = {n: convert_parameter(n, p) for n, p in value.get_params(deep=False).items()}
        if "device" in parameters:
            parameters["device"] = get_platform_name(parameters["device"])
        return ["estimator", kind, *map(encode_fields, (parameters, get_fitted_state(value)))]
    raise TypeError(
        f"Cannot save {value!r}: a model file contains only jaxsvm estimators, kernels and "
        "data, never code. Use a kernel from jaxsvm.kernels, save only a search's "
        "best_estimator_, or pickle the model."
    )


def _decode_value(description: Any, arrays: Any, version: int) -> Any:
    def decode_fields(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: _decode_value(part, arrays, version) for name, part in fields.items()}

    def decode_items(parts: list[Any]) -> list[Any]:
        return [_decode_value(part, arrays, version) for part in parts]

    match description:
        case ["objects", parts]:
            return np.array(decode_items(parts), object)
        case ["array", name]:
            return arrays[name]
        case ["dict", parts]:
            return dict(decode_items(parts))
        case ["tuple", parts]:
            return tuple(decode_items(parts))
        case ["rows", rows]:
            return RowBlock(_decode_value(rows, arrays, version))
        case ["list", parts]:
            return decode_items(parts)
        case ["random state", parts]:
            generator = np.random.RandomState()
            generator.set_state(tuple(decode_items(parts)))
            return generator
        case ["sparse", kind, parts]:
            *entries, shape = decode_items(parts)
            matrix = _SPARSE[kind](tuple(entries), shape)
            matrix.check_format()
            return matrix
        case ["kernel", kind, fields]:
            return _KERNELS[kind](**decode_fields(fields))
        case ["estimator", kind, parameters, fitted]:
            model = _ESTIMATORS[kind](**decode_fields(parameters))
            # An estimator that is another's parameter may be unfitted.
            if fitted:
                restore_fitted_state(model, decode_fields(fitted), version)
            return model
        case list() | dict():
            raise ValueError(f"unknown entry {str(description)[:80]}")
    return description
