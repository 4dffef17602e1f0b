"""A run's log: the means that make a line, and the files that take it."""

import json
import os
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cfe_core.data.staging import sync, writing

LINES, EVENTS = "log.jsonl", "tensorboard"


class Meter:
    """Means over the tokens since the last log line, kept on the device until they are asked for."""

    def __init__(self, device: torch.device, sums: dict[str, float] | None = None, tokens: int = 0) -> None:
        """`sums` and `tokens` are an earlier meter's `state`."""
        self._names, self._tokens = list(sums or ()), tokens
        self._sums = torch.tensor(list(sums.values()) if sums else 0.0, dtype=torch.float32, device=device)
        self._untimed, self._started = tokens, time.perf_counter()

    def add(self, means: dict[str, Tensor], tokens: int) -> None:
        self._names = self._names or list(means)
        self._sums = self._sums + torch.stack([means[name] for name in self._names]) * tokens
        self._tokens += tokens

    def sums(self) -> dict[str, float]:
        return dict(zip(self._names, self._sums.view(-1).tolist(), strict=False))

    def state(self) -> dict[str, Any]:
        return {"sums": self.sums(), "tokens": self._tokens}

    def means(self) -> dict[str, float]:
        means = {name: x / self._tokens for name, x in self.sums().items()}
        seconds = time.perf_counter() - self._started
        return means | {"tokens_per_second": (self._tokens - self._untimed) / seconds}


class Log:
    """JSON lines, and if asked the same numbers as TensorBoard's events."""

    def __init__(self, folder: Path, tensorboard: bool) -> None:
        if tensorboard and find_spec("tensorboard") is None:
            raise ValueError("the recipe asks for tensorboard, which is missing: pip install tensorboard")
        self._file, self._tensorboard = folder / LINES, tensorboard
        self._events = folder / EVENTS / f"events.out.tfevents.{time.time():.6f}"

    def rewind(self, size: int) -> None:
        """Drops what was written after `sync` gave this size, and any half line that a copy has left."""
        lines = self._file.read_bytes() if self._file.exists() else b""
        if (end := lines.rfind(b"\n", 0, size) + 1) < len(lines):
            os.truncate(self._file, end)

    def open(self, step: int) -> None:
        """For the lines after `step`."""
        self._file.touch()
        if self._tensorboard:
            earlier = [] if self._events.parent.exists() else self._file.read_bytes().splitlines()
            # A start makes TensorBoard forget what a killed process logged from that step on.
            start = {"step": 0 if earlier else step + 1, "session_log": {"status": "START"}}
            self._record({"file_version": "brain.Event:2"}, start, *(_event(json.loads(x)) for x in earlier))

    def write(self, line: dict[str, Any]) -> None:
        with writing(self._file), self._file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        if self._tensorboard:
            self._record(_event(line))

    def sync(self) -> int:
        """Returns the size, which no crash can now undo."""
        sync(self._file)
        return self._file.stat().st_size

    def _record(self, *events: dict[str, Any]) -> None:
        """Not through `SummaryWriter`, whose thread meets a full disk with a traceback."""
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

        self._events.parent.mkdir(exist_ok=True)
        with writing(self._events), self._events.open("ab") as file:
            for fields in events:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


def _event(line: dict[str, Any]) -> dict[str, Any]:
    numbers = {name: x for name, x in line.items() if name != "step" and not isinstance(x, str)}
    values = [{"tag": name, "simple_value": x} for name, x in numbers.items()]
    return {"step": line["step"], "summary": {"value": values}}
