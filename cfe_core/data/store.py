"""The token store: pairs or plain text as flat little-endian arrays in a folder, memory-mapped when read.

store.json                      {"version": 1, "pairs": n, "fingerprint": ..., "files": {name: SHA-256}}
source.bin, source.offsets      int32 ids; int64 [n + 1], where each sentence starts
target.bin, target.offsets      the same for the labels
text.bin, text.offsets          the targets as they were written, in UTF-8
documents.offsets               optional: int64 [documents + 1], the pair that opens each
scores/                         optional: see scores.py
and the tokenizer's own files

Plain text is targets alone: it has no source.* and no text.* files.
"""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np

from cfe_core.data.manifest import check_digests, digests, map_array, read_json, write_json
from cfe_core.data.scores import SCORES, Scores, read_scores, write_scores
from cfe_core.data.staging import staged
from cfe_core.data.vocabulary import Vocabulary

VERSION = 1
MANIFEST = "store.json"
_COLUMNS = {"source": "<i4", "target": "<i4", "text": "u1"}
_DOCUMENTS = "documents.offsets"
_OFFSET = "<i8"

Kind = Literal["pairs", "text"]


class Pair(NamedTuple):
    source: Sequence[int]
    target: Sequence[int]
    text: str  # of the target, which a teacher with another tokenizer needs
    opens_document: bool = False


@dataclass(frozen=True, eq=False)
class Sentences:
    """Sentences laid end to end: number `i` is `tokens[offsets[i] : offsets[i + 1]]`."""

    tokens: np.ndarray
    offsets: np.ndarray

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[self.span(index)]

    def span(self, index: int) -> slice:
        """Where a sentence lies in `tokens`, and in any array aligned with them."""
        index = range(len(self))[index]
        return slice(int(self.offsets[index]), int(self.offsets[index + 1]))


@dataclass(frozen=True, eq=False)
class Store:
    """Prepared pairs, checked once when they are opened. Plain text is targets whose sources are empty."""

    path: Path
    vocabulary: Vocabulary
    source: Sentences
    target: Sentences
    fingerprint: str  # of the pairs' ids, in order, and their documents
    scores: Scores | None
    documents: np.ndarray | None  # document `d` is the pairs `documents[d] : documents[d + 1]`
    _texts: Sentences

    def __len__(self) -> int:
        return len(self.source)

    def __str__(self) -> str:
        if self.kind == "text":
            tokens, pieces = len(self.target.tokens), self.vocabulary.target_size
            return f"{self.path}: {len(self):,} texts, {tokens:,} tokens, {pieces:,} pieces"
        documents = "" if self.documents is None else f" in {len(self.documents) - 1:,} documents"
        summary = (
            f"{self.path}: {len(self):,} pairs{documents}, {len(self.source.tokens):,} source and "
            f"{len(self.target.tokens):,} target tokens, {self.vocabulary.target_size:,} pieces"
        )
        if self.scores is None:
            return summary
        nll = self.scores.nll.sum(where=np.isfinite(self.scores.nll), dtype=np.float64)
        return f"{summary}\nscored by {self.scores.teacher}: {nll / len(self):.1f} nats a sentence"

    @property
    def kind(self) -> Kind:
        return "pairs" if len(self.source.tokens) else "text"

    def require_pairs(self, user: str) -> None:
        if self.kind == "text":
            raise ValueError(
                f"{self.path} is plain text, and {user} needs pairs: prepare them with --source and --target"
            )

    def text(self, index: int) -> str:
        """A target as it was written."""
        return self._texts[index].tobytes().decode()

    @classmethod
    def write(
        cls, path: str | Path, vocabulary: Vocabulary, chunks: Iterable[Sequence[Pair]], kind: Kind = "pairs"
    ) -> Self:
        """Stream chunks of pairs into a new store, which replaces whatever is at `path` once it is whole."""
        with staged(Path(path)) as folder:
            count = _write_columns(folder, chunks, ["target"] if kind == "text" else list(_COLUMNS))
            vocabulary.save(folder)
            files = digests(folder)
            write_json(
                folder / MANIFEST, version=VERSION, pairs=count, fingerprint=_fingerprint(files), files=files
            )
        return cls.open(path)

    @classmethod
    def open(cls, path: str | Path, *, with_scores: bool = True, verify: bool = True) -> Self:
        """Map a store, and refuse one that is damaged. Without `verify`, the tokens are not read."""
        path = Path(path)
        if not (path / MANIFEST).is_file():
            raise ValueError(f"{path} is not a folder of prepared data: make one with `cfe prepare`")
        if (version := read_json(path / MANIFEST, "version")[0]) != VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this cfe-core reads {VERSION}: upgrade it"
            )
        count, fingerprint, files = read_json(path / MANIFEST, "pairs", "fingerprint", "files")
        vocabulary = Vocabulary.load(path)
        absent = Sentences(np.zeros(0, np.int32), np.broadcast_to(np.int64(0), count + 1))
        source, target, texts = (
            _read_column(path, name, count) if f"{name}.bin" in files else absent for name in _COLUMNS
        )
        documents = np.fromfile(path / _DOCUMENTS, _OFFSET) if _DOCUMENTS in files else None
        if verify:
            _check_ids(path / "source.bin", source, vocabulary.source_size)
            _check_ids(path / "target.bin", target, vocabulary.target_size)
            check_digests(path, files, "prepare the data again")
        store = cls(path, vocabulary, source, target, fingerprint, None, documents, texts)
        return replace(store, scores=read_scores(store)) if with_scores else store

    def add_scores(self, scores: Scores) -> Self:
        """Save `scores` in place of any earlier ones, and return the store with them."""
        write_scores(self, scores)
        return replace(self, scores=read_scores(self))


def own_entries(path: Path) -> set[str] | None:
    """The names that a store wrote into its folder, or None if the folder is no store."""
    try:
        _, _, files = read_json(path / MANIFEST, "version", "pairs", "files")
    except (ValueError, OSError):
        return None
    return {MANIFEST, SCORES, *files}


def _write_columns(folder: Path, chunks: Iterable[Sequence[Pair]], names: list[str]) -> int:
    count, ends = 0, dict.fromkeys(names, 0)
    documents: list[int] = []
    with ExitStack() as stack:
        values = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in names}
        offsets = {name: stack.enter_context((folder / f"{name}.offsets").open("wb")) for name in names}
        for file in offsets.values():
            file.write(np.zeros(1, _OFFSET).tobytes())
        for chunk in filter(None, chunks):
            for name in names:
                rows = [pair.text.encode() if name == "text" else getattr(pair, name) for pair in chunk]
                values[name].write(np.fromiter(chain.from_iterable(rows), _COLUMNS[name]).tobytes())
                row_ends = ends[name] + np.cumsum([len(row) for row in rows])
                offsets[name].write(row_ends.astype(_OFFSET).tobytes())
                ends[name] = int(row_ends[-1])
            documents += [index for index, pair in enumerate(chunk, count) if pair.opens_document]
            count += len(chunk)
    if count == 0:
        raise ValueError("a store needs at least one pair")
    if documents:
        np.array([0, *filter(None, documents), count], _OFFSET).tofile(folder / _DOCUMENTS)
    return count


def _check_ids(file: Path, side: Sentences, size: int) -> None:
    if side.tokens.min(initial=0) < 0 or side.tokens.max(initial=0) >= size:
        raise ValueError(f"{file} holds ids outside its vocabulary of {size}")


def _read_column(folder: Path, name: str, count: int) -> Sentences:
    offsets = map_array(folder / f"{name}.offsets", _OFFSET, count + 1)
    if offsets[0] != 0 or (offsets[1:] <= offsets[:-1]).any():
        raise ValueError(f"{folder / name}.offsets is damaged: offsets must start at 0 and increase")
    return Sentences(map_array(folder / f"{name}.bin", _COLUMNS[name], int(offsets[-1])), offsets)


def _fingerprint(files: dict[str, str]) -> str:
    ids = ("source.offsets", "source.bin", "target.offsets", "target.bin", _DOCUMENTS)
    return hashlib.sha256(b"".join(bytes.fromhex(files.get(name, "")) for name in ids)).hexdigest()
