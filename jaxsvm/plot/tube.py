"""A regression's tube, and the support vectors on and outside it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from sklearn.utils import column_or_1d

from jaxsvm import theory
from jaxsvm.estimators.regressors import BaseSVR
from jaxsvm.plot import _inputs
from jaxsvm.plot._style import COLORS, LITERAL, Display, add_legend, draw_points, draw_support


@dataclass(eq=False, repr=False)
class TubeDisplay(Display):
    """The prediction, the tube in which the loss is zero, and the support vectors by kind.

    Targets are drawn against the feature if there is only one, and otherwise against predictions.

    Parameters
    ----------
    curve : ndarray of shape (n_points, 2)
        The center line of the tube.
    epsilon : float
        Its half-width, which `NuSVR` optimizes.
    points : ndarray of shape (n_samples, 2)
    support : dict of str to ndarray
        The rows "on the tube" and "outside the tube".
    xlabel, ylabel : str

    Attributes
    ----------
    line_ : Line2D
    tube_ : PolyCollection
    scatter_ : PathCollection
    support_ : dict of str to PathCollection
    legend_, ax_, figure_

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from jaxsvm import SVR
    >>> X, y = [[0], [1], [2]], [0, 1, 2]
    >>> model = SVR(kernel="linear", epsilon=0.5).fit(X, y)
    >>> TubeDisplay.from_estimator(model, X, y, ax=Figure().subplots()).support["on the tube"]
    array([0, 2])
    """

    curve: np.ndarray
    epsilon: float
    points: np.ndarray
    support: dict[str, np.ndarray]
    xlabel: str
    ylabel: str

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        grid_resolution: int = 400,
        ax: Axes | None = None,
        legend: bool = True,
    ) -> Self:
        """Draw a fitted model on its training data.

        Parameters
        ----------
        estimator : fitted SVR or NuSVR, or a pipeline or a search that contains one
        X, y, sample_weight
            The arguments of `fit`.
        grid_resolution : int, default=400
            The number of points on the curve.
        ax : Axes, optional
        legend : bool, default=True
        """
        _inputs.check_count("grid_resolution", grid_resolution, 2)
        fitted = _inputs.find_model(estimator, BaseSVR, "a jaxsvm regressor")
        model, training_X = fitted.model, fitted.transform_training_rows(X)
        margins = theory.margins(model, training_X, y, sample_weight)
        support = {
            "on the tube": np.flatnonzero(margins.on_margin),
            "outside the tube": np.flatnonzero(margins.inside_margin),
        }
        if _inputs.count_features(X) == 1 and model._kernel is not None:
            x, xlabel = _inputs.to_coordinates(X)[:, 0], _inputs.get_feature_names(X)[0]
            grid = np.linspace(x.min(), x.max(), grid_resolution)
            center = model.predict(fitted.transform(_inputs.copy_column_names(X, grid[:, None])))
        else:
            x, xlabel = model.predict(training_X), "prediction"
            grid = center = np.array([x.min(), x.max()])
        curve, points = np.column_stack([grid, center]), np.column_stack([x, column_or_1d(y)])
        ylabel = "target" if getattr(y, "name", None) is None else str(y.name)
        return cls(curve, margins.width, points, support, xlabel, ylabel).plot(ax, legend=legend)

    def plot(self, ax: Axes | None = None, *, legend: bool = True) -> Self:
        """Draw on `ax`, or in a new figure."""
        ax, (x, center) = self._set_axes(ax), self.curve.T
        edges = center - self.epsilon, center + self.epsilon
        self.tube_ = ax.fill_between(x, *edges, color=COLORS[1], alpha=0.3)
        (self.line_,) = ax.plot(x, center, color="black", linewidth=1.3, zorder=5)
        self.scatter_ = draw_points(ax, self.points, slice(None))
        self.support_ = draw_support(ax, self.points, self.support)
        ax.set_xlabel(self.xlabel, **LITERAL)
        ax.set_ylabel(self.ylabel, **LITERAL)
        entries = [
            ("training rows", self.scatter_),
            ("prediction", self.line_),
            (f"tube, ±{self.epsilon:.3g}", self.tube_),
            *self.support_.items(),
        ]
        self.legend_ = add_legend(ax, entries, self.points) if legend else None
        return self
