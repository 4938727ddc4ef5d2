"""Rounding errors of distances and inner products."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import pairwise

from jaxsvm import kernels
from jaxsvm.kernels import RBF, ChiSquared, Laplacian
from jaxsvm.kernels.pairwise import use_bfloat16_products
from samples import append_empty_columns, make_blobs, make_interaction_data, make_wide_blobs


def test_bfloat16_products_have_the_error_of_an_accelerator():
    rows, kernel = make_wide_blobs(2400, 40)[0][:64].astype(np.float32), kernels.Linear()
    expected = rows.astype(float) @ rows.T
    with use_bfloat16_products(True):
        bfloat16_error = abs(kernel(rows) - expected).max() / expected.max()
    assert 5 * abs(kernel(rows) - expected).max() / expected.max() < bfloat16_error < 2**-15


def test_float32_distances_are_accurate_far_from_the_origin():
    X = make_blobs()[0]
    assert_allclose(RBF()(X + 1e6), pairwise.rbf_kernel(X, gamma=1), atol=1e-5)


@pytest.mark.parametrize("kernel", [Laplacian(0.2), ChiSquared(0.2)], ids=repr)
def test_sparse_sums_over_features_do_not_cancel(kernel):
    X = abs(make_interaction_data(50)[0])
    X[:, 4] = 1.7e18
    assert_allclose(kernel(append_empty_columns(X)), kernel(X[:, :4]), atol=1e-5)
