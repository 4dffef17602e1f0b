"""The `cfe` command. Each subcommand parses its options, and imports and calls the library."""

import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence

import typer

from cfe_core.cli.average import average
from cfe_core.cli.compare import compare
from cfe_core.cli.demo import demo
from cfe_core.cli.evaluate import evaluate
from cfe_core.cli.info import info
from cfe_core.cli.prepare import prepare
from cfe_core.cli.report import report
from cfe_core.cli.score import score
from cfe_core.cli.show import show
from cfe_core.cli.train import train
from cfe_core.cli.translate import translate

app = typer.Typer(
    help="Train translation models on fused kernels, from raw text to BLEU.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (demo, prepare, show, score, train, average, translate, evaluate, report, compare, info):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: results on standard output, a mistake as one line on standard error."""
    # Importing torch and transformers makes a great many lasting objects. Each full collection walks
    # them all, and so does the one at exit.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)
    # Both libraries read these when they are first imported.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")  # Marian never calls it
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="\n")
    try:
        app(arguments, prog_name="cfe")
    except (ValueError, OSError) as error:
        print(f"error: {_describe(error)}", file=sys.stderr)
        sys.exit(1)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return str(error)
