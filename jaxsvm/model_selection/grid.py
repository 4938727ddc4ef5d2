"""Search grids: validation of user-supplied values, and default values derived from the data."""

from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from jaxsvm.estimators.inputs import TrainingData
from jaxsvm.estimators.parameters import convert_parameter
from jaxsvm.estimators.validation import resolve_gamma
from jaxsvm.gram.host import compute_sample_matrix
from jaxsvm.problem.formulations import compute_target_scale
from jaxsvm.runtime.containers import subsample_indices

# The default axes are geometric, in multiples of the natural scale of C and of gamma="scale".
_STEP_RATIO = 4.0
_C_FACTORS, _GAMMA_FACTORS = _STEP_RATIO ** np.arange(-1, 6), _STEP_RATIO ** np.arange(-3, 2)
# The number of values that can be added to a default axis, which bounds the search time.
_MAX_GROWTH = {"C": 8, "gamma": 4}
# `Cs=n` spans the range of scikit-learn's LogisticRegressionCV.
_LOG10_C_RANGE = (-4, 4)
# SVR's default epsilon is multiplied by a target scale below this, or the tube would be too wide.
_DEFAULT_EPSILON, _MIN_TARGET_SCALE = 0.1, 0.5
_GAMMA_KERNELS = ("rbf", "laplacian", "poly", "sigmoid")
# These satisfy |k| ≤ 1 for every gamma.
_BOUNDED_KERNELS = ("rbf", "laplacian", "sigmoid")
# Enough rows to estimate a kernel's scale well within `_STEP_RATIO`.
_MAX_SAMPLE_ROWS = 256


@dataclass
class Grid:
    """Each searched parameter's values, whose Cartesian product is the candidates."""

    axes: dict[str, list[Any]]
    growth: dict[str, int] = field(default_factory=dict)
    """The number of values that can still be added to each default axis."""

    def list_candidates(self) -> list[dict[str, Any]]:
        """List the candidates in the order of `ParameterGrid`, so that ties resolve identically."""
        names = sorted(self.axes)
        return [dict(zip(names, v, strict=True)) for v in product(*(self.axes[n] for n in names))]

    def grow_axes(self, scores: np.ndarray) -> bool:
        """Extend each default axis whose strict maximum is at an end; return whether any was.

        Scores are noisy, so an extended axis continues until two values have not improved.
        """
        names, has_grown = sorted(self.axes), False
        table = np.nan_to_num(scores, nan=-np.inf).reshape([len(self.axes[n]) for n in names])
        for axis, name in enumerate(names):
            if not self.growth.get(name):
                continue
            values = self.axes[name]
            best = np.moveaxis(table, axis, 0).reshape(len(values), -1).max(axis=1)
            window = 1 if self.growth[name] == _MAX_GROWTH[name] else 2
            if best[-window:].max() > best[:-window].max():
                values.append(values[-1] * _STEP_RATIO)
            elif best[:window].max() > best[window:].max():
                values.insert(0, values[0] / _STEP_RATIO)
            else:
                continue
            self.growth[name], has_grown = self.growth[name] - 1, True
        return has_grown


def uses_gamma(kernel: Any) -> bool:
    """Return whether an estimator with this `kernel` uses its `gamma` parameter."""
    return isinstance(kernel, str) and kernel in _GAMMA_KERNELS


def build_grids(search: Any, data: TrainingData, weights: np.ndarray) -> list[Grid]:
    """Return one grid or, with default `Cs`, one per kernel, scaled to that kernel."""
    Cs, gammas = (_get_axis_values(search, name) for name in ("C", "gamma"))
    axes, growth, target_scale, kernels = {}, {}, 1.0, search.kernels or [search.kernel]
    if gammas is not None:
        if not any(map(uses_gamma, kernels)):
            raise ValueError(
                f"gammas needs `kernel`, or one of `kernels`, to be in {_GAMMA_KERNELS}. To search "
                "a kernel object's parameters, list its variants in `kernels`."
            )
        gammas = (convert_parameter("gamma", g) for g in np.atleast_1d(np.array(gammas, object)))
        X = data.original_X
        gammas = [resolve_gamma(g, X, weights) if g in ("scale", "auto") else g for g in gammas]
        axes["gamma"] = _validate_axis("gammas", gammas, allow_zero=True)
    elif search.kernels is None and uses_gamma(search.kernel):
        axes["gamma"] = (resolve_gamma("scale", data.X, weights) * _GAMMA_FACTORS).tolist()
        growth["gamma"] = _MAX_GROWTH["gamma"]
    if hasattr(search, "epsilons"):
        target_scale = float(compute_target_scale(data.y.astype(np.float64), weights)[1])
        if (epsilons := _get_axis_values(search, "epsilon")) is None:
            epsilons = _DEFAULT_EPSILON * (target_scale if target_scale < _MIN_TARGET_SCALE else 1)
        axes["epsilon"] = _validate_axis("epsilons", epsilons, allow_zero=True)

    def make_grid(kernels: Any, Cs: list[float]) -> Grid:
        kernel_axis = {} if search.kernels is None else {"kernel": list(kernels)}
        return Grid(axes | kernel_axis | {"C": Cs}, dict(growth))

    if isinstance(Cs, int | np.integer) and Cs > 0:
        Cs = np.logspace(*_LOG10_C_RANGE, int(Cs))
    if Cs is not None:
        return [make_grid(kernels, _validate_axis("Cs", Cs))]
    growth["C"] = _MAX_GROWTH["C"]
    models = (search._make_estimator(kernel=kernel) for kernel in kernels)
    scales = ((m.kernel, target_scale / _estimate_kernel_scale(m, data, weights)) for m in models)
    return [make_grid([kernel], (scale * _C_FACTORS).tolist()) for kernel, scale in scales]


def _get_axis_values(search: Any, name: str) -> Any:
    """Return the parameter `{name}s`, or a list of the parameter `name` if that is set."""
    values, value = getattr(search, f"{name}s"), getattr(search, name)
    if value is not None and values is not None:
        raise ValueError(f"Set {name} or {name}s, not both; got {value!r} and {values!r}.")
    return values if value is None else [value]


def _estimate_kernel_scale(model: Any, data: TrainingData, weights: np.ndarray) -> float:
    """Return the rows' variance in feature space. Scaling a kernel is equivalent to scaling C."""
    if isinstance(model.kernel, str) and model.kernel in _BOUNDED_KERNELS:
        return 1.0
    model = model.set_params(rank=None)._copy_for_fit()
    if model.kernel != "precomputed":
        data = model._validate_training_data(data.original_X, data.y)
        data = model._resolve_kernel(data, weights)
    kernel = data.kernel
    X = data.X
    rows = subsample_indices(np.flatnonzero(weights), _MAX_SAMPLE_ROWS)
    K = X[np.ix_(rows, rows)] if kernel is None else compute_sample_matrix(kernel, X, rows)
    return float(abs(K.diagonal().mean() - K.mean())) or 1.0


def _validate_axis(name: str, values: Any, allow_zero: bool = False) -> list[float]:
    array = np.atleast_1d(values)
    is_numeric = array.ndim == 1 and array.size and array.dtype.kind in "iuf"
    if not (is_numeric and (np.isfinite(array) & (array >= 0 if allow_zero else array > 0)).all()):
        bound = ">= 0" if allow_zero else "> 0"
        raise ValueError(f"{name} must list one or more finite numbers {bound}; got {values!r}.")
    return array.tolist()
