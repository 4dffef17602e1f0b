"""From line-aligned text files to a token store."""

import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

from cfe_core.data.corpus import read_parallel
from cfe_core.data.store import SCORES, Kind, Pair, Store, own_entries
from cfe_core.data.vocabulary import Vocabulary
from cfe_core.progress import progress

CHUNK_PAIRS = 2048
VOCABULARY_PAIRS = 500_000  # a vocabulary is learnt from a sample of at most this many
LONGEST_SENTENCE = 1024  # tokens, unless the filter says otherwise
_PASSAGE = 1000  # characters; SentencePiece learns nothing from much longer lines


class _Entry(NamedTuple):
    sides: tuple[str, ...]  # a source and a target, or one plain text
    document: tuple[int, int] | None  # its file's number, and its own in that file


@dataclass(frozen=True)
class Filter:
    """Which pairs to keep. The defaults drop only what cannot be trained on.

    `max_length` counts every token that the model sees; the other two count those of the text alone.
    By default it is `LONGEST_SENTENCE` for pairs, and plain text has no limit.
    """

    min_length: int = 1
    max_length: int | None = None
    max_ratio: float | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.min_length <= (math.inf if self.max_length is None else self.max_length):
            raise ValueError(
                f"expected 1 <= min length <= max length, got {self.min_length}, {self.max_length}"
            )
        if self.max_ratio is not None and not self.max_ratio >= 1:
            raise ValueError(f"the largest length ratio must be at least 1, got {self.max_ratio}")

    def objection(self, texts: tuple[str, ...], pair: Pair, vocabulary: Vocabulary) -> str | None:
        """Why a pair, or a plain text, is dropped; or None."""
        source, target, paired = len(pair.source), len(pair.target), len(texts) == 2
        lengths = [target - vocabulary.target.framing, source - vocabulary.source.framing][: len(texts)]
        short, long = min(lengths), max(lengths)
        if short == 0 or not all(map(str.strip, texts)):
            return "with an empty side" if paired else "empty"
        if max(source, target) > (limit := self.max_length or (LONGEST_SENTENCE if paired else math.inf)):
            return f"over {limit} tokens"
        if short < self.min_length:
            return f"under {self.min_length} tokens"
        if self.max_ratio is not None and long > self.max_ratio * short:
            return f"with a length ratio over {self.max_ratio:g}"
        return None


TRAINABLE = Filter()


@dataclass(frozen=True)
class Prepared:
    store: Store
    dropped: Counter[str]  # pairs, by reason

    def __str__(self) -> str:
        return f"{self.store}\ndropped {_reasons(self.dropped)}" if self.dropped else str(self.store)


def prepare(
    sources: Sequence[str | Path],
    targets: Sequence[str | Path],
    out: str | Path,
    *,
    texts: Sequence[str | Path] = (),
    documents: Sequence[str | Path] = (),
    vocab_size: int | None = None,
    tokenizer: str | Path | None = None,
    source_lang: str | None = None,
    target_lang: str | None = None,
    keep: Filter = TRAINABLE,
    sample: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Prepared:
    """Tokenize the pairs of `sources[i]` and `targets[i]`, or else plain `texts`, into the store `out`.

    `documents[i]` names the document of each line of corpus `i`. `sample` draws that many pairs at random
    from all the files, before the filter. The order is kept.
    """
    corpora = _corpora(sources, targets, texts, documents)
    kind: Kind = "text" if texts else "pairs"
    if sample is not None and documents and not texts:
        raise ValueError("--sample would tear the documents apart: leave out either it or --documents")
    if keep.max_ratio is not None and texts:
        raise ValueError("--max-ratio compares the sides of a pair, and --text has one: leave it out")
    if (vocab_size is None) == (tokenizer is None):
        raise ValueError("give either --vocab-size, to learn a vocabulary, or --tokenizer, to use one")
    if sample is not None and sample < 1:
        raise ValueError(f"a sample needs at least one pair, got {sample}")
    _check_destination(Path(out), [Path(file) for files in corpora for file in files], overwrite)

    def everything() -> Iterator[_Entry]:
        return _read(corpora, kind, bool(documents))

    available = sum(1 for _ in everything())  # also finds a bad file before any slow work
    if available == 0:
        raise ValueError(f"there are no lines in {', '.join(map(str, sources or texts))}")
    count = min(available, sample or available)

    def chosen() -> Iterator[_Entry]:
        return _sample(everything(), count, available, seed)

    if vocab_size is not None:
        lines = (
            side for entry in _sample(chosen(), VOCABULARY_PAIRS, count, seed + 1) for side in entry.sides
        )
        if texts:
            lines = (text[at : at + _PASSAGE] for text in lines for at in range(0, len(text), _PASSAGE))
        vocabulary = Vocabulary.train(lines, vocab_size, source_lang, target_lang)
    else:
        vocabulary = Vocabulary.load(str(tokenizer), source_lang, target_lang)
    dropped: Counter[str] = Counter()
    chunks = _encode(chosen(), count, kind, vocabulary, keep, dropped)
    return Prepared(Store.write(out, vocabulary, chunks, kind), dropped)


def _corpora(
    sources: Sequence[str | Path],
    targets: Sequence[str | Path],
    texts: Sequence[str | Path],
    documents: Sequence[str | Path],
) -> list[tuple[str | Path, ...]]:
    """The files that are read side by side, the documents' names last."""
    if len(sources) != len(targets):
        raise ValueError(f"each source file needs a target file: got {len(sources)} and {len(targets)}")
    if bool(sources) == bool(texts):
        raise ValueError("give either --source and --target, or --text: one folder holds one kind of data")
    if documents and len(documents) != len(sources or texts):
        raise ValueError(
            f"give --documents once for each of {len(sources or texts)} corpora; got {len(documents)}"
        )
    return list(zip(*filter(None, (sources, targets, texts, documents)), strict=True))


def _read(corpora: list[tuple[str | Path, ...]], kind: Kind, in_documents: bool) -> Iterator[_Entry]:
    for corpus, rows in enumerate(map(read_parallel, corpora)):
        if not in_documents:
            yield from (_Entry(row, None) for row in rows)
            continue
        for number, (_, run) in enumerate(groupby(rows, key=lambda row: row[-1])):
            if kind == "text":
                yield _Entry(("\n".join(row[0] for row in run),), None)
            else:
                yield from (_Entry(row[:-1], (corpus, number)) for row in run)


def _check_destination(out: Path, inputs: list[Path], overwrite: bool) -> None:
    """Only a store is ever replaced, and one that took a teacher's hours only when asked."""
    if Path.cwd().is_relative_to(out.resolve()):
        raise ValueError(f"{out} holds the working directory: choose a folder of its own for --out")
    for file in inputs:
        if file.exists() and not file.is_file():
            raise ValueError(f"{file} is not a regular file, and the input is read more than once")
        if file.resolve().is_relative_to(out.resolve()):
            raise ValueError(f"{out} holds the input {file}: choose a folder of its own for --out")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if (own := own_entries(out)) is None:
        raise ValueError(f"{out} exists and is not prepared data: choose another --out")
    if others := sorted({entry.name for entry in out.iterdir()} - own):
        raise ValueError(
            f"{out} also holds {others[0]}, which would be lost: move it, or choose another --out"
        )
    if (out / SCORES).exists() and not overwrite:
        raise ValueError(f"{out} holds a teacher's scores: choose another --out, or give --overwrite")


def _sample(pairs: Iterable[_Entry], wanted: int, available: int, seed: int) -> Iterator[_Entry]:
    """A uniform sample, in order and in constant memory (Knuth's algorithm S)."""
    generator = random.Random(seed)
    for seen, pair in enumerate(pairs):
        if generator.random() * (available - seen) < wanted:
            wanted -= 1
            yield pair


def _encode(
    entries: Iterator[_Entry],
    count: int,
    kind: Kind,
    vocabulary: Vocabulary,
    keep: Filter,
    dropped: Counter[str],
) -> Iterator[list[Pair]]:
    document = None  # of the last pair that was kept
    with progress("prepare", total=count) as bar:
        while chunk := list(islice(entries, CHUNK_PAIRS)):
            sources, targets = ([entry.sides[side] for entry in chunk] for side in (0, -1))
            source_ids = vocabulary.source.encode(sources) if kind == "pairs" else [[] for _ in chunk]
            kept = []
            for entry, *ids in zip(chunk, source_ids, vocabulary.target.encode(targets), strict=True):
                pair = Pair(ids[0], ids[1], entry.sides[-1], entry.document != document)
                if objection := keep.objection(entry.sides, pair, vocabulary):
                    dropped[objection] += 1
                else:
                    kept.append(pair)
                    document = entry.document
            bar.advance(len(chunk), tokens=sum(len(pair.source) + len(pair.target) for pair in kept))
            yield kept
    if dropped.total() == count:
        raise ValueError(f"no {'text' if kind == 'text' else 'pair'} is left: dropped {_reasons(dropped)}")


def _reasons(dropped: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in dropped.most_common())
