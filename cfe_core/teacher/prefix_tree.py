"""Sentences as a tree of their tokens, so that a causal model computes a shared opening once.

A node is a token after one particular prefix. The stock model runs on all nodes as one row, each at its
depth, and only attention knows of the tree: a sentence's new nodes are the queries, and its whole path is
the keys, under a causal mask that aligns bottom-right.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from cfe_core.ops.attention import Segments

# In each of these, tokens meet only in plain softmax attention and positions come from `position_ids`.
FAMILIES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma3_text", "phi", "phi3"),
    *("olmo", "olmo2", "granite", "cohere", "smollm3", "gpt2", "gpt_neox"),
)
_IMPLEMENTATION = "cfe_prefix_tree"
_KEYS_A_NODE = 4  # bounds the paths' copies of keys and values where nearly everything is shared

Row = Sequence[int]


def deepest(model: PreTrainedModel) -> float:
    """The longest row for which a tree computes what the stock model does."""
    config = model.config
    if config.model_type not in FAMILIES or not type(model).__module__.startswith("transformers.models."):
        return 0
    # Past these, attention forgets, or the rotary frequencies follow the batch's longest row.
    rope = getattr(config, "rope_parameters", None) or {}
    limits = getattr(config, "sliding_window", None), rope.get("original_max_position_embeddings")
    return min(filter(None, limits), default=float("inf"))


def batches_by_prefix(rows: dict[int, Row], max_nodes: int) -> Iterator[list[int]]:
    """Keys of `rows` in the order in which a tree takes them, but never fewer than one a batch."""
    batch: list[int] = []
    nodes = 0.0
    for index in sorted(rows, key=lambda index: tuple(rows[index])):
        row = rows[index]
        nodes += max(len(row) - _shared(rows[batch[-1]] if batch else (), row), len(row) / _KEYS_A_NODE)
        if batch and nodes > max_nodes:
            yield batch
            batch, nodes = [], len(row)
        batch.append(index)
    if batch:
        yield batch


def _shared(first: Row, second: Row) -> int:
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class PrefixTree:
    """Of rows of tokens to be predicted, each after `start_id`. A row shares with the one before it.

    Edge `e` is the prediction of `targets[e]` by the node `predicting[e]`, and `edges` lists each row's.
    """

    def __init__(self, rows: Sequence[Row], start_id: int) -> None:
        self.ids: list[int] = []
        self.predicting: list[int] = []
        self.targets: list[int] = []
        self.edges: list[list[int]] = []
        self._depths: list[int] = []
        self._paths: list[int] = []
        self._offsets = [(0, 0)]  # of each row's new nodes, and of its path
        self._on_device: dict[torch.device, tuple[Tensor, Segments]] = {}

        path: list[int] = []
        edges: list[int] = []
        for previous, row in zip([(), *rows], rows, strict=False):
            shared = _shared(previous, row)
            path = path[: min(shared + 1, len(row))]  # the node where two rows part predicts for both
            if new := [start_id, *row[:-1]][len(path) :]:
                self._depths += range(len(path), len(row))
                path += range(len(self.ids), len(self.ids) + len(new))
                self.ids += new
                self._paths += path
                self._offsets.append((len(self.ids), len(self._paths)))
            edges = [*edges[:shared], *range(len(self.targets), len(self.targets) + len(row) - shared)]
            self.edges.append(edges)
            self.predicting += path[shared:]
            self.targets += row[shared:]

    @contextmanager
    def inputs(self, model: PreTrainedModel, device: torch.device) -> Iterator[dict[str, Any]]:
        """The model's arguments. Its attention is the tree's until the block ends."""
        ids, depths = torch.tensor([[self.ids], [self._depths]], device=device)
        mask = ids.new_empty(1, 1, 0, 0)  # none is built, and any other attention would fail on this one
        stock, model.config._attn_implementation = model.config._attn_implementation, _IMPLEMENTATION
        try:
            yield {"input_ids": ids, "position_ids": depths, "attention_mask": mask, "cfe_tree": self}
        finally:
            model.config._attn_implementation = stock

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Each is [nodes, heads, head_dim]."""
        if q.device not in self._on_device:  # the layers may lie on several
            queries, keys = torch.tensor(self._offsets).T.contiguous()
            longest = int(queries.diff().max()), int(keys.diff().max())
            segments = Segments.of((queries, keys), (len(self.ids), len(self._paths)), longest, True, q)
            self._on_device[q.device] = torch.tensor(self._paths, device=q.device), segments
        paths, segments = self._on_device[q.device]
        return segments.attend(
            [q, k.index_select(0, paths), v.index_select(0, paths)], q.shape[1], 0.0, scale
        )


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *, cfe_tree: PrefixTree, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """From [1, heads, nodes, head_dim] to [1, nodes, heads, head_dim]."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return cfe_tree.attend(q, k, v, scaling)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attend)
