import pytest
import torch

import cfe_kernels
from cfe_kernels import portable


@pytest.mark.parametrize(
    ("capability", "name"), [((6, 1), "portable"), ((8, 0), "triton"), ((9, 0), "triton")]
)
def test_the_card_chooses_the_back_end(capability, name, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    choice = cfe_kernels._best_for.__wrapped__(torch.device("cuda", 0))
    assert choice.name == name
    assert "sm_{}{}".format(*capability) in choice.reason


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("CFE_BACKEND", "fast")
    with pytest.raises(ValueError, match="CFE_BACKEND must be one of portable, triton; got 'fast'"):
        cfe_kernels.backend(torch.zeros(1))


def test_the_back_ends_export_the_same_primitives():
    assert pytest.importorskip("cfe_kernels.triton").__all__ == portable.__all__
