"""Plots of fitted models, as scikit-learn displays. They require the `plot` extra.

`from_estimator` computes a display and draws it, and `plot(ax)` draws it again. Both store the
axes in `ax_`, the figure in `figure_` and the artists in further attributes. Nothing is shown
until you call `matplotlib.pyplot.show`.
"""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError(
        'jaxsvm.plot needs Matplotlib. Install the `plot` extra: pip install "jaxsvm[plot]".'
    ) from error

from jaxsvm.plot.boundary import BoundaryDisplay
from jaxsvm.plot.convergence import ConvergenceDisplay
from jaxsvm.plot.images import SupportImagesDisplay
from jaxsvm.plot.matrix import KernelMatrixDisplay
from jaxsvm.plot.search import SearchDisplay
from jaxsvm.plot.tube import TubeDisplay

__all__ = [
    "BoundaryDisplay",
    "ConvergenceDisplay",
    "KernelMatrixDisplay",
    "SearchDisplay",
    "SupportImagesDisplay",
    "TubeDisplay",
]
