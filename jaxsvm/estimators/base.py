"""What every estimator shares: parameters, setting up the solver, and the certificate."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from jaxsvm.estimators.inputs import TrainingData, WarmStart, validate_training_data
from jaxsvm.estimators.parameters import NON_NEGATIVE, POSITIVE, Constraints
from jaxsvm.estimators.prediction import PredictorMixin, enter_computation
from jaxsvm.estimators.validation import (
    build_named_kernel,
    resolve_gamma,
    validate_kernel,
    validate_sample_weight,
)
from jaxsvm.kernels.base import has_user_function
from jaxsvm.kernels.derived import Shifted
from jaxsvm.kernels.functions import convert_to_kernel
from jaxsvm.kernels.numeric import Linear
from jaxsvm.kernels.nystroem import MAX_RANK, Nystroem
from jaxsvm.kernels.pairwise import RowBlock
from jaxsvm.kernels.strings import StringKernel
from jaxsvm.kernels.tracing import trace_if_possible
from jaxsvm.problem.duplicates import DistinctRows
from jaxsvm.problem.status import Status
from jaxsvm.runtime.arrays import T
from jaxsvm.runtime.containers import Rows, find_offset, is_matrix, subtract_offset, take_rows
from jaxsvm.runtime.devices import PLATFORMS, find_backend, require_jax
from jaxsvm.runtime.memory import require_memory
from jaxsvm.runtime.threads import enable_threads
from jaxsvm.training.control import Monitor, monitor_fit
from jaxsvm.training.fits import Fit, Summary
from jaxsvm.training.job import Options, Workload
from jaxsvm.training.planner import MAX_SMO_ROWS
from jaxsvm.training.trainer import Trainer, create_trainer

KERNEL_NAMES = {"linear", "poly", "rbf", "sigmoid", "laplacian", "precomputed"}

_SHARED_PARAMETERS = """
    kernel : str, Kernel or callable, default="rbf"
        "linear", "poly", "rbf", "sigmoid", "laplacian", "precomputed", an object from
        `jaxsvm.kernels`, or a function of two rows or of two blocks of rows.
    degree : int, default=3
        Degree of the polynomial kernel.
    gamma : "scale", "auto" or float, default="scale"
        "auto" is 1 / n_features, and "scale" is that over the weighted variance of X.
    coef0 : float, default=0.0
        Constant in the polynomial and sigmoid kernels.
    tol : float, default=1e-3
        The KKT violation at which a fit has converged. SMO goes on to about 1e-9.
    shrinking : bool, default=True
        Skip variables that are unlikely to move. The certificate covers them all the same.
    cache_size : float, optional
        Megabytes for kernel values on each device. By default most of an accelerator's free
        memory, or a quarter of the host's, up to 2 GB.
    verbose : bool, default=False
        Print the plan of the fit, and show a progress bar.
    max_iter : int, default=-1
        Limit on solver steps for each problem; -1 is a limit that only a failing fit reaches.
    max_time : float, optional
        Seconds after which to stop with the model so far.
    warm_start : bool, default=False
        Start from the last fit if it had as many rows.
    solver : {"auto", "projected_gradient", "smo"}, default="auto"
        "smo" continues to the exact support vectors, and "projected_gradient" solves working sets
        to `tol`, by the steps that suit the device. "auto" is SMO up to 2,048 distinct rows.
    device : {"cpu", "gpu", "cuda", "tpu"}, jax.Device or list of jax.Device, optional
        By default, JAX's default device. A list shards the rows over its devices.
    rank : int, optional
        Approximate the kernel from at most this many rows (Nyström), in time linear in the rows.
    dtype : {"auto", "float32", "float64"}, default="auto"
        Precision of kernel values, except under SMO; "auto" is float32 where it meets `tol`.
        The certificate uses float64 wherever it must.

    Attributes
    ----------
    support_, support_vectors_, n_support_, dual_coef_, intercept_, coef_
        The model, in scikit-learn's layout. `coef_` needs the linear kernel or a feature map.
    converged_ : bool
        Whether every problem's KKT violation is at most `tol`; `fit_status_` is 0 if so.
    kkt_violation_, duality_gap_ : float
        The certificate, for the worst problem. The gap is NaN for an indefinite kernel.
    margin_ : float or ndarray
        1 / ‖w‖ for each problem.
    n_iter_, history_
        Each problem's solver steps, and its KKT violation along the way.
    gamma_, solver_, certified_kernel_
        The gamma and solver that were used, and "exact" or, with `rank`, "approximate".
    n_features_in_, feature_names_in_, shape_fit_
        As in scikit-learn.
"""


@dataclass_transform(kw_only_default=True, eq_default=False)
def estimator_dataclass(cls: type[T]) -> type[T]:
    """Derive `__init__` from the annotated parameters, and document the shared ones."""
    if cls.__doc__:
        cls.__doc__ = cls.__doc__.replace("\n    {shared}\n", _SHARED_PARAMETERS)
    return dataclass(kw_only=True, eq=False, repr=False)(cls)


@estimator_dataclass
class BaseSVM(PredictorMixin, ABC):
    """The base of the estimators.

    A fitted model is its public attributes, `_kernel` (None if precomputed), `_history` and
    `_prediction_tol`. `_predictor` is derived from those.
    """

    kernel: Any = "rbf"
    degree: int = 3
    gamma: str | float = "scale"
    coef0: float = 0.0
    tol: float = 1e-3
    shrinking: bool = True
    cache_size: float | None = None
    verbose: bool = False
    max_iter: int = -1
    max_time: float | None = None
    warm_start: bool = False
    solver: str = "auto"
    device: Any = None
    dtype: str = "auto"
    rank: int | None = None

    _parameter_constraints: ClassVar[Constraints] = {
        "kernel": [StrOptions(KERNEL_NAMES), callable],
        "degree": [Interval(Integral, 0, None, closed="left")],
        "gamma": [StrOptions({"scale", "auto"}), NON_NEGATIVE],
        "coef0": [Interval(Real, -np.inf, None, closed="neither")],
        "tol": [POSITIVE],
        "shrinking": ["boolean"],
        "cache_size": [POSITIVE, None],
        "verbose": ["verbose"],
        "max_iter": [Interval(Integral, -1, None, closed="left")],
        "max_time": [Interval(Real, 0, None, closed="both"), None],
        "warm_start": ["boolean"],
        "solver": [StrOptions({"auto", "projected_gradient", "smo"})],
        "device": [StrOptions(PLATFORMS), jax.Device, list, tuple, None],
        "dtype": [StrOptions({"auto", "float32", "float64"})],
        "rank": [Interval(Integral, 1, MAX_RANK, closed="both"), None],
    }

    _first_feature_index = 1
    """The index of column 0 in LIBSVM's files. A model from one may count from 0."""
    _ignores_offset: ClassVar[bool] = True
    """Whether the problem under the linear kernel is the same if all rows are shifted."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = not tags.input_tags.pairwise
        if callable(self.kernel):
            tags.input_tags.allow_nan = has_user_function(convert_to_kernel(self.kernel))
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model. If this raises or is interrupted, an earlier fit is left as it was.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            For `kernel="precomputed"`, the square kernel matrix. For a string kernel or a Python
            function, any sequence of n_samples strings or objects.
        y : array-like of shape (n_samples,)
            Ignored by the unsupervised estimators.
        sample_weight : array-like of shape (n_samples,), optional
            A weight of 2 equals repeating the row, and 0 equals leaving it out.

        Returns
        -------
        self
        """
        start = None
        if self.warm_start and hasattr(self, "shape_fit_"):
            start = WarmStart(self.shape_fit_[0], self.support_, self.dual_coef_)
        return self._fit_from(start, X, y, sample_weight)

    def _fit_from(self, start: WarmStart | None, X: Any, y: Any, sample_weight: Any) -> Self:
        model, name = self._copy_for_fit(), type(self).__name__
        with model._enter_fit(), monitor_fit(name, model.max_time, self.verbose) as monitor:
            data = model._validate_training_data(X, y)
            weights = validate_sample_weight(sample_weight, data.row_count)
            warning_messages = model._fit_data(data, weights, start, monitor)
        self._commit_fit(model)
        for message in warning_messages:
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return self

    def _validate_training_data(self, X: Any, y: Any) -> TrainingData:
        return validate_training_data(self, X, y)

    def _enter_fit(self) -> AbstractContextManager[None]:
        require_jax("fit")
        return enter_computation(
            validate_kernel(self.kernel),
            self.device,
            "The dual coefficients or intercepts are not finite: the kernel overflows on this "
            "data, which may contain large values. Scale the features, or lower degree or gamma "
            f"(degree={self.degree}, gamma={self.gamma}).",
        )

    @abstractmethod
    def _fit_data(
        self, data: TrainingData, weights: np.ndarray, start: Any, monitor: Monitor
    ) -> list[str]:
        """Set the fitted attributes, from a start if there is one, and return any warnings."""

    @property
    def coef_(self) -> Any:
        """The weight of each feature, for the linear kernel or an explicit feature map."""
        check_is_fitted(self)
        kernels = () if self._kernel is None else self._kernel.walk()
        has_hidden_features = any(isinstance(kernel, StringKernel | Nystroem) for kernel in kernels)
        if (
            has_hidden_features
            or type((expansion := self._predictor.expansion).kernel) is not Linear
        ):
            raise AttributeError("coef_ is only available when using a linear kernel")
        weights = expansion.compute_linear_weights()
        if isinstance(self._kernel, Shifted):
            weights = subtract_offset(weights, -self._kernel.offset.rows)
        if sparse.issparse(self.dual_coef_):
            weights = type(self.dual_coef_)(weights)
        (weights.data if sparse.issparse(weights) else weights).flags.writeable = False
        return weights

    @property
    def certified_kernel_(self) -> str:
        """Which kernel the certificate refers to: "exact" or, with `rank`, "approximate"."""
        check_is_fitted(self)
        return "approximate" if isinstance(self._kernel, Nystroem) else "exact"

    @property
    def history_(self) -> list[np.ndarray]:
        """For each problem, (points, 2) pairs of the steps taken and the KKT violation then."""
        check_is_fitted(self)
        if "_history" not in vars(self):
            raise AttributeError("This model comes from a file that does not record history_.")
        return np.split(self._history[:, 1:], np.flatnonzero(np.diff(self._history[:, 0])) + 1)

    def _resolve_kernel(
        self, data: TrainingData, weights: np.ndarray, monitor: Monitor | None = None
    ) -> TrainingData:
        """Set `_kernel`, `gamma_` and `shape_fit_`, and return the data with its kernel."""
        self.shape_fit_ = getattr(data.original_X, "shape", (data.row_count,))
        self.gamma_: float | None = None
        self._kernel: Any = validate_kernel(self.kernel)
        if data.kernel is not None:
            gamma = getattr(self._kernel, "gamma", None)
            self.gamma_ = float(gamma) if gamma is not None else None
        elif self.kernel != "precomputed":
            if self.kernel != "linear":
                self.gamma_ = resolve_gamma(self.gamma, data.X, weights)
            self._kernel = build_named_kernel(self.kernel, self.degree, self.gamma_, self.coef0)
        if self.rank is not None:
            if self._kernel is None:
                raise ValueError('rank needs a kernel to evaluate, not "precomputed".')
            feature_count = min(self.rank, data.row_count)
            require_memory(24 * data.row_count * feature_count, f"rank={self.rank}")
            self._shift_linear_kernel(data.original_X)
            seconds = (monitor or Monitor()).remaining_seconds
            arguments = self._kernel, data.original_X, weights, self.rank, seconds
            self._kernel, features, has_full_rank = Nystroem.build(*arguments)
            return data._replace(X=features, kernel=Linear(), has_full_rank=has_full_rank)
        kernel = self._kernel if data.kernel is None else data.kernel
        if type(kernel) is Linear and self._ignores_offset:
            return self._remove_offset(data._replace(kernel=kernel))
        has_few_rows = data.row_count <= MAX_SMO_ROWS
        return data._replace(kernel=kernel and trace_if_possible(kernel, data.X, has_few_rows))

    def _remove_offset(self, data: TrainingData) -> TrainingData:
        """Center the columns that are far from zero. `_store_model` moves the intercept back."""
        offset = find_offset(data.X)
        centered = subtract_offset(data.X, offset)
        return data if centered is data.X else data._replace(X=centered, offset=offset)

    def _shift_linear_kernel(self, X: Rows) -> None:
        """Make such centering part of a plain linear kernel, where no intercept can undo it."""
        is_linear = type(self._kernel) is Linear and self._ignores_offset
        if is_linear and abs(offset := find_offset(X)).sum():
            self._kernel = Shifted(self._kernel, RowBlock(offset))

    def _create_trainer(
        self,
        data: TrainingData,
        distinct: DistinctRows,
        workload: Workload,
        monitor: Monitor,
        boundaries: Sequence[int] | None = None,
    ) -> Trainer:
        """Plan the fit, build its kernel matrix, and set `solver_`."""
        backend = find_backend(self.device)
        if backend.spans_processes and self.max_time is not None:
            raise ValueError("max_time cannot be used across processes, whose clocks differ.")
        # By now a user's function may have been traced, or applied to the rows.
        if not (backend.devices or (data.kernel and has_user_function(data.kernel))):
            enable_threads()
        options = Options(**{each.name: getattr(self, each.name) for each in fields(Options)})
        trainer = create_trainer(
            data.kernel, data.X, distinct.rows, workload, options, backend, monitor, boundaries
        )
        self.solver_ = trainer.plan.solver_name
        return trainer

    def _store_model(
        self,
        data: TrainingData,
        trainer: Trainer,
        support: np.ndarray,
        coef: np.ndarray,
        summary: Summary,
        history: np.ndarray,
    ) -> list[str]:
        """Set the model and its certificate, and return a warning if it is not optimal."""
        self.support_, self.intercept_ = support.astype(np.int32), summary.intercept.copy()
        self.dual_coef_, self.support_vectors_ = np.ascontiguousarray(coef), np.zeros((0, 0))
        if self._kernel is not None:
            vectors = take_rows(data.original_X, support)
            if is_matrix(vectors):
                self.support_vectors_ = vectors.astype(np.float64, copy=False)
            else:
                self.support_vectors_ = copy.deepcopy(vectors)
        if sparse.issparse(data.original_X):
            self.dual_coef_ = type(data.original_X)(coef)

        self.converged_ = bool((summary.status == Status.CONVERGED).all()) and data.has_full_rank
        self.fit_status_ = int(not self.converged_)
        self.kkt_violation_ = float(summary.violation.max())
        is_convex = trainer.is_positive_semidefinite
        self.duality_gap_ = float(summary.duality_gap.max()) if is_convex else np.nan
        with np.errstate(divide="ignore"):
            margins = summary.squared_norm**-0.5
        self.margin_ = float(margins[0]) if len(margins) == 1 else margins
        self._history, self._prediction_tol = history, float(summary.prediction_tol.min())
        self._reset_predictor(self.device or find_backend(None).device)
        # The fit's mapped rows and traced kernel save the predictor that work.
        expansion = self._build_predictor(data if data.offset is None else None).expansion
        if data.offset is not None:
            self.intercept_ -= expansion.multiply_linear_weights(data.offset.reshape(1, -1))[0]
        return self._list_warnings(summary.status, data)

    def _store_function(
        self, data: TrainingData, trainer: Trainer, distinct: DistinctRows, fit: Fit
    ) -> list[str]:
        """Store a model that is one function."""
        support, coef = distinct.distribute_coef(fit.coef, fit.bound_scale)
        order, history = np.argsort(support), fit.solution.budget.build_history()
        support, coef = support[order], coef[:, order]
        self.n_support_ = np.array([len(support)], np.int32)
        self.n_iter_: Any = int(fit.summary.iteration_count[0])
        return self._store_model(data, trainer, support, coef, fit.summary, history)

    def _list_warnings(self, statuses: np.ndarray, data: TrainingData) -> list[str]:
        messages = []
        if not data.has_full_rank:
            messages.append(
                f"max_time={self.max_time} allowed a rank of only {self._kernel.rank}, not "
                f"rank={self.rank}."
            )
        if Status.STALLED in statuses:
            cause = "Floating-point precision cannot take this problem further."
            cause += ' Use dtype="auto".' * (self.dtype == "float32")
        elif Status.OUT_OF_TIME in statuses:
            cause = f"Solver terminated early (max_time={self.max_time})."
        elif Status.OUT_OF_STEPS in statuses:
            cause = f"Solver terminated early (max_iter={self.max_iter})."
        else:
            return messages
        return [
            *messages,
            f"{cause} The KKT violation is {self.kkt_violation_:.3g}, above tol={self.tol:g}. "
            "Consider scaling the data, for example with StandardScaler, or a smaller C.",
        ]
