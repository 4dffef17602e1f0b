import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cfe_core.data.corpus import MAX_LINE_BYTES, decode_lines, read_parallel
from tests.pretrained import write_lines

ODD = "\r\t\x0b\x0c\x1c\x85\u2028\u2029\x00\"'"
LINES = st.text(st.sampled_from(ODD) | st.characters(codec="utf-8", exclude_characters="\n\ufeff")).filter(
    lambda line: not line.endswith("\r")
)


def decoded(content: bytes) -> list[str]:
    return list(decode_lines(io.BytesIO(content), "corpus.de"))


@settings(max_examples=200)
@given(
    st.lists(LINES, min_size=1),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\ufeff"]),
    st.booleans(),
)
def test_lines_come_back_however_the_file_was_saved(lines, end, mark, last_end):
    text = mark + end.join(lines) + (end if last_end or not lines[-1] else "")
    assert decoded(text.encode()) == lines


def test_a_mark_that_cat_moved_into_a_file_is_dropped():
    assert decoded("\ufeffeins\n\ufeffzwei\n".encode()) == ["eins", "zwei"]


def test_another_encoding_is_refused_with_its_file_and_line():
    with pytest.raises(ValueError, match=r"corpus\.de, line 2: not UTF-8"):
        decoded("gut\nschön\n".encode("latin-1"))


def test_a_huge_line_is_refused_before_it_is_read_whole():
    stream = io.BytesIO(b"gut\n" + b"x" * (5 * MAX_LINE_BYTES))
    with pytest.raises(ValueError, match="line 2: over"):
        list(decode_lines(stream, "corpus.de"))
    assert stream.tell() < 2 * MAX_LINE_BYTES


@pytest.mark.parametrize("counts", [(3, 7), (7, 3), (0, 1)])
def test_files_of_unequal_length_are_refused_with_both_counts(counts, tmp_path):
    files = [write_lines(tmp_path / name, ["x"] * count) for name, count in zip("ab", counts, strict=True)]
    with pytest.raises(ValueError, match=f"a has {counts[0]}, .*b has {counts[1]}"):
        list(read_parallel(files))
