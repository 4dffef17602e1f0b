"""`generate`'s beam search and greedy search, with less work for the same result.

`generate` still encodes, and reads the generation config. Its own loop would run every sentence until the
batch's last has ended, read each source once for each beam, and give scores only with those of every token.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, GenerationConfig, LogitsProcessorList, PreTrainedModel
from transformers.utils import ModelOutput


class Hypothesis(NamedTuple):
    tokens: tuple[int, ...]  # those that the model wrote, with the end token if it did
    log_probability: float

    def score(self, length_penalty: float) -> float:
        return self.log_probability / len(self.tokens) ** length_penalty


@torch.inference_mode()
def beam_search(
    model: PreTrainedModel, sources: Sequence[Sequence[int]], pad_id: int, options: dict[str, Any]
) -> list[list[Hypothesis]]:
    """Each source's hypotheses, best first; none if the model overflows. `options` are `generate`'s."""
    # A causal model goes on from the last column.
    side = "right" if model.config.is_encoder_decoder else "left"
    padded = pad_sequence([torch.tensor(ids) for ids in sources], True, -1, side).to(model.device)
    mask = padded >= 0  # by position: the pad token may also be a real one
    if options.get("num_beams") == 1:
        options = options | {"length_penalty": 1.0, "early_stopping": False}  # or `generate` warns of them
    was_training = model.training
    try:
        return (model.eval() if was_training else model).generate(
            input_ids=padded.where(mask, pad_id),
            attention_mask=mask.long(),
            custom_generate=_loop,
            do_sample=False,
            num_return_sequences=1,  # so that a sentence has a row for each beam, and no more
            cache_implementation=None,  # a quantized one cannot lose rows
            **options,
        )
    finally:
        if was_training:
            model.train()


def _loop(
    model: PreTrainedModel,
    ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: object,
    generation_config: GenerationConfig,
    **inputs: Any,
) -> list[list[Hypothesis]]:
    """`ids` and `inputs` have a row for each beam of each sentence, and lose them as sentences end."""
    width, all_rows = generation_config.num_beams, len(ids)
    rules = _Rules.of(generation_config, ids.shape[1])
    sentences = live = [_Sentence(rules) for _ in range(0, all_rows, width)]
    places = torch.arange(all_rows, device=ids.device)  # of the live rows, among all

    def processed(scores: Tensor) -> Tensor:
        if not logits_processor or len(places) == all_rows:
            return logits_processor(ids, scores)
        # A processor may know each row's source by its place.
        spread = (x.new_zeros(all_rows, x.shape[1]).index_copy_(0, places, x) for x in (ids, scores))
        return logits_processor(*spread)[places]

    shared = width  # beams to a row of `inputs`: a sentence's all begin alike
    _take(inputs, places[::shared])
    logits = _logits(model, ids[::shared], inputs, first=True).repeat_interleave(shared, 0)
    while True:
        # As in `generate`, greedy search processes logits, and a beam log-probabilities.
        scores = processed(logits).log_softmax(1) if width == 1 else processed(logits.log_softmax(1))
        choices = _advance(live, scores, rules)
        going = [sentence for sentence in live if sentence.running]
        if not going:
            return [sentence.finished for sentence in sentences]
        parents, tokens = ids.new_tensor(list(zip(*choices, strict=True)))
        if len(going) < len(live) or shared > 1:
            _take(inputs, parents // shared)
            places = places.view(-1, width)[parents[::width] // width].flatten()
        elif width > 1:
            _reorder_beams(inputs, parents)
        ids, live, shared = torch.cat([ids[parents], tokens[:, None]], 1), going, 1
        logits = _logits(model, ids, inputs, first=False)


class _Rules(NamedTuple):
    width: int
    ends: frozenset[int]
    limit: int  # on a hypothesis's tokens
    length_penalty: float
    early_stopping: bool | str

    @classmethod
    def of(cls, config: GenerationConfig, start: int) -> "_Rules":
        ends = config.eos_token_id
        ends = frozenset([ends] if isinstance(ends, int) else ends or ())
        return cls(
            config.num_beams, ends, config.max_length - start, config.length_penalty, config.early_stopping
        )


class _Sentence:
    """Its search is over when none is running."""

    def __init__(self, rules: _Rules) -> None:
        self.rules = rules
        self.running = [Hypothesis((), 0.0)] + [Hypothesis((), -math.inf)] * (rules.width - 1)
        self.finished: list[Hypothesis] = []

    def advance(self, totals: list[float], indices: list[int], size: int) -> list[tuple[int, int]]:
        """From its best continuations, as indices into [beams, size]: each new beam's parent and token."""
        width, ends, limit, penalty, _ = self.rules
        before, self.running, chosen = self.running, [], []
        if math.isnan(totals[0]):
            self.finished = []
            return []
        for rank, (total, index) in enumerate(zip(totals, indices, strict=True)):
            beam, token = divmod(index, size)
            hypothesis = Hypothesis((*before[beam].tokens, token), total)
            if token not in ends and len(hypothesis.tokens) < limit:
                self.running.append(hypothesis)
                chosen.append((beam, token))
                if len(chosen) == width:
                    break
            elif rank < width and total > -math.inf:
                self.finished = sorted([*self.finished, hypothesis], key=lambda x: -x.score(penalty))[:width]
        if self.running and not self._may_improve():
            self.running = []
        return chosen if self.running else []

    def _may_improve(self) -> bool:
        width, _, limit, penalty, early_stopping = self.rules
        if len(self.finished) < width:
            return True
        best = self.running[0]
        length = limit if early_stopping == "never" and penalty > 0 else len(best.tokens)
        hope = best.log_probability / length**penalty
        return early_stopping is not True and hope > self.finished[-1].score(penalty)


def _advance(sentences: list[_Sentence], scores: Tensor, rules: _Rules) -> list[tuple[int, int]]:
    """Each row of the next step, as its parent's row and its token."""
    so_far = scores.new_tensor([[x.log_probability] for sentence in sentences for x in sentence.running])
    if rules.width == 1:
        best, indices = scores.max(1, keepdim=True)  # of equals, the first
        totals = best + so_far
    else:
        # Enough to fill the beam even if all the best end.
        count = max(2, 1 + len(rules.ends)) * rules.width
        totals, indices = scores.add_(so_far).reshape(len(sentences), -1).topk(count)
    found = zip(sentences, totals.tolist(), indices.tolist(), strict=True)
    return [
        (number * rules.width + beam, token)
        for number, (sentence, its_totals, its_indices) in enumerate(found)
        for beam, token in sentence.advance(its_totals, its_indices, scores.shape[1])
    ]


def _logits(model: PreTrainedModel, ids: Tensor, inputs: dict[str, Any], first: bool) -> Tensor:
    """Of each row's next token. `inputs` become those of the next step."""
    unread = 1 if inputs["use_cache"] and not first else None
    prepared = model.prepare_inputs_for_generation(
        ids, next_sequence_length=unread, is_first_iteration=first, **inputs
    )
    output = model(**prepared, return_dict=True)
    inputs |= model._update_model_kwargs_for_generation(output, inputs, model.config.is_encoder_decoder)
    return output.logits[:, -1].to(ids.device, torch.float32)


def _take(inputs: dict[str, Any], rows: Tensor) -> None:
    for name, value in list(inputs.items()):
        if isinstance(value, Cache):
            value.reorder_cache(rows)
        elif isinstance(value, ModelOutput):  # the encoder's
            _take(value, rows)
        elif isinstance(value, Tensor):
            inputs[name] = value[rows.to(value.device)]


def _reorder_beams(inputs: dict[str, Any], rows: Tensor) -> None:
    """A sentence's beams differ only in what they have written."""
    for value in inputs.values():
        if isinstance(value, Cache):
            getattr(value, "self_attention_cache", value).reorder_cache(rows)
