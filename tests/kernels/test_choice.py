import importlib.util
import types
import warnings

import pytest
import torch

import cfe_kernels
from cfe_kernels import cards, compiled, portable, workspace

GPU = torch.device("cuda", 0)


@pytest.fixture
def pretend(monkeypatch):
    """A card, the oldest architecture that the CUDA kernels were built for, if any, and Triton or none."""

    def card(architecture, built_for, triton=True):
        module = built_for and types.SimpleNamespace(OLDEST_ARCHITECTURE=built_for)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(architecture, 10))
        monkeypatch.setattr(compiled, "module", lambda: module)
        monkeypatch.setattr(importlib.util, "find_spec", lambda _: triton or None)

    monkeypatch.delenv("CFE_BACKEND", raising=False)
    yield card
    cfe_kernels._best_for.cache_clear()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("card", "name", "reason"),
    [
        ((61, 61), "cuda", "this card is sm_61"),
        ((75, 75), "cuda", "this card is sm_75"),
        ((80, 61), "triton", "sm_80"),
        ((90, None), "triton", "sm_90"),
        ((80, 61, False), "cuda", "Triton is not installed"),
    ],
)
def test_the_card_chooses_the_back_end(pretend, card, name, reason):
    pretend(*card)
    assert cfe_kernels.choose(GPU).name == name
    assert reason in cfe_kernels.choose(GPU).reason
    assert cfe_kernels.choose(GPU, torch.float64).name == "portable"


@pytest.mark.parametrize(("built_for", "lack"), [(None, "were not built"), (75, "built for sm_75 and newer")])
def test_a_1080_ti_without_its_kernels_says_once_how_to_get_them(pretend, built_for, lack):
    pretend(61, built_for)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert [cfe_kernels.choose(GPU).name for _ in range(2)] == ["portable"] * 2
    (message,) = (str(x.message) for x in said)
    assert lack in message and "CUDA 12's nvcc" in message


def test_the_environment_overrides_the_card(pretend, monkeypatch):
    pretend(90, 61)
    monkeypatch.setenv("CFE_BACKEND", "cuda")
    assert cfe_kernels.choose(GPU) == ("cuda", "CFE_BACKEND asks for it")
    pretend(90, None)
    with pytest.raises(ValueError, match="those kernels were not built: install"):
        cfe_kernels.choose(GPU)


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("CFE_BACKEND", "fast")
    with pytest.raises(ValueError, match="CFE_BACKEND must be one of portable, triton, cuda; got 'fast'"):
        cfe_kernels.backend(torch.zeros(1))


def test_the_back_ends_export_the_same_primitives():
    assert pytest.importorskip("cfe_kernels.triton").__all__ == portable.__all__


@pytest.mark.parametrize(
    ("architecture", "gigabytes", "like", "rows"),
    [(61, 11, cards.GTX_1080_TI, 3840), (61, 3, cards.GTX_1080_TI, 1024), (90, 80, cards.A800, 3840)],
)
def test_a_card_gets_the_profile_of_its_generation_and_a_workspace_for_its_memory(
    pretend, monkeypatch, architecture, gigabytes, like, rows
):
    pretend(architecture, None)
    card = types.SimpleNamespace(total_memory=gigabytes << 30, multi_processor_count=9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(cards, "profile", cards.profile.__wrapped__)
    assert (cards.profile(GPU).precision, cards.profile(GPU).multiprocessors) == (like.precision, 9)
    assert workspace.chunk_rows(58101, like.precision, GPU) == rows
    assert workspace.chunk_rows(2_000_000, like.precision, GPU) == (512 if architecture == 61 else 2048)
