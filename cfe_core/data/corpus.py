"""The one reader of lines. Line `n` of a file is the same line for every command.

Text comes out as it was written, since BLEU depends on that. Accents are composed where it becomes ids.
"""

import codecs
import gzip
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate, chain, groupby, repeat, zip_longest
from pathlib import Path
from typing import Any

MAX_LINE = 1_000_000  # characters
STANDARD_INPUT = "-"
_BLOCK = 1 << 16  # bytes; under MAX_LINE, so only a line that spans blocks can be too long
# Some of these would decode, and pass for lines of text.
_PACKED = re.compile(rb"PK\x03\x04|\xfd7zXZ\0|BZh\d1AY&SY|\x28\xb5\x2f\xfd|PAR1\x15|(?s:.{257})ustar *\0")
_WIDE = re.compile(rb"\xff\xfe|\xfe\xff|\0?(?:[^\0]\0){8}")
# Codecs that are no character sets. Some can spell a line end, or half of a character, in plain letters.
_ESCAPES = ("unicode-escape", "raw-unicode-escape", "utf-7", "idna", "punycode", "undefined")
_SURELY_UTF_8 = 8  # characters beyond ASCII; fewer may be the chance of an encoding such as GBK


def read_lines(file: str | Path, encoding: str = "utf-8") -> Iterator[str]:
    """Every line, blank ones too, of a file or of standard input ("-"), gzipped or not.

    Only LF ends a line: a stray CR, form feed or U+2028 would shift one side of a corpus.
    """
    return chain.from_iterable(_lines(_blocks(file), name_of(file), encoding))


def read_parallel(files: Sequence[str | Path], encoding: str = "utf-8") -> Iterator[tuple[str, ...]]:
    """Line `n` of every file, together, up to the last line that has text in any of them.

    A file that ends before that line raises. A row without any text comes as empty strings.
    """
    check_read_once(files)
    rows = zip_longest(*(read_lines(file, encoding) for file in files))
    blank = 0  # rows held back, until text shows that they are not the end
    for count, row in enumerate(rows):
        if None in row:
            _check_only_blanks_remain(files, count, chain([row], rows))
        elif not "".join(row).strip():
            blank += 1
        else:
            if blank:
                yield from repeat(("",) * len(files), blank)
                blank = 0
            yield row


def name_of(file: str | Path) -> str:
    return "standard input" if str(file) == STANDARD_INPUT else str(file)


def check_read_once(files: Iterable[str | Path]) -> None:
    if (count := sum(str(file) == STANDARD_INPUT for file in files)) > 1:
        raise ValueError(f"standard input (-) can stand for one file, and is given for {count}")


def document_offsets(names: Iterable[str]) -> list[int]:
    """Where each run of equal names starts, and then the end. A name that returns is another document."""
    return [0, *accumulate(sum(1 for _ in run) for _, run in groupby(names))]


def _blocks(file: str | Path) -> Iterator[bytes]:
    with ExitStack() as stack:
        stream: Any = (
            sys.stdin.buffer if str(file) == STANDARD_INPUT else stack.enter_context(Path(file).open("rb"))
        )
        if _peek(stream, 2) == b"\x1f\x8b":
            stream = gzip.GzipFile(fileobj=stream)
        try:
            yield from iter(lambda: stream.read1(_BLOCK), b"")
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{name_of(file)}: damaged gzip ({error}); was it copied whole?") from None


def _peek(stream: Any, count: int) -> bytes:
    if not stream.seekable():
        return stream.peek(count)[:count]
    start = stream.read(count)
    stream.seek(-len(start), os.SEEK_CUR)
    return start


def _lines(blocks: Iterator[bytes], name: str, encoding: str) -> Iterator[list[str]]:
    """The lines that each block completes."""
    decoder, count, rest = _decoder(encoding), 0, ""
    first = next(blocks, b"")
    _check_is_text(first, name, encoding)
    blocks = chain([first], blocks, [b""])
    if not codecs.lookup(encoding).name.startswith("utf-8"):
        blocks = _refusing_utf_8(blocks, name, encoding)
    for block in blocks:
        text = rest + _decode(decoder, block, name, count + 1, encoding)
        lines = text.split("\n")
        rest = lines.pop()
        if count == 0 and not lines and (not block or len(rest) > MAX_LINE) and _ends_lines_with_cr(rest):
            raise ValueError(f"{name}: its lines end in CR alone; save it with LF or CRLF")
        if not block and rest.lstrip("\ufeff"):
            lines.append(rest)
        if "\r" in text or "\ufeff" in text:
            lines = list(map(trimmed, lines))
        if len(lines[0] if lines else trimmed(rest)) > MAX_LINE or len(rest) > 2 * MAX_LINE:
            raise ValueError(
                f"{name}, line {count + 1}: over {MAX_LINE:,} characters; expected a sentence a line"
            )
        count += len(lines)
        yield lines


def trimmed(line: str) -> str:
    """Without a byte order mark or a closing CR, which `cat` and `paste` carry into the middle of a file."""
    return line.lstrip("\ufeff").rstrip("\r")


def _ends_lines_with_cr(only_line: str) -> bool:
    return "\r" in only_line.strip() and only_line.count("\r") > 1


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        if codecs.lookup(encoding).name in _ESCAPES:
            raise LookupError
        "".encode(encoding)  # refuses the codecs that are not for text, such as base64
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}: expected one such as cp1252 or utf-16") from None
    return codecs.getincrementaldecoder(encoding)()


def _decode(decoder: codecs.IncrementalDecoder, block: bytes, name: str, line: int, encoding: str) -> str:
    state = decoder.getstate()
    try:
        return decoder.decode(block, final=not block)
    except UnicodeError as error:
        reason = getattr(error, "reason", error)
    decoder.setstate(state)
    for index in range(len(block)):  # again, slowly, to find the line
        try:
            line += decoder.decode(block[index : index + 1]).count("\n")
        except UnicodeError:
            break
    raise ValueError(
        f"{name}, line {line}: not {encoding.upper()} ({reason}); save it as UTF-8, or give its --encoding"
    )


def _check_is_text(start: bytes, name: str, encoding: str) -> None:
    if _PACKED.match(start):
        raise ValueError(f"{name}: an archive or a workbook; expected text, plain or gzipped")
    if _WIDE.match(start) and not codecs.lookup(encoding).name.startswith(("utf-16", "utf-32")):
        raise ValueError(
            f"{name}, line 1: not {encoding.upper()} but UTF-16 or UTF-32; save it as UTF-8, "
            "or give its --encoding, such as utf-16"
        )


def _refusing_utf_8(blocks: Iterator[bytes], name: str, encoding: str) -> Iterator[bytes]:
    """Most other encodings take any bytes, and would turn "schön" into "schÃ¶n" without an error."""
    decoder, found, line = codecs.getincrementaldecoder("utf-8")(), 0, 1
    reads_bytes_singly = len("ä".encode().decode(encoding, "replace")) == 2
    for block in blocks:
        try:
            text, valid = decoder.decode(block, final=not block), True
        except UnicodeDecodeError as error:  # what came before may still be UTF-8, with one bad byte
            text, valid = error.object[: error.start].decode(), False
        beyond = [match.start() for match in re.finditer(r"[^\0-\x7f]", text)]
        line += 0 if found else text.count("\n", 0, beyond[0] if beyond else None)
        found += len(beyond)
        enough = 1 if valid and not block and reads_bytes_singly else _SURELY_UTF_8
        if found >= enough or text.startswith("\ufeff"):
            raise ValueError(
                f"{name}, line {line}: not {encoding.upper()} but UTF-8; --encoding applies to all files, "
                "so save them all as UTF-8"
            )
        yield block
        if not valid:
            yield from blocks


def _check_only_blanks_remain(
    files: Sequence[str | Path], count: int, rest: Iterable[tuple[str | None, ...]]
) -> None:
    lengths, last_text = [count] * len(files), [count] * len(files)
    for number, row in enumerate(rest, count + 1):
        for column, line in enumerate(row):
            lengths[column] += line is not None
            if line and not line.isspace():
                last_text[column] = number
    if max(last_text) > count:
        sizes = ", ".join(f"{name_of(file)} has {size}" for file, size in zip(files, lengths, strict=True))
        raise ValueError(f"the files must have the same number of lines: {sizes}")
