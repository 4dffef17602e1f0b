"""Text to tokens with any `transformers` tokenizer: the text alone, with no start, end or language token."""

import threading
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from transformers import PreTrainedTokenizerBase

Span = tuple[int, int]  # a token's characters, text[start:end]

_TURNS = threading.Lock()  # a tokenizer switches itself between sources and targets


def composed(text: str) -> str:
    """NFC, the form in which all text is tokenized: "é" is the same however it was typed."""
    if len(text) > 1000 and not unicodedata.is_normalized("NFC", text):
        # Python orders a run of accents in quadratic time, unless it is in order already.
        parts = "".join(unicodedata.normalize("NFD", character) for character in text)
        runs = groupby(parts, lambda character: unicodedata.combining(character) > 0)
        text = "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)
    return unicodedata.normalize("NFC", text)


@dataclass(frozen=True, eq=False)
class Splitter:
    """One side of a tokenizer. Text that spells a special token, such as `</s>`, stays text."""

    tokenizer: PreTrainedTokenizerBase
    target: bool = False

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """The tokens of each text, `composed`."""
        if not texts:
            return []
        if not self.tokenizer.is_fast:
            return self._sentencepiece_ids(texts) if self._piece_ids else self._call(texts)["input_ids"]
        # Straight to the back end, which takes half the time, after undoing what other calls leave set.
        backend = self.tokenizer.backend_tokenizer
        if backend.padding or backend.truncation or not backend.encode_special_tokens:
            self._call(["a"])
        encodings = backend.encode_batch_fast(list(map(composed, texts)), add_special_tokens=False)
        rows = (encoding.ids for encoding in encodings)
        return [row if self._spellings.keys().isdisjoint(row) else self._spell(row) for row in rows]

    def spans(self, texts: Sequence[str]) -> list[list[Span]]:
        """Each token's place in `composed(text)`. Spans may be empty, overlap or leave gaps."""
        if self.tokenizer.is_fast:
            encoded = self._call(texts, return_offsets_mapping=True)
            return [
                [span for token, span in zip(ids, spans, strict=True) for _ in self._spell([token])]
                for ids, spans in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
            ]
        # Marian and M2M100 give no offsets, but the SentencePiece models inside them do.
        if self._model is not None:
            return [self._sentencepiece_spans(composed(text)) for text in texts]
        raise ValueError(
            f"{type(self.tokenizer).__name__} does not say where its tokens lie in the text, so it cannot be "
            "aligned with another tokenizer: give the student the teacher's tokenizer"
        )

    def _sentencepiece_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """One call on all the cores, where the tokenizer makes one for each text."""
        tags, rests = zip(*(self._untagged(composed(text)) for text in texts), strict=True)
        rows = [list(map(self._renumbered.__getitem__, row)) for row in self._model.encode(list(rests))]
        for row, tag, rest in zip(rows, tags, rests, strict=True):
            if -1 in row:  # text that this side's model lacks may be a piece of the joint vocabulary
                row[:] = self._look_up(self._model.encode(rest, out_type=str))
            if tag:
                row[:0] = self._look_up(tag)
        return rows

    def _look_up(self, pieces: list[str]) -> list[int]:
        unknown = self._piece_ids[self.tokenizer.unk_token]
        return [self._piece_ids.get(piece, unknown) for piece in pieces]

    @cached_property
    def _renumbered(self) -> list[int]:
        """The tokenizer's id for each of SentencePiece's, and -1 for its unknown one."""
        ids = self._look_up(self._model.id_to_piece(list(range(len(self._model)))))
        ids[self._model.unk_id()] = -1
        return ids

    def _sentencepiece_spans(self, text: str) -> list[Span]:
        tags, rest = self._untagged(text)
        skipped = len(text) - len(rest)
        spans = self._model.encode(rest, out_type="offset_mapping")["offsets"]
        return [(0, skipped)] * len(tags) + [(skipped + start, skipped + end) for start, end in spans]

    @cached_property
    def _untagged(self) -> Callable[[str], tuple[list[str], str]]:
        # Marian reads an opening ">>fr<<" as one token, before SentencePiece sees the rest.
        return getattr(self.tokenizer, "remove_language_code", lambda text: ([], text))

    @cached_property
    def _model(self) -> Any:
        model = getattr(self.tokenizer, "spm_target" if self.target else "spm_source", None)
        return getattr(self.tokenizer, "sp_model", None) if model is None else model

    @cached_property
    def _piece_ids(self) -> dict[str, int]:
        """Empty unless the tokenizer is known to do no more than look SentencePiece's pieces up."""
        if type(self.tokenizer).__name__ not in ("MarianTokenizer", "M2M100Tokenizer"):
            return {}
        separate = self.target and getattr(self.tokenizer, "separate_vocabs", False)
        pieces = self.tokenizer.target_encoder if separate else self.tokenizer.encoder
        return pieces | self.tokenizer.added_tokens_encoder

    def _call(self, texts: Sequence[str], **options: bool) -> Any:
        with _TURNS:
            return self.tokenizer(
                **{"text_target" if self.target else "text": list(map(composed, texts))},
                add_special_tokens=False,
                split_special_tokens=True,
                return_attention_mask=False,
                verbose=False,
                **options,
            )

    def _spell(self, ids: list[int]) -> list[int]:
        return [part for token in ids for part in self._spellings.get(token, [token])]

    @cached_property
    def _spellings(self) -> dict[int, list[int]]:
        # A unigram model (mBART, T5) lists its special tokens as ordinary pieces, and so finds them in text
        # even under `split_special_tokens`. Those are spelt out character by character.
        return {
            index: self.tokenizer.convert_tokens_to_ids(list(token.content))
            for index, token in self.tokenizer.added_tokens_decoder.items()
            if token.special and index != self.tokenizer.unk_token_id
        }
