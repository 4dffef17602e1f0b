"""Adding a teacher's NLL to a token store."""

import os
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from cfe_core.data.manifest import map_array
from cfe_core.data.pretrained import load_tokenizer
from cfe_core.data.scores import NLL, SCORES, START, Origin, Scores, read_origin, usable_scores
from cfe_core.data.splitting import Splitter
from cfe_core.data.staging import locked, writing
from cfe_core.data.store import Store
from cfe_core.devices import dtype_name
from cfe_core.teacher.job import Job, teacher_key
from cfe_core.teacher.language_model import DeviceMap, Teacher, loaded
from cfe_core.teacher.origin import checkpoint_digest, tokenizer_digest
from cfe_core.teacher.targets import Scored, Target

_UNFINISHED = f"{SCORES}.unfinished-"


def score(
    store: Store,
    teacher: Teacher | str | Path,
    *,
    dtype: torch.dtype | None = None,
    device_map: DeviceMap = None,
    overwrite: bool = False,
) -> Store:
    """Score every target, save the scores in the store, and return the store with them.

    A call that was stopped goes on where it was. A store that this teacher has scored is returned as it is,
    and no model is loaded. Another teacher's scores, finished or not, go only with `overwrite`.
    """
    store.require_pairs("`cfe score`")
    if not os.access(store.path, os.W_OK) and (scores := _own_scores(store, teacher, dtype, overwrite)):
        return replace(store, scores=scores)  # the lock below is a file in the store
    with locked(store.path / SCORES):
        if (scores := _own_scores(store, teacher, dtype, overwrite)) is None:
            scores = _make_scores(store, loaded(teacher, dtype, device_map))
        _clear(store, scores.origin, others=overwrite)
    return replace(store, scores=scores)


def assist(
    store: Store,
    teacher: Teacher | str | Path,
    *,
    dtype: torch.dtype | None = None,
    device_map: DeviceMap = None,
    overwrite: bool = False,
) -> None:
    """Take a share of the work of a `score` with the same arguments, which another process runs."""
    store.require_pairs("`cfe score`")
    if _own_scores(store, teacher, dtype, overwrite) is not None:
        return
    teacher = loaded(teacher, dtype, device_map)
    origin = teacher.origin()

    def wanted() -> bool:
        with suppress(ValueError, FileNotFoundError):
            return read_origin(store.path) != origin or usable_scores(store) is None
        return True

    # The other process may finish and clear the pieces away at any time.
    try:
        _job(store, teacher).assist(teacher, _folder(store, origin), wanted)
    except FileNotFoundError:
        if wanted():
            raise
    if not wanted():
        _clear(store, origin, others=False)


def is_scored_by(store: Store, teacher: Teacher | str | Path, *, dtype: torch.dtype | None = None) -> bool:
    """Whether the store's folder holds this teacher's finished scores; in any precision, without `dtype`.

    A name is judged by its files, with no model loaded or fetched. If they are not on this machine, as after
    data was copied, the name itself must be the one recorded.
    """
    scores = usable_scores(store)
    return scores is not None and _made(scores, teacher, dtype)


def _made(scores: Scores, teacher: Teacher | str | Path, dtype: torch.dtype | None) -> bool:
    if (origin := scores.origin) is None or (dtype is not None and dtype_name(dtype) != origin.dtype):
        return False
    if isinstance(teacher, Teacher):
        return teacher.origin() == origin
    if (weights := checkpoint_digest(teacher)) is None:
        return str(teacher) == scores.teacher
    return (
        weights == origin.weights and tokenizer_digest(Splitter(load_tokenizer(teacher))) == origin.tokenizer
    )


def _own_scores(
    store: Store, teacher: Teacher | str | Path, dtype: torch.dtype | None, overwrite: bool
) -> Scores | None:
    """This teacher's, if the store has them."""
    if (scores := usable_scores(store)) is None or _made(scores, teacher, dtype):
        return scores
    if overwrite:
        return None
    precision = f", in {scores.origin.dtype}" if scores.origin else ""
    raise ValueError(
        f"{store.path} has the scores of another teacher or precision ({scores.teacher} as it was then"
        f"{precision}): replace them with `cfe score --overwrite`, or score a copy of the folder"
    )


def _make_scores(store: Store, teacher: Teacher) -> Scores:
    job, origin = _job(store, teacher), teacher.origin()
    folder = _folder(store, origin)
    for other in sorted(set(store.path.glob(f"{_UNFINISHED}*")) - {folder}):
        print(f"{other} is unfinished work of another teacher or precision, and is not used", file=sys.stderr)
    job.finish(teacher, folder)
    with writing(folder):
        nll, starts = _in_order(store, job.results(folder), folder)
    scores = store.add_scores(Scores(teacher.name, nll, None if starts.all() else starts, origin)).scores
    assert scores is not None
    return scores


def _job(store: Store, teacher: Teacher) -> Job:
    side = store.vocabulary.target

    def target(pair: int) -> Target:
        return Target(store.text(pair), tuple(store.target[pair][len(side.prefix) : -1].tolist()))

    job = Job(len(store), target, side.splitter, store.vocabulary.fingerprint)
    job.check_lengths(teacher, "pair", 1, "prepare the data with a lower --max-length")
    return job


def _in_order(store: Store, results: Iterable[tuple[int, Scored]], folder: Path) -> tuple[np.ndarray, ...]:
    """As maps of files. They are written plainly, since a write to a map meets a full disk as a crash."""
    # What comes before the text, such as a language tag, gets +inf: out of the hinge.
    tags = len(store.vocabulary.target.prefix)
    tag_nll, tag_starts = np.full(tags, np.inf, NLL).tobytes(), np.ones(tags, START).tobytes()
    nll_file, starts_file, count = folder / "nll.bin", folder / "starts.bin", len(store.target.tokens)
    with nll_file.open("wb") as nll, starts_file.open("wb") as starts:
        for pair, scored in results:
            first = int(store.target.offsets[pair])
            nll.seek(first * scored.nll.itemsize)
            nll.write(tag_nll + scored.nll.tobytes())
            starts.seek(first)
            starts.write(tag_starts + scored.starts.tobytes())
    return map_array(nll_file, NLL, count), map_array(starts_file, START, count)


def _folder(store: Store, origin: Origin) -> Path:
    return store.path / f"{_UNFINISHED}{teacher_key(origin)}"


def _clear(store: Store, origin: Origin | None, others: bool) -> None:
    """Remove the pieces of scores that are finished. An assisting process may be doing the same."""
    for folder in store.path.glob(f"{_UNFINISHED}*"):
        if others or (origin is not None and folder == _folder(store, origin)):
            shutil.rmtree(folder, ignore_errors=True)
