"""In Lightning, Accelerate and a plain loop, a patched model follows the stock model on the merged batch."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.trainers import runs
from tests.trainers.runs import BATCH, KERNELS, RATE, Job, assert_follows, stock_course

pytestmark = runs.on_the_cpu
CFE = Job("marian", scored=True)


def halves(job, model):
    return DataLoader(job.examples(), BATCH // 2, collate_fn=job.collator(model))


def labels_in(*batches):
    return sum((batch["labels"] != -100).sum() for batch in batches)


@pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec)")
@pytest.mark.parametrize("job", [CFE, Job("llama")], ids=["cfe", "llama"])
def test_lightning_with_accumulation(job, calls, tmp_path):
    lightning, course = pytest.importorskip("lightning"), []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.patched()

        def training_step(self, batch, index):
            # Lightning averages the accumulated losses, so each is over the mean count of their labels.
            output = self.model(**batch, num_items_in_batch=labels_in(*batches[index & ~1 :][:2]) / 2)
            self.log_dict(dict(output))
            course.append(output.loss.item() / 2)
            return output.loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    module = Module()
    batches = list(halves(job, module.model))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=1, accumulate_grad_batches=2, default_root_dir=tmp_path, **quiet)
    trainer.fit(module, DataLoader(batches, None))
    assert_follows([{"loss": x} for x in torch.tensor(course).view(-1, 2).sum(1)], stock_course(job))
    assert calls.keys() == KERNELS[job.family]
    assert ("hinge" in trainer.callback_metrics) == job.scored
    saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)["state_dict"]
    job.stock().load_state_dict({name.removeprefix("model."): x for name, x in saved.items()})


def test_accelerate_with_accumulation_and_lora(calls):
    accelerate, job, course = pytest.importorskip("accelerate"), Job("llama", lora=True), []
    accelerator, model = accelerate.Accelerator(cpu=True), job.patched()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    model, optimizer, loader = accelerator.prepare(model, optimizer, halves(job, model))
    for step in zip(*[iter(loader)] * 2, strict=True):
        losses = [model(**batch, num_items_in_batch=labels_in(*step)).loss for batch in step]
        for loss in losses:
            accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        course.append({"loss": sum(losses).item()})
    assert_follows(course, stock_course(job))
    assert calls.keys() == KERNELS["llama"]


@pytest.mark.parametrize("job", [CFE, Job("llama")], ids=["cfe", "llama"])
def test_float16_with_a_loss_scaler(job, calls):
    model, course = job.patched(), []
    optimizer, scaler = torch.optim.SGD(model.parameters(), RATE), torch.amp.GradScaler("cpu", 2.0**12)

    def step(batch):
        with torch.autocast("cpu", torch.float16):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return {"loss": loss.item()}

    batches = list(DataLoader(job.examples(), BATCH, collate_fn=job.collator(model)))
    scaler.scale(torch.ones(()))  # which makes its scale
    scaler.update(2.0**40)
    step(batches[0])  # an overflow must reach the scaler, which skips the step
    assert scaler.get_scale() == 2.0**39
    scaler.update(2.0**12)
    course = [step(batch) for batch in batches]
    runs.assert_is_as_close_as_stock(course, job, torch.float16)
    assert calls.keys() == KERNELS[job.family]
