"""Tiny tokenizers laid out as the published families are, learnt from the toy corpus."""

import io
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path

import sentencepiece
import transformers
from tokenizers import ByteLevelBPETokenizer
from transformers.models.mbart.tokenization_mbart import FAIRSEQ_LANGUAGE_CODES as MBART_CODES

from cfe_core.data.subwords import train_tokenizer
from cfe_core.data.vocabulary import Vocabulary
from cfe_core.demo.corpus import pairs

PAIRS = pairs(300, seed=0)
GERMAN, ENGLISH = (list(side) for side in zip(*PAIRS, strict=True))
# The last line holds the characters that special tokens are spelt with.
TEXTS = [*GERMAN, *ENGLISH, "< / > _ | X 0 1 2"]
FAIRSEQ_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]


@cache
def _sentencepiece(side: str, model_type: str, size: int) -> sentencepiece.SentencePieceProcessor:
    texts = {"de": [*GERMAN, TEXTS[-1]], "en": [*ENGLISH, TEXTS[-1]], "both": TEXTS}[side]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type=model_type,
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def _scored(model: sentencepiece.SentencePieceProcessor) -> list[tuple[str, float]]:
    return [(model.id_to_piece(index), model.get_score(index)) for index in range(3, len(model))]


def _numbered(pieces: list[str]) -> dict[str, int]:
    return {piece: index for index, piece in enumerate(pieces)}


def _bpe(specials: list[str]) -> dict:
    pieces = [piece for piece, _ in _scored(_sentencepiece("both", "bpe", 250))]
    halves = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    return {
        "vocab": _numbered(specials + pieces),
        "merges": [half for half in halves if {*half} <= {*pieces}],
    }


def _byte_level(specials: list[str]) -> dict:
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator(TEXTS, vocab_size=420, special_tokens=specials, show_progress=False)
    model = json.loads(learner.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(merge) for merge in model["merges"]]}


def _unigram(extra: list[str]) -> list[tuple[str, float]]:
    specials, extras = ([(token, 0.0) for token in tokens] for tokens in (FAIRSEQ_SPECIALS, extra))
    return specials + _scored(_sentencepiece("both", "unigram", 200)) + extras


def _write(file: Path, content: bytes | list[str]) -> str:
    file.write_bytes(content if isinstance(content, bytes) else json.dumps(_numbered(content)).encode())
    return str(file)


def _marian(folder: Path, separate: bool) -> transformers.PreTrainedTokenizerBase:
    models = _sentencepiece("de", "unigram", 150), _sentencepiece("en", "unigram", 110)
    source, target = (["</s>", "<unk>", "<pad>", *dict(_scored(model))] for model in models)
    return transformers.MarianTokenizer(
        _write(folder / "source.spm", models[0].serialized_model_proto()),
        _write(folder / "target.spm", models[1].serialized_model_proto()),
        _write(folder / "vocab.json", source if separate else list(dict.fromkeys(source + target))),
        _write(folder / "target_vocab.json", target) if separate else None,
        separate_vocabs=separate,
    )


def _m2m100(folder: Path) -> transformers.PreTrainedTokenizerBase:
    model = _sentencepiece("both", "bpe", 250)
    return transformers.M2M100Tokenizer(
        _write(folder / "vocab.json", [*FAIRSEQ_SPECIALS, *dict(_scored(model))]),
        _write(folder / "sentencepiece.bpe.model", model.serialized_model_proto()),
    )


BUILDERS: dict[str, Callable[[Path], transformers.PreTrainedTokenizerBase]] = {
    "learnt": lambda _: train_tokenizer(TEXTS, 300),
    # No pad token, adds <s> and no end token.
    "llama": lambda _: transformers.LlamaTokenizer(
        **_bpe(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]), add_bos_token=True
    ),
    # One special token for everything, and adds none.
    "gpt2": lambda _: transformers.GPT2Tokenizer(**_byte_level(["<|endoftext|>"])),
    "bart": lambda _: transformers.BartTokenizer(**_byte_level([*FAIRSEQ_SPECIALS, "<mask>"])),
    "marian": lambda folder: _marian(folder, separate=False),
    "marian-two": lambda folder: _marian(folder, separate=True),
    "nllb": lambda _: transformers.NllbTokenizer(
        **_bpe(FAIRSEQ_SPECIALS), extra_special_tokens=["deu_Latn", "eng_Latn", "fra_Latn"]
    ),
    "m2m100": _m2m100,
    "mbart25": lambda _: transformers.MBartTokenizer(vocab=_unigram([*MBART_CODES, "<mask>"])),
    "mbart50": lambda _: transformers.MBart50Tokenizer(vocab=_unigram([*MBART_CODES, "<mask>"])),
}
LANGUAGES = {
    "nllb": ("deu_Latn", "fra_Latn"),
    "m2m100": ("de", "fr"),
    "mbart25": ("de_DE", "fr_XX"),
    "mbart50": ("de_DE", "fr_XX"),
}


def published(family: str, parent: Path) -> Path:
    """A folder with the family's tokenizer, as its makers would upload it."""
    folder = parent / family
    folder.mkdir(parents=True, exist_ok=True)
    BUILDERS[family](folder).save_pretrained(folder)
    return folder


def vocabulary(family: str, parent: Path) -> Vocabulary:
    return Vocabulary.load(published(family, parent), *LANGUAGES.get(family, (None, None)))
