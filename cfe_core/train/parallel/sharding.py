"""Splits a patched causal model from outside, while it is still on the meta device."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

from cfe_core.train.blocks import blocks
from cfe_core.train.parallel.ranks import Ranks

# These act on each head, so each tensor-parallel rank finds only its own heads' part of their gradient.
SHARED_BY_HEADS = ("q_norm.weight", "k_norm.weight")


def split(model: Any, ranks: Ranks, dtype: torch.dtype) -> None:
    """Leaves this rank with its part of the model. Every weight keeps its name."""
    layout = ranks.layout
    if layout.pipeline > 1:
        keep_stage(model, ranks.place.pipeline, layout.pipeline)
    if layout.tensor > 1:
        _split_products(model, ranks.mesh["tensor"])
    if layout.shards > 1:
        _shard(model, ranks.mesh["shards"], dtype)


class _Elsewhere(nn.Module):
    """In place of a part that another stage runs."""

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden


def keep_stage(model: Any, stage: int, stages: int) -> None:
    backbone = model.model
    for number in range(count := len(backbone.layers)):
        if number * stages // count != stage:
            backbone.layers[number] = _Elsewhere()
    if stage > 0:
        backbone.embed_tokens = None
    if stage < stages - 1:
        backbone.norm, model.lm_head = _Elsewhere(), None


def _split_products(model: Any, mesh: DeviceMesh) -> None:
    """By heads, by the feed-forward's inner width, and by the vocabulary."""
    plan = {
        # One conversion before the products that share an input, so that its gradient is summed once.
        "self_attn": PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": Replicate()},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        ),
        "mlp": PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate()),
        **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
        **{f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
        **{name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")},
    }
    for block in blocks(model):
        parallelize_module(block, mesh, plan)
    table, head = model.model.embed_tokens, model.lm_head
    if table is not None:
        parallelize_module(table, mesh, RowwiseParallel(input_layouts=Replicate()))
        # Waits for the sum: a compiled block cannot differentiate an input that is still on its way.
        table.register_forward_hook(lambda module, ids, rows: rows.clone())
    if head is not None:  # it gets no hooks, since the fused loss reads its shard
        tied = model.config.tie_word_embeddings
        head.weight = table.weight if tied else nn.Parameter(distribute_tensor(head.weight, mesh, [Shard(0)]))


def _shard(model: Any, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # The head belongs to the root, within whose forward the loss reads it.
    for module in (*blocks(model), model):
        sharded: Any = fully_shard(module, mesh=mesh, mp_policy=policy)
        sharded.set_gradient_divide_factor(1.0)  # each loss is already divided by all ranks' tokens
        sharded.set_force_sum_reduction_for_comms(True)
