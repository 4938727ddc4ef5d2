"""An estimator that learns its kernel with optax."""

import warnings
from dataclasses import field
from numbers import Integral
from typing import Any, ClassVar, Self

import jax
import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import indexable, resample
from sklearn.utils._param_validation import HasMethods, Interval

from jaxsvm.estimators.base import estimator_dataclass
from jaxsvm.estimators.classifiers import SVC
from jaxsvm.estimators.inputs import TrainingData
from jaxsvm.estimators.parameters import Constraints
from jaxsvm.estimators.regressors import SVR
from jaxsvm.estimators.validation import validate_sample_weight
from jaxsvm.functional.fits import MAX_ROWS
from jaxsvm.model_selection.base import BestEstimatorWrapper
from jaxsvm.model_selection.loss import CrossValidationLoss, FoldProblems, Parameters
from jaxsvm.problem.decomposition import MulticlassDecomposition
from jaxsvm.problem.formulations import compute_target_scale
from jaxsvm.runtime.containers import take_rows, to_dense
from jaxsvm.runtime.devices import find_backend
from jaxsvm.training.control import Monitor, monitor_fit

# Adam then changes a log-scale parameter by about 10% per step.
_LEARNING_RATE = 0.1


@estimator_dataclass
class KernelLearner(BestEstimatorWrapper):
    """An `SVC` or `SVR` whose kernel parameters and C minimize a cross-validated loss.

    The loss is one-vs-rest logistic for classification, and the squared error for regression.
    Built-in parameters and C are optimized on a log scale, which preserves signs and zeros; the
    `params` of a `Function` or a `FeatureMap` are optimized directly. The iterate with the lowest
    loss is refitted on all the data.

    Parameters
    ----------
    estimator : SVC or SVR, default=SVC()
        Sets the initial kernel and C. `Scaled(RBF(gamma), np.ones(d))` has a scale per feature.
    optimizer : optax.GradientTransformation, default=optax.adam(0.1)
    steps : int, default=50
    cv : int, splitter or iterable of splits, default=5
    max_samples : int, default=2000
        The loss uses a sample of this many rows, and stores its kernel matrix; at most 20,000.
    random_state : int or RandomState, default=0
        Seeds that sample.
    verbose : bool, default=False
        Show a progress bar.

    Attributes
    ----------
    kernel_, C_
        The learned kernel and C.
    loss_curve_ : ndarray
        The initial loss, and the loss after each step.
    best_estimator_ : SVC or SVR

    Examples
    --------
    >>> from jaxsvm.kernels import RBF, Scaled
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> start = SVC(kernel=Scaled(RBF(), np.ones(2)))
    >>> scales = KernelLearner(start, steps=20).fit(X, abs(X[:, 0]) > 0.7).kernel_.scales
    >>> bool(scales[0] > 5 * scales[1])
    True
    """

    estimator: Any = field(default=None, kw_only=False)
    optimizer: Any = None
    steps: int = 50
    cv: Any = 5
    max_samples: int = 2000
    random_state: Any = 0
    verbose: bool = False

    _parameter_constraints: ClassVar[Constraints] = {
        "estimator": [SVC, SVR, None],
        "optimizer": [HasMethods(["init", "update"]), None],
        "steps": [Interval(Integral, 0, None, closed="left")],
        "cv": ["cv_object"],
        "max_samples": [Interval(Integral, 2, MAX_ROWS, closed="both")],
        "random_state": ["random_state"],
        "verbose": ["verbose"],
    }

    def _make_estimator(self) -> Any:
        return SVC() if self.estimator is None else clone(self.estimator)

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, **metadata: Any
    ) -> Self:
        """Optimize and refit. `sample_weight` applies to fits and loss, `groups` to `cv`."""
        fitted = self._copy_for_fit()
        model = self._make_estimator().set_params(rank=None)._copy_for_fit()
        is_squared = getattr(model, "_uses_squared_hinge", False)
        if model.kernel == "precomputed" or np.isinf(model.C) or is_squared:
            raise ValueError(
                "KernelLearner needs a kernel that is not precomputed, a finite C and the hinge "
                f"loss; got {model!r}."
            )
        with model._enter_fit():
            data = model._validate_training_data(X, y)
            weights = validate_sample_weight(sample_weight, data.row_count)
            model._resolve_kernel(data, weights)
        splits = fitted._list_splits(indexable(X)[0], to_dense(data.y), groups, metadata)
        sample, problems, scale = self._build_problems(model, data, weights, splits)
        epsilon = None if is_classifier(model) else model.epsilon / scale
        backend = find_backend(model.device).to_float64()
        with (
            backend.activate_device(),
            monitor_fit(type(self).__name__, None, self.verbose) as monitor,
        ):
            sample_X = take_rows(data.original_X, sample)
            loss = CrossValidationLoss(model._kernel, sample_X, model.C / scale, epsilon, model.tol)
            best, fitted.loss_curve_ = self._minimize_loss(loss, problems, monitor)
            kernel, C = loss.decode_parameters(best)
            fitted.kernel_ = jax.tree.map(lambda v: np.array(v) if v.ndim else float(v), kernel)
            fitted.C_ = float(C * scale)
        best_model = self._make_estimator().set_params(kernel=fitted.kernel_, C=fitted.C_)
        fitted.best_estimator_ = best_model.fit(X, y, sample_weight)
        self._commit_search(fitted, model)
        return self

    def _build_problems(
        self, model: Any, data: TrainingData, weights: np.ndarray, splits: list[Any]
    ) -> tuple[np.ndarray, FoldProblems, float]:
        """Return the indices of a row sample, the problems on it, and the scale of the targets."""
        scale, strata = 1.0, None
        if is_classifier(model):
            ovr = MulticlassDecomposition(data.X, data.y, weights, model.class_weight, "ovr")
            model._check_feasible(ovr)
            targets, weights = ovr.compute_signs(), ovr.row_weights
            strata = None if ovr.scheme == "multilabel" else data.y[weights > 0]
        else:
            center, scale = map(float, compute_target_scale(data.y.astype(np.float64), weights))
            targets = (data.y[None].astype(np.float64) - center) / scale
        sample = np.flatnonzero(weights)
        if len(sample) > self.max_samples:
            options = {"n_samples": self.max_samples, "random_state": self.random_state}
            sample = np.sort(resample(sample, replace=False, stratify=strata, **options))
        train, test = (
            np.array([(weights * np.bincount(p, minlength=data.row_count))[sample] for p in parts])
            for parts in zip(*splits, strict=True)
        )
        if not (train.any(axis=1).all() and test.any()):
            raise ValueError("A split's training rows, or all test rows, have zero total weight.")
        train, test = (part.repeat(len(targets), axis=0) for part in (train, test))
        targets = np.tile(targets[:, sample], (len(splits), 1))
        return sample, FoldProblems(targets, train, test / test.sum()), scale

    def _minimize_loss(
        self, loss: CrossValidationLoss, problems: FoldProblems, monitor: Monitor
    ) -> tuple[Parameters, np.ndarray]:
        # Importing optax takes as long as importing the rest of jaxsvm.
        import optax

        optimizer = optax.with_extra_args_support(self.optimizer or optax.adam(_LEARNING_RATE))

        @jax.jit
        def run_step(parameters: Parameters, state: Any, coef: jax.Array, *data: Any) -> Any:
            def compute_value(point: Parameters) -> jax.Array:
                return loss(point, data[0], data[1], coef)[0]

            (value, coef), grad = jax.value_and_grad(loss, has_aux=True)(parameters, *data, coef)
            extras = {"value": value, "grad": grad, "value_fn": compute_value}
            updates, state = optimizer.update(grad, state, parameters, **extras)
            return value, optax.apply_updates(parameters, updates), state, coef

        best = parameters = loss.get_initial_parameters()
        state = optimizer.init(parameters)
        # Regression has two dual variables per row.
        coef = np.zeros(problems.train_weights.shape).repeat(1 if is_classifier(self) else 2, 1)
        curve: list[float] = []
        for _ in range(self.steps + 1):
            value, updated, state, coef = run_step(parameters, state, coef, loss.inputs, problems)
            if not np.isfinite(value):
                _report_non_finite_loss(len(curve))
                break
            best = parameters if value < min(curve, default=np.inf) else best
            parameters, curve = updated, [*curve, float(value)]
            monitor.advance_progress(1 / (self.steps + 1))
        return best, np.array(curve)


def _report_non_finite_loss(step_count: int) -> None:
    if not step_count:
        raise ValueError("The initial kernel is not finite on X. Scale the features.")
    warnings.warn(
        f"The loss was not finite after {step_count} steps, so the best earlier iterate is used. A "
        "fit did not converge, or the kernel has no finite derivative: scale the features, or "
        "lower the learning rate.",
        ConvergenceWarning,
        stacklevel=4,
    )
