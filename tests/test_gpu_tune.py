"""Time on a GPU is short, so the tuner is rehearsed here."""

import json
import math
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from bench import gpu_tune, tuning_cases
from bench.workers import OUT_OF_TIME, Failure, Workers
from cfe_kernels.triton import tiles

PRESENT = tiles.TILES[80]


def test_a_rehearsal_times_every_sweep_and_prints_a_row_for_the_table_last(tmp_path):
    command = [
        "make",
        "-s",
        "gpu-tune",
        f"PYTHON={sys.executable}",
        f"OUT={tmp_path}",
        "ARGS=--rehearse --jobs=1",
    ]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, encoding="utf-8", check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    (row,) = eval("{" + result.stdout.rpartition("tiles.py:")[2] + "}", vars(tiles)).values()
    sweeps = json.loads((tmp_path / "gpu-tune.json").read_text())["sweeps"]
    assert list(sweeps) == list(gpu_tune.SWEEPS)
    for sweep in sweeps.values():
        assert len(sweep["candidates"]) == 2
        assert all(isinstance(x, float) for x in sweep["candidates"][0]["microseconds"])
    assert {field for sweep in sweeps.values() for field in sweep["choice"]} == {*row._fields} - {"measured"}
    assert row.norm_elements == sweeps["norm"]["choice"]["norm_elements"]
    assert list(row.attention[256][1]) == sweeps["attention-256-backward"]["choice"]["attention"]["256"][1]
    assert not row.measured


def test_the_fastest_wins_unless_by_noise_or_on_some_cases_only():
    present, other = {"row_warps": 8}, {"row_warps": 4}
    decide = gpu_tune.fastest(present, [other, present], [], 0, tiny=False).decide
    assert decide([[10, 100], [8, 105]]) == other
    assert decide([[10, 100], [9.9, 99]]) == present
    assert decide([[10, 100], [1, math.inf]]) == present
    assert decide([[math.inf], [math.inf]]) is None


def test_a_threshold_is_the_last_size_at_which_the_first_way_is_faster():
    decide = gpu_tune.crossing("field", {}, {}, dict.fromkeys([64, 128, 256]), 0).decide
    assert decide([[1, 4, 16], [3, 5, 9]]) == {"field": 128}
    assert decide([[4, 6, 16], [3, 5, 9]]) == {"field": 32}
    assert decide([[1, 1, 1], [3, 5, 9]]) == {"field": 256}
    assert decide([[1, 4, 16], [math.inf] * 3]) is None


def test_a_check_runs_the_candidate_and_refuses_a_wrong_result(monkeypatch):
    def case(setting):
        broken = setting.dtype != torch.float64 and tiles.for_card(torch.device("cpu")).row_warps == 1
        return lambda: [setting.random(9) * (1.1 if broken else 1)]

    monkeypatch.setattr(tuning_cases, "_prepare", lambda: None)
    assert tuning_cases.check(PRESENT, case, 1) == 0
    with pytest.raises(ArithmeticError, match="wrong"):
        tuning_cases.check(PRESENT._replace(row_warps=1), case, 1)


def test_only_candidates_that_pass_their_check_are_timed():
    class Checked:
        def map(self, calls, at_once, *_):
            if calls[0].func is tuning_cases.check:
                return [Failure("wrong") if call.args[0].row_warps == 1 else 0.0 for call in calls]
            assert at_once == 1
            return [float(call.args[0].row_warps) for call in calls]

    sweep = gpu_tune.fastest({"row_warps": 1}, [{"row_warps": 2}], [None], 0, tiny=False)
    results = gpu_tune.measure(sweep, PRESENT, Checked(), Checked(), 16, 10, tiny=False)
    assert results == [[Failure("wrong")], [2.0]]


def test_workers_go_on_past_an_error_a_crash_and_a_hang():
    workers = Workers()
    try:
        calls = [partial(int, "x"), partial(os._exit, 1), partial(abs, -3)]
        error, crash, result = workers.map(calls, 1, math.inf, math.inf)
        assert (error.reason[:10], crash, result) == ("ValueError", Failure("its process died"), 3)
        calls = [partial(time.sleep, 99), partial(abs, -3)]
        results = workers.map(calls, 1, time.monotonic() + 0.2, 0.3)
        assert results == [Failure("took over 0.3 seconds"), Failure(OUT_OF_TIME)]
    finally:
        workers.close()
