import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cfe_core.data.parts import Divider, is_blank, joined, one_line


class Bytes:
    def ids(self, texts):
        return [list(text.encode()) for text in texts]


def visible(text):
    return [x for x in text if not is_blank(x)]


@given(st.text(st.sampled_from("aB. !。\u200b\0\u2028é\u0301") | st.characters(codec="utf-8"), max_size=300))
def test_the_parts_fit_and_hold_all_the_text_in_order(line):
    parts = Divider(Bytes(), 8, 16).parts(line)
    assert all(0 < len(part.tokens) <= 16 and bytes(part.tokens).decode() == part.text for part in parts)
    assert visible("".join(part.text for part in parts)) == visible(unicodedata.normalize("NFC", line))


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. No kam am 3. Mai.", "Er sagte: „Nein!“", "Warum?", "Ein Prof. wusste es z.B. Nicht."],
        ["他来了。", "真的吗？！", "“是的。”", "好。"],
    ],
)
def test_a_long_line_is_divided_into_its_sentences_and_a_short_one_is_not(sentences):
    line = (" " if " " in sentences[0] else "").join(sentences)
    assert [part.text for part in Divider(Bytes(), 10, 100).parts(line)] == sentences
    assert [part.text for part in Divider(Bytes(), 100, 100).parts(line)] == [line]


@pytest.mark.parametrize("unit", ["x", "word ", "\u200bx", " " * 999 + "x"])
def test_a_megabyte_is_tokenized_only_a_few_times(unit):
    class Counting(Bytes):
        read = 0

        def ids(self, texts):
            self.read += sum(map(len, texts))
            return super().ids(texts)

    line, splitter = unit * (1_000_000 // len(unit)), Counting()
    parts = Divider(splitter, 500, 1000).parts(line)
    assert "".join(part.text for part in parts).count(unit.strip()[-1]) == line.count(unit.strip()[-1])
    assert splitter.read <= 3 * len(line)


def test_parts_are_joined_by_a_space_except_after_chinese_punctuation():
    assert joined(["One.", "", "Two."]) == "One. Two."
    assert joined(["一。", "二。"]) == "一。二。"


def test_no_reader_of_lines_finds_two_in_one():
    assert len(one_line("a".join(map(chr, range(0x3000)))).splitlines()) == 1
