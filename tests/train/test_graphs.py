"""The step as a GPU runs it: no value read on the host, one shape, few launches, and replayed as a graph."""

import copy
import dataclasses
import gc
import weakref

import numpy as np
import pytest
import torch
from transformers import LlamaForCausalLM

from cfe_core.data.batches import Batches
from cfe_core.data.scores import Scores
from cfe_core.data.store import Sentences
from cfe_core.demo.comparison import padded, stock_step
from cfe_core.hf import patch
from cfe_core.train import Recipe, graphs
from cfe_core.train import step as step_module
from cfe_core.train.causal_models import llama_config
from cfe_core.train.graphs import loaded_ahead, signature
from cfe_core.train.models import transformer
from cfe_core.train.step import Step, can_replay
from tests.hf.test_patch import VOCABULARY, build, each_family
from tests.launches import Launches, counting_triton, pretend_cuda
from tests.oracle import DEVICE, INTERPRETED, KERNELS

CPU = torch.device("cpu")
EAGER = Recipe("cfe", precision="bfloat16", clip_norm=1.0, weight_decay=0.1, cuda_graph=False)
DROPOUT = {"dropout": 0.1, "attention_dropout": 0.1, "activation_dropout": 0.1}
counted = pytest.mark.skipif(INTERPRETED or DEVICE.type == "cuda", reason="counts launches on the CPU")


def corpus(pairs, batch_tokens, lengths=(1, 20), grouped=False):
    generator = np.random.default_rng(0)
    source, target = (
        Sentences(generator.integers(3, VOCABULARY, x.sum()), np.cumsum([0, *x]))
        for x in generator.integers(*lengths, (2, pairs))
    )
    nll = generator.choice(np.float32([0.5, 200]), len(target.tokens))
    return Batches(source, target, batch_tokens, 2, Scores("teacher", nll, nll < 1 if grouped else None))


def watch(monkeypatch, step, data, pairs, number=1):
    """The launches of a step on the Triton back end, after its batches have been loaded."""
    launches = Launches()
    with counting_triton(monkeypatch, launches), monkeypatch.context() as patches:
        batches = [data.load(x, CPU) for x in pairs]
        for name in ("tolist", "numpy", "cpu"):  # on the CPU these dispatch nothing
            patches.setattr(torch.Tensor, name, lambda x, name=name: pytest.fail(f"the step called {name}"))
        with launches:
            step(batches, sum(map(data.labels_in, pairs)), number)
    return launches


@counted
@each_family
@pytest.mark.parametrize("grouped", [False, True])
def test_a_step_reads_no_value_on_the_host_and_launches_the_same_work_for_every_batch(
    monkeypatch, family, grouped
):
    step, data = Step(patch(build(family, **DROPOUT).float()), EAGER), corpus(70, 128, grouped=grouped)
    epoch = data.epoch((1, 0))
    steps = [watch(monkeypatch, step, data, epoch[n : n + 2], n + 1) for n in (0, 2, len(epoch) - 2)]
    assert len({len(pairs) for pairs in epoch}) > 2
    assert steps[0].counts["_attend_backward"] == 2 * 6
    for launches in steps:
        assert launches.waits == []
        assert launches.shapes == steps[0].shapes


@counted
@pytest.mark.parametrize("objective", ["ss", "cass", "tfn"])
def test_neither_does_a_baseline(monkeypatch, objective):
    recipe = dataclasses.replace(EAGER, objective=objective)
    step = Step(patch(build("marian", **DROPOUT).float()), recipe)
    data = dataclasses.replace(corpus(70, 128), scores=None)
    first, second = (watch(monkeypatch, step, data, [x], n) for n, x in enumerate(data.epoch((1, 0))[:2], 1))
    assert first.waits == second.waits == []
    assert first.shapes == second.shapes


@counted
def test_the_watch_sees_the_portable_back_end_wait():
    step, data = Step(patch(build("marian").float()), EAGER), corpus(10, 128)
    batch = data.load(np.arange(10), CPU)
    with Launches() as launches:
        step([batch], 50, 1)
    assert torch.ops.aten.nonzero.default in launches.waits


@counted
def test_a_step_of_six_layers_launches_under_two_fifths_of_the_stock_operations(monkeypatch):
    recipe = dataclasses.replace(EAGER, width=32, heads=2, feed_forward=32, clip_norm=0.0, weight_decay=0.0)
    model = transformer(recipe, VOCABULARY, pad_token_id=1, eos_token_id=2, decoder_start_token_id=2)
    data = corpus(40, 3584)
    pairs = data.epoch()[0]
    stock = stock_step(model, recipe, padded(data, pairs, model))
    stock()
    # A GPU's dropout is one operation each way, where the CPU's is three forward.
    monkeypatch.setattr(
        torch.nn.functional, "dropout", lambda x, p, training: torch.native_dropout(x, p, True)[0] if p else x
    )
    with Launches() as theirs:
        stock()
    ours = watch(monkeypatch, Step(patch(model, label_smoothing=0.1), recipe), data, [pairs])
    print(f"ours: {ours.counts.total()} {ours.counts}\nstock: {theirs.counts.total()} {theirs.counts}")
    assert 2.5 * ours.counts.total() < theirs.counts.total()
    assert ours.counts["_attend"] == ours.counts["_attend_backward"] == 18
    assert ours.counts["_forward"] == ours.counts["_backward"] == 30


@counted
def test_an_epoch_of_long_tailed_lengths_needs_a_graph_for_each_doubling_of_the_longest(monkeypatch):
    lengths = np.random.default_rng(0).lognormal(3.2, 0.7, 20_000).astype(int).clip(1, 500)
    side = Sentences(np.zeros(lengths.sum(), np.int32), np.cumsum([0, *lengths]))
    data = Batches(side, side, 3584, 2)
    with counting_triton(monkeypatch, Launches()):
        shapes = {signature(data.load(pairs, CPU)) for pairs in data.epoch((1, 0))}
    assert len(shapes) == 3  # up to 128, 256 and 500 tokens


@pytest.mark.parametrize("family", ["marian", "m2m_100"])
def test_replayed_steps_equal_plain_ones(monkeypatch, family):
    if DEVICE.type != "cuda":
        pretend_cuda(monkeypatch)
        monkeypatch.setattr(step_module, "can_replay", lambda _: True)
    if INTERPRETED:
        data = corpus(24, 24, (1, 12))
    else:  # the portable layout has one shape only if the lengths are equal
        data = corpus(240, 128) if KERNELS.has_static_layout() else corpus(48, 20, (5, 6))
    model, results = patch(build(family, encoder_layers=1, decoder_layers=1, **DROPOUT).float()), []
    epoch = data.epoch((1, 0))
    for graph in (False, True):
        torch.manual_seed(1)
        recipe = dataclasses.replace(
            EAGER, precision="float32" if DEVICE == CPU else "auto", cuda_graph=graph
        )
        step, totals = Step(copy.deepcopy(model), dataclasses.replace(recipe, warmup_steps=4)), []
        for number, pairs in enumerate((epoch[:2], epoch[2:3], epoch[3:6], epoch[-2:]), start=1):
            totals.append(
                step((data.load(x, DEVICE) for x in pairs), sum(map(data.labels_in, pairs)), number)
            )
        results.append((totals, step.model.state_dict(), step.optimizer.state))
    assert len(step.graphs._known) == 3 and all(step.graphs._known.values())
    torch.testing.assert_close(*results, **({"rtol": 0, "atol": 0} if DEVICE == CPU else {}))


@counted
def test_each_signature_warms_up_on_the_stream_that_captures_it_and_never_beside_other_graphs(monkeypatch):
    log, x = pretend_cuda(monkeypatch), torch.ones(2)
    monkeypatch.setattr(graphs, "_MOST_GRAPHS", 2)
    runner = graphs.Graphs(CPU)

    def events(factor):
        log.clear()
        assert runner.run(torch.mul, x.add_(1), factor).equal(x * factor)
        return log

    warm_up = ["host waits for main", "side waits for main", "on side", "off side", "main waits for side"]
    assert events(2) == warm_up
    assert events(2) == ["capture on side in pool 1"]
    assert events(2) == []
    assert events(3) == warm_up
    assert events(2) == ["capture on side in pool 2"]
    assert events(3) == ["capture on side in pool 2"]
    assert events(4) == warm_up
    assert events(5) == events(2) == []


@counted
def test_a_graph_that_only_a_cycle_holds_is_destroyed_before_a_capture_and_not_within_it(monkeypatch):
    log, runner = pretend_cuda(monkeypatch), graphs.Graphs(CPU)

    def work(x):
        if log[-1].startswith("capture"):
            gc.collect()  # as any allocation may
        return x + 1

    runner.run(work, torch.ones(2))
    old = torch.cuda.CUDAGraph()
    old.cycle = old
    weakref.finalize(old, log.append, "destroyed")
    del old
    runner.run(work, torch.ones(2))
    assert log[-2:] == ["destroyed", "capture on side in pool 1"]


@counted
def test_layer_drop_a_causal_model_and_the_portable_back_end_turn_the_graph_off(monkeypatch):
    with counting_triton(monkeypatch, Launches()):
        assert can_replay(build("bart").float())
        assert not can_replay(build("bart", decoder_layerdrop=0.1).float())
        assert not can_replay(build("bart").double())
        assert not can_replay(
            LlamaForCausalLM(llama_config(Recipe(width=8, heads=2, layers=1, dropout=0), 9))
        )


@counted
def test_a_batch_is_copied_on_a_stream_that_never_waits_for_the_step(monkeypatch):
    log = pretend_cuda(monkeypatch)
    monkeypatch.setattr(graphs, "_copy_stream", torch.cuda.Stream)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda _, stream: log.append(f"kept for {stream.name}")
    )
    for _ in loaded_ahead((log.append("copy") or [torch.ones(1)] for _ in range(2)), torch.device("cuda")):
        log.append("step")
    assert log[:12] == ["on side", "copy", "off side", "main waits for side", "kept for main", "step"] * 2


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("graph", [False, True])
def test_a_step_never_waits_for_the_gpu(graph):
    step, data = Step(patch(build("m2m_100", **DROPOUT)), Recipe("cfe", cuda_graph=graph)), corpus(70, 128)
    try:
        for number, pairs in enumerate(data.epoch(), start=1):
            torch.cuda.set_sync_debug_mode("error" if number > 2 else "default")  # a capture waits
            loss = step((data.load(x, DEVICE) for x in [pairs]), data.labels_in(pairs), number)["loss"]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
