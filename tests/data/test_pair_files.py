"""All the sample text here is model-written."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cfe_core.data.pair_files import Layout, read_pairs

PAIRS = [("Ein Hund, der bellt.", "A dog that barks."), ('Sie ruft "Halt".', 'She shouts "stop".')]
PLAIN = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
BACKWARDS = "".join(f"{target}\t{source}\n" for source, target in PAIRS)
DE_EN = {"languages": ("de", "en")}
TEXT = st.text(
    st.sampled_from("\"',;\\{ \x85\u2028") | st.characters(codec="utf-8", exclude_characters="\r\ufeff")
)


def read(content, name="standard input", **layout):
    return [pair for _, pair in read_pairs(content.split("\n"), name, Layout(**layout))]


def spreadsheet(rows, quoting=csv.QUOTE_MINIMAL):
    csv.writer(content := io.StringIO(), delimiter="\t", quoting=quoting, lineterminator="\n").writerows(rows)
    return content.getvalue()


def objects(record):
    return "".join(json.dumps(record(*pair)) + "\n" for pair in PAIRS)


TRANSLATION = objects(lambda de, en: {"id": 7, "translation": {"en": en, "fr": "", "de": de}})


@pytest.mark.parametrize(
    ("content", "layout"),
    [
        (PLAIN, {}),
        ("\n" + PLAIN.replace("\n", "\t\t\n\t\t\n"), {}),
        (PLAIN.replace("\t", "\r\t\ufeff"), {}),  # from `paste`
        (f"Source text\tTarget text\n{PLAIN}Source text\tTarget text\n", {}),
        ("de\ten\n" + PLAIN, {}),
        ("German\tEnglish\n" + PLAIN, {}),
        ("tgt\tsrc\n" + BACKWARDS, {}),
        ("EN\tDE\n" + BACKWARDS, DE_EN),
        ("eng_Latn\tdeu_Latn\n" + PLAIN, {}),
        ("\t".join([*PAIRS[0], "7", "\n"]) + "\t".join([*PAIRS[1], "8", "a note"]), {"fields": ("1", "2")}),
        ("de\ten\tnote\t\n" + PLAIN.replace("\n", "\t\t\n"), DE_EN),
        ("b\ta\n" + BACKWARDS, {"fields": ("a", "b")}),
        ("en\tde\tscore\n" + BACKWARDS.replace("\n", "\t0.9\n"), {"fields": ("2", "1")}),
        (spreadsheet([("source", "target"), *PAIRS], csv.QUOTE_ALL), {"quoting": "spreadsheet"}),
        (objects(lambda de, en: {"target": en, "source": de, "source_lang": "de"}), {}),
        (objects(lambda de, en: {"q": de, "a": en}), {"fields": ("q", "a")}),
        (f"\n{TRANSLATION} \n", DE_EN),
        (TRANSLATION, {"languages": ("de_DE", "en_XX")}),
        (TRANSLATION, {"languages": ("deu_Latn", "eng_Latn"), "fields": ("de", "en")}),
    ],
)
def test_each_layout_gives_the_same_pairs(content, layout):
    assert read(content, **layout) == PAIRS


@pytest.mark.parametrize(
    ("content", "layout", "message"),
    [
        (PLAIN + "ein\tTab\ta tab\n", {}, "line 3: expected 2 cells .* got 3: replace any tab inside"),
        ("ein\tTab\ta tab\n" + PLAIN, {}, "line 1: expected 2 cells .* got 3"),
        ("de\ten\tnote\nein\tTab\ta tab\t\n", DE_EN, "line 2: expected 3 cells .* got 4: .* sentence$"),
        ("eng\tdeu\n" + BACKWARDS, DE_EN, "line 1: the header .* --fields"),
        ("My corpus\n" + PLAIN, {}, "line 1: .* got 1: remove a title"),
        (PLAIN, {"fields": ("1", "3")}, "line 1: expected 3 cells"),
        (PLAIN, {"fields": ("de", "en")}, "line 1: expected a header with de and en"),
        ("en\tde\n" + PLAIN, {"languages": ("German", "English")}, "line 1: the header .* --fields"),
        (spreadsheet(PAIRS), {}, "line 2: .* --quoting spreadsheet"),
        (spreadsheet([("a", "b")] * 2000, csv.QUOTE_ALL), {}, "line 1: .* --quoting spreadsheet"),
        (spreadsheet([("a\tb", "c")]), {}, "line 1: .* --quoting spreadsheet"),
        (spreadsheet([("a", "b\nc")]), {}, "line 2: .* --quoting spreadsheet"),
        ('\na\tb\n"c\td\ne\tf\n', {"quoting": "spreadsheet"}, "line 3: not quoted as a spreadsheet"),
        (TRANSLATION, {}, r"line 1: which of the keys \['en', 'fr', 'de'\] .* --source-lang"),
        (TRANSLATION + '{"translation": {"de": "a"}}', DE_EN, "line 3: no key 'en'"),
        (TRANSLATION + '{"de": "a", "en": ["b"]}', DE_EN, "line 3: expected a string for 'en'"),
        (TRANSLATION + '{"de": "a", "en": "\\ud83d"}', DE_EN, "line 3: .* half of a character"),
        (TRANSLATION + '{"de": "a', DE_EN, "line 3: not JSON"),
        (TRANSLATION + "[" * 5000, DE_EN, "line 3: not JSON"),
        (TRANSLATION + '["a", "b"]', DE_EN, "line 3: expected JSON Lines"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_wrong_or_ambiguous_is_named_with_its_line(content, layout, message):
    with pytest.raises(ValueError, match=f"standard input, {message}"):
        read(content, **layout)


def test_quotes_are_text_and_an_open_one_swallows_no_line():
    pairs = [('"Ja, gern."', '"Yes, gladly."'), ('"Komm', '"Come'), ("a", ""), ('her!"', 'here!"')]
    assert read("\n".join(map("\t".join, pairs))) == pairs
    assert read("\t".join(pairs[0]), quoting="none") == pairs[:1]
    assert read('a\tb\n"Ja"\t"Yes"') == [("a", "b"), ('"Ja"', '"Yes"')]  # no spreadsheet would quote so


def test_a_header_counts_below_a_title_which_is_a_pair_with_an_empty_side():
    assert read(f"My corpus\t\n\t\ntarget\tsource\n{BACKWARDS}") == [("My corpus", ""), *PAIRS]


def test_the_suffix_outranks_the_first_line_and_null_is_an_empty_side():
    assert read('{"a"}\tb', "pairs.TSV.gz") == [('{"a"}', "b")]
    assert read('{"source": null, "target": "a\tb"}', "pairs.jsonl") == [("", "a\tb")]


@settings(max_examples=100)
@given(st.lists(st.tuples(TEXT, TEXT).filter(lambda pair: "".join(pair).strip())), st.booleans())
def test_any_text_comes_back_from_each_format(pairs, escaped):
    pairs = [PAIRS[0], *pairs]
    lines = (json.dumps({"source": x, "target": y}, ensure_ascii=escaped) for x, y in pairs)
    assert read("\n".join(lines)) == read(spreadsheet(pairs), quoting="spreadsheet") == pairs
    pairs = [pair for pair in pairs if not {"\t", "\n"} & {*"".join(pair)}]
    assert read("\n".join(map("\t".join, pairs)), quoting="none") == pairs
