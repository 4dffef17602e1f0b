"""The one reader of lines. Line `n` of a file is the same line for every command."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby, zip_longest
from pathlib import Path
from typing import BinaryIO

MAX_LINE_BYTES = 1 << 20


def read_lines(file: str | Path) -> Iterator[str]:
    """The lines of a UTF-8 file, without their ends."""
    with Path(file).open("rb") as stream:
        yield from decode_lines(stream, str(file))


def decode_lines(stream: BinaryIO, name: str) -> Iterator[str]:
    """Only LF ends a line: a stray CR, form feed or U+2028 would shift one side of a corpus."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES + 1), b""), start=1):
        if len(line) > MAX_LINE_BYTES:
            raise ValueError(
                f"{name}, line {number}: over {MAX_LINE_BYTES:,} bytes; expected a sentence a line"
            )
        try:
            # A byte order mark is dropped from any line, since `cat` carries it into the middle of a file.
            text = line.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"{name}, line {number}: not UTF-8 ({error.reason}); save it as UTF-8") from None
        yield text.removesuffix("\n").removesuffix("\r")


def read_parallel(files: Sequence[str | Path]) -> Iterator[tuple[str, ...]]:
    """Line `n` of every file, together. Files of unequal length raise when the shortest ends."""
    rows = zip_longest(*map(read_lines, files))
    for count, row in enumerate(rows):
        if None in row:
            lengths = [count + (line is not None) for line in row]
            for rest in rows:
                lengths = [length + (line is not None) for length, line in zip(lengths, rest, strict=True)]
            sizes = ", ".join(f"{file} has {length}" for file, length in zip(files, lengths, strict=True))
            raise ValueError(f"the files must have the same number of lines: {sizes}")
        yield row


def document_offsets(names: Iterable[str]) -> list[int]:
    """Where each run of equal names starts, and then the end. A name that returns is another document."""
    return [0, *accumulate(sum(1 for _ in run) for _, run in groupby(names))]
