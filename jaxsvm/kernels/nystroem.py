"""A kernel's low-rank approximation, as an explicit feature map.

Williams and Seeger (2001), with landmarks by randomly pivoted Cholesky (Chen, Epperly, Tropp and
Webber, 2022): each is sampled with probability proportional to the residual diagonal.
"""

from dataclasses import field
from functools import partial
from time import monotonic
from typing import Self

import jax
import numpy as np
from scipy.linalg import solve_triangular

from jaxsvm.kernels.base import Kernel, cast_kernel, evaluate_on_host, prepare_row_blocks
from jaxsvm.kernels.derived import Mapped
from jaxsvm.kernels.mercer import check_symmetric, is_conditionally_positive_semidefinite
from jaxsvm.kernels.numeric import Linear
from jaxsvm.kernels.pairwise import RowBlock, make_row_block
from jaxsvm.runtime.arrays import Array, matmul, pytree_dataclass, split_range
from jaxsvm.runtime.containers import Rows, count_rows, find_offset, take_rows, to_dense
from jaxsvm.runtime.threads import check_cancelled, map_in_threads

MAX_RANK = 4096
_MIN_RANK = 32  # The deadline applies only after this many landmarks.
_CANDIDATES_PER_LANDMARK = 2
_MIN_CANDIDATES = 2048
_RESIDUAL_RTOL = 1e-9  # A pivot with a smaller relative residual adds only rounding error.
_ROWS_PER_BLOCK = 1024
_LANDMARK_TIME_FRACTION = 0.2  # Landmark selection ends at this fraction of the time limit.
_FEATURE_TIME_FRACTION = 0.6  # Feature computation ends at this fraction.


@pytree_dataclass
class Nystroem(Mapped):
    """k(x, y) = φ(x)·φ(y), where φ(x) = source(x, landmarks) @ whitening. `rank=` builds it."""

    source: Kernel
    whitening: Array
    landmarks: RowBlock = field(metadata={"static": True})

    kernel = Linear()

    @classmethod
    def build(
        cls, source: Kernel, X: Rows, weights: np.ndarray, rank: int, seconds: float = np.inf
    ) -> tuple[Self, np.ndarray, bool]:
        """Select at most `rank` landmarks among the rows of non-zero weight.

        Returns the kernel, the features of `X`, and False if the time limit reduced the rank.
        """
        start, rng = monotonic(), np.random.default_rng(0)
        max_candidates = max(_CANDIDATES_PER_LANDMARK * rank, _MIN_CANDIDATES)
        candidates = np.sort(rng.permutation(np.flatnonzero(weights))[:max_candidates])
        rows, deadline = take_rows(X, candidates), start + _LANDMARK_TIME_FRACTION * seconds
        if source.is_positive_semidefinite is True:
            K: np.ndarray | _LazyMatrix = _LazyMatrix(source, rows)
        else:
            K = _evaluate_float64_block(source, rows, rows)
            check_symmetric(K)
            if not is_conditionally_positive_semidefinite(K):
                raise ValueError("rank needs a positive semi-definite kernel, and this one is not.")
        kernel = cls.from_matrix(source, rows, K, weights[candidates], rank, deadline=deadline)[0]
        is_complete = kernel.rank == rank or monotonic() <= deadline
        features = kernel._compute_features(X, start + _FEATURE_TIME_FRACTION * seconds)
        if (width := features.shape[1]) < kernel.rank:
            landmarks = RowBlock(take_rows(kernel.landmarks.rows, np.arange(width)))
            kernel, is_complete = cls(source, kernel.whitening[:width, :width], landmarks), False
        return kernel, np.ascontiguousarray(features), is_complete

    @classmethod
    def from_matrix(
        cls,
        source: Kernel,
        rows: Rows,
        K: "np.ndarray | _LazyMatrix",
        weights: np.ndarray,
        rank: int,
        explained: float = _RESIDUAL_RTOL,
        deadline: float = np.inf,
    ) -> tuple[Self, np.ndarray]:
        """Select landmarks among `rows`, whose matrix is `K`; also return the residual diagonal.

        A row whose residual is at most `explained` times the largest diagonal entry is skipped.
        """
        rng, residual = np.random.default_rng(0), K.diagonal().copy()
        tol = explained * residual.max()
        factor, pivots = np.zeros((min(rank, len(K)), len(K))), list[int]()
        while len(pivots) < len(factor) and (scores := weights * (residual > tol) * residual).any():
            check_cancelled()
            if (step := len(pivots)) >= _MIN_RANK and monotonic() > deadline:
                break
            pivot, previous = rng.choice(len(K), p=scores / scores.sum()), factor[:step]
            factor[step] = (K[pivot] - previous[:, pivot] @ previous) / np.sqrt(residual[pivot])
            residual -= factor[step] ** 2
            pivots.append(pivot)
        whitening = np.zeros((1, 1))
        if pivots:
            whitening = solve_triangular(factor[: len(pivots), pivots], np.eye(len(pivots)))
        return cls(source, whitening, RowBlock(take_rows(rows, np.array(pivots or [0])))), residual

    @property
    def rank(self) -> int:
        return len(self.whitening)

    @property
    def children(self) -> tuple[Kernel, ...]:
        return (self.source,)

    def transform(self, X: Rows) -> Rows:
        if not isinstance(X, jax.Array):
            return self._compute_features(X)
        landmarks = jax.numpy.asarray(to_dense(self.landmarks.rows), X.dtype)
        offset = self.source.is_stationary * find_offset(landmarks)[None]
        return matmul(self.source.block(X - offset, landmarks - offset), self.whitening)

    def _compute_features(self, X: Rows, deadline: float = np.inf) -> np.ndarray:
        """Compute all features, or as many leading ones as `deadline` allows.

        `whitening` is upper triangular, so the leading features need only the leading landmarks.
        """
        features = np.empty((count_rows(X), self.rank))
        chunks = split_range(len(features), 1, _ROWS_PER_BLOCK)

        def fill_block(columns: slice, rows: slice) -> None:
            check_cancelled()
            landmarks = take_rows(self.landmarks.rows, np.arange(columns.stop))
            values = _evaluate_float64_block(self.source, take_rows(X, np.r_[rows]), landmarks)
            np.matmul(values, self.whitening[: columns.stop, columns], out=features[rows, columns])

        width = 0
        while width < self.rank:
            start = monotonic()
            stop = self.rank if deadline == np.inf else min(max(2 * width, _MIN_RANK), self.rank)
            map_in_threads(partial(fill_block, slice(width, stop)), chunks)
            width = stop
            # Doubling the landmarks takes two to four times as long.
            if monotonic() + 3 * (monotonic() - start) > deadline:
                break
        return features[:, :width]


class _LazyMatrix:
    """The kernel matrix of `rows`; its diagonal and single rows are computed on demand."""

    def __init__(self, kernel: Kernel, rows: Rows):
        kernel.check_domain(rows)
        self._kernel = cast_kernel(kernel, np.float64)
        self._block = prepare_row_blocks(kernel, rows, rows)[0]

    def __len__(self) -> int:
        return len(self._block)

    def __getitem__(self, index: int) -> np.ndarray:
        row = make_row_block(self._block.rows, np.array([index]))
        return evaluate_on_host(self._kernel, row, self._block)[0]

    @np.errstate(all="ignore")
    def diagonal(self) -> np.ndarray:
        return _check_overflow(np.asarray(self._kernel.diagonal(self._block)))


def _evaluate_float64_block(kernel: Kernel, X: Rows, Y: Rows) -> np.ndarray:
    kernel = cast_kernel(kernel, np.float64)
    kernel.check_domain(X)
    return _check_overflow(evaluate_on_host(kernel, *prepare_row_blocks(kernel, X, Y)))


def _check_overflow(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise OverflowError
    return values
