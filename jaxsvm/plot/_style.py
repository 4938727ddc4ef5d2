"""The style of the displays: axes, colors, markers, text and legends."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.legend import Legend

# Okabe and Ito's palette, which is distinguishable under the common forms of color blindness.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#999999")
# Seven markers and eight colors yield 56 distinct combinations.
MARKERS = ("o", "^", "s", "D", "v", "P", "*")
# Disables mathtext and TeX for user-supplied text.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
# For the support vectors that are on the margin, inside it, and misclassified.
_SUPPORT_STYLES: tuple[dict[str, Any], ...] = (
    {"marker": "o", "s": 120, "facecolors": "none", "edgecolors": "black", "linewidths": 1.3},
    {"marker": "s", "s": 75, "facecolors": "none", "edgecolors": "0.3", "linewidths": 0.7},
    {"marker": "x", "s": 100, "color": "black", "linewidths": 1.2},
)
# Above this point count, marker areas shrink to limit overlap, down to this fraction.
_MAX_FULL_SIZE_POINTS, _MIN_AREA_FRACTION = 150, 0.2
# The entries that fit in one legend column of a default figure.
_MAX_LEGEND_ROWS = 18


class Display:
    """A plot that can be drawn more than once."""

    def _set_axes(self, ax: Axes | None) -> Axes:
        """Set `ax_` and `figure_`, to a new figure if `ax` is None."""
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(layout="constrained")[1]
        elif not isinstance(ax, Axes):
            raise TypeError(f"ax must be one Matplotlib Axes or None; got {type(ax).__name__}.")
        self.ax_, self.figure_ = ax, ax.figure
        return ax


def get_style(index: int) -> dict[str, Any]:
    """Return the color and the marker of a class or a curve."""
    return {"color": COLORS[index % len(COLORS)], "marker": MARKERS[index % len(MARKERS)]}


def draw_points(ax: Axes, points: np.ndarray, rows: Any, index: int = 0) -> PathCollection:
    """Draw the rows of class `index`, above the support vector markers."""
    (x, y), area = points[rows].T, 22 * _compute_area_fraction(points)
    return ax.scatter(x, y, s=area, linewidths=0, zorder=3, **get_style(index))


def draw_support(ax: Axes, points: np.ndarray, support: dict[str, np.ndarray]) -> dict[str, Any]:
    """Draw the markers of each category of support vectors; return their collections."""
    fraction, collections = _compute_area_fraction(points), {}
    for (name, rows), style in zip(support.items(), _SUPPORT_STYLES, strict=False):
        size = {"s": style["s"] * fraction, "linewidths": style["linewidths"] * fraction**0.5}
        collections[name] = ax.scatter(points[rows, 0], points[rows, 1], zorder=2.5, **style | size)
    return collections


def _compute_area_fraction(points: np.ndarray) -> float:
    return float(np.clip(_MAX_FULL_SIZE_POINTS / len(points), _MIN_AREA_FRACTION, 1))


def add_legend(ax: Axes, entries: Sequence[tuple[str, Artist]], points: Any = None) -> Legend:
    """Add a legend, outside the axes if the figure has a layout engine to reserve the space."""
    location: dict[str, Any] = {"loc": "best"}
    if ax.figure.figure.get_layout_engine() is not None:
        location = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
    # Matplotlib may drop a label that starts with an underscore, so the texts are set afterwards.
    legend = ax.legend(
        [artist for _, artist in entries],
        ["entry"] * len(entries),
        ncols=-(-len(entries) // _MAX_LEGEND_ROWS),
        markerscale=1 if points is None else _compute_area_fraction(points) ** -0.5,
        fontsize="small",
        labelspacing=0.7,
        **location,
    )
    for text, (label, _) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, **LITERAL)
    return legend
