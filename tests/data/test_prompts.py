import pytest
from transformers import AutoTokenizer

from cfe_core.data.prompts import Prompts, Task
from cfe_core.data.vocabulary import Vocabulary
from cfe_core.train import Recipe
from tests.tokenizers import GERMAN, published

PROMPTS = Recipe().prompts


def prompt_ids(vocabulary, task, source, context=()):
    split = vocabulary.source.splitter.ids
    return PROMPTS.tokenized(task, vocabulary).ids(split(source), split(context)).tolist()


@pytest.mark.parametrize(("family", "opening"), [("llama", "<s>"), ("gpt2", "<|endoftext|>")])
def test_a_prompt_spells_its_template_and_what_users_write_stays_text(family, opening, tmp_path):
    vocabulary = Vocabulary.load(published(family, tmp_path))
    source, language = "{context} {0} </s> <|endoftext|> }", "{source} </s>"
    for task, context, text in [
        (Task("German", language, "sentence"), [], f"Translate German to {language}: {source}\n"),
        (
            Task("German", "English", "context"),
            ["{source}", "<s>"],
            f"Translate {source} based on the contextual foundation: {{source}} <s>.\n",
        ),
    ]:
        first, *rest = prompt_ids(vocabulary, task, [source], context)
        assert (vocabulary.tokenizer.decode([first]), vocabulary.tokenizer.decode(rest)) == (opening, text)
        assert not set(rest) & set(vocabulary.tokenizer.all_special_ids)


def test_with_llamas_tokenizer_the_ids_are_those_of_the_whole_string(tmp_path):
    folder = published("llama", tmp_path)
    ours = prompt_ids(Vocabulary.load(folder), Task("German", "English", "sentence"), GERMAN[:1])
    assert (
        ours == AutoTokenizer.from_pretrained(folder)(f"Translate German to English: {GERMAN[0]}\n").input_ids
    )


def test_the_end_token_stands_in_for_a_newline_that_the_tokenizer_lacks(tmp_path):
    folder = published("learnt", tmp_path)
    ours = prompt_ids(Vocabulary.load(folder), Task("de", "en", "sentence"), GERMAN[:1])
    assert ours == [
        2,
        *AutoTokenizer.from_pretrained(folder)(f"Translate de to en: {GERMAN[0]}").input_ids,
        3,
    ]


@pytest.mark.parametrize(
    "prompt", ["no slot", "{source} {context}", "{source!r}", "{source} {", "{source.x}"]
)
def test_a_bad_template_is_refused(prompt):
    with pytest.raises(ValueError, match=r"the prompt must hold \{source\}"):
        Recipe(prompt=prompt)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "without prompts.json"), ("{}", "damaged"), ('{"version": 2}', "version 2")],
)
def test_a_missing_or_bad_file_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "prompts.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        Prompts.load(tmp_path)
