"""`python -m benchmarks.chart RESULTS PICTURE`: the comparison as bars, with each one's range. Needs matplotlib."""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {
    "commands": "/bin/true per second",
    "functions": "no-op functions per second",
    "chain": "ms per dependency hop",
}


def draw(results: dict[str, dict[str, list[float]]], picture: str) -> None:
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    for axes, (workload, title) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        runs = {name.strip("`"): figures[workload] for name, figures in results.items() if workload in figures}
        for name, values in runs.items():
            middle = statistics.median(values)
            colour = "#1f6feb" if name.startswith("Pilot") else "#d0d7de" if name == "bare" else "#8c959f"
            axes.barh(name, middle, xerr=[[middle - min(values)], [max(values) - middle]], color=colour)
            axes.annotate(f" {middle:,.{1 if middle < 100 else 0}f}", (max(values), name), va="center")
        axes.set(title=title, xticks=[], xlim=(0, 1.25 * max(map(max, runs.values()))))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
