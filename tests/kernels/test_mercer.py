"""The check of Mercer's condition."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import sparse

from jaxsvm.kernels import RBF, Polynomial, Sigmoid, Spectrum, check_mercer
from samples import make_blobs, make_sequences


def test_check_mercer_accepts_valid_kernels():
    X = make_blobs(300)[0]
    for kernel, rows in [
        (RBF(1e-3), X + 1e6),
        (Polynomial(), sparse.csr_array(X)),
        (Spectrum(), make_sequences(50)[0]),
        (lambda a, b: len(a & b), [{1}, {1, 2}, set()]),
        ("precomputed", (X @ X.T).astype(np.float32)),
    ]:
        report = check_mercer(kernel, rows)
        assert report
        assert report.negative_share == 0


def test_check_mercer_quantifies_each_failure():
    X = make_blobs(80)[0]
    eigenvalues, report = np.linalg.eigvalsh(np.tanh(X @ X.T)), check_mercer(Sigmoid(), X)
    assert (report.symmetric, report.positive_semidefinite, bool(report)) == (True, False, False)
    assert_allclose([report.min_eigenvalue, report.max_eigenvalue], eigenvalues[[0, -1]])
    negative_fraction = -eigenvalues[eigenvalues < 0].sum() / abs(eigenvalues).sum()
    assert_allclose(report.negative_share, negative_fraction, rtol=1e-3)
    report = check_mercer("precomputed", [[2, 1], [0.5, 2]])
    assert (report.symmetric, report.positive_semidefinite, report.asymmetry) == (False, True, 0.5)
    assert not check_mercer(lambda a, b: len(a - b), [{1}, {1, 2}]).symmetric


def test_check_mercer_subsamples_large_data_and_reports_the_count():
    assert check_mercer(RBF(), make_blobs(100_000)[0], max_samples=200).n_samples == 200
