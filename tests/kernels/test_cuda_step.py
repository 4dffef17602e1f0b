"""What a graph needs of the trainer's step on the CUDA back end."""

import dataclasses

import pytest

from tests.oracle import INTERPRETED, KERNELS

if KERNELS.__name__ != "cfe_kernels.cuda" or not INTERPRETED:
    pytest.skip("test_cuda.py runs it in the emulator", allow_module_level=True)

from cfe_core.hf import patch
from cfe_core.train.step import Step
from cfe_kernels.cuda.launch import native
from tests.hf.test_patch import build
from tests.launches import Launches
from tests.train.test_graphs import CPU, DROPOUT, EAGER, corpus


def test_a_step_reads_no_value_on_the_host_and_gives_every_batch_the_same_launches(monkeypatch):
    recipe, data = dataclasses.replace(EAGER, precision="float32"), corpus(40, 128, grouped=True)
    step, epoch = Step(patch(build("marian", **DROPOUT)), recipe), data.epoch((1, 0))
    kernels = "target_logits", "softmax_rows", "norm_forward", "norm_backward", "activate", "attend"
    watched = []

    def recording(name, real):
        def launch(stream, fields):
            watched[-1].counts[name] += 1
            watched[-1].shapes.append((name, *(x for x in fields.values() if isinstance(x, int | float))))
            real(stream, fields)

        return launch

    for name in (*kernels, "attend_backward"):
        monkeypatch.setattr(native, name, recording(name, getattr(native, name)))
    for number, pairs in enumerate((epoch[0], epoch[-1]), start=1):
        batch = data.load(pairs, CPU)
        watched.append(Launches())
        with watched[-1]:
            step([batch], data.labels_in(pairs), number)

    first, last = watched
    assert len(epoch[0]) != len(epoch[-1])
    assert first.waits == last.waits == []
    assert first.shapes == last.shapes
    assert all(first.counts[name] for name in kernels) and first.counts["attend_backward"] == 6
