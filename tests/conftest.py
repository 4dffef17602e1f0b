"""The op tests run on the device and back end that the environment gives.

CFE_TEST_DEVICE=cuda                      on a GPU
CFE_BACKEND=triton TRITON_INTERPRET=1     Triton's kernels on the CPU; see kernels/test_triton.py
CFE_BACKEND=cuda CFE_CUDA_MODULE=...      the CUDA kernels on the CPU; see kernels/test_cuda.py
"""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.oracle import INTERPRETED

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=12 if INTERPRETED else 40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

if os.environ.get("TRITON_INTERPRET") == "1":
    from tests.kernels.interpreter import mend_bfloat16

    mend_bfloat16()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
