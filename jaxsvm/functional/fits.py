"""The three functional fits: check the arguments, pose the problem, solve it, read the model."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsvm.functional.derivatives import read_solution
from jaxsvm.functional.model import (
    Model,
    cast_leaves,
    convert_rows,
    evaluate_expansion,
    round_rows,
    split_origin,
)
from jaxsvm.functional.precision import add_remainder, call_in_float64
from jaxsvm.functional.solving import TracedResult, compute_state, solve_dual
from jaxsvm.gram.dense import DenseGram
from jaxsvm.kernels.base import Kernel, evaluate_guarded, has_user_function
from jaxsvm.kernels.functions import convert_to_kernel
from jaxsvm.kernels.numeric import Linear
from jaxsvm.kernels.tracing import trace_if_possible
from jaxsvm.problem.feasibility import fill_in_order
from jaxsvm.problem.formulations import (
    compute_one_class_offset,
    compute_one_class_tol_scale,
    compute_target_scale,
    pose_classification,
    pose_one_class,
    pose_regression,
)
from jaxsvm.problem.qp import DeviceQP, State
from jaxsvm.problem.status import Status, get_default_iteration_limit
from jaxsvm.runtime.arrays import Array, Scalar, use_default_settings
from jaxsvm.runtime.containers import find_offset
from jaxsvm.runtime.devices import require_jax
from jaxsvm.solvers.loop import HEADROOM

# The kernel matrix is materialized: 1.6 GB in float32 at this size, and a few times that in `grad`.
MAX_ROWS = 20_000
# A model whose rows float32 rounds by more than this keeps their digits, and predicts in float64.
_MAX_ROW_RTOL = 1e-5
# A one-class offset is lowered by this many units of rounding of the values compared with it.
_BOUNDARY_ULPS = 16


def fit_svc(
    kernel: Any,
    X: Array,
    y: Array,
    *,
    C: Scalar = 1.0,
    sample_weight: Array | None = None,
    tol: Scalar = 1e-3,
    max_iter: Array | int | None = None,
) -> Model:
    """Minimize ½‖w‖² + C Σ weight·max(1 - y f(x), 0).

    Works under `jit` and `vmap`, and is differentiable, forwards and backwards, in the kernel's
    parameters, X, C and the weights. A concrete argument outside its range raises a `ValueError`;
    a traced one gives the status `INFEASIBLE` and NaN coefficients.

    Parameters
    ----------
    kernel : Kernel, or a JAX function of two rows or two blocks of rows
    X : array of shape (n, d)
        At most 20,000 rows. Its precision is the fit's.
    y : array of shape (n,)
        Each is +1 or -1.
    C : float, default=1.0
    sample_weight : array of shape (n,), optional
        Zero leaves a row out, which is how folds and padding keep a static shape.
    tol : float, default=1e-3
        The KKT violation at which to stop.
    max_iter : int, optional
        Limit on solver steps; by default, one that only a failing fit reaches.

    Examples
    --------
    >>> from jaxsvm.kernels import Linear
    >>> model = fit_svc(Linear(), [[0.0], [1.0], [3.0]], [-1, -1, 1])
    >>> bool(model.converged), model.decision_function([[2.0], [4.0]]).round(3).tolist()
    (True, [0.0, 2.0])
    """
    return _run_fit(_fit_classifier, kernel, X, sample_weight, tol, max_iter, y=y, C=C)


def _fit_classifier(fit: "_FitArguments", y: jax.Array, C: jax.Array) -> Model:
    signs = fit.convert_vector("y", y)
    fit.require_condition((abs(signs) == 1) | (fit.weights == 0), "y must be +1 or -1")
    return fit.solve_problem(pose_classification(signs, fit.compute_costs(C)), "binary", 1)


def fit_svr(
    kernel: Any,
    X: Array,
    y: Array,
    *,
    C: Scalar = 1.0,
    epsilon: Scalar = 0.1,
    sample_weight: Array | None = None,
    tol: Scalar = 1e-3,
    max_iter: Array | int | None = None,
) -> Model:
    """Minimize ½‖w‖² + C Σ weight·max(|f(x) - y| - epsilon, 0).

    As `fit_svc`, and differentiable in y and epsilon too. `tol` is in units of y's spread, as
    for `SVR`.

    Examples
    --------
    >>> from jaxsvm.kernels import Linear
    >>> model = fit_svr(Linear(), [[0.0], [1.0], [2.0]], [0.0, 1.0, 2.0], epsilon=0.0)
    >>> model.predict([[4.0]]).round(2).tolist()
    [4.0]
    """
    return _run_fit(
        _fit_regressor, kernel, X, sample_weight, tol, max_iter, y=y, C=C, epsilon=epsilon
    )


def _fit_regressor(fit: "_FitArguments", y: jax.Array, C: jax.Array, epsilon: jax.Array) -> Model:
    targets, epsilon = fit.convert_vector("y", y), fit.convert_scalar("epsilon", epsilon)
    fit.require_condition(jnp.isfinite(targets), "y must be finite")
    fit.require_condition(epsilon >= 0, "epsilon must be zero or more")
    center, spread = compute_target_scale(*lax.stop_gradient((targets, fit.weights)))
    qp = pose_regression(targets - center, fit.compute_costs(C), epsilon)
    # Targets and predictions are rounded at their own size, not at their spread's.
    model = fit.solve_problem(qp, "regression", spread, jnp.finfo(targets.dtype).eps * abs(center))
    return replace(model, intercept=model.intercept + center)


def fit_one_class(
    kernel: Any,
    X: Array,
    *,
    nu: Scalar = 0.5,
    sample_weight: Array | None = None,
    tol: Scalar = 1e-3,
    max_iter: Array | int | None = None,
) -> Model:
    """Separate the data from the origin, with at most a fraction nu of the weight as outliers.

    As `fit_svc`, and differentiable in nu. Rows on the boundary are inliers.

    Examples
    --------
    >>> from jaxsvm.kernels import RBF
    >>> fit_one_class(RBF(0.1), [[0.0], [1.0], [2.0]], nu=0.1).predict([[1.0], [9.0]]).tolist()
    [1, -1]
    """
    return _run_fit(_fit_support, kernel, X, sample_weight, tol, max_iter, nu=nu)


def _fit_support(fit: "_FitArguments", nu: jax.Array) -> Model:
    nu = fit.convert_scalar("nu", nu)
    fit.require_condition((nu > 0) & (nu <= 1), "nu must be above 0 and at most 1")
    qp = pose_one_class(fit.weights, nu)
    tol_scale = compute_one_class_tol_scale(qp, abs(fit.K.diagonal()).max())
    model = fit.solve_problem(qp, "binary", tol_scale)
    K, qp, beta, multiplier = lax.stop_gradient((fit.K, qp, model.coef, -model.intercept))
    error = _BOUNDARY_ULPS * jnp.finfo(K.dtype).eps * abs(multiplier)
    prediction_tol = (K.dtype == jnp.float32) * fit.tol * lax.stop_gradient(tol_scale)
    state = compute_state(DenseGram(K), qp, jnp.asarray(beta))
    offset = compute_one_class_offset(qp, state, error, prediction_tol)
    return replace(model, intercept=model.intercept + (multiplier - offset))


@use_default_settings()
def _run_fit(
    task: Callable[..., Model], kernel: Any, X: Any, weights: Any, *limits: Any, **arguments: Any
) -> Model:
    """Run a fit as one program, and then reject any concrete argument that was out of range."""
    require_jax("A functional fit")
    X, kernel = convert_rows(X), convert_to_kernel(kernel)
    if not 0 < len(X) <= MAX_ROWS:
        raise ValueError(
            f"A functional fit holds the whole kernel matrix, and takes 1 to {MAX_ROWS:,} "
            f"rows; got {len(X):,}. Fit an estimator, and convert it with from_estimator."
        )
    origin = None
    # A linear model ignores an offset if its coefficients add up to zero.
    if _is_stationary(kernel, X) or (type(kernel) is Linear and task is not _fit_support):
        X, origin = _remove_offset(X)
    unrounded, (X, remainder) = X, round_rows(X)

    def convert_argument(values: Any) -> Any:
        array = values if isinstance(values, jax.Array | list | tuple) else np.asarray(values)
        return None if values is None else jnp.asarray(array, X.dtype)

    # A user's function may close over traced values, which no cached program may keep.
    run = _check_and_fit if has_user_function(kernel) else run_checked_fit
    arrays = {name: convert_argument(values) for name, values in arguments.items()}
    kernel, weights = cast_leaves(kernel, X.dtype), convert_argument(weights)
    model, checks = run(task, kernel, (X, remainder), weights, limits, arrays)
    for message, is_met in checks.items():
        if not isinstance(is_met, jax.core.Tracer) and not is_met:
            raise ValueError(f"{message}.")
    if remainder is not None and _loses_digits(np.asarray(unrounded), np.asarray(remainder)):
        zeros = jax.tree.map(lambda leaf: jnp.zeros((2, *jnp.shape(leaf))), model._get_terms())
        model = replace(model, remainders=(*zeros[:2], remainder, *zeros[3:]))
    return replace(model, origin=origin)


def _loses_digits(X: np.ndarray, remainder: np.ndarray) -> bool:
    """Return whether float32 moves some entry by a noticeable fraction of a typical one."""
    error = abs(remainder).max(initial=0)
    return bool(error and error > _MAX_ROW_RTOL * np.median(abs(X[X != 0])))


def _is_stationary(kernel: Kernel, X: Array) -> bool:
    """Ask the kernel or, where host rows have an offset to remove, trace a user's function."""
    if has_user_function(kernel) and isinstance(X, np.ndarray) and find_offset(X).any():
        return trace_if_possible(kernel, X, has_few_rows=False).is_stationary
    return kernel.is_stationary


def _remove_offset(X: Array) -> tuple[Array, Array]:
    """Return X minus its origin, and that origin's two terms."""
    if isinstance(X, np.ndarray):
        origin = split_origin(find_offset(X).astype(np.float64))
        return (X - origin.sum(axis=0, dtype=np.float64)).astype(X.dtype), origin
    return subtract_device_offset(X)


@jax.jit
def subtract_device_offset(X: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Do what `_remove_offset` does, for a JAX array."""
    offset = find_offset(lax.stop_gradient(X))
    return X - offset[None], jnp.stack([offset, jnp.zeros_like(offset)])


def _check_and_fit(
    task: Callable[..., Model],
    kernel: Kernel,
    rows: tuple[Any, Any],
    weights: Any,
    limits: tuple[Any, Any],
    arguments: dict[str, Any],
) -> tuple[Model, OrderedDict[str, jax.Array]]:
    """Return a task's model, and whether each requirement on its arguments is met."""
    fit = _FitArguments(kernel, rows, weights, *limits)
    return task(fit, **arguments), fit.checks


run_checked_fit = jax.jit(_check_and_fit, static_argnames="task")


class _FitArguments:
    """The arguments that all fits share, and whether they are in range."""

    def __init__(self, kernel: Kernel, rows: tuple[Any, Any], sample_weight: Any, *limits: Any):
        self.kernel, (self.X, self._remainder) = kernel, rows
        self.tol, self._max_iter = self.convert_scalar("tol", limits[0]), limits[1]
        self.checks: OrderedDict[str, jax.Array] = OrderedDict()
        sample_weight = jnp.ones(len(self.X)) if sample_weight is None else sample_weight
        self.weights = weights = self.convert_vector("sample_weight", sample_weight)
        is_valid = (jnp.isfinite(weights) & (weights >= 0)).all() & (weights > 0).any()
        message = "sample_weight must be finite, not negative and not all zero"
        self.require_condition(is_valid, message)
        self.K = evaluate_guarded(kernel, self.X, self.X)

    def convert_vector(self, name: str, values: Any) -> jax.Array:
        return self._convert_array(name, values, (len(self.X),))

    def convert_scalar(self, name: str, value: Any) -> jax.Array:
        return self._convert_array(name, value, ())

    def _convert_array(self, name: str, values: Any, shape: tuple[int, ...]) -> jax.Array:
        array = jnp.asarray(values, self.X.dtype)
        if array.shape != shape:
            raise ValueError(f"{name} must have shape {shape}; got {array.shape}.")
        return array

    def require_condition(self, condition: jax.Array, message: str) -> None:
        self.checks[message] = condition.all()

    def compute_costs(self, C: jax.Array) -> jax.Array:
        C = self.convert_scalar("C", C)
        self.require_condition(jnp.isfinite(C) & (C > 0), "C must be finite and above zero")
        return C * self.weights

    def _compute_exact_violation(self, qp: DeviceQP, gram: DenseGram, beta: jax.Array) -> jax.Array:
        """Recompute a float32 solution's violation in float64, from the rows before rounding."""

        def compute_violation(
            qp: DeviceQP, beta: jax.Array, kernel: Kernel, *rows: jax.Array
        ) -> jax.Array:
            X, coef = add_remainder(*rows), gram.sum_copies(beta)
            product = evaluate_expansion(X, kernel, None, X, coef, jnp.zeros((), X.dtype))
            return qp.compute_violation(State(beta, qp.linear + gram.repeat_copies(product)))

        return call_in_float64(compute_violation, qp, beta, self.kernel, self.X, self._remainder)

    def _certify_result(
        self, qp: DeviceQP, gram: DenseGram, result: TracedResult, tol: Scalar, rounding: Scalar
    ) -> TracedResult:
        """Set a result's status by its true violation, plus any `rounding` of its values."""
        violation = result.violation
        if self.X.dtype == jnp.float32:
            violation = self._compute_exact_violation(qp, gram, result.beta)
        violation = lax.stop_gradient(violation + rounding)
        failure = jnp.where(
            result.status == Status.CONVERGED.value, Status.STALLED.value, result.status
        )
        is_proven = (violation <= tol) & (result.status != Status.NON_FINITE.value)
        status = jnp.where(is_proven, Status.CONVERGED.value, failure).astype(jnp.int32)
        return result._replace(status=status, violation=violation)

    def solve_problem(
        self, qp: DeviceQP, task: str, tol_scale: Scalar, rounding: Scalar = 0
    ) -> Model:
        tol, max_iter = self.tol, self._max_iter
        self.require_condition(tol > 0, "tol must be above zero")
        is_feasible = jnp.stack(list(self.checks.values())).all()
        limit = get_default_iteration_limit(len(qp.linear)) if max_iter is None else max_iter
        limit = jnp.where(is_feasible, limit, 0).astype(jnp.int32)
        # Filling variables in order meets the total with at most one of them free.
        start = fill_in_order(qp.totals, qp.upper) * (qp.totals[0] > 0)
        gram = DenseGram(self.K, copies=len(start) // len(self.K))
        # A float32 solve leaves some of `tol` to its rounding errors.
        inner_tol = tol * tol_scale * (HEADROOM if self.X.dtype == jnp.float32 else 1)
        result = solve_dual(gram, qp, start, inner_tol, limit)
        result = self._certify_result(qp, gram, result, tol * tol_scale, rounding)
        status = jnp.where(is_feasible, result.status, Status.INFEASIBLE.value)
        coef, intercept = read_solution(gram, qp, result._replace(status=status))
        nan_if_failed = jnp.where(status >= Status.INFEASIBLE.value, jnp.nan, 0).astype(coef.dtype)
        violation = lax.stop_gradient(result.violation / tol_scale)
        certificate = status, violation, result.iteration_count
        function = self.kernel, self.X, coef + nan_if_failed, intercept + nan_if_failed
        return Model(*function, *certificate, jnp.array([-1, 1]), task)
