"""Estimating where data lies, to tell inliers from outliers."""

from typing import Any, ClassVar

import numpy as np
from sklearn.base import OutlierMixin
from sklearn.utils._param_validation import StrOptions

from jaxsvm.estimators.base import KERNEL_NAMES, BaseSVM, estimator_dataclass
from jaxsvm.estimators.inputs import TrainingData, compute_initial_coef
from jaxsvm.estimators.parameters import FRACTION, Constraints
from jaxsvm.kernels.base import Kernel, cast_kernel
from jaxsvm.kernels.derived import Shifted
from jaxsvm.kernels.nystroem import Nystroem
from jaxsvm.kernels.pairwise import make_row_block
from jaxsvm.problem.duplicates import merge_duplicates
from jaxsvm.problem.expansion import FittedModel
from jaxsvm.runtime.arrays import split_range
from jaxsvm.runtime.containers import Rows
from jaxsvm.training.control import Monitor
from jaxsvm.training.fits import Fit, fit_support
from jaxsvm.training.job import Workload

_DIAGONAL_ROWS = 2048


@estimator_dataclass
class BaseNovelty(OutlierMixin, BaseSVM):
    """A region that holds all but a fraction nu of the training weight."""

    nu: float = 0.5

    _parameter_constraints: ClassVar[Constraints] = BaseSVM._parameter_constraints | {
        "nu": [FRACTION]
    }

    def _fit_data(
        self, data: TrainingData, weights: np.ndarray, start: Any, monitor: Monitor
    ) -> list[str]:
        data = self._resolve_kernel(data, weights, monitor)
        distinct = merge_duplicates(data.X, np.zeros(len(weights)), weights)
        workload = Workload(len(distinct.rows), distinct.weights.mean())
        trainer = self._create_trainer(data, distinct, workload, monitor)
        diagonal = self._compute_diagonal(data.original_X, distinct.rows)
        initial_coef = compute_initial_coef(start, data, distinct)
        fit = fit_support(trainer, distinct.weights, self.nu, diagonal, initial_coef)
        return self._store_function(data, trainer, distinct, self._set_offset(fit))

    def _compute_diagonal(self, X: Rows, rows: np.ndarray) -> np.ndarray | float:
        return 0.0

    def _set_offset(self, fit: Fit) -> Fit:
        """Set `offset_`, and return the function to store."""
        self.offset_ = -fit.summary.intercept
        return fit

    def _convert_values(self, values: np.ndarray, X: Any) -> np.ndarray:
        return values[:, 0]

    def decision_function(self, X: Any) -> np.ndarray:
        """Return a value for each row that is positive, or zero, for inliers."""
        return self._map_decision_values(X, self._convert_values)

    def score_samples(self, X: Any) -> np.ndarray:
        """Return the decision function before `offset_` is subtracted: lower is more unusual."""
        return self.decision_function(X) + self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """Label each row +1 for an inlier or -1 for an outlier."""
        find = _find_unambiguous_signs if isinstance(self, OneClassSVM) else None
        values = self._map_decision_values(X, self._convert_values, find)
        return np.where(values >= 0, 1, -1).astype(np.intp)


def _find_unambiguous_signs(values: np.ndarray, errors: np.ndarray) -> np.ndarray:
    return (abs(values) > errors)[:, 0]


@estimator_dataclass
class OneClassSVM(BaseNovelty):
    """Novelty detection by the maximal-margin plane between the data and the origin.

    Parameters
    ----------
    nu : float, default=0.5
        At most this fraction of the training weight is outliers, and at least this fraction is
        support vectors. Points on the boundary are inliers.
    {shared}

    Examples
    --------
    >>> OneClassSVM(nu=0.1, gamma=0.1).fit([[0], [1], [2]]).predict([[1], [9]])
    array([ 1, -1])
    """

    _ignores_offset: ClassVar[bool] = False


@estimator_dataclass
class SVDD(BaseNovelty):
    """Support vector data description: the smallest sphere around the data in feature space.

    The center is c = Σ dual_coef_ φ(support vector), and the decision function is
    radius_² - ‖φ(x) - c‖². It needs k(x, x), so the kernel cannot be precomputed.

    Parameters
    ----------
    nu : float, default=0.5
        At most this fraction of the training weight lies outside. Up to 1 / n_samples, none does.
    {shared}

    Examples
    --------
    >>> round(SVDD(kernel="linear", nu=0.1).fit([[0], [1], [4]]).radius_, 6)
    2.0
    """

    _parameter_constraints: ClassVar[Constraints] = {
        **BaseNovelty._parameter_constraints,
        "kernel": [StrOptions(KERNEL_NAMES - {"precomputed"}), callable],
    }

    def _validate_training_data(self, X: Any, y: Any) -> TrainingData:
        # Only a model from a file of format 1 or 2 has the approximate diagonal.
        self._uses_exact_diagonal = True
        return super()._validate_training_data(X, y)

    def _remove_offset(self, data: TrainingData) -> TrainingData:
        # The decision function needs x·x, which must be centered too.
        self._shift_linear_kernel(data.X)
        is_shifted = isinstance(self._kernel, Shifted)
        return data._replace(X=self._kernel.transform(data.X)) if is_shifted else data

    def _get_diagonal_kernel(self) -> Kernel:
        """Return the kernel of k(x, x). `rank` confines only the center to the landmarks."""
        is_exact = isinstance(self._kernel, Nystroem) and self._uses_exact_diagonal
        return self._kernel.source if is_exact else self._kernel

    def _set_offset(self, fit: Fit) -> Fit:
        fit = fit.rescale_functions(1 / fit.coef.sum(axis=1))
        squared_radius = np.maximum(fit.summary.squared_norm + 2 * fit.summary.intercept, 0)
        self.radius_, self.offset_ = float(squared_radius[0] ** 0.5), -squared_radius
        # The solver's objective is half the sphere's.
        return fit.update_summary(duality_gap=2 * fit.summary.duality_gap)

    def _describe_model(self) -> FittedModel:
        model = super()._describe_model()
        return model._replace(task="sphere", diagonal_kernel=self._get_diagonal_kernel())

    def _convert_values(self, values: np.ndarray, X: Rows) -> np.ndarray:
        return 2 * values[:, 0] - self._compute_diagonal(X, np.arange(len(values)))

    def _compute_diagonal(self, X: Rows, rows: np.ndarray) -> np.ndarray:
        kernel = cast_kernel(self._get_diagonal_kernel(), np.float64)
        with np.errstate(all="ignore"):
            blocks = (make_row_block(X, rows[p]) for p in split_range(len(rows), 1, _DIAGONAL_ROWS))
            return np.concatenate([kernel.diagonal(block) for block in blocks])
