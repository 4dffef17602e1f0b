"""A causal language model as a judge of sentences."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from cfe_core import cross_entropy, linear_cross_entropy
from cfe_core.data.by_length import batches_by_length
from cfe_core.data.pretrained import load_config, load_model, load_tokenizer
from cfe_core.data.prompts import opening_id
from cfe_core.data.splitting import Span, Splitter
from cfe_core.devices import default_device, fastest_dtype
from cfe_core.hf.plain import is_plain

CPU_BATCH_TOKENS = 1024  # the activations stay in cache
GPU_BATCH_TOKENS = 16_384
LOGITS_BATCH_TOKENS = 512  # for a model whose logits have to be held


class Teacher:
    """Reads a sentence as `start token, text, newline`, and scores all but the start token.

    To an LLM its end token means the end of a document, which after one sentence costs 6 to 7 nats where a
    newline costs about 1. The end token stands in only for a tokenizer that has no newline.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        self.model, self.name = model.eval(), name
        self.splitter = Splitter(tokenizer)
        # The first token needs something to be predicted from, also where the tokenizer adds nothing.
        self.start_id = opening_id(tokenizer)
        if self.start_id is None:
            raise ValueError(f"the tokenizer of {name} has neither a start nor an end token")
        has_newline = tokenizer.decode(self.splitter.ids(["a\n"])[0]).endswith("\n")
        self._end_text, self._end_ids = ("\n", []) if has_newline else ("", [tokenizer.eos_token_id])
        self.max_length: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)

    @classmethod
    def load(
        cls, name_or_path: str | Path, *, dtype: torch.dtype | None = None, device_map: str | None = None
    ) -> Self:
        """By default on the best device, in the fastest precision that is safe there."""
        if device_map is not None and find_spec("accelerate") is None:
            raise ValueError("--device-map needs accelerate: pip install accelerate")
        if device_map is not None and device_map.startswith("cuda") and not torch.cuda.is_available():
            raise ValueError(f"--device-map {device_map} needs a GPU, and torch sees none")
        # These would load as causal models without complaint, and give scores that mean nothing.
        config = load_config(name_or_path)
        if config.is_encoder_decoder or any(name.endswith("MaskedLM") for name in config.architectures or ()):
            raise ValueError(f"{name_or_path} is a {config.model_type} model, not a causal language model")
        device = torch.device("cpu") if device_map == "cpu" else default_device()
        model = load_model(
            AutoModelForCausalLM,
            "a causal language model",
            name_or_path,
            dtype=dtype or fastest_dtype(device),
            device_map=device_map,
        )
        return cls(model if device_map else model.to(device), load_tokenizer(name_or_path), str(name_or_path))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The tokens to be scored. The newline is split with the text: ".\\n" is one token to some LLMs."""
        return [ids + self._end_ids for ids in self.splitter.ids([text + self._end_text for text in texts])]

    def spans(self, texts: Sequence[str]) -> list[list[Span]]:
        """Where those tokens lie; the end of the sentence is one character past the text."""
        rows = self.splitter.spans([text + self._end_text for text in texts])
        return [
            spans + [(len(text), len(text) + 1)] * len(self._end_ids)
            for text, spans in zip(texts, rows, strict=True)
        ]

    def nll(self, rows: Sequence[Sequence[int]]) -> Iterator[dict[int, np.ndarray]]:
        """Each token's NLL, a batch at a time and in no fixed order: `{index in rows: nll}`."""
        max_tokens = CPU_BATCH_TOKENS if self.model.device.type == "cpu" else GPU_BATCH_TOKENS
        if self._plain_head is None:
            max_tokens = LOGITS_BATCH_TOKENS
        for batch in batches_by_length([len(row) for row in rows], max_tokens):
            target = pad_sequence([torch.tensor(rows[index]) for index in batch], True, -100)
            nll = self._batch_nll(target.to(self.model.device)).cpu().numpy()
            yield {index: values[: len(rows[index])] for index, values in zip(batch, nll, strict=True)}

    @torch.no_grad()
    def _batch_nll(self, target: Tensor) -> Tensor:
        # Padding comes last, where causal attention hides it without a mask.
        inputs = nn.functional.pad(target[:, :-1].clamp(min=0), (1, 0), value=self.start_id)
        if (head := self._plain_head) is None:
            logits = self.model(input_ids=inputs, use_cache=False).logits
            return cross_entropy(logits, target.to(logits.device), reduction="none")

        taken = []

        def take_hidden_states(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            taken.append(arguments[0])
            return arguments[0][:, :0]  # the head gets no tokens, and makes no logits

        with head.register_forward_pre_hook(take_hidden_states):
            self.model(input_ids=inputs, use_cache=False)
        hidden, target = taken[0].to(head.weight.device), target.to(head.weight.device)
        return linear_cross_entropy(hidden, head.weight, target, bias=head.bias, reduction="none")

    @cached_property
    def _plain_head(self) -> nn.Linear | None:
        """The output layer, if the logits are its product and nothing more.

        Configs have many names for scaling and soft-capping, so the model is asked: its head is made to
        return values that either would change.
        """
        head = self.model.get_output_embeddings()
        if not is_plain(head):
            return None
        ramp = torch.linspace(-200, 200, head.out_features).to(head.weight.dtype).view(1, 1, -1)
        inputs = torch.tensor([[self.start_id]], device=self.model.device)
        with torch.no_grad(), head.register_forward_hook(lambda _, __, output: ramp.to(output, copy=True)):
            logits = self.model(input_ids=inputs, use_cache=False).logits
        return head if torch.equal(logits.float().cpu(), ramp.float()) else None
