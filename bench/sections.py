"""Which results each marked place of docs/benchmarks.md shows."""

import re
from typing import NamedTuple


class Section(NamedTuple):
    cases: str  # a pattern for the beginnings of their names
    plot: str | None = None  # "bars", or what a sweep's first number counts


SECTIONS = {
    "step": Section(r"cfe_step\[", "bars"),
    "train": Section(r"train_command\["),
    "e3": Section(r"e3_step\[", "bars"),
    "losses": Section(r"(linear_cross_entropy|cfe_loss)\["),
    "workspace": Section(r"workspace\["),
    "attention": Section(r"attention\["),
    "packing": Section(r"pack\["),
    "score": Section(r"score\[", "bars"),
    "prepare": Section(r"prepare\["),
    "trainers": Section(r"(seq2seq|sft)_trainer\[", "bars"),
    "start": Section(r"start\["),
    "translate": Section(r"translate\["),
    "evaluate": Section(r"evaluate\["),
    "runs": Section(r"(validate|save|resume)\["),
    "sweep-tokens": Section(r"sweep_tokens\[", "tokens"),
    "sweep-vocabulary": Section(r"sweep_vocabulary\[", "vocabulary"),
    "sweep-width": Section(r"sweep_width\[", "width"),
    "sweep-ignored": Section(r"sweep_ignored\[", "% of the rows ignored"),
    "sweep-closed": Section(r"sweep_closed\[", "% of the hinges closed"),
    "sweep-segments": Section(r"sweep_segments\[", "tokens in a segment"),
    "sweep-sentences": Section(r"sweep_sentences\[", "tokens"),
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


def by_family(figures: dict[str, float]) -> dict[str, float]:
    best: dict[str, float] = {}
    for name, value in figures.items():
        family = next((title for pattern, title in FAMILIES.items() if re.match(pattern, name)), name)
        best[family] = min(value, best.get(family, value))
    return best


def short_names(names: list[str]) -> list[str]:
    """Without the benchmark's name, where all have the same."""
    parts = [name.removesuffix("]").split("[", 1) for name in names]
    alike = len({x[0] for x in parts}) == 1
    return [x[-1] if alike else " ".join(x) for x in parts]
