"""A classifier's or a one-class model's boundary in the plane of two features."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from sklearn.utils import column_or_1d

from jaxsvm import theory
from jaxsvm.estimators.classifiers import BaseSVC
from jaxsvm.estimators.novelty import BaseNovelty
from jaxsvm.plot import _inputs
from jaxsvm.plot._style import LITERAL, Display, add_legend, draw_points, draw_support, get_style
from jaxsvm.problem.voting import get_pair_indices

# The axes extend beyond the data by this fraction of its range, so that no marker is clipped.
_PADDING_FRACTION = 0.15


@dataclass(eq=False, repr=False)
class BoundaryDisplay(Display):
    """The predicted regions, their boundary and margins, and the support vectors by kind.

    A class's margin is the dashed line beyond which its rows have no slack in any pair or label.

    Parameters
    ----------
    axes : two ndarrays of shape (resolution,)
        The grid's values of each feature.
    regions : ndarray of shape (resolution, resolution)
        The index of the predicted class, or 0 for inliers and 1 for outliers.
    boundaries, margins : list of ndarray of shape (resolution, resolution)
        Functions whose zeros are the lines to draw.
    points : ndarray of shape (n_samples, 2)
    classes : dict of str to ndarray
        Each class's rows.
    support : dict of str to ndarray
        The rows "on the margin", "inside the margin" and "misclassified"; or, of a one-class model,
        "on the boundary" and "outliers".
    feature_names : list of str

    Attributes
    ----------
    surface_ : AxesImage
    boundaries_, margins_ : list of QuadContourSet
        The lines that intersect the axes.
    scatters_, support_ : dict of str to PathCollection
        The points of each class, and the markers of each kind of support vector.
    legend_, ax_, figure_

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from jaxsvm import SVC
    >>> X, y = [[0, 0], [1, 1], [3, 3], [4, 4]], ["a", "a", "b", "b"]
    >>> model = SVC(kernel="linear").fit(X, y)
    >>> display = BoundaryDisplay.from_estimator(model, X, y, ax=Figure().subplots())
    >>> display.support["on the margin"].tolist()
    [1, 2]
    """

    axes: tuple[np.ndarray, ...]
    regions: np.ndarray
    boundaries: list[np.ndarray]
    margins: list[np.ndarray]
    points: np.ndarray
    classes: dict[str, np.ndarray]
    support: dict[str, np.ndarray]
    feature_names: list[str]

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        grid_resolution: int = 200,
        limits: Any = None,
        ax: Axes | None = None,
        legend: bool = True,
    ) -> Self:
        """Draw a fitted model on its training data.

        Parameters
        ----------
        estimator : fitted SVC, NuSVC, OneClassSVM or SVDD
            Or a pipeline, a search or a clustering that contains one.
        X : array-like or sparse matrix of shape (n_samples, 2)
        y, sample_weight : array-like of shape (n_samples,), optional
            The arguments of `fit`.
        grid_resolution : int, default=200
            The model is evaluated at this many values of each feature.
        limits : ((left, right), (bottom, top)), optional
            By default the data's range, with padding.
        ax : Axes, optional
        legend : bool, default=True
        """
        _inputs.check_count("grid_resolution", grid_resolution, 2)
        expected = "a jaxsvm classifier or one-class model"
        fitted = _inputs.find_model(estimator, (BaseSVC, BaseNovelty), expected)
        _check_drawable(model := fitted.model, X)
        support = _categorize_support(model, fitted.transform_training_rows(X), y, sample_weight)
        points = _inputs.to_coordinates(X)
        for extent in _list_extents(points, limits):
            axes = tuple(np.linspace(low, high, grid_resolution) for low, high in extent)
            grid = _inputs.copy_column_names(X, np.stack(np.meshgrid(*axes), -1).reshape(-1, 2))
            try:
                with np.errstate(all="ignore"):
                    regions, *contours = _evaluate_grid(model, fitted.transform(grid))
                break
            except ValueError as error:
                last_error = error
        else:
            raise ValueError(f"The model is not defined over the whole picture: {last_error}")
        shape = grid_resolution, grid_resolution
        boundaries, margins = ([values.reshape(shape) for values in group] for group in contours)
        classes = {"training rows": np.arange(len(points))}
        if isinstance(model, BaseSVC):
            y = column_or_1d(y)
            classes = {str(name): np.flatnonzero(y == name) for name in model.classes_}
        regions, names = regions.reshape(shape), _inputs.get_feature_names(X)
        display = cls(axes, regions, boundaries, margins, points, classes, support, names)
        return display.plot(ax, legend=legend)

    def plot(self, ax: Axes | None = None, *, legend: bool = True) -> Self:
        """Draw on `ax`, or in a new figure."""
        ax, (x, y) = self._set_axes(ax), self.axes
        colors = [get_style(index)["color"] for index in range(len(self.classes))]
        half_width, half_height = (x[1] - x[0]) / 2, (y[1] - y[0]) / 2
        left, right = x[0] - half_width, x[-1] + half_width
        self.surface_ = ax.imshow(
            to_rgba_array([*colors, "white"], alpha=0.15)[self.regions],
            extent=(left, right, y[0] - half_height, y[-1] + half_height),
            origin="lower",
            aspect=ax.get_aspect(),
            interpolation="nearest",
        )
        self.boundaries_ = [
            ax.contour(x, y, values, [0], colors="black", linewidths=1.3, zorder=4)
            for values in self.boundaries
            if values.min() < 0 < values.max()
        ]
        self.margins_ = [
            ax.contour(x, y, values, [0], colors=color, linewidths=1.3, linestyles="--")
            for values, color in zip(self.margins, colors, strict=False)
            if values.min() < 0 < values.max()
        ]
        self.scatters_ = {
            name: draw_points(ax, self.points, rows, index)
            for index, (name, rows) in enumerate(self.classes.items())
        }
        self.support_ = draw_support(ax, self.points, self.support)
        ax.set(xlim=x[[0, -1]], ylim=y[[0, -1]])
        ax.set_xlabel(self.feature_names[0], **LITERAL)
        ax.set_ylabel(self.feature_names[1], **LITERAL)
        lines = [("boundary", Line2D([], [], color="black"))]
        if self.margins:
            lines.append(("margin", Line2D([], [], color="0.4", linestyle="--")))
        entries = [*self.scatters_.items(), *lines, *self.support_.items()]
        self.legend_ = add_legend(ax, entries, self.points) if legend else None
        return self


def _check_drawable(model: Any, X: Any) -> None:
    if model._kernel is None:
        raise ValueError("A precomputed kernel has no values between the training rows to draw.")
    if getattr(model, "scheme_", None) == "multilabel":
        raise ValueError("A multi-label model has no single boundary: fit and draw each label.")
    if (count := _inputs.count_features(X)) != 2:
        actual = "is not a table of numbers" if count is None else f"has {count}"
        raise ValueError(f"A boundary needs exactly two features, but X {actual}.")


def _categorize_support(model: Any, X: Any, y: Any, sample_weight: Any) -> dict[str, np.ndarray]:
    """Return the support vectors' row indices by category, using the worst over all problems."""
    margins = theory.margins(model, X, y, sample_weight)
    is_on, is_inside = (np.c_[m].any(axis=1) for m in (margins.on_margin, margins.inside_margin))
    masks = {"on the boundary": is_on, "outliers": is_inside}
    if isinstance(model, BaseSVC):
        y = column_or_1d(y)
        if (y[model.support_] != model.classes_.repeat(model.n_support_)).any():
            raise ValueError("y must be the model's training labels, in the same order.")
        is_misclassified = (is_on | is_inside) & (model.predict(X) != y)
        masks = {
            "on the margin": is_on & ~is_inside & ~is_misclassified,
            "inside the margin": is_inside & ~is_misclassified,
            "misclassified": is_misclassified,
        }
    return {name: np.flatnonzero(mask) for name, mask in masks.items()}


def _list_extents(points: np.ndarray, limits: Any) -> list[np.ndarray]:
    """List the extents to try: padding can leave the domain of a histogram kernel or of a log."""
    if limits is None:
        low, high = points.min(axis=0), points.max(axis=0)
        high = np.where(high > low, high, low + 1)
        return [np.c_[low - pad, high + pad] for pad in (_PADDING_FRACTION * (high - low), 0)]
    extent = np.array(limits, float)
    if extent.shape != (2, 2) or not (np.isfinite(extent).all() and (np.diff(extent) > 0).all()):
        raise ValueError(f"limits must be ((left, right), (bottom, top)), sorted; got {limits!r}.")
    return [extent]


def _evaluate_grid(model: Any, grid: Any) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]:
    """Return each point's region, and functions that are zero on the boundaries and the margins."""
    if isinstance(model, BaseNovelty):
        values = model.decision_function(grid)
        return (values < 0).astype(int), [values], []
    regions = np.searchsorted(model.classes_, model.predict(grid))
    values, class_count = model._compute_decision_values(grid), len(model.classes_)
    if model.scheme_ == "binary":
        return regions, [values[:, 0]], [-values[:, 0] - 1, values[:, 0] - 1]
    if model.scheme_ == "ovo":
        # A class has the negative sign in its pairs with classes of lower index.
        pairs, signs = get_pair_indices(class_count), 1 - 2 * np.tri(class_count, k=-1)[:, :-1]
        margins = [(values[:, p] * s).min(axis=1) for p, s in zip(pairs, signs, strict=True)]
        return regions, margins, [margin - 1 for margin in margins]
    max_others = np.array([np.delete(values, i, axis=1).max(axis=1) for i in range(class_count)])
    return regions, list(values.T - max_others), list(np.minimum(values.T, -max_others) - 1)
