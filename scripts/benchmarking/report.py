"""Format results as Markdown tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import geometric_mean
from typing import Any

from benchmarking.results import FASTEST_LIBRARY, TIME_FIELDS, Result
from benchmarking.runner import FIT_TIMEOUT_ERROR

TIME_TITLES = ("Warm", "Cold", "Cold, cached", "Predict")
RATIO_DEFINITION = "A ratio is the row's time over jaxsvm's: above 1x, jaxsvm is faster."


def format_row(cells: Iterable[Any]) -> str:
    texts = (
        "" if cell is None else f"{cell:.3g}" if isinstance(cell, float) else str(cell)
        for cell in cells
    )
    return f"| {' | '.join(texts)} |"


def format_header(*titles: str) -> str:
    return f"{format_row(titles)}\n{'|---' * len(titles)}|"


def format_results_header() -> str:
    columns = "Workload", "Implementation", *TIME_TITLES, "Peak GB", "KKT", "Agreement", "Status"
    return f"Times are in seconds. {RATIO_DEFINITION}\n\n{format_header(*columns)}"


def format_result(result: Result) -> Iterator[str]:
    """Yield one row for each copy of jaxsvm, and one for the fastest library."""
    names = {name: name for name in result["jaxsvm_implementations"]}
    if result["fastest_library"]:
        names[FASTEST_LIBRARY] = result["fastest_library"]
    for ratio_key, name in names.items():
        record, ratios = result["measurements"][name], result["ratios"].get(ratio_key)
        times = [record.get(field) for field in TIME_FIELDS]
        if ratios:
            subject = result["measurements"][result["jaxsvm_implementations"][0]]
            times = [
                f"{ratios[field] * subject[field]:.3g} ({ratios[field]:.2f}x)"
                for field in TIME_FIELDS
            ]
        agreement = None if record.get("agreement") is None else f"{record['agreement']:.2%}"
        status = {True: "correct", False: "INCORRECT", None: "unchecked"}[record.get("correct")]
        checks = (
            record.get("peak_gb"),
            record.get("violation"),
            agreement,
            record.get("error", status),
        )
        yield format_row([result["name"], name, *times, *checks])


def group_ratios(results: list[Result]) -> dict[tuple[str, str], dict[str, dict[str, float]]]:
    """Map (implementation, group) to ratios by workload. One-class and linear ones stay apart."""
    groups: dict[tuple[str, str], dict[str, dict[str, float]]] = defaultdict(dict)
    has_several_groups = len({result["group"] for result in results if result["is_in_means"]}) > 1
    for result in results:
        labels = [result["group"], *["all"] * has_several_groups]
        for label in labels if result["is_in_means"] else [f"{result['name']} (not in means)"]:
            for implementation, ratios in result["ratios"].items():
                groups[implementation, label][result["name"]] = ratios
    return dict(sorted(groups.items()))


def format_summary(results: list[Result]) -> Iterator[str]:
    """Yield the geometric means and extremes, the drawn workloads, and the failures."""
    yield "\nGeometric mean of the ratios, with the worst in parentheses.\n"
    yield format_header("Implementation", "Group", "Count", *TIME_TITLES, "Best warm")
    for (implementation, label), ratios in group_ratios(results).items():
        columns = [[(ratios[name][field], name) for name in ratios] for field in TIME_FIELDS]
        cells = [
            "{:.2f}x ({:.2f}x {})".format(
                geometric_mean(ratio for ratio, _ in column), *min(column)
            )
            for column in columns
        ]
        yield format_row(
            [implementation, label, len(ratios), *cells, "{:.2f}x {}".format(*max(columns[0]))]
        )
    yield ""
    for result in results:
        if result["group"] == "draw":
            yield f"- {result['name']}: {result['description']}"
    for result in results:
        for name, record in result["measurements"].items():
            if name in result["jaxsvm_implementations"] and not record.get("correct"):
                yield f"- **{name} failed or is incorrect on {result['name']}**."
            elif record.get("error") not in (None, FIT_TIMEOUT_ERROR):
                yield f"- {name} failed on {result['name']}: {record['error']}."
