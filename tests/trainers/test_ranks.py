"""On two ranks, with DDP or FSDP2, a patched model follows the stock model on the merged batch."""

import json
import os
import subprocess
import sys

from tests.trainers import runs
from tests.trainers.ranks_worker import CASES, without_targets
from tests.trainers.runs import KERNELS, assert_follows, stock_course

pytestmark = runs.on_the_cpu


def test_every_case(tmp_path):
    """One test, so that the ranks start once."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launcher, "--local-addr=127.0.0.1", "-m", "tests.trainers.ranks_worker", tmp_path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # the checkout, installed or not
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-8000:]
    for name, (job, steps, _) in CASES.items():
        course, kernels = json.loads((tmp_path / f"{name}.json").read_text())
        expected = job.course(steps, without_targets(job)) if "idle" in name else stock_course(job)[:steps]
        assert_follows(course, expected, ("loss", "hinge") if job.scored and "ddp" in name else ("loss",))
        assert set(kernels) == KERNELS[job.family] - {runs.LOSS if "head" in name else None}, name
