"""A teacher's scores, in a folder of the store that they belong to.

scores/scores.json              {"teacher": ..., "fingerprint": ..., "grouped": ..., "files": ...}
scores/nll.bin, starts.bin      float32 and bool, one for each target token
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from cfe_core.data.manifest import check_digests, digests, map_array, read_json, write_json
from cfe_core.data.staging import staged

if TYPE_CHECKING:
    from cfe_core.data.store import Store

SCORES = "scores"
_NLL, _START = "<f4", "?"


@dataclass(frozen=True, eq=False)
class Scores:
    """A teacher's NLL for each target token; +inf leaves a token out of the hinge.

    `starts` is true where a token opens a hinge group, whose NLL is the sum over its tokens.
    It is None when each token is a group of its own.
    """

    teacher: str
    nll: np.ndarray
    starts: np.ndarray | None = None


def write_scores(store: "Store", scores: Scores) -> None:
    _check(store, scores)
    with staged(store.path / SCORES) as folder:
        scores.nll.astype(_NLL, copy=False).tofile(folder / "nll.bin")
        if scores.starts is not None:
            scores.starts.astype(_START, copy=False).tofile(folder / "starts.bin")
        write_json(
            folder / "scores.json",
            teacher=scores.teacher,
            fingerprint=store.fingerprint,
            grouped=scores.starts is not None,
            files=digests(folder),
        )


def read_scores(store: "Store") -> Scores | None:
    folder, count = store.path / SCORES, len(store.target.tokens)
    if not folder.exists():
        return None
    teacher, fingerprint, grouped, files = read_json(
        folder / "scores.json", "teacher", "fingerprint", "grouped", "files"
    )
    if fingerprint != store.fingerprint:
        raise ValueError(f"the scores in {store.path} were made for other data: run `cfe score` again")
    starts = map_array(folder / "starts.bin", _START, count) if grouped else None
    scores = Scores(teacher, map_array(folder / "nll.bin", _NLL, count), starts)
    _check(store, scores)
    check_digests(folder, files, "run `cfe score` again")
    return scores


def _check(store: "Store", scores: Scores) -> None:
    shape = store.target.tokens.shape
    if scores.nll.shape != shape or (scores.starts is not None and scores.starts.shape != shape):
        raise ValueError(f"{store.path} needs one score for each of its {shape[0]} target tokens")
    if not scores.nll.min() > -np.inf:
        raise ValueError(f"the teacher's scores for {store.path} hold NaN or -inf")
    if scores.starts is not None and not scores.starts[store.target.offsets[:-1]].all():
        raise ValueError(f"a group of the teacher's scores for {store.path} runs across two sentences")
