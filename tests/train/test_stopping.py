"""Signals, the time limit, other processes, bad numbers and too little memory."""

import math
import re
import signal
import threading
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cfe_core.cli import main
from cfe_core.data.batches import Batches
from cfe_core.data.store import Sentences
from cfe_core.train import Recipe, Stopped, log, stopping, train
from cfe_core.train.feeds import Epochs
from cfe_core.train.run import Run
from cfe_core.train.step import Step
from tests.train.toy_runs import RECIPE, SMALL, all_of, assert_same_runs, log_of, names_in, on_the_cpu


@pytest.fixture
def run(corpus, tmp_path):
    def run(name="run", **changes):
        return train(replace(RECIPE, **changes), corpus / "train", tmp_path / name, valid=corpus / "valid")

    return run


@pytest.fixture
def before(monkeypatch):
    """What is to happen before the step of each number, once. It is given the step."""
    events, plain = {}, Step.__call__

    def call(step, batches, tokens, number):
        events.pop(number, id)(step)
        return plain(step, batches, tokens, number)

    monkeypatch.setattr(Step, "__call__", call)
    return events


@pytest.fixture(autouse=True)
def _signals_as_in_a_terminal():
    """A shell may have started the tests with some ignored."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    inherited = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in inherited.items():
        signal.signal(number, handler)


def sending(*numbers):
    return lambda _: [signal.raise_signal(number) for number in numbers]


def stop_of(work, **changes):
    with pytest.raises(Stopped) as stop:
        work(**changes)
    return stop.value.code, stop.value.position.step


@on_the_cpu
@pytest.mark.parametrize("objective", get_args(Recipe.__annotations__["objective"]))
def test_stops_between_log_lines_change_neither_the_run_nor_its_log(run, before, tmp_path, objective):
    recipe = {"objective": objective, "max_steps": 5, "log_every": 4, "valid_every": 9, "horizon": 5}
    unbroken = run("unbroken", **recipe)
    before |= {2: sending(signal.SIGINT), 4: sending(signal.SIGTERM, signal.SIGTERM)}
    assert stop_of(run, **recipe) == (130, 2)
    assert stop_of(run, **recipe, max_minutes=1e-9) == (75, 3)
    assert stop_of(run, **recipe) == (143, 4)
    assert run(**recipe, max_minutes=1e-9) == unbroken
    assert [line["step"] for line in log_of(tmp_path / "run")] == [1, 4, 5]
    assert_same_runs(tmp_path / "run", all_of(tmp_path / "unbroken"))


def test_which_signals_stop_a_run_and_when(run, before, monkeypatch, tmp_path):
    handlers = [signal.getsignal(x) for x in signal.valid_signals()]
    before |= {1: sending(signal.SIGHUP), 2: sending(signal.SIGINT, signal.SIGINT)}
    assert stop_of(run) == (129, 1)
    with pytest.raises(KeyboardInterrupt):
        run()
    assert handlers == [signal.getsignal(x) for x in signal.valid_signals()]

    save = Run.save
    monkeypatch.setattr(Run, "save", lambda *x: (signal.raise_signal(signal.SIGINT), save(*x)))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as nohup does
    before[2] = sending(signal.SIGHUP)
    assert stop_of(run, save_every=3) == (130, 3)
    assert stop_of(run, max_steps=4) == (130, 4)  # or whoever called would go on to the next run


def test_a_run_saves_every_ten_minutes_unless_saves_are_slow(run, before, monkeypatch):
    now, saved, save = 0, [], Run.save

    def pass_minutes(minutes):
        nonlocal now
        now += 60 * minutes

    def slowly(self, *arguments):
        saved.append(self.position.step)
        pass_minutes(len(saved) == 2)
        save(self, *arguments)

    monkeypatch.setattr(stopping, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(Run, "save", slowly)
    before |= dict.fromkeys(range(99), lambda _: pass_minutes(6))
    assert stop_of(run, max_steps=99, valid_every=99, max_minutes=50) == (75, 9)
    assert saved == [2, 4, 8, 9]


def test_a_run_that_has_ended_changes_no_file(run, tmp_path):
    def stamps():
        return {x: (x.stat().st_ino, x.stat().st_mtime_ns) for x in (tmp_path / "run").rglob("*")}

    end, written = run(max_steps=2, keep_checkpoints=2), stamps()
    assert end == run(max_steps=2, keep_checkpoints=2, max_minutes=5) == run(max_steps=1)
    assert stamps() == written


def test_half_a_line_in_the_log_of_a_copied_run_is_dropped(run, tmp_path):
    run(max_steps=2)
    file = tmp_path / "run/log.jsonl"
    file.write_bytes(file.read_bytes()[:-9])
    run(max_steps=3)
    assert [line["step"] for line in log_of(tmp_path / "run")] == [1, 3]


@on_the_cpu
def test_resumed_weights_are_aligned_as_new_ones_are(run, before):
    run(max_steps=1)
    offsets = set()
    before[2] = lambda step: offsets.update(x.data_ptr() % 64 for x in step.model.state_dict().values())
    run(max_steps=2)
    assert offsets == {0}


def test_a_second_process_is_kept_out_and_a_thread_may_train(run, before, tmp_path):
    def intrude(_):
        with pytest.raises(ValueError, match="another process is working on"):
            run()

    (tmp_path / "run/lost+found").mkdir(parents=True)
    before[2], ends = intrude, []
    thread = threading.Thread(target=lambda: ends.append(run(max_steps=2).step))
    thread.start()
    thread.join()
    assert (ends, before, names_in(tmp_path)) == ([2], {}, ["run"])


@pytest.mark.parametrize("name", ["loss", "grad_norm", "valid_loss", "largest weight or moment"])
def test_nothing_that_is_not_finite_is_saved(run, before, monkeypatch, tmp_path, name):
    def spoil(step):
        bias = "model.encoder.layers.0.fc1.bias"
        if name == "loss":
            step.weights.working.final_logits_bias[0, 5] = math.nan
        elif name == "grad_norm":
            step.weights.working.get_parameter(bias).register_hook(lambda x: x * math.inf)
        elif name == "valid_loss":
            monkeypatch.setattr(Step, "measure", lambda *_: {"loss": math.nan, "hits": 0})
        else:  # the weight then stands still, and the loss shows nothing
            step.optimizer.state[f"{bias}.exp_avg_sq"][0] = math.inf

    recipe = {
        "save_every": 1,
        "valid_every": 4 - (name == "valid_loss"),
        "log_every": 99,
        "cuda_graph": False,
    }
    stop_of(run, **recipe, max_minutes=1e-9)
    stop_of(run, **recipe, max_minutes=1e-9)
    before[3], saved = spoil, all_of(tmp_path / "run")
    with pytest.raises(ValueError, match=f"the {name} was not finite by step 3, .* --init .*last"):
        run(**recipe)
    assert_same_runs(tmp_path / "run", saved)


def exhaust_a_gpu(_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    "exhaust", [lambda _: torch.empty(1 << 58), lambda _: np.empty(1 << 58), exhaust_a_gpu]
)
def test_the_advice_on_memory_can_be_followed_by_a_run_that_has_begun(
    corpus, before, tmp_path, capsys, exhaust
):
    def cfe(*more):
        settings = [f"--set={key}={value}" for key, value in (SMALL | {"batch_tokens": 401}).items()]
        with pytest.raises(SystemExit) as stop:
            main(["train", "tiny", f"--data={corpus / 'train'}", f"--out={tmp_path}", *settings, *more])
        return stop.value.code, capsys.readouterr().err.splitlines()[-1]

    assert cfe("--max-minutes=1e-9") == (
        75,
        f"{tmp_path} was stopped by its time limit and is saved at step 1: the same command resumes it",
    )
    before[2] = exhaust
    status, error = cfe()
    advice = "--set batch_tokens=200 --set accumulate=2, or --set activation_checkpointing=true"
    assert (status, error) == (1, f"error: out of memory: run the same command with {advice}")
    assert "(batch_tokens × accumulate was 401, is 200)" in cfe("--set=batch_tokens=200")[1]
    assert cfe("--max-steps=2", *re.sub(", or", "", advice).split())[0] == 0
    assert cfe("--max-steps=3")[0] == 0
    assert [line["step"] for line in log_of(tmp_path)] == [1, 2, 3]


def test_a_model_that_does_not_fit_and_another_error(run, before):
    with pytest.raises(OSError, match=r"out of memory: .* lower width"):
        run(feed_forward=1 << 50)
    before[1] = lambda _: torch.ones(2) @ torch.ones(3)
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        run()


@given(st.lists(st.tuples(st.integers(1, 200), st.integers(1, 4)), min_size=1, max_size=5))
def test_an_epoch_reads_each_pair_once_however_often_its_batches_change_size(sizes):
    lengths = np.random.default_rng(0).integers(1, 30, 50)
    side = Sentences(np.zeros(lengths.sum(), np.int32), np.cumsum([0, *lengths]))
    feeds = [Epochs(Batches(side, side, tokens, 2), Recipe(accumulate=count)) for tokens, count in sizes]
    read, done, steps = [], 0, 0
    while done or not steps:
        batches, done = feeds[steps % len(feeds)].take(3, done)
        assert all(map(len, batches))
        read, steps = read + np.concatenate(batches).tolist(), steps + 1
    assert read == np.random.default_rng((1, 3)).permutation(50).tolist()


def test_tensorboard_shows_the_log_once_also_after_a_crash(run, before, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run(max_steps=2, valid_every=9)
    before[5] = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run(valid_every=9, tensorboard=True)
    run(valid_every=9, tensorboard=True)
    board, lines = (
        events.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload(),
        log_of(tmp_path / "run"),
    )
    for name, steps in {"loss": [1, 2, 3, 4, 5, 6], "valid_loss": [2, 6]}.items():
        assert [x.step for x in board.Scalars(name)] == steps
        assert [x.value for x in board.Scalars(name)] == pytest.approx([lines[n - 1][name] for n in steps])


def test_a_missing_tensorboard_is_named_before_training(run, monkeypatch, tmp_path):
    monkeypatch.setattr(log, "find_spec", lambda _: None)
    with pytest.raises(ValueError, match="pip install tensorboard"):
        run(tensorboard=True)
    assert names_in(tmp_path) == []
