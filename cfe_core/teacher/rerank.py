"""The CFE paper's ReRank: of a beam's translations, the one that an LLM finds the most fluent."""

import sys
from collections.abc import Sequence

from cfe_core.data.parts import is_blank
from cfe_core.teacher.language_model import Teacher


def rerank(teacher: Teacher, candidates: Sequence[Sequence[str]]) -> list[str]:
    """Of each line's candidates, the one with the lowest mean NLL; of equals, the earliest.

    One without text wins only if no other has any. Where one is too long for the LLM, the beam's order holds.
    """
    if any(isinstance(texts, str) for texts in candidates):
        raise ValueError("expected a list of candidates for each line, got a string: pass [[text, ...], ...]")
    choices = [list(dict.fromkeys(x for x in texts if not is_blank(x))) or [""] for texts in candidates]
    too_long = [texts for texts in choices if len(texts) > 1 and not _fit(teacher, texts)]
    for texts in too_long:
        del texts[1:]
    if too_long:
        print(f"{len(too_long):,} lines are too long for {teacher.name} to rerank", file=sys.stderr)
    rivals = [text for texts in choices if len(texts) > 1 for text in texts]
    nll = dict(zip(rivals, teacher.mean_nll(rivals), strict=True)) if rivals else {}
    return [min(texts, key=nll.__getitem__) if len(texts) > 1 else texts[0] for texts in choices]


def _fit(teacher: Teacher, texts: Sequence[str]) -> bool:
    return teacher.max_length is None or max(map(len, teacher.encode(texts))) <= teacher.max_length
