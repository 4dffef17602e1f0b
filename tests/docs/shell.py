"""Runs a script in bash, but its programs in this process, where torch is imported already."""

import subprocess
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

# With no PATH, every program ends in the handler: a request is its words, and its streams are two files.
_PRELUDE = r"""
set -euo pipefail
shopt -s failglob
PATH=/nonexistent
exec 3<&0 4>&1 </dev/null >/dev/null
command_not_found_handle() {
    command -p cat >"$STREAMS/in"
    printf '%s\0' "$@" >&4
    echo >&4
    read -r <&3 || exit
    command -p cat "$STREAMS/out"
}
comet/bin/pip() { pip "$@"; }  # bash searches no PATH for a name with a slash
"""


def run_script(script: str, program: Callable[[list[str], bytes], str], **variables: str) -> None:
    """`program` gets each command's words and its standard input, and returns its standard output."""
    with (
        TemporaryDirectory() as streams,
        subprocess.Popen(
            ["bash", "-c", _PRELUDE + script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"STREAMS": streams, **variables},
            bufsize=0,
        ) as bash,
    ):
        for request in bash.stdout:
            printed = program(request.decode().split("\0")[:-1], Path(streams, "in").read_bytes())
            Path(streams, "out").write_bytes(printed.encode())
            bash.stdin.write(b"\n")
    assert bash.returncode == 0, "bash could not run the script: see its standard error"
