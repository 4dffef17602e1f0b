"""Tiny stand-ins for the files, models, recipes and variables that the manual's examples name."""

import gzip
import json
import shutil
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, Seq2SeqTrainingArguments

from cfe_core.train import Recipe
from tests.checkpoints import checkpoint
from tests.docs.pages import ROOT
from tests.pretrained import language_model
from tests.tokenizers import PAIRS, published

_PAIRS = sorted(PAIRS, key=lambda pair: len(pair[0]))[:60]
_CORPORA = (
    "train",
    "mono",
    "wiki",
    "news",
    "europarl-v7.de-en",
    "news-commentary-v12.de-en",
    "commoncrawl.de-en",
)
_SYSTEMS = ("tx", "cfe", *(f"{name}-{seed}" for name in ("tx", "cfe") for seed in (1, 2, 3)))
_TRANSLATOR = "facebook/nllb-200-distilled-600M"
_LLMS = (
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "meta-llama/Llama-2-13b-chat-hf",
)
_CHAT = "{% for x in messages %}{{ x.content }}{{ eos_token }}{% endfor %}"


def _sides(pairs: list[tuple[str, str]]) -> dict[str, str]:
    german, english = ("".join(f"{line}\n" for line in side) for side in zip(*pairs, strict=True))
    return {"de": german, "en": english, "docs": "".join(f"{n // 2}\n" for n in range(len(pairs)))}


TEST_SET = _sides(_PAIRS[:2])


def write_files(folder: Path) -> None:
    corpus = _sides(_PAIRS)
    files = {f"{stem}.{side}": text for stem in _CORPORA for side, text in corpus.items()}
    files |= {
        f"{stem}.{side}": text for stem in ("val", "test", *_SYSTEMS) for side, text in TEST_SET.items()
    }
    files["news.zh"] = corpus["de"]
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    records = "".join(json.dumps({"de": de, "en": en}) + "\n" for de, en in _PAIRS[:2])
    for name, text in {"val.jsonl.gz": records, "test.de.gz": TEST_SET["de"]}.items():
        (folder / name).write_bytes(gzip.compress(text.encode()))
    (folder / "experiments").mkdir()
    shutil.copy(ROOT / "experiments/cfe.toml", folder / "experiments")


def write_models(folder: Path, scratch: Path) -> None:
    """Under their hub names: a folder of that name is found before the hub is asked."""
    shutil.copytree(checkpoint("nllb", scratch), folder / _TRANSLATOR)
    tokenizer = AutoTokenizer.from_pretrained(published("gpt2", scratch), chat_template=_CHAT)
    for number, name in enumerate(_LLMS):  # a teacher is known by its content
        language_model(len(tokenizer), max_position_embeddings=512 + number).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def at_toy_size(recipe: Recipe) -> Recipe:
    """Few positions keep an untrained model's translations short."""
    shape = {"width": 16, "layers": 1, "heads": 2, "feed_forward": 16, "positions": 40}
    recipe = replace(recipe, **shape, max_steps=2, valid_every=1, precision="float32")
    return recipe if recipe.stages else replace(recipe, batch_tokens=128, bleu_pairs=0)


def variables() -> dict:
    """What the Python examples take to be the reader's own."""
    tokenizer = AutoTokenizer.from_pretrained(_TRANSLATOR, src_lang="deu_Latn", tgt_lang="eng_Latn")
    ids, lines = torch.randint(4, 100, (2, 6)), TEST_SET["en"].splitlines()
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    return {
        "model": AutoModelForSeq2SeqLM.from_pretrained(_TRANSLATOR).train(),
        "tokenizer": tokenizer,
        "dataset": [dict(tokenizer(de, text_target=en)) for de, en in _PAIRS[:2]],
        "arguments": Seq2SeqTrainingArguments("out", max_steps=1, save_strategy="no", use_cpu=True),
        "batch": batch,
        **batch,
        "position_ids": torch.arange(3).repeat(2, 2),
        "teacher_nll": torch.rand(2, 6),
        "head": torch.nn.Linear(8, 100),
        **{name: torch.randn(2, 6, 8, requires_grad=True) for name in ("hidden", "fluency_hidden")},
        **dict.fromkeys(("lines", "reference", "tx", "cfe_1", "cfe_2"), lines),
    }
