"""Tokenizing a corpus a word at a time, each different word once.

Most tokenizers split a word in the same way wherever it stands, and looking it up is ten times as quick as
splitting it again. Any other tokenizer, and any line with an unusual word, is left to the tokenizer whole.
"""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import count, islice, repeat
from typing import Any

import numpy as np

from cfe_core.data.sentences import Sentences, offsets_of
from cfe_core.data.splitting import Splitter
from cfe_core.data.subwords import SPACES

MEMORY = 64 << 20  # bytes, about half a million words; past that the newer half is forgotten
_BYTES_A_WORD = 128  # beside its characters
_GROUP = 64  # new words in a line for the tokenizer, which takes twice as long over each on its own

# Steps under which what becomes of a word depends only on whether it opens the line.
_NORMALIZERS = {"NFC", "NFKC", "Precompiled", "Prepend", "Strip", "Replace"}
_PRE_TOKENIZERS = {
    (),
    ("Metaspace",),
    ("WhitespaceSplit", "Metaspace"),
    ("ByteLevel",),
    ("Digits", "ByteLevel"),
    ("Split", "ByteLevel"),
}
_REPLACED = {" ", " {2,}", SPACES}
_SPLITS = {  # Qwen's and Llama 3's
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")
}
_WORD = re.compile("[^▁\ufffd]{1,64}")  # SentencePiece reads those two as spaces


class Lexicon:
    """Gives what `splitter.ids` gives. For one thread at a time."""

    def __init__(self, splitter: Splitter) -> None:
        self._splitter = splitter
        self.lead = _lead(splitter)  # None: this tokenizer has to see whole lines
        if self.lead is None:
            return
        pieces = splitter.tokenizer.get_vocab()
        space = splitter.tokenizer.convert_ids_to_tokens(splitter.ids([f"{self.lead}a"])[0][0])[0]
        self._opens_word = np.zeros(max(pieces.values()) + 1, bool)
        self._opens_word[[index for piece, index in pieces.items() if piece[:1] == space]] = space in "▁Ġ"
        added = splitter.tokenizer.added_tokens_decoder
        self._added = {index for index, token in added.items() if not token.special}
        line, *loose = splitter.ids(["a a", " a a", "a a ", "a  a", "   a   a   "])
        self._ignores_extra_spaces = not self._added and all(row == line for row in loose)
        self._numbers: defaultdict[str, int] = defaultdict(count().__next__)  # a word's row in `_ids`
        self._ids, self._bytes = Sentences.of([]), 0

    def ids(self, texts: Sequence[str]) -> Sentences:
        if self.lead is None or not texts:
            return Sentences.of(self._splitter.ids(texts))
        words = " ".join(texts).split(" ")
        edges = offsets_of(np.fromiter(map(str.count, texts, repeat(" ")), np.int64) + 1)
        if self.lead:
            for first in edges[:-1].tolist():
                words[first] = " " + words[first]  # a key that no later word has
        numbers = self._look_up(words)
        spelt = self._ids.take(numbers)
        lines, unspelt = Sentences(spelt.tokens, spelt.offsets[edges]), spelt.lengths == 0
        if self._ignores_extra_spaces:  # each leaves an empty word
            unspelt &= numbers != self._numbers.get("", -1)
        unusual = np.flatnonzero(np.logical_or.reduceat(unspelt, edges[:-1]) | (lines.lengths == 0))
        if len(unusual) == 0:
            return lines
        whole = Sentences.of(self._splitter.ids([texts[index] for index in unusual.tolist()]))
        order = np.arange(len(texts))
        order[unusual] = len(texts) + np.arange(len(unusual))
        return (lines + whole).take(order)

    def _look_up(self, words: list[str]) -> np.ndarray:
        """Each word's row in `_ids`, which is empty for an unusual one."""
        if self._bytes > MEMORY:
            self._forget()
        numbers = np.fromiter(map(self._numbers.__getitem__, words), np.int64, len(words))
        if new := list(islice(reversed(self._numbers), len(self._numbers) - len(self._ids)))[::-1]:
            self._ids += self._spell(new)
            self._bytes += sum(map(len, new)) + _BYTES_A_WORD * len(new)
        return numbers

    def _spell(self, keys: list[str]) -> Sentences:
        usual = [place for place, key in enumerate(keys) if _is_usual(key.removeprefix(" "))]
        inner, first = ([x for x in usual if (keys[x][0] == " ") == opens] for opens in (False, True))
        spelt = self._together([keys[x] for x in inner]) + self._alone([keys[x][1:] for x in first])
        order = np.full(len(keys), len(usual))
        order[inner + first] = np.arange(len(usual))
        return (spelt + Sentences.of([[]])).take(order)

    def _together(self, words: list[str]) -> Sentences:
        lines = [f"{self.lead}{' '.join(words[at : at + _GROUP])}" for at in range(0, len(words), _GROUP)]
        rows = self._splitter.ids(lines)
        tokens = Sentences.of(rows).tokens
        starts = np.flatnonzero(self._opens_word[tokens])
        if len(starts) == len(words) and all(map(self._added.isdisjoint, rows)):
            return Sentences(tokens, np.append(starts, len(tokens)))
        return self._alone([f"{self.lead}{word}" for word in words])

    def _alone(self, texts: list[str]) -> Sentences:
        # An added token may swallow the spaces around it, which makes its word unusual.
        return Sentences.of([row if self._added.isdisjoint(row) else [] for row in self._splitter.ids(texts)])

    def _forget(self) -> None:
        """The words that came first are mostly the common ones."""
        while self._bytes > MEMORY // 2:
            self._bytes -= len(self._numbers.popitem()[0]) + _BYTES_A_WORD
        self._numbers.default_factory = count(len(self._numbers)).__next__
        self._ids = self._ids.take(np.arange(len(self._numbers)))


def _is_usual(word: str) -> bool:
    """Normalising any other word might make a space, or leave nothing."""
    return bool(_WORD.fullmatch(word)) and word.isprintable() and unicodedata.is_normalized("NFKC", word)


def _lead(splitter: Splitter) -> str | None:
    """What a word on its own needs before it to get the ids that it has inside a line."""
    if not splitter.tokenizer.is_fast or not _keeps_words_apart(splitter.tokenizer.backend_tokenizer):
        return None
    line, first, bare, spaced = splitter.ids(["a a", "a", "a", " a"])
    return "" if line == first + bare else " " if line == first + spaced else None


def _keeps_words_apart(backend: Any) -> bool:
    model, normalizers, steps = backend.model, _steps(backend.normalizer), _steps(backend.pre_tokenizer)
    added = [token.content for token in backend.get_added_tokens_decoder().values() if not token.special]
    if (
        type(model).__name__ not in ("BPE", "Unigram")
        or getattr(model, "dropout", None)
        or any(re.search("[ ▁]", token) and not re.fullmatch("[ ▁]{2,}", token) for token in added)
        or not all(map(_is_local, normalizers + steps))
        or not {step["type"] for step in normalizers} <= _NORMALIZERS
        or tuple(step["type"] for step in steps) not in _PRE_TOKENIZERS
        or (len(steps) > 1 and steps[-1].get("add_prefix_space"))
    ):
        return False
    if any(step["type"] in ("Split", "WhitespaceSplit") or _cuts_at_spaces(step) for step in steps):
        return True
    # Llama 2 merges over the whole line, but has no piece that reaches from one word into the next.
    pieces = backend.get_vocab()
    return (
        type(model).__name__ == "BPE"
        and not (model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix)
        and all(step.get("replacement") == "▁" for step in steps)
        and "▁" in pieces
        and not any(re.search("[^▁]▁| ", piece) for piece in pieces)
    )


def _cuts_at_spaces(step: dict[str, Any]) -> bool:
    return bool(step.get("use_regex") or (step.get("split") and step["replacement"] == "▁"))


def _is_local(step: dict[str, Any]) -> bool:
    (pattern,) = step.get("pattern", {"": None}).values()
    if step["type"] == "Replace":
        return pattern in _REPLACED and step["content"] in (" ", "▁")
    if step["type"] == "Split":
        return pattern in _SPLITS and (step["behavior"], step["invert"]) == ("Isolated", False)
    return step.get("prepend", "▁") == "▁"


def _steps(component: Any) -> list[dict[str, Any]]:
    if component is None:
        return []
    state = json.loads(component.__getstate__())
    return state.get("normalizers", state.get("pretokenizers", [state]))
