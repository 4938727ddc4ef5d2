"""Shared by the published experiments: parameter grids, the report and the command line."""

import argparse
import json
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from public_data import Split

SEED = 0
Settings = dict[str, Any]


class Trial(NamedTuple):
    """Hyperparameter settings, and their validation score."""

    settings: Settings
    validation: float


class Result(NamedTuple):
    """One method's test score, as a fraction, and the trials that selected its settings."""

    method: str
    measured: float
    published: str | None
    chosen: Trial
    trials: list[Trial]


def build_grid(**axes: Sequence[Any]) -> list[Settings]:
    """List every combination of the values, with the last axis varying fastest."""
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def format_settings(settings: Settings) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def print_trial(trial: Trial) -> Trial:
    """Print a trial to show progress, and return it."""
    print(f"validation {trial.validation:6.2%}  {format_settings(trial.settings)}", flush=True)
    return trial


def run_command(
    name: str,
    metric: str,
    load_data: Callable[[Path], Split],
    run_experiment: Callable[[Split], list[Result]],
    arguments: Sequence[str] | None,
) -> None:
    """Run an experiment, print its scores beside the published ones, and write them as JSON."""
    parser = argparse.ArgumentParser(description=f"Measure the {metric} on {name}.")
    parser.add_argument("--data", type=Path, required=True, metavar="DIRECTORY")
    parser.add_argument("--json", type=Path, default=f"{name.lower()}-results.json", metavar="FILE")
    options = parser.parse_args(arguments)
    if not options.data.is_dir():
        raise SystemExit(f"--data must be a directory; got {options.data}.")
    if options.json.is_dir() or not options.json.parent.is_dir():
        raise SystemExit(f"--json must name a file in an existing directory; got {options.json}.")
    try:
        data = load_data(options.data)
    except FileNotFoundError as error:
        raise SystemExit(f"Data file not found: {error.filename}.") from None

    results = run_experiment(data)
    print(f"\n{name}: {metric} on {len(data.y_test)} test rows")
    print(f"{'method':<26}{'measured':>9}{'published':>11}  settings")
    for method, measured, published, chosen, _ in results:
        print(
            f"{method:<26}{measured:>9.2%}{published or '':>11}  {format_settings(chosen.settings)}"
        )
    report = {
        "experiment": name,
        "measure": metric,
        "seed": SEED,
        "training_rows": len(data.y),
        "test_rows": len(data.y_test),
        "results": [
            result._asdict()
            | {
                "chosen": result.chosen._asdict(),
                "trials": [trial._asdict() for trial in result.trials],
            }
            for result in results
        ],
    }
    options.json.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    print(f"Wrote {options.json}")
