"""A run that is killed or meets a full disk, alone or on two ranks, ends as an unbroken one does."""

import gc
import os
import shutil
import signal
from dataclasses import replace
from multiprocessing import Pipe

import numpy as np
import pytest
import torch.distributed as dist

from cfe_core.data import staging
from cfe_core.data.scores import Scores
from cfe_core.data.store import Pair, Store
from cfe_core.data.vocabulary import Vocabulary
from cfe_core.train import Stopped, train
from cfe_core.train.parallel.ranks import Ranks
from cfe_core.train.step import Step
from tests.killing import PATIENCE, Victim, seeded
from tests.train.toy_runs import RECIPE, all_of, assert_same_runs, on_the_cpu

pytestmark = on_the_cpu
# An epoch ends in it. It saves between two log lines, validates twice and drops a kept checkpoint.
BRIEF = replace(RECIPE, objective="cfe", accumulate=2, max_steps=4, valid_every=3, save_every=2, log_every=3)
BRIEF = replace(BRIEF, keep_checkpoints=1, batch_tokens=16)
CALLS = [(Step, "__call__"), (Step, "measure")]


@pytest.fixture
def work(tmp_path):
    pairs = [Pair(range(5 + n, 9 + n), range(10, 13 + n % 4), "a") for n in range(11)]
    data = Store.write(tmp_path / "data", Vocabulary.train(["ab cd ef gh ij kl mn"], 26), [pairs])
    data.add_scores(Scores("a teacher", np.full(len(data.target.tokens), 2, np.float32)))

    def work():
        return train(BRIEF, data.path, tmp_path / "run", valid=data.path)

    work()  # so that no child has anything to import
    shutil.rmtree(tmp_path / "run")
    gc.freeze()  # or each child would copy every page that a collection visits
    yield work
    gc.unfreeze()


def test_sigkill_at_20_moments(work, tmp_path, monkeypatch):
    run, victim = tmp_path / "run", Victim(work, tmp_path, CALLS)
    monkeypatch.setattr(staging, "_exchange", lambda *_: False)  # as on NFS, with a gap between two renames
    unbroken, expected, during_a_save = victim.run(), all_of(run), 0
    assert unbroken.value.epoch > 0
    gap = next(n for n, x in enumerate(unbroken.moments) if x == "os.rename run/last") + 1
    for moment in {*seeded(unbroken.moments, 20), gap}:
        shutil.rmtree(run)
        assert victim.kill(moment).killed
        during_a_save += any(run.glob(".last.partial-*"))
        assert moment != gap or not (run / "last").exists()
        assert victim.run().value == unbroken.value
        assert_same_runs(run, expected, unbroken.moments[moment])
    assert during_a_save > 3


def test_a_full_disk_or_a_torn_write(work, tmp_path):
    run, victim = tmp_path / "run", Victim(work, tmp_path, CALLS)
    moments, expected = victim.run().moments, all_of(run)
    steps = [n for n, x in enumerate(moments) if x == "__call__"]
    best = next(n for n, x in enumerate(moments) if ".best.partial" in x and n > steps[3])
    # There is no room for: the recipe; the rest of a log line; the weights; the moments; a copy for `best`.
    model = (run / "last/model.safetensors").stat().st_size
    line = (run / "log.jsonl").read_text().index("\n")
    for moment, room in [(0, 9), (steps[2], line + 20), (steps[2], 9999), (steps[3], model), (best, 9999)]:
        shutil.rmtree(run)
        error = victim.fill_disk(moment, room).error
        assert isinstance(error, OSError) and "free some room" in error.strerror, error
        assert error.filename.startswith(str(run))
        assert victim.tear(0, room).killed
        victim.run()
        assert_same_runs(run, expected, (moment, room))


class TwoRanks:
    """A victim that is one rank, and a child of it that is the other."""

    def __init__(self, work, folder, rank):
        self._work, self._folder, self._rank = work, folder, rank
        self._victim = Victim(self._both, folder / "run", [*CALLS, (Ranks, "first")])

    def __call__(self, method, *arguments):
        """The victim's outcome, and what the other rank returned or raised."""
        (self._folder / "store").unlink(missing_ok=True)
        ours, self._theirs = Pipe(duplex=False)
        outcome = getattr(self._victim, method)(*arguments)
        assert ours.poll(PATIENCE), "the other rank hangs"
        return outcome, ours.recv()

    def _both(self):
        if os.fork():
            return self._as(self._rank)
        try:
            self._theirs.send(self._as(1 - self._rank))
        except BaseException as error:
            self._theirs.send(error)
        finally:
            os._exit(0)

    def _as(self, rank):
        dist.init_process_group("gloo", f"file://{self._folder / 'store'}", rank=rank, world_size=2)
        dist.barrier()
        return self._work()


@pytest.mark.parametrize("rank", [0, 1])
def test_one_of_two_ranks_is_killed_at_10_moments_or_alone_gets_a_signal(work, tmp_path, rank):
    run, ranks = tmp_path / "run", TwoRanks(work, tmp_path, rank)
    (unbroken, _), expected = ranks("run"), all_of(run)
    for moment in seeded(unbroken.moments, 10):
        shutil.rmtree(run, ignore_errors=True)
        outcome, other = ranks("kill", moment)
        assert outcome.killed
        assert isinstance(other, ConnectionError) and "lost another rank" in str(other), other
        assert ranks("run")[1] == unbroken.value
        assert_same_runs(run, expected, unbroken.moments[moment])

    shutil.rmtree(run)
    outcome, other = ranks("kill", unbroken.moments.index("__call__"), signal.SIGTERM)
    assert [(type(x), x.code, x.position.step) for x in (outcome.error, other)] == [(Stopped, 143, 1)] * 2
    with staging.locked(run / "last"):
        outcome, other = ranks("kill", -1)
    assert all("another process is working on" in str(x) for x in (outcome.error, other))
    if rank == 0:
        outcome, other = ranks("fill_disk", 0, 9999)
        assert "free some room" in str(outcome.error) and isinstance(other, OSError)
    ranks("run")
    assert_same_runs(run, expected)
