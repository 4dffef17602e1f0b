"""A teacher's scores, in a folder of the store that they belong to.

scores/scores.json              who made them, for which data, and their files' SHA-256
scores/nll.bin, starts.bin      float32 and bool, one for each target token
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cfe_core.data.manifest import (
    OtherVersion,
    check_digests,
    check_version,
    digests,
    map_array,
    read_json,
    write_json,
)
from cfe_core.data.staging import staged

if TYPE_CHECKING:
    from cfe_core.data.store import Store

VERSION = 1
SCORES = "scores"
NLL, START = "<f4", "?"
_MANIFEST = "scores.json"
_AGAIN = "run `cfe score` again"


class Origin(NamedTuple):
    """A teacher by its content."""

    weights: str  # a SHA-256, as is the next
    tokenizer: str
    dtype: str


@dataclass(frozen=True, eq=False)
class Scores:
    """A teacher's NLL for each target token; +inf leaves a token out of the hinge.

    `starts` is true where a token opens a hinge group, whose NLL is the sum over its tokens.
    It is None when each token is a group of its own. Scores that were made elsewhere have no `origin`.
    """

    teacher: str
    nll: np.ndarray
    starts: np.ndarray | None = None
    origin: Origin | None = None


def subject(store: "Store") -> dict[str, str | None]:
    """What scores are made for. Equal ids can stand for other text, where a tokenizer loses some of it."""
    (files,) = read_json(store.path / "store.json", "files")
    return {
        "ids": store.fingerprint,
        "text": files.get("text.bin"),
        "tokenizer": store.vocabulary.fingerprint,
    }


def write_scores(store: "Store", scores: Scores) -> None:
    _check(store, scores)
    with staged(store.path / SCORES) as folder:
        (folder / "nll.bin").write_bytes(np.ascontiguousarray(scores.nll, NLL).data)
        if scores.starts is not None:
            (folder / "starts.bin").write_bytes(np.ascontiguousarray(scores.starts, START).data)
        write_json(
            folder / _MANIFEST,
            version=VERSION,
            teacher=scores.teacher,
            origin=scores.origin and scores.origin._asdict(),
            data=subject(store),
            files=digests(folder),
        )


def read_origin(path: Path) -> Origin | None:
    """Of the scores in a store's folder, without a look at the scores themselves."""
    file = path / SCORES / _MANIFEST
    (origin,) = read_json(file, "origin")
    try:
        return None if origin is None else Origin(**origin)
    except TypeError as error:
        raise ValueError(f"{file} is damaged: {_AGAIN}") from error


def read_scores(store: "Store") -> Scores | None:
    folder, count = store.path / SCORES, len(store.target.tokens)
    if not folder.exists():
        return None
    check_version(folder, read_json(folder / _MANIFEST, "version")[0], VERSION)
    teacher, data, files = read_json(folder / _MANIFEST, "teacher", "data", "files")
    if not isinstance(data, dict) or not isinstance(files, dict) or "nll.bin" not in files:
        raise ValueError(f"{folder / _MANIFEST} is damaged: {_AGAIN}")
    if data != (expected := subject(store)):
        other = "other data" if data.get("tokenizer") == expected["tokenizer"] else "another tokenizer"
        raise ValueError(f"the scores in {store.path} were made for {other}: {_AGAIN}")
    starts = map_array(folder / "starts.bin", START, count) if "starts.bin" in files else None
    scores = Scores(teacher, map_array(folder / "nll.bin", NLL, count), starts, read_origin(store.path))
    _check(store, scores)
    check_digests(folder, files, _AGAIN)
    return scores


def usable_scores(store: "Store") -> Scores | None:
    """None also for those that are damaged or were made for something else, which nobody would miss."""
    try:
        return read_scores(store)
    except OtherVersion:
        raise
    except (ValueError, FileNotFoundError):
        return None


def _check(store: "Store", scores: Scores) -> None:
    shape = store.target.tokens.shape
    if scores.nll.shape != shape or (scores.starts is not None and scores.starts.shape != shape):
        raise ValueError(f"{store.path} needs one score for each of its {shape[0]} target tokens")
    if not scores.nll.min() > -np.inf:
        raise ValueError(f"the teacher's scores for {store.path} hold NaN or -inf")
    if scores.starts is not None and not scores.starts[store.target.offsets[:-1]].all():
        raise ValueError(f"a group of the teacher's scores for {store.path} runs across two sentences")
