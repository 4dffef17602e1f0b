import pytest
import torch
from transformers import AutoTokenizer

from cfe_core.teacher.language_model import Teacher
from cfe_core.teacher.rerank import rerank
from tests.pretrained import language_model
from tests.tokenizers import ENGLISH, published


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(published("gpt2", tmp_path_factory.mktemp("teacher")))
    return Teacher(language_model(len(tokenizer), max_position_embeddings=64), tokenizer, "tiny")


def test_the_lowest_mean_nll_of_a_stock_forward_wins(teacher):
    tokenizer = teacher.splitter.tokenizer

    def mean_nll(text):
        ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(f"{text}\n").input_ids]])
        return teacher.model(ids, labels=ids).loss.item()

    candidates = [ENGLISH[first : first + 1 + first % 5] for first in range(12)]
    expected = [min(texts, key=mean_nll) for texts in candidates]
    assert rerank(teacher, candidates) == expected
    assert expected not in ([texts[0] for texts in candidates], [min(texts, key=len) for texts in candidates])


def test_ties_go_to_the_beams_order_and_an_empty_candidate_does_not_win(teacher, monkeypatch):
    monkeypatch.setattr(teacher, "mean_nll", lambda texts: [len(text.strip()) for text in texts])
    candidates = [["ccc", "bb", "aa"], ["", "ccc", " ", "\u200b"], ["", " "], []]
    assert rerank(teacher, candidates) == ["bb", "ccc", "", ""]


def test_a_line_that_the_llm_cannot_read_keeps_the_beams_best(teacher, capsys):
    long = " ".join(ENGLISH[:30])
    assert rerank(teacher, [[long, ENGLISH[0]], [ENGLISH[1], long]]) == [long, ENGLISH[1]]
    assert "2 lines are too long for tiny" in capsys.readouterr().err


def test_lines_are_not_taken_for_lists_of_characters(teacher):
    with pytest.raises(ValueError, match="expected a list of candidates"):
        rerank(teacher, ENGLISH[:2])
