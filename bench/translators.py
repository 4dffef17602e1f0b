"""Made-up pairs, and translators with random weights, for the benchmarks of whole commands."""

import dataclasses

import numpy as np

from cfe_core.data.prepare import prepare
from cfe_core.devices import default_device
from cfe_core.train.models import new_model
from cfe_core.train.recipe import Recipe

WORDS, TINY_WORDS = 6000, 60


def sentences(lengths, words):
    """For each row of lengths, sentences of that many made-up words."""
    generator, letters = np.random.default_rng(0), np.array(list("abcdefghijklmnopqrstuvwxyz"))
    lexicon = np.array(["".join(word) for word in generator.choice(letters, (words, 4))])
    return [[" ".join(generator.choice(lexicon, n)) for n in side] for side in lengths]


def write(file, lines):
    file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return file


def prepared(folder, lengths, tiny):
    """A store in `folder`, beside its files `source` and `target`, whose lengths are near those given."""
    # With as many pieces as words, a word takes about a piece and a half.
    words, lengths = (TINY_WORDS, lengths // 4 + 1) if tiny else (WORDS, lengths * 2 // 3 + 1)
    source, target = map(write, (folder / "source", folder / "target"), sentences(lengths[:2], words))
    return prepare([source], [target], folder / "data", vocab_size=words).store


def translator(name, vocabulary, tiny):
    """A recipe, and its model as training would begin it."""
    recipe = Recipe.load(name, [])
    if tiny:
        recipe = dataclasses.replace(recipe, width=32, layers=1, feed_forward=32)
    return recipe, new_model(recipe, vocabulary).to(default_device())
