"""Support vector regression."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
from sklearn.base import RegressorMixin

from jaxsvm.estimators.base import BaseSVM, estimator_dataclass
from jaxsvm.estimators.inputs import TrainingData, compute_initial_coef, validate_training_data
from jaxsvm.estimators.parameters import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    POSITIVE_OR_INFINITE,
    Constraints,
)
from jaxsvm.problem.duplicates import merge_duplicates
from jaxsvm.problem.formulations import REGRESSION_COPIES, compute_target_scale
from jaxsvm.training.control import Monitor
from jaxsvm.training.fits import fit_regressor
from jaxsvm.training.job import Workload


@estimator_dataclass
class BaseSVR(RegressorMixin, BaseSVM):
    """Regression within a tube, however its width is set."""

    C: float = 1.0

    @abstractmethod
    def _get_tube_parameter(self) -> dict[str, float]:
        """Return the parameter that sets the tube's width."""

    def _validate_training_data(self, X: Any, y: Any) -> TrainingData:
        return validate_training_data(self, X, y, y_numeric=True)

    def _fit_data(
        self, data: TrainingData, weights: np.ndarray, start: Any, monitor: Monitor
    ) -> list[str]:
        data, targets = self._resolve_kernel(data, weights, monitor), data.y.astype(np.float64)
        distinct = merge_duplicates(data.X, targets, weights, group_by_key=False)
        targets, weights = targets[distinct.rows], distinct.weights
        cost = self.C / compute_target_scale(targets, weights)[1] * weights.mean()
        workload = Workload(len(targets), cost, variables_per_row=REGRESSION_COPIES)
        trainer = self._create_trainer(data, distinct, workload, monitor)
        initial_coef, tube = compute_initial_coef(start, data, distinct), self._get_tube_parameter()
        fit = fit_regressor(trainer, targets, weights, self.C, initial_coef, **tube)
        return self._store_function(data, trainer, distinct, fit)

    def predict(self, X: Any) -> np.ndarray:
        """Predict each row's target."""
        return self._map_decision_values(X, lambda values, _: values[:, 0])


@estimator_dataclass
class SVR(BaseSVR):
    """Support vector regression: minimizes ½‖w‖² + C Σ weight·max(|error| - epsilon, 0).

    `tol` and `kkt_violation_` are in units of the targets' spread.

    Parameters
    ----------
    C : float, default=1.0
        The cost of errors beyond the tube. Infinity allows none.
    epsilon : float, default=0.1
        The tube's half-width, in the targets' units.
    {shared}

    Examples
    --------
    >>> SVR(kernel="linear", epsilon=0).fit([[0], [1], [2]], [0, 1, 2]).predict([[4]]).round(6)
    array([4.])
    """

    epsilon: float = 0.1

    _parameter_constraints: ClassVar[Constraints] = {
        **BaseSVM._parameter_constraints,
        "C": [POSITIVE_OR_INFINITE],
        "epsilon": [NON_NEGATIVE],
    }

    def _get_tube_parameter(self) -> dict[str, float]:
        return {"epsilon": self.epsilon}


@estimator_dataclass
class NuSVR(BaseSVR):
    """Support vector regression that chooses its tube to exclude a given fraction of the rows.

    `tol` and `kkt_violation_` are in units of the targets' spread.

    Parameters
    ----------
    nu : float, default=0.5
        At most this fraction of the weight is outside the tube, and at least this fraction is on
        or outside it.
    C : float, default=1.0
        The cost of errors beyond the tube.
    {shared}

    Examples
    --------
    >>> NuSVR(kernel="linear", C=9).fit([[0], [1], [2]], [0, 1, 2]).predict([[4]]).round(6)
    array([4.])
    """

    nu: float = 0.5

    _parameter_constraints: ClassVar[Constraints] = {
        **BaseSVM._parameter_constraints,
        "C": [POSITIVE],
        "nu": [FRACTION],
    }

    def _get_tube_parameter(self) -> dict[str, float]:
        return {"nu": self.nu}
