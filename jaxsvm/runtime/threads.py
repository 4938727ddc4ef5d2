"""A cancellable thread pool, and a limit on BLAS threads."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Event, Lock, get_ident, local
from typing import TypeVar

import joblib
from threadpoolctl import ThreadpoolController

from jaxsvm.runtime.arrays import T, use_default_settings

Task = TypeVar("Task")

MAX_THREADS = 4  # More threads only contend for the GIL.
_thread_state = local()


def can_start_threads() -> bool:
    """Return False on one core, in a pool thread, and within `disable_threads`."""
    is_serial = hasattr(_thread_state, "cancelled") or getattr(_thread_state, "is_disabled", False)
    return get_thread_count() > 1 and not is_serial


def map_in_threads(
    function: Callable[[Task], T],
    tasks: Sequence[Task],
    get_resources: Callable[[Task], Iterable[Hashable]] = lambda _: (),
) -> list[T]:
    """Apply `function` to each task in a thread pool, or serially if called from a pool thread.

    Tasks with a common resource run in order, so results are deterministic. After an exception or
    an interrupt, the other tasks stop at their next `check_cancelled`.
    """
    if len(tasks) < 2 or not can_start_threads():
        return [function(task) for task in tasks]
    submitted, cancelled = Event(), Event()

    def run_task(dependencies: list[Future[T]], task: Task) -> T:
        _thread_state.cancelled = cancelled
        # The pool does not wait for a thread whose start was interrupted, so that must do nothing.
        submitted.wait()
        check_cancelled()
        for future in dependencies:
            future.result()
        with use_default_settings():
            return function(task)

    pool = ThreadPoolExecutor(get_thread_count(), "jaxsvm")
    futures: list[Future[T]] = []
    last_futures: dict[Hashable, Future[T]] = {}
    try:
        for task in tasks:
            dependencies = [last_futures[key] for key in get_resources(task) if key in last_futures]
            futures.append(pool.submit(run_task, dependencies, task))
            last_futures.update(dict.fromkeys(get_resources(task), futures[-1]))
        submitted.set()
        return [_wait_for_result(future) for future in futures]
    finally:
        cancelled.set()
        submitted.set()
        pool.shutdown(cancel_futures=True)


@contextmanager
def disable_threads() -> Iterator[None]:
    """Make `map_in_threads` serial, because a user's function may not be thread-safe."""
    was_disabled, _thread_state.is_disabled = getattr(_thread_state, "is_disabled", False), True
    try:
        yield
    finally:
        _thread_state.is_disabled = was_disabled


def enable_threads() -> None:
    """End the effect of the innermost `disable_threads` early."""
    _thread_state.is_disabled = False


def _wait_for_result(future: Future[T]) -> T:
    # On Windows and in some notebooks, an interrupt does not end a wait that has no timeout.
    while not future.done():
        wait([future], timeout=0.1)
    return future.result()


def check_cancelled() -> None:
    """Raise `CancelledError` if this thread's task has been cancelled."""
    if hasattr(_thread_state, "cancelled") and _thread_state.cancelled.is_set():
        raise CancelledError


@cache
def get_thread_count() -> int:
    """Return the number of tasks that `map_in_threads` runs concurrently."""
    return min(joblib.cpu_count(), MAX_THREADS)


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _BlasLimit:
    """A reference-counted, process-wide limit that only the thread that set it can remove.

    The first thread to acquire it sets it. If that thread releases it before the others, a helper
    thread owns it until the last release.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock, self._thread_ids = Lock(), list[int]()
        self._owner: int | ThreadPoolExecutor = 0
        self._limit = ExitStack()

    def acquire(self) -> None:
        with self._lock:
            if not self._thread_ids:
                self._owner = get_ident()
                self._set_limit()
            self._thread_ids.append(get_ident())

    def release(self) -> None:
        with self._lock:
            self._thread_ids.remove(get_ident())
            if isinstance(self._owner, ThreadPoolExecutor):
                if not self._thread_ids:
                    with self._owner as helper:
                        helper.submit(self._limit.close).result()
            elif self._owner not in self._thread_ids:
                self._limit.close()
                if self._thread_ids:
                    self._owner = ThreadPoolExecutor(1, "blas-limit")
                    self._owner.submit(self._set_limit).result()

    def _set_limit(self) -> None:
        self._limit.enter_context(_get_blas_controller().limit(limits=1))


_BLAS_LIMIT = _BlasLimit()
if hasattr(os, "register_at_fork"):
    # The threads that held the limit, or its lock, do not exist in the child.
    os.register_at_fork(after_in_child=_BLAS_LIMIT.reset)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread: after each call its workers busy-wait on cores that XLA needs."""
    _BLAS_LIMIT.acquire()
    try:
        yield
    finally:
        _BLAS_LIMIT.release()
