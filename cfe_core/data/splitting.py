"""Text to tokens with any `transformers` tokenizer: the text alone, with no start, end or language token."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from transformers import PreTrainedTokenizerBase

Span = tuple[int, int]  # a token's characters, text[start:end]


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
        rows = self._call(texts)["input_ids"] if texts else []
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
        for name in ("spm_target" if self.target else "spm_source", "sp_model"):
            if (model := getattr(self.tokenizer, name, None)) is not None:
                return [self._sentencepiece_spans(model, composed(text)) for text in texts]
        raise ValueError(
            f"{type(self.tokenizer).__name__} does not say where its tokens lie in the text, so it cannot be "
            "aligned with another tokenizer: give the student the teacher's tokenizer"
        )

    def _sentencepiece_spans(self, model: Any, text: str) -> list[Span]:
        # Marian reads an opening ">>fr<<" as one token, before SentencePiece sees the rest.
        tags, rest = getattr(self.tokenizer, "remove_language_code", lambda text: ([], text))(text)
        skipped = len(text) - len(rest)
        spans = model.encode(rest, out_type="offset_mapping")["offsets"]
        return [(0, skipped)] * len(tags) + [(skipped + start, skipped + end) for start, end in spans]

    def _call(self, texts: Sequence[str], **options: bool) -> Any:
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
        if not self.tokenizer.is_fast:
            return {}
        return {
            index: self.tokenizer.convert_tokens_to_ids(list(token.content))
            for index, token in self.tokenizer.added_tokens_decoder.items()
            if token.special and index != self.tokenizer.unk_token_id
        }
