"""Translation by `generate`: one line out for each line in, in order."""

import math
import re
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSeq2SeqLM, PreTrainedModel

from cfe_core.data.by_length import batches_by_length
from cfe_core.data.pretrained import load_model, model_folder
from cfe_core.data.vocabulary import Vocabulary
from cfe_core.devices import default_device
from cfe_core.progress import progress

BATCH_TOKENS = 8192  # source tokens times the beam
# Where a long line may be cut, best first: after a sentence, at a space, anywhere.
_BREAKS = (r"(?<=[.!?])\s+|(?<=[。！？])", r"\s+", r"")


def load_translator(
    name_or_path: str | Path,
    source_lang: str | None = None,
    target_lang: str | None = None,
    *,
    dtype: torch.dtype = torch.float32,
) -> tuple[PreTrainedModel, Vocabulary]:
    """An encoder-decoder on the best device, and its vocabulary. A run's folder stands for its best model."""
    folder = model_folder(name_or_path)
    model = load_model(AutoModelForSeq2SeqLM, "a translation model", folder, dtype=dtype)
    vocabulary = Vocabulary.load(folder, source_lang, target_lang, end_sources=False)
    vocabulary.check_fits(model)
    if target_lang is not None and not vocabulary.language_options:
        raise ValueError(f"{folder} has no language tags, so --target-lang would do nothing: leave it out")
    return model.to(default_device()), vocabulary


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
    config = model.generation_config
    options = search_options(model, beam, length_penalty) | vocabulary.language_options
    # The decoder's first input counts. Where the config sets no limit, `generate` stops after 20 tokens.
    longest_output = 1 + config.max_new_tokens if config.max_new_tokens else config.max_length or 21
    longest_input = getattr(model.config, "max_position_embeddings", None) or 1024

    def generate(sources: list[list[int]]) -> list[tuple[list[int], bool]]:
        rows = generate_rows(model, sources, vocabulary.pad_id, options)
        idle = (vocabulary.pad_id, vocabulary.eos_id)
        return [(row, len(row) >= longest_output and row[-2] not in idle) for row in rows]

    parts = [
        parts_of(line, lambda text: vocabulary.source.encode([text])[0], longest_input) for line in lines
    ]
    limits = f"{longest_input} tokens", f"the generation config's limit of {longest_output} tokens"
    return translate_parts(parts, generate, vocabulary, options["num_beams"], limits)


def search_options(model: PreTrainedModel, beam: int | None, length_penalty: float | None) -> dict[str, Any]:
    if beam is not None and beam < 1:
        raise ValueError(f"the beam must be at least 1, got {beam}")
    if length_penalty is not None and not math.isfinite(length_penalty):
        raise ValueError(f"the length penalty must be finite, got {length_penalty}")
    options = {"num_beams": beam or model.generation_config.num_beams or 1, "num_return_sequences": 1}
    return options if length_penalty is None else options | {"length_penalty": length_penalty}


def translate_parts(
    parts: Sequence[Sequence[list[int]]],
    generate: Callable[[list[list[int]]], list[tuple[list[int], bool]]],
    vocabulary: Vocabulary,
    beam: int,
    limits: tuple[str, str],
) -> list[str]:
    """A line for each list of inputs. `generate` gives each input's ids, and whether they were cut short.

    `limits` words those on an input and on an output, for the messages.
    """
    sources = [ids for line in parts for ids in line]
    line_numbers = [number for number, line in enumerate(parts, start=1) for _ in line]
    outputs = [""] * len(sources)
    with progress("translate", total=len(sources)) as bar:
        for number, line in enumerate(parts, start=1):
            if len(line) > 1:
                bar.print(f"line {number} is over {limits[0]}: translating it in {len(line)} parts")
        stopped, idle = set(), (vocabulary.pad_id, vocabulary.eos_id)
        for batch in batches_by_length([len(ids) for ids in sources], BATCH_TOKENS // beam):
            rows, cut_short = zip(*generate([sources[index] for index in batch]), strict=True)
            for index, text in zip(batch, vocabulary.decode(rows), strict=True):
                outputs[index] = re.sub(r"[\r\n]+", " ", text)
            stopped |= {line_numbers[index] for index in compress(batch, cut_short)}
            bar.advance(len(batch), tokens=sum(token not in idle for row in rows for token in row[1:]))
        if stopped:
            bar.print(
                f"{len(stopped)} of {len(parts)} translations, first on line {min(stopped)}, "
                f"stopped at {limits[1]}"
            )
    in_order = iter(outputs)
    return [" ".join(next(in_order) for _ in line) for line in parts]


def parts_of(line: str, encode: Callable[[str], list[int]], limit: int) -> list[list[int]]:
    """The line's ids, halved until each part fits."""
    if not line.strip():
        return []
    ids = encode(line)
    if len(ids) <= limit or len(line) == 1:
        return [ids]
    middle = len(line) / 2
    for pattern in _BREAKS:
        # Only in the middle half, which keeps the parts even and the recursion shallow.
        if breaks := [at for at in re.finditer(pattern, line) if abs(at.start() - middle) <= middle / 2]:
            break
    cut = min(breaks, key=lambda at: abs(at.start() - middle))
    return parts_of(line[: cut.start()], encode, limit) + parts_of(line[cut.end() :], encode, limit)


def generate_rows(
    model: PreTrainedModel, sources: list[list[int]], pad_id: int, options: dict[str, Any]
) -> list[list[int]]:
    side = (
        "right" if model.config.is_encoder_decoder else "left"
    )  # a causal model goes on from the last column
    padded = pad_sequence([torch.tensor(ids) for ids in sources], True, -1, side).to(model.device)
    mask = padded >= 0  # by position: the pad token may also be a real one
    was_training = model.training
    try:
        return (
            model.eval()
            .generate(input_ids=padded.where(mask, pad_id), attention_mask=mask.long(), **options)
            .tolist()
        )
    finally:
        model.train(was_training)
