"""Carrying scores from one tokenization of a text to another.

Two tokenizers agree on the probability of a stretch of text only if both end a token at each of its ends.
The shortest such stretches are the hinge's groups.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from cfe_core.data.splitting import Span


def align(
    text: str, student: Sequence[Span], teacher: Sequence[Span], teacher_nll: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each student token, an equal share of its group's NLL, and whether it opens the group."""
    student_cuts, teacher_cuts = _cuts(text, student), _cuts(text, teacher)
    agreed = [position for position in student_cuts if position in teacher_cuts]
    student_starts = np.array([0, *(student_cuts[position] for position in agreed)])
    teacher_starts = np.array([0, *(teacher_cuts[position] for position in agreed)])
    sizes = np.diff(student_starts, append=len(student))
    starts = np.zeros(len(student), bool)
    starts[student_starts] = True
    return np.repeat(np.add.reduceat(teacher_nll, teacher_starts) / sizes, sizes), starts


def _cuts(text: str, spans: Sequence[Span]) -> dict[int, int]:
    """The positions in `text` that lie between two tokens, each with the number of tokens before it."""
    cuts, reached = {}, 0
    for count, ((start, end), (next_start, _)) in enumerate(pairwise(spans), start=1):
        # A token with an empty span (a bare "▁", a character's first bytes) goes with the next one, and
        # tokens that share a character (byte fallback, a ligature under NFKC) stay together.
        if start == end or end <= reached or next_start < end:
            continue
        # What normalisation swallowed, such as a combining accent, ends this token; spaces open the next.
        reached = end + len(text[end:next_start].rstrip())
        cuts[reached] = count
    return cuts
