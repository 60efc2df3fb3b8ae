"""One writer at a time, and any number of readers."""

import contextlib
import gc
import itertools
import shutil
import time
import types

import pytest

import learners
from learners.checkpoint.storage import array_reader, lease
from learners.checkpoint.storage.filesystems import UNFINISHED, Disk
from learners.checkpoint.storage.store import Store
from tests.support.places import LEARNER, LIKE, Place, at, save, start_python, w_of

FOREIGN_LEASE = ".writer-elsewhere-1-1-0"
# On one machine the process shows that it is alive. Without a heartbeat, its files stay still while the test looks.
WRITER = """
from learners.checkpoint.storage import lease
lease.HEARTBEAT_SECONDS = 86400
checkpointer = learners.Checkpointer(sys.argv[1], LEARNER)
for step in (1, 2):
    checkpointer.save(*at(step))
print(checkpointer.latest_step, flush=True)
input()
"""


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 0.3)


def instead_of_sleeping(monkeypatch, action):
    """In the lease's module alone. Other threads sleep too, at moments of their own."""
    monkeypatch.setattr(lease, "time", types.SimpleNamespace(sleep=action, time=time.time))


@contextlib.contextmanager
def writing_elsewhere(place, monkeypatch):
    """A writer on another machine, whose heartbeat falls between any two looks at it."""
    beats = itertools.count()

    def beat(seconds):
        (place / FOREIGN_LEASE).write(b'{"host": "pod-7", "time": %d}' % next(beats))

    beat(0)
    with monkeypatch.context() as patch:
        instead_of_sleeping(patch, beat)
        yield


@pytest.mark.slow
def test_a_second_process_is_refused_until_the_first_is_killed(place, tmp_path, short_leases):
    with start_python(WRITER, place) as writer:
        try:
            assert writer.stdout.readline() == "2\n"
            with pytest.raises(learners.CheckpointError, match=f"Another run is writing .* process {writer.pid} "):
                save(place, 3)
            (place / "2/manifest/metadata").write(b"")
            checkpointer = learners.Checkpointer(place, LEARNER)
            with pytest.warns(RuntimeWarning, match=r"\(char 0\)\). Falling back to step 1"):
                checkpointer.restore(LIKE)
            assert place.names()[1:] == ["1", "2"]  # a reader renames nothing
            if "://" not in place.root:
                assert save(shutil.copytree(place, tmp_path / "copy"), 3) == [1, 2, 3]
        finally:
            writer.kill()
    with checkpointer:
        checkpointer.save(*at(2))
    assert (place.names(), w_of(place)) == (["1", "2", "2.damaged"], 2)


def test_a_writer_on_another_machine_counts_while_it_shows_signs_of_life(place, monkeypatch, short_leases):
    with writing_elsewhere(place, monkeypatch), pytest.raises(learners.CheckpointError, match="process 1 on pod-7"):
        save(place, 1)
    assert place.names() == [FOREIGN_LEASE]
    save(place, 1)
    assert place.names() == ["1"]


def test_a_slow_read_of_a_lease_is_not_taken_for_its_writers_silence(tmp_path, monkeypatch, short_leases):
    path, read, looks = tmp_path / FOREIGN_LEASE, Disk.read, itertools.count(1)

    def slow_the_second_time(self, name):
        content = read(self, name)
        if name == FOREIGN_LEASE and next(looks) == 2:
            path.write_bytes(b'{"host": "pod-7", "time": 2}')
            time.sleep(lease.SILENCE_SECONDS)
        return content

    path.write_bytes(b'{"host": "pod-7", "time": 1}')
    monkeypatch.setattr(Disk, "read", slow_the_second_time)
    with pytest.raises(learners.CheckpointError, match="process 1 on pod-7"):
        save(tmp_path, 1)
    assert Place(tmp_path).names() == [FOREIGN_LEASE]


@pytest.mark.parametrize("is_renamed", [False, True], ids=["killed while writing it", "gone once listed"])
def test_a_heartbeats_temporary_file_blocks_nobody(tmp_path, monkeypatch, short_leases, is_renamed):
    path, read = tmp_path / (FOREIGN_LEASE + UNFINISHED), Disk.read

    def too_late(self, name):
        path.unlink(missing_ok=True)
        return read(self, name)

    path.write_bytes(b'{"ho')
    if is_renamed:
        monkeypatch.setattr(Disk, "read", too_late)
    assert (save(tmp_path, 1), Place(tmp_path).names()) == ([1], ["1"])


def test_a_writer_waits_for_a_reader_that_is_setting_a_step_aside(place, monkeypatch):
    path, beats = place / FOREIGN_LEASE, iter([1, 2])

    def beat(seconds):
        number = next(beats, None)
        path.delete() if number is None else path.write(b'{"briefly": true, "time": %d}' % number)

    path.write(b'{"briefly": true}')
    instead_of_sleeping(monkeypatch, beat)
    assert (save(place, 1), list(beats)) == ([1], [])


def test_two_paths_to_one_directory_take_turns(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "run")
    with learners.Checkpointer(tmp_path / "run", LEARNER) as checkpointer:
        checkpointer.save(*at(1))
        assert save(tmp_path / "link", 2) == [1, 2]


def test_a_writer_that_was_taken_for_dead_commits_and_prunes_nothing(place, monkeypatch, short_leases):
    save(place, 1)
    check = array_reader.check
    with contextlib.ExitStack() as stack:

        def overtaken(*args):
            stack.enter_context(writing_elsewhere(place, monkeypatch))
            check(*args)

        monkeypatch.setattr(array_reader, "check", overtaken)
        with pytest.raises(learners.CheckpointError, match="Another run is writing"):
            save(place, 2, keep=1)
    assert learners.Checkpointer(place, LEARNER).steps == [1]


def test_a_writer_that_was_taken_for_dead_spares_the_steps_of_one_that_has_ended(tmp_path):
    checkpointer = learners.Checkpointer(tmp_path, LEARNER, keep=1)
    checkpointer.save(*at(1))
    checkpointer.wait()
    next(tmp_path.glob(".writer-*")).unlink()  # as the other does when it takes over
    save(tmp_path, 2)
    with pytest.raises(learners.CheckpointError, match="Another run took over"), checkpointer:
        checkpointer.save(*at(3))
    assert Place(tmp_path).names() == ["1", "2"]


@pytest.mark.slow
def test_a_lease_beats_and_ends_with_its_checkpointer(place, short_leases):
    checkpointer = learners.Checkpointer(place, LEARNER)
    checkpointer.save(*at(1))
    checkpointer.wait()
    (name,) = (name for name in place.names() if name.startswith(".writer") and not name.endswith(UNFINISHED))
    path = place / name
    first = path.read()
    while path.read() == first:
        time.sleep(0.01)
    del checkpointer
    while path.system.exists(path.path):
        gc.collect()  # each time, because the saving thread may let go of it late
        time.sleep(0.01)
    assert place.names() == ["1"]


def test_the_checkpointers_of_one_process_take_turns(place):
    with learners.Checkpointer(place, LEARNER) as a, learners.Checkpointer(place, LEARNER) as b:
        for step, checkpointer in enumerate((a, b, a, b)):
            checkpointer.save(*at(step))
    assert place.names() == ["0", "1", "2", "3"]


@pytest.mark.parametrize("moment", ["is_ours", "manifest", "read"])
def test_a_reader_lists_again_if_its_step_is_pruned(place, monkeypatch, moment):
    save(place, 1)
    method = getattr(Store, moment)

    def overtaken(*args):
        monkeypatch.setattr(Store, moment, method)
        save(place, 2, keep=1)
        return method(*args)

    monkeypatch.setattr(Store, moment, overtaken)
    assert w_of(place) == 2


@pytest.mark.slow
def test_a_polling_reader_sees_each_new_step_whole(place):
    reader, seen = learners.Checkpointer(place, LEARNER), []
    assert reader.latest_step is None
    with start_python("save(sys.argv[1], *range(1, 16), keep=1, frozen='once')", place) as writer:
        while writer.poll() is None:
            if seen or reader.latest_step is not None:
                restored = reader.restore(LIKE)
                assert restored.variables["params"]["w"][0] == restored.step
                seen.append(restored.step)
        assert writer.returncode == 0, writer.stderr.read()
    assert (seen == sorted(seen), reader.latest_step, place.names()) == (True, 15, ["15", "frozen-1"])
