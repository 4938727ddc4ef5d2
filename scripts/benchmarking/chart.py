"""Plot each workload's time ratios as a bar chart."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarking.results import FASTEST_LIBRARY, Result

BARS = {
    "warm": ("Warm fit", "#0072B2"),
    "cold": ("First fit, with compilation", "#E69F00"),
    "predict": ("Prediction", "#999999"),
}
BAR_HEIGHT = 0.27
TICKS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)


def save_chart(results: list[Result], path: Path) -> None:
    """Plot against the fastest library or, without libraries, the first variant or baseline."""
    names = [name for result in results for name in result["ratios"]]
    if not names:
        raise SystemExit("--chart needs results with a library, a baseline or a variant.")
    name = FASTEST_LIBRARY if FASTEST_LIBRARY in names else names[0]
    ratios = {
        result["name"]: result["ratios"][name] for result in results if name in result["ratios"]
    }
    figure = Figure((7, 1.5 + 0.35 * len(ratios)), layout="constrained")
    axes, positions = figure.subplots(), np.arange(len(ratios))
    for offset, (field, (label, colour)) in enumerate(BARS.items(), -1):
        widths = [workload_ratios[field] - 1 for workload_ratios in ratios.values()]
        axes.barh(positions + BAR_HEIGHT * offset, widths, BAR_HEIGHT, 1, color=colour, label=label)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel=f"Speed-up of jaxsvm over {name}")
    low, high = axes.get_xlim()
    axes.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
    axes.minorticks_off()
    axes.set_xlim(min(low, 0.5), max(high, 2))
    axes.set_yticks(positions, list(ratios))
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(BARS))
    figure.savefig(path, dpi=100)
