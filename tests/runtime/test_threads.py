"""Concurrent fits, and the BLAS thread limit."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from threadpoolctl import threadpool_info, threadpool_limits

from jaxsvm import SVC, SVR
from reference import compute_rbf
from samples import make_blobs, make_interaction_data


@pytest.mark.parametrize("model", [SVC(), SVR()], ids=repr)
def test_fits_from_several_threads(model):
    def fit_and_predict(row_count):
        X, y = make_blobs(row_count, class_count=3)
        return clone(model).fit(X, y).predict(X)

    row_counts, initial_threads = [100, 2500, 200, 3000] * 2, threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        for row_count, actual in zip(
            row_counts, list(pool.map(fit_and_predict, row_counts)), strict=True
        ):
            assert_array_equal(actual, fit_and_predict(row_count))
    assert threadpool_info() == initial_threads


def test_overlapping_fits_restore_the_blas_threads():
    X, signal, _ = make_interaction_data(30)
    first_started, second_started, first_ended = (threading.Event() for _ in range(3))

    def fit_and_wait(started, awaited):
        def kernel(A, B):
            started.set()
            assert awaited.wait(60)
            return compute_rbf(A, B)

        SVC(kernel=kernel).fit(X, signal > 0)

    def count_threads():
        return [each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"]

    before = count_threads()
    if max(before) < 2:
        pytest.skip("BLAS has one thread already")
    second = threading.Thread(
        target=lambda: first_started.wait(60) and fit_and_wait(second_started, first_ended)
    )
    second.start()
    fit_and_wait(first_started, second_started)
    assert max(count_threads()) == 1
    first_ended.set()
    second.join()
    assert count_threads() == before
    with threadpool_limits(1):
        assert max(count_threads()) == 1
