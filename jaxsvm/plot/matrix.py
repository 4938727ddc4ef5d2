"""The kernel matrix as an image."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.ticker import MaxNLocator
from sklearn.utils import check_consistent_length, column_or_1d

from jaxsvm.kernels.functions import convert_to_kernel
from jaxsvm.kernels.mercer import check_square
from jaxsvm.plot._inputs import check_count, find_model, to_coordinates
from jaxsvm.plot._style import LITERAL, Display
from jaxsvm.runtime.containers import count_rows, is_numeric, subsample_indices, take_rows


@dataclass(eq=False, repr=False)
class KernelMatrixDisplay(Display):
    """k(x, y) for all pairs of rows. Sorted by class, a useful kernel shows blocks.

    Parameters
    ----------
    matrix : ndarray of shape (n, n)
    rows : ndarray of shape (n,)
        The index in X of each row of the matrix.
    labels : ndarray of shape (n,), optional
        Their classes, sorted.

    Attributes
    ----------
    image_ : AxesImage
    dividers_ : list of Line2D
        The lines between classes.
    colorbar_, ax_, figure_

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from jaxsvm.kernels import Linear
    >>> X, y, ax = [[1], [2], [3]], ["b", "a", "b"], Figure().subplots()
    >>> KernelMatrixDisplay.from_kernel(Linear(), X, y, ax=ax).matrix.diagonal().tolist()
    [4.0, 1.0, 9.0]
    """

    matrix: np.ndarray
    rows: np.ndarray
    labels: np.ndarray | None = None

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any = None,
        *,
        max_samples: int = 500,
        ax: Axes | None = None,
    ) -> Self:
        """Draw the kernel that a fitted estimator uses, on any rows. See `from_kernel`."""
        fitted = find_model(estimator)
        kernel, X = fitted.model._kernel, fitted.transform(X)
        width = getattr(fitted.model, "n_features_in_", None)
        if width and is_numeric(X) and np.shape(X)[1] != width:
            raise ValueError(f"X has {np.shape(X)[1]} features, but the model has {width}.")
        return cls.from_kernel(kernel or "precomputed", X, y, max_samples=max_samples, ax=ax)

    @classmethod
    def from_kernel(
        cls, kernel: Any, X: Any, y: Any = None, *, max_samples: int = 500, ax: Axes | None = None
    ) -> Self:
        """Draw a kernel's matrix.

        Parameters
        ----------
        kernel : Kernel, callable or "precomputed"
        X : rows of any kind that the kernel accepts, or the square matrix if precomputed
        y : array-like of shape (n_samples,), optional
            Classes to sort the rows by.
        max_samples : int, default=500
            More rows than this are subsampled at a regular stride.
        ax : Axes, optional
        """
        check_count("max_samples", max_samples, 1)
        if is_precomputed := isinstance(kernel, str) and kernel == "precomputed":
            X = to_coordinates(X)
            check_square(X)
        else:
            kernel = convert_to_kernel(kernel)
            X = kernel.convert_rows(X)
        if not len(rows := np.arange(count_rows(X))):
            raise ValueError("X has no rows; a minimum of 1 is required.")
        if y is not None:
            y = column_or_1d(y)
            check_consistent_length(rows, y)
            rows = np.argsort(y, kind="stable")
        rows = subsample_indices(rows, max_samples)
        matrix = X[np.ix_(rows, rows)] if is_precomputed else kernel(take_rows(X, rows))
        return cls(np.asarray(matrix), rows, None if y is None else y[rows]).plot(ax)

    def plot(self, ax: Axes | None = None) -> Self:
        """Draw on `ax`, or in a new figure. Negative values use a diverging colormap."""
        ax = self._set_axes(ax)
        is_signed = (self.matrix < 0).any()
        cmap, norm = ("PuOr_r", CenteredNorm()) if is_signed else ("viridis", None)
        self.image_ = ax.imshow(self.matrix, cmap, norm, origin="upper", interpolation="nearest")
        self.colorbar_ = ax.figure.colorbar(self.image_, ax=ax, label="k(x, y)")
        self.dividers_ = []
        if self.labels is None:
            for axis in (ax.xaxis, ax.yaxis):
                axis.set_major_locator(MaxNLocator("auto", integer=True))
            return self
        classes, starts, sizes = np.unique(self.labels, return_index=True, return_counts=True)
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_ticks(starts + (sizes - 1) / 2, [str(name) for name in classes], **LITERAL)
        self.dividers_ = [
            draw_line(start - 0.5, color="black" if is_signed else "white", linewidth=0.6)
            for start in starts[1:]
            for draw_line in (ax.axhline, ax.axvline)
        ]
        return self
