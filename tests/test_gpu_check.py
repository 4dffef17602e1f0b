"""Time on a GPU is short, so the script and the benchmarks are rehearsed here."""

import json
import subprocess
import sys
from pathlib import Path


def test_a_rehearsal_reports_every_part(tmp_path):
    script = Path(__file__).parents[1] / "bench" / "gpu_check.py"
    parts = [f"--part={name}" for name in ("norm", "step-speed", "loss-speed")]
    command = [sys.executable, script, "--out", tmp_path, "--rehearse", *parts]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", check=False)
    assert result.returncode == 0, (tmp_path / "gpu-check.log").read_text()
    assert [line.split()[:2] for line in result.stdout.splitlines()[-3:]] == [
        [name, "ok"] for name in ("norm", "step-speed", "loss-speed")
    ]
    assert "cfe_loss[groups]" in result.stdout
    steps = json.loads((tmp_path / "step-speed.json").read_text())["benchmarks"]
    assert {"ours", "stock", "floor", "patched model in a plain loop"} <= steps[0]["extra_info"]["ms"].keys()
