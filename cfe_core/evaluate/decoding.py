"""Translation by an encoder-decoder: one line out for each line in, in order."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, PreTrainedModel

from cfe_core.data.parts import Part
from cfe_core.data.pretrained import load_placed, model_folder
from cfe_core.data.vocabulary import SOURCE_TAG, Vocabulary
from cfe_core.evaluate.search import Candidate, Search, divider_for, positions_of, search_options

LONGEST_OUTPUT = 256  # tokens, where the generation config sets no limit: `generate` would stop at 20


def load_translator(
    name_or_path: str | Path,
    source_lang: str | None = None,
    target_lang: str | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    device_map: str | None = None,
) -> tuple[PreTrainedModel, Vocabulary]:
    """An encoder-decoder, by default on the best device, and its vocabulary. A run stands for its best."""
    folder = model_folder(name_or_path)
    model = load_placed(AutoModelForSeq2SeqLM, "a translation model", folder, dtype, device_map)
    vocabulary = Vocabulary.load(folder, source_lang, target_lang, end_sources=False)
    vocabulary.check_fits(model)
    if vocabulary.source_tags and (language := vocabulary.languages[1]) is not None:
        opening = vocabulary.source.pieces[vocabulary.source_tag(language)]
        vocabulary = replace(vocabulary, source=replace(vocabulary.source, prefix=(opening,)))
    elif target_lang is not None and not vocabulary.language_options:
        raise ValueError(f"{folder} has no language tags, so --target-lang would do nothing: leave it out")
    return model, vocabulary


def translate(
    model: PreTrainedModel,
    vocabulary: Vocabulary,
    lines: Sequence[str],
    *,
    beam: int | None = None,
    length_penalty: float | None = None,
) -> list[str]:
    """Translate with the model's generation config, where the arguments do not override it.

    A blank line gives an empty one. A line that is too long for the model is translated in parts.
    """
    return search(model, vocabulary, beam=beam, length_penalty=length_penalty).translate(lines)


def n_best(
    model: PreTrainedModel,
    vocabulary: Vocabulary,
    lines: Sequence[str],
    count: int,
    *,
    beam: int | None = None,
    length_penalty: float | None = None,
) -> list[list[Candidate]]:
    """The beam's `count` best for each line, best first. The model's own beam is widened to `count`.

    The first is what `translate` gives with that beam. A blank line has one candidate, which is empty.
    """
    found = search(model, vocabulary, beam=beam, length_penalty=length_penalty, least_beam=count)
    return found.n_best(lines, count)


def search(
    model: PreTrainedModel,
    vocabulary: Vocabulary,
    *,
    beam: int | None = None,
    length_penalty: float | None = None,
    least_beam: int = 1,
) -> Search:
    options = search_options(model, beam, length_penalty, least_beam) | vocabulary.language_options
    config, side, positions = model.generation_config, vocabulary.source, positions_of(model)
    # The decoder's first input has a position too, and counts in `max_length`.
    longest_output = min(config.max_new_tokens or (config.max_length or LONGEST_OUTPUT) - 1, positions - 1)
    divider = divider_for(vocabulary, positions - side.framing, longest_output)

    def parts(line: str) -> list[Part]:
        if (tag := SOURCE_TAG.match(line)) and tag[0] in side.pieces:  # which then opens every part
            opening, line = [side.pieces[tag[0]]], line[tag.end() :]
            fitting = divider_for(vocabulary, divider.most - 1, longest_output)
        else:
            opening, fitting = list(side.prefix), divider
        return fitting.parts(line, lambda tokens: [*opening, *tokens, *side.suffix])

    return Search(
        model, vocabulary, options, longest_output, divider, lambda lines, _: list(map(parts, lines))
    )
