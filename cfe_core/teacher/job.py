"""Scoring a corpus in pieces, which any number of processes can share and a kill cannot spoil.

The pieces follow from the corpus alone, so the scores do not depend on who made which, or when. A process
claims a piece by a file lock, which ends with the process, and the piece is done once its file exists.
Processes never talk to each other.
"""

import hashlib
import io
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock, Timeout

from cfe_core.data.scores import NLL, Origin
from cfe_core.data.splitting import Splitter
from cfe_core.data.staging import sync, writing
from cfe_core.progress import Bar, progress
from cfe_core.teacher.language_model import Teacher
from cfe_core.teacher.targets import Scored, Target, score_targets

PIECE = 1024  # distinct sentences: seconds of a 13B teacher on a large card, and minutes on small ones
_OPENING = 12  # the bytes of a sentence by which the corpus is sorted


def teacher_key(origin: Origin) -> str:
    """For the name of the folder that holds one teacher's pieces."""
    return hashlib.sha256(" ".join(origin).encode()).hexdigest()[:16]


class Job:
    """The targets `target(0)` to `target(count - 1)`, of which none is kept in memory.

    They are sorted by their opening and then by a checksum. So equal ones fall in one piece, and a piece's
    sentences share openings.
    """

    def __init__(
        self, count: int, target: Callable[[int], Target], student: Splitter, fingerprint: str
    ) -> None:
        """`fingerprint` is of the student's tokenizer."""
        self._target, self._student = target, student
        digest = hashlib.sha256(f"{PIECE} {fingerprint}".encode())
        keys, self._sizes = np.empty(count, f"S{_OPENING + 4}"), np.empty(count, np.int32)
        for index in range(count):
            digest.update(data := (sentence := target(index)).to_bytes())
            keys[index] = data[:_OPENING].ljust(_OPENING) + zlib.crc32(data).to_bytes(4)
            self._sizes[index] = len(sentence.text.encode())
        self._name = digest.hexdigest()[:16]
        order = keys.argsort(kind="stable")
        keys.sort()
        firsts = np.flatnonzero(np.r_[count > 0, keys[1:] != keys[:-1]])
        self._pieces = np.split(order, firsts[::PIECE])[1:]
        self._distinct = len(firsts)

    def check_lengths(self, teacher: Teacher, unit: str, first: int, advice: str) -> None:
        """Refuse now what would otherwise stop the job hours from now. Targets count from `first`."""
        for index in np.flatnonzero(self._sizes >= teacher.safe_bytes).tolist():
            teacher.check_length(self._target(index).text, f"{unit} {first + index:,}", advice)

    def finish(self, teacher: Teacher, folder: Path) -> None:
        """Score what is missing from this teacher's `folder`, and wait for what others have claimed."""
        missing = self._missing(folder)
        with progress("score", self._distinct, done=self._distinct - sum(map(self._size, missing))) as bar:
            claimed: list[int] = []  # by others, who may yet die
            for piece in missing:
                claimed = [x for x in (*claimed, piece) if not self._make(x, teacher, folder, bar)]
            for piece in claimed:
                self._make(piece, teacher, folder, bar, wait=True)

    def assist(self, teacher: Teacher, folder: Path, wanted: Callable[[], bool]) -> None:
        """Score the pieces that nobody else has claimed, while they are `wanted`."""
        with progress("score", quiet=True) as bar:
            for piece in self._missing(folder):
                if not wanted():
                    return
                self._make(piece, teacher, folder, bar)

    def results(self, folder: Path) -> Iterator[tuple[int, Scored]]:
        """Each target's number and scores, in no useful order."""
        for piece, members in enumerate(self._pieces):
            file = self._file(piece, folder)
            try:
                with file.open("rb") as handle, np.load(handle) as arrays:
                    which, ends, nll, starts = (arrays[name] for name in ("which", "ends", "nll", "starts"))
            except (BadZipFile, EOFError, KeyError, ValueError) as error:
                file.unlink()
                raise ValueError(f"{file} was damaged: score again, which redoes only that piece") from error
            scored = list(map(Scored, np.split(nll, ends), np.split(starts, ends)))
            for member, place in zip(members, which, strict=True):
                yield int(member), scored[place]

    def _file(self, piece: int, folder: Path) -> Path:
        return folder / self._name / f"{piece}.npz"

    def _missing(self, folder: Path) -> list[int]:
        return [piece for piece in range(len(self._pieces)) if not self._file(piece, folder).exists()]

    def _size(self, piece: int) -> int:
        return min(PIECE, self._distinct - piece * PIECE)

    def _make(self, piece: int, teacher: Teacher, folder: Path, bar: Bar, wait: bool = False) -> bool:
        """False if another process is at it."""
        file = self._file(piece, folder)
        try:
            with writing(folder), FileLock(file.with_suffix(".lock"), blocking=wait):
                if file.exists():
                    bar.advance(self._size(piece))
                    return True
                content = self._score(self._pieces[piece], teacher, bar)
                # Where locks do not reach across machines, two may write one piece.
                partial = file.with_suffix(f".{os.urandom(4).hex()}.partial")
                try:
                    partial.write_bytes(content)
                    sync(partial)
                    partial.replace(file)
                finally:
                    partial.unlink(missing_ok=True)
        except Timeout:
            return False
        return True

    def _score(self, members: np.ndarray, teacher: Teacher, bar: Bar) -> bytes:
        places: dict[Target, int] = {}
        which = np.fromiter((places.setdefault(self._target(x), len(places)) for x in members), np.int32)
        nll, starts = zip(*score_targets(list(places), self._student, teacher, bar.advance), strict=True)
        ends, content = np.cumsum([len(row) for row in nll]), io.BytesIO()
        np.savez(
            content, which=which, ends=ends, nll=np.concatenate(nll, dtype=NLL), starts=np.concatenate(starts)
        )
        return content.getvalue()
