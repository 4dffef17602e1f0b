"""Translating lines with any kind of model: batched by length, and returned in order."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from cfe_core.data.by_length import batches_by_length
from cfe_core.data.parts import Divider, Part, joined, one_line
from cfe_core.data.vocabulary import Vocabulary
from cfe_core.evaluate.beam import Hypothesis, beam_search
from cfe_core.progress import Bar, progress

BATCH_TOKENS = 8192  # input tokens times the beam
LEAST_COST = 16  # in tokens, of any input: its logits take room however short it is
SENTENCE_TOKENS = 48  # up to this, a source is divided only to fit the model's positions
WIDEST_BEAM = 1000


class Candidate(NamedTuple):
    text: str
    score: float  # the log-probability over (number of tokens) ** length_penalty


class _Found(NamedTuple):
    candidates: list[Candidate]
    cut_short: bool  # the best one


@dataclass(frozen=True, eq=False)
class Search:
    """A model, and how it is asked. `decoding` makes one for an encoder-decoder, `prompting` for the rest."""

    model: PreTrainedModel
    vocabulary: Vocabulary
    options: dict[str, Any]  # for `generate`, from `search_options`
    longest_output: int  # tokens
    divider: Divider
    # Each line's parts, given the lines and the name of each one's document.
    read: Callable[[Sequence[str], Sequence[str] | None], list[list[Part]]]

    @property
    def beam(self) -> int:
        return self.options["num_beams"]

    def check_count(self, count: int) -> None:
        if not 1 <= count <= self.beam:
            raise ValueError(
                f"a beam of {self.beam} gives 1 to {self.beam} candidates, not {count}: widen it"
            )

    def translate(self, lines: Sequence[str], documents: Sequence[str] | None = None) -> list[str]:
        return [candidates[0].text for candidates in self.n_best(lines, 1, documents)]

    def n_best(
        self, lines: Sequence[str], count: int, documents: Sequence[str] | None = None
    ) -> list[list[Candidate]]:
        return [merged(parts) for parts in self.by_part(lines, count, documents)]

    def by_part(
        self, lines: Sequence[str], count: int, documents: Sequence[str] | None = None, first: int = 1
    ) -> list[list[list[Candidate]]]:
        """For each line, the best candidates for each of its parts. `first` is the first line's number."""
        self.check_count(count)
        parts = self.read(lines, documents)
        found: dict[tuple[int, ...], _Found] = {}  # by the model's input, which is thus translated once
        title = "translate" if first == 1 else f"translate from line {first:,}"
        while inputs := list(dict.fromkeys(x for line in parts for x in map(_input, line) if x not in found)):
            with progress(title, total=len(inputs)) as bar:
                costs = [max(len(ids), LEAST_COST) for ids in inputs]
                for indices in batches_by_length(costs, BATCH_TOKENS // self.beam):
                    batch = [inputs[index] for index in indices]
                    found |= zip(batch, self._search(batch, count, bar), strict=True)
            parts = [[half for part in line for half in self._unless_cut(part, found)] for line in parts]
        results = [[found[_input(part)] for part in line] for line in parts]
        _tell("too long for the model, and translated in parts", [len(line) > 1 for line in parts], first)
        stopped = [any(part.cut_short for part in line) for line in results]
        _tell(f"stopped at the model's limit of {self.longest_output} tokens", stopped, first)
        return [[part.candidates for part in line] for line in results]

    def _unless_cut(self, part: Part, found: dict[tuple[int, ...], _Found]) -> list[Part]:
        """Its halves, if its translation ran out of room. One of thrice the source's length is a loop."""
        result = found.get(_input(part))
        if result and result.cut_short and len(part.tokens) > max(self.longest_output // 3, SENTENCE_TOKENS):
            return self.divider.divide(part, 2) or [part]
        return [part]

    def _search(self, inputs: list[tuple[int, ...]], count: int, bar: Bar) -> list[_Found]:
        start = 1 if self.model.config.is_encoder_decoder else max(map(len, inputs))
        limit = max(min(self.longest_output, positions_of(self.model) - start), 1)
        options = self.options | {"max_new_tokens": limit, "max_length": None}
        if self.model.generation_config.eos_token_id is None:
            options["eos_token_id"] = self.vocabulary.eos_id
        beams = beam_search(self.model, inputs, self.vocabulary.pad_id, options)
        if not all(beams):
            raise ValueError(
                f"{self.model.name_or_path} overflows in {self.model.dtype}: try --dtype float32"
            )
        bar.advance(len(inputs), tokens=sum(len(beam[0].tokens) for beam in beams))
        # At the limit, an end token may have been forced.
        return [_Found(list(map(self._candidate, x[:count])), len(x[0].tokens) == limit) for x in beams]

    def _candidate(self, hypothesis: Hypothesis) -> Candidate:
        text = one_line(self.vocabulary.decode([list(hypothesis.tokens)])[0])
        score = hypothesis.score(self.options["length_penalty"])
        return Candidate(text if self.model.config.is_encoder_decoder else text.strip(), score)


def search_options(
    model: PreTrainedModel, beam: int | None, length_penalty: float | None, least_beam: int = 1
) -> dict[str, Any]:
    """By default the model's own, with its beam widened to `least_beam`."""
    if not 1 <= (width := least_beam if beam is None else beam) <= WIDEST_BEAM:
        raise ValueError(f"the beam must be between 1 and {WIDEST_BEAM:,}, got {width:,}")
    if length_penalty is not None and not abs(length_penalty) <= 10:
        raise ValueError(f"the length penalty must be between -10 and 10, got {length_penalty}")
    config = model.generation_config
    beam = beam or max(config.num_beams or 1, least_beam)
    _check_plain_search(model, beam)
    return {
        "num_beams": beam,
        "length_penalty": next(x for x in (length_penalty, config.length_penalty, 1.0) if x is not None),
    }


def _check_plain_search(model: PreTrainedModel, beam: int) -> None:
    """`generate` does not say what a loop other than its own leaves out."""
    config = model.generation_config
    others = ["force_words_ids", "stop_strings", "token_healing"]
    if beam == 1:
        others += ["penalty_alpha", "dola_layers"]
    elif config.num_beam_groups != 1:
        others += ["num_beam_groups"]
    if name := next((x for x in others if getattr(config, x)), None):
        raise ValueError(
            f"{model.name_or_path} sets {name}, which plain beam and greedy search do not have: "
            "remove it from its generation_config.json"
        )
    if config.max_time is not None:
        print("the model's max_time is ignored: every search runs to its end", file=sys.stderr)
    if config.cache_implementation == "quantized":
        print("the model's cache_implementation is ignored: the cache is not quantised", file=sys.stderr)


def divider_for(vocabulary: Vocabulary, longest_source: int, longest_output: int) -> Divider:
    """A line that is longer than a translation may be is divided too, though only between its sentences."""
    usual = min(longest_source, max(longest_output, SENTENCE_TOKENS))
    return Divider(vocabulary.source.splitter, usual, longest_source)


def positions_of(model: PreTrainedModel) -> int:
    return getattr(model.config, "max_position_embeddings", None) or 1024


def merged(parts: Sequence[Sequence[Candidate]]) -> list[Candidate]:
    """A line's candidates: the nth joins each part's nth, and has the mean of their scores."""
    ranks = zip(*parts, strict=False)
    return [
        Candidate(joined(x.text for x in rank), math.fsum(x.score for x in rank) / len(rank))
        for rank in ranks
    ] or [Candidate("", 0.0)]


def generate_rows(
    model: PreTrainedModel, sources: Sequence[Sequence[int]], pad_id: int, options: dict[str, Any]
) -> list[list[int]]:
    """The best hypothesis's ids for each of one batch's sources; none where the model overflows."""
    return [list(beam[0].tokens) if beam else [] for beam in beam_search(model, sources, pad_id, options)]


def _input(part: Part) -> tuple[int, ...]:
    return tuple(part.frame(part.tokens))


def _tell(what: str, applies: Sequence[bool], first: int) -> None:
    if numbers := [number for number, yes in enumerate(applies, first) if yes]:
        more = f" and {len(numbers) - 5:,} more" if len(numbers) > 5 else ""
        print(f"{what}: line {', '.join(map(str, numbers[:5]))}{more}", file=sys.stderr)
