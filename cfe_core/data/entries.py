"""Several corpora as one stream of pairs or texts: in order, in chunks, sampled, and more than once."""

import pickle
import random
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count, groupby, repeat
from pathlib import Path
from typing import Literal

from cfe_core.data.corpus import STANDARD_INPUT, name_of, read_parallel
from cfe_core.data.pair_files import Layout, read_pairs, read_texts

MAX_DOCUMENT = 10_000_000  # characters of plain text, which is tokenized whole
CHUNK = 400_000  # characters, which is what bounds memory
_OVERHEAD = 16  # what an entry counts for beside its characters

# A source and a target, or one plain text; its file and line; its document's number from 1, or else 0.
# A plain tuple, which `zip` makes several times as fast as Python makes a named one.
Entry = tuple[tuple[str, ...], str, int, int]


@dataclass(frozen=True)
class Corpus:
    form: Literal["aligned", "pairs", "text"]
    texts: tuple[str | Path, ...]  # two files if aligned, or else one
    documents: str | Path | None = None

    @property
    def files(self) -> tuple[str | Path, ...]:
        return self.texts if self.documents is None else (*self.texts, self.documents)


def read_entries(corpora: Sequence[Corpus], encoding: str, layout: Layout) -> Iterator[Entry]:
    numbers = count(1)
    return chain.from_iterable(_read(corpus, encoding, layout, numbers) for corpus in corpora)


@contextmanager
def repeatable(
    corpora: Sequence[Corpus], encoding: str, layout: Layout, scratch: Path
) -> Iterator[Callable[[], Iterator[Entry]]]:
    """`read_entries`, as often as needed. What comes through a pipe is kept in a nameless file."""
    files = [file for corpus in corpora for file in corpus.files]
    if all(str(file) != STANDARD_INPUT and Path(file).is_file() for file in files):
        yield lambda: read_entries(corpora, encoding, layout)
        return
    with tempfile.TemporaryFile(dir=scratch) as spool:
        written = 0
        for chunk in chunks(read_entries(corpora, encoding, layout)):
            pickle.dump(chunk, spool)
            written += 1

        def again() -> Iterator[Entry]:
            spool.seek(0)
            return chain.from_iterable(pickle.load(spool) for _ in range(written))

        yield again


def chunks(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    chunk, size = [], 0
    for entry in entries:
        chunk.append(entry)
        size += len(entry[0][0]) + len(entry[0][-1]) + _OVERHEAD
        if size >= CHUNK:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def sampled(entries: Iterable[Entry], wanted: int, available: int, seed: int) -> Iterator[Entry]:
    """A uniform sample, in order and in constant memory (Knuth's algorithm S)."""
    draw = random.Random(seed).random
    for seen, entry in enumerate(entries):
        if draw() * (available - seen) < wanted:
            wanted -= 1
            yield entry


def _read(corpus: Corpus, encoding: str, layout: Layout, numbers: Iterator[int]) -> Iterator[Entry]:
    name, rows = name_of(corpus.texts[0]), read_parallel(corpus.files, encoding)
    rows = read_texts(rows, name) if corpus.form == "text" else rows
    entries: Iterator[Entry]
    if corpus.documents is None and corpus.form != "pairs":
        entries = zip(rows, repeat(name), count(1), repeat(0))
    elif corpus.form == "pairs":
        entries = _from_one_file(rows, name, layout, numbers)
    elif corpus.form == "text":
        entries = (_joined(run, name) for _, run in _documents(rows, numbers))
    else:
        entries = (
            (row[:2], name, at, number) for number, run in _documents(rows, numbers) for at, row in run
        )
    if (first := next(entries, None)) is None:
        raise ValueError(f"there are no {'pairs' if corpus.form == 'pairs' else 'lines'} in {name}")
    return chain([first], entries)


def _documents(
    rows: Iterable[tuple[str, ...]], numbers: Iterator[int]
) -> Iterator[tuple[int, Iterator[tuple[int, tuple[str, ...]]]]]:
    """Each document's number, and its rows with theirs."""
    for _, run in groupby(enumerate(rows, 1), key=lambda numbered: numbered[1][-1]):
        yield next(numbers), run


def _from_one_file(
    rows: Iterable[tuple[str, ...]], name: str, layout: Layout, numbers: Iterator[int]
) -> Iterator[Entry]:
    document = 0  # of the line that was read last

    def lines() -> Iterator[str]:
        nonlocal document
        previous: tuple[str, ...] = ()
        for row in rows:
            if row[1:] != previous:
                previous, document = row[1:], next(numbers)
            yield row[0]

    for line, pair in read_pairs(lines(), name, layout):
        yield pair, name, line, document


def _joined(document: Iterable[tuple[int, tuple[str, ...]]], name: str) -> Entry:
    lines, size = [], -1
    for number, row in document:
        lines.append(row[0])
        if (size := size + len(row[0]) + 1) > MAX_DOCUMENT:
            raise ValueError(
                f"{name}, line {number}: the document {row[-1][:40]!r} passes {MAX_DOCUMENT:,} characters; "
                "give its parts different names"
            )
    return ("\n".join(lines),), name, number + 1 - len(lines), 0
