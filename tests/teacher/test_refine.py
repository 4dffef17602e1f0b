from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, TopPLogitsWarper

from cfe_core.teacher.language_model import Teacher
from cfe_core.teacher.refine import Refiner, refine, sentence_in
from cfe_core.teacher.sampling import Request, Sampler, draw
from tests.pretrained import language_model
from tests.tokenizers import ENGLISH, published

CHAT = (
    "{{ bos_token }}Be brief.{{ eos_token }}{% for x in messages %}[{{ x.role }}] {{ x.content }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
ASKED = (
    '"\n\nIf there are minor mistakes in the above sentence, please correct them and make this sentence more '
    "fluent. If there is no mistake, keep it intact. Only output the result. No explanation."
)


def teacher_of(family, folder, template=CHAT):
    tokenizer = AutoTokenizer.from_pretrained(published(family, folder), chat_template=template)
    model = language_model(len(tokenizer), max_position_embeddings=512, eos_token_id=tokenizer.eos_token_id)
    return Teacher(model, tokenizer, "tiny")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return teacher_of("gpt2", tmp_path_factory.mktemp("teacher"))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_prompt_is_the_papers_in_the_chat_template_and_text_stays_text(family, tmp_path):
    refiner = Refiner(teacher_of(family, tmp_path))
    tokenizer = refiner.tokenizer

    def stock(text):
        messages = [{"role": "user", "content": f'"{text}{ASKED}'}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    for text in (ENGLISH[0], "{translation} {0} {{ 7 * 7 }} {% raw %} %s"):
        assert refiner.prompt(text) == stock(text)
    text = f"a{tokenizer.eos_token}b"
    ours, end = refiner.prompt(text), tokenizer.eos_token_id
    assert ours.count(end) == stock("a").count(end) == stock(text).count(end) - 1
    assert text in tokenizer.decode(ours, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "has no chat template"), ("{{ raise_exception('no') }}", r"fails \(no\)"), ("Hello", "drops")],
)
def test_an_llm_that_cannot_be_asked_is_refused(template, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        refine(teacher_of("gpt2", tmp_path, template), [], seed=1)


def test_an_answer_depends_on_the_seed_and_its_own_line_alone(teacher, monkeypatch):
    monkeypatch.setattr(
        teacher.model.generation_config, "eos_token_id", list(range(0, 400, 10))
    )  # to end soon
    lines = ENGLISH[:8]
    together = refine(teacher, lines, seed=1).lines
    assert sum(new != old for new, old in zip(together, lines, strict=True)) > 4
    assert refine(teacher, lines, seed=2).lines != together
    monkeypatch.setattr("cfe_core.teacher.sampling.BATCH_TOKENS", 600)
    assert refine(teacher, lines[:1:-1], seed=1).lines == together[:1:-1]


def test_a_line_is_kept_unless_the_llm_gives_a_whole_other_one(teacher, monkeypatch, capsys):
    said = {
        "One.": ' "One."<|endoftext|>',
        "Two": "Sure, here it is:\n\nTwo.\nI added a full stop.",
        "Three.": " \n<|endoftext|>",
        "Four.": "Four" + " and" * 99,
    }
    tokenizer = teacher.splitter.tokenizer

    def answers(_, requests):
        for index, request in enumerate(requests):
            whole = tokenizer(said[tokenizer.decode(request.prompt).split('"')[1]]).input_ids[: request.limit]
            starts = (whole[:stop] for stop in range(1, len(whole)))
            yield {index: next(filter(request.is_complete, starts), whole)}

    monkeypatch.setattr(Sampler, "answers", answers)
    long = " ".join(ENGLISH[:30])
    assert refine(teacher, [*said, "", " One.", long], seed=1) == (
        ["One.", "Two.", "Three.", "Four.", "", " One.", long],
        2,
        3,
    )
    assert "1 lines are too long" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("original", "answer", "sentence"),
    [
        ("a", "“b”", "b"),
        ("a", "```\nb\n```", "b"),
        ("a:", "b:\nc", "b:"),
        ('"a," he said, "b"', '"a," he said, "b"', '"a," he said, "b"'),
        ('"a"', '"b"', '"b"'),
        ('"a"', '""b""', '"b"'),
        ("a", 'Here it is:\n""', ""),
    ],
)
def test_the_sentence_in_an_answer(original, answer, sentence):
    assert sentence_in(answer, original) == sentence


@given(st.text(st.sampled_from('a":\n\r\x85\u2028\0 ')))
def test_whatever_the_llm_says_is_one_line(answer):
    assert len(f"{sentence_in(answer, 'a')}.".splitlines()) == 1


def test_tokens_are_drawn_as_from_the_nucleus_of_transformers():
    logits = torch.tensor([[0.04, 0.5, 0.01, 0.12, 0.07, 0.26]]).log()
    expected = TopPLogitsWarper(0.9)(None, logits).softmax(1)[0]
    shares = draw(logits.softmax(1).expand(20_000, -1), [Random(0)] * 20_000, 0.9).bincount() / 20_000
    torch.testing.assert_close(shares, expected, atol=0.011, rtol=0)  # three standard errors
    assert torch.equal(shares == 0, expected == 0)


@pytest.mark.parametrize(
    ("family", "settings", "shared"),
    [("llama", {}, 4), ("gpt2", {}, 4), ("mistral", {"sliding_window": 5}, 0)],
)
def test_answers_are_those_of_one_plain_forward_a_token_and_nothing_is_read_twice(family, settings, shared):
    model = language_model(50, family, **settings)
    prompts = [[3, 4, 5, 6, *range(7 + row, 9 + 3 * row)] for row in range(4)]
    expected = []
    for row, prompt in enumerate(prompts):
        ids, random = list(prompt), Random(row)
        for _ in range(3 + 2 * row):
            ids += draw((model(torch.tensor([ids])).logits[:, -1] / 0.7).softmax(1), [random], 0.8).tolist()
        expected.append(ids[len(prompt) :])

    shapes = []
    model.get_input_embeddings().register_forward_hook(lambda _, x, __: shapes.append(tuple(x[0].shape)))
    requests = [Request(x, 3 + 2 * row, Random(row), lambda _: False) for row, x in enumerate(prompts)]
    assert list(Sampler(model, 0.7, 0.8).answers(requests)) == [dict(enumerate(expected))]
    assert shapes == [(1, 4), (4, 12 - shared), *((rows, 1) for rows in (4, 4, 3, 3, 2, 2, 1, 1))]
