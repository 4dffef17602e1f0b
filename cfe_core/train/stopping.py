"""When a run saves and stops without the recipe's say: at a signal, at its time limit, and now and then."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cfe_core.train.parallel.ranks import Ranks
from cfe_core.train.run import Position

OUT_OF_TIME = 75  # the exit status that sysexits.h gives a job that is to be tried again
_SIGNALS = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_UNSAVED_SECONDS = 600.0
_WORK_PER_SAVE = 20  # where saves are slow, they still take no more than a twentieth of the time


class Stopped(SystemExit):
    """A signal or the time limit stopped a run, which is saved at `position`. The same call resumes it.

    Left uncaught, it ends the program quietly with `code`: 128 plus the signal's number, or `OUT_OF_TIME`.
    """

    def __init__(self, code: int, path: Path, position: Position) -> None:
        super().__init__(code)
        self.path, self.position = path, position
        self.cause = "its time limit" if code == OUT_OF_TIME else signal.Signals(code - 128).name

    def __reduce__(self) -> tuple[Any, ...]:
        return Stopped, (self.code, self.path, self.position)

    def __str__(self) -> str:
        return (
            f"{self.path} was stopped by {self.cause} and is saved at step {self.position.step:,}: "
            "the same command resumes it"
        )


class Watch:
    """Each rank has its own clock and gets its own signals, so nothing counts until `look` has shared it."""

    def __init__(self, minutes: float, ranks: Ranks) -> None:
        self.status, self.overdue = 0, False  # the exit status if the run is to stop; whether it is to save
        self.caught, self._ranks = 0, ranks
        self._deadline = time.monotonic() + 60 * (minutes or float("inf"))
        self._next_save = time.monotonic() + _UNSAVED_SECONDS

    def look(self) -> None:
        now = time.monotonic()
        status = 128 + self.caught if self.caught else OUT_OF_TIME * (now >= self._deadline)
        self.status, overdue = self._ranks.greatest(status, now >= self._next_save)
        self.overdue = bool(overdue or self.status)

    @contextmanager
    def saving(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        now = time.monotonic()
        self._next_save = now + max(_UNSAVED_SECONDS, _WORK_PER_SAVE * (now - started))
        self.look()  # a signal during the save needs no further step


@contextmanager
def watching(minutes: float, ranks: Ranks) -> Iterator[Watch]:
    """Holds signals back for the length of the block. Only a second Ctrl-C gets through."""
    watch, before = Watch(minutes, ranks), dict[int, Any]()

    def note(number: int, frame: Any) -> None:
        watch.caught = watch.caught or number
        if number == signal.SIGINT:  # SIGTERM often comes twice: from a scheduler, and through torchrun
            signal.signal(number, before[number])

    if threading.current_thread() is threading.main_thread():  # no other may have handlers
        for number in _SIGNALS:
            if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):  # as under nohup
                before[number] = handler
                signal.signal(number, note)
    try:
        yield watch
    finally:
        for held, handler in before.items():
            signal.signal(held, handler)
    if watch.caught:  # after the last look
        signal.raise_signal(watch.caught)
