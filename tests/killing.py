"""Work that is killed, or meets a full disk, at a chosen moment: in a forked child, so with no imports.

A moment is the instant before a change to a watched folder (opening to write, renaming, removing, making a
folder), before an `os.fsync`, or before one of `calls`. So the same work has the same moments every time.

    victim = Victim(lambda: train(...), tmp_path, calls=[(Step, "__call__")])
    unbroken = victim.run()  # the child has one thread: make what you compare with in a child too
    for moment in seeded(unbroken.moments, 20):
        ...  # back to the state before the work
        assert victim.kill(moment).killed
        victim.run()
"""

import io
import os
import random
import resource
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import wraps
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

PATIENCE = 300  # seconds without a moment, after which the child is taken to hang
_CHANGES = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.link")


@dataclass
class Outcome:
    moments: list[str] = field(default_factory=list)  # those that were reached, such as "os.rename run/last"
    killed: bool = True  # by a signal, before the work ended
    value: Any = None  # what the work returned, which must pickle
    error: BaseException | None = None  # or what it raised, `SystemExit` included
    output: str = ""  # what it printed, on both streams


@dataclass(frozen=True)
class Victim:
    work: Callable[[], Any]
    folder: Path  # all that the work writes lies under it
    calls: Sequence[tuple[Any, str]] = ()  # (a class or module, a function's name)

    def run(self) -> Outcome:
        """Undisturbed. What the work raises is raised here."""
        outcome = self._fork(None, lambda: None)
        if outcome.error is not None:
            raise outcome.error
        assert not outcome.killed, f"the child died after {outcome.moments[-1:]}"
        return outcome

    def kill(self, moment: int, by: signal.Signals = signal.SIGKILL) -> Outcome:
        """Work that has fewer moments ends as usual, and is not `killed`."""
        return self._fork(moment, lambda: os.kill(os.getpid(), by))

    def fill_disk(self, moment: int = 0, room: int = 0) -> Outcome:
        """From `moment` on no file grows past `room` bytes, whatever library writes it: EFBIG, for ENOSPC."""
        return self._fork(moment, lambda: _limit_files(room, signal.SIG_IGN))

    def tear(self, moment: int = 0, room: int = 0) -> Outcome:
        """SIGKILL inside a write: the first from `moment` on that takes a file past `room` bytes."""
        return self._fork(moment, lambda: _limit_files(room, lambda *_: os.kill(os.getpid(), signal.SIGKILL)))

    def _fork(self, moment: int | None, strike: Callable[[], None]) -> Outcome:
        ours, theirs = Pipe(duplex=False)
        if (child := os.fork()) == 0:
            try:
                self._suffer(moment, strike, theirs)
            finally:
                os._exit(0)
        theirs.close()
        outcome = Outcome()
        try:
            with ours, suppress(EOFError):
                while outcome.killed:
                    assert ours.poll(PATIENCE), f"the child hangs after {outcome.moments[-1:]}"
                    if isinstance(message := ours.recv(), str):
                        outcome.moments.append(message)
                    else:
                        outcome = Outcome(outcome.moments, False, *message)
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        return outcome

    def _suffer(self, moment: int | None, strike: Callable[[], None], parent: Connection) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
        # The parent's pools of threads do not survive a fork.
        torch.set_num_threads(1)
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        sys.stdout = sys.stderr = output = io.StringIO()  # pytest's are files, which a full disk would stop
        folder, child, passed = self.folder.resolve(), os.getpid(), 0

        def reach(name: str) -> None:
            nonlocal passed
            if os.getpid() == child:
                parent.send(name)
                passed += 1
                if passed - 1 == moment:
                    strike()

        def audit(event: str, arguments: tuple) -> None:
            if event not in _CHANGES or isinstance(arguments[0], int):
                return
            if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
                return
            path = Path(os.fsdecode(arguments[event in ("os.symlink", "os.link")]))
            if event in ("os.remove", "os.rmdir") and arguments[1] != -1:  # `rmtree` gives bare names
                reach(f"{event} {path}")
            elif path.absolute().is_relative_to(folder):
                reach(f"{event} {path.absolute().relative_to(folder)}")

        def announced(function: Callable, name: str) -> Callable:
            @wraps(function)
            def call(*arguments: Any, **options: Any) -> Any:
                reach(name)
                return function(*arguments, **options)

            return call

        try:
            for owner, name in [(os, "fsync"), *self.calls]:
                setattr(owner, name, announced(getattr(owner, name), name))
            sys.addaudithook(audit)
            parent.send((self.work(), None, output.getvalue()))
        except BaseException as error:
            error.add_note(f"in the child:\n{traceback.format_exc()}")
            parent.send((None, error, output.getvalue()))


def seeded(moments: Sequence[str], count: int, seed: int = 0) -> list[int]:
    """`count` different moments, or all, drawn from each kind in turn so that the rare kinds are met."""
    order = random.Random(seed).sample(range(len(moments)), len(moments))
    kinds = [moments[index].split()[0] for index in order]
    turns = {index: kinds[:place].count(kinds[place]) for place, index in enumerate(order)}
    return sorted(sorted(order, key=turns.__getitem__)[:count])


def _limit_files(room: int, handler: Any) -> None:
    signal.signal(signal.SIGXFSZ, handler)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
