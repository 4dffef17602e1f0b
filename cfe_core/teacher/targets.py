"""A teacher's NLL for sentences in the student's tokens."""

from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from cfe_core.data.splitting import Span, Splitter, composed
from cfe_core.teacher.alignment import align
from cfe_core.teacher.language_model import Teacher


class Target(NamedTuple):
    """A sentence, and the student's tokens for it: with no tag before them and no end token."""

    text: str  # composed
    ids: tuple[int, ...]

    def to_bytes(self) -> bytes:
        """Equal only for equal targets, also when several are joined."""
        text = self.text.encode()
        return text + array("i", (*self.ids, len(self.ids), len(text))).tobytes()


class Scored(NamedTuple):
    """For each of a target's tokens and then its end: a share of its group's NLL, and whether it opens it."""

    nll: np.ndarray
    starts: np.ndarray


def score_targets(
    targets: Sequence[Target], student: Splitter, teacher: Teacher, advance: Callable[..., None]
) -> list[Scored]:
    """`advance` is a progress bar's."""
    rows = teacher.encode([target.text for target in targets])
    scored: dict[int, Scored] = {}
    for batch in teacher.nll(rows):
        scored |= {index: Scored(nll, np.ones(len(nll), bool)) for index, nll in batch.items()}
        advance(len(batch), tokens=sum(map(len, batch.values())))

    ours, theirs = (cache(side.tokenizer.convert_ids_to_tokens) for side in (student, teacher.splitter))
    if unlike := [i for i, x in enumerate(rows) if [*map(ours, targets[i].ids)] != [*map(theirs, x[:-1])]]:
        texts = [targets[index].text for index in unlike]
        spans = _student_spans([targets[index] for index in unlike], student), teacher.spans(texts)
        for index, text, own, other in zip(unlike, texts, *spans, strict=True):
            end = len(text), len(text) + 1
            scored[index] = Scored(*align(text, [*own, end], other, scored[index].nll))
    return [scored[index] for index in range(len(targets))]


def spelling(ids: Sequence[int], student: Splitter) -> str:
    """The text that tokens stand for, as far as they kept it."""
    return composed(student.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))


def _student_spans(targets: Sequence[Target], student: Splitter) -> list[list[Span]]:
    usual = student.ids([target.text for target in targets])
    texts = [target.text for target, ids in zip(targets, usual, strict=True) if target.ids == tuple(ids)]
    spans = iter(student.spans(texts) if texts else ())
    return [
        next(spans) if target.ids == tuple(ids) else _spelt_spans(target, student)
        for target, ids in zip(targets, usual, strict=True)
    ]


def _spelt_spans(target: Target, student: Splitter) -> list[Span]:
    """For tokens that the tokenizer would not give for their own spelling, such as those around `<unk>`."""
    if spelling(target.ids, student) != target.text:
        raise ValueError(f"the student's tokenizer does not give the ids that stand for {target.text[:50]!r}")
    spans, reached = [], 0
    for count in range(1, len(target.ids) + 1):
        opening = spelling(target.ids[:count], student)
        # Within a character's bytes the spelling goes astray, and the token gets an empty span.
        end = max(len(opening), reached) if target.text.startswith(opening) else reached
        spans.append((reached, end))
        reached = end
    return spans
