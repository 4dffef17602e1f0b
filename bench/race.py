"""A race: contenders are checked against ours, and then timed in turns."""

import contextlib
import gc
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

from bench.launching import once
from bench.memory import peak_mib
from bench.peers import Unavailable, Work, reason_for
from bench.result_file import FLOOR, PEAK
from bench.sections import family_of
from cfe_core.demo.comparison import seconds_of

OURS, BOUNDS = "ours", (FLOOR, PEAK)
# Beginnings of names. These run anywhere and define the right result, so their failure is our fault.
TRUSTED = ("eager", "stock", "patched model", *BOUNDS)
DISAGREES = "its result is not ours"
CLOSE = 1.15  # a peer within this factor of ours gets more rounds
SHORT_SECONDS, SHORT_ROUNDS = 2, 25  # and so does everyone in a race that has been this short
SETTINGS_ON_A_GPU = 2  # of one peer, at once: each may hold a graph's memory

# Which peak to take. The first is for work that keeps nothing between calls.
Memory = Literal["of a call", "from its making"] | None


class Race:
    """`agrees(name, result, our_result)` checks a peer. `launch` is one of the ways in `launching`."""

    def __init__(self, device: torch.device, agrees: Callable[..., bool], launch: Callable = once) -> None:
        self.peaks: dict[str, float] = {}
        self.skipped: dict[str, str] = {}
        self.errors: dict[str, str] = {}  # the messages of those that nobody foresaw
        self._device, self._agrees, self._launch = device, agrees, launch
        self._running: dict[str, tuple[Work, int]] = {}
        self._ratios: dict[str, list[float]] = {}  # to ours in the same round
        self._our_seconds: list[float] = []
        self._expected, self._confirmed, self._spent = None, False, 0.0

    def enter(self, name: str, build: Callable[[], Work], memory: Memory = None) -> None:
        """Ours must be first."""
        with self._may_fail(name):
            if memory == "from its making":
                self.peaks[name] = peak_mib(lambda: self._admit(name, build, memory), self._device)
            else:
                self._admit(name, build, memory)
        if self._device.type == "cuda":
            if len(settings := self._settings_of(name)) > SETTINGS_ON_A_GPU:
                for _ in range(3):
                    self._round(settings)
                for slower in sorted(self._settings_of(name), key=self._ratio)[SETTINGS_ON_A_GPU:]:
                    del self._running[slower]
            gc.collect()

    def run(self, rounds: int, close_rounds: int = 0, lengthen: bool = False) -> None:
        """`rounds` for all but a peer's clearly worse settings; then up to `close_rounds` for close peers."""
        for done in itertools.count():
            peers = [name for name in self._running if name != OURS]
            if done >= rounds and not (lengthen and done < SHORT_ROUNDS and self._spent < SHORT_SECONDS):
                peers = [x for x in peers if x not in BOUNDS and 1 / CLOSE < self._ratio(x) < CLOSE]
                if done >= close_rounds or not peers:
                    return
            self._round(peers)
            for name in (name for name in peers if name in self._running):
                # The margin for noise narrows: twice the best setting after one round, 1.5 times after two.
                best = min(map(self._ratio, self._settings_of(name)))
                if min(self._ratios[name]) > best * max(1 + 1 / (done + 1), CLOSE):
                    del self._running[name]

    def milliseconds(self) -> dict[str, float]:
        """Our median; for a peer, that times its median ratio, in which the machine's drift cancels."""
        ours = 1e3 * statistics.median(self._our_seconds)
        return {OURS: ours} | {name: ours * self._ratio(name) for name in self._ratios}

    def faults(self) -> dict[str, str]:
        """What puts our result, or the suite, in doubt. Another's broken peer does not."""
        odd = {x: DISAGREES for x, reason in self.skipped.items() if reason == DISAGREES}
        trusted = {x: reason for x, reason in (odd | self.errors).items() if x.startswith(TRUSTED)}
        return trusted if self._confirmed else trusted | odd

    def _admit(self, name: str, build: Callable[[], Work], memory: Memory) -> None:
        work = build()
        timed, _ = self._running[name] = self._launch(work)
        if name != OURS:
            self._ratios[name] = []
        if name in BOUNDS:
            return
        results: list[Any] = []
        first_calls = [lambda: results.append(timed())]
        # A second call may still compile or capture, and is the first to hold an optimiser's state.
        if "compiled" in name or self._device.type == "cuda" or memory == "from its making":
            first_calls.append(work)
        for call in first_calls:
            if call is first_calls[-1] and memory == "of a call":
                self.peaks[name] = peak_mib(call, self._device)
            else:
                call()
        if name == OURS:
            self._expected = results.pop()
        elif self._agrees(name, results.pop(), self._expected):
            self._confirmed = True
        else:
            raise Unavailable(DISAGREES)

    def _round(self, peers: list[str]) -> None:
        self._our_seconds.append(ours := self._seconds(OURS))
        for name in (name for name in peers if name in self._running):
            with self._may_fail(name):
                self._ratios[name].append(self._seconds(name) / ours)

    def _seconds(self, name: str) -> float:
        timed, calls = self._running[name]
        self._spent += (seconds := seconds_of(timed))
        return seconds / calls

    def _ratio(self, name: str) -> float:
        return statistics.median(self._ratios[name])

    def _settings_of(self, name: str) -> list[str]:
        return [x for x in self._running if family_of(x) == family_of(name)]

    @contextlib.contextmanager
    def _may_fail(self, name: str) -> Iterator[None]:
        """A peer may lack its package, this device or the memory, at any time. The rest go on."""
        try:
            yield
        except Exception as error:
            if name == OURS:
                raise
            self.skipped[name] = reason_for(error)
            if not isinstance(error, ModuleNotFoundError | torch.OutOfMemoryError | Unavailable):
                self.errors[name] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            for figures in (self._running, self._ratios, self.peaks):
                figures.pop(name, None)
