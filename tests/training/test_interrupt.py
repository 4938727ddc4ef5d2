"""KeyboardInterrupt during a fit."""

import _thread
import signal
import threading
import time

import pytest
from numpy.testing import assert_array_equal

from jaxsvm import SVC
from jaxsvm.training import dense
from samples import make_blobs


@pytest.fixture
def enable_sigint():
    """Install the default SIGINT handler, because a background process ignores SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("enable_sigint")
@pytest.mark.parametrize("class_count", [2, 6])
def test_ctrl_c_stops_every_thread_and_keeps_the_last_fit(class_count, monkeypatch):
    X, y = make_blobs(60_000, 4, class_count, separation=0.3)
    model = SVC().fit(X[:60], y[:60])
    expected, calls, solve_working_set = model.dual_coef_, [], dense.solve_materialized
    first_call_lock = threading.Lock()

    def interrupt_and_solve(*arguments):
        calls.append(None)
        if first_call_lock.acquire(blocking=False):
            _thread.interrupt_main()
        # Simulate a slow working-set solve, during which the interrupt arrives.
        time.sleep(1)
        return solve_working_set(*arguments)

    monkeypatch.setattr(dense, "solve_materialized", interrupt_and_solve)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    # Each of at most four threads stops after its current working set.
    assert len(calls) <= 4
    assert not any(thread.name.startswith("jaxsvm") for thread in threading.enumerate())
    assert_array_equal(model.dual_coef_, expected)
