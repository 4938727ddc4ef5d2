"""The solver's progress towards the optimum."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxsvm.plot._inputs import find_model
from jaxsvm.plot._style import COLORS, Display, add_legend, get_style


@dataclass(eq=False, repr=False)
class ConvergenceDisplay(Display):
    """The KKT violation against solver steps, with a curve for each class pair or label.

    A violation of zero is drawn one decade below the minimum, because the axis is logarithmic.

    Parameters
    ----------
    history : list of ndarray of shape (points, 2)
        Each problem's steps and violations.
    names : list of str
        Each problem's name.
    tol : float

    Attributes
    ----------
    lines_ : list of Line2D
    tol_line_ : Line2D
    zero_line_ : Line2D or None
        Where zeros are drawn, if there are any.
    legend_, ax_, figure_

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from jaxsvm import SVC
    >>> model = SVC().fit([[0], [1], [2]], ["a", "b", "c"])
    >>> ConvergenceDisplay.from_estimator(model, ax=Figure().subplots()).names
    ['a against b', 'a against c', 'b against c']
    """

    history: list[np.ndarray]
    names: list[str]
    tol: float

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Axes | None = None, legend: bool = True) -> Self:
        """Draw the `history_` of a fitted estimator, or of the one in a pipeline or a search."""
        model = find_model(estimator).model
        if not hasattr(model, "history_"):
            raise ValueError("The model has no history_, because its file has none. Fit it again.")
        return cls(model.history_, _list_problem_names(model), model.tol).plot(ax, legend=legend)

    def plot(self, ax: Axes | None = None, *, legend: bool = True) -> Self:
        """Draw on `ax`, or in a new figure."""
        ax = self._set_axes(ax)
        violations = np.concatenate([points[:, 1] for points in self.history])
        floor = violations[violations > 0].min(initial=self.tol) / 10
        is_colored = len(self.history) <= len(COLORS)
        uniform_style = get_style(0) | {"alpha": 0.4, "linewidth": 0.8}
        self.lines_ = []
        for index, (steps, values) in enumerate(points.T for points in self.history):
            style = get_style(index) if is_colored else uniform_style
            self.lines_ += ax.plot(steps, np.maximum(values, floor), markersize=4, **style)
        names = self.names if is_colored else [f"each of {len(self.names)} problems"]
        self.tol_line_ = ax.axhline(self.tol, color="black", linestyle="--", linewidth=1)
        entries = [*zip(names, self.lines_, strict=False), (f"tol = {self.tol:g}", self.tol_line_)]
        self.zero_line_ = None
        if (violations <= 0).any():
            self.zero_line_ = ax.axhline(floor, color="0.5", linestyle=":", linewidth=1)
            entries.append(("exactly zero", self.zero_line_))
        ax.set(yscale="log", xlabel="solver steps", ylabel="KKT violation")
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        self.legend_ = add_legend(ax, entries) if legend else None
        return self


def _list_problem_names(model: Any) -> list[str]:
    if not hasattr(model, "classes_"):
        return [type(model).__name__]
    if model.scheme_ in ("binary", "ovo"):
        return [f"{first} against {second}" for first, second in combinations(model.classes_, 2)]
    return [f"{name} against the rest" for name in model.classes_]
