"""Files whose lines have fields: tab-separated values, or JSON Lines."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

from cfe_core.data.corpus import trimmed

Quoting = Literal["none", "spreadsheet"]
Row = tuple[int, Sequence[str]]  # a line's number, and its cells

_SIDES = [("source", "target"), ("src", "tgt"), ("src", "trg"), ("original", "translation")]
# A first row of two of these is a header, and no pair.
_LANGUAGES = re.compile(
    "ar|bg|bn|ca|cs|da|de|el|en|es|et|fa|fi|fr|he|hi|hr|hu|id|is|it|ja|ko|lt|lv|nl|no|pl|pt|ro|ru|sk|sl|sr|sv|"
    "sw|ta|th|tr|uk|vi|zh|arabic|chinese|czech|dutch|english|french|german|hindi|italian|japanese|korean|"
    "polish|portuguese|romanian|russian|spanish|turkish|ukrainian|deutsch|englisch|français|español|"
    "ara|ces|cmn|deu|eng|fra|hin|ita|jpn|kor|nld|pol|por|ron|rus|spa|tur|ukr|zho"
)
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_SUSPECTS = 1000  # so many lines that look quoted, and none that does not, settle the matter
_JSON = json.JSONDecoder(strict=False)  # a bare tab in a string is a tab
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Layout:
    """Where a file's sources and targets are, and what its quotes mean."""

    fields: Sequence[str] | None = None  # their keys, their columns' names, or their numbers from 1
    languages: tuple[str | None, str | None] = (None, None)
    quoting: Quoting | None = None

    def __post_init__(self) -> None:
        if self.fields is not None and (len(self.fields) != 2 or len(set(filter(None, self.fields))) != 2):
            raise ValueError(
                f"--fields takes the source's and the target's, as in de,en; got {','.join(self.fields)}"
            )

    def choose(self, names: Sequence[str]) -> tuple[int, int] | None:
        """The places of the source and the target among these keys or headings."""
        source, target = (language or "\n" for language in self.languages)
        attempts: list[tuple[Sequence[str], Callable[[str], str]]] = (
            [(self.fields, str)]
            if self.fields
            else [((source, target), _plain), ((source, target), _language), *((x, _plain) for x in _SIDES)]
        )
        for wanted, simplify in attempts:
            known, (source, target) = [simplify(name.strip()) for name in names], map(simplify, wanted)
            if source != target and known.count(source) == known.count(target) == 1:
                return known.index(source), known.index(target)
        return None


def read_pairs(lines: Iterable[str], name: str, layout: Layout) -> Iterator[tuple[int, tuple[str, str]]]:
    """Each pair, after the number of its line. Blank lines hold none."""
    numbered = enumerate(lines, 1)
    if (first := next((row for row in numbered if row[1].strip()), None)) is None:
        return iter(())
    rows = chain([first], numbered)
    if _is_json(name, first[1], unless="tsv"):
        return _objects(rows, name, layout)
    if layout.quoting == "spreadsheet":
        return _table(_spreadsheet_rows(rows, first[0], name), name, layout)
    cells: Iterator[Row] = ((number, line.split("\t")) for number, line in rows)
    return _table(cells if layout.quoting else _refusing_quoted(cells, name), name, layout)


def read_texts(rows: Iterator[tuple[str, ...]], name: str) -> Iterator[tuple[str, ...]]:
    """Rows that open with a line of plain text: as they are or, of JSON Lines, with its "text"."""
    if (first := next(rows, None)) is None:
        return rows
    rows = chain([first], rows)
    if not _is_json(name, first[0], unless="txt"):
        return rows
    return ((_text(row[0], name, number), *row[1:]) for number, row in enumerate(rows, 1))


def _is_json(name: str, first_line: str, unless: str) -> bool:
    """By the suffix or, since a pipe has none, by the first line."""
    suffix = name.lower().removesuffix(".gz").rpartition(".")[2]
    opens_object = re.match(r'\s*\{\s*"', first_line) is not None
    return suffix in ("jsonl", "ndjson", "json") or (opens_object and suffix != unless)


def _text(line: str, name: str, number: int) -> str:
    try:
        return _string(_record(line), "text") if line.strip() else ""
    except ValueError as error:
        raise ValueError(f"{name}, line {number}: {error}") from None


def _plain(heading: str) -> str:
    """Of "Source text", "source"."""
    return re.sub("[-_ ](text|sentence)$", "", heading.strip().casefold())


def _language(heading: str) -> str:
    """Of "de_DE", "de"."""
    return re.sub("[-_]([a-z]{2}|[a-z]{4})$", "", _plain(heading))


def _objects(
    lines: Iterable[tuple[int, str]], name: str, layout: Layout
) -> Iterator[tuple[int, tuple[str, str]]]:
    keys: list[str] = []  # chosen by the first line, for all
    for number, line in lines:
        if not line.strip():
            continue
        try:
            record = _record(line)
            keys = keys or _keys(list(record), layout)
            yield number, (_string(record, keys[0]), _string(record, keys[1]))
        except ValueError as error:
            raise ValueError(f"{name}, line {number}: {error}") from None


def _record(line: str) -> dict[str, Any]:
    try:
        record = _JSON.decode(line)
    except (json.JSONDecodeError, RecursionError) as error:
        reason = (
            f"{error.msg}, column {error.colno}" if isinstance(error, ValueError) else "nested too deeply"
        )
        raise ValueError(f"not JSON ({reason}); expected JSON Lines, a whole object a line") from None
    if not isinstance(record, dict):
        raise ValueError(f"expected JSON Lines, an object a line; got {line[:40]!r}")
    return record["translation"] if isinstance(record.get("translation"), dict) else record


def _keys(names: list[str], layout: Layout) -> list[str]:
    # Data sets list their languages by the alphabet, which says nothing of the direction.
    if (places := layout.choose(names)) is None:
        raise ValueError(
            f"which of the keys {names[:8]} are the source and the target? Name them with --source-lang and "
            "--target-lang, or with --fields SOURCE,TARGET"
        )
    return [names[place] for place in places]


def _string(record: dict[str, Any], key: str) -> str:
    if key not in record:
        raise ValueError(f"no key {key!r}, only {list(record)[:8]}")
    if (text := record[key]) is None:
        return ""
    if not isinstance(text, str):
        raise ValueError(f"expected a string for {key!r}, got {json.dumps(text)[:40]}")
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise ValueError(f"{key!r} holds {half[0]!r}, half of a character; mend or remove the line")
    return trimmed(text)


def _table(rows: Iterable[Row], name: str, layout: Layout) -> Iterator[tuple[int, tuple[str, str]]]:
    width = padded = source = target = 0
    header = None  # `cat` may have left more of them
    for number, cells in rows:
        if not "".join(cells).strip():
            continue
        if not width and len(cells) > 1 and sum(bool(cell.strip()) for cell in cells) == 1:
            yield number, (cells[0], cells[1])  # a title, or half a pair: dropped, and a header may follow
            continue
        if not width:
            source, target, width, is_header = _columns(list(map(trimmed, cells)), name, number, layout)
            header, padded = cells if is_header else None, len(cells)
        if cells == header:
            continue
        # Spreadsheets fill rows up with empty cells. But where the last column is not read and may be empty,
        # one more than the first row has is a tab inside a sentence.
        if len(cells) != width and (
            len(cells) < width
            or "".join(cells[width:]).strip()
            or (len(cells) != padded and max(source, target) + 1 < width)
        ):
            raise ValueError(f"{name}, line {number}: {_wrong_width(cells, width)}")
        yield number, (trimmed(cells[source]), trimmed(cells[target]))


def _columns(cells: list[str], name: str, number: int, layout: Layout) -> tuple[int, int, int, bool]:
    """From the first row: the two sides' columns, the number of columns, and whether the row is a header."""
    if layout.fields and all(re.fullmatch("[1-9][0-9]*", field) for field in layout.fields):
        source, target = (int(field) - 1 for field in layout.fields)
        width = max(len(cells), source + 1, target + 1)
        return source, target, width, width <= len(cells) and _is_header([cells[source], cells[target]])
    if places := layout.choose(cells):
        return *places, max(place for place, cell in enumerate(cells, 1) if cell.strip()), True
    if layout.fields:
        raise ValueError(
            f"{name}, line {number}: expected a header with {' and '.join(layout.fields)}, got {cells[:8]}"
        )
    if (is_header := _is_header(cells[:2])) and any(layout.languages):
        raise ValueError(
            f"{name}, line {number}: the header has {cells[:8]}, and the languages are {layout.languages}; "
            "name the columns with --fields SOURCE,TARGET"
        )
    return 0, 1, 2, is_header


def _is_header(cells: Sequence[str]) -> bool:
    of_languages = len(set(cells)) == 2 and all(_LANGUAGES.fullmatch(_language(cell)) for cell in cells)
    return of_languages or Layout().choose(cells) is not None


def _wrong_width(cells: Sequence[str], width: int) -> str:
    problem = f"expected {width} cells separated by tabs, got {len(cells)}"
    if len(cells) > width:
        advice = "replace any tab inside a sentence"
        advice += ", or choose two columns with --fields, as in 1,2" if width == 2 else ""
    else:
        advice = "remove a title or a line break inside a sentence, and save commas or semicolons as tabs"
    if any(cell.startswith('"') or cell.endswith('"') for cell in cells):
        advice += "; if the quotes are a spreadsheet's, give --quoting spreadsheet"
    return f"{problem}: {advice}"


def _spreadsheet_rows(lines: Iterable[tuple[int, str]], first: int, name: str) -> Iterator[Row]:
    reader = csv.reader((f"{line}\n" for _, line in lines), delimiter="\t", strict=True)
    number = first
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"{name}, line {number}: not quoted as a spreadsheet quotes ({error}); "
            "close the quote, or give --quoting none"
        ) from None


def _refusing_quoted(rows: Iterator[Row], name: str) -> Iterator[Row]:
    """Quotes are text, as in published corpora. But if a spreadsheet may have added them all, ask."""
    # Spreadsheets quote either every cell, or those that need it. These are the lines that suggest each.
    every: list[int] | None = []
    needed: list[int] = []
    for number, cells in rows:
        yield number, cells
        if '"' not in (line := "".join(cells)):
            every = None if line.strip() else every
            continue
        quoted = [trimmed(cell) for cell in cells if '"' in cell]
        if not all(map(_QUOTED.fullmatch, quoted)):
            yield from rows
            return
        every = [*every, number] if every is not None and len(quoted) >= sum(map(bool, cells)) else None
        if any(re.search('[",;]', cell[1:-1]) for cell in quoted):
            needed.append(number)
        if len(every or needed) == _SUSPECTS:
            break
    if suspects := every or needed:
        raise ValueError(
            f"{name}, line {suspects[0]}: the quotes around a cell may be a spreadsheet's; give --quoting "
            "spreadsheet to remove them, or --quoting none if they are text"
        )
