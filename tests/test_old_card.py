"""What the owner of a 1080 Ti meets first."""

import os
import subprocess
import types
from pathlib import Path

import pytest
import torch

from cfe_core.cli.info import info
from cfe_core.devices import default_device
from cfe_kernels import _best_for, cards, compiled
from tests.kernels.toolchain import needs


@pytest.mark.parametrize(
    ("capability", "old"), [("6.1", True), ("7.0", True), ("7.5", False), ("12.0", False)]
)
def test_make_installs_a_torch_that_supports_the_card(tmp_path, capability, old):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {capability}\n")
    tool.chmod(0o755)
    commands = subprocess.check_output(
        [needs("make"), "--dry-run", "--always-make", "demo", "MAKE=true"],
        cwd=Path(__file__).parents[1],
        env={"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"},
        text=True,
    )
    before_the_package = commands.partition("--editable")[0]
    assert ("/cu126 torch" in before_the_package, "cuda-12" in before_the_package) == (old, old)


@pytest.fixture
def a_1080_ti(monkeypatch):
    card = types.SimpleNamespace(total_memory=11 << 30, multi_processor_count=28)
    answers = {"is_available": True, "current_device": 0, "get_device_capability": (6, 1)}
    answers |= {"get_device_name": "NVIDIA GeForce GTX 1080 Ti", "get_device_properties": card}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.delenv("CFE_BACKEND", raising=False)
    yield
    _best_for.cache_clear()
    cards.profile.cache_clear()


def test_a_torch_without_code_for_the_card_is_named(a_1080_ti, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    with pytest.raises(ValueError, match="no code for the NVIDIA GeForce GTX 1080 Ti: install a cu126 build"):
        default_device()


def test_info_shows_the_back_end_and_the_profile(a_1080_ti, monkeypatch, capsys):
    built = types.SimpleNamespace(OLDEST_ARCHITECTURE=61, CUDA_VERSION=12090)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_50", "sm_60", "sm_90"])
    monkeypatch.setattr(compiled, "module", lambda: built)
    info()
    rows = {line[:14].strip(): line[14:] for line in capsys.readouterr().out.splitlines()}
    assert rows["back end"].startswith("cuda, since") and rows["precision"] == "float32"
    assert rows["profile"].startswith("the GTX 1080 Ti's: 896 MiB")
    assert rows["CUDA kernels"] == "built with CUDA 12.9, for sm_61 and newer"
