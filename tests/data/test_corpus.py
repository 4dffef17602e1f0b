import bz2
import encodings
import gzip
import io
import lzma
import pkgutil
import re
import sys
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cfe_core.data import corpus
from cfe_core.data.corpus import MAX_LINE, read_lines, read_parallel

ODD = "\r\t\x0b\x0c\x1c\x85\u2028\u2029\x00\"'e\u0301"
LINES = st.text(st.sampled_from(ODD) | st.characters(codec="utf-8", exclude_characters="\n\ufeff")).map(
    lambda line: line.rstrip("\r")
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")

    def save(content, name="corpus.de"):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / name

    return save


@settings(max_examples=200)
@given(
    st.lists(LINES, min_size=2),
    st.sampled_from(["\n", "\r\n", "\r\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "gb18030"]),
    st.booleans(),
    st.sampled_from([bytes, gzip.compress]),
    st.sampled_from([3, 16, 1 << 16]),
)
def test_lines_come_back_however_the_file_was_saved(saved, lines, end, encoding, last_end, pack, block):
    text = end.join(lines) + (end if last_end or not lines[-1] else "")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus, "_BLOCK", block)
        assert list(read_lines(saved(pack(text.encode(encoding))), encoding.removesuffix("-sig"))) == lines


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_dash_is_standard_input_whatever_the_locale(monkeypatch, pack):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(pack("schön\n\n".encode())), "ascii"))
    assert (list(read_lines("-")), sys.stdin.closed) == (["schön", ""], False)
    with pytest.raises(ValueError, match="can stand for one file"):
        list(read_parallel(["-", "-"]))


def test_files_that_cat_joined_are_read_as_they_were(saved):
    parts = ["\ufeffeins\n".encode(), "\ufeffzwei\r\n".encode(), "\ufeff".encode()]
    for content in (parts, map(gzip.compress, parts)):
        assert list(read_lines(saved(b"".join(content)))) == ["eins", "zwei"]


def _tar():
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("train.de"))
    return content.getvalue()


MISTAKES = [
    (b"gut\n" * 30_000 + "schön\n".encode("cp1252"), "utf-8", "line 30001: not UTF-8 .* --encoding"),
    ("gut\nschö".encode()[:-1], "utf-8", "line 2: not UTF-8"),
    (b"\xfe\xff" + ("gut\n" * 9000).encode("utf-16-be") + b"\xdc\0", "utf-16", "line 9001: not UTF-16"),
    ("Guten Morgen\n".encode("utf-16"), "utf-8", "UTF-16 .* --encoding"),
    ("Guten Morgen\n".encode("utf-16-le"), "utf-8", "UTF-16 .* --encoding"),
    ("Guten Morgen\n".encode("utf-16-be"), "cp1252", "UTF-16 .* --encoding"),
    ("schön\n".encode("utf-8-sig"), "cp1252", "not CP1252 but UTF-8"),
    (b"gut\n" * 30_000 + "schön\ngut\n".encode(), "latin-1", "line 30001: not LATIN-1 but UTF-8"),
    ("schön\n".encode() * 8 + b"\xff", "latin-1", "line 1: not LATIN-1 but UTF-8"),
    (("gut\n" + "你好\n" * 30_000).encode() + b"\xff", "gb18030", "line 2: not GB18030 but UTF-8"),
    (b"eins\rzwei\rdrei", "utf-8", "end in CR alone"),
    (b"eins\r" * MAX_LINE, "utf-8", "end in CR alone"),
    (gzip.compress(b"gut\n" * 99)[:-9], "utf-8", "damaged gzip"),
    *((packed, "latin-1", "an archive") for packed in (_tar(), lzma.compress(b"a"), bz2.compress(b"a"))),
]


@pytest.mark.parametrize("mistake", range(len(MISTAKES)))
def test_what_is_not_lines_of_text_is_refused_with_its_file_and_cause(saved, mistake):
    content, encoding, message = MISTAKES[mistake]
    with pytest.raises(ValueError, match=rf"corpus\.de.*{message}"):
        list(read_lines(saved(content), encoding))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("x" * 255 + " gustar mucho", "utf-8"), ("Ã¶ schön", "cp1252"), ("鲁", "gbk")],
    ids=["tar", "garbled in part", "UTF-8 by chance"],
)
def test_text_that_only_resembles_a_mistake_is_read(saved, text, encoding):
    assert list(read_lines(saved(text.encode(encoding)), encoding)) == [text]


@pytest.mark.parametrize(
    "encoding", ["utf8x", "base64", "unicode_escape", "raw_unicode_escape", "U7", "idna"]
)
def test_an_unknown_encoding_is_refused(saved, encoding):
    with pytest.raises(ValueError, match=f"unknown encoding '{encoding}'"):
        list(read_lines(saved("gut"), encoding))


def test_no_codec_spells_a_line_end_or_half_a_character(saved):
    file, read = saved(rb"a \ud800 \u000a +2AA- +AAo- xn--b"), 0
    for codec in pkgutil.iter_modules(encodings.__path__):
        try:
            lines = list(read_lines(file, codec.name))
        except ValueError as error:
            assert re.search("unknown encoding|line 1: not", str(error)), codec.name
            continue
        assert len(lines) == 1 and lines[0].encode(), codec.name
        read += 1
    assert read > 50


@pytest.mark.parametrize("end", ["", "\n", "\r\nnext"])
def test_the_limit_on_a_line_is_exact(saved, end):
    assert len(next(read_lines(saved("ä" * MAX_LINE + end)))) == MAX_LINE
    with pytest.raises(ValueError, match="line 2: over 1,000,000 characters"):
        list(read_lines(saved("gut\n" + "ä" * (MAX_LINE + 1) + end)))


@pytest.mark.parametrize("character", [b"x", b"\r"])
def test_a_huge_line_is_refused_before_it_is_read_whole(monkeypatch, character):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"gut\n" + character * (9 * MAX_LINE))))
    with pytest.raises(ValueError, match="standard input, line 2: over"):
        list(read_lines("-"))
    assert sys.stdin.buffer.tell() < 3 * MAX_LINE


@pytest.mark.parametrize("counts", [(3, 7), (7, 3), (0, 1)])
def test_files_of_unequal_length_are_refused_with_both_counts(saved, counts):
    files = [saved("x\n" * count, name) for name, count in zip("ab", counts, strict=True)]
    with pytest.raises(ValueError, match=f"a has {counts[0]}, .*b has {counts[1]}"):
        list(read_parallel(files))


@given(st.lists(st.sampled_from(["\n", " \n", "\t\r\n"])), st.lists(st.just("\n")))
def test_empty_translations_line_up_and_surplus_blank_lines_change_nothing(saved, surplus, other):
    files = saved("a\n\n\n\n" + "".join(surplus), "system"), saved("A\n\nC\nD\n" + "".join(other), "truth")
    assert list(read_parallel(files)) == [("a", "A"), ("", ""), ("", "C"), ("", "D")]


def test_text_after_surplus_blank_lines_is_a_surplus(saved):
    with pytest.raises(ValueError, match=r"a has 1, .*b has 4"):
        list(read_parallel([saved("a\n", "a"), saved("A\n\n\nD\n", "b")]))
