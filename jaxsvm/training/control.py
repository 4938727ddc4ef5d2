"""What limits and reports a solve: its deadline, its iteration budget and its progress bar."""

import copy
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from time import monotonic
from typing import Any

import numpy as np

from jaxsvm.problem.batch import Problem
from jaxsvm.problem.status import get_default_iteration_limit
from jaxsvm.training.plan import Plan

_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
# A solver that aims below `tol` settles for `tol` after this many steps, and more per variable.
_GRACE_ITERATIONS, _GRACE_ITERATIONS_PER_VARIABLE = 100_000, 100


class Monitor:
    """The deadline and progress bar of one fit, shared by all its problems and threads."""

    def __init__(self, max_time: float | None = None, bar: Any = None):
        self._deadline = np.inf if max_time is None else monotonic() + max_time
        self._bar, self._lock, self._messages = bar, Lock(), set[str]()
        self.problem_count = 1

    @property
    def is_expired(self) -> bool:
        return monotonic() > self._deadline

    @property
    def remaining_seconds(self) -> float:
        return self._deadline - monotonic()

    @property
    def is_verbose(self) -> bool:
        return self._bar is not None

    def copy_without_bar(self) -> "Monitor":
        """Return a monitor with the same deadline and no output."""
        return Monitor(self.remaining_seconds)

    def show_plan(self, plan: Plan) -> None:
        """Print a plan, unless it has been printed before."""
        if self.is_verbose:
            with self._lock:
                if (message := f"{self._bar.desc} plan: {plan}") not in self._messages:
                    self._messages.add(message)
                    self._bar.write(message, file=sys.stderr)

    def advance_progress(self, problem_count: float, violation: float | None = None) -> None:
        """Record that the work of this many further problems is done."""
        if self.is_verbose:
            with self._lock:
                if violation is not None:
                    self._bar.set_postfix_str(f"violation {violation:.1e}", refresh=False)
                self._bar.update(min(problem_count / self.problem_count, 1 - self._bar.n))


@contextmanager
def monitor_fit(name: str, max_time: float | None, verbose: bool) -> Iterator[Monitor]:
    """Start the clock and, if `verbose`, show a bar that suits the terminal or the notebook."""
    if not verbose:
        yield Monitor(max_time)
        return
    # A notebook without widgets gets the text bar, which needs no warning.
    with warnings.catch_warnings(action="ignore"):
        from tqdm.auto import tqdm

    with tqdm(total=1.0, desc=name, bar_format=_BAR_FORMAT, miniters=0) as bar:
        yield (monitor := Monitor(max_time, bar))
        if not monitor.is_expired:
            bar.update(1 - bar.n)


class Budget:
    """The iterations and history of a batch of problems, or a view of some of them."""

    def __init__(self, problem: Problem, max_iter: int, monitor: Monitor):
        count, variable_count = len(problem), problem.variable_count
        self.monitor, self.indices = monitor, np.arange(count)
        self.limit = get_default_iteration_limit(variable_count) if max_iter < 0 else max_iter
        self.grace_limit = _GRACE_ITERATIONS + _GRACE_ITERATIONS_PER_VARIABLE * variable_count
        self._counts, self._history = np.zeros(count, int), list[Any]()
        self._worst, self._progress = np.zeros((2, count))

    def select_problems(self, indices: np.ndarray) -> "Budget":
        """Return a view that charges some of these problems."""
        view = copy.copy(self)
        view.indices = self.indices[indices]
        return view

    @property
    def iteration_counts(self) -> np.ndarray:
        return self._counts[self.indices]

    def add_iterations(self, iteration_counts: np.ndarray | int) -> None:
        self._counts[self.indices] += iteration_counts

    def record_violation(
        self, violation: np.ndarray, target: float, mask: np.ndarray | slice
    ) -> None:
        """Add to the history, and show the way from the worst violation down to `target`."""
        indices, violation = self.indices[mask], violation[mask]
        self._history.append((indices, self._counts[indices], violation))
        if self.monitor.is_verbose and len(indices):
            with np.errstate(all="ignore"):
                self._worst[indices] = worst = np.fmax(self._worst[indices], violation)
                progress = np.log(worst / violation) / np.log(worst / target)
            progress = np.fmax(np.where(violation <= target, 1, progress), self._progress[indices])
            increase = (progress - self._progress[indices]).sum()
            self.monitor.advance_progress(increase, violation.max())
            self._progress[indices] = progress

    def build_history(self) -> np.ndarray:
        """Return rows of problem, iterations and the last violation then, in that order."""
        points = np.column_stack(list(map(np.concatenate, zip(*self._history, strict=True))))
        points = points[np.argsort(points[:, 0], kind="stable")]
        return points[np.append((points[1:, :2] != points[:-1, :2]).any(axis=1), True)]
