"""Counts the back end's kernels, so that a test cannot pass without our code having run."""

import collections
import contextlib
from unittest import mock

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

    kernels = {name: counting(name, getattr(KERNELS, name)) for name in (ATTENTION, NORM, LOSS)}
    with mock.patch.multiple(KERNELS, **kernels):
        yield calls
