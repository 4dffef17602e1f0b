"""Processes for calls that may raise, hang, crash or leave the GPU unusable, without harm to the rest."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

OUT_OF_TIME = "out of time"


class Failure(NamedTuple):
    reason: str


def _is_usable() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _serve(connection: Connection) -> None:
    while True:
        call = connection.recv()
        try:
            connection.send((call(), True))
        except Exception as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:500]
            connection.send((Failure(reason), _is_usable()))


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()


class Workers:
    def __init__(self) -> None:
        self._idle: list[_Worker] = []

    def map(
        self, calls: Sequence[Callable[[], Any]], at_once: int, deadline: float, patience: float
    ) -> list[Any]:
        """Each call's result or `Failure`. None starts after the deadline, or outlasts `patience` seconds."""
        results: list[Any] = [Failure(OUT_OF_TIME)] * len(calls)
        waiting, busy = list(enumerate(calls)), {}
        while True:
            while waiting and len(busy) < at_once and time.monotonic() < deadline:
                worker, (number, call) = self._idle.pop() if self._idle else _Worker(), waiting.pop(0)
                worker.connection.send(call)
                busy[worker] = number, time.monotonic() + patience
            if not busy:
                return results
            ready = wait([worker.connection for worker in busy], timeout=0.1)
            for worker, (number, limit) in list(busy.items()):
                if worker.connection in ready:
                    try:
                        results[number], usable = worker.connection.recv()
                    except (EOFError, ConnectionError):
                        results[number], usable = Failure("its process died"), False
                elif time.monotonic() > limit:
                    results[number], usable = Failure(f"took over {patience:g} seconds"), False
                else:
                    continue
                del busy[worker]
                if usable:
                    self._idle.append(worker)
                else:
                    worker.stop()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().stop()
