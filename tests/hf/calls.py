"""Counts the back end's kernels, so that a test cannot pass without our code having run."""

import collections
import contextlib
from unittest import mock

import torch

from cfe_core.ops.attention import Segments
from tests.oracle import KERNELS

ATTENTION, NORM, LOSS = "attention_backward", "norm_backward", "target_logits"  # only the fused loss has that


@contextlib.contextmanager
def kernel_calls():
    calls = collections.Counter()

    def counting(name, kernel):
        def call(*args, **kwargs):
            calls[name] += 1
            return kernel(*args, **kwargs)

        return call

    def attend(*args, attend=Segments.attend):
        """On the CPU, our attention may hand its segments to SDPA's kernel, which counts too."""
        mixed = attend(*args)
        eager = not torch.compiler.is_compiling() and mixed.requires_grad
        if eager and "cfe_attention" not in mixed.grad_fn.name():
            mixed.register_hook(lambda _: calls.update([ATTENTION]))
        return mixed

    kernels = {name: counting(name, getattr(KERNELS, name)) for name in (ATTENTION, NORM, LOSS)}
    with mock.patch.multiple(KERNELS, **kernels), mock.patch.object(Segments, "attend", attend):
        yield calls
