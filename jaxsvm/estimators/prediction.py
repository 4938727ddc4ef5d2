"""From an estimator's fitted attributes to decision values."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_regressor
from sklearn.utils.validation import check_is_fitted

from jaxsvm.estimators.inputs import (
    TrainingData,
    pad_columns,
    split_prediction_rows,
    validate_prediction_data,
)
from jaxsvm.estimators.state import DeviceEstimator
from jaxsvm.estimators.validation import describe_kernel
from jaxsvm.kernels.base import Kernel, cast_kernel, has_user_function
from jaxsvm.kernels.derived import Mapped, apply_feature_maps
from jaxsvm.kernels.tracing import trace_if_possible, uses_jax
from jaxsvm.problem.expansion import FittedModel, KernelExpansion, Term, list_terms
from jaxsvm.runtime.arrays import use_default_settings
from jaxsvm.runtime.containers import Rows, is_on_device, take_rows, to_dense
from jaxsvm.runtime.devices import can_run_jax, require_jax
from jaxsvm.runtime.threads import disable_threads, limit_blas_threads
from jaxsvm.training.planner import MAX_SMO_ROWS
from jaxsvm.training.predictor import FindUnambiguous, Predictor

# A predictor is derived from these, so replacing one makes a new predictor.
_PREDICTOR_SOURCES = ("intercept_", "dual_coef_", "support_vectors_", "support_", "n_support_")


@dataclass
class _PredictorCache:
    """A predictor and what it was derived from. It is never saved, pickled or copied."""

    device: Any = None
    predictor: Predictor | None = None
    sources: Sequence[Any] = ()


class PredictorMixin(DeviceEstimator):
    """Derives a predictor from the fitted attributes, and keeps it out of every copy."""

    _kernel: Any
    _prediction_tol: float
    dual_coef_: Any
    intercept_: np.ndarray
    support_: np.ndarray
    support_vectors_: Any

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_cache"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "dual_coef_" in state:
            self._reset_predictor()

    def _list_terms(self) -> list[Term]:
        return list_terms(to_dense(self.dual_coef_))

    def _build_expansion(self, kernel: Kernel | None, vectors: Rows) -> KernelExpansion:
        intercept = np.asarray(self.intercept_, float).reshape(-1)
        return KernelExpansion(kernel, vectors, self._list_terms(), intercept)

    def _get_coef_by_problem(self) -> np.ndarray:
        """Return the coefficients with shape (support vectors, problems)."""
        return self._build_expansion(None, self.support_).build_coef_table()

    def _describe_model(self) -> FittedModel:
        check_is_fitted(self)
        return FittedModel(
            self._build_expansion(self._kernel, self.support_vectors_),
            "regression" if is_regressor(self) else "binary",
            getattr(self, "converged_", True),
            getattr(self, "kkt_violation_", np.nan),
            np.sum(getattr(self, "n_iter_", 0)),
        )

    def _reset_predictor(self, device: Any = None) -> None:
        self._cache = _PredictorCache(device)
        self._freeze_arrays()

    def _freeze_arrays(self) -> None:
        """Make the arrays that a predictor copies read-only. It reads `intercept_` in place."""
        for name in _PREDICTOR_SOURCES[1:]:
            array = getattr(self, name)
            array = array.data if sparse.issparse(array) else array
            if isinstance(array, np.ndarray):
                array.flags.writeable = False

    @property
    def _predictor(self) -> Predictor:
        cache, sources = self._cache, (getattr(self, name) for name in _PREDICTOR_SOURCES)
        if cache.predictor is not None and all(map(operator.is_, cache.sources, sources)):
            return cache.predictor
        # An array that the user has assigned becomes read-only too.
        self._freeze_arrays()
        return self._build_predictor()

    def _build_predictor(self, data: TrainingData | None = None) -> Predictor:
        kernel, vectors = self._kernel, self.support_vectors_
        if kernel is None:
            vectors = self.support_
        elif data is None:
            kernel, vectors = apply_feature_maps(cast_kernel(kernel, np.float64), vectors)
            has_few_rows = getattr(self, "shape_fit_", (0,))[0] <= MAX_SMO_ROWS
            kernel = trace_if_possible(kernel, vectors, has_few_rows)
        else:
            kernel = data.kernel
            if data.X is not data.original_X:
                vectors = take_rows(data.X, self.support_)
        cache = self._cache
        cache.sources = [getattr(self, name) for name in _PREDICTOR_SOURCES]
        expansion = self._build_expansion(kernel, vectors)
        cache.predictor = Predictor(expansion, cache.device, self._prediction_tol)
        return cache.predictor

    def _compute_decision_values(self, X: Any) -> np.ndarray:
        """Return the (rows, problems) values."""
        return self._map_decision_values(X, lambda values, _: values)

    def _map_decision_values(
        self,
        X: Any,
        convert: Callable[[np.ndarray, Rows], np.ndarray],
        find_unambiguous: FindUnambiguous | None = None,
    ) -> np.ndarray:
        """Validate rows, and apply `convert(decision values, rows)` to them chunk by chunk."""
        check_is_fitted(self)
        X, kernel = validate_prediction_data(self, X), self._kernel
        if not can_run_jax() and kernel and has_user_function(kernel) and uses_jax(kernel, X):
            require_jax(f"The kernel {describe_kernel(kernel)}")
        predictor = self._predictor
        if kernel is not None and not hasattr(self, "shape_fit_"):
            # A LIBSVM file has no width, so the narrower of rows and model gets zero columns.
            vectors = predictor.expansion.vectors
            X = pad_columns(X, vectors.shape[1])
            if X.shape[1] > vectors.shape[1]:
                expansion = self._build_expansion(kernel, pad_columns(vectors, X.shape[1]))
                predictor = Predictor(expansion, None, self._prediction_tol)
        is_mapped, parts = isinstance(kernel, Mapped), []
        kernel = cast_kernel(kernel, np.float64) if is_mapped else kernel
        overflow_message = "The kernel overflows on X. Scale it as the training data was scaled."
        with enter_computation(kernel, self.device, overflow_message):
            for chunk in split_prediction_rows(X, len(self.intercept_), is_mapped):
                is_final = kernel is None or is_on_device(chunk)
                features = chunk if is_final else apply_feature_maps(kernel, chunk)[1]
                parts.append(convert(predictor.compute_values(features, find_unambiguous), chunk))
        return np.concatenate(parts)


@contextmanager
def enter_computation(kernel: Kernel | None, device: Any, overflow_message: str) -> Iterator[None]:
    """Set up threads as the kernel and devices allow, and explain an overflow."""
    is_user_kernel = kernel is not None and has_user_function(kernel)
    # Devices that exchange data must all get their calls in the same order, and a CPU that stands
    # in for one cannot factorize batches from several threads.
    is_serial = is_user_kernel or isinstance(device, list | tuple)
    threads = disable_threads() if is_serial else nullcontext()
    try:
        with limit_blas_threads(), use_default_settings(), threads:
            yield
    except OverflowError:
        if kernel is not None and is_user_kernel:
            name = describe_kernel(kernel)
            overflow_message = f"The kernel {name} returned NaN or infinity, or overflows."
        raise ValueError(overflow_message) from None
