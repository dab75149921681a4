"""Turns the JSON of `pytest --benchmark --results=PATH` into Markdown tables and SVG charts."""

import argparse
import json
from pathlib import Path

from .harness.tables import render
from .harness.targets import by_group, ratio

CHARTS = {
    "models": ["models, plain", "models, traced"],
    "kernels": ["matmul", "bias_add", "broadcast_mul", "cross-entropy"],
    "steps": ["steps, plain", "steps, traced"],
}
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7"]


def draw(groups, machine, path):
    """One bar per case, from the line where hotgrad is level with the fastest peer."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

    # Text stays text and ids are fixed, so that the file is small and diffs are quiet.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hotgrad", "font.size": 9})
    cases = [row["case"] for rows in groups.values() for row in rows]
    figure = Figure(figsize=(7.5, 1.2 + 0.22 * len(cases)), layout="constrained")
    axes, start = figure.subplots(), 0
    for (group, rows), colour in zip(groups.items(), COLOURS, strict=False):
        ratios = [ratio(row) for row in rows]
        places = range(start, start + len(rows))
        bars = axes.barh(places, [r - 1 for r in ratios], left=1, color=colour, label=group)
        axes.bar_label(bars, [f"{r:.2f}x" for r in ratios], padding=3)
        start += len(rows)
    axes.use_sticky_edges = False
    axes.set_xscale("log", base=2)
    axes.xaxis.set(
        major_locator=LogLocator(base=2),
        minor_locator=NullLocator(),
        major_formatter=FuncFormatter(lambda value, _: f"{value:g}x"),
    )
    axes.set_yticks(range(len(cases)), cases)
    axes.margins(x=0.12, y=0.02)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"The fastest peer's time over hotgrad's ({machine})")
    figure.legend(loc="outside upper center", ncols=len(groups), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--charts", type=Path, metavar="FOLDER", help="where to write the charts")
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    print(render(results, markdown=True))
    if options.charts:
        options.charts.mkdir(parents=True, exist_ok=True)
        raced = by_group(row for row in results["races"] if row["peers"])
        machine = f"{results['processor']}, {results['cores']} cores"
        for name, wanted in CHARTS.items():
            if groups := {group: raced[group] for group in wanted if group in raced}:
                draw(groups, machine, options.charts / f"{name}.svg")


if __name__ == "__main__":
    main()
