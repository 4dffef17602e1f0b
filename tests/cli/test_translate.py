import gzip
import json
from itertools import count, islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from cfe_core.data.prompts import Prompts, Task
from cfe_core.evaluate import streaming
from cfe_core.evaluate.decoding import load_translator, n_best, translate
from cfe_core.evaluate.prompting import Prompted
from cfe_core.evaluate.search import Search
from cfe_core.teacher.language_model import Teacher
from cfe_core.teacher.refine import refine
from cfe_core.teacher.rerank import rerank
from tests.commands import output, run
from tests.pretrained import language_model, translator, write_lines
from tests.tokenizers import GERMAN, published, vocabulary

LINES = [GERMAN[0], "", *GERMAN[1:4], ""]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    ours = vocabulary("learnt", folder)
    ours.save(folder / "translator")
    translator(ours).save_pretrained(folder / "translator")

    ours.save(folder / "causal")
    causal = language_model(ours.source_size, eos_token_id=ours.eos_id, pad_token_id=ours.pad_id)
    causal.generation_config.max_new_tokens = 6
    causal.save_pretrained(folder / "causal")
    tasks = Task("de", "en", "sentence"), Task("de", "en", "context")
    Prompts("{source}=", "{context}|{source}=", 1, 256, tasks).save(folder / "causal")

    llm = language_model(420, eos_token_id=list(range(0, 400, 10)))
    llm.save_pretrained(published("gpt2", folder))
    llm.save_pretrained(folder / "chat")
    template = "{{ messages[0].content }}{{ eos_token }}"
    AutoTokenizer.from_pretrained(folder / "gpt2", chat_template=template).save_pretrained(folder / "chat")
    return folder


@pytest.fixture(autouse=True)
def _beside_the_models(models, monkeypatch):
    monkeypatch.chdir(models)


@pytest.mark.parametrize("model", ["translator", "causal"])
def test_n_best_lists_are_a_json_line_for_each_line(model):
    records = [json.loads(line) for line in output(f"translate {model} --n-best 3", LINES)]
    assert [record["line"] for record in records] == [1, 2, 3, 4, 5, 6]
    assert [len(record["candidates"]) for record in records] == [3, 1, 3, 3, 3, 1]
    assert [x["candidates"][0]["text"] for x in records] == output(f"translate {model} --beam 3", LINES)
    assert all(
        (scores := [x["score"] for x in record["candidates"]]) == sorted(scores, reverse=True)
        for record in records
    )


def test_the_llm_reranks_the_whole_beam_and_then_refines(monkeypatch):
    monkeypatch.setattr(streaming, "WINDOW_LINES", 4)
    teacher = Teacher.load("chat")
    lists = [[x.text for x in line] for line in n_best(*load_translator("translator"), LINES, 5)]
    reranked = rerank(teacher, lists)
    command = "translate translator --beam 5 --rerank chat"
    assert output(command, LINES) == reranked != [texts[0] for texts in lists]
    assert output(f"{command} --n-best 2", LINES) == rerank(teacher, [x[:2] for x in lists]) != reranked
    refined = refine(teacher, reranked, seed=7)
    _, out, told = run(f"{command} --refine chat --seed 7", LINES)
    assert out.splitlines() == refined.lines != reranked
    assert f"refined 4 translations: {refined.intact} intact, {refined.empty} empty" in told


def test_gzip_and_another_encoding_change_nothing():
    text = "Der Bäcker\r\n\r\n\r\n"
    expected = translate(*load_translator("translator"), ["Der Bäcker", "", ""])
    assert output("translate translator --encoding cp1252", gzip.compress(text.encode("cp1252"))) == expected


@pytest.mark.parametrize("model", ["translator", "causal"])
def test_line_n_of_the_output_is_that_of_line_n_whatever_the_lines_hold(model, monkeypatch):
    monkeypatch.setattr(streaming, "WINDOW_LINES", 3)
    search = streaming.load_search(model)
    (marker,) = search.translate(GERMAN[:1])
    odd = st.text(
        st.sampled_from("\0\r\t\x85\u2028\u200b\ufeff .") | st.characters(codec="utf-8"), max_size=200
    )

    @settings(max_examples=8)
    @given(st.lists(odd | st.sampled_from(["</s>", "{source}", "\u200bx" * 300]), min_size=1, max_size=3))
    def check(lines):
        results = streaming.translations(search, [x for line in lines for x in (line, GERMAN[0])])
        assert "".join(f"{line}\n" for line in results).splitlines()[1::2] == [marker] * len(lines)

    check()


def test_input_is_read_only_a_window_ahead(monkeypatch):
    monkeypatch.setattr(streaming, "WINDOW_LINES", 3)
    numbers = count()
    results = streaming.translations(streaming.load_search("translator"), map(str, numbers))
    assert len(list(islice(results, 4))) == 4
    assert next(numbers) == 7


def test_a_window_keeps_a_document_whole(monkeypatch, tmp_path):
    monkeypatch.setattr(streaming, "WINDOW_LINES", 2)
    names, prompted = list("aaabb"), Prompted.load("causal")
    expected = prompted.translate(GERMAN[:5], documents=names)
    assert expected != prompted.translate(GERMAN[:5], documents=list("aabbc"))
    command = f"translate causal --documents {write_lines(tmp_path / 'names', names)}"
    assert output(command, [*GERMAN[:5], ""]) == [*expected, ""]
    assert "it has no line 6" in run(command, GERMAN[:6])[2]
    assert "the input has no line 5" in run(command, GERMAN[:4])[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--refine gpt2", "gpt2 has no chat template"),
        ("--rerank gpt2 --beam 1", "give a --beam such as 6"),
        ("--rerank translator", "not a causal language model"),
        ("--refine chat --n-best 2", "leave out --n-best"),
        ("--n-best 3 --beam 2", "not 3"),
        ("--length-penalty nan", "the length penalty must be"),
        ("--beam 100000", "the beam must be"),
        ("--target-lang fr", "has no language tags"),
        ("--template context", "reads no context"),
        ("--encoding klingon", "unknown encoding"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_translated(options, message, monkeypatch):
    monkeypatch.delattr(Search, "_search")
    status, out, error = run(f"translate translator {options}", LINES)
    assert (status, out) == (1, "")
    assert message in error.splitlines()[-1]
