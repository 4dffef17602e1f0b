"""Dividing a line that is too long for a model, and joining what comes of its parts."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

from cfe_core.data.splitting import Splitter, composed

# A full stop counts after three characters and before no small letter, which spares "Dr. No" and "3. Mai".
_SENTENCE_END = re.compile(
    r"(?:(?<=[^\s.]{3})\.|[!?؟।])[\"'’”“»«)]{0,2}\s+|[。！？][”」』）]{0,2}+(?![。！？])"
)
_BREAKS = tuple(map(re.compile, (r"[.,;:]\s|[、，；：]", r"\s")))  # within a sentence, best first
_LINE_BREAKS = re.compile(r"[\0\n\v\f\r\x1c-\x1e\x85\u2028\u2029]+")  # to one program or another


class Part(NamedTuple):
    """Text that a model translates in one go."""

    text: str
    tokens: list[int]
    frame: Callable[[list[int]], list[int]]  # makes the model's input of the tokens


class Divider(NamedTuple):
    splitter: Splitter
    usual: int  # tokens: a longer line is divided into its sentences
    most: int  # and a longer sentence into parts of the usual length

    def parts(self, line: str, frame: Callable[[list[int]], list[int]] = list) -> list[Part]:
        """None for a line without text, for which a model would make something up."""
        whole = self._parts([composed(line)], frame)
        if not whole or len(whole[0].tokens) <= self.usual:
            return whole
        return [
            part for sentence in self._parts(_sentences(whole[0].text), frame) for part in self._fit(sentence)
        ]

    def divide(self, part: Part, count: int) -> list[Part]:
        """Into about `count` parts of about one length."""
        return self._parts(_even_pieces(part.text, min(count, len(part.text))), part.frame)

    def _fit(self, part: Part) -> list[Part]:
        if len(part.tokens) <= self.most or len(part.text) == 1:
            return [part._replace(tokens=part.tokens[: self.most])]
        pieces = self.divide(part, math.ceil(len(part.tokens) / self.usual))
        return [fitting for piece in pieces for fitting in self._fit(piece)]

    def _parts(self, texts: list[str], frame: Callable[[list[int]], list[int]]) -> list[Part]:
        texts = [text for text in texts if not is_blank(text)]
        return [
            Part(text, ids, frame) for text, ids in zip(texts, self.splitter.ids(texts), strict=True) if ids
        ]


def is_blank(text: str) -> bool:
    """Whether it holds nothing but spaces, control characters and characters of no width."""
    return all(x.isspace() or unicodedata.category(x) in ("Cc", "Cf") for x in text)


def one_line(text: str) -> str:
    return _LINE_BREAKS.sub(" ", text)


def joined(texts: Iterable[str]) -> str:
    """With a space between two, but none after Chinese or Japanese punctuation."""
    words = [text for text in texts if text]
    return "".join(text if text[-1] in "。！？、，；：" else f"{text} " for text in words[:-1]) + "".join(
        words[-1:]
    )


def _sentences(text: str) -> list[str]:
    ends = (end.end() for end in _SENTENCE_END.finditer(text))
    return _cut(text, (at for at in ends if not text[at : at + 1].islower()))


def _even_pieces(text: str, count: int) -> list[str]:
    step = len(text) / count

    def cut_near(ideal: int) -> int:
        # Within a quarter of a piece, which keeps the pieces even and the cuts in order.
        reach = int(step / 4)
        for pattern in (_SENTENCE_END, *_BREAKS):
            if breaks := [at.end() for at in pattern.finditer(text, ideal - reach, ideal + reach)]:
                return min(breaks, key=lambda at: abs(at - ideal))
        return ideal

    return _cut(text, (cut_near(int(step * index)) for index in range(1, count)))


def _cut(text: str, places: Iterable[int]) -> list[str]:
    return [text[start:stop].strip() for start, stop in pairwise([0, *places, len(text)])]
