"""Runs' curves side by side. No window is opened: the figure is made without pyplot."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from PIL import Image

from cfe_core.evaluate.logs import Group
from cfe_core.evaluate.tables import printable

# A log line's key, and its panel's title.
PANELS = {
    "valid_loss": "Validation loss",
    "valid_accuracy": "Validation accuracy",
    "valid_bleu": "Validation BLEU",
    "loss": "Training loss, total",
    "mle": "Translation loss",
    "fluency_nll": "Second pass's NLL",
    "hinge": "Hinge loss",
    "open_share": "Share of open hinges",
    "gold_share": "Share of gold inputs",
    "tokens_per_second": "Target tokens a second",
}
_CAPTION = "Line: the mean over seeds. Band: their range. Thin line: a seed that ran longer."
_SHARES = ("valid_accuracy", "open_share", "gold_share")
# Okabe and Ito's, which colour-blind readers can tell apart, without its yellow.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#000000", "#cc79a7", "#e69f00", "#56b4e9")
_DASHES = ("-", "--", ":", "-.")
_MARKERS = "osD^vPX"
# How many panels each row has, by their number.
_ROWS = [(), (1,), (2,), (3,), (2, 2), (3, 2), (3, 3), (3, 4), (3, 3, 2), (3, 3, 3), (3, 4, 3)]
_STYLE: list[Any] = [
    "default",  # whatever the user's own settings, such as TeX for all text
    {
        "text.parse_math": False,  # a $ in a run's name is a $
        "font.size": 10,
        "axes.titlelocation": "left",
        "axes.titleweight": "bold",
        "axes.titlesize": 11,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.formatter.useoffset": False,
        "grid.color": "#e8e8e8",
        "axes.axisbelow": True,
        "lines.markersize": 4,
        "legend.frameon": False,
        "legend.fontsize": 11,
    },
]


def plot(groups: Sequence[Group], file: str | Path) -> None:
    """Writes the figure, in the format of the file's suffix: .png, .pdf, .svg and so on."""
    with style.context(_STYLE):
        drawn = figure(groups)
        if Path(file).suffix != ".png":
            drawn.savefig(file)
            return
        drawn.savefig(pixels := io.BytesIO(), format="png", dpi=120)
    # With a palette it is a third of the size.
    Image.open(pixels).convert("RGB").quantize().save(file, optimize=True)


def figure(groups: Sequence[Group]) -> Figure:
    """A panel for each quantity that any run has logged, and a look for each group."""
    keys = _panels(groups)
    rows, labels = _ROWS[len(keys)], [_label(group) for group in groups]
    looks = [_look(number) for number in range(len(groups))]
    last_step = max(log.steps for group in groups for log in group.logs)
    entries = [0.7 + 0.095 * len(label) for label in labels]  # the legend's, in inches
    width = max(min(4 * max(rows), 12), *entries)
    in_a_line = len(groups) if sum(entries) <= width else int(width / max(entries))
    height = 2.8 * len(rows) + 0.25 * math.ceil(len(groups) / in_a_line) + 0.3
    with style.context(_STYLE):
        drawn = Figure((width, height), layout="constrained")
        strips = drawn.subfigures(len(rows), squeeze=False)[:, 0]
        panels = [
            x for strip, n in zip(strips, rows, strict=True) for x in strip.subplots(1, n, squeeze=False)[0]
        ]
        for axes, key in zip(panels, keys, strict=True):
            for number, (group, look) in enumerate(zip(groups, looks, strict=True)):
                if curves := [log.curves[key] for log in group.logs if key in log.curves]:
                    _draw(axes, curves, look, (number + 0.5) / len(groups))
            _annotate(axes, key, last_step)
        # Older matplotlib drops a label that starts with an underscore, so they are put in afterwards.
        handles = [Line2D([], [], linewidth=2, markersize=6, **look) for look in looks]
        legend = drawn.legend(handles, ["run"] * len(groups), loc="outside upper center", ncols=in_a_line)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)
        if any(len(group.logs) > 1 for group in groups):
            drawn.supxlabel(_CAPTION, size=9, color="#555555")
    return drawn


def _panels(groups: Sequence[Group]) -> list[str]:
    logs = [log.curves for group in groups for log in group.logs]
    keys = [key for key in PANELS if any(key in curves for curves in logs)]
    if not keys:
        raise ValueError("there is nothing to plot: no run has logged a step yet")
    if "mle" in keys and all(np.array_equal(x["mle"], x.get("loss", ())) for x in logs if "mle" in x):
        keys.remove("mle")  # it would repeat the total
    return keys


def _label(group: Group) -> str:
    return printable(group.name) + (f" ({len(group.logs)} seeds)" if len(group.logs) > 1 else "")


def _look(number: int) -> dict[str, Any]:
    lap, place = divmod(number, len(_COLOURS))
    marker = _MARKERS[(place + lap // len(_DASHES)) % len(_MARKERS)]
    return {"color": _COLOURS[place], "linestyle": _DASHES[lap % len(_DASHES)], "marker": marker}


def _draw(axes: Axes, curves: list[np.ndarray], look: dict[str, Any], phase: float) -> None:
    """The seeds' mean and range over the steps that all have reached, and each seed alone beyond them."""
    steps = min(curves, key=lambda curve: curve[0, -1])[0]
    steps = steps[steps >= max(curve[0, 0] for curve in curves)]
    values = np.array([np.interp(steps, *curve) for curve in curves])
    # Groups take turns with their markers, so that a curve still shows where another lies on it.
    every = 1 if len(steps) <= 12 else len(steps) // 4
    axes.plot(steps, values.mean(axis=0), markevery=(int(phase * every), every), **look)
    if len(curves) > 1:
        axes.fill_between(
            steps, values.min(axis=0), values.max(axis=0), color=look["color"], alpha=0.16, lw=0
        )
    for curve in curves:
        shared = np.searchsorted(curve[0], steps[-1], side="right") if len(steps) else 0
        if shared < curve.shape[1]:
            axes.plot(*curve[:, max(shared - 1, 0) :], linewidth=0.7, markevery=[-1], **look)


def _annotate(axes: Axes, key: str, last_step: int) -> None:
    axes.set(title=PANELS[key], xlabel="step", xlim=(0, max(last_step, 1) * 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if key in _SHARES:
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:z.5g}%")
    if key == "tokens_per_second":
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
