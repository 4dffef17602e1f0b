"""TRL's `SFTTrainer` brings its own head. Our attention runs in the backbone, and the curve is stock."""

import functools

import pytest
import torch
import transformers
from peft import LoraConfig

import cfe_core as cfe
from tests.hf.calls import ATTENTION
from tests.trainers import runs
from tests.trainers.runs import STEPS, Job, assert_follows, logged

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
pytestmark = [runs.on_the_cpu, pytest.mark.filterwarnings("ignore:.*gradient_checkpointing")]
LLAMA = Job("llama")
LAYOUTS = {
    "padded": {},
    "padding-free": {"padding_free": True, "max_length": None},
    "packed": {"packing": True, "max_length": 60},
}
LOGGED = "loss", "entropy", "mean_token_accuracy"


def sft_trainer(model, folder, layout, batches=1, peft_config=None, **options):
    options = {"bf16": False, "pad_to_multiple_of": 8} | LAYOUTS[layout] | options
    arguments = trl.SFTConfig(**runs.settings(folder, batches, **options))
    data = datasets.Dataset.from_list(LLAMA.examples(4 * STEPS))  # rows for every step, even when packed
    torch.manual_seed(0)  # for the adapter
    return trl.SFTTrainer(model, arguments, None, data, None, runs.tokenizer(), peft_config=peft_config)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_accumulation_it_follows_the_stock_curve_on_the_merged_batch(layout, calls, tmp_path):
    expected = logged(stock := sft_trainer(LLAMA.stock(), tmp_path, layout))
    assert not calls
    trainer = sft_trainer(cfe.hf.patch(LLAMA.stock()), tmp_path, layout, 2)
    assert_follows(logged(trainer), expected)
    assert calls == {ATTENTION: 2 * STEPS}
    assert cfe.hf.fast_paths(trainer.model) == ("no padding", "packed attention")
    held_out = datasets.Dataset.from_list(LLAMA.examples(2))
    ours, theirs = (each.evaluate(held_out)["eval_loss"] for each in (trainer, stock))
    assert ours == pytest.approx(theirs, rel=2e-5)


def test_patched_after_the_trainer_is_built_with_lora_neftune_and_eager_attention(calls, tmp_path):
    def build():
        model = LLAMA.stock()
        model.set_attn_implementation("eager")
        return sft_trainer(
            model,
            tmp_path,
            "packed",
            peft_config=LoraConfig(task_type="CAUSAL_LM"),
            max_steps=10,
            neftune_noise_alpha=5.0,
        )

    expected, trainer = logged(build()), build()
    cfe.hf.patch(trainer.model)
    assert_follows(logged(trainer), expected, LOGGED)
    assert calls == {ATTENTION: 10}
    trainer.model.merge_and_unload().save_pretrained(tmp_path)
    assert type(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)) is transformers.LlamaForCausalLM


def test_smoothing_that_its_head_would_never_apply_is_refused_in_either_order(tmp_path):
    refused = functools.partial(pytest.raises, ValueError, match=r"label_smoothing of 0\.1 would never be")
    with refused():
        sft_trainer(LLAMA.patched(), tmp_path, "padded")
    trainer = sft_trainer(cfe.hf.patch(LLAMA.stock()), tmp_path, "padded", bf16=True, max_steps=1)
    trainer.train()  # and mixed precision wraps its forward
    with refused():
        cfe.hf.patch(trainer.model, label_smoothing=0.1)
