"""The docs' plots. Each has a row of panels for each piece of hardware."""

import re
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from bench.result_file import FLOOR, PEAK
from bench.sections import by_family

COLOURS = {"ours": "#1b6ca8", FLOOR: "#9a9a9a", PEAK: "#cfcfcf"}
PEERS = ("#d9822b", "#3f9b6b", "#a8548f", "#c2453d", "#7a6a3a", "#5a5fb0", "#2aa5b0")
FAINT = "#5f6670"
# The step's plot stands alone in the README, so it has plain words and fewer contenders than its table.
BARS = {
    "ours": ("cfe-core", COLOURS["ours"]),
    "best assembly": ("compiled public parts", "#e8b177"),
    "stock": ("stock transformers", PEERS[0]),
    "stock, one pass without CFE": ("stock, without CFE", "#a9afb7"),
    FLOOR: ("CFE's products alone", "#d5d8dc"),
}
BATCHES = {"no padding": "No padding", "random": "Random batches"}


def draw(file: Path, counted: str | None, shown: dict[str, dict[str, dict]], stamp: str) -> None:
    """A sweep of what is `counted`, or else the step. `shown` has each hardware's cases. `stamp` goes in the
    file, to tell what it was drawn from."""
    figure = Figure((9, 3.4 * len(shown)), layout="constrained")
    rows = figure.subfigures(len(shown), 1, squeeze=False)[:, 0]
    for row, (hardware, cases) in zip(rows, shown.items(), strict=True):
        if counted:
            row.suptitle(hardware, fontsize=10, color=FAINT, parse_math=False)
            _curves(row.subplots(1, 2), counted, cases)
        else:
            _step(row, hardware, cases)
    file.parent.mkdir(exist_ok=True)
    figure.savefig(file, dpi=100 if counted else 180, metadata={"Comment": stamp, "Software": None})


def _step(row: SubFigure, hardware: str, cases: dict[str, dict]) -> None:
    head, body = row.subfigures(2, 1, height_ratios=(1, 3.3))
    head.text(0.01, 0.62, "Time of a CFE training step, Transformer base", fontsize=14, fontweight="bold")
    head.text(0.01, 0.28, f"{hardware}. Shorter is faster.", fontsize=11, color=FAINT, parse_math=False)
    times = {name: by_family(case["figures"]["ms"]) for name, case in cases.items()}
    names = [name for name in BARS if any(name in figures for figures in times.values())]
    # One scale for all panels, with room for each one's title and labels.
    longest = [max(x.get(name, 0) for name in names) / x["ours"] for x in times.values()]
    widths = [max(x, 0.5 * max(longest)) + 0.1 * sum(longest) for x in longest]
    panels = body.subplots(1, len(cases), sharey=True, squeeze=False, width_ratios=widths)[0]
    for axes, width, (case, figures) in zip(panels, widths, times.items(), strict=True):
        batches, tokens, precision = re.search(r"\[(.+)-(\d+)-(.+)\]", case).groups()
        other_type = "" if hardware.endswith(f" {precision}") else f"\n{precision}"
        title = f"{BATCHES[batches]}, {int(tokens):,} tokens{other_type}"
        axes.set_title(title, loc="left", fontsize=11 if len(cases) < 3 else 9, parse_math=False)
        ours = figures["ours"]
        for name in (name for name in names if name in figures):
            label, style = f"{figures[name] / ours:.2f}×", {}
            if name == "ours":
                label = f"{ours / 1e3:.1f} s" if ours >= 1e3 else f"{ours:.3g} ms"
                style = {"fontweight": "bold", "color": COLOURS["ours"]}
            bar = axes.barh(names.index(name), figures[name] / ours, 0.7, color=BARS[name][1])
            axes.bar_label(bar, [label], padding=4, fontsize=11, **style)
        axes.set(xlim=(0, width), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.spines["left"].set_color(FAINT)
        axes.tick_params(left=False)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    panels[0].set_yticks(range(len(names)), [BARS[name][0] for name in names], fontsize=11)
    panels[0].get_yticklabels()[0].set(fontweight="bold", color=COLOURS["ours"])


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
        axes.spines[["top", "right"]].set_visible(False)
        axes.set(xlabel=counted, ylabel=f"{title}, {unit}")
        if counted.startswith("%"):
            axes.set_ylim(bottom=0)
        else:
            axes.set(xscale="log", yscale="log")
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
            axes.xaxis.set_minor_locator(NullLocator())
    panels[0].legend(fontsize=8, frameon=False)
