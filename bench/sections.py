"""Which results each marked place of docs/benchmarks.md shows."""

import re
from typing import NamedTuple


class Section(NamedTuple):
    cases: str  # a pattern for the beginnings of their names
    plot: str | None = None  # what it shows
    counted: str | None = None  # by a sweep's first number. A sweep has a plot in the place of tables


def _sweep(name: str, counted: str) -> Section:
    return Section(rf"sweep_{name}\[", f"Time and peak memory against the {counted}", counted)


SECTIONS = {
    "step": Section(r"cfe_step\[", "The time of a CFE training step, beside stock and the floor"),
    "train": Section(r"train_command\["),
    "e3": Section(r"e3_step\["),
    "losses": Section(r"(linear_cross_entropy|cfe_loss)\["),
    "workspace": Section(r"workspace\["),
    "attention": Section(r"attention\["),
    "packing": Section(r"pack\["),
    "score": Section(r"score\["),
    "prepare": Section(r"prepare\["),
    "trainers": Section(r"(seq2seq|sft)_trainer\["),
    "start": Section(r"start\["),
    "translate": Section(r"translate\["),
    "evaluate": Section(r"evaluate\["),
    "runs": Section(r"(validate|save|resume)\["),
    "sweep-tokens": _sweep("tokens", "tokens"),
    "sweep-vocabulary": _sweep("vocabulary", "vocabulary"),
    "sweep-width": _sweep("width", "width"),
    "sweep-ignored": _sweep("ignored", "% of the rows ignored"),
    "sweep-closed": _sweep("closed", "% of the hinges closed"),
    "sweep-segments": _sweep("segments", "tokens in a segment"),
    "sweep-sentences": _sweep("sentences", "tokens"),
}
# A peer's settings share a column, which has the best of them.
FAMILIES = {
    "compiled assembly": "best assembly",
    "compiled": "compiled",
    r"F\.linear_cross_entropy": "F.linear_cross_entropy",
    "Liger": "Liger",
    "SDPA (bucketed|looped)": "SDPA, bucketed or looped",
    "cuDNN": "cuDNN",
    "flash-attn|FlashAttention 2": "FlashAttention 2",
    "FlexAttention": "FlexAttention",
    "stock, file order": "stock, file order",
    "stock, length-sorted": "stock, length-sorted",
}


def family_of(name: str) -> str:
    return next((title for pattern, title in FAMILIES.items() if re.match(pattern, name)), name)


def by_family(figures: dict[str, float]) -> dict[str, float]:
    best: dict[str, float] = {}
    for name, value in figures.items():
        family = family_of(name)
        best[family] = min(value, best.get(family, value))
    return best


def short_names(names: list[str]) -> list[str]:
    """Without the benchmark's name, where all have the same."""
    parts = [name.removesuffix("]").split("[", 1) for name in names]
    alike = len({x[0] for x in parts}) == 1
    return [x[-1] if alike else " ".join(x) for x in parts]
