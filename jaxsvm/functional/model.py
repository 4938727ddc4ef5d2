"""A fitted model as a pytree."""

from dataclasses import field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm.functional.precision import (
    add_remainder,
    call_in_float64,
    compute_remainder,
    replace_value,
)
from jaxsvm.kernels.base import Kernel, evaluate_guarded, has_user_function
from jaxsvm.problem.decision_rule import DecisionRule
from jaxsvm.problem.status import Status
from jaxsvm.runtime.arrays import Array, matmul, pytree_dataclass, use_default_settings
from jaxsvm.runtime.containers import is_matrix, subtract_offset

# Kernel values in memory at a time during a prediction.
_TILE_ENTRIES = 1 << 23


@pytree_dataclass
class Model:
    """The function f(x) = Σ coef k(x - origin, vector) + intercept.

    Attributes
    ----------
    kernel : Kernel
    vectors : array of shape (n, d)
        After a functional fit, all the training rows minus the origin: shapes cannot depend on the
        solution.
    coef : array of shape (n,) or (n, problems)
    intercept : array of shape () or (problems,)
    status : integer array
        A `Status`. Unless it is `CONVERGED`, the fit's derivatives are NaN.
    violation : array
        The KKT violation, in the unit of `tol`.
    steps : integer array
    labels : array or None
        What `predict` calls the classes.
    task : {"binary", "ovo", "ovr", "multilabel", "regression", "sphere"}
    origin : array of shape (2, d) or None
        Two terms that add up to the origin, which is zero except in columns that lie far from zero
        for their spread.
    """

    kernel: Kernel
    vectors: Array
    coef: Array
    intercept: Array
    status: Array
    violation: Array
    steps: Array
    labels: Array | None
    task: str = field(metadata={"static": True})
    origin: Array | None = None
    rule: DecisionRule | None = None
    """How a converted classifier chooses its classes."""
    diagonal_kernel: Kernel | None = None
    """The kernel of a sphere's k(x, x)."""
    remainders: Any = None
    """What float32 takes away from `_get_terms`. With these, values are computed in float64."""
    wide_labels: tuple[Any, ...] = field(default=(), metadata={"static": True})
    """The labels, if they need more than 32 bits: as a leaf, `jit` would truncate them."""

    @property
    def converged(self) -> Array:
        """Whether the fit met its tolerance."""
        return self.status == Status.CONVERGED.value

    @use_default_settings()
    def decision_function(self, X: Array) -> jax.Array:
        """Evaluate on (m, d) rows, giving (m,), or a column for each class pair, class or label."""
        X = convert_rows(X)
        if np.ndim(self.vectors) != 2:
            raise ValueError("This is a batch of models: call its methods under jax.vmap.")
        if X.shape[1] != (width := self.vectors.shape[1]):
            raise ValueError(f"X has {X.shape[1]} features, but the model has {width}.")
        model = replace(self, labels=None, rule=None, wide_labels=())
        if isinstance(X, np.ndarray) and not isinstance(self.origin, jax.core.Tracer | None):
            # Before JAX rounds float64 input to float32.
            origin = np.asarray(self.origin, np.float64).sum(axis=0)
            X, model = subtract_offset(X, origin), replace(model, origin=None)
        evaluate_rows = (
            Model._compute_values if has_user_function(self.kernel) else compute_model_values
        )
        return evaluate_rows(model, *round_rows(X))

    def _get_terms(self) -> tuple[Any, ...]:
        return self.kernel, self.diagonal_kernel, self.vectors, self.coef, self.intercept

    def _compute_values(self, X: Array, remainder: Array | None = None) -> jax.Array:
        dtype = jnp.promote_types(X.dtype, jnp.asarray(self.vectors).dtype)
        terms, X = cast_leaves(self._get_terms(), dtype), X.astype(dtype)
        origin = () if self.origin is None else jnp.asarray(self.origin, dtype)

        def evaluate_rows(terms: Any, X: Array, origin: Any, remainder: Array | None) -> Any:
            for term in origin:
                X = X - term[None]
            return evaluate_expansion(add_remainder(X, remainder), *terms)

        values = evaluate_rows(terms, X, origin, remainder)
        if self.remainders is None or dtype == np.float64:
            return values

        def evaluate_exactly(terms: Any, remainders: Any, *rows: Array) -> Array:
            return evaluate_rows(jax.tree.map(add_remainder, terms, remainders), *rows)

        remainders = cast_leaves(self.remainders, dtype)
        exact = call_in_float64(evaluate_exactly, terms, remainders, X, origin, remainder)
        return jnp.asarray(replace_value(values, exact))

    @use_default_settings()
    def predict(self, X: Array) -> jax.Array:
        """Predict labels, targets or multi-label indicators; for novelty, +1 marks an inlier."""
        values = self.decision_function(X)
        if self.task == "regression":
            return values
        if self.rule is None:
            chosen = 1 * (values >= 0)
        else:
            rule = jax.tree.map(jnp.asarray, self.rule)
            chosen = rule.choose_classes(values[:, None] if values.ndim == 1 else values)
        if self.task == "multilabel":
            return chosen
        if not self.wide_labels:
            return jnp.asarray(self.labels)[chosen]
        labels = np.array(self.wide_labels)
        if jax.enable_x64.value:
            return jnp.asarray(labels)[chosen]
        if not isinstance(chosen, jax.core.Tracer):
            return labels[np.asarray(chosen)]
        if labels.min() < 0 or labels.max() >= 2**32:
            raise ValueError(
                f"The labels {labels.min()} to {labels.max()} need 64 bits. Set jax_enable_x64, or "
                "call predict outside jit."
            )
        return jnp.asarray(labels.astype(np.uint32))[chosen]


compute_model_values = jax.jit(Model._compute_values)


def evaluate_expansion(
    X: Array,
    kernel: Kernel,
    diagonal_kernel: Kernel | None,
    vectors: Array,
    coef: Array,
    intercept: Array,
) -> Array:
    """Compute k(X, vectors) @ coef + intercept in tiles; for a sphere, twice that less k(x, x)."""

    def evaluate_rows(rows: Array) -> Array:
        values = matmul(evaluate_guarded(kernel, rows, vectors), coef) + intercept[None]
        return values if diagonal_kernel is None else 2 * values - diagonal_kernel.diagonal(rows)

    def evaluate_row(row: Array) -> Array:
        return evaluate_rows(row[None])[0]

    tile = max(_TILE_ENTRIES // max(len(vectors), 1), 1)
    if jax.export.is_symbolic_dim(X.shape[0]):
        return jax.vmap(evaluate_row)(X)
    if len(X) <= tile:
        return evaluate_rows(X)
    return lax.map(jax.checkpoint(evaluate_row), X, batch_size=tile)


def convert_rows(X: Any) -> Array:
    """Make a real matrix of at least single precision, and leave one from the host there."""
    if is_matrix(X) and not isinstance(X, np.ndarray):
        raise TypeError("The functional API takes dense rows; estimators take sparse ones.")
    has_device_leaf = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(X))
    X = jnp.asarray(X) if has_device_leaf else np.asarray(X)
    if X.ndim != 2 or jnp.iscomplexobj(X):
        raise ValueError(f"X must be real, of shape (rows, features); got {X.dtype}{X.shape}.")
    return X if X.dtype in (jnp.float32, jnp.float64) else X.astype(float)


def round_rows(X: Array) -> tuple[jax.Array, Array | None]:
    """Return rows in JAX's precision, and any remainder that rounding them left."""
    with np.errstate(over="ignore"):
        rounded = jnp.asarray(X)
    return rounded, None if rounded.dtype == X.dtype else compute_remainder(X)


def split_origin(offset: np.ndarray) -> np.ndarray:
    """Round a host origin to the sum of two float32 vectors, which `jit` passes on unchanged."""
    return np.stack([offset.astype(np.float32), compute_remainder(offset)[0]])


def cast_leaves(tree: Any, dtype: Any) -> Any:
    """Give a kernel's parameters or other leaves, traced or not, the data's type."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)
