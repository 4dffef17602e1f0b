"""Data that an earlier commit wrote still opens. The text is model-written, and the scores are made up.

`python -m tests.data.test_stored` writes the sample of the current version. Those of others stay.
"""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from cfe_core.data.display import pair_record
from cfe_core.data.prepare import prepare
from cfe_core.data.prompts import Prompts, Task
from cfe_core.data.scores import Origin, Scores
from cfe_core.data.store import VERSION, Store
from tests.pretrained import write_lines

STORED = Path(__file__).parent / "stored"
PAIRS = [
    ("Es schneit.", "It snows."),
    ("Das Café ist zu.", "The café is shut."),
    ("Sie liest.", "She reads."),
]
ORIGIN = Origin("a" * 64, "b" * 64, "float32")
every_version = pytest.mark.parametrize("version", range(1, VERSION + 1))


def scores_for(store):
    """Quarters that count the tokens, in groups of two."""
    starts = np.concatenate([np.arange(length) % 2 == 0 for length in store.target.lengths])
    return Scores("made-up", np.arange(len(starts), dtype=np.float32) / 4, starts, ORIGIN)


@every_version
def test_stored_pairs_open_with_their_documents_languages_and_scores(version):
    store = Store.open(folder := STORED / f"version-{version}" / "pairs")
    records, tokenizer = (
        [pair_record(store, x) for x in range(len(store))],
        AutoTokenizer.from_pretrained(folder),
    )
    assert [(record["source"], record["target"]) for record in records] == PAIRS
    assert [[x["source_ids"], x["target_ids"]] for x in records] == [tokenizer([*x]).input_ids for x in PAIRS]
    assert [store.text(index) for index in range(len(store))] == [target for _, target in PAIRS]
    assert ([record["document"] for record in records], store.vocabulary.languages) == (
        [0, 0, 1],
        ("de", "en"),
    )
    found, expected = store.scores, scores_for(store)
    assert (found.teacher, found.origin) == ("made-up", ORIGIN)
    assert ([*found.nll], [*found.starts]) == ([*expected.nll], [*expected.starts])


@every_version
def test_stored_plain_text_opens(version):
    store = Store.open(STORED / f"version-{version}" / "text")
    assert [pair_record(store, index)["text"] for index in range(len(store))] == [text for _, text in PAIRS]


def write_sample(folder, scratch):
    de, en, names = (
        [write_lines(scratch / str(number), lines)]
        for number, lines in enumerate([*zip(*PAIRS, strict=True), "aab"])
    )
    options = {"documents": names, "source_lang": "de", "target_lang": "en", "overwrite": True}
    store = prepare(de, en, folder / "pairs", vocab_size=40, **options).store
    store.add_scores(scores_for(store))
    prepare([], [], folder / "text", texts=en, vocab_size=28)


def test_a_causal_models_prompts_open():
    prompts = Prompts.load(STORED / "prompts-1")
    assert (prompts.prompt, prompts.context_sentences) == ("{target_lang}: {source}\n", 1)
    assert prompts.context_prompt.endswith("foundation: {context}.\n")
    assert (prompts.row_length, prompts.tasks) == (128, (Task("German", "English", "sentence"),))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_sample(STORED / f"version-{VERSION}", Path(scratch))
