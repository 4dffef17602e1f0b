import math
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu import BLEU, CHRF, corpus_bleu, corpus_chrf

from cfe_core.evaluate.languages import bleu_tokenizer
from cfe_core.evaluate.metrics import Overlap, evaluate
from cfe_core.evaluate.ngrams import Bleu, ChrF

CHINESE = ["今天早上我们坐火车去了北京。", "他用 Python 写了一个很小的程序。"]
JAPANESE = ["今朝、私たちは電車で東京へ行きました。", "東京都知事選挙"]
KOREAN = ["오늘 아침 우리는 기차를 타고 서울에 갔다."]
THAI = ["เช้านี้เรานั่งรถไฟไปกรุงเทพ"]


def test_bleu_follows_its_formula_and_minds_case():
    # 5 of 6 words, 4 of 5 bigrams, 3 of 4 trigrams and 2 of 3 four-grams match; the reference has 7 words.
    expected = 100 * math.exp(1 - 7 / 6) * (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25
    assert evaluate(["a b c d e F"], [["a b c d e f g"]]).bleu == pytest.approx(expected)


def test_chrf_follows_its_formula():
    recall = sum((7 - n) / (8 - n) for n in range(1, 7)) / 6  # the precision is 1
    assert evaluate(["abc def"], [["abcdefg"]]).chrf == pytest.approx(100 * 5 * recall / (4 + recall))


@pytest.mark.parametrize("metrics", [(Bleu, BLEU), (ChrF, CHRF)])
@given(st.lists(st.tuples(*[st.text("ab", max_size=16).map(" ".join)] * 3), min_size=1, max_size=5))
def test_counts_are_sacrebleus_where_long_n_grams_repeat(metrics, rows):
    lines, *references = zip(*rows, strict=True)
    ours, theirs = (metric(references=references) for metric in metrics)
    assert ours._extract_corpus_statistics(lines, None) == theirs._extract_corpus_statistics(lines, None)
    assert str(ours.get_signature()) == str(theirs.get_signature())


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


@given(
    st.lists(
        st.tuples(*[st.text("ab .É\u0301\xa0\u200b\r\0\U0010ffff", max_size=24)] * 3), min_size=1, max_size=8
    )
)
def test_scores_are_sacrebleus_to_the_last_bit_whatever_the_text(rows):
    lines, *references = zip(*rows, strict=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cfe_core.evaluate.metrics._CHARACTERS_AT_ONCE", 100)
        quality = evaluate(lines, references)
    assert quality.bleu == corpus_bleu(lines, references).score
    assert quality.chrf == corpus_chrf(lines, references).score


def test_counting_more_long_lines_takes_no_more_memory(monkeypatch):
    def peak(count):
        lines = ["a long document " * 200] * count
        tracemalloc.start()
        try:
            assert evaluate(lines, [lines]).chrf == 100
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr("cfe_core.evaluate.metrics._CHARACTERS_AT_ONCE", 10_000)
    assert peak(32) < 2 * peak(4)


@pytest.mark.parametrize(
    ("reference", "language", "tokenizer"),
    [
        (CHINESE, None, "zh"),
        (CHINESE, "en", "zh"),
        (JAPANESE, None, "char"),
        (THAI, "th", "char"),
        (KOREAN, None, "13a"),
        (["Beijing (北京) is the capital.", "Привет, мир", ""], None, "13a"),
        *((["OK"], name, "zh") for name in ("zh", "zh-TW", "zh_CN", "zho_Hans", "Chinese")),
        (JAPANESE, "jpn_Jpan", "ja-mecab"),
        (KOREAN, "ko", "ko-mecab"),
    ],
)
def test_the_tokenizer_follows_the_language_or_else_the_script(reference, language, tokenizer):
    assert bleu_tokenizer(reference, language) == tokenizer


def test_chinese_is_split_unless_another_tokenizer_is_asked_for():
    lines = [line.replace("了", "") for line in CHINESE]
    quality = evaluate(lines, [CHINESE], ["one", "one"])
    assert quality.bleu == corpus_bleu(lines, [CHINESE], tokenize="zh").score > 50
    assert quality.d_bleu == corpus_bleu([" ".join(lines)], [[" ".join(CHINESE)]], tokenize="zh").score
    assert "tok:zh" in quality.signature
    assert evaluate(lines, [CHINESE], tokenize="13a").bleu == corpus_bleu(lines, [CHINESE]).score < 50


def test_a_minority_of_unspaced_lines_is_pointed_out(caplog):
    assert bleu_tokenizer([*CHINESE, "one", "two", "three"]) == "13a"
    assert "2 of the 5" in caplog.text


def test_a_tokenizer_that_is_missing_or_unknown_says_what_to_do(monkeypatch):
    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_ja_mecab.MeCab", None)
    with pytest.raises(ValueError, match=r"pip install 'sacrebleu\[ja\]'"):
        evaluate(JAPANESE, [JAPANESE], target_lang="ja")

    def offline(*_):
        raise OSError("no route")

    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_spm.TokenizerSPM.__init__", offline)
    with pytest.raises(ValueError, match=r"cannot fetch .* flores200 tokenizer \(no route\)"):
        Overlap([JAPANESE], None, None, "flores200")
    with pytest.raises(ValueError, match=r"expected one of .*13a"):
        evaluate(JAPANESE, [JAPANESE], tokenize="moses")
