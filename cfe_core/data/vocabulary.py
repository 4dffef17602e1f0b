"""A `transformers` tokenizer made fit for translation, and the ids that a model is built around."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from cfe_core.data.pretrained import load_tokenizer
from cfe_core.data.splitting import Splitter
from cfe_core.data.subwords import train_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

SOURCE_TAG = re.compile(r">>\w+<<")  # how a multilingual opus-mt is told the target language


@dataclass(frozen=True, eq=False)
class Side:
    """How the sources, or the targets, become ids: `prefix + the text's tokens + suffix`."""

    splitter: Splitter
    prefix: tuple[int, ...]
    suffix: tuple[int, ...]
    pieces: dict[str, int]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*self.prefix, *ids, *self.suffix] for ids in self.splitter.ids(texts)]

    def tokens(self, ids: Sequence[int]) -> list[str]:
        return [self._names[index] for index in ids]

    def text(self, ids: Sequence[int]) -> str:
        """The inverse of `encode`, as far as there is one: what the tokenizer lost shows as `<unk>`."""
        tokens = self.tokens(ids[len(self.prefix) : len(ids) - len(self.suffix)])
        return self.splitter.tokenizer.convert_tokens_to_string(tokens)

    @cached_property
    def _names(self) -> dict[int, str]:
        return {index: piece for piece, index in self.pieces.items()}

    @cached_property
    def size(self) -> int:
        return max(self.pieces.values()) + 1

    @property
    def framing(self) -> int:
        """The number of tokens in a sentence that are not its text."""
        return len(self.prefix) + len(self.suffix)


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Made by `load`, `train` or `wrap`. A target is the whole label sequence, and ends in `eos_id`."""

    tokenizer: PreTrainedTokenizerBase
    source: Side
    target: Side
    start_id: int  # the decoder's first input, in a model trained from scratch
    # What `generate` must be told to reach the target language; it holds for pretrained models too.
    # The tag is "forced_bos_token_id", or "decoder_start_token_id" for mBART-25; empty without tags.
    language_options: dict[str, int]

    @classmethod
    def load(
        cls,
        name_or_path: str | Path,
        source_lang: str | None = None,
        target_lang: str | None = None,
        *,
        end_sources: bool = True,
    ) -> Self:
        """From a hub name, a model folder or a prepared data folder; see `wrap`."""
        return cls.wrap(load_tokenizer(name_or_path), source_lang, target_lang, end_sources=end_sources)

    @classmethod
    def train(
        cls, texts: Iterable[str], size: int, source_lang: str | None = None, target_lang: str | None = None
    ) -> Self:
        """Learn `size` SentencePiece pieces from the sentences of both languages."""
        return cls.wrap(train_tokenizer(texts, size), source_lang, target_lang)

    @classmethod
    def wrap(
        cls,
        tokenizer: PreTrainedTokenizerBase,
        source_lang: str | None = None,
        target_lang: str | None = None,
        *,
        end_sources: bool = True,
    ) -> Self:
        """Take over `tokenizer`, giving it what it lacks without adding a token to it.

        An LLM's tokenizer adds no end token. It is made to, unless `end_sources` is false, which is for a
        model that was trained on that tokenizer as it is.
        """
        if tokenizer.eos_token is None:
            tokenizer.eos_token = tokenizer.sep_token
        if (eos := tokenizer.eos_token_id) is None:
            raise ValueError(f"the tokenizer {tokenizer.name_or_path} has no end token: set its eos_token")
        if end_sources and eos not in _framing(Splitter(tokenizer))[1]:
            tokenizer = _ending_sentences(tokenizer)
        _choose_pad_token(tokenizer)
        _set_languages(tokenizer, source_lang, target_lang)
        _set_lasting(tokenizer, "split_special_tokens", True)
        _set_lasting(tokenizer, "padding_side", "right")  # positions count from the left
        _set_lasting(tokenizer, "model_input_names", ["input_ids", "attention_mask"])

        pieces = tokenizer.get_vocab()
        target_pieces = tokenizer.target_encoder if getattr(tokenizer, "separate_vocabs", False) else pieces
        sources, targets = Splitter(tokenizer), Splitter(tokenizer, target=True)
        prefix, suffix = _framing(targets)

        language_options = {}
        if _has_tags(tokenizer):
            # mBART-25 writes its tag after the end token, and moves it to the front to start the decoder.
            language_options = (
                {"forced_bos_token_id": prefix[0]} if prefix else {"decoder_start_token_id": suffix[-1]}
            )
        # With a prefix, the families that have one start from the end token. A pad embedding never learns.
        starts = (eos, tokenizer.bos_token_id) if prefix else (tokenizer.bos_token_id, eos)
        start = next((token for token in starts if token not in (None, tokenizer.pad_token_id)), eos)
        return cls(
            tokenizer,
            Side(sources, *_framing(sources), pieces),
            Side(targets, prefix, (eos,), target_pieces),
            language_options.get("decoder_start_token_id", start),
            language_options,
        )

    def save(self, folder: str | Path) -> None:
        """Write files from which plain `AutoTokenizer` gives the same source ids, languages included."""
        self.tokenizer.save_pretrained(folder)

    def check_fits(self, model: "PreTrainedModel") -> None:
        """Refuse a model whose embeddings lack some of these ids."""
        tables = model.get_input_embeddings(), model.get_output_embeddings()
        self.check_rows(model.name_or_path, *(len(table.weight) for table in tables))

    def check_rows(self, name: str | Path, inputs: int, outputs: int) -> None:
        """The same from the embeddings' sizes, for a model that no rank holds whole."""
        if inputs < self.source_size or outputs < self.target_size:
            raise ValueError(
                f"{name} has embeddings for {min(inputs, outputs):,} tokens, and its tokenizer "
                f"{max(self.source_size, self.target_size):,}: resize the model's embeddings"
            )

    @cached_property
    def source_tags(self) -> list[str]:
        return sorted(filter(SOURCE_TAG.fullmatch, self.source.pieces))

    def source_tag(self, language: str) -> str:
        """What must open a source, in a vocabulary that has such tags, to reach this language."""
        if (tag := f">>{language}<<") not in self.source_tags:
            names = [x[2:-2] for x in self.source_tags]
            like = [x for x in names if x[:1] == language[:1] or len(names) <= 10] or names[:10]
            raise ValueError(
                f"the tokenizer has the tags {', '.join(like)}, and not {language}: change --target-lang"
            )
        return tag

    def decode(self, rows: Iterable[Sequence[int]]) -> list[str]:
        """What `generate` returned, as text."""
        return [self.tokenizer.decode(row, skip_special_tokens=True) for row in rows]

    @property
    def source_size(self) -> int:
        return self.source.size

    @property
    def target_size(self) -> int:
        return self.target.size

    @property
    def shared(self) -> bool:
        """Whether an id means the same on both sides, so that one embedding can serve both."""
        return self.source.pieces is self.target.pieces

    @property
    def languages(self) -> tuple[str | None, str | None]:
        """Of the sources and of the targets, where they were named."""
        return self.tokenizer.init_kwargs.get("src_lang"), self.tokenizer.init_kwargs.get("tgt_lang")

    @property
    def pad_id(self) -> int:
        return self.tokenizer.pad_token_id

    @property
    def eos_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def forced_bos_id(self) -> int | None:
        """The token that opens every target, which `generate` must force."""
        return self.target.prefix[0] if self.target.prefix else None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what the tokenizer does, not of its files, whose layout changes between versions.

        It covers every piece, and the ids of text made from the pieces, which shows the merges or scores.
        """
        digest = hashlib.sha256()
        for side in (self.source, self.target):
            pieces = sorted(side.pieces, key=lambda piece: (side.pieces[piece], piece))
            words = [piece.replace("▁", " ").replace("Ġ", " ") for piece in pieces if piece.isprintable()]
            words = [word for word in words if word.strip().isalpha()]
            probes = ["".join(words[first :: len(words) // 32 + 1]) for first in range(64)]
            probes.append("The Café's 12 ﬁne Äpfel, Привет 你好!")  # shows casing and normalisation
            digest.update(json.dumps([pieces, side.encode(probes)]).encode())
        return digest.hexdigest()


def _framing(splitter: Splitter) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The tokens that the tokenizer puts before and after a text."""
    (text,) = splitter.ids(["a"])
    whole = splitter.tokenizer(**{"text_target" if splitter.target else "text": "a"})["input_ids"]
    at = next(index for index in range(len(whole)) if whole[index : index + len(text)] == text)
    return tuple(whole[:at]), tuple(whole[at + len(text) :])


def _ending_sentences(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """The same pieces, framed as `text </s>`. The generic class, unlike a model's own, reloads as saved."""
    if not tokenizer.is_fast:
        raise ValueError(
            f"{type(tokenizer).__name__} adds no end token, and has no tokenizer.json to say so in"
        )
    ending = TokenizersBackend(tokenizer_object=tokenizer.backend_tokenizer, **tokenizer.special_tokens_map)
    ending.backend_tokenizer.post_processor = TemplateProcessing(
        single=["$A", ending.eos_token], special_tokens=[(ending.eos_token, ending.eos_token_id)]
    )
    return ending


def _choose_pad_token(tokenizer: PreTrainedTokenizerBase) -> None:
    """Pad with a special token that neither starts nor ends a sentence, where there is one."""
    specials = [token.content for _, token in sorted(tokenizer.added_tokens_decoder.items()) if token.special]
    taken = (None, tokenizer.bos_token, tokenizer.eos_token)
    spare = (token for token in (tokenizer.pad_token, tokenizer.unk_token, *specials) if token not in taken)
    tokenizer.pad_token = next(spare, tokenizer.pad_token or tokenizer.eos_token)


def _has_tags(tokenizer: PreTrainedTokenizerBase) -> bool:
    return hasattr(tokenizer, "set_tgt_lang_special_tokens")


def _set_languages(tokenizer: PreTrainedTokenizerBase, source: str | None, target: str | None) -> None:
    saved = tokenizer.init_kwargs.get("src_lang"), tokenizer.init_kwargs.get("tgt_lang")
    if all(saved):  # a source language on its own is only the class's default, English
        source, target = source or saved[0], target or saved[1]
    if _has_tags(tokenizer):
        known = list(getattr(tokenizer, "lang_code_to_id", None) or map(str, tokenizer.extra_special_tokens))
        for option, language in (("--source-lang", source), ("--target-lang", target)):
            if language not in known:
                like = [code for code in known if code.startswith((language or "")[:2])] or known
                problem = f"give {option}" if language is None else f"{option} {language} is not among them"
                raise ValueError(
                    f"this tokenizer has language tags, such as {', '.join(like[:3])}: {problem}"
                )
        # M2M100 may not count its tags as special tokens, and would then leave one in each translation.
        if tags := getattr(tokenizer, "lang_token_to_id", None):
            tokenizer.add_special_tokens({"extra_special_tokens": list(tags)})
    if source is not None:
        _set_lasting(tokenizer, "src_lang", source)
    if target is not None:
        _set_lasting(tokenizer, "tgt_lang", target)


def _set_lasting(tokenizer: PreTrainedTokenizerBase, name: str, value: object) -> None:
    """`save_pretrained` keeps only the settings that were arguments of the constructor."""
    setattr(tokenizer, name, value)
    tokenizer.init_kwargs[name] = value
