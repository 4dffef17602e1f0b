"""Running `cfe` in this process, as a shell would."""

import io
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest

from cfe_core.cli import main


def run(command: str, stdin: bytes | list[str] = b"") -> tuple[int, str, str]:
    """The exit status, standard output and standard error, under a locale that knows only ASCII."""
    data = stdin if isinstance(stdin, bytes) else "".join(f"{line}\n" for line in stdin).encode()
    out, err = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True), io.StringIO()
    with (
        patch("sys.stdin", io.TextIOWrapper(io.BytesIO(data), "ascii")),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main(command.split())
    return stop.value.code, out.buffer.getvalue().decode(), err.getvalue()


def output(command: str, stdin: bytes | list[str] = b"") -> list[str]:
    """The lines from a command that must succeed."""
    status, out, err = run(command, stdin)
    assert status == 0, err
    return out.splitlines()
