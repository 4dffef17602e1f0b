"""Prompts for a causal model: the one way from a template and sentences to ids, in training and translation.

A template's own words are tokenized once, and the sentences' ids are set between them. So no sentence is
ever read as a template, and a corpus needs no second tokenizing for another template or direction.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from string import Formatter
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from transformers import PreTrainedTokenizerBase
from transformers.utils import cached_file

from cfe_core.data.manifest import OtherVersion, check_version
from cfe_core.data.vocabulary import Vocabulary

VERSION = 1
FILE = "prompts.json"

Template = Literal["sentence", "context", "document"]
Ids = Sequence[int] | np.ndarray


class Task(NamedTuple):
    source_lang: str
    target_lang: str
    template: Template


def opening_id(tokenizer: PreTrainedTokenizerBase) -> int:
    """What a text's first token is predicted from, also where the tokenizer has no start token."""
    return tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id


def neighbours(sentence: Any, first: Any, stop: Any, reach: int) -> tuple[Any, Any]:
    """The bounds of a sentence's context in the document `first:stop`; of numbers or of arrays."""
    return np.maximum(sentence - reach, first), np.minimum(sentence + reach + 1, stop)


@dataclass(frozen=True, eq=False)
class Prompt:
    """A template as ids, for one direction."""

    parts: tuple[list[int] | str, ...]  # ids, or a slot: "source" or "context"
    gap: list[int]  # between two sentences; empty where each brings its own space

    def ids(self, source: Sequence[Ids], context: Sequence[Ids] = ()) -> np.ndarray:
        """All that the model reads before a translation, given the sentences for each slot."""
        slots = {"source": source, "context": context}
        return _chain([self.join(slots[x]) if isinstance(x, str) else x for x in self.parts])

    def lengths(self, source: Any, context: Any = 0) -> Any:
        """The length of `ids`, from those of the joined slots."""
        slots = {"source": source, "context": context}
        return sum(slots[x] if isinstance(x, str) else len(x) for x in self.parts)

    def join(self, sentences: Sequence[Ids]) -> Ids:
        if len(sentences) == 1:
            return sentences[0]
        return _chain([ids for sentence in sentences for ids in (self.gap, sentence)][1:])

    def joined_lengths(self, tokens: np.ndarray, sentences: np.ndarray) -> np.ndarray:
        return tokens + len(self.gap) * np.maximum(sentences - 1, 0)


@dataclass(frozen=True)
class Prompts:
    """What is saved beside a model, so that it is asked as it was taught."""

    prompt: str  # for a sentence or a whole document
    context_prompt: str
    context_sentences: int  # on each side
    row_length: int = 0  # the longest that it was trained on
    tasks: tuple[Task, ...] = ()  # the default comes first

    def __post_init__(self) -> None:
        _check("prompt", self.prompt, {"source"})
        _check("context_prompt", self.context_prompt, {"source", "context"})

    def tokenized(self, task: Task, vocabulary: Vocabulary) -> Prompt:
        words = _Words(vocabulary)
        languages = {"source_lang": task.source_lang, "target_lang": task.target_lang}
        parts: list[list[int] | str] = [[opening_id(vocabulary.tokenizer)]]
        text = ""
        template = self.context_prompt if task.template == "context" else self.prompt
        for literal, slot, _, _ in Formatter().parse(template):
            text += literal + languages.get(slot or "", "")
            if slot in ("source", "context"):
                parts += [words.ids(text.removesuffix(words.own_space), opens=len(parts) == 1), slot]
                text = ""
        gap = [] if words.own_space else words.ids(" ", opens=False)
        return Prompt((*parts, words.ids(text, opens=False)), gap)

    def save(self, folder: Path) -> None:
        fields = {"version": VERSION, **asdict(self), "tasks": [task._asdict() for task in self.tasks]}
        (folder / FILE).write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, name_or_path: str | Path) -> Self:
        try:
            file = Path(cached_file(str(name_or_path), FILE) or Path(name_or_path) / FILE)
            fields = json.loads(file.read_bytes())
            check_version(file, fields.pop("version"), VERSION)
            return cls(**fields | {"tasks": tuple(Task(**task) for task in fields["tasks"])})
        except OtherVersion:
            raise
        except OSError:
            raise ValueError(
                f"{name_or_path} is a causal model without {FILE}, which says how to ask it for a "
                "translation: train it with `cfe train` and an e3 recipe first"
            ) from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{FILE} in {name_or_path} is damaged ({error}): copy it again") from error


class _Words:
    """Tokenizes a template's own text as it would come out in the middle of a line."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._splitter, self._end = vocabulary.source.splitter, vocabulary.eos_id
        self._anchor, with_newline = self._splitter.ids(["a", "a\n"])
        self._has_newline = vocabulary.tokenizer.decode(with_newline).endswith("\n")
        # SentencePiece opens every text with a space.
        self.own_space = " " if "a a" in vocabulary.tokenizer.decode(self._anchor * 2) else ""

    def ids(self, text: str, opens: bool) -> list[int]:
        if "\n" in text and not self._has_newline:  # something must still tell where the source ends
            line, rest = text.split("\n", 1)
            return [*self.ids(line, opens), self._end, *self.ids(rest, opens=True)]
        alone, anchored = self._splitter.ids([text, "a" + text])
        skip = len(self._anchor)
        return anchored[skip:] if not opens and anchored[:skip] == self._anchor else alone


def _chain(parts: Sequence[Ids]) -> np.ndarray:
    return np.concatenate([[], *parts], dtype=np.int64, casting="unsafe")  # an empty list counts as floats


def _check(name: str, template: str, slots: set[str]) -> None:
    allowed = slots | {"source_lang", "target_lang"}
    try:
        fields = [field for _, *field in Formatter().parse(template) if field[0] is not None]
        valid = slots <= {slot for slot, _, _ in fields} <= allowed and not any(any(x[1:]) for x in fields)
    except ValueError:
        valid = False
    if not valid:
        needed = " and ".join(f"{{{slot}}}" for slot in sorted(slots))
        raise ValueError(
            f"the {name} must hold {needed}, and besides only {{source_lang}} and {{target_lang}}; "
            f"got {template!r}: write other braces twice"
        )
