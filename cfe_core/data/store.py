"""The token store: pairs or plain text as flat little-endian arrays in a folder, memory-mapped when read.

store.json                      {"version": 1, "pairs": n, "fingerprint": ..., "files": {name: SHA-256}}
source.bin, source.offsets      int32 ids; int64 [n + 1], where each sentence starts
target.bin, target.offsets      the same for the labels
text.bin, text.offsets          the targets with composed accents, in UTF-8
documents.offsets               optional: int64 [documents + 1], the pair that opens each
scores/                         optional: see scores.py
and the tokenizer's own files

Plain text is targets alone: it has no source.* and no text.* files.
"""

import hashlib
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from cfe_core.data.manifest import check_digests, check_version, digests, map_array, read_json, write_json
from cfe_core.data.scores import SCORES, Scores, read_scores, write_scores
from cfe_core.data.sentences import Sentences
from cfe_core.data.splitting import composed
from cfe_core.data.staging import staged
from cfe_core.data.vocabulary import Vocabulary

VERSION = 1
MANIFEST = "store.json"
_COLUMNS = {"source": "<i4", "target": "<i4", "text": "u1"}
_DOCUMENTS = "documents.offsets"
_OFFSET = "<i8"
_ADVICE = "prepare the data again"

Kind = Literal["pairs", "text"]


class Pair(NamedTuple):
    source: Sequence[int]
    target: Sequence[int]
    text: str  # of the target, which a teacher with another tokenizer needs
    opens_document: bool = False


@dataclass(frozen=True, eq=False)
class Chunk:
    """Several `Pair`s, field by field."""

    source: Sentences
    target: Sentences
    texts: Sequence[str]
    opens_document: np.ndarray

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> Self:
        sources, targets, texts, opens = zip(*pairs, strict=True) if pairs else ((),) * 4
        return cls(Sentences.of(sources), Sentences.of(targets), texts, np.array(opens, bool))

    def column(self, name: str) -> Sentences:
        return Sentences.of_texts(list(map(composed, self.texts))) if name == "text" else getattr(self, name)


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
        """A target as it was written, but with composed accents."""
        return self._texts[index].tobytes().decode()

    @classmethod
    def write(
        cls,
        path: str | Path,
        vocabulary: Vocabulary,
        chunks: Iterable[Chunk | Sequence[Pair]],
        kind: Kind = "pairs",
    ) -> Self:
        """Stream chunks of pairs into a new store, which replaces whatever is at `path` once it is whole."""
        with staged(Path(path)) as folder:
            count = _write_columns(folder, chunks, ["target"] if kind == "text" else list(_COLUMNS))
            vocabulary.save(folder)
            files = digests(folder)
            write_json(
                folder / MANIFEST, version=VERSION, pairs=count, fingerprint=_fingerprint(files), files=files
            )
        return cls.open(path, verify=False)  # reading it all back would fill memory

    @classmethod
    def open(cls, path: str | Path, *, with_scores: bool = True, verify: bool = True) -> Self:
        """Map a store, and refuse one that is damaged. Without `verify`, the tokens are not read."""
        path = Path(path)
        if not (path / MANIFEST).is_file():
            raise ValueError(f"{path} is not a folder of prepared data: make one with `cfe prepare`")
        check_version(path, read_json(path / MANIFEST, "version")[0], VERSION)
        count, fingerprint, files = read_json(path / MANIFEST, "pairs", "fingerprint", "files")
        if not _is_sound(count, fingerprint, files):
            raise ValueError(f"{path / MANIFEST} is damaged: {_ADVICE}")
        if verify:
            check_digests(path, {name: x for name, x in files.items() if not _is_array(name)}, _ADVICE)
        vocabulary = Vocabulary.load(path)
        absent = Sentences(np.zeros(0, np.int32), np.broadcast_to(np.int64(0), count + 1))
        source, target, texts = (
            _read_column(path, name, count) if f"{name}.bin" in files else absent for name in _COLUMNS
        )
        documents = _read_documents(path / _DOCUMENTS, count) if _DOCUMENTS in files else None
        if verify:
            _check_ids(path / "source.bin", source, vocabulary.source_size)
            _check_ids(path / "target.bin", target, vocabulary.target_size)
            check_digests(path, {name: x for name, x in files.items() if _is_array(name)}, _ADVICE)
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
    return {MANIFEST, *_score_entries(path), *files} if isinstance(files, dict) else None


def holds_scores(path: Path) -> bool:
    """Finished or not."""
    return any(not name.endswith(".lock") for name in _score_entries(path))


def _score_entries(path: Path) -> list[str]:
    return [entry.name for entry in path.iterdir() if entry.name.startswith((SCORES, f".{SCORES}"))]


def _write_columns(folder: Path, chunks: Iterable[Chunk | Sequence[Pair]], names: list[str]) -> int:
    count, ends = 0, dict.fromkeys(names, 0)
    documents = []
    with ExitStack() as stack:
        values = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in names}
        offsets = {name: stack.enter_context((folder / f"{name}.offsets").open("wb")) for name in names}
        for file in offsets.values():
            file.write(np.zeros(1, _OFFSET).tobytes())
        for chunk in (x if isinstance(x, Chunk) else Chunk.of(x) for x in chunks):
            for name in names:
                column = chunk.column(name)
                values[name].write(column.tokens.astype(_COLUMNS[name], copy=False).data)
                offsets[name].write((ends[name] + column.offsets[1:]).astype(_OFFSET).data)
                ends[name] += len(column.tokens)
            documents.append(count + np.flatnonzero(chunk.opens_document))
            count += len(chunk.target)
    if count == 0:
        raise ValueError("a store needs at least one pair")
    if len(starts := np.concatenate(documents)):
        (folder / _DOCUMENTS).write_bytes(np.r_[0, starts[starts > 0], count].astype(_OFFSET).data)
    return count


def _is_array(name: str) -> bool:
    return name.endswith((".bin", ".offsets"))


def _is_sound(count: Any, fingerprint: Any, files: Any) -> bool:
    return (
        isinstance(count, int)
        and count > 0
        and isinstance(files, dict)
        and "target.bin" in files
        and all(Path(name).name == name and re.fullmatch("[0-9a-f]{64}", str(x)) for name, x in files.items())
        and fingerprint == _fingerprint(files)
    )


def _read_documents(file: Path, count: int) -> np.ndarray:
    starts = np.fromfile(file, _OFFSET)
    if len(starts) < 2 or (starts[0], starts[-1]) != (0, count) or (np.diff(starts) <= 0).any():
        raise ValueError(f"{file} is damaged: offsets must increase from 0 to {count}")
    return starts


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
