"""Every representation of a kernel matrix gives the same values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.metrics.pairwise import rbf_kernel

from jaxsvm import kernels
from jaxsvm.gram import tiled
from jaxsvm.gram.class_blocks import ClassBlockGram
from jaxsvm.gram.ellpack import EllpackGram
from jaxsvm.gram.host import HostGram
from jaxsvm.gram.materialized import MaterializedGram, materialize_gram
from jaxsvm.gram.points import Points, make_points
from jaxsvm.gram.row_cache import RowCachedGram
from jaxsvm.gram.tiled import TiledGram
from jaxsvm.kernels import RBF
from jaxsvm.runtime.devices import find_backend
from jaxsvm.runtime.memory import Workspace
from samples import make_blobs, make_classes, seeds

X = make_blobs(900, 5)[0]
ORDER = np.random.default_rng(0).permutation(900)[:800]
K = rbf_kernel(X[ORDER], gamma=0.1)
BOUNDARIES = np.array([0, 300, 300, 310, 800])
ELLPACK_KERNELS = [
    kernels.RBF(0.05),
    kernels.Polynomial(2, 0.1, 1.0) * kernels.Tanimoto() + 0.5,
    kernels.Sigmoid(0.1) + kernels.Linear(),
]


def make_ellpack_gram(kernel, X, order):
    return EllpackGram(
        kernel, Points(csr_array(X), order, np.zeros(X.shape[1]), find_backend("cpu"))
    )


def compute_submatrix(gram, rows, size):
    return gram.compute_submatrix(rows, size, Workspace())


GRAM_FACTORIES = {
    "tiled": lambda gram: gram,
    "host": lambda gram: HostGram(RBF(0.1), gram.points),
    "ellpack": lambda _: make_ellpack_gram(RBF(0.1), X, ORDER),
    "float64": lambda gram: gram.refined,
    "precomputed": lambda gram: MaterializedGram(
        rbf_kernel(X, gamma=0.1), ORDER, gram.backend.to_float64()
    ),
    "large cache": lambda gram: RowCachedGram(gram, BOUNDARIES, 800),
    "small cache": lambda gram: RowCachedGram(gram, BOUNDARIES, 50),
}


@pytest.mark.parametrize("storage", GRAM_FACTORIES)
@given(seed=seeds)
def test_any_sequence_of_requests_matches_the_matrix(storage, seed):
    source = TiledGram(RBF(0.1), Points(X, ORDER, X[0], find_backend(None)).make_working_copy())
    gram, rng = GRAM_FACTORIES[storage](source), np.random.default_rng(seed)
    atol = 1e-12 if gram.backend.is_float64 else 1e-4
    for row_count in rng.integers(1, 768, 4):
        rows, columns = np.sort(rng.choice(800, row_count)), rng.choice(800, rng.integers(1, 200))
        coef = rng.normal(size=len(columns))
        assert_allclose(
            gram.matvec(rows, columns, coef), K[np.ix_(rows, columns)] @ coef, atol=atol
        )
        submatrix = compute_submatrix(gram, rows, 768)
        assert np.isfinite(submatrix).all()
        assert_allclose(submatrix[:row_count, :row_count], K[np.ix_(rows, rows)], atol=atol)


@given(st.integers(0, 20_000))
def test_tiles_cover_each_row_once(row_count):
    rows = np.arange(row_count)
    points = Points(rows[:, None] * 1.0, rows, np.zeros(1), find_backend("cpu"))
    tiles = list(tiled._iterate_tiles(points, rows, (512, 2048, 4096)))
    assert [row for part, _ in tiles for row in range(row_count)[part]] == list(range(row_count))
    for part, tile in tiles:
        assert_array_equal(tile[: part.stop - part.start, 0], rows[part])


@pytest.mark.parametrize("storage", ["tiled", "host", "materialized", "precomputed"])
@given(sizes=st.lists(st.integers(1, 60), min_size=3, max_size=6), seed=seeds)
def test_pair_matrices_match_the_submatrices_of_their_rows(storage, sizes, seed):
    X, y = make_classes(sizes, seed=seed)
    K, rows, backend = rbf_kernel(X, gamma=0.2), np.arange(len(y)), find_backend(None).to_float64()
    gram = TiledGram(RBF(0.2), make_points(RBF(0.2), X, rows, backend))
    gram = {
        "tiled": lambda: gram,
        "host": lambda: HostGram(RBF(0.2), gram.points),
        "materialized": lambda: materialize_gram(HostGram(RBF(0.2), gram.points), len(rows)),
        "precomputed": lambda: MaterializedGram(K, rows, backend),
    }[storage]()
    pairs = np.array([(0, 1), (0, len(sizes) - 1), (1, 2)])
    members = [np.flatnonzero(np.isin(y, pair)) for pair in pairs]
    width, size = max(map(len, members)), 64 if max(sizes) <= 32 else 128
    padded = np.array([np.pad(indices, (0, width - len(indices)), "edge") for indices in members])
    pair_gram = ClassBlockGram(gram, np.r_[0, np.cumsum(sizes)], max_bytes=8 * 40**2)
    matrices = pair_gram.stack_submatrices(padded, size, Workspace())
    for indices, matrix in zip(members, matrices, strict=True):
        assert_allclose(
            matrix[: len(indices), : len(indices)], K[np.ix_(indices, indices)], atol=1e-12
        )


@pytest.mark.parametrize("kernel", ELLPACK_KERNELS, ids=lambda kernel: type(kernel).__name__)
@given(seed=seeds)
def test_ellpack_rows_of_any_length_match_dense_arithmetic(kernel, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(700, 60)) * (rng.random((700, 60)) < rng.choice([0, 0.1, 1], (700, 1)))
    order, coef = rng.permutation(700)[:600], rng.normal(size=(2, 530))
    K, rows = kernel.block(X[order], X[order]), np.arange(600)
    gram, atol = make_ellpack_gram(kernel, X, order), 1e-5 * abs(K).max()
    assert_allclose(compute_submatrix(gram, rows, 768)[:600, :600], K, atol=atol)
    assert_allclose(gram.matvec(rows, rows[70:], coef[0]), K[:, 70:] @ coef[0], atol=30 * atol)
    assert_allclose(gram.matvec(rows, rows[70:], coef.T).T, coef @ K[70:], atol=30 * atol)
