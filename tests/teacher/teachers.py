"""Tiny teachers, and the stock forward that they are held to."""

import torch
from transformers import AutoTokenizer

from cfe_core.data.splitting import composed
from cfe_core.teacher.language_model import Teacher
from tests.pretrained import language_model
from tests.tokenizers import ENGLISH, published

AWKWARD = [
    "1 ﬁne  cafe\u0301 ½",
    " 你好, Привет\u200b! ",
    "the </s> de_DE cook",
    ">>Yes<< said the king",
    "x",
]
TEXTS = [*ENGLISH[:12], *AWKWARD]


def teacher_of(family, folder, model_type="llama", **settings):
    tokenizer = AutoTokenizer.from_pretrained(published(family, folder))
    return Teacher(language_model(len(tokenizer), model_type, **settings), tokenizer, family)


def saved(teacher, folder):
    teacher.model.save_pretrained(folder)
    teacher.splitter.tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def row_nll(model, start, row):
    """One sentence through the model's own forward."""
    logits = model(input_ids=torch.tensor([[start, *row[:-1]]])).logits[0]
    return torch.nn.functional.cross_entropy(logits.double(), torch.tensor(row), reduction="none").numpy()


def stock_nll(teacher, text, end="\n"):
    tokenizer = teacher.splitter.tokenizer
    ids = tokenizer(composed(text) + (end or ""), add_special_tokens=False, split_special_tokens=True)
    row = ids["input_ids"] + ([] if end else [tokenizer.eos_token_id])
    return row_nll(teacher.model, tokenizer.bos_token_id, row)
