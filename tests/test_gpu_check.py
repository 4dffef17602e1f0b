"""Time on a GPU is short, so the script and the benchmarks are rehearsed here."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from bench import assembly, gpu_check
from bench.lengths import fitted
from bench.result_file import cases_of
from bench.test_step import corpus
from cfe_core.demo.comparison import padded, stock_loss
from cfe_core.train.models import transformer
from cfe_core.train.recipe import Recipe


def test_a_rehearsal_reports_every_part(tmp_path):
    script = Path(__file__).parents[1] / "bench" / "gpu_check.py"
    names = ("norm", "step-speed", "attention-speed", "loss-speed", "e3-speed", "train-speed")
    parts = [f"--part={name}" for name in names]
    command = [sys.executable, script, "--out", tmp_path, "--rehearse", *parts]
    # pytest-benchmark times nothing in what it takes for one of xdist's workers.
    alone = {name: x for name, x in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    result = subprocess.run(
        command, cwd=tmp_path, env=alone, capture_output=True, encoding="utf-8", check=False
    )
    assert result.returncode == 0, (tmp_path / "gpu-check.log").read_text()
    assert [line.split()[:2] for line in result.stdout.splitlines()[-6:]] == [[name, "ok"] for name in names]
    assert "SDPA bucketed by 8" in result.stdout
    assert "cfe_loss[groups-" in result.stdout
    written = (tmp_path / "step-speed.json").read_text(encoding="utf-8")
    step = next(iter(cases_of(json.loads(written)).values()))
    assert {"ours", "stock", "floor", "patched model in a plain loop"} <= step["figures"]["ms"].keys()
    assert step["figures"]["MiB"]["ours"] > 0
    assert step["skipped"]["compiled assembly: padded"] == "left out of this run"
    assert step["run"]["mode"] == "tiny"
    assert "/" not in written


def test_a_part_that_runs_out_of_time_reports_its_failures_even_in_a_background_job(tmp_path, monkeypatch):
    os.mkfifo(begun := tmp_path / "begun")
    (tmp_path / "test_late.py").write_text(
        "import time\n"
        "def test_wrong(): assert 1 == 2\n"
        f"def test_endless(): open({str(begun)!r}, 'w').close(); time.sleep(999)\n"
    )
    monkeypatch.setattr(gpu_check, "GRACE_SECONDS", 60)
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        job = gpu_check.Job([str(tmp_path)], 0, "cpu", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    finally:
        signal.signal(signal.SIGINT, before)
    begun.read_text()
    verdict, output = job.finish()
    assert verdict == "OUT OF TIME"
    assert "assert 1 == 2" in output


def test_a_part_that_is_asked_for_is_not_cut_at_its_share_of_a_whole_run(tmp_path, monkeypatch):
    job = mock.Mock(**{"return_value.finish.return_value": ("ok", "")})
    monkeypatch.setattr(gpu_check, "Job", job)
    monkeypatch.setattr(gpu_check, "time", mock.Mock(monotonic=lambda: 0))

    def seconds(*parts):
        job.reset_mock()
        monkeypatch.setattr(sys, "argv", ["gpu_check.py", f"--out={tmp_path}", "--rehearse", *parts])
        gpu_check.main()
        return [call.args[1] for call in job.call_args_list]

    assert max(seconds()[:-1]) < 4 * 60
    assert [7 * 60 < x < 8 * 60 for x in seconds("--part=norm", "--part=step-speed")] == [True, True]


@pytest.mark.parametrize("variant", assembly.ON_A_CPU)
def test_an_assembly_has_the_stock_gradients(monkeypatch, variant):
    monkeypatch.setattr(assembly, "compiled", lambda function: function)
    torch.manual_seed(0)
    recipe = Recipe(width=32, layers=2, feed_forward=32, positions=128, dropout=0.0, precision="float32")
    model = transformer(recipe, 100, pad_token_id=1, eos_token_id=2, decoder_start_token_id=2)
    batch = padded(corpus(fitted(9)[:2], 1000, 100), np.arange(9), model)
    expected = stock_loss(model, recipe, **batch)
    expected.backward()
    gradients = []
    monkeypatch.setattr(
        torch.optim.AdamW,
        "step",
        lambda self: gradients.extend(x.grad for x in self.param_groups[0]["params"]),
    )
    torch.testing.assert_close(assembly.step(model, recipe, batch, **assembly.ON_A_CPU[variant])(), expected)
    torch.testing.assert_close(gradients, [x.grad for x in model.parameters() if x.requires_grad])
