"""A mosaic of support vectors that are images."""

from dataclasses import dataclass
from math import isqrt, prod
from typing import Any, Self

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from jaxsvm.plot._inputs import InnerModel, check_count, count_features, find_model, to_coordinates
from jaxsvm.plot._style import LITERAL, Display
from jaxsvm.runtime.containers import count_rows, is_matrix, take_rows, to_dense


@dataclass(eq=False, repr=False)
class SupportImagesDisplay(Display):
    """The support vectors with the largest coefficients, as one row of grayscale images per class.

    Parameters
    ----------
    images : list of ndarray of shape (count, height, width)
        Each row's images, by descending sum of |dual_coef_|.
    labels : list of str
        Each row's label.

    Attributes
    ----------
    image_ : AxesImage
        All the images, in one mosaic.
    ax_, figure_

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from jaxsvm import SVC
    >>> model = SVC().fit([[1, 1, 0, 0], [1, 0, 1, 0]], ["flat", "upright"])
    >>> SupportImagesDisplay.from_estimator(model, ax=Figure().subplots()).images[1].tolist()
    [[[1.0, 0.0], [1.0, 0.0]]]
    """

    images: list[np.ndarray]
    labels: list[str]

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any = None,
        *,
        image_shape: tuple[int, int] | None = None,
        per_class: int = 10,
        ax: Axes | None = None,
    ) -> Self:
        """Draw a fitted model's support vectors.

        Parameters
        ----------
        estimator : fitted jaxsvm estimator, or a pipeline or a search that contains one
        X : array-like or sparse matrix of shape (n_samples, height × width), optional
            The training images. Required if the model does not store them: in a pipeline, or
            with a precomputed kernel.
        image_shape : (height, width), optional
            By default a square.
        per_class : int, default=10
            The maximum images per row. A model without one class per sample has one row.
        ax : Axes, optional
        """
        check_count("per_class", per_class, 1)
        fitted = find_model(estimator)
        model, vectors = fitted.model, _get_input_vectors(fitted, X)
        if not (count := count_rows(vectors)):
            raise ValueError("The model has no support vectors to draw.")
        if (pixel_count := count_features(vectors)) is None:
            raise ValueError("The support vectors are not rows of pixels.")
        shape = (isqrt(pixel_count),) * 2 if image_shape is None else image_shape
        if np.shape(shape) != (2,) or min(shape) < 1 or prod(shape) != pixel_count:
            raise ValueError(
                f"image_shape must be a height and a width whose product is the {pixel_count} "
                f"features; got {image_shape!r}."
            )
        labels, groups = ["support vectors"], [np.arange(count)]
        if getattr(model, "scheme_", "multilabel") != "multilabel":
            labels = [str(name) for name in model.classes_]
            groups = np.split(groups[0], model.n_support_.cumsum()[:-1])
        norms = abs(to_dense(model.dual_coef_)).sum(axis=0)
        largest = (group[np.argsort(-norms[group], kind="stable")[:per_class]] for group in groups)
        images = [np.asarray(to_dense(vectors[rows])).reshape(-1, *shape) for rows in largest]
        return cls(images, labels).plot(ax)

    def plot(self, ax: Axes | None = None) -> Self:
        """Draw on `ax`, or in a new figure. Larger values are darker."""
        ax = self._set_axes(ax)
        height, width = self.images[0].shape[1:]
        # One pixel of NaN separates adjacent images.
        column_count = max(map(len, self.images))
        cells = np.full((len(self.images), height + 1, column_count, width + 1), np.nan)
        for row, images in zip(cells, self.images, strict=True):
            row[:height, : len(images), :width] = images.transpose(1, 0, 2)
        self.image_ = ax.imshow(
            cells.reshape(len(cells) * (height + 1), -1)[:-1, :-1],
            cmap=colormaps["gray_r"].with_extremes(bad="#D9E8F2"),
            origin="upper",
            interpolation="nearest",
        )
        ticks = np.arange(len(cells)) * (height + 1) + (height - 1) / 2
        ax.set_yticks(ticks, self.labels, **LITERAL)
        ax.set(xticks=[], xlabel="largest coefficients first")
        return self


def _get_input_vectors(fitted: InnerModel, X: Any) -> Any:
    """Return the support vectors before any pipeline step or kernel is applied."""
    model = fitted.model
    if X is None:
        if fitted.steps or model._kernel is None:
            raise ValueError(
                "Pass the training images as X: after a pipeline's steps, or with a precomputed "
                "kernel, the model does not store them."
            )
        return model.support_vectors_
    if not hasattr(model, "shape_fit_"):
        raise ValueError("A model from a LIBSVM file does not record its training rows: omit X.")
    row_count, vectors = model.shape_fit_[0], model.support_vectors_
    is_same = count_rows(X) == row_count
    if is_same and is_matrix(vectors) and model._kernel is not None:
        actual = to_coordinates(take_rows(fitted.transform_training_rows(X), model.support_))
        is_same = np.array_equal(actual, to_dense(vectors))
    if not is_same:
        raise ValueError(f"X must be the model's {row_count} training rows, in the same order.")
    return to_coordinates(take_rows(X, model.support_))
