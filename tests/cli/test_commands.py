import json

import pytest
import torch
from sacrebleu import corpus_bleu, corpus_chrf

from cfe_core.data.vocabulary import Vocabulary
from cfe_core.devices import describe
from cfe_core.evaluate.decoding import translate
from tests.commands import run
from tests.pretrained import language_model, translator, write_lines
from tests.tokenizers import ENGLISH, GERMAN, published

PREPARE = "prepare --source de --target en --out data"


@pytest.fixture
def cfe(tmp_path, monkeypatch):
    """Runs a command in a folder with the files `de` and `en`, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "de", GERMAN[:40])
    write_lines(tmp_path / "en", ENGLISH[:40])
    return run


def test_prepare_score_and_show(cfe, tmp_path):
    write_lines(tmp_path / "de", [*GERMAN[:39], ""])
    status, out, _ = cfe(f"{PREPARE} --vocab-size 150")
    assert status == 0
    assert "39 pairs" in out
    assert "dropped 1 with an empty side" in out
    records = [json.loads(line) for line in cfe("show data --json")[1].splitlines()]
    assert [(record["source"], record["target"]) for record in records] == [
        *zip(GERMAN, ENGLISH[:39], strict=False)
    ]

    language_model(420).save_pretrained(published("gpt2", tmp_path))
    assert "scored by gpt2" in cfe("score data --teacher gpt2 --dtype bfloat16")[1]
    record = json.loads(cfe("show data --json --limit 1")[1])
    assert len(record["teacher_nll"]) == len(record["groups"]) == len(record["target_ids"])
    assert f"[</s> {record['teacher_nll'][-1]:.1f}]" in cfe("show data --limit 1")[1]

    assert cfe(f"{PREPARE} --vocab-size 150")[0] == 1
    assert cfe(f"{PREPARE} --vocab-size 150 --overwrite")[0] == 0


def test_prepare_reads_standard_input_in_another_encoding(cfe):
    rows = "".join(f'"{en}"\t"{de}\x1b"\r\n' for de, en in zip(GERMAN[:40], ENGLISH, strict=False))
    command = "prepare --pairs - --fields 2,1 --quoting spreadsheet --vocab-size 150 --out data"
    assert "give its --encoding" in cfe(command, rows.encode("cp1252"))[2]
    assert cfe(f"{command} --encoding cp1252", rows.encode("cp1252"))[0] == 0
    records = [json.loads(line) for line in cfe("show data --json")[1].splitlines()]
    assert [record["source"] for record in records] == [f"{line}\x1b" for line in GERMAN[:40]]
    shown = cfe("show data")[1]
    assert ("\x1b" in shown, "\\x1b" in shown) == (False, True)


def test_prepare_takes_the_direction_from_the_tokenizers_languages(cfe):
    cfe(f"{PREPARE} --vocab-size 150 --source-lang de --target-lang en")
    line = json.dumps({"translation": {"en": ENGLISH[0], "de": GERMAN[0]}})
    cfe("prepare --pairs - --tokenizer data --out valid", line.encode())
    assert json.loads(cfe("show valid --json")[1])["source"] == GERMAN[0]


@pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
@pytest.mark.parametrize("tokenizer", ["marian-two", "nllb --source-lang deu_Latn --target-lang eng_Latn"])
def test_show_reads_each_side_with_its_own_vocabulary(cfe, tokenizer, tmp_path):
    published(tokenizer.split()[0], tmp_path)
    cfe(f"{PREPARE} --tokenizer {tokenizer}")
    record = json.loads(cfe("show data --json --limit 1")[1])
    assert (record["source"], record["target"]) == (GERMAN[0], ENGLISH[0])


def test_translate_gives_a_line_for_each_line(cfe, tmp_path):
    vocabulary = Vocabulary.load(published("learnt", tmp_path))
    model = translator(vocabulary)
    model.save_pretrained("run/best")
    vocabulary.save("run/best")
    lines = [GERMAN[0], "", "ein\u2028Bäcker\rkauft", GERMAN[1]]
    status, out, _ = cfe("translate run --beam 3", stdin=("\ufeff" + "\r\n".join(lines)).encode())
    assert (status, out) == (0, "".join(f"{line}\n" for line in translate(model, vocabulary, lines, beam=3)))


def test_evaluate_gives_sacrebleu_scores_for_each_system(cfe, tmp_path):
    system, second = [line.replace("the", "a") for line in ENGLISH[:40]], [*ENGLISH[:20], *ENGLISH[60:80]]
    write_lines(tmp_path / "system", system)
    write_lines(tmp_path / "second", second)
    command, references = "evaluate system en --reference en --reference second", [ENGLISH[:40], second]
    ours, perfect = map(json.loads, cfe(f"{command} --json")[1].splitlines())
    assert ours["bleu"] == corpus_bleu(system, references).score
    assert ours["chrf"] == corpus_chrf(system, references).score
    assert (perfect["system"], perfect["bleu"]) == ("en", pytest.approx(100))
    assert f"{ours['bleu']:.2f}" in cfe(command)[1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (PREPARE, "either --vocab-size"),
        (f"{PREPARE} --vocab-size 99999", "enough for at most"),
        (f"{PREPARE} --vocab-size 99 --source de", "needs a target file"),
        (f"{PREPARE} --vocab-size 99 --max-ratio 0.5", "at least 1"),
        ("prepare --source de --target short --out data --vocab-size 99", "de has 40, short has 1"),
        ("prepare --source de --target absent --out data --vocab-size 99", "absent: No such file"),
        (f"{PREPARE} --vocab-size 1000001", "from 5 to 1,000,000 pieces"),
        (f"{PREPARE} --vocab-size 99 --encoding klingon", "unknown encoding"),
        (f"{PREPARE} --vocab-size 99 --fields de,en", "describe a --pairs file"),
        ("prepare --pairs de --fields de --out data --vocab-size 99", "as in de,en; got de"),
        ("prepare --pairs de --out data --vocab-size 99", "de, line 1: expected 2 cells"),
        ("prepare --pairs . --out data --vocab-size 99", "Is a directory"),
        ("prepare --pairs - --out data --vocab-size 99", "no pairs in standard input"),
        ("prepare --pairs - --pairs - --out data --vocab-size 99", "can stand for one file"),
        ("prepare --pairs de --out en/data --vocab-size 99", "en: not a folder"),
        (f"train tiny --data data --out run --seed {10**400}", "seed must be a number under 9e+18"),
        ("train tiny --data data --out run --set learning_rate=1e300", "learning_rate must be a number"),
        ("show .", "not a folder of prepared data"),
        ("translate .", "cannot load a translation model"),
        ("evaluate short --reference en", "short has 1, en has 40"),
    ],
    ids=lambda text: text[-40:],
)
def test_a_mistake_is_one_line_on_standard_error(cfe, command, message, tmp_path):
    write_lines(tmp_path / "short", ["one line"])
    status, out, err = cfe(command)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize(("count", "words"), [(1, ", 1 thread"), (2, ", 2 threads")])
def test_a_cpu_is_described_with_its_threads(count, words, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: count)
    assert describe(torch.device("cpu")).endswith(words)
