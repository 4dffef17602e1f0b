"""The best assembly: the fastest CFE step from public parts.

Stock Marian layers under `torch.compile`, both decoder passes as one batch, the loss on real tokens only,
a fused optimiser and CUDA graphs. Its batch waits on the device, and its shapes are exactly that batch's.
"""

import copy
import functools

import numpy as np
import torch
from transformers import AttentionInterface

from bench import attention_peers, loss_peers
from bench.launching import replayed
from cfe_core.packed import IGNORE

compiled = functools.partial(torch.compile, dynamic=False, fullgraph=True)


def packed_attention(module, q, k, v, attend, **unused):
    """For `transformers`: a batch of one packed row, with an attention peer in the place of the mask."""
    return attend(*(x.squeeze(0).transpose(0, 1) for x in (q, k, v))).unsqueeze(0), None


AttentionInterface.register("packed_peer", packed_attention)


def embed(stack, ids, positions):
    hidden = stack.embed_tokens(ids) * stack.embed_scale + stack.embed_positions.weight[positions]
    return torch.nn.functional.dropout(hidden, stack.dropout)


def encode(layer, hidden, mask):
    return layer(hidden, mask)


def decode(layer, hidden, mask, memory, memory_mask):
    return layer(hidden, mask, memory, encoder_attention_mask=memory_mask, use_cache=False)


class Body(torch.nn.Module):
    """Both passes' last hidden states at the real labels. Without an attention peer, padded and by SDPA."""

    def __init__(self, model, batch, dtype, attention, wrap):
        super().__init__()
        self.stacks, self.dtype, self.axis = model.model, dtype, 0 if attention is None else 1
        self.embed, self.encode, self.decode = map(wrap, (embed, encode, decode))
        source, target = batch["attention_mask"].bool(), batch["labels"] != IGNORE
        shifted = model.prepare_decoder_input_ids_from_labels(batch["labels"])
        sides = (batch["input_ids"], source), (shifted.repeat(2, 1), target.repeat(2, 1))
        self.inputs, self.real = [], None
        for ids, real in sides:
            positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
            self.inputs.append([x[real][None] if attention else x for x in (ids, positions)])
        if attention:
            model.config._attn_implementation = "packed_peer"
            s, t = (x.sum(1).cpu().numpy() for x in (source, target))
            s2, t2 = np.tile(s, 2), np.tile(t, 2)
            shapes = (s, s, False), (t2, t2, True), (t2, s2, False)
            self.masks = [attention(attention_peers.Shape(*x, model.device, dtype)) for x in shapes]
        else:
            # The decoder's padding needs no mask but the causal one.
            mask = source[:, None, None]
            self.masks = [None] * 3 if source.all() else [mask, None, mask.repeat(2, 1, 1, 1)]
            self.real = None if target.all() else target.repeat(2, 1).flatten().nonzero().squeeze(1)

    def forward(self):
        encoder, decoder = self.stacks.encoder, self.stacks.decoder
        with torch.autocast(encoder.device.type, self.dtype, self.dtype != torch.float32, False):
            memory = self.embed(encoder, *self.inputs[0])
            for layer in encoder.layers:
                memory = self.encode(layer, memory, self.masks[0])
            memory = memory.to(self.dtype)  # once, and not in every layer
            memory = torch.cat([memory, torch.ones_like(memory)], self.axis)
            hidden = self.embed(decoder, *self.inputs[1])
            for layer in decoder.layers:
                hidden = self.decode(layer, hidden, self.masks[1], memory, self.masks[2])
        hidden = hidden.flatten(0, 1).to(self.dtype)
        return hidden if self.real is None else hidden.index_select(0, self.real)


def step(model, recipe, batch, attention=None, loss=None, whole=False):
    """A step on a copy of the model, from `comparison.padded`'s batch. `loss` is a peer's; by default the
    compiled eager one. One compiled layer serves a whole stack; `whole` fuses across layers, in minutes."""
    model, dtype = copy.deepcopy(model).train(), getattr(torch, recipe.precision)
    graphs = model.device.type == "cuda"
    body = Body(model, batch, dtype, attention, (lambda part: part) if whole else compiled)
    body = compiled(body) if whole else body
    real = batch["labels"] != IGNORE
    labels, teacher = batch["labels"][real], batch["teacher_nll"][real]
    objective = loss_peers.cfe(
        loss or loss_peers.eager, labels, teacher, recipe.label_smoothing, recipe.margin
    )
    optimizer = torch.optim.AdamW(
        [x for x in model.parameters() if x.requires_grad],
        recipe.learning_rate_at(1),
        (recipe.beta1, recipe.beta2),
        weight_decay=recipe.weight_decay,
        fused=True,
        capturable=graphs,
    )

    def head(hidden, weight):
        with torch.autocast(hidden.device.type, dtype, dtype != torch.float32, False):
            return objective(*hidden.chunk(2), weight.to(dtype))

    if loss is None:
        head = compiled(head)
    elif graphs:
        # Liger and Cut Cross-Entropy wait for the host, so a graph goes on either side of them.
        body = torch.cuda.make_graphed_callables(body, ())

    def work():
        total = head(body(), model.lm_head.weight)
        total.backward()
        optimizer.step()
        optimizer.zero_grad()
        return total.detach()

    return replayed(work) if graphs and loss is None else work


PACKED = {"attention": attention_peers.efficient}
ON_A_CPU = {
    "padded": {},
    "packed, bucketed SDPA": {"attention": attention_peers.ON_A_CPU["SDPA bucketed by 16"]},
}
ON_A_GPU = {
    "padded": {},
    "packed": PACKED,
    "packed, FlashAttention 2": {"attention": attention_peers.flash_in_torch},
    "packed, Liger": PACKED | {"loss": loss_peers.ON_A_GPU["Liger, 4,096 rows"]},
    "packed, Cut Cross-Entropy": PACKED | {"loss": loss_peers.ON_A_GPU["Cut Cross-Entropy, approximate"]},
    "packed, whole": PACKED | {"whole": True},
}


def builders(model, recipe, batch):
    """For `race`. The best assembly is the fastest of them."""
    variants = ON_A_GPU if model.device.type == "cuda" else ON_A_CPU
    if variants is ON_A_CPU and batch["attention_mask"].all() and (batch["labels"] != IGNORE).all():
        variants = {"padded": {}}  # the other would make the very same calls
    return {
        f"compiled assembly: {name}": functools.partial(step, model, recipe, batch, **parts)
        for name, parts in variants.items()
    }
