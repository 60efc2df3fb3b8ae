"""One writer at a time, and any number of readers."""

import contextlib
import gc
import shutil
import threading
import time
import types

import pytest

import learners
from learners.checkpoint.storage import arrays, lease
from learners.checkpoint.storage.store import Store
from tests.places import LEARNER, LIKE, at, save, start_python, w_of

FOREIGN_LEASE = ".writer-elsewhere-1-1-0"
WRITER = """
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


@contextlib.contextmanager
def writing_elsewhere(place, monkeypatch):
    """A writer on another machine, whose heartbeat falls between any two looks at it."""
    path, sleep = place / FOREIGN_LEASE, time.sleep

    def beat(seconds):
        if threading.current_thread().name != "learners-lease":
            path.write(b'{"host": "pod-7", "time": %d}' % time.monotonic_ns())
        sleep(seconds)

    beat(0)
    with monkeypatch.context() as patch:
        patch.setattr(lease.time, "sleep", beat)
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


def test_a_writer_waits_for_a_reader_that_is_setting_a_step_aside(place, monkeypatch):
    path, beats = place / FOREIGN_LEASE, iter([1, 2])

    def beat(seconds):
        number = next(beats, None)
        path.delete() if number is None else path.write(b'{"briefly": true, "time": %d}' % number)

    path.write(b'{"briefly": true}')
    monkeypatch.setattr(lease, "time", types.SimpleNamespace(sleep=beat, monotonic=time.monotonic, time=time.time))
    assert (save(place, 1), list(beats)) == ([1], [])


def test_two_paths_to_one_directory_take_turns(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "run")
    with learners.Checkpointer(tmp_path / "run", LEARNER) as checkpointer:
        checkpointer.save(*at(1))
        assert save(tmp_path / "link", 2) == [1, 2]


def test_a_writer_that_was_taken_for_dead_commits_and_prunes_nothing(place, monkeypatch, short_leases):
    save(place, 1)
    check = arrays.check
    with contextlib.ExitStack() as stack:

        def overtaken(*args):
            stack.enter_context(writing_elsewhere(place, monkeypatch))
            check(*args)

        monkeypatch.setattr(arrays, "check", overtaken)
        with pytest.raises(learners.CheckpointError, match="Another run is writing"):
            save(place, 2, keep=1)
    assert learners.Checkpointer(place, LEARNER).steps == [1]


def test_a_lease_beats_and_ends_with_its_checkpointer(place, short_leases):
    checkpointer = learners.Checkpointer(place, LEARNER)
    checkpointer.save(*at(1))
    checkpointer.wait()
    path = place / place.names()[0]
    first = path.read()
    while path.read() == first:
        time.sleep(0.01)
    del checkpointer
    gc.collect()
    while path.system.exists(path.path):
        time.sleep(0.01)
    assert place.names() == ["1"]


def test_the_checkpointers_of_one_process_take_turns(place):
    with learners.Checkpointer(place, LEARNER) as a, learners.Checkpointer(place, LEARNER) as b:
        for step, checkpointer in enumerate((a, b, a, b)):
            checkpointer.save(*at(step))
    assert place.names() == ["1", "2", "3"]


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
