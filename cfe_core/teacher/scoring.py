"""Adding a teacher's NLL to a token store."""

from collections.abc import Iterator

import numpy as np

from cfe_core.data.scores import Scores
from cfe_core.data.store import Store
from cfe_core.progress import progress
from cfe_core.teacher.alignment import align
from cfe_core.teacher.language_model import Teacher

WINDOW = 32_768  # sentences tokenized and sorted by length at a time


def score(store: Store, teacher: Teacher) -> Store:
    """Score every target, save the scores in the store, and return the store with them."""
    store.require_pairs("`cfe score`")
    _check_lengths(store, teacher)
    # What comes before the text, such as a language tag, stays at +inf: out of the hinge.
    nll = np.full(len(store.target.tokens), np.inf, np.float32)
    starts = np.ones(len(nll), bool)
    teacher_pieces = teacher.splitter.tokenizer.get_vocab()
    side = store.vocabulary.target

    with progress("score", total=len(store)) as bar:
        for pairs, texts in _windows(store):
            rows = teacher.encode(texts)
            for batch in teacher.nll(rows):
                for index, teacher_nll in batch.items():
                    pair, text = pairs[index], texts[index]
                    if not np.isfinite(teacher_nll).all():
                        raise ValueError(f"{teacher.name} overflows on pair {pair + 1}: try --dtype float32")
                    whole = store.target.span(pair)
                    scored = slice(whole.start + len(side.prefix), whole.stop)
                    pieces = side.tokens(store.target.tokens[scored][:-1].tolist())
                    if [teacher_pieces.get(piece) for piece in pieces] == rows[index][:-1]:
                        nll[scored] = teacher_nll
                    else:
                        spans = [*side.splitter.spans([text])[0], (len(text), len(text) + 1)]
                        nll[scored], starts[scored] = align(
                            text, spans, teacher.spans([text])[0], teacher_nll
                        )
                bar.advance(len(batch), tokens=sum(map(len, batch.values())))
    return store.add_scores(Scores(teacher.name, nll, None if starts.all() else starts))


def _windows(store: Store) -> Iterator[tuple[range, list[str]]]:
    for first in range(0, len(store), WINDOW):
        pairs = range(first, min(first + WINDOW, len(store)))
        yield pairs, [store.text(pair) for pair in pairs]


def _check_lengths(store: Store, teacher: Teacher) -> None:
    """Refuse now what would otherwise stop the job hours from now."""
    if teacher.max_length is None:
        return
    for pairs, texts in _windows(store):
        for pair, text in zip(pairs, texts, strict=True):
            # Only a long text is worth tokenizing twice: hardly a token is shorter than a byte.
            if 2 * len(text.encode()) < teacher.max_length:
                continue
            if (length := len(teacher.encode([text])[0])) > teacher.max_length:
                raise ValueError(
                    f"pair {pair + 1} is {length} tokens to {teacher.name}, which reads "
                    f"{teacher.max_length}: prepare the data with a lower --max-length"
                )
