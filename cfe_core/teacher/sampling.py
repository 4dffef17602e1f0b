"""Top-p sampling of many short answers.

`generate` would read what the prompts share once for each, run every row until its batch's last has ended,
sort the vocabulary for each token, and make an answer depend on the others in its batch.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicLayer

from cfe_core.data.by_length import batches_by_length

BATCH_TOKENS = 8192  # of prompts and answers, which the cache holds
_CACHE_NAMES = ("cache", "past_key_values")  # in transformers 5.27, and in 5.17


class Request(NamedTuple):
    prompt: list[int]
    limit: int  # on the answer's tokens
    random: Random
    is_complete: Callable[[list[int]], bool]


class Sampler:
    def __init__(self, model: PreTrainedModel, temperature: float, top_p: float) -> None:
        self.model, self.temperature, self.top_p = model, temperature, top_p
        inputs = inspect.signature(model.forward).parameters
        attends = hasattr(model.config.get_text_config(), "num_attention_heads")
        if not (attends and inputs.keys() & _CACHE_NAMES):
            raise ValueError(f"{model.name_or_path} keeps no attention cache: give a Transformer")
        self._cache_name = next(name for name in _CACHE_NAMES if name in inputs)

    def answers(self, requests: Sequence[Request]) -> Iterator[dict[int, list[int]]]:
        """A batch at a time and in no fixed order: `{index in requests: tokens}`."""
        shared, cache = self._opening([request.prompt for request in requests])
        for batch in batches_by_length([len(x.prompt) + x.limit for x in requests], BATCH_TOKENS):
            answers = self._batch([requests[index] for index in batch], shared, copy.deepcopy(cache))
            yield dict(zip(batch, answers, strict=True))

    def _opening(self, prompts: list[list[int]]) -> tuple[int, Any]:
        """The number of tokens that all prompts open with, and their cache."""
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        if opening := [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]:
            ids = torch.tensor([opening], device=self.model.device)
            _, cache = self._step(ids, torch.ones_like(ids), None)
            # Padding will follow the opening, where a sliding window or a recurrent layer would notice it.
            if all(type(layer) is DynamicLayer for layer in cache.layers):
                return len(opening), cache
        return 0, None

    def _batch(self, requests: list[Request], shared: int, cache: Any) -> list[list[int]]:
        rests = [torch.tensor(request.prompt[shared:]) for request in requests]
        ids = pad_sequence(rests, True, -1, "left").to(self.model.device)
        ids, mask = ids.clamp(min=0), pad((ids >= 0).long(), (shared, 0), value=1)
        if shared:
            cache.reorder_cache(ids.new_zeros(len(ids)))
        answers: list[list[int]] = [[] for _ in requests]
        running = list(zip(requests, answers, strict=True))
        while running:
            probabilities, cache = self._step(ids, mask, cache)
            tokens = draw(probabilities, [request.random for request, _ in running], self.top_p)
            for (_, answer), token in zip(running, tokens.tolist(), strict=True):
                answer.append(token)
            kept = [
                row
                for row, (request, answer) in enumerate(running)
                if len(answer) < request.limit and not request.is_complete(answer)
            ]
            if 0 < len(kept) < len(running):
                cache.reorder_cache(ids.new_tensor(kept))
            running = [running[row] for row in kept]
            ids, mask = tokens[kept, None].to(ids.device), pad(mask[kept], (0, 1), value=1)
        return answers

    @torch.no_grad()
    def _step(self, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The next token's probabilities, and the cache with `ids` in it."""
        output = self.model(
            input_ids=ids,
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_name: cache},
        )
        probabilities = (output.logits[:, -1].float() / self.temperature).softmax(1)
        if probabilities[:, 0].isnan().any():
            raise ValueError(
                f"{self.model.name_or_path} overflows in {self.model.dtype}: try --dtype float32"
            )
        return probabilities, output[self._cache_name]


def draw(probabilities: Tensor, randoms: Sequence[Random], top_p: float) -> Tensor:
    """A token for each row, from the fewest most probable that reach `top_p` together.

    A token is among them if those above it fall short of that, so a draw from all is repeated until it is.
    """
    tokens = torch.empty(len(randoms), dtype=torch.long, device=probabilities.device)
    rows = torch.arange(len(randoms), device=probabilities.device)
    while len(rows):
        sums = probabilities.cumsum(1)
        points = sums.new_tensor([[randoms[row].random()] for row in rows.tolist()]) * sums[:, -1:]
        drawn = torch.searchsorted(sums, points)
        tokens[rows] = drawn[:, 0]
        outside = (probabilities * (probabilities > probabilities.gather(1, drawn))).sum(1) >= top_p
        rows, probabilities = rows[outside], probabilities[outside]
    return tokens
