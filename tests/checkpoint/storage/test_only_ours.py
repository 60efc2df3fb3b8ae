"""We delete only what we wrote, and only once a newer step is known to open."""

import errno
import os
import shutil

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import learners
from learners.checkpoint.storage.filesystems import Bucket, Disk
from tests.support.helpers import sweep
from tests.support.places import LEARNER, LIKE, ROOT, Place, at, save, w_of

FOREIGN = [
    "7/notes.txt",
    "8/manifest/metadata",
    "9",
    "3.expired/notes.txt",
    "4.orbax-checkpoint-tmp/state/x",
    "frozen-1/arrays/x",
    "010/x",
]


def test_other_peoples_files_are_neither_steps_nor_touched(place):
    with ocp.CheckpointManager(place.root) as manager:
        for step in (1, 50):
            manager.save(step, args=ocp.args.StandardSave({"w": np.ones(2)}))
    for name in FOREIGN:
        (place / name).write(b"{}")
    before = place.files()
    assert learners.Checkpointer(place, LEARNER).latest_step is None
    assert save(place, 10, 20, keep=2, frozen="once") == [10, 20]
    with learners.Checkpointer(place, LEARNER, keep=1) as checkpointer:
        assert checkpointer.restore(LIKE).step == 20
        checkpointer.restore(LIKE, 10)
        checkpointer.save(*at(15))
        for step in (7, 9, 50):
            with pytest.raises(learners.CheckpointError, match=f"{step} is in the way"):
                checkpointer.save(*at(step))
        assert checkpointer.steps == [15]
    assert before.items() <= place.files().items()


def test_a_note_inside_a_step_outlives_it(place):
    save(place, 1)
    (place / "1/notes.txt").write(b"mine")
    assert save(place, 2, keep=1) == [2]
    assert (place / "1").files() == {"notes.txt": b"mine"}


def test_a_link_to_another_runs_step_and_a_copy_under_another_number_stay(tmp_path):
    save(tmp_path / "other", 1)
    save(tmp_path / "run", 3)
    (tmp_path / "run/1").symlink_to(tmp_path / "other/1")
    shutil.copytree(tmp_path / "run/3", tmp_path / "run/2")
    assert save(tmp_path / "run", 4, keep=1) == [1, 2, 4]
    assert w_of(tmp_path / "other") == 1


@sweep("name", ["run[1]", "lr=[0.1,0.2]", "a\\b", "a*?#%41 é"])
def test_any_directory_name_works(tmp_path, name):
    assert save(tmp_path / name, 1, 2, 3, keep=2, frozen="once") == [2, 3]
    assert (w_of(tmp_path / name), os.listdir(tmp_path)) == (3, [name])


def test_the_first_releases_steps_under_brackets_are_recovered(tmp_path):
    save(tmp_path, 1)
    step = tmp_path / "1/arrays"
    (step / "manifest.ocdbt").unlink()  # Orbax's last act, which found no files
    shutil.rmtree(step / "d")
    assert w_of(tmp_path) == 1


def test_a_step_that_does_not_read_back_replaces_nothing(place, monkeypatch):
    save(place, 1)
    with monkeypatch.context() as patch:
        patch.setattr(ocp.PyTreeCheckpointHandler, "finalize", lambda *args: None)  # so the index is never written
        with pytest.raises(learners.CheckpointError, match="Saving .*2 failed"):
            save(place, 2, keep=1)
    assert (learners.Checkpointer(place, LEARNER).steps, w_of(place)) == ([1], 1)
    save(place, 3, keep=1)
    assert place.names() == ["3"]


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_kill_between_any_two_changes_leaves_a_whole_line(place, monkeypatch):
    """Each round lets one more change through, until a rollback with a new frozen folder and a prune is complete."""
    allowed = [0]

    def counted(change):
        def wrapper(self, name, *args):
            if not name.startswith(".writer"):
                allowed[0] -= 1
                if allowed[0] < 0:
                    raise Killed
            return change(self, name, *args)

        return wrapper

    save(place / "first", 10, 20, 30, frozen="once")
    files, seen = (place / "first").files(), []
    while seen[-1:] != ["complete"]:
        run, base = place / str(len(seen)), jnp.ones(4096)
        for name, data in files.items():
            (run / name).write(data)
        with monkeypatch.context() as patch:
            for kind in (Disk, Bucket):
                for change in ("write", "delete", "move", "_clear"):
                    patch.setattr(kind, change, counted(getattr(kind, change)))
            allowed[0] = len(seen)
            try:
                with learners.Checkpointer(run, LEARNER, keep=1, frozen="once") as checkpointer:
                    checkpointer.restore(LIKE, 10)
                    checkpointer.save(*at(20, value=-1, base=base))
                seen.append("complete")
            except Killed:
                seen.append(w_of(run))
        save(run, 40, keep=1)
        assert not [name for name in run.names() if "tmp" in name]
    assert list(dict.fromkeys(seen)) == [30, 10, -1, "complete"]


def test_a_failed_prune_is_a_warning_and_is_made_up_for(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EBUSY, "Device or resource busy")

    save(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", refuse)
        with pytest.warns(RuntimeWarning, match="Step 2 is saved, but removing older ones failed.*busy"):
            assert save(tmp_path, 2, keep=1) == [2]
        with pytest.warns(RuntimeWarning, match="Step 3 is saved"):  # what cannot be removed never stops a save
            assert save(tmp_path, 3, keep=1) == [3]
    save(tmp_path, 4, keep=1)
    assert os.listdir(tmp_path) == ["4"]


def test_what_the_first_release_left_unfinished_is_removed(place):
    old = Place(ROOT / "tests/data/format_1/4").files()
    leftovers = ["3", "5"] if "://" in place.root else ["3.expired", "5.orbax-checkpoint-tmp"]
    for folder in leftovers:
        for name in old.keys() - {"commit_success.txt"}:
            (place / folder / name).write(old[name])
    assert save(place, 5) == [5]
    assert place.names() == ["5"]
