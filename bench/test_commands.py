"""Starting up, translating and evaluating, beside what users would run without us."""

import functools
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from bench.translators import WORDS, prepared, sentences, translator, write
from cfe_core.evaluate.decoding import translate
from cfe_core.evaluate.search import SENTENCE_TOKENS
from cfe_core.train.models import set_decoding

CFE = "-m", "cfe_core.cli"
OUTPUT_TOKENS = 30
STOCK_TRANSLATE = """
import sys, torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
tokenizer, model = (x.from_pretrained(sys.argv[1]) for x in (AutoTokenizer, AutoModelForSeq2SeqLM))
model.to("cuda" if torch.cuda.is_available() else "cpu")
ids = model.generate(**tokenizer(input(), return_tensors="pt").to(model.device))
print(tokenizer.decode(ids[0], skip_special_tokens=True))
"""
# Our arguments to Python, a word that they must print, and what they cannot do without.
STARTS = {
    "cfe --help": ((*CFE, "--help"), "translate", "import typer"),
    "the ops": (("-c", "import cfe_core; print(cfe_core.cfe_loss)"), "cfe_loss", "import torch"),
    "patch": (
        ("-c", "from transformers import MarianMTModel; from cfe_core.hf import patch; print(patch)"),
        "patch",
        "from transformers import MarianMTModel",
    ),
}


def python(*arguments, given=""):
    """Work that runs a new interpreter, and returns what it printed."""
    command = [sys.executable, *map(str, arguments)]
    return lambda: (
        subprocess.run(command, input=given, capture_output=True, encoding="utf-8", check=True).stdout
    )


@pytest.fixture
def random_translator(lengths, tiny, tmp_path):
    """A model, its vocabulary and lines. It never ends by itself, so each translation has one length."""

    def make(name, count):
        store = prepared(tmp_path, lengths(50 if tiny else 3000 + count), tiny)
        recipe, model = translator(name, store.vocabulary, tiny)
        set_decoding(model.eval(), recipe, store.vocabulary, OUTPUT_TOKENS)
        model.generation_config.max_length = 6 if tiny else OUTPUT_TOKENS
        # Longer ones would be translated again in parts, which plain `generate` does not do.
        lines = (tmp_path / "source").read_text(encoding="utf-8").splitlines()
        short = [x for x, n in zip(lines, store.source.lengths, strict=True) if n <= SENTENCE_TOKENS]
        return model, store.vocabulary, short[: min(count, 4) if tiny else count]

    return make


@pytest.mark.parametrize("what", [*STARTS, "cfe translate"])
def test_start(race, random_translator, tmp_path, what):
    if what in STARTS:
        arguments, word, needed = STARTS[what]
        peers = {"stock": lambda: python("-c", needed)}
        race(lambda: python(*arguments), peers, lambda _, __, ours: word in ours, close_rounds=5)
        return
    model, vocabulary, (line,) = random_translator("tiny", 1)
    model.save_pretrained(folder := tmp_path / "model")
    vocabulary.save(folder)
    peers = {"stock": lambda: python("-c", STOCK_TRANSLATE, folder, given=line)}
    ours = python(*CFE, "translate", folder, given=line)
    race(lambda: ours, peers, lambda _, theirs, ours: theirs.split() == ours.split(), close_rounds=5)


@torch.inference_mode()
def generate_loop(model, tokenizer, lines, size, by_length):
    order = sorted(range(len(lines)), key=lambda n: len(lines[n])) if by_length else range(len(lines))
    found = {}
    for first in range(0, len(lines), size):
        batch = order[first : first + size]
        inputs = tokenizer([lines[n] for n in batch], padding=True, return_tensors="pt").to(model.device)
        found |= zip(
            batch, tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True), strict=True
        )
    return [found[n] for n in range(len(lines))]


def test_translate(race, preset, random_translator, translated):
    model, vocabulary, lines = random_translator(*translated)

    def loop(size, by_length):
        return lambda: functools.partial(generate_loop, model, vocabulary.tokenizer, lines, size, by_length)

    def agrees(name, theirs, ours):
        # Another batch rounds differently, which can turn a near tie.
        return np.mean([a.split() == b.split() for a, b in zip(theirs, ours, strict=True)]) >= 0.9

    size = preset.file_order[-1]
    peers = {f"stock, file order, {size} a batch": loop(size, False)}
    # Sorting changes nothing where every line is in the one batch of the file's order too.
    sizes = (n for n in (size // 2, 2 * size) if min(n, size) < len(lines))
    peers |= {f"stock, length-sorted, {n} a batch": loop(n, True) for n in sizes}
    ours = functools.partial(translate, model, vocabulary, lines)
    race(lambda: ours, peers, agrees, close_rounds=5, memory="of a call")


def test_evaluate(race, tiny, lengths, tmp_path, evaluated):
    """BLEU and chrF of a text that has lost a fifth of its reference's words."""
    (references,) = sentences(lengths(20 if tiny else evaluated)[1:2], WORDS)
    generator = np.random.default_rng(0)
    hypotheses = (" ".join(x for x in line.split() if generator.random() > 0.2) for line in references)
    reference, hypothesis = write(tmp_path / "reference", references), write(tmp_path / "system", hypotheses)

    def agrees(name, theirs, ours):
        row = json.loads(ours)
        return json.loads(theirs) == pytest.approx([row["bleu"], row["chrf"]], abs=0.01)

    theirs = python("-m", "sacrebleu", reference, "-i", hypothesis, "-m", "bleu", "chrf", "-b", "-w", 4)
    ours = python(*CFE, "evaluate", hypothesis, "--reference", reference, "--json")
    race(lambda: ours, {"SacreBLEU's command": lambda: theirs}, agrees, close_rounds=5)
