"""`cfe prepare`, killed or out of disk, while it replaces scored data."""

import shutil

import numpy as np
import pytest

from cfe_core.data import staging
from cfe_core.data.prepare import prepare
from cfe_core.data.scores import Scores
from cfe_core.data.staging import locked
from cfe_core.data.store import Chunk
from tests.killing import Victim, seeded
from tests.pretrained import write_lines
from tests.tokenizers import ENGLISH, GERMAN, published


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".lock")
    return {file.relative_to(folder): file.read_bytes() for file in files}


class Scene:
    """`out` holds old data with scores, and the victim prepares new data over it."""

    def __init__(self, root):
        self.files = [write_lines(root / "de", GERMAN)], [write_lines(root / "en", ENGLISH)]
        self.tokenizer, self.out = published("learnt", root), root / "work" / "data"
        self.backup = self.prepare(root / "backup", sample=9)
        self.backup.add_scores(Scores("teacher", np.ones(len(self.backup.target.tokens), np.float32)))
        self.victim = Victim(lambda: len(self.prepare(overwrite=True)), self.out.parent, [(Chunk, "column")])
        self.reset()
        self.old, self.moments = contents(self.out), self.victim.run().moments
        self.new = contents(self.out)

    def prepare(self, out=None, **options):
        return prepare(*self.files, out or self.out, tokenizer=self.tokenizer, **options).store

    def reset(self):
        shutil.rmtree(self.out.parent, ignore_errors=True)
        shutil.copytree(self.backup.path, self.out)

    def check_and_finish(self):
        if not self.out.exists():  # between two renames: the scores are put back, and guarded as before
            with pytest.raises(ValueError, match="--overwrite"):
                self.prepare()
        assert contents(self.out) in (self.old, self.new)
        self.prepare(overwrite=True)
        assert contents(self.out) == self.new
        assert [entry for entry in self.out.parent.iterdir() if entry.is_dir()] == [self.out]


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cfe_core.data.entries.CHUNK", 8000)
        yield Scene(tmp_path_factory.mktemp("survival"))


def test_a_kill_at_any_moment_leaves_old_or_new_data_and_a_rerun_gives_the_same_bytes(scene):
    assert scene.old != scene.new
    for moment in seeded(scene.moments, 20):
        scene.reset()
        assert scene.victim.kill(moment).killed
        scene.check_and_finish()


def test_so_does_a_kill_or_a_full_disk_inside_a_write(scene):
    last = max(index for index, moment in enumerate(scene.moments) if moment == "column")
    manifest = next(index for index, moment in enumerate(scene.moments) if moment.endswith("store.json"))
    tokenizer = next(index for index, moment in enumerate(scene.moments) if "tokenizer_config" in moment)
    for moment, room in [(0, 5000), (last, 0), (tokenizer, 2000), (manifest, 100)]:
        scene.reset()
        assert isinstance(scene.victim.fill_disk(moment, room).error, OSError)
        assert (contents(scene.out), scene.victim.tear(moment, room).killed) == (scene.old, True)
        scene.check_and_finish()


@pytest.mark.parametrize("part", ["", "scores"])
def test_a_folder_that_is_being_worked_on_is_left_alone(scene, part):
    scene.reset()
    with locked(scene.out / part), pytest.raises(ValueError, match="another process"):
        scene.prepare(overwrite=True)
    assert contents(scene.out) == scene.old


def test_no_scoring_starts_until_the_new_data_is_in_place(scene, monkeypatch):
    def scoring_first(new, old, exchange=staging._exchange):
        with pytest.raises(ValueError, match="another process"), locked(old / "scores"):
            pass
        return exchange(new, old)

    scene.reset()
    monkeypatch.setattr(staging, "_exchange", scoring_first)
    scene.prepare(overwrite=True)
    assert contents(scene.out) == scene.new


def test_a_lock_that_a_kill_left_is_not_taken_for_scores(scene):
    scene.reset()
    shutil.rmtree(scene.out / "scores")
    for lock in (scene.out / ".scores.lock", scene.out.parent / ".data.lock"):
        lock.touch()
    scene.prepare()
    assert contents(scene.out) == scene.new
