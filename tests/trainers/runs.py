"""Tiny jobs for other people's trainers, and the stock model's course on their merged batches."""

import copy
import functools
import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import cfe_core as cfe
from tests import oracle
from tests.hf import test_causal, test_padded, test_patch
from tests.hf.calls import ATTENTION, LOSS, NORM

STEPS, BATCH, RATE = 50, 4, 0.1  # of plain SGD, which unlike Adam shows a gradient's scale
SMOOTHING, MARGIN = 0.1, 0.2
KERNELS = {"marian": {ATTENTION, NORM, LOSS}, "t5": {LOSS}, "fsmt": {LOSS}, "llama": {ATTENTION, LOSS}}
on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="these trainers are set up for the CPU")


class Job(NamedTuple):
    family: str
    scored: bool = False
    lora: bool = False

    @property
    def causal(self):
        return self.family == "llama"

    def stock(self):
        return copy.deepcopy(_model(self.family, self.lora))

    def patched(self):
        return cfe.hf.patch(self.stock(), label_smoothing=SMOOTHING, margin=MARGIN)

    def examples(self, steps=STEPS):
        """Of unequal lengths, with scores that keep each group's hinge far from its kink."""
        generator, examples = np.random.default_rng(0), []
        for _ in range(steps * BATCH):
            source, target = (
                (3 + generator.zipf(1.5, n) % 50).tolist() for n in generator.integers(5, 15, 2)
            )
            example = {"input_ids": source, "labels": target}
            if self.causal:
                example = {"input_ids": source + target, "labels": [-100] * len(source) + target}
            if self.scored:
                example["teacher_nll"] = [math.inf, *generator.choice([0.0, 99.0], len(target) - 1).tolist()]
                example["groups"] = generator.integers(2, size=len(target)).cumsum().tolist()
            examples.append(example)
        return examples

    def collator(self, model):
        if self.scored:
            return cfe.hf.CFECollator(tokenizer(), model)
        return transformers.DataCollatorForSeq2Seq(tokenizer(), model)  # which adds decoder_input_ids

    def stock_parts(self, model, examples):
        """The loss's parts on one batch, by the textbook formulas."""
        paddings = {"input_ids": 1, "labels": -100, "teacher_nll": 0, "groups": 0}
        batch = {
            name: torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(x[name]) for x in examples], True, paddings[name]
            )
            for name in examples[0]
        }
        ids, labels = batch["input_ids"], batch["labels"]
        inputs = {"input_ids": ids, "attention_mask": (ids != 1).long(), "use_cache": False}
        if self.causal:
            return {"mle": oracle.cross_entropy(model(**inputs).logits[:, :-1], labels[:, 1:], SMOOTHING)}
        inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels.clone())
        parts = {"mle": oracle.cross_entropy(model(**inputs).logits, labels, SMOOTHING)}
        if self.scored:
            logits = model(**inputs, encoder_outputs=(torch.ones(*ids.shape, 32),)).logits
            parts["hinge"] = oracle.hinge(logits, labels, batch["teacher_nll"], MARGIN, batch["groups"])
        return parts

    def course(self, steps=STEPS, examples=None, autocast=None):
        """The stock model's loss and its parts at each step."""
        model, examples, course = self.stock(), examples or self.examples(steps), []
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        for start in range(0, steps * BATCH, BATCH):
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                parts = self.stock_parts(model, examples[start : start + BATCH])
            parts["loss"] = sum(parts.values())
            parts["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            course.append({name: value.item() for name, value in parts.items()})
        return course


@functools.cache
def _model(family, lora):
    torch.manual_seed(0)
    if family == "marian":
        model = test_patch.build(family, encoder_layers=1, decoder_layers=1).float()
    else:
        model = (
            test_causal.build(family, num_hidden_layers=1)
            if family == "llama"
            else test_padded.build(family, 1)
        )
    if not lora:
        return model
    task = "CAUSAL_LM" if family == "llama" else "SEQ_2_SEQ_LM"
    return get_peft_model(model, LoraConfig(task_type=task, r=4, target_modules=["q_proj", "v_proj"])).train()


@functools.cache
def tokenizer():
    """It only pads."""
    return transformers.BartTokenizer(vocab={"<s>": 0, "<pad>": 1, "</s>": 2, "<unk>": 3}, merges=[])


stock_course = functools.cache(Job.course)


def settings(folder, batches=1, **others):
    """For a Trainer that splits each step's examples into this many batches, over ranks and accumulation."""
    return {
        "output_dir": str(folder),
        "per_device_train_batch_size": BATCH // batches,
        "gradient_accumulation_steps": batches,
        "max_steps": STEPS,
        "optim": "sgd",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    } | others


def trainer_for(job, folder, batches=1, examples=None, model=None, collator=None, **others):
    model = job.patched() if model is None else model
    kind, arguments = transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments
    if job.causal:
        kind, arguments = transformers.Trainer, transformers.TrainingArguments
    collator = collator or job.collator(model)
    return kind(model, arguments(**settings(folder, batches, **others)), collator, examples or job.examples())


def logged(trainer, **options):
    trainer.train(**options)
    return [line for line in trainer.state.log_history if "loss" in line]


def curve(course, name="loss"):
    return torch.tensor([step[name] for step in course])


def assert_follows(course, expected, names=("loss",)):
    for name in names:
        torch.testing.assert_close(curve(course, name), curve(expected, name), rtol=2e-5, atol=2e-5)


def assert_is_as_close_as_stock(course, job, dtype):
    """In mixed precision, we stray from the float32 curve at most twice as far as the stock model does."""
    exact, stock = curve(stock_course(job)), curve(job.course(autocast=dtype))
    assert 0 < (curve(course) - exact).norm() <= 2 * (stock - exact).norm()
