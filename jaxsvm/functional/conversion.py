"""A fitted estimator as a functional `Model`."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxsvm.functional.model import Model, split_origin
from jaxsvm.functional.precision import compute_remainder
from jaxsvm.kernels.numeric import Linear
from jaxsvm.problem.expansion import FittedModel
from jaxsvm.problem.status import Status
from jaxsvm.runtime.containers import find_offset, is_matrix, is_wide_sparse, to_dense


def from_estimator(estimator: Any) -> Model:
    """Convert a fitted estimator, for use inside JAX programs and with `jax.export`.

    The model computes its values in float64, even without JAX's 64-bit mode, and `predict` is the
    estimator's. Labels that are not numbers become indices into `classes_`. One-vs-one gives a
    value for each pair. Under the linear kernel, the `vectors` are the weight vectors.

    Examples
    --------
    >>> from jaxsvm import SVC
    >>> model = from_estimator(SVC().fit([[0], [1], [3], [4]], [5, 5, 7, 7]))
    >>> jax.jit(model.predict)(np.array([[3.5]])).tolist()
    [7]
    """
    if not hasattr(estimator, "_describe_model"):
        raise TypeError(f"Expected one of jaxsvm's support vector machines; got {estimator!r}.")
    fitted: FittedModel = estimator._describe_model()
    expansion = fitted.expansion
    kernel, vectors, intercept = expansion.kernel, expansion.vectors, expansion.intercept
    if kernel is None or not is_matrix(vectors) or is_wide_sparse(vectors):
        raise ValueError(
            "Only a kernel on dense rows of numbers runs inside JAX, and this model has a "
            "precomputed kernel, strings, objects or wide sparse rows."
        )
    vectors, is_linear = to_dense(vectors), type(kernel) is Linear and fitted.task != "sphere"
    can_center = len(vectors) and (is_linear or kernel.is_stationary)
    origin = split_origin(find_offset(vectors) if can_center else np.zeros(vectors.shape[1]))
    offset = origin.sum(axis=0, dtype=np.float64)
    if is_linear:
        vectors, coef = to_dense(expansion.compute_linear_weights()), np.eye(len(intercept))
        intercept = intercept + vectors @ offset
    else:
        vectors, coef = vectors - offset, expansion.build_coef_table()
    if len(intercept) == 1:
        coef, intercept = coef[:, 0], intercept[0]
    model = Model(
        kernel,
        vectors,
        coef,
        np.array(intercept),
        np.array(Status.CONVERGED if fitted.converged else Status.OUT_OF_STEPS, np.int32),
        np.array(fitted.violation),
        np.array(fitted.iteration_count),
        np.array([-1, 1]),
        fitted.task,
        origin,
        fitted.rule,
        fitted.diagonal_kernel,
    )
    model = model if fitted.classes is None else _attach_labels(model, fitted.classes)
    return replace(model, remainders=jax.tree.map(compute_remainder, model._get_terms()))


def _attach_labels(model: Model, classes: np.ndarray) -> Model:
    if classes.dtype.kind not in "biuf":
        return replace(model, labels=np.arange(len(classes), dtype=np.int32))
    if abs(classes.astype(float)).max() < 2**31:
        return replace(model, labels=classes.astype(np.int32))
    return replace(model, labels=None, wide_labels=tuple(map(int, classes)))
