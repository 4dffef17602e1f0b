"""Lengths in tokens of sentences and their translations, end token included, as [languages, count]."""

import functools
import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
import sentencepiece

PIECES = 32000
# Mean and standard deviation under one BPE vocabulary of that size, measured on the news of NTREX
# (Federmann et al. 2022, github.com/MicrosoftTranslator/NTREX). The first two rows make de → en.
NEWS = {"de": (32.1, 16.1), "en": (28.9, 14.0), "fr": (35.1, 17.1), "ru": (33.3, 16.4), "zh": (23.8, 11.8)}
CORRELATION = 0.94  # of the logarithms, between any two languages
LONGEST_NEWS = 128  # a log-normal's tail is longer than the real one, and would cost the peers that pad
LONGEST_TEXT = 250  # where corpora are usually cut for training
MOST_LINES = 50000  # enough for the vocabulary, and learnt in seconds


def fitted(count: int) -> np.ndarray:
    """Correlated log-normals, with the means and deviations of `NEWS`."""
    mean, deviation = np.array(list(NEWS.values())).T[..., None]
    sigma = np.sqrt(np.log1p((deviation / mean) ** 2))
    noise = np.random.default_rng(0).normal(size=(count, 1 + len(NEWS))).T
    normal = CORRELATION**0.5 * noise[0] + (1 - CORRELATION) ** 0.5 * noise[1:]
    return np.rint(mean * np.exp(sigma * normal - sigma**2 / 2)).clip(2, LONGEST_NEWS).astype(np.int64)


def measured(files: tuple[Path, ...]) -> np.ndarray:
    """The lines of aligned files, one a language, under a vocabulary learnt from them."""
    texts = [file.read_bytes().decode("utf-8").removesuffix("\n").split("\n") for file in files]
    counts = [len(text) for text in texts]
    if len(counts) < 2 or len(set(counts)) > 1:
        raise ValueError(f"expected two or more files with equally many lines; got line counts {counts}")
    texts = [text[:: -(-len(text) // MOST_LINES)] for text in texts]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in texts for line in text),
        model_writer=model,
        model_type="bpe",
        vocab_size=PIECES,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    lengths = np.array([[len(ids) + 1 for ids in tokenizer.encode(text)] for text in texts])
    return lengths[:, lengths.max(0) <= LONGEST_TEXT]


def sampled(lengths: np.ndarray, count: int) -> np.ndarray:
    return lengths[:, np.random.default_rng(0).integers(lengths.shape[1], size=count)]


@functools.cache
def lengths_of(files: tuple[Path, ...]) -> Callable[[int], np.ndarray]:
    return functools.partial(sampled, measured(files)) if files else fitted


def described(files: tuple[Path, ...], name: str) -> dict:
    """Which lengths these are, for the results: each language's, and nothing of the files' names or text."""
    lengths = lengths_of(files)(10_000)
    return {
        "name": name if files else "log-normal lengths fitted to NTREX",
        "mean tokens": lengths.mean(1).round(1).tolist(),
        "deviation": lengths.std(1).round(1).tolist(),
    }
