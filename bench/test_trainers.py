"""Whole steps of `Seq2SeqTrainer` and TRL's `SFTTrainer`, patched and stock: collation, forward, backward,
clipping, the optimiser and the log.

Each contender trains in a process of its own, which gives its peak memory, and waits after each step for its
next turn. All get the same batches.
"""

import contextlib
import dataclasses
import multiprocessing
import os

import numpy as np
import pytest
import torch
import transformers

import cfe_core as cfe
from bench.gradients import tolerance, without_dropout
from bench.memory import RESIDENT, growth
from cfe_core.demo.comparison import stock_loss
from cfe_core.devices import default_device, fastest_dtype
from cfe_core.train.models import transformer
from cfe_core.train.recipe import Recipe

GPU = torch.cuda.is_available()
USUAL = 64 if GPU else 16  # sentences in a batch
STEPS = 100  # more than a race takes
IDS = {"pad_token_id": 1, "eos_token_id": 2}
each_precision = pytest.mark.parametrize("precision", ["float32", "bfloat16"])
pytestmark = pytest.mark.skipif(not GPU and not RESIDENT.exists(), reason="needs Linux's peak memory")


@dataclasses.dataclass
class Job:
    lengths: np.ndarray  # [2, sentences]
    batch_size: int
    precision: str
    tiny: bool
    folder: str

    def __post_init__(self):
        self.width, self.layers, self.vocabulary = (32, 1, 100) if self.tiny else (512, 6, 32000)

    def examples(self):
        """Random ids, and scores that close half of the hinges."""
        generator = np.random.default_rng(0)
        return [
            {
                "input_ids": generator.integers(3, self.vocabulary, source).tolist(),
                "labels": generator.integers(3, self.vocabulary, target).tolist(),
                "teacher_nll": generator.choice([1.0, 40.0], target).tolist(),
            }
            for source, target in self.lengths.T
        ]

    def arguments(self):
        return {
            "output_dir": self.folder,
            "per_device_train_batch_size": self.batch_size,
            "max_steps": STEPS,
            "bf16": self.precision == "bfloat16",
            "use_cpu": not GPU,
            "train_sampling_strategy": "sequential",
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
        }


def tokenizer():
    """It only pads."""
    return transformers.BartTokenizer(vocab={"<s>": 0, "<pad>": 1, "</s>": 2, "<unk>": 3}, merges=[])


class TwoPassTrainer(transformers.Seq2SeqTrainer):
    """CFE from stock parts."""

    def compute_loss(self, model, inputs, **_):
        with self.accelerator.autocast():
            return stock_loss(model, Recipe(), **inputs)


def seq2seq_trainer(job, patched, family, objective):
    if family == "t5":
        shape = {
            "d_model": job.width,
            "d_kv": job.width // 8,
            "d_ff": 4 * job.width,
            "num_layers": job.layers,
        }
        config = transformers.T5Config(vocab_size=job.vocabulary, **shape, **IDS)
        config.decoder_start_token_id = 1
        model = transformers.T5ForConditionalGeneration(config)
    else:
        recipe = Recipe(width=job.width, layers=job.layers, feed_forward=4 * job.width, positions=256)
        model = transformer(recipe, job.vocabulary, decoder_start_token_id=2, **IDS)
    examples, kind = job.examples(), transformers.Seq2SeqTrainer
    pad = collate = transformers.DataCollatorForSeq2Seq(tokenizer())
    if objective != "cfe":
        examples = [{name: x[name] for name in ("input_ids", "labels")} for x in examples]
    elif patched:
        collate = cfe.hf.CFECollator(tokenizer(), model)
    else:
        kind = TwoPassTrainer

        def collate(batch):
            scores = [torch.tensor(x["teacher_nll"]) for x in batch]
            others = pad([{name: x[name] for name in ("input_ids", "labels")} for x in batch])
            return {**others, "teacher_nll": torch.nn.utils.rnn.pad_sequence(scores, True)}

    if patched:
        cfe.hf.patch(model, label_smoothing=0.1 if objective == "cfe" else 0.0)
    arguments = transformers.Seq2SeqTrainingArguments(**job.arguments(), remove_unused_columns=False)
    return kind(model, arguments, collate, examples * STEPS)


def sft_trainer(job, patched, packing):
    import datasets
    import trl

    datasets.disable_progress_bars()
    shape = {"hidden_size": job.width, "intermediate_size": 3 * job.width, "num_hidden_layers": job.layers}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=job.vocabulary, **shape, **heads, **IDS)
    )
    examples = [
        {"input_ids": x["input_ids"] + x["labels"], "labels": [-100] * len(x["input_ids"]) + x["labels"]}
        for x in job.examples()
    ]
    # TRL's default pads to 128 for the sake of cuDNN, which would only cost the stock model on a CPU.
    options = {"pad_to_multiple_of": "auto" if GPU else None, "max_length": 256 if job.tiny else 1024}
    arguments = trl.SFTConfig(**job.arguments(), **options, packing=packing)
    data = datasets.Dataset.from_list(examples * STEPS)
    return trl.SFTTrainer(cfe.hf.patch(model) if patched else model, arguments, None, data, None, tokenizer())


def train_in_turns(connection, build, *arguments):
    """Makes a step for each message, and answers with its loss, its gradient's norm and the peak memory."""

    class Turns(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            connection.recv()

        def on_log(self, *_, logs, **__):  # reading the loss has waited for the device
            first_step.close()
            connection.send(((logs["loss"], logs["grad_norm"]), peak_bytes()))
            self.on_train_begin()

    peak_bytes = growth(default_device())
    torch.manual_seed(0)
    trainer = build(*arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Turns())
    with contextlib.ExitStack() as first_step:  # which is checked, and not timed
        first_step.enter_context(without_dropout(trainer.model))
        trainer.train()


@pytest.fixture
def compare(race, report, tiny, lengths, tmp_path, monkeypatch):
    # Given several cards, a `Trainer` would spread over all.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])

    def run(build, batches, batch_size, precision, *options):
        pytest.importorskip("accelerate")
        if precision == "bfloat16" and fastest_dtype(default_device()) != torch.bfloat16 and not tiny:
            pytest.skip("this device only emulates bfloat16")
        pool = lengths(2000)[:2]
        if batches == "sorted":
            # The median source among the pairs with the median target, and its neighbours.
            pool = pool[:, pool[1] == np.sort(pool[1])[1000]]
            pool = np.resize(pool[:, np.argsort(abs(pool[0] - np.median(pool[0])))].T, (USUAL, 2)).T
        sentences = 64 if batches == "packed" else batch_size
        job = Job(pool[:, :sentences], batch_size, precision, tiny, str(tmp_path))
        # A fork saves the imports, but one of them may start CUDA, which does not survive it.
        context, peaks = multiprocessing.get_context("spawn" if GPU else "forkserver"), {}
        context.set_forkserver_preload(
            ["transformers.trainer_seq2seq", "cfe_core.hf", "trl.trainer.sft_trainer"]
        )

        def contender(name):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=train_in_turns, args=(theirs, build, job, name == "ours", *options)
            )
            process.start()
            theirs.close()
            processes.callback(process.kill)

            def step():
                ours.send(None)
                result, peaks[name] = ours.recv()
                return result

            return step

        def agrees(name, theirs, ours):
            return theirs == pytest.approx(ours, rel=tolerance(getattr(torch, precision)))

        with contextlib.ExitStack() as processes:
            stock, close_rounds = {"stock": lambda: contender("stock")}, 41 if sentences == 1 else 7
            race(lambda: contender("ours"), stock, agrees, close_rounds=close_rounds)
        report("MiB", {name: peak / 2**20 for name, peak in peaks.items()})

    return run


@each_precision
@pytest.mark.parametrize(
    ("family", "objective", "batches", "batch_size"),
    [
        *((family, "mle", "sorted", 1) for family in ("marian", "t5")),
        *((family, "mle", "random", USUAL) for family in ("marian", "t5")),
        ("marian", "cfe", "sorted", 1),
        ("marian", "cfe", "sorted", USUAL),
        ("marian", "cfe", "random", USUAL),
    ],
)
def test_seq2seq_trainer(compare, family, objective, batches, batch_size, precision):
    """Transformer base, or T5 small, with 32,000 tokens."""
    compare(seq2seq_trainer, batches, batch_size, precision, family, objective)


@each_precision
@pytest.mark.parametrize(("batches", "batch_size"), [("sorted", 1), ("random", USUAL // 2), ("packed", 1)])
def test_sft_trainer(compare, batches, batch_size, precision):
    """A Llama of width 512 and 6 layers, on pairs with a loss on their targets, with TRL's defaults."""
    pytest.importorskip("trl")
    compare(sft_trainer, batches, batch_size, precision, batches == "packed")
