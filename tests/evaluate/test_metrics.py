import math

import pytest

from cfe_core.evaluate.metrics import evaluate


def test_bleu_follows_its_formula_and_minds_case():
    # 5 of 6 words, 4 of 5 bigrams, 3 of 4 trigrams and 2 of 3 four-grams match; the reference has 7 words.
    expected = 100 * math.exp(1 - 7 / 6) * (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25
    assert evaluate(["a b c d e F"], [["a b c d e f g"]]).bleu == pytest.approx(expected)


def test_chrf_follows_its_formula():
    recall = sum((7 - n) / (8 - n) for n in range(1, 7)) / 6  # the precision is 1
    assert evaluate(["abc def"], [["abcdefg"]]).chrf == pytest.approx(100 * 5 * recall / (4 + recall))


def test_each_line_may_match_another_reference():
    lines = ["a b c d", "e f g h"]
    assert evaluate(lines, [[lines[0], "w x y z"], ["w x y z", lines[1]]]).bleu == pytest.approx(100)


@pytest.mark.parametrize(
    ("hypotheses", "references", "message"),
    [
        ([], [[]], "nothing"),
        (["a", "b"], [["a"]], "2 hypotheses.* 1 lines"),
        (["a"], ["a"], r"pass \[lines\]"),
    ],
)
def test_input_that_does_not_line_up_is_refused(hypotheses, references, message):
    with pytest.raises(ValueError, match=message):
        evaluate(hypotheses, references)
