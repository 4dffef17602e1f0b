"""In `Trainer` and `Seq2SeqTrainer`, a patched model follows the stock model on the merged batch."""

import copy
import json
import pickle

import pytest
import torch
import transformers

import cfe_core as cfe
from cfe_core.hf.subclasses import LISTENER
from tests.hf.calls import LOSS
from tests.trainers import runs
from tests.trainers.runs import KERNELS, STEPS, Job, assert_follows, logged, stock_course, trainer_for

pytestmark = [runs.on_the_cpu, pytest.mark.filterwarnings("ignore:.*gradient_checkpointing")]
MARIAN, CFE, LLAMA = Job("marian"), Job("marian", scored=True), Job("llama")


def checkpointed(reentrant):
    return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}


@pytest.mark.parametrize(
    ("job", "batches", "options"),
    [
        (MARIAN, 2, {}),
        (CFE, 2, {}),
        (CFE._replace(lora=True), 1, checkpointed(False)),
        (Job("t5", scored=True), 2, checkpointed(True)),
        (Job("fsmt", scored=True), 1, {}),
        (LLAMA, 2, checkpointed(True)),
    ],
    ids=["marian", "cfe", "cfe-lora", "t5", "fsmt", "llama"],
)
def test_it_follows_the_stock_curve_and_logs_the_parts(job, batches, options, calls, tmp_path):
    course = logged(trainer_for(job, tmp_path, batches, **options))
    assert_follows(course, stock_course(job), ("loss", "mle", "hinge") if job.scored else ("loss",))
    assert calls.keys() == KERNELS[job.family]
    assert calls[LOSS] == STEPS * batches * (1 + job.scored)
    assert all(("open_share" in line) == job.scored for line in course)


def test_in_mixed_precision_and_undone_beneath_the_trainers_wrapper(calls, tmp_path):
    trainer = trainer_for(CFE, tmp_path, bf16=True)
    runs.assert_is_as_close_as_stock(logged(trainer), CFE, torch.bfloat16)
    assert calls.keys() == KERNELS["marian"]
    model, batch = trainer.model, MARIAN.collator(None)(MARIAN.examples(1))
    assert cfe.hf.unpatch(model)(**batch).logits is not None
    assert cfe.hf.patch(model)(**batch).logits is None


def test_a_model_that_mixed_precision_has_wrapped_is_refused_with_a_way_out_that_works(tmp_path):
    trainer = trainer_for(MARIAN, tmp_path, model=MARIAN.stock(), bf16=True, max_steps=1)
    trainer.train()
    with pytest.raises(ValueError, match="keep_fp32_wrapper=False"):
        cfe.hf.patch(trainer.model)
    model = cfe.hf.patch(trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False))
    assert model(**MARIAN.collator(None)(MARIAN.examples(1))).logits is None


def test_compiled_by_the_trainer(calls, tmp_path):
    torch.compiler.reset()
    options = {"torch_compile": True, "torch_compile_backend": "eager"}
    course = logged(trainer_for(CFE, tmp_path, **options))
    assert_follows(course, stock_course(CFE), ("loss", "hinge"))
    assert calls.keys() == KERNELS["marian"]


def test_neftunes_noise_is_the_stock_models_or_is_refused(calls, tmp_path):
    options = {"neftune_noise_alpha": 5.0, "max_steps": 2}
    models = cfe.hf.patch(LLAMA.stock()), LLAMA.stock()
    assert_follows(*(logged(trainer_for(LLAMA, tmp_path, model=model, **options)) for model in models))
    assert calls.keys() == KERNELS["llama"]
    with pytest.raises(ValueError, match="cannot take neftune_noise_alpha"):
        trainer_for(MARIAN, tmp_path, **options).train()


def test_it_resumes_and_what_it_saves_is_a_stock_model(tmp_path):
    logged(trainer_for(CFE, tmp_path, max_steps=3, save_strategy="steps", save_steps=3))
    folder = tmp_path / "checkpoint-3"
    resumed = logged(trainer_for(CFE, tmp_path, max_steps=6), resume_from_checkpoint=str(folder))
    assert_follows(resumed, stock_course(CFE)[:6], ("loss", "hinge"))
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["MarianMTModel"]
    assert not [file for file in folder.iterdir() if b"cfe_" in file.read_bytes()]
    loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    assert type(loaded) is transformers.MarianMTModel
    loss = sum(CFE.stock_parts(loaded, CFE.examples(4)[-runs.BATCH :]).values())
    assert loss.item() == pytest.approx(stock_course(CFE)[3]["loss"], rel=2e-5)


def test_the_parts_add_up_over_several_steps_and_reach_the_callbacks_that_report(tmp_path, monkeypatch):
    reported = []

    class Reporter(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            reported.append(dict(logs))

    monkeypatch.setattr("transformers.trainer.get_reporting_integration_callbacks", lambda _: [Reporter])
    trainer = trainer_for(CFE, tmp_path, 2, max_steps=6, logging_steps=3)
    trainer.train()
    for line in reported[:2]:
        assert line["mle"] + line["hinge"] == pytest.approx(line["loss"])
        assert 0 < line["open_share"] < 1 < line["fluency_nll"]
    assert not hasattr(trainer.model, LISTENER)


def test_the_log_follows_the_model_into_no_copy_and_does_not_outlive_the_patch(tmp_path):
    class Interrupter(transformers.TrainerCallback):
        def on_substep_end(self, *_, model, **__):
            assert b"LossParts" not in pickle.dumps(model)
            raise InterruptedError

    trainer = trainer_for(CFE, tmp_path, 2)
    trainer.add_callback(Interrupter)
    with pytest.raises(InterruptedError):
        trainer.train()
    assert b"cfe_core" not in pickle.dumps(cfe.hf.unpatch(trainer.model))


def test_label_smoothing_factor_with_scores_is_an_error(tmp_path):
    with pytest.raises(ValueError, match=r"move its label_smoothing_factor into patch\(label_smoothing"):
        trainer_for(CFE, tmp_path, label_smoothing_factor=0.1).train()


def test_label_smoothing_factor_without_scores_smooths_once_and_warns(tmp_path):
    with pytest.warns(UserWarning, match="training without labels") as caught:
        course = logged(trainer_for(MARIAN, tmp_path, label_smoothing_factor=runs.SMOOTHING, max_steps=3))
    assert sum("without labels" in str(warning.message) for warning in caught) == 1
    assert_follows(course, stock_course(MARIAN)[:3])


@pytest.mark.parametrize("generating", [False, True])
@pytest.mark.parametrize("job", [CFE, Job("t5", scored=True)], ids=["marian", "t5"])
def test_evaluation_gives_the_same_loss_and_stock_predictions_with_or_without_scores(
    job, generating, tmp_path
):
    options = {"predict_with_generate": generating, "generation_max_length": 8}
    plain = job._replace(scored=False)
    scored = job.examples(1)
    unscored = [{name: x[name] for name in ("input_ids", "labels")} for x in scored]
    trainer, parts = trainer_for(job, tmp_path, **options), job.stock_parts(job.stock(), scored)
    expected = trainer_for(plain, tmp_path, model=job.stock(), **options).predict(unscored).predictions
    for examples, loss in ((scored, sum(parts.values())), (unscored, parts["mle"])):
        result = trainer.predict(examples)
        assert result.metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-5)
        torch.testing.assert_close(result.predictions, expected)


class Hiding(torch.nn.Module):
    """A wrapper whose signature makes the Trainer drop the scores."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, labels, **ignored):
        return self.model(input_ids, attention_mask, labels=labels)


@pytest.mark.parametrize("how", ["a wrapper's signature", "a wrapper's call", "a collator", "never added"])
def test_scores_that_get_lost_are_an_error(how, tmp_path):
    model = CFE.patched()

    def forgetful(examples):
        return MARIAN.collator(model)([{name: x[name] for name in ("input_ids", "labels")} for x in examples])

    cfe.hf.require_scores(model) if how == "a collator" else None
    options = {
        "a wrapper's signature": {"model": Hiding(model)},
        "a wrapper's call": {"model": Hiding(model), "remove_unused_columns": False},
        "a collator": {"model": model, "collator": forgetful},
        "never added": {"model": model, "examples": MARIAN.examples()},
    }[how]
    trainer = trainer_for(CFE, tmp_path, max_steps=1, **options)
    with pytest.raises(ValueError, match="a batch came without teacher_nll"):
        trainer.train()
    cfe.hf.require_scores(model, False)
    assert "hinge" not in logged(trainer)[0]


def test_a_model_compiled_by_hand_hides_its_signature_which_is_an_error(tmp_path):
    model = torch.compile(CFE.patched(), backend="eager")
    with pytest.raises(ValueError, match="remove_unused_columns=False"):
        trainer_for(CFE, tmp_path, model=model).train()


def test_a_model_that_was_never_patched_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="not patched, and would ignore the teacher's scores"):
        trainer_for(CFE, tmp_path, model=CFE.stock()).train()
    with pytest.raises(ValueError, match="not patched, and would ignore the teacher's scores"):
        cfe.hf.require_scores(CFE.stock())


def test_scores_that_get_lost_are_an_error_where_a_model_trains_in_eval_mode_too():
    model = CFE.patched().eval()  # as Lightning leaves it
    loss = model(**CFE.collator(model)(MARIAN.examples(1))).loss
    with pytest.raises(ValueError, match="a batch came without teacher_nll"):
        loss.backward()


def test_the_trainer_does_not_drop_scores_that_a_causal_model_cannot_use(tmp_path):
    examples = [x | {"teacher_nll": [1.0] * len(x["labels"])} for x in LLAMA.examples(1)]
    with pytest.raises(ValueError, match="needs an encoder-decoder"):
        trainer_for(LLAMA, tmp_path, runs.BATCH, examples, max_steps=1).train()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.filterwarnings("ignore:Creating a tensor from a list")
def test_the_collator_keeps_each_score_at_its_label_and_the_end_token_where_it_also_pads(side):
    tokenizer = copy.deepcopy(runs.tokenizer())
    tokenizer.padding_side, tokenizer.pad_token = side, tokenizer.eos_token
    examples = [
        {"input_ids": [5, 2], "labels": labels, "teacher_nll": [x / 2 for x in labels], "groups": labels}
        for labels in ([7, 8, 9, 2], [6, 2])
    ]
    if side == "left":  # as a data set in torch's format gives them
        examples = [{name: torch.tensor(x) for name, x in example.items()} for example in examples]
    batch = cfe.hf.CFECollator(tokenizer, CFE.patched(), pad_to_multiple_of=3)(examples)
    counted = batch["labels"] != -100
    assert batch["labels"][counted].tolist() == batch["groups"][counted].tolist() == [7, 8, 9, 2, 6, 2]
    assert torch.equal(batch["teacher_nll"], torch.where(counted, batch["labels"] / 2, torch.inf))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [5]}, r"each of an example's 1 labels; got \d+"),
        ({"groups": None}, "groups must .* got none"),
    ],
)
def test_the_collator_refuses_scores_that_do_not_fit(change, message):
    first, second, *_ = CFE.examples(1)
    with pytest.raises(ValueError, match=message):
        cfe.hf.CFECollator(runs.tokenizer(), CFE.patched())([first, second | change])
    with pytest.raises(ValueError, match="needs an encoder-decoder"):
        cfe.hf.CFECollator(runs.tokenizer(), LLAMA.patched())
