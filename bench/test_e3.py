"""The whole E³ training step of a Llama on translation pairs: forward, backward and the optimiser."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

import cfe_core as cfe
from bench.floors import bounds
from bench.gradients import check_step
from bench.llamas import llama
from bench.peers import NEEDS_A_GPU, absent
from bench.test_step import sorted_batch
from cfe_core.devices import default_device
from cfe_core.packed import IGNORE, PackedRows
from cfe_core.train.recipe import Recipe
from cfe_core.train.step import Step, autocast, product_type

DEVICE = default_device()
GPU = DEVICE.type == "cuda"
PROMPT = 8  # the template's tokens
TINY = ("tiny", 320, 1, 2)


def examples_of(lengths, vocabulary):
    """Random ids for pairs of these prompt and target lengths, with a loss on the target."""
    ids = [torch.randint(vocabulary, (n,)) for n in lengths.sum(0)]
    return [
        {"input_ids": x, "labels": F.pad(x[-n:], (len(x) - n, 0), value=IGNORE)}
        for x, n in zip(ids, lengths[1].tolist(), strict=True)
    ]


def padded(examples):
    def column(rows, padding):
        return pad_sequence(rows, True, padding).to(DEVICE)

    ids, labels = ([x[name] for x in examples] for name in ("input_ids", "labels"))
    mask = column([torch.ones_like(x) for x in ids], 0)
    return {"input_ids": column(ids, 0), "attention_mask": mask, "labels": column(labels, IGNORE)}


def packed_by_trl(examples, row):
    """Its rows and its padding-free collator, with the offsets that follow from its positions."""
    import pyarrow
    from datasets import Dataset
    from trl import pack_dataset
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    table = pyarrow.table({name: [x[name].tolist() for x in examples] for name in ("input_ids", "labels")})
    rows = pack_dataset(Dataset(table, fingerprint="pairs"), row, "bfd", {"new_fingerprint": "packed"})
    return with_offsets(DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)(list(rows)))


def flattened(examples):
    batch = {name: torch.cat([x[name] for x in examples])[None] for name in ("input_ids", "labels")}
    positions = torch.cat([torch.arange(len(x["labels"])) for x in examples])
    return with_offsets(batch | {"position_ids": positions[None]})


def with_offsets(batch):
    positions = batch["position_ids"][0]
    offsets = F.pad((positions == 0).nonzero()[:, 0], (0, 1), value=len(positions)).int()
    batch = {name: batch[name].to(DEVICE) for name in ("input_ids", "labels", "position_ids")}
    return batch | {"cu_seq_lens_q": offsets.to(DEVICE), "max_length_q": int(positions.max()) + 1}


def twin_of(model):
    """Another model on the same weights: the contenders' own would not all fit on one card."""
    return copy.deepcopy(model, {id(x): x for x in model.parameters()})


def own_loss(model, **batch):
    return model(**batch, use_cache=False).loss


def with_liger(model):
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    before, twin = dict(vars(modeling_llama)), twin_of(model)
    apply_liger_kernel_to_llama(model=twin)
    replaced = {name: x for name, x in vars(modeling_llama).items() if before.get(name) is not x}
    vars(modeling_llama).update(before)  # it patches the module too, which the other contenders share

    def loss(model, **batch):
        vars(modeling_llama).update(replaced)
        try:
            return own_loss(model, **batch)
        finally:
            vars(modeling_llama).update(before)

    return twin, loss


def with_flash(model):
    """PyTorch's FlashAttention 2 on the offsets, which is what padding-free training needs on a GPU."""
    from torch.nn.attention.varlen import varlen_attn
    from transformers import AttentionInterface

    def attend(module, q, k, v, mask, cu_seq_lens_q, max_length_q, **_):
        q, k, v = (x[0].transpose(0, 1).to(torch.bfloat16) for x in (q, k, v))
        where = cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q
        return varlen_attn(q, k, v, *where, window_size=(-1, 0))[None], None

    AttentionInterface.register("offsets", attend)
    twin = twin_of(model)
    twin.config._attn_implementation = "offsets"
    return twin


def test_e3_step(request, race, tiny, lengths, e3):
    size, row, rows, batches = TINY if tiny else e3
    model = llama(size, DEVICE)
    vocabulary = model.config.vocab_size
    recipe = Recipe(label_smoothing=0.0, learning_rate=1e-9)  # the loss stays comparable
    dtype, optimizer = product_type(recipe, DEVICE), torch.optim.AdamW(model.parameters(), 1e-12, fused=True)
    corpus = lengths(100_000)[:2] + np.array([[PROMPT], [0]])
    packed = cfe.pack(corpus.sum(0), row)
    chosen = corpus[:, np.concatenate([packed[n] for n in range(rows)])]
    examples, targets = examples_of(chosen, vocabulary), int(chosen[1].sum())
    ids, labels = (torch.cat([x[name] for x in examples]) for name in ("input_ids", "labels"))

    def our_step():
        options = request.config.option
        compiles = GPU and dtype == torch.bfloat16 and options.full and not options.no_compile
        return Step(cfe.hf.patch(twin_of(model)), dataclasses.replace(recipe, compile=compiles))

    def our_batch():
        return PackedRows.of(ids, labels, torch.from_numpy(chosen.sum(0)), DEVICE)

    def ours():
        step = our_step()
        return lambda: step((our_batch() for _ in range(batches)), batches * targets, 1)["loss"]

    def plain_loop(batch, model=model, loss_of=own_loss):
        def step():
            for _ in range(batches):
                with autocast(DEVICE, dtype):
                    loss = loss_of(model, **batch)
                (loss / batches).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    def layers():
        linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
        shapes = [(*x.weight.shape, *[targets if x is model.lm_head else len(ids)] * 2) for x in linears]
        return shapes * batches

    def agrees(name, loss, ours):
        return "sorted" in name or loss.item() == pytest.approx(ours.item(), rel=1e-3)

    check_step(our_step(), our_batch(), targets, model, lambda: own_loss(model, **padded(examples)))
    alike = examples_of(sorted_batch(corpus, len(ids)), vocabulary)
    unpadded = with_flash if GPU and dtype == torch.bfloat16 else twin_of
    rivals = {
        "patched model in a plain loop": lambda: plain_loop(padded(examples), cfe.hf.patch(twin_of(model))),
        "stock, padded": lambda: plain_loop(padded(examples)),
        "stock, a length-sorted batch": lambda: plain_loop(padded(alike)),
        "stock, padding-free": lambda: plain_loop(flattened(examples), unpadded(model)),
        "TRL's packing, padding-free": lambda: plain_loop(packed_by_trl(examples, row), unpadded(model)),
        **bounds(layers(), DEVICE, dtype),
    }
    rivals["padding-free + Liger"] = (
        (lambda: plain_loop(flattened(examples), *with_liger(unpadded(model)))) if GPU else NEEDS_A_GPU
    )
    rivals["torchtitan"] = absent("it trains only its own models, and the suite has no adapter for it")
    race(ours, rivals, agrees, rounds=5)
