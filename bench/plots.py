"""The docs' plots. Each has a row of panels for each piece of hardware."""

import re
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from bench.result_file import FLOOR, PEAK, TIMES
from bench.sections import by_family, short_names

COLOURS = {"ours": "#1b6ca8", FLOOR: "#9a9a9a", PEAK: "#cfcfcf"}
PEERS = ("#d9822b", "#3f9b6b", "#a8548f", "#c2453d", "#7a6a3a", "#5a5fb0", "#2aa5b0")


def draw(file: Path, kind: str, shown: dict[str, dict[str, dict]], stamp: str) -> None:
    """`shown` has each hardware's cases. `stamp` goes in the file, to tell what it was drawn from."""
    if kind == "bars":
        heights = [1 + 0.2 * sum(len(_times(x)[1]) + 1 for x in cases.values()) for cases in shown.values()]
    else:
        heights = [3.4] * len(shown)
    figure = Figure((9, sum(heights)), layout="constrained")
    rows = figure.subfigures(len(shown), 1, squeeze=False, height_ratios=heights)[:, 0]
    for row, (hardware, cases) in zip(rows, shown.items(), strict=True):
        row.suptitle(hardware, parse_math=False)
        if kind == "bars":
            _bars(row.subplots(), cases)
        else:
            _curves(row.subplots(1, 2), kind, cases)
        for axes in row.axes:
            axes.spines[["top", "right"]].set_visible(False)
    file.parent.mkdir(exist_ok=True)
    figure.savefig(file, dpi=100, metadata={"Comment": stamp, "Software": None})


def _times(case: dict) -> tuple[str, dict[str, float]]:
    unit = next(unit for unit in case["figures"] if unit in TIMES)
    return unit, by_family(case["figures"][unit])


def _bars(axes: Axes, cases: dict[str, dict]) -> None:
    places, names, place = [], [], 0
    for title, case in zip(short_names(list(cases)), cases.values(), strict=True):
        unit, figures = _times(case)
        axes.text(0, place, f" {title}", va="center", fontweight="bold", fontsize=9, parse_math=False)
        own = range(place + 1, place + 1 + len(figures))
        ratios = [value / figures["ours"] for value in figures.values()]
        bars = axes.barh(own, ratios, color=[COLOURS.get(name, PEERS[0]) for name in figures])
        labels = [f"{figures['ours']:,.0f} {unit}", *(f"{ratio:.2f}×" for ratio in ratios[1:])]
        axes.bar_label(bars, labels, padding=3, fontsize=9)
        places, names, place = [*places, *own], [*names, *figures], own.stop
    axes.set_yticks(places, names, fontsize=9, parse_math=False)
    axes.set(xlabel="time over ours; less is better", ylim=(place - 0.4, -0.7))
    axes.margins(x=0.1)


def _curves(panels: list[Axes], counted: str, cases: dict[str, dict]) -> None:
    points = sorted(
        ((int(re.search(r"\[(\d+)", x)[1]), case) for x, case in cases.items()), key=lambda x: x[0]
    )
    colours = dict(COLOURS)
    for axes, (unit, title) in zip(panels, (("ms", "time"), ("MiB", "peak memory")), strict=True):
        figures = [(size, by_family(case["figures"].get(unit, {}))) for size, case in points]
        for name in dict.fromkeys(name for _, x in figures for name in x):
            colour = colours.setdefault(name, PEERS[(len(colours) - len(COLOURS)) % len(PEERS)])
            curve = zip(*((size, x[name]) for size, x in figures if name in x), strict=True)
            axes.plot(*curve, "--" if name == FLOOR else "o-", color=colour, label=name, markersize=3)
        axes.set(xlabel=counted, ylabel=f"{title}, {unit}")
        if counted.startswith("%"):
            axes.set_ylim(bottom=0)
        else:
            axes.set(xscale="log", yscale="log")
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
            axes.xaxis.set_minor_locator(NullLocator())
    panels[0].legend(fontsize=8, frameon=False)
