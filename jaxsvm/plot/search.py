"""A search's cross-validated scores as a heat map."""

from dataclasses import dataclass
from numbers import Real
from textwrap import fill
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke

from jaxsvm.model_selection.search import BaseSearch
from jaxsvm.plot._inputs import find_model
from jaxsvm.plot._style import LITERAL, Display

# Scores are legible in the cells of a default figure up to this many rows and columns.
_MAX_ANNOTATED_ROWS, _MAX_ANNOTATED_COLUMNS = 20, 10
# Longer tick labels wrap, which leaves most of the figure's width to the image.
_MAX_LABEL_WIDTH = 32


@dataclass(eq=False, repr=False)
class SearchDisplay(Display):
    """The mean test score of every candidate, with the best one outlined.

    There is a column for each C, and a row for each gamma or kernel, paired with each epsilon.
    Both are in the order of the search's parameter lists.

    Parameters
    ----------
    scores : ndarray of shape (rows, columns)
    Cs : list of float
    row_labels : list of str
    row_title, metric : str

    Attributes
    ----------
    image_ : AxesImage
    texts_ : list of Text
        The scores in the cells, row by row; empty if the grid is too large for them.
    best_ : Rectangle or None
        None if every score is NaN.
    colorbar_, ax_, figure_

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from sklearn.datasets import load_iris
    >>> from jaxsvm import SVCCV
    >>> search = SVCCV(Cs=[0.1, 1, 10], gammas=[0.1, 1], cv=3).fit(*load_iris(return_X_y=True))
    >>> SearchDisplay.from_estimator(search, ax=Figure().subplots()).scores.shape
    (2, 3)
    """

    scores: np.ndarray
    Cs: list[float]
    row_labels: list[str]
    row_title: str
    metric: str

    @classmethod
    def from_estimator(
        cls, estimator: Any, *, metric: str | None = None, ax: Axes | None = None
    ) -> Self:
        """Draw a search's `cv_results_`.

        Parameters
        ----------
        estimator : fitted SVCCV or SVRCV, or a pipeline that ends in one
        metric : str, optional
            Which of several scores to draw; by default the one that `refit` names.
        ax : Axes, optional
        """
        search = find_model(estimator, BaseSearch, "an SVCCV or an SVRCV").model
        results = search.cv_results_
        metrics = [key.removeprefix("mean_test_") for key in results if key.startswith("mean_test")]
        if metric is None and (len(metrics) == 1 or isinstance(search.refit, str)):
            metric = metrics[0] if len(metrics) == 1 else search.refit
        if metric is None or metric not in metrics:
            raise ValueError(f"metric must name one of the scores {metrics}; got {metric!r}.")

        candidates = results["params"]
        names = [name for name in candidates[0] if name != "C"]
        names = [n for n in names if len({_get_key(c[n]) for c in candidates}) > 1] or names
        keys = [tuple(_get_key(candidate[name]) for name in names) for candidate in candidates]
        rows = dict(zip(keys, candidates, strict=True))
        Cs = list(dict.fromkeys(candidate["C"] for candidate in candidates))
        scores = np.full((len(rows), len(Cs)), np.nan)
        cells = [list(rows).index(key) for key in keys], [Cs.index(c["C"]) for c in candidates]
        scores[cells] = results[f"mean_test_{metric}"]
        labels = [", ".join(_format_label(row[name]) for name in names) for row in rows.values()]
        if metric == "score" and isinstance(search.scoring, str | None):
            metric = search.scoring or ("R²" if hasattr(search, "epsilons") else "accuracy")
        return cls(scores, Cs, labels, ", ".join(names), metric).plot(ax)

    def plot(self, ax: Axes | None = None) -> Self:
        """Draw on `ax`, or in a new figure."""
        ax, scores = self._set_axes(ax), np.ma.masked_invalid(self.scores)
        options: dict[str, Any] = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
        self.image_ = ax.imshow(scores, "viridis", **options)
        self.colorbar_ = ax.figure.colorbar(self.image_, ax=ax)
        self.colorbar_.set_label(f"mean test {self.metric}", **LITERAL)
        rows, columns = scores.shape
        has_text = rows <= _MAX_ANNOTATED_ROWS and columns <= _MAX_ANNOTATED_COLUMNS
        ax.set_xticks(range(columns), map(_format_label, self.Cs), rotation=0 if has_text else 90)
        ax.set_yticks(range(rows), self.row_labels, **LITERAL)
        ax.set(xlabel="C", ylabel=self.row_title)
        self.texts_ = []
        for (row, column), score in np.ndenumerate(self.scores) if has_text else ():
            is_dark = np.isfinite(score) and score < sum(self.image_.get_clim()) / 2
            style: dict[str, Any] = {"color": "white" if is_dark else "black", "size": "small"}
            text = f"{score:.3f}" if 0.01 <= abs(score) < 10 else f"{score:.3g}"
            self.texts_.append(ax.text(column, row, text, ha="center", va="center", **style))
        self.best_ = None
        if scores.count():
            # The search selects the first of equal scores, in column-major order.
            column, row = divmod(int(scores.T.argmax()), rows)
            self.best_ = Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, color="black", lw=2)
            self.best_.set(clip_on=False, path_effects=[withStroke(linewidth=4, foreground="w")])
            ax.add_patch(self.best_)
        return self


def _get_key(value: Any) -> Any:
    """Return a hashable key for a parameter value. Kernels may be unhashable or equally named."""
    return value if isinstance(value, Real | str) else id(value)


def _format_label(value: Any) -> str:
    if isinstance(value, Real):
        return f"{value:.4g}"
    name = getattr(value, "__name__", str(value))
    return fill(name, _MAX_LABEL_WIDTH, max_lines=5, break_long_words=False)
