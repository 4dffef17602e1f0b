"""The progress bar of every command: on standard error, with tokens a second and the time left."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

PLAIN_LINE_SECONDS = 30.0  # between lines, where standard error is a file or a pipe


class _Console(Console):
    """Work outlives whatever reads its progress: Ctrl-C ends a `tee` before the run has saved."""

    def on_broken_pipe(self) -> None:
        self.quiet = True


class Bar:
    """The state of one job. Rates count only the work done since the bar opened."""

    def __init__(self, title: str, total: int | None, done: int, console: Console) -> None:
        self._title, self._total, self._console = title, total, console
        self._done = self._done_at_start = done
        self._tokens, self._note = 0, ""
        self._started = self._last_line = time.monotonic()

    def advance(self, steps: int = 1, *, tokens: int = 0, note: str | None = None) -> None:
        """Count finished work. A note stays until the next one replaces it."""
        self._done += steps
        self._tokens += tokens
        if note is not None:
            self._note = note
        if not self._console.is_interactive and time.monotonic() - self._last_line >= PLAIN_LINE_SECONDS:
            self._last_line = time.monotonic()
            self.print(f"{self._title}  {self._status()}")

    def print(self, text: str) -> None:
        """Write a line above the bar."""
        with suppress(OSError):
            self._console.print(Text(text), soft_wrap=True)

    def _status(self) -> str:
        seconds = max(time.monotonic() - self._started, 1e-9)
        parts = [f"{self._done:,}" if self._total is None else f"{self._done:,}/{self._total:,}"]
        if self._tokens:
            parts.append(f"{self._tokens / seconds:,.0f} tokens/s")
        if self._total is not None and self._done_at_start < self._done < self._total:
            left = seconds * (self._total - self._done) / (self._done - self._done_at_start)
            parts.append(f"{timedelta(seconds=round(left))} left")
        else:
            parts.append(f"{timedelta(seconds=round(seconds))} elapsed")
        return "  ".join([*parts, self._note]).rstrip()

    def __rich__(self) -> Table:
        row = Table.grid(padding=(0, 2))
        row.add_row(Text(self._title), ProgressBar(self._total, self._done, width=20), Text(self._status()))
        return row


@contextmanager
def progress(title: str, total: int | None = None, *, done: int = 0, quiet: bool = False) -> Iterator[Bar]:
    """Show a bar for the length of the block; `done` is the work that a resumed job has behind it."""
    console = _Console(stderr=True, quiet=quiet)
    bar = Bar(title, total, done, console)
    if console.is_interactive:
        with Live(bar, console=console, refresh_per_second=2, redirect_stdout=False):
            yield bar
    else:
        yield bar
