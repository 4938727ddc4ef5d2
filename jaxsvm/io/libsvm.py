"""LIBSVM's text format for models, for its five SVM types."""

import io
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_file
from sklearn.utils.validation import check_is_fitted

from jaxsvm import kernels
from jaxsvm.estimators.classifiers import SVC, BaseSVC, NuSVC
from jaxsvm.estimators.novelty import OneClassSVM
from jaxsvm.estimators.regressors import SVR, NuSVR
from jaxsvm.estimators.validation import build_named_kernel
from jaxsvm.io.atomic import PathOrFile, open_source, write_atomically
from jaxsvm.problem.voting import get_pair_indices
from jaxsvm.runtime.containers import canonicalize_sparse, is_wide_sparse, to_dense

# A line number, and the line's tokens.
_Line = tuple[int, list[str]]

_TYPES: dict[str, Any] = {
    "c_svc": SVC,
    "nu_svc": NuSVC,
    "one_class": OneClassSVM,
    "epsilon_svr": SVR,
    "nu_svr": NuSVR,
}
# By LIBSVM's kernel name: jaxsvm's name, the class and the parameters.
_KERNELS: dict[str, tuple[str, type, tuple[str, ...]]] = {
    "linear": ("linear", kernels.Linear, ()),
    "polynomial": ("poly", kernels.Polynomial, ("degree", "gamma", "coef0")),
    "rbf": ("rbf", kernels.RBF, ("gamma",)),
    "sigmoid": ("sigmoid", kernels.Sigmoid, ("gamma", "coef0")),
    "precomputed": ("precomputed", type(None), ()),
}


class _Classifier(NamedTuple):
    """A one-vs-one model in LIBSVM's layout, where a positive value is for a pair's first class."""

    labels: np.ndarray
    counts: np.ndarray
    coef: np.ndarray
    intercept: np.ndarray
    sigmoids: np.ndarray
    """(2, pairs) A and B; (2, 0) without probabilities."""
    zero_signs: np.ndarray
    """The sign assigned to a decision value of exactly zero, for each pair."""
    vector_order: np.ndarray


def save_libsvm_model(model: Any, path: PathOrFile) -> None:
    """Write a fitted SVC, NuSVC, SVR, NuSVR or OneClassSVM as a LIBSVM model, atomically.

    Raises
    ------
    ValueError
        If LIBSVM lacks the model: other estimators or kernels, one-vs-rest, or non-integer labels.
    """
    svm_type = next((name for name, cls in _TYPES.items() if isinstance(model, cls)), None)
    if svm_type is None:
        raise ValueError(f"LIBSVM has no counterpart of {type(model).__name__}. Use jaxsvm.save.")
    check_is_fitted(model)
    kernel = model._kernel
    kernel_type = next((name for name, entry in _KERNELS.items() if type(kernel) is entry[1]), None)
    if kernel_type is None:
        raise ValueError(f"LIBSVM lacks this model's kernel; it has {', '.join(_KERNELS)}.")

    coef, rho = to_dense(model.dual_coef_), -model.intercept_
    header: dict[str, Any] = {"svm_type": svm_type, "kernel_type": kernel_type}
    header |= {name: getattr(kernel, name) for name in _KERNELS[kernel_type][2]}
    header |= {"nr_class": len(coef) + 1, "total_sv": coef.shape[1], "rho": rho}
    order = np.arange(coef.shape[1])
    if isinstance(model, BaseSVC):
        sign = -1 if model.scheme_ == "binary" else 1
        sigmoids = np.array([model.probA_, model.probB_])
        arrays = sign * coef, -sign * rho, sigmoids, np.zeros(len(rho)), order
        unordered = _Classifier(_convert_labels(model), model.n_support_, *arrays)
        # LIBSVM breaks ties by the order of its labels.
        ordered = _reorder_classes(unordered, model._tie_order)
        coef, order = ordered.coef, ordered.vector_order
        header |= {"rho": -ordered.intercept, "label": ordered.labels}
        if sigmoids.size:
            header["probA"], header["probB"] = ordered.sigmoids
        header["nr_sv"] = ordered.counts

    vectors = sparse.csr_array(model.support_vectors_)
    with write_atomically(path) as file:
        for name, values in header.items():
            file.write(f"{name} {_format_values(values)}\n".encode())
        file.write(b"SV\n")
        for index, column in zip(order, coef.T, strict=True):
            if kernel is None:
                entries = f"0:{model.support_[index] + 1}"
            else:
                entries = _format_entries(vectors, index, model._first_feature_index)
            file.write(f"{_format_values(column)} {entries}\n".encode())


def _convert_labels(model: BaseSVC) -> np.ndarray:
    if model.scheme_ not in ("binary", "ovo"):
        raise ValueError("LIBSVM has only one-vs-one classifiers. Use jaxsvm.save.")
    labels = model.classes_
    if labels.dtype.kind not in "biuf" or (abs(labels.astype(float)) >= 2**31).any():
        raise ValueError(
            f"LIBSVM's labels are 32-bit integers, but this model's are {labels[:3]}. Fit it on "
            "integer labels, for example from LabelEncoder."
        )
    return labels.astype(int)


def _format_values(values: Any) -> str:
    return " ".join(map(str, np.ravel(values).tolist()))


def _format_entries(vectors: sparse.csr_array, row: int, first_index: int) -> str:
    span = slice(*vectors.indptr[row : row + 2])
    pairs = zip(vectors.indices[span].tolist(), vectors.data[span].tolist(), strict=True)
    return " ".join(f"{column + first_index}:{value}" for column, value in pairs)


def load_libsvm_model(path: PathOrFile) -> Any:
    """Read a LIBSVM model as a fitted estimator.

    The file records neither C, nu and epsilon, which keep their defaults, nor the number of
    features, so rows of any width are accepted, with absent columns as zero. The model has no
    certificate. Column 0 is LIBSVM's feature 1, or its feature 0 if a support vector has one.

    Raises
    ------
    ValueError
        If the file is damaged or is not a LIBSVM model.
    """
    try:
        with open_source(path) as file:
            text = file.read().decode("utf-8-sig")
        lines = [(n, line.split()) for n, line in enumerate(text.splitlines(), 1) if line.strip()]
        start = next((i for i, (_, tokens) in enumerate(lines) if tokens == ["SV"]), None)
        if start is None:
            raise ValueError("it has no line 'SV'")
        header = {tokens[0]: (n, tokens[1:]) for n, tokens in lines[:start]}
        model = _build_model(header, lines[start + 1 :])
        if not text.rstrip(" \t").endswith(("\n", "\r")):
            raise ValueError(
                f"its last line, {lines[-1][0]}, does not end with a newline, so it may be "
                "truncated. If it is complete, add one"
            )
        return model
    except ValueError as error:
        raise ValueError(f"{path} is damaged or is not a LIBSVM model: {error}") from error


def _build_model(header: dict[str, _Line], body: list[_Line]) -> Any:
    def read_field(name: str, kind: type = float, count: int = 1, allow_nan: bool = False) -> Any:
        if name not in header:
            raise ValueError(f"it has no line {name!r}")
        return _parse_values(*header[name], kind, count, allow_nan)

    svm_type, kernel_type = read_field("svm_type", str)[0], read_field("kernel_type", str)[0]
    if svm_type not in _TYPES or kernel_type not in _KERNELS:
        raise ValueError(f"svm_type {svm_type} with kernel_type {kernel_type} is unknown")
    name, _, parameters = _KERNELS[kernel_type]
    options = {key: read_field(key, int if key == "degree" else float).item() for key in parameters}
    model = _TYPES[svm_type](kernel=name, **options)
    model._validate_params()
    class_count, total = read_field("nr_class", int).item(), read_field("total_sv", int).item()
    if class_count < 1 or (class_count != 2 and not isinstance(model, BaseSVC)):
        raise ValueError(f"nr_class is {class_count}, which no {svm_type} model has")
    if len(body) != total:
        raise ValueError(f"total_sv is {total}, but {len(body)} support vectors follow")
    pair_count, width = class_count * (class_count - 1) // 2, class_count - 1
    # A pair with a class of zero weight has an infinite rho, or NaN, which no value exceeds.
    rho = read_field("rho", float, pair_count, allow_nan=isinstance(model, BaseSVC))
    intercept = np.where(np.isnan(rho), -np.inf, -rho)
    coef = np.array([_parse_values(n, tokens[:width], float, width) for n, tokens in body])
    coef, vectors = coef.reshape(total, width).T, _parse_vectors(body, width)

    model.n_support_ = np.array([total], np.int32)
    if isinstance(model, BaseSVC):
        labels, counts = (read_field(key, int, class_count) for key in ("label", "nr_sv"))
        if counts.sum() != total or counts.min() < 0 or len(set(labels)) < class_count:
            raise ValueError("its lines 'label' and 'nr_sv' do not match its support vectors")
        model.probability, sigmoids = "probA" in header, np.zeros((2, 0))
        if model.probability:
            sigmoids = np.array([read_field(f"prob{k}", float, pair_count, True) for k in "AB"])
        # LIBSVM assigns a value of zero to the pair's second class, and a tied vote to the first.
        arrays = coef, intercept, sigmoids, -np.ones(pair_count), np.arange(total)
        ordered = _reorder_classes(_Classifier(labels, counts, *arrays), np.argsort(labels))
        sign, scheme = (-1, "binary") if class_count == 2 else (1, "ovo")
        model._set_classes(ordered.labels, scheme)
        model._tie_order, model._zero_signs = labels.argsort().argsort(), sign * ordered.zero_signs
        model.n_support_, vectors = ordered.counts.astype(np.int32), vectors[ordered.vector_order]
        model.probA_, model.probB_ = ordered.sigmoids
        coef, intercept = sign * ordered.coef, sign * ordered.intercept
    elif isinstance(model, OneClassSVM):
        model.offset_ = -intercept

    model.dual_coef_, model.intercept_, model.gamma_ = coef, intercept, options.get("gamma")
    model._kernel, model._prediction_tol = None, 0.0
    if name == "precomputed":
        serials = vectors[:, [0]].toarray()[:, 0]
        if len(invalid := serials[(serials < 1) | (serials >= 2**31) | (serials % 1 != 0)]):
            raise ValueError(f"the serial number 0:{invalid[0]:g} is not a positive 32-bit integer")
        model.support_ = serials.astype(np.int32) - 1
        model.support_vectors_ = np.zeros((0, 0))
    else:
        model._kernel = build_named_kernel(name, model.degree, model.gamma_, model.coef0)
        model.support_ = np.arange(total, dtype=np.int32)
        model._first_feature_index = int(not (vectors.indices == 0).any())
        vectors = canonicalize_sparse(vectors[:, model._first_feature_index :])
        model.support_vectors_ = vectors if is_wide_sparse(vectors) else vectors.toarray()
    model._reset_predictor()
    return model


def _parse_values(
    line: int, tokens: list[str], kind: type, count: int, allow_nan: bool = False
) -> np.ndarray:
    try:
        values = np.array([kind(token) for token in tokens])
    except ValueError as error:
        raise ValueError(f"line {line}: {error}") from error
    if len(values) != count or (kind is float and not allow_nan and not np.isfinite(values).all()):
        raise ValueError(f"line {line}: expected {count} finite values, got {tokens[:5]}")
    return values


def _parse_vectors(body: list[_Line], coef_count: int) -> sparse.csr_array:
    """Parse the index:value entries. Column 0 is the serial number of a precomputed row."""

    def parse_lines(lines: list[_Line]) -> sparse.csr_array:
        text = "".join(f"0 {' '.join(tokens[coef_count:])}\n" for _, tokens in lines)
        matrix = load_svmlight_file(io.BytesIO(text.encode()), zero_based=True)[0]
        if not np.isfinite(matrix.data).all():
            raise ValueError("a value is not finite")
        return sparse.csr_array(matrix)

    try:
        return parse_lines(body)
    except (ValueError, OverflowError):
        for line in body:
            try:
                parse_lines([line])
            except (ValueError, OverflowError) as error:
                raise ValueError(f"line {line[0]}: {error}") from error
        raise


def _reorder_classes(model: _Classifier, order: np.ndarray) -> _Classifier:
    """Permute the classes by `order`, and the pairs and support vectors accordingly."""
    class_count, rank = len(order), order.argsort()
    first, second = rank[np.array(np.triu_indices(class_count, 1))]
    # A pair whose classes swap changes sign.
    signs = np.where(first < second, 1.0, -1.0)
    pair_order = np.lexsort((np.maximum(first, second), np.minimum(first, second)))
    # Each class's coefficients are sorted by pair index.
    old_pairs = get_pair_indices(class_count)
    codes = np.repeat(np.arange(class_count), model.counts)
    coef_order = pair_order.argsort()[old_pairs].argsort(axis=1)
    coef = np.take_along_axis(model.coef * signs[old_pairs[codes]].T, coef_order[codes].T, axis=0)
    vector_order, sigmoids = np.argsort(rank[codes], kind="stable"), model.sigmoids
    if sigmoids.size:
        sigmoids = np.array([sigmoids[0], signs * sigmoids[1]])[:, pair_order]
    return _Classifier(
        labels=model.labels[order],
        counts=model.counts[order],
        coef=coef[:, vector_order],
        intercept=(signs * model.intercept)[pair_order],
        sigmoids=sigmoids,
        zero_signs=(signs * model.zero_signs)[pair_order],
        vector_order=model.vector_order[vector_order],
    )
