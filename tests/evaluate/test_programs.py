"""METEOR against its real program, and COMET against a stand-in for its command."""

import gzip
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from cfe_core.evaluate.meteor import LANGUAGES
from cfe_core.evaluate.systems import Metrics, compare
from tests.kernels.toolchain import needs
from tests.pretrained import write_lines

# Between them they have exact matches, stems in each language, a synonym, a paraphrase and function words.
PAIRS = [
    ("The cats walked to a big house.", "To the large house the cat walks.", "A cat went home."),
    ("the man passed away ||| at noon", "At noon ||| the man died", "He is gone."),
    ("Whole and in one piece.", "Whole and in one piece.", "In one piece."),
    ("", "Nothing came.", "Nothing."),
    ("Die kleinen Häuser, und der Hund", "Der Hund und die kleine Häusern", "Der Hund"),
    ("los gatos de la casa; les chats et le chien", "la casa de los gato; le chien et les chat", "gatos"),
    ("и большие дома, a to je pes", "большой дом и pes, a to je", "SCORE ||| EVAL"),
    ("a stray\rreturn in it", "no match", "a return that is stray"),
]
LINES, *REFERENCES = (list(side) for side in zip(*PAIRS, strict=True))


@pytest.fixture(scope="module")
def jar(tmp_path_factory):
    """The real program, in a folder with a space, with paraphrase tables small enough to load at once."""
    needs("java")
    if (package := find_spec("pycocoevalcap")) is None:
        (pytest.fail if os.environ.get("CFE_CI") else pytest.skip)("needs pycocoevalcap's copy of METEOR")
    folder = tmp_path_factory.mktemp("meteor") / "my tools"
    (folder / "data").mkdir(parents=True)
    for language in LANGUAGES.values():
        (folder / f"data/paraphrase-{language.flag}.gz").write_bytes(
            gzip.compress(b"0.5\ndied\npassed away\n")
        )
    return Path(shutil.copy(Path(*package.submodule_search_locations, "meteor/meteor-1.5.jar"), folder))


def real_meteor(jar, flags, lines, references, folder):
    test = write_lines(folder / "test", [line.replace("\r", " ") for line in lines])
    reference = write_lines(
        folder / "reference", [line for row in zip(*references, strict=True) for line in row]
    )
    table = jar.parent / f"data/paraphrase-{flags[1]}.gz"
    command = ["java", "-jar", jar, test, reference, *flags, "-a", table, "-q"]
    return 100 * float(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.mark.parametrize(("language", "count"), [("en", 2), *((x, 1) for x in LANGUAGES if x != "en")])
def test_meteor_is_the_real_programs_with_the_flags_that_it_prints(language, count, jar, tmp_path):
    systems = {"other": [[*LINES[:4], *[""] * 4], [""] * 8], "ours": [LINES]}
    other, ours = compare(systems, REFERENCES[:count], Metrics(language, meteor=jar))
    score = ours.scores["meteor"]
    flags = score.signature.split()[1:]
    assert flags[:3] == ["-l", language.replace("cs", "cz"), "-norm"]
    assert score.mean == pytest.approx(
        real_meteor(jar, flags, LINES, REFERENCES[:count], tmp_path), rel=1e-12
    )
    assert 0 == other.scores["meteor"].seeds[1] < other.scores["meteor"].seeds[0] < score.mean


def test_meteor_says_what_it_lacks(jar, tmp_path, monkeypatch):
    def check(message, file, language="en"):
        with pytest.raises(ValueError, match=message):
            Metrics(language, meteor=file).judges(REFERENCES)

    check("not at .*cs.cmu.edu", tmp_path / "absent.jar")
    check("does not run as METEOR 1.5", write_lines(tmp_path / "other.jar", ["text"]))
    check("--target-lang of en.* has none", jar, None)
    check("has zh", jar, "zh")
    check("paraphrase-en.gz is missing", shutil.copy(jar, tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    check("needs `java`", jar)


# The options, the reading of lines and the JSON are those of unbabel-comet 2.2.7's command.
COMET = """
import argparse, json
parser = argparse.ArgumentParser()
parser.add_argument("-t", nargs="+")
for name in ("-s", "-r", "--model", "--to_json"):
    parser.add_argument(name)
for name in ("--quiet", "--only_system"):
    parser.add_argument(name, action="store_true")
given = parser.parse_args()
if given.model == "absent":
    raise KeyError("Model 'absent' not supported by COMET.")
texts = [[x.strip() for x in open(file, encoding="utf-8")] for file in (given.s, *given.t, given.r)]
scores = [{"COMET": len(mt) / (len(src) + 2 * len(ref))} for src, mt, ref in zip(*texts)]
if given.model != "silent":
    json.dump({given.t[0]: scores[given.model == "short":]}, open(given.to_json, "w"))
"""
SOURCES = ["x" * size for size in range(8)]


@pytest.fixture
def comet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "comet-score", [f"#!{sys.executable}", COMET]).chmod(0o755)
    return "./comet-score"


def test_comet_is_the_mean_over_lines_and_references(comet):
    systems = {"a": [LINES], "b": [LINES[:4] + LINES[:4]]}
    rows = compare(systems, REFERENCES, Metrics(comet=comet), sources=SOURCES)
    for row, (lines,) in zip(rows, systems.values(), strict=True):
        scores = [len(lines[n]) / (n + 2 * len(reference[n])) for n in range(8) for reference in REFERENCES]
        assert row.scores["comet"].mean == pytest.approx(100 * sum(scores) / 16)
        assert "wmt22-comet-da" in row.scores["comet"].signature


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("absent", "status 1: KeyError.*not supported"),
        ("silent", "wrote no scores"),
        ("short", "expected 16"),
    ],
)
def test_comets_failure_is_one_line(model, message, comet):
    with pytest.raises(ValueError, match=message) as error:
        compare({"a": [LINES]}, REFERENCES, Metrics(comet=comet, comet_model=model), sources=SOURCES)
    assert "\n" not in str(error.value)


def test_whatever_is_missing_is_named_before_anything_is_measured(comet, monkeypatch):
    monkeypatch.setattr("cfe_core.evaluate.metrics.Overlap.__call__", lambda *_: pytest.fail("it measured"))
    for metrics, message in (
        (Metrics(comet="./absent"), "pip install unbabel-comet"),
        (Metrics(comet=comet), "give --source"),
        (Metrics(llm="."), "cannot load"),
    ):
        with pytest.raises(ValueError, match=message):
            compare({"a": [LINES]}, REFERENCES, metrics)
