"""Support vector clustering.

Ben-Hur, Horn, Siegelmann and Vapnik (2001), "Support vector clustering": mapped back to the data,
the smallest enclosing sphere is a set of contours, and each encloses one cluster.
"""

import warnings
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import coo_array, issparse, vstack
from scipy.sparse.csgraph import connected_components
from sklearn.base import ClusterMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.neighbors import NearestNeighbors
from sklearn.utils import Tags
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.validation import validate_data

from jaxsvm.estimators.base import estimator_dataclass
from jaxsvm.estimators.novelty import SVDD
from jaxsvm.estimators.parameters import NON_NEGATIVE, Constraints
from jaxsvm.estimators.state import DeviceEstimator
from jaxsvm.problem.duplicates import merge_duplicates
from jaxsvm.runtime.arrays import split_range, use_default_settings
from jaxsvm.runtime.containers import (
    Rows,
    canonicalize_sparse,
    find_offset,
    subsample_indices,
    subtract_offset,
)
from jaxsvm.training.control import Monitor

# The nearest neighbors connect most of a cluster; `_find_bridges` connects the remainder.
_NEIGHBOR_COUNT = 8
# The interior points tested on each segment, as fractions of its length.
_SEGMENT_FRACTIONS = np.linspace(0, 1, 12)[1:-1]
# Support vectors lie on the contour, so a segment may leave it by this fraction of its kernel sum.
_CONTOUR_RTOL = 0.05
# The default bandwidth is the median distance that contains this fraction of a subsample.
_BANDWIDTH_FRACTION, _MAX_BANDWIDTH_ROWS = 0.05, 1000
# The fraction of `max_time` for fitting the sphere; labeling uses the remainder.
_SPHERE_TIME_FRACTION = 0.5
# The neighbor queries, and the entries of segment points, between checks of the deadline.
_MAX_QUERY_ROWS, _MAX_SEGMENT_ENTRIES = 2048, 1 << 19
_SVDD_PARAMETERS = ("nu", "tol", "verbose", "max_iter", "max_time", "solver", "device", "dtype")


@estimator_dataclass
class SupportVectorClustering(ClusterMixin, DeviceEstimator):
    """Clustering by the connected regions of an `SVDD` with the RBF kernel.

    Two inliers are in one cluster if a chain of straight segments joins them inside the sphere.
    Only segments between nearest neighbors, and between adjacent clusters, are tested.

    Parameters
    ----------
    gamma : "neighbors", "scale", "auto" or float, default="neighbors"
        Larger values mean tighter contours and more clusters. "neighbors" is 1 / d², where d is
        the median distance from a row that contains 5% of the rows.
    nu : float, default=0.1
        At most this fraction of the rows lies outside every contour.
    outliers : {"nearest", "noise"}, default="nearest"
        Assign those rows the nearest inlier's label, or -1.
    tol, verbose, max_iter, max_time, solver, device, dtype
        As for `SVDD`.

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        Cluster indices, by descending cluster size.
    n_clusters_ : int
    sphere_ : SVDD
        The fitted sphere, with its certificate.

    Examples
    --------
    >>> SupportVectorClustering(gamma=1).fit_predict([[0], [0.1], [0.2], [5], [5.1]])
    array([0, 0, 0, 1, 1])
    """

    gamma: str | float = "neighbors"
    nu: float = 0.1
    outliers: str = "nearest"
    tol: float = 1e-3
    verbose: bool = False
    max_iter: int = -1
    max_time: float | None = None
    solver: str = "auto"
    device: Any = None
    dtype: str = "auto"

    _parameter_constraints: ClassVar[Constraints] = {
        **{name: SVDD._parameter_constraints[name] for name in _SVDD_PARAMETERS},
        "gamma": [StrOptions({"neighbors", "scale", "auto"}), NON_NEGATIVE],
        "outliers": [StrOptions({"nearest", "noise"})],
    }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @use_default_settings()
    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster the rows of X, dense or sparse, of shape (n_samples, n_features)."""
        model = self._copy_for_fit()
        monitor = Monitor(model.max_time)
        X = canonicalize_sparse(validate_data(model, X, dtype=np.float64, accept_sparse="csr"))
        distinct = merge_duplicates(X, np.zeros(X.shape[0]), np.ones(X.shape[0]))
        points = X[distinct.rows]
        # The neighbor search expands the squared distance, which cancels far from the origin.
        centered = subtract_offset(points, find_offset(points))
        gamma = _estimate_gamma(centered) if model.gamma == "neighbors" else model.gamma
        sphere = SVDD(gamma=gamma, **{name: getattr(model, name) for name in _SVDD_PARAMETERS})
        sphere.max_time = model.max_time and _SPHERE_TIME_FRACTION * model.max_time
        is_inlier = sphere.fit(X).decision_function(points) >= 0

        labels = np.full(points.shape[0], -1)
        if is_inlier.any():
            inliers = centered[is_inlier]
            labels[is_inlier] = _label_components(sphere, points[is_inlier], inliers, monitor)
            if monitor.is_expired:
                warnings.warn(
                    f"max_time={self.max_time} expired before all segments were tested, so a "
                    "cluster may be split into several.",
                    ConvergenceWarning,
                    stacklevel=3,
                )
            if self.outliers == "nearest" and not is_inlier.all():
                _, nearest = _find_nearest(inliers, centered[~is_inlier])
                labels[~is_inlier] = labels[is_inlier][nearest]
        labels = labels[distinct.member_groups[np.argsort(distinct.members)]]
        _, first_rows, sizes = np.unique(labels[labels >= 0], return_index=True, return_counts=True)
        ranks = np.lexsort((first_rows, -sizes)).argsort()
        model.labels_, model.n_clusters_ = np.append(ranks, -1)[labels], len(ranks)
        model.sphere_, model.n_iter_ = sphere, sphere.n_iter_
        self._commit_fit(model)
        return self


def _estimate_gamma(points: Rows) -> float:
    sample = points[subsample_indices(np.arange(points.shape[0]), _MAX_BANDWIDTH_ROWS)]
    if (row_count := sample.shape[0]) < 2:
        return 1.0
    neighbor_count = min(max(int(_BANDWIDTH_FRACTION * row_count), 3), row_count - 1)
    distances, _ = NearestNeighbors(n_neighbors=neighbor_count).fit(sample).kneighbors()
    return float(np.median(distances[:, -1]) ** -2)


def _find_nearest(points: Rows, queries: Rows) -> tuple[np.ndarray, np.ndarray]:
    distances, indices = NearestNeighbors(n_neighbors=1).fit(points).kneighbors(queries)
    return distances[:, 0], indices[:, 0]


def _label_components(sphere: SVDD, points: Rows, centered: Rows, monitor: Monitor) -> np.ndarray:
    """Label the connected components: merge neighbors, then components until none merge."""
    labels = rows = np.arange(points.shape[0])
    if len(rows) < 2:
        return labels
    tolerance = _CONTOUR_RTOL * (1 - 2 * sphere.intercept_[0])
    stack_rows = vstack if issparse(points) else np.vstack
    segment_size = len(_SEGMENT_FRACTIONS) * points.size // len(rows)

    def merge_components(labels: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Merge the components that a segment inside the sphere connects."""
        is_crossing = labels[starts] != labels[ends]
        starts, ends = starts[is_crossing], ends[is_crossing]
        is_inside = np.zeros(len(starts), bool)
        for chunk in split_range(len(starts), segment_size, _MAX_SEGMENT_ENTRIES):
            if monitor.is_expired:
                break
            first, last = points[starts[chunk]], points[ends[chunk]]
            samples = stack_rows([(1 - t) * first + t * last for t in _SEGMENT_FRACTIONS])
            values = sphere.decision_function(samples).reshape(len(_SEGMENT_FRACTIONS), -1)
            is_inside[chunk] = values.min(axis=0) >= -tolerance
        edges = labels[starts[is_inside]], labels[ends[is_inside]]
        graph = coo_array((np.ones(is_inside.sum()), edges), (labels.max() + 1,) * 2)
        return connected_components(graph, directed=False)[1][labels]

    search = NearestNeighbors(n_neighbors=min(_NEIGHBOR_COUNT + 1, len(rows))).fit(centered)
    # A point that is not queried before the deadline has only itself as a neighbor.
    neighbors = rows[:, None].repeat(search.n_neighbors, axis=1)
    for chunk in split_range(len(rows), 1, _MAX_QUERY_ROWS):
        if not monitor.is_expired:
            neighbors[chunk] = search.kneighbors(centered[chunk], return_distance=False)
    # The k-th neighbor is tested only if the nearer neighbors left it in another component.
    for column in neighbors.T:
        labels = merge_components(labels, rows, column)
    while (max_label := labels.max()) > 0 and not monitor.is_expired:
        labels = merge_components(labels, *_find_bridges(centered, labels, monitor))
        if labels.max() == max_label:
            break
    return labels


def _find_bridges(points: Rows, labels: np.ndarray, monitor: Monitor) -> tuple[np.ndarray, ...]:
    """Return the endpoints of short segments between components, including each one's shortest.

    Any two labels differ in some bit, so one search for each value of each bit covers all pairs.
    """
    starts, ends = [], []
    for bit in range(int(labels.max()).bit_length()):
        for value in (0, 1):
            mask = (labels >> bit) & 1 == value
            sources, targets = np.flatnonzero(mask), np.flatnonzero(~mask)
            distances, nearest = _find_nearest(points[targets], points[sources])
            order = np.argsort(distances)
            shortest = order[np.unique(labels[sources][order], return_index=True)[1]]
            starts.append(sources[shortest])
            ends.append(targets[nearest[shortest]])
        if monitor.is_expired:
            break
    return np.concatenate(starts), np.concatenate(ends)
