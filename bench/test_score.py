"""`cfe score` from a store to its saved scores, against the loops that users write over `transformers`."""

import functools
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from torch.nn.utils.rnn import pad_sequence
from transformers import TokenizersBackend

from bench.llamas import llama
from cfe_core.data.scores import SCORES
from cfe_core.data.store import Pair, Store
from cfe_core.data.vocabulary import Vocabulary
from cfe_core.devices import default_device, fastest_dtype
from cfe_core.packed import IGNORE
from cfe_core.teacher import Teacher, score

DEVICE = default_device()
TINY = ("tiny", 300)


def corpus(files, lengths, tokens):
    """The lines of the targets' file. Without one, random words: they share no openings, so we gain less."""
    if files:
        return files[1].read_text(encoding="utf-8").replace("\r", "").strip("\n").split("\n")[:50_000]
    generator = np.random.default_rng(0)
    words = ["".join(generator.choice(list("bcdfgklmnprstaeiou"), 4)) for _ in range(1000)]
    return [" ".join(generator.choice(words, length - 1)) for length in lengths(2000 + tokens // 20)[1]]


def vocabulary_of(texts, pieces):
    """Byte-level BPE, as most LLMs have; the student shares it."""
    learner = ByteLevelBPETokenizer(add_prefix_space=True)
    learner.train_from_iterator(texts, pieces, special_tokens=["<s>", "</s>"], show_progress=False)
    backend = Tokenizer.from_str(learner.to_str())
    return Vocabulary.wrap(TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>"))


@torch.inference_mode()
def stock_loop(model, tokenizer, texts, size, by_length):
    """Padding on the right needs no mask, and the last token is not fed. Nothing is saved."""
    rows = tokenizer([f"{text}\n" for text in texts], add_special_tokens=False)["input_ids"]
    order = sorted(range(len(rows)), key=lambda index: len(rows[index])) if by_length else range(len(rows))
    results = {}
    for first in range(0, len(rows), size):
        batch = order[first : first + size]
        targets = pad_sequence([torch.tensor(rows[index]) for index in batch], True, IGNORE).to(DEVICE)
        ids = F.pad(targets[:, :-1].clamp(min=0), (1, 0), value=tokenizer.bos_token_id)
        logits = model(input_ids=ids, use_cache=False).logits.flatten(0, 1).float()
        nll = F.cross_entropy(logits, targets.flatten(), reduction="none").view_as(targets).cpu().numpy()
        results |= {index: values[: len(rows[index])] for index, values in zip(batch, nll, strict=True)}
    return np.concatenate([results[index] for index in range(len(rows))])


def forward_products(model, tokens, rows_at_once):
    """The linear layers alone, on every token of the corpus and in large batches."""
    weights = [x.weight.detach() for x in model.modules() if isinstance(x, torch.nn.Linear)]
    batches = -(-tokens // rows_at_once)
    rows = tokens // batches
    inputs = {x.shape[1]: x.new_empty(rows, x.shape[1]).normal_() for x in weights}
    outputs = {len(x): x.new_empty(rows, len(x)) for x in weights}

    def run():
        for weight in weights * batches:
            torch.mm(inputs[weight.shape[1]], weight.T, out=outputs[len(weight)])

    return run


def test_score(request, race, preset, tiny, lengths, tmp_path, monkeypatch, scored):
    size, tokens = TINY if tiny else scored
    model = llama(size, DEVICE, dtype=fastest_dtype(DEVICE))
    texts = corpus(request.config.getoption("--text"), lengths, tokens)
    vocabulary = vocabulary_of(texts, model.config.vocab_size)
    rows = vocabulary.target.encode(texts)
    count = np.cumsum([len(row) for row in rows]).searchsorted(tokens)
    texts, rows = texts[:count], rows[:count]
    store = Store.write(tmp_path / "data", vocabulary, [list(map(Pair, rows, rows, texts))])
    teacher = Teacher(model, vocabulary.tokenizer, "random")
    # Hashing the weights belongs to loading them, which is timed for nobody.
    monkeypatch.setattr(teacher, "origin", functools.cache(teacher.origin))

    def ours():
        shutil.rmtree(store.path / SCORES, ignore_errors=True)
        return np.array(score(store, teacher).scores.nll)

    def loop(size, by_length):
        return lambda: functools.partial(stock_loop, model, vocabulary.tokenizer, texts, size, by_length)

    def agrees(name, nll, ours):
        rounding = 1e-3 if model.dtype == torch.float32 else 0.3
        return nll == pytest.approx(ours, abs=rounding)

    rivals = {f"stock, file order, {size} a batch": loop(size, False) for size in preset.file_order}
    rivals |= {f"stock, length-sorted, {size} a batch": loop(size, True) for size in preset.by_length}
    rivals["floor"] = lambda: forward_products(model, len(store.target.tokens), preset.rows_at_once)
    race(lambda: ours, rivals, agrees, memory="of a call")
