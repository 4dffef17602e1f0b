"""What becomes of each program that the manual calls. One that is not named here is an error."""

import argparse
import re
import runpy
from unittest.mock import patch

import pytest
import typer
from torch.distributed.run import parse_args as parse_torchrun

from cfe_core.cli import app
from cfe_core.train import Recipe
from cfe_core.train.parallel.layout import Layout
from tests.commands import output
from tests.docs.pages import ROOT
from tests.docs.stand_ins import TEST_SET

_CFE = typer.main.get_command(app)


def run_program(words: list[str], stdin: bytes = b"") -> str:
    match words:
        case ["cfe", *arguments]:
            parse_cfe(arguments)
            return "".join(f"{line}\n" for line in output(_at_toy_size(" ".join(arguments)), stdin))
        case ["torchrun", *arguments]:
            _parse_launch(arguments)
        case ["make", *arguments]:
            targets = re.findall(r"^([\w-]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
            assert {x for x in arguments if "=" not in x} <= set(targets), f"no such target: {words}"
        case ["pip", "install", *_] | ["python3", "-m", "venv", _]:
            pass  # they install from the network
        case ["sacrebleu", "-t", *_, "--echo", side]:  # it downloads a test set
            return TEST_SET["de" if side == "src" else "en"]
        case ["python", *arguments]:
            _parse_script(arguments)
        case _:
            raise AssertionError(f"nothing here runs or parses {words}")
    return ""


def cfe_command(name: str):
    command = _CFE.get_command(typer.Context(_CFE), name)
    assert command, f"cfe has no command {name}"
    return command


def parse_cfe(arguments: list[str]) -> dict:
    name, *rest = arguments
    return cfe_command(name).make_context(name, rest).params


def _at_toy_size(command: str) -> str:
    """METEOR and COMET are programs of their own, which tests/evaluate runs."""
    command = re.sub(r"--vocab-size \d+", "--vocab-size 200", command)
    command = re.sub(r"--(meteor|comet) \S+", "", command)
    return command + " --seeds 1" * command.startswith("compare")


def _parse_launch(arguments: list[str]) -> None:
    """It needs its cards to run. Its recipe must load, and divide the ranks that it asks for."""
    launch = parse_torchrun(arguments)
    assert (launch.module, launch.training_script) == (True, "cfe_core.cli")
    options = parse_cfe(launch.training_script_args)
    if "recipe" in options:
        recipe = Recipe.load(options["recipe"], options["settings"] or ())
        layout = Layout.of(recipe, int(launch.nnodes.partition(":")[0]) * int(launch.nproc_per_node))
        assert recipe.accumulate >= layout.data * layout.pipeline


def _parse_script(arguments: list[str]) -> None:
    """Benchmarks and experiments have their own tests, so they stop here once they know their options."""
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, _=None):
        parse(parser, arguments[2 if arguments[0] == "-m" else 1 :])
        raise SystemExit("parsed")

    with (
        patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        pytest.raises(SystemExit, match="parsed"),
    ):
        if arguments[0] == "-m":
            runpy.run_module(arguments[1], run_name="__main__")
        else:
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
