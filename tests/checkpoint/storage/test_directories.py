"""Directories that are crowded, half there, or keep their empty folders; and what a save must leave alone."""

import random

import fsspec
import fsspec.implementations.local
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import learners
from learners.checkpoint.storage import filesystems, writer
from scripts.benchmarks import many_steps
from tests.support.helpers import ADAM, single, sweep
from tests.support.places import LEARNER, LIKE, Place, at, in_the_bucket, save, w_of


@pytest.fixture
def reads(monkeypatch, still_heartbeat):
    names, read = [], filesystems.Disk.read
    monkeypatch.setattr(filesystems.Disk, "read", lambda self, name: names.append(name) or read(self, name))
    return names


@sweep("options", [{}, {"keep": 1000, "keep_best": "loss"}])
def test_reads_do_not_grow_with_the_steps(options, reads, tmp_path):
    counts = []
    for count in (6, 60):
        many_steps.fill(tmp_path / str(count), count)
        reads.clear()
        for call in many_steps.calls(tmp_path / str(count), count, **options).values():
            call()
        counts.append(len(reads))
    assert 0 < counts[0] == counts[1]


@pytest.mark.cloud
def test_requests_do_not_grow_with_the_steps(still_heartbeat):
    counts = []
    for count in (6, 60):
        root = in_the_bucket().root
        many_steps.fill(root, count)
        counts.append(sum(many_steps.requests_of(call, root) for call in many_steps.calls(root, count).values()))
    assert 40 < counts[1] < counts[0] + 20  # uploads and heartbeats vary a little


@pytest.mark.slow
def test_a_writer_reads_each_milestone_once(reads, tmp_path):
    with learners.Checkpointer(
        tmp_path, LEARNER, keep=1, keep_every=2, keep_best="loss", frozen="once"
    ) as checkpointer:
        for step in range(1, 10):
            reads.clear()
            checkpointer.save(*at(step), metrics={"loss": abs(step - 5)})
            checkpointer.wait()
        assert not [name for name in reads if name.startswith(("2/", "4/"))][3:]
        with learners.Checkpointer(tmp_path, LEARNER) as other:
            other.save(*at(2), metrics={"loss": -1})
        checkpointer.save(*at(10))
        assert checkpointer.steps == [2, 4, 6, 8, 10]


def test_a_newest_step_that_is_a_dangling_link_is_not_passed_over(tmp_path):
    save(tmp_path / "run", 10, 20, 30)
    for step in ("10", "30"):
        (tmp_path / "run" / step).rename(tmp_path / step)
        (tmp_path / "run" / step).symlink_to(tmp_path / "unmounted" / step)
    checkpointer = learners.Checkpointer(tmp_path / "run", LEARNER)
    for call in (lambda: checkpointer.latest_step, lambda: w_of(tmp_path / "run"), lambda: save(tmp_path / "run", 40)):
        with pytest.raises(learners.CheckpointError, match="30 is a link to .*, which is not there"):
            call()
    (tmp_path / "run/30").unlink()
    assert (checkpointer.steps, w_of(tmp_path / "run")) == ([20], 20)


@pytest.mark.slow
def test_a_flipped_bit_in_an_index_is_damage(tmp_path):
    save(tmp_path, 10, 20)
    rng = random.Random(0)
    for file in (Place(tmp_path / "20").index_file(), Place(tmp_path / "20/arrays/manifest.ocdbt")):
        data = file.read()
        for index in rng.sample(range(len(data)), 30):
            file.write(data[:index] + bytes([data[index] ^ 1 << rng.randrange(8)]) + data[index + 1 :])
            with pytest.warns(RuntimeWarning, match="damaged.*Falling back to step 10"):
                assert w_of(tmp_path) == 10
        file.write(data)


class Hierarchical(fsspec.implementations.local.LocalFileSystem):
    """As gcsfs shows a bucket with a hierarchical namespace: `ls` lists empty folders, and `find` only files."""

    cachable = False

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.removeprefix("gs://").lstrip("/")

    def ls(self, path, detail=False):
        return super().ls(path, detail=True) if detail else [name[1:] for name in super().ls(path)]

    def find(self, path, detail=False, **options):
        found = super().find(path, detail=detail, **options)
        return {name[1:]: x for name, x in found.items()} if detail else found


@pytest.mark.parametrize("how", ["killed", "rolled back"])
def test_empty_folders_in_a_bucket_are_in_nobodys_way(how, tmp_path, monkeypatch):
    save(tmp_path, 10, 20)
    monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: Hierarchical(auto_mkdir=True))
    own = writer.Writer(writer.Store(f"gs:/{tmp_path}"))
    if how == "killed":
        (tmp_path / "20.learners-tmp").touch()
    own.lock()
    own.set_aside([] if how == "killed" else [20], "rolled-back")
    assert not (tmp_path / "20").exists()
    (tmp_path / "20/arrays/d").mkdir(parents=True)  # as an earlier release left it
    own.check_free(20)
    (tmp_path / "20/arrays/d/theirs").touch()
    with pytest.raises(learners.CheckpointError, match="in the way of step 20"):
        own.check_free(20)
    own.close()


def test_offloaded_state_can_be_donated_while_it_is_written(tmp_path, monkeypatch):
    """Orbax holds a view of what is in host memory already, and a buffer that is being viewed cannot be donated."""
    learner, views, write = single(ADAM, {"offload": True}), [], writer.Writer._write

    def viewing(self, name, values):
        views.extend(x.unsafe_buffer_pointer() for x in values.values() if x.sharding.memory_kind == "pinned_host")
        return write(self, name, values)

    monkeypatch.setattr(writer.Writer, "_write", viewing)
    variables = {"params": {"w": jnp.ones(1024)}}
    state = learner.init(variables)
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(variables, state)
    own = {x.unsafe_buffer_pointer() for x in jax.tree.leaves(state) if x.sharding.memory_kind == "pinned_host"}
    assert len(own) == len(views) == 2
    assert own.isdisjoint(views)


def test_tuples_in_extra_stay_tuples(tmp_path):
    extra = ({"random": random.Random(1).getstate(), "numpy": np.random.RandomState(2).get_state()}, [()])
    with learners.Checkpointer(tmp_path, LEARNER) as checkpointer:
        checkpointer.save(*at(1), extra=extra)
        found = checkpointer.restore(LIKE).extra
    assert (type(found), found[1], found[0]["random"]) == (tuple, [()], extra[0]["random"])
    generator = np.random.RandomState()
    generator.set_state(found[0]["numpy"])
    assert generator.rand() == np.random.RandomState(2).rand()


@pytest.mark.slow
def test_a_prune_sees_what_became_of_steps_that_it_knew(tmp_path):
    with learners.Checkpointer(tmp_path / "run", LEARNER, keep=2) as checkpointer:
        for step in range(1, 7):
            checkpointer.save(*at(step))
            checkpointer.wait()
            if step == 3:
                (tmp_path / "run/2").rename(tmp_path / "archive")
                (tmp_path / "run/2").symlink_to(tmp_path / "archive")
            if step == 5:
                (tmp_path / "run/5/manifest/metadata").write_text("{}")
        assert (checkpointer.steps, w_of(tmp_path / "archive")) == ([2, 4, 5, 6], 2)
