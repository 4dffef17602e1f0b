"""A causal language model as a judge of sentences."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from cfe_core.data.by_length import batches_by_length
from cfe_core.data.pretrained import check_device_map, load_config, load_model, load_tokenizer
from cfe_core.data.prompts import opening_id
from cfe_core.data.scores import Origin
from cfe_core.data.splitting import Span, Splitter, composed
from cfe_core.devices import advising, default_device, dtype_name, fastest_dtype
from cfe_core.progress import progress
from cfe_core.teacher.head import plain_head, target_nll
from cfe_core.teacher.origin import checkpoint_digest, model_digest, tokenizer_digest
from cfe_core.teacher.prefix_tree import PrefixTree, Row, batches_by_prefix, deepest

CPU_BATCH_TOKENS = 1024  # the activations stay in cache
GPU_BATCH_VALUES = 1 << 24  # tokens × width: under 1 GB of activations, beside weights that fill a card
LOGITS_BATCH_TOKENS = 512  # for a model whose logits have to be held
WINDOW = 8192  # texts tokenized at a time
_SPLITS = ("auto", "balanced", "balanced_low_0", "sequential")  # the device maps that use several cards

DeviceMap = str | dict[str, Any] | None  # as in `transformers`


class Teacher:
    """Reads a sentence as `start token, text, newline`, and scores all but the start token.

    To an LLM its end token means the end of a document, which after one sentence costs 6 to 7 nats where a
    newline costs about 1. The end token stands in only for a tokenizer that has no newline.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        check_causal(model.config, name)
        self.model, self.name = model.eval(), name
        self.splitter = Splitter(tokenizer)
        # The first token needs something to be predicted from, also where the tokenizer adds nothing.
        self.start_id = opening_id(tokenizer)
        if self.start_id is None:
            raise ValueError(f"the tokenizer of {name} has neither a start nor an end token")
        has_newline = tokenizer.decode(self.splitter.ids(["a\n"])[0]).endswith("\n")
        self._end_text, self._end_ids = ("\n", []) if has_newline else ("", [tokenizer.eos_token_id])
        self.max_length: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._checkpoint: str | Path | None = None

    @classmethod
    def load(
        cls, name_or_path: str | Path, *, dtype: torch.dtype | None = None, device_map: DeviceMap = None
    ) -> Self:
        """By default on the best device, in the fastest precision that is safe there.

        Under `torchrun`, a machine's cards are dealt out among its ranks. Scores know this teacher by its
        files, so after changing its model, make a new `Teacher` of that.
        """
        check_device_map(device_map)
        check_causal(load_config(name_or_path), name_or_path)
        tokenizer = load_tokenizer(name_or_path)
        device, options = _placement(device_map)
        options["dtype"] = dtype or fastest_dtype(device)
        with _explaining_memory(name_or_path):
            model = load_model(AutoModelForCausalLM, "a causal language model", name_or_path, **options)
            teacher = cls(model if device_map else model.to(device), tokenizer, str(name_or_path))
        teacher._checkpoint = name_or_path
        return teacher

    def origin(self) -> Origin:
        """What this teacher's scores depend on. It reads all the weights."""
        files = None if self._checkpoint is None else checkpoint_digest(self._checkpoint)
        weights = files or model_digest(self.model)
        return Origin(weights, tokenizer_digest(self.splitter), dtype_name(self.model.dtype))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The tokens to be scored. The newline is split with the text: ".\\n" is one token to some LLMs."""
        return [ids + self._end_ids for ids in self.splitter.ids([text + self._end_text for text in texts])]

    def spans(self, texts: Sequence[str]) -> list[list[Span]]:
        """Where those tokens lie; the end of the sentence is one character past the text."""
        rows = self.splitter.spans([text + self._end_text for text in texts])
        ends = (len(composed(text)) for text in texts)
        return [spans + [(end, end + 1)] * len(self._end_ids) for end, spans in zip(ends, rows, strict=True)]

    @property
    def safe_bytes(self) -> float:
        """Only a text of this size is worth tokenizing to see if it fits: hardly a token is under a byte."""
        return math.inf if self.max_length is None else self.max_length / 2

    def check_length(self, text: str, what: str, advice: str) -> None:
        """Refuse a text that is past the context, before any work is done in vain."""
        if self.max_length is None or len(text.encode()) < self.safe_bytes:
            return
        if (length := len(self.encode([text])[0])) > self.max_length:
            raise ValueError(
                f"{what} is {length:,} tokens to {self.name}, which reads {self.max_length:,}: {advice}"
            )

    def mean_nll(self, texts: Sequence[str]) -> np.ndarray:
        """Each text's NLL in float64, as the mean over the teacher's tokens, the newline included."""
        for number, text in enumerate(texts, start=1):
            self.check_length(text, f"text {number:,} ({text[:30]!r}…)", "split it, or use another model")
        distinct, means = sorted(set(texts)), dict[str, float]()
        with progress("score", total=len(distinct)) as bar:
            for first in range(0, len(distinct), WINDOW):
                window = distinct[first : first + WINDOW]
                for batch in self.nll(self.encode(window)):
                    means |= {window[index]: nll.mean(dtype=np.float64) for index, nll in batch.items()}
                    bar.advance(len(batch), tokens=sum(map(len, batch.values())))
        return np.array([means[text] for text in texts], np.float64)

    def nll(self, rows: Sequence[Row]) -> Iterator[dict[int, np.ndarray]]:
        """Each token's NLL, a batch at a time: `{index in rows: nll}`. Equal `rows` give equal batches."""
        self._check_rows(rows)
        limit = deepest(self.model)
        packed = {index: row for index, row in enumerate(rows) if len(row) <= limit}
        others = [index for index in range(len(rows)) if index not in packed]
        with _explaining_memory(self.name):
            size = self._batch_tokens()
            for batch in batches_by_prefix(packed, size):
                yield dict(zip(batch, self._tree_nll([rows[index] for index in batch]), strict=True))
            for places in batches_by_length([len(rows[index]) for index in others], size):
                batch = [others[place] for place in places]
                yield dict(zip(batch, self._padded_nll([rows[index] for index in batch]), strict=True))

    def _check_rows(self, rows: Sequence[Row]) -> None:
        if self.max_length is not None and (longest := max(map(len, rows), default=0)) > self.max_length:
            raise ValueError(f"a text is {longest:,} tokens to {self.name}, which reads {self.max_length:,}")
        known = self.model.config.get_text_config().vocab_size
        if (largest := max([self.start_id, *map(max, rows)])) >= known:
            raise ValueError(
                f"{self.name} has embeddings for {known:,} tokens, and its tokenizer gives the id {largest:,}"
            )

    def _batch_tokens(self) -> int:
        if self._head is None:
            return LOGITS_BATCH_TOKENS
        return CPU_BATCH_TOKENS if self._device.type == "cpu" else GPU_BATCH_VALUES // self._head.in_features

    def _tree_nll(self, rows: Sequence[Row]) -> list[np.ndarray]:
        tree = PrefixTree(rows, self.start_id)
        with tree.inputs(self.model, self._device) as inputs:
            nll = self._run(inputs, torch.tensor(tree.predicting), torch.tensor(tree.targets))
        return [nll[edges] for edges in tree.edges]

    def _padded_nll(self, rows: Sequence[Row]) -> list[np.ndarray]:
        # Padding comes last, where no token of a causal model can see it, so there is no mask.
        targets = pad_sequence([torch.tensor(row) for row in rows], True, -1)
        ids = nn.functional.pad(targets[:, :-1].clamp(min=0), (1, 0), value=self.start_id)
        real = (targets.flatten() >= 0).nonzero()[:, 0]
        nll = self._run({"input_ids": ids.to(self._device)}, real, targets.take(real))
        return np.split(nll, np.cumsum([len(row) for row in rows[:-1]], dtype=int))

    def _run(self, inputs: dict[str, Any], predicting: torch.Tensor, targets: torch.Tensor) -> np.ndarray:
        nll = target_nll(self.model, self._head, inputs, predicting, targets).cpu().numpy()
        if not np.isfinite(nll).all():
            wider = "its weights are damaged" if self.model.dtype == torch.float32 else "try --dtype float32"
            raise ValueError(f"{self.name} gives an NLL that is not finite: {wider}")
        return nll

    @cached_property
    def _head(self) -> nn.Linear | None:
        return plain_head(self.model, torch.tensor([[self.start_id]], device=self._device))

    @property
    def _device(self) -> torch.device:
        """Of the inputs. Offloaded weights are on "meta", and accelerate then moves the inputs itself."""
        return torch.device("cpu") if self.model.device.type == "meta" else self.model.device


def loaded(teacher: Teacher | str | Path, dtype: torch.dtype | None, device_map: DeviceMap) -> Teacher:
    """For functions that take a teacher or its name."""
    if not isinstance(teacher, Teacher | str | Path):
        raise ValueError(
            f"a teacher is a name, a folder or Teacher(model, tokenizer, name); got {type(teacher).__name__}"
        )
    if not isinstance(teacher, Teacher):
        return Teacher.load(teacher, dtype=dtype, device_map=device_map)
    if dtype is not None or device_map is not None:
        raise ValueError(f"{teacher.name} is loaded already: give dtype and device_map to Teacher.load")
    return teacher


def check_causal(config: PreTrainedConfig, name: str | Path) -> None:
    """These would load as causal models without complaint, and give scores that mean nothing."""
    masked = any(kind.endswith("MaskedLM") for kind in config.architectures or ())
    both_ways = getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all")
    if config.is_encoder_decoder or masked or both_ways or not getattr(config, "is_causal", True):
        raise ValueError(
            f"{name} is a {config.model_type} model that reads ahead, not a causal language model"
        )


def _placement(device_map: DeviceMap) -> tuple[torch.device, dict[str, Any]]:
    """This process's first device, and the options that keep a device map to its own cards."""
    device = torch.device("cpu") if device_map == "cpu" else default_device()
    options: dict[str, Any] = {"device_map": device_map}
    if device.type == "cuda" and (ranks := int(os.environ.get("LOCAL_WORLD_SIZE", "1"))) > 1:
        count = torch.cuda.device_count()
        cards = range(int(os.environ["LOCAL_RANK"]) % count, count, ranks)
        device = torch.device("cuda", cards[0])
        if device_map in _SPLITS:
            options["max_memory"] = {card: torch.cuda.mem_get_info(card)[0] for card in cards}
    return device, options


def _explaining_memory(name: str | Path) -> AbstractContextManager[None]:
    return advising(lambda: f"split {name} over more cards with --device-map auto, or give a 16-bit --dtype")
