"""A stored pair as the model will see it, for people and for programs."""

import math
from typing import Any

import numpy as np

from cfe_core.data.store import Store


def pair_record(store: Store, index: int) -> dict[str, Any]:
    """Both sides as ids and as the text that those decode to, with any scores; fit for JSON."""
    source, target = store.source[index].tolist(), store.target[index].tolist()
    if store.kind == "text":
        return {"text": store.vocabulary.target.text(target), "ids": target}
    record: dict[str, Any] = {
        "source": store.vocabulary.source.text(source),
        "target": store.vocabulary.target.text(target),
        "source_ids": source,
        "target_ids": target,
    }
    if store.documents is not None:
        record["document"] = int(store.documents.searchsorted(index, "right")) - 1
    if (scores := store.scores) is not None:
        span = store.target.span(index)
        starts = np.ones(len(target), bool) if scores.starts is None else scores.starts[span]
        record["teacher_nll"] = [nll if math.isfinite(nll) else None for nll in scores.nll[span].tolist()]
        record["groups"] = (starts.cumsum() - 1).tolist()
    return record


def pair_text(store: Store, index: int) -> str:
    """A line of tokens for each side, and one of the teacher's groups with their NLL."""
    record = pair_record(store, index)
    if store.kind == "text":
        return _visible(f"text     {' '.join(store.vocabulary.target.tokens(record['ids']))}")
    target = store.vocabulary.target.tokens(record["target_ids"])
    lines = [
        f"source   {' '.join(store.vocabulary.source.tokens(record['source_ids']))}",
        f"target   {' '.join(target)}",
    ]
    if store.scores is not None:
        groups: dict[int, tuple[str, float]] = {}
        for token, nll, group in zip(target, record["teacher_nll"], record["groups"], strict=True):
            if nll is not None:
                tokens, total = groups.get(group, ("", 0.0))
                groups[group] = f"{tokens}{token} ", total + nll
        lines.append("teacher  " + " ".join(f"[{tokens}{total:.1f}]" for tokens, total in groups.values()))
    return "\n".join(map(_visible, lines))


def _visible(line: str) -> str:
    """Crawled text holds characters that a terminal would obey."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
