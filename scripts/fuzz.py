"""Fit random, ill-conditioned problems, and check each result with independent float64 code.

    python scripts/fuzz.py [--seed SEED] [--cases COUNT] [--first INDEX] [--jobs COUNT]

A case is named SEED/INDEX; `--seed SEED --first INDEX --cases 1` runs it again. The exit status is
1 if any case fails or times out.
"""

import argparse
import multiprocessing
import secrets
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

from fuzz_cases import draw_case

# JAX never frees a compiled shape's memory maps, so a worker runs only this many cases.
CASES_PER_WORKER = 100


def run_worker(seed: int, indices: range, connection: Connection) -> None:
    from fuzz_checks import check_case

    for index in indices:
        connection.send(check_case(draw_case(seed, index)))


def run_cases(seed: int, indices: range, timeout: float, verbose: bool) -> Iterator[str]:
    """Yield each case's outcome. The worker process is restarted after a timeout or crash."""
    context = multiprocessing.get_context("spawn")
    while indices:
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=run_worker, args=(seed, indices, sender), daemon=True)
        worker.start()
        sender.close()
        is_alive = True
        while indices and is_alive:
            start, outcome, failures = time.monotonic(), "failed", [f"timeout after {timeout:g} s"]
            try:
                if is_alive := receiver.poll(timeout):
                    outcome, failures = receiver.recv()
            except EOFError:
                is_alive, failures = False, ["the worker process exited unexpectedly"]
            if failures or verbose:
                summary = (
                    f"{outcome} {time.monotonic() - start:.1f} s {draw_case(seed, indices[0])}"
                )
                print("\n    ".join([summary, *failures]), flush=True)
            indices = indices[1:]
            yield outcome
        worker.kill()
        worker.join()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--seed", type=int, default=secrets.randbelow(10**6), help="default: random"
    )
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the index of the first case")
    parser.add_argument("--jobs", type=int, default=1, help="concurrent worker processes")
    parser.add_argument("--timeout", type=float, default=300, help="seconds per case")
    parser.add_argument("--verbose", action="store_true", help="print every case")
    arguments = parser.parse_args()
    indices = range(arguments.first, arguments.first + arguments.cases)
    chunk_size = min(CASES_PER_WORKER, -(-len(indices) // arguments.jobs))

    def count_outcomes(start: int) -> Counter[str]:
        chunk = indices[start : start + chunk_size]
        return Counter(run_cases(arguments.seed, chunk, arguments.timeout, arguments.verbose))

    with ThreadPoolExecutor(arguments.jobs) as pool:
        outcomes = sum(pool.map(count_outcomes, range(0, len(indices), chunk_size)), Counter[str]())
    print(f"Seed {arguments.seed}: {dict(outcomes)}")
    sys.exit(outcomes["failed"] > 0)


if __name__ == "__main__":
    main()
