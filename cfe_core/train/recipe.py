"""A recipe: every setting of a run, as flat keys in a TOML file."""

import dataclasses
import difflib
import math
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, get_args

SHIPPED = Path(__file__).with_name("recipes")
# A run may be resumed with other values of these.
ADJUSTABLE = (
    *("max_steps", "max_epochs", "min_epochs", "patience"),
    *("log_every", "save_every", "beam", "length_penalty", "cuda_graph"),
)

_POSITIVE = (
    *("width", "layers", "heads", "feed_forward", "positions"),
    *("learning_rate", "batch_tokens", "accumulate", "log_every", "beam"),
)
_SHARES = ("dropout", "attention_dropout", "activation_dropout", "label_smoothing", "beta1", "beta2")
_SIGNED = ("margin", "length_penalty")


@dataclass(frozen=True)
class Recipe:
    """The defaults are Transformer base as the CFE paper trains it. 0 turns a limit off."""

    objective: Literal["mle", "cfe"] = "mle"
    label_smoothing: float = 0.1
    smoothing: Literal["torch", "fairseq"] = "fairseq"
    margin: float = 0.1
    hinge: Literal["token", "sentence"] = "token"

    # The shape of a new model. One that training starts from keeps its own.
    width: int = 512
    layers: int = 6
    heads: int = 8
    feed_forward: int = 2048
    positions: int = 1024

    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0

    learning_rate: float = 5e-4
    warmup_steps: int = 4000
    decay_steps: int = 0  # 0: an inverse square root; else a straight line to this step or a later max_steps
    beta1: float = 0.9
    beta2: float = 0.98
    weight_decay: float = 0.0
    clip_norm: float = 0.0

    batch_tokens: int = 3584
    accumulate: int = 1  # batches in a step
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    cuda_graph: bool = True
    seed: int = 1

    max_steps: int = 0
    max_epochs: int = 0
    min_epochs: int = 0  # before patience can end the run
    patience: int = 0  # validations in a row without a new best
    valid_every: int = 0  # steps; 0: after each epoch
    save_every: int = 0  # steps; the run is also saved at each validation
    log_every: int = 50

    # Saved with the model, for `generate`.
    beam: int = 6
    length_penalty: float = 0.6

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if expected := _unmet(field.name, field.type, value := getattr(self, field.name)):
                raise ValueError(f"the recipe's {field.name} must be {expected}; got {value!r}")
        if self.width % self.heads:
            raise ValueError(
                f"the recipe's width ({self.width}) must be a multiple of its heads ({self.heads})"
            )
        if 0 < self.decay_steps <= self.warmup_steps:
            raise ValueError(f"the recipe's decay_steps must be 0 or over warmup_steps ({self.warmup_steps})")

    @classmethod
    def load(cls, name_or_path: str | Path, settings: Iterable[str] = (), **overrides: Any) -> Self:
        """A shipped recipe or a file, changed by `key=value` settings and then by `overrides`."""
        values = _read(str(name_or_path), Path(), ()) | dict(map(_parse_setting, settings)) | overrides
        keys = [field.name for field in dataclasses.fields(cls)]
        for key in sorted(values.keys() - keys):
            nearest = difflib.get_close_matches(key, keys, n=1, cutoff=0)[0]
            raise ValueError(f"a recipe has no key {key!r}: the nearest is {nearest!r}")
        return cls(**values)

    def learning_rate_at(self, step: int) -> float:
        """For the step with this number, counted from 1."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        if self.decay_steps:
            end = max(self.decay_steps, self.max_steps)
            return self.learning_rate * max((end - step) / (end - self.warmup_steps), 0.01)
        return self.learning_rate * math.sqrt(max(self.warmup_steps, 1) / step)


def _unmet(name: str, kind: Any, value: Any) -> str | None:
    """What a value should have been, if it is not."""
    if choices := get_args(kind):
        return None if value in choices else f"one of {', '.join(choices)}"
    if kind is bool:
        return None if type(value) is bool else "true or false"
    if type(value) not in (int, kind) or not math.isfinite(value):
        return "a whole number" if kind is int else "a number"
    if name in _POSITIVE:
        return None if value > 0 else "above 0"
    if name in _SHARES:
        return None if 0 <= value < 1 else "at least 0 and below 1"
    return None if name in _SIGNED or value >= 0 else "at least 0"


def _read(name: str, beside: Path, seen: tuple[Path, ...]) -> dict[str, Any]:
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
    return values if parent is None else _read(str(parent), file.parent, (*seen, file)) | values


def _parse_setting(setting: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals:
        raise ValueError(f"a setting is key=value; got {setting!r}")
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return key, text  # a word without quotes
