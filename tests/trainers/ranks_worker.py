"""What the ranks that `torchrun` starts do: each case, whose log and kernels the first rank writes down."""

import json
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

import cfe_core as cfe
from tests.hf.calls import kernel_calls
from tests.trainers.runs import BATCH, MARGIN, RATE, SMOOTHING, STEPS, Job, logged, trainer_for

CFE, T5, LLAMA = Job("marian", scored=True), Job("t5", scored=True), Job("llama")
FEW = 5


def without_targets(job):
    """The second rank's examples have no labels."""
    examples = job.examples(FEW)
    for example in examples[2::BATCH] + examples[3::BATCH]:
        example["labels"] = [-100] * len(example["labels"])
    return examples


def replicated(job, steps, folder, accumulate=1, idle=False, **options):
    options |= {"gradient_accumulation_steps": accumulate, "max_steps": steps, "ddp_backend": "gloo"}
    trainer = trainer_for(job, folder, 2 * accumulate, without_targets(job) if idle else None, **options)
    course = logged(trainer)
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return course


def sharded(job, steps, folder, patch_first=True, head_apart=False):
    """Each layer is a unit, and so is the model. Accelerate also makes one of the last norm and the head."""
    model, mesh = job.patched() if patch_first else job.stock(), dist.init_device_mesh("cpu", (2,))
    units = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    for unit in [*units, *([[model.model.norm, model.lm_head]] if head_apart else []), model]:
        fully_shard(unit, mesh=mesh)
    cfe.hf.patch(model, label_smoothing=SMOOTHING, margin=MARGIN)
    assert ("fused loss" in cfe.hf.fast_paths(model)) != head_apart
    optimizer, collate, examples = (
        torch.optim.SGD(model.parameters(), RATE),
        job.collator(model),
        job.examples(),
    )
    course = []
    for start in range(0, steps * BATCH, BATCH):
        batch = collate(examples[start : start + BATCH][dist.get_rank() :: 2])
        dist.all_reduce(tokens := (batch["labels"] != -100).sum())
        loss = model(**batch, num_items_in_batch=tokens).loss
        (2 * loss).backward()  # the ranks' gradients are averaged
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach())
        course.append({"loss": loss.item()})
    batch = {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
    assert isinstance(cfe.hf.unpatch(model), FSDPModule) and model(**batch).logits is not None
    return course


REENTRANT = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
CASES = {
    "ddp-cfe": (CFE, STEPS, partial(replicated, accumulate=2, ddp_find_unused_parameters=True)),
    "ddp-cfe-idle": (CFE, FEW, partial(replicated, idle=True, ddp_find_unused_parameters=False)),
    "ddp-llama-idle": (LLAMA, FEW, partial(replicated, idle=True, ddp_find_unused_parameters=False)),
    "ddp-t5": (T5, FEW, partial(replicated, ddp_find_unused_parameters=False, **REENTRANT)),
    "fsdp-cfe": (CFE, STEPS, sharded),
    "fsdp-t5": (T5, FEW, sharded),
    "fsdp-llama": (LLAMA, FEW, partial(sharded, patch_first=False)),
    "fsdp-llama-head": (LLAMA, FEW, partial(sharded, head_apart=True)),
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, (job, steps, run) in CASES.items():
        with kernel_calls() as calls, mock.patch("cfe_core.hf.tables._SMALLEST", 0):
            course = run(job, steps, folder)
        if dist.get_rank() == 0:
            (folder / f"{name}.json").write_text(json.dumps([course, list(calls)]))
    dist.destroy_process_group()
