"""Running a metric's own program on files of lines."""

import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from cfe_core.progress import progress


def write_lines(file: Path, lines: Iterable[str]) -> Path:
    """Java and Python end a line at a CR too, which would shift all that follow. It becomes a space."""
    with file.open("w", encoding="utf-8", newline="\n") as stream:
        stream.writelines(line.replace("\r", " ").replace("\n", " ") + "\n" for line in lines)
    return file


def run(name: str, command: Sequence[str | Path]) -> str:
    """The program's standard output. Its failure is one line: the last that is no part of a stack."""
    with progress(name, 1) as bar:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
        )
        bar.advance()
    if done.returncode:
        reasons = [line for line in done.stderr.splitlines() if line and not line[0].isspace()]
        raise ValueError(f"{name} failed with status {done.returncode}: {(reasons or ['no message'])[-1]}")
    return done.stdout
