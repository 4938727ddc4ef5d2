"""Operations on dense and sparse rows."""

import numpy as np
from hypothesis import given
from numpy.testing import assert_array_equal
from scipy import sparse

from jaxsvm.runtime.containers import hash_rows
from samples import seeds


@given(seeds)
def test_row_hashes_are_independent_of_the_container(seed):
    X = np.random.default_rng(seed).integers(-1, 2, (200, 4)).astype(np.float32)
    hashes = hash_rows(X)
    assert_array_equal(hashes, hash_rows(sparse.csr_array(X, dtype=float)))
    assert_array_equal(hashes, hash_rows(np.where(X == 0, -0.0, X)))
    assert len(set(hashes)) == len(np.unique(X, axis=0))
