"""From a stream of entries to the chunks of ids that pass the filter."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

from cfe_core.data.entries import Entry, chunks
from cfe_core.data.filtering import Drops, Filter
from cfe_core.data.lexicon import Lexicon
from cfe_core.data.sentences import Sentences
from cfe_core.data.store import Chunk
from cfe_core.data.vocabulary import Side

_AHEAD = 2  # chunks that are being tokenized while the next is read


def tokenized(
    entries: Iterable[Entry], sides: Sequence[Side], keep: Filter, stack: ExitStack
) -> Iterator[tuple[list[Entry], list[Sentences]]]:
    """Each side has a thread, so that reading goes on while the tokenizer works on all the cores."""
    workers = [(stack.enter_context(ThreadPoolExecutor(1)), Lexicon(side.splitter)) for side in sides]
    pending: deque[tuple[list[Entry], list[Future[Sentences]]]] = deque()

    def oldest() -> tuple[list[Entry], list[Sentences]]:
        chunk, futures = pending.popleft()
        return chunk, [future.result() for future in futures]

    longest = keep.most_characters(len(sides))
    for chunk in chunks(entries):
        futures = []
        for side, (thread, lexicon) in enumerate(workers):
            texts = [entry[0][side] for entry in chunk]
            # Spaces alone are as empty as nothing, though some tokenizers have ids for them.
            texts = ["" if len(text) > longest or text.isspace() else text for text in texts]
            futures.append(thread.submit(lexicon.ids, texts))
        pending.append((chunk, futures))
        if len(pending) > _AHEAD:
            yield oldest()
    while pending:
        yield oldest()


def kept(
    chunked: Iterable[tuple[list[Entry], list[Sentences]]],
    sides: Sequence[Side],
    keep: Filter,
    drops: Drops,
) -> Iterator[tuple[int, Chunk]]:
    """How many entries each chunk had, and those that pass."""
    total = document = 0  # that of the last pair that was kept
    for entries, ids in chunked:
        texts, files, lines, numbers = zip(*entries, strict=True)
        lengths = np.stack([x.lengths for x in ids])
        for side, place in np.argwhere(lengths == 0):
            if (size := len(texts[place][side])) > keep.most_characters(len(sides)):
                lengths[side, place] = size  # it was not tokenized
        objections = keep.objections(lengths, [side.framing for side in sides])
        if len(places := drops.apply(objections, files, lines)) < len(entries):
            ids, texts = [x.take(places) for x in ids], tuple(texts[place] for place in places)
        framed = [x.framed(side.prefix, side.suffix) for x, side in zip(ids, sides, strict=True)]
        documents = np.append(document, np.array(numbers)[places])
        total, document = total + len(places), documents[-1]
        source = framed[0] if len(sides) == 2 else Sentences.of([])
        yield len(entries), Chunk(source, framed[-1], [x[-1] for x in texts], np.diff(documents) != 0)
    if total == 0:
        raise ValueError(f"no {'pair' if len(sides) == 2 else 'text'} is left: {'; '.join(drops.reasons())}")
