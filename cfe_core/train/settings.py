"""Reading a recipe's TOML, and checking its keys and values."""

import dataclasses
import difflib
import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, get_args

SHIPPED = Path(__file__).with_name("recipes")

Table = dict[str, Any]

_POSITIVE = (
    *("width", "layers", "heads", "feed_forward", "positions"),
    *("learning_rate", "batch_tokens", "accumulate", "log_every", "beam", "horizon"),
    *("batch_rows", "weight", "epochs", "context_sentences", "pipeline_parallel", "tensor_parallel"),
)
_SHARES = ("dropout", "attention_dropout", "activation_dropout", "label_smoothing", "beta1", "beta2")
_SIGNED = ("margin", "length_penalty")
_SHORTEST_ROW, _LONGEST_ROW = 8, 1 << 20
_LARGEST = {int: 9e18, float: 3e38}  # what int64 and float32 hold
_PLAIN = {bool: "true or false", str: "text in quotes", dict: "a table"}


def read(name: str, beside: Path = Path(), seen: tuple[Path, ...] = ()) -> Table:
    """A shipped recipe or a file, laid over the one that it extends."""
    shipped = {file.stem: file for file in SHIPPED.glob("*.toml")}
    file = shipped.get(name, beside / name).resolve()
    if not file.is_file():
        raise ValueError(f"the recipe {name} is neither a file nor one of {', '.join(sorted(shipped))}")
    if file in seen:
        raise ValueError(f"the recipe {name} extends itself")
    try:
        values = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"the recipe {name} is not TOML in UTF-8: {error}") from error
    parent = values.pop("extends", None)
    return values if parent is None else merged(read(str(parent), file.parent, (*seen, file)), values)


def parse_setting(setting: str) -> Table:
    """`key=value`, where dots in the key lead into tables."""
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals:
        raise ValueError(f"a setting is key=value; got {setting!r}")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # a word without quotes
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def merged(*tables: Table) -> Table:
    """Later tables win, key by key at any depth."""
    result: Table = {}
    for table in tables:
        for key, value in table.items():
            both = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if both else value
    return result


def check_keys(owner: str, given: Iterable[str], known: Collection[str], noun: str = "key") -> None:
    for key in given:
        if key not in known:
            nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)
            advice = f"the nearest is {nearest[0]!r}" if nearest else "it has none at all"
            raise ValueError(f"{owner} has no {noun} {key!r}: {advice}")


def check_table(path: str, table: Any, kind: Any, *, without: Collection[str] = ()) -> None:
    """Refuse what the dataclass `kind` has no field for, or a value unfit for its field."""
    check_value(path, dict, table)
    types = {field.name: field.type for field in dataclasses.fields(kind) if field.name not in without}
    check_keys(f"the recipe's {path}", table, types)
    for key, value in table.items():
        check_value(f"{path}.{key}", types[key], value)


def check_value(path: str, kind: Any, value: Any) -> None:
    if expected := _unmet(path.rpartition(".")[2], dict if kind == Table else kind, value):
        raise ValueError(f"the recipe's {path} must be {expected}; got {value!r}")


def _unmet(name: str, kind: Any, value: Any) -> str | None:
    """What a value should have been, if it is not."""
    if choices := get_args(kind):
        return None if value in choices else f"one of {', '.join(choices)}"
    if kind in _PLAIN:
        return None if type(value) is kind else _PLAIN[kind]
    if type(value) not in (int, kind):
        return "a whole number" if kind is int else "a number"
    if not abs(value) < _LARGEST[kind]:  # NaN is not
        return f"a number under {_LARGEST[kind]:.0e}"
    if name == "row_length":
        return None if _SHORTEST_ROW <= value <= _LONGEST_ROW else f"from {_SHORTEST_ROW} to {_LONGEST_ROW:,}"
    if name in _POSITIVE:
        return None if value > 0 else "above 0"
    if name in _SHARES:
        return None if 0 <= value < 1 else "at least 0 and below 1"
    return None if name in _SIGNED or value >= 0 else "at least 0"
