"""Each page's code runs, offline and at toy size, in a folder of stand-ins."""

import json
import re
import shlex
import shutil
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from cfe_core.train import Recipe, train
from cfe_core.train.objectives import OBJECTIVES
from tests.docs import stand_ins
from tests.docs.pages import PAGES, README, ROOT, blocks, spans
from tests.docs.programs import cfe_command, run_program
from tests.docs.shell import run_script

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
# The other pages go on from the data and the runs that the README's commands leave.
FROM_TEXT_FILES = ("data", "e3")


@contextmanager
def toy_setting(folder):
    load = Recipe.load
    with (
        chdir(folder),
        patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        patch.object(Recipe, "load", lambda *given, **more: stand_ins.at_toy_size(load(*given, **more))),
    ):
        yield


def run_page(page):
    """Its shell blocks run as one script, and then its Python blocks as another, whose variables return."""
    code = {"sh": "", "python": ""}
    for block in blocks(page):
        where = f"{page.name}, line {block.map[0] + 1}"
        match block.info:
            case "sh" | "python":  # on the page's own lines, for a traceback
                code[block.info] += "\n" * (block.map[0] + 1 - code[block.info].count("\n")) + block.content
            case "toml":
                Path("recipe.toml").write_text(block.content)
                Recipe.load("recipe.toml").check_all_apply()
            case "json":
                json.loads(block.content)
            case "text":
                assert not re.search(r"^(cfe|make|import) ", block.content, re.MULTILINE), f"{where} is code"
            case _:
                raise AssertionError(f"{where}: mark the block as sh, python, toml, json or text")
    run_script(code["sh"], run_program, FIRST_MACHINE="first")
    variables = stand_ins.variables() if code["python"] else {}
    exec(compile(re.sub(r"vocab_size=\d+", "vocab_size=200", code["python"]), page, "exec"), variables)
    return variables


@pytest.fixture(scope="module")
def text_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    stand_ins.write_files(folder)
    stand_ins.write_models(folder, tmp_path_factory.mktemp("scratch"))
    return folder


@pytest.fixture(scope="module")
def after_readme(text_files, tmp_path_factory):
    folder = shutil.copytree(text_files, tmp_path_factory.mktemp("readme"), dirs_exist_ok=True)
    with toy_setting(folder):
        run_page(README)
    return folder


def test_the_readme_trains_fine_tunes_and_translates(after_readme):
    assert "hinge" in (after_readme / "runs/cfe/log.jsonl").read_text()
    assert (after_readme / "tiny.en").read_text().count("\n") == stand_ins.TEST_SET["de"].count("\n")


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.stem)
def test_a_pages_examples_run(page, request, tmp_path):
    start = request.getfixturevalue("text_files" if page.stem in FROM_TEXT_FILES else "after_readme")
    with toy_setting(shutil.copytree(start, tmp_path / "page")):
        run_page(page)


def test_the_sample_objective_trains_and_logs_its_parts(after_readme, tmp_path):
    with toy_setting(after_readme):
        objective = run_page(ROOT / "docs/architecture.md")["two_draws"]
        with patch.dict(OBJECTIVES, mle=objective):
            train(Recipe.load("tiny"), "data/train", tmp_path)
    line = json.loads((tmp_path / "log.jsonl").read_text().splitlines()[-1])
    assert line["mle"] != line["second_mle"]
    assert line["loss"] == pytest.approx((line["mle"] + line["second_mle"]) / 2)


@each_page
def test_commands_within_sentences_exist_with_their_options(page):
    for span in spans(page):
        if mention := re.fullmatch(r"cfe ([a-z]+)( .*)?", span):
            options = {option for x in cfe_command(mention[1]).params for option in x.opts}
            assert set(re.findall(r"--[\w-]+", span)) <= {*options, "--help"}, span
        elif re.match(r"make |python (-m |\w+/)", span):
            run_program(shlex.split(span))


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ("```sh\ncfe show data/train --limt 3\n```", "--limt"),
        ("```sh\ncfe show data/absent\n```", "data/absent"),
        ("```sh\ncfe translate runs/cfe < absent.de\n```", "bash could not"),
        ("```sh\ntorchrun -m cfe_core.cli train tiny --data a --out b --set widht=2\n```", "widht"),
        ("```sh\nmake absent\n```", "no such target"),
        ("```sh\ncurl absent\n```", "nothing here runs"),
        ("```python\nfrom cfe_core import absent\n```", "cannot import name 'absent'"),
        ("```toml\nwidht = 2\n```", "widht"),
        ("```text\ncfe demo\n```", "is code"),
        ("```\ncfe demo\n```", "mark the block"),
    ],
)
def test_a_stale_example_fails(example, message, text_files, tmp_path):
    (page := tmp_path / "page.md").write_text(example)
    with (
        toy_setting(shutil.copytree(text_files, tmp_path / "files")),
        pytest.raises(Exception, match=message),
    ):
        run_page(page)
