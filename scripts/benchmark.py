"""Time jaxsvm against other libraries, earlier commits and variants, and check every model.

    python scripts/benchmark.py svc family --draw 20 --data DIRECTORY --json results.json
    python scripts/benchmark.py svc --baseline COMMIT --no-libraries --repeats 3 --data DIRECTORY
    python scripts/benchmark.py --accelerator --data DIRECTORY
    python scripts/benchmark.py --from-json results.json --chart benchmarks.png

Each implementation gets a fresh process and three fits, with the rows in a new order each time.
Warm is the fastest fit. Cold is the first, with $XDG_CACHE_HOME empty; if jaxsvm writes there, it
is measured again with that cache filled by other data. A jaxsvm time counts only if the KKT
violation, recomputed in float64, is at most 2e-3 and 99.5% of predictions match the reference's.
The exit status is 1 if the jaxsvm under test fails or is incorrect on any workload.
"""

import argparse
import ast
import json
import os
import platform
import secrets
import shelve
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from benchmarking import implementations, report
from benchmarking.draws import draw_workload
from benchmarking.implementations import REPOSITORY, Implementation, export_source
from benchmarking.results import Result, build_result, describe_workload
from benchmarking.runner import Runner
from benchmarking.workloads import GROUP_NAMES, GROUPS, WORKLOADS, Workload

RECORDED_PACKAGES = ("jax", "numpy", "scikit-learn", "scikit-learn-intelex", "aoclda")


def parse_assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE; got {text!r}")
    return name, value


def parse_literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", help=f"default: svc family. Any of {', '.join([*GROUPS, *WORKLOADS])}")
    add("--data", type=Path, metavar="DIRECTORY", help="the data sets; default: download them")
    add("--draw", type=int, default=0, metavar="COUNT", help="also run this many drawn workloads")
    add("--draw-index", type=int, nargs="+", metavar="INDEX", help="run only these drawn workloads")
    add("--seed", type=int, default=secrets.randbelow(10**6), help="of the draw; default: random")
    add("--source", default=str(REPOSITORY), help="commit or directory; default: the working tree")
    add("--baseline", action="append", default=[], help="commit or directory to compare with")
    assignments: dict[str, Any] = {"action": "append", "default": [], "type": parse_assignment}
    add("--variant", metavar="NAME=FILE", help="--source after executing FILE", **assignments)
    add("--set", metavar="NAME=VALUE", help="estimator parameter of every jaxsvm", **assignments)
    add("--no-libraries", action="store_true", help="compare only copies of jaxsvm")
    add("--accelerator", action="store_true", help="compare with cuML and ThunderSVM instead")
    add("--repeats", type=int, default=1, help="processes per implementation; the best time counts")
    add("--fits", type=int, default=3, help="fits per process")
    add("--library-fits", type=int, default=3, help="fits per process of another library")
    add("--timeout", type=float, default=1800, help="seconds per process")
    add("--library-cache", type=Path, metavar="FILE", help="reuse library timings, while tuning")
    add("--json", type=Path, metavar="FILE", help="write every measurement to this file")
    add("--from-json", type=Path, metavar="FILE", help="report earlier results instead of running")
    add("--chart", type=Path, metavar="FILE", help="write a bar chart of the ratios")
    return parser


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - {*GROUPS, *WORKLOADS}:
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    for name in ("repeats", "fits", "library_fits", "timeout"):
        if (value := getattr(options, name)) <= 0:
            parser.error(f"--{name.replace('_', '-')} must be positive; got {value}")
    output_files = filter(None, (options.json, options.chart, options.library_cache))
    for path in filter(None, (options.data, *(file.parent for file in output_files))):
        if not path.is_dir():
            parser.error(f"{path} is not a directory")
    for path in filter(None, (options.from_json, *(Path(file) for _, file in options.variant))):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    labels = ["jaxsvm", *options.baseline, *(name for name, _ in options.variant)]
    if len(set(labels)) < len(labels):
        parser.error(f"baseline and variant names must be unique; got {labels}")
    if not (options.names or options.draw or options.draw_index):
        options.names = ["svc"] if options.accelerator else ["svc", "family"]
    return options


def iterate_workloads(options: argparse.Namespace) -> Iterator[tuple[str, str, Workload]]:
    """Yield (name, group, workload), drawing lazily so that one data set is in memory at a time."""
    names = [name for selection in options.names for name in GROUPS.get(selection, [selection])]
    for name in dict.fromkeys(names):
        yield name, GROUP_NAMES[name], WORKLOADS[name]
    for index in options.draw_index or range(options.draw):
        yield (
            f"draw-{options.seed}-{index}",
            "draw",
            draw_workload(options.seed, index, options.data),
        )


def list_jaxsvm_implementations(
    options: argparse.Namespace, directory: Path
) -> list[Implementation]:
    """List the jaxsvm under test, then its variants, then the baselines."""
    parameters = {name: parse_literal(value) for name, value in options.set}
    source_directory = export_source(options.source, directory)
    sources = [
        ("jaxsvm", source_directory, None),
        *((name, source_directory, Path(file).resolve()) for name, file in options.variant),
        *((baseline, export_source(baseline, directory), None) for baseline in options.baseline),
    ]
    return [
        Implementation(name, parameters=parameters, source_directory=source, patch_file=patch_file)
        for name, source, patch_file in sources
    ]


def describe_environment() -> dict[str, Any]:
    versions = {package.name.replace("_", "-"): package.version for package in distributions()}
    machine = {
        "platform": platform.platform(),
        "cpu_count": os.cpu_count(),
        "python": platform.python_version(),
    }
    return machine | {name: versions.get(name) for name in RECORDED_PACKAGES}


def run_benchmark(options: argparse.Namespace) -> Iterator[Result]:
    libraries = [*implementations.KERNEL_LIBRARIES, implementations.LIBLINEAR]
    if options.accelerator:
        libraries = implementations.ACCELERATOR_LIBRARIES
    with (
        tempfile.TemporaryDirectory() as directory,
        shelve.open(str(options.library_cache or Path(directory, "timings"))) as library_cache,
    ):
        runner = Runner(
            jaxsvm_implementations=list_jaxsvm_implementations(options, Path(directory)),
            libraries=[] if options.no_libraries else libraries,
            temporary_directory=Path(directory),
            library_cache=library_cache,
            fit_count=options.fits,
            library_fit_count=options.library_fits,
            repeat_count=options.repeats,
            timeout=options.timeout,
        )
        for name, group, workload in iterate_workloads(options):
            data = workload.load_data(options.data)
            result = build_result(workload.task, runner.run_workload(workload, data))
            description = describe_workload(workload.task, data)
            yield {"name": name, "group": group, "description": description} | result


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(arguments)
    results: list[Result] = []
    if options.from_json:
        document = json.loads(options.from_json.read_text("utf-8"))
    else:
        document = {"environment": describe_environment(), "results": run_benchmark(options)}
    print(report.format_results_header(), flush=True)
    for result in document["results"]:
        results.append(result)
        print(*report.format_result(result), sep="\n", flush=True)
        if options.json:
            options.json.write_text(json.dumps(document | {"results": results}, indent=1), "utf-8")
    print(*report.format_summary(results), sep="\n")
    if options.chart:
        # Matplotlib is only required for the chart.
        from benchmarking.chart import save_chart

        save_chart(results, options.chart)
    return int(not all(result["correct"] for result in results))


if __name__ == "__main__":
    sys.exit(main())
