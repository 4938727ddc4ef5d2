"""The rounding error bounds that the certificate and predictions rely on."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from fuzz_cases import DATA_PERTURBATIONS
from jaxsvm import kernels
from jaxsvm.gram.host import HostGram
from jaxsvm.gram.linear import LinearGram
from jaxsvm.gram.points import can_tile, make_points
from jaxsvm.gram.tiled import TiledGram
from jaxsvm.kernels.rounding import bound_product_error, compute_error_norm, compute_resolution
from jaxsvm.runtime.devices import find_backend, get_host_backend
from jaxsvm.runtime.memory import Workspace
from samples import seeds

KERNELS = [
    kernels.RBF(0.1),
    kernels.Laplacian(0.1),
    kernels.ChiSquared(0.1),
    kernels.Linear(),
    kernels.Polynomial(3, 0.1, 1.0),
    kernels.Sigmoid(0.1, -1.0),
    kernels.Tanimoto(),
    kernels.Intersection(),
    kernels.Normalized(kernels.Polynomial(2)),
    kernels.Columns(kernels.RBF(), [0, 1]) + 2 * kernels.Linear() * kernels.RBF(0.01),
]


def draw_rows(seed, kernel):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(512, 12))
    # Few distinct values correlate the rounding errors of different entries.
    X = X if rng.random() < 0.5 else (X > 0.5) / 3
    for index in rng.permutation(len(DATA_PERTURBATIONS))[: rng.integers(3)]:
        DATA_PERTURBATIONS[index](rng, X)
    is_histogram = isinstance(kernel, kernels.ChiSquared | kernels.Intersection)
    return abs(X) if is_histogram else X, rng


def compute_exact_matrix(gram, rows):
    if gram.refined is not None:
        return compute_exact_matrix(gram.refined, rows)
    return HostGram(gram.kernel, gram.points).compute_block(rows, rows)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: type(kernel).__name__)
@given(seed=seeds, is_wide=st.booleans(), has_uniform_sign=st.booleans())
def test_float32_values_and_products_are_within_their_bounds(
    kernel, seed, is_wide, has_uniform_sign
):
    (X, rng), rows = draw_rows(seed, kernel), np.arange(512)
    X = sparse.hstack([sparse.csr_array(X), sparse.csr_array((512, 999))], "csr") if is_wide else X
    gram_type = TiledGram if can_tile(kernel, X) else HostGram
    backend = find_backend(None if can_tile(kernel, X) else "cpu")
    gram = gram_type(kernel, make_points(kernel, X, rows, backend))
    expected, (magnitude, sensitivity) = compute_exact_matrix(gram, rows), gram.error_factors
    coef = np.where(has_uniform_sign, 1, np.sign(np.asarray(expected[0] - np.median(expected[0]))))
    coef = coef * rng.choice([1.0, 10.0], 512)
    with np.errstate(all="ignore"):
        magnitudes, product = np.outer(magnitude, magnitude), gram.matvec(rows, rows, coef)
        errors = abs(gram.compute_submatrix(rows, 512, Workspace()) - expected)
        bounds = 5 * gram.roundoff * sensitivity[:, None] * magnitudes
        assert not (abs(expected) > 1.001 * magnitudes)[
            np.isfinite(sensitivity * sensitivity[:, None])
        ].any()
        assert not (errors > bounds)[np.isfinite(errors)].any()
        error_norm = compute_error_norm(magnitude, coef)
        product_bounds = bound_product_error(gram.error_factors, error_norm, product, gram.roundoff)
        assert not (abs(product - expected @ coef) > product_bounds).any()


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@given(seed=seeds)
def test_the_error_of_a_linear_product_does_not_grow_with_its_terms(convert, seed):
    rng, rows = np.random.default_rng(seed), np.arange(8000)
    X, coef = rng.normal(size=(len(rows), 2)), np.where(rows < 4000, 1.0, -1.0)
    # The large terms cancel only at the end, so every small term is added to a large partial sum.
    X[:5, 1] = X[-5:, 1] = rng.uniform(1e5, 1e6, 5)
    kernel = kernels.Linear()
    gram = LinearGram(kernel, make_points(kernel, convert(X), rows, get_host_backend(np.float64)))
    expected = X @ [math.fsum(coef * column) for column in X.T]
    error = abs(gram.matvec(rows, rows, coef) - expected)
    assert (error <= compute_resolution(gram.error_factors, coef, expected)).all()
