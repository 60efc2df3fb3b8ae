"""Only proven damage is damage."""

import errno
import json
import os
import pathlib
import re
import resource

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import learners
from learners.checkpoint.storage import array_reader
from tests.support.helpers import assert_identical, sweep
from tests.support.places import LEARNER, LIKE, at, faults, in_the_bucket, save, start_python, w_of


def restore(place, **options):
    return learners.Checkpointer(place, LEARNER).restore(LIKE, **options)


def spoil(step, how):
    path = step / "manifest/metadata" if how.startswith("manifest") else step.largest_file()
    data = bytearray(path.read())
    data[len(data) // 2] ^= 1
    spoilt = {"truncated": data[: len(data) // 2], "manifest nested": b"[" * 200_000, "manifest bytes": b"\xff\xfe"}
    path.delete() if how.endswith("missing") else path.write(bytes(spoilt.get(how, data)))


@sweep("how", ["flipped", "truncated", "missing", "manifest", "manifest missing", "manifest nested", "manifest bytes"])
def test_a_damaged_step_is_set_aside_and_can_be_passed_again(place, how):
    save(place, 1, 2)
    spoil(place / "2", how)
    damaged = (place / "2").files()
    with pytest.raises(learners.CheckpointError, match="/2 is damaged"):
        restore(place, step=2)
    with pytest.warns(RuntimeWarning, match="damaged.*set aside as 2.damaged. Falling back to step 1"):
        assert restore(place).variables["params"]["w"][0] == 1
    save(place, 2, keep=1)
    assert (place.names(), (place / "2.damaged").files()) == (["2", "2.damaged"], damaged)


def test_a_step_whose_files_are_all_empty_is_damaged(place):
    save(place, 1, 2)
    for name in (place / "2").files():
        (place / "2" / name).write(b"")
    with pytest.warns(RuntimeWarning, match="set aside as 2.damaged"):
        assert restore(place).step == 1


def test_64_bit_arrays_are_sound_without_x64(tmp_path):
    with jax.enable_x64(), learners.Checkpointer(tmp_path, LEARNER) as checkpointer:
        variables = jax.tree.map(jnp.float64, at(1)[0])
        checkpointer.save(variables, LEARNER.init(variables), extra=jnp.array([2**40]))
    restored = restore(tmp_path, migrate=True)
    assert_identical((restored.variables, restored.extra), (at(1)[0], np.array([2**40])))


def test_with_no_sound_step_nothing_is_touched(place):
    save(place, 4)
    spoil(place / "4", "manifest")
    with pytest.raises(learners.CheckpointError, match="No step .* is sound"):
        restore(place)
    assert place.names() == ["4"]


def test_a_newer_format_is_refused_by_name_and_not_pruned(place):
    save(place, 1, 2)
    path = place / "2/manifest/metadata"
    path.write(json.dumps(json.loads(path.read()) | {"format_version": 99}).encode())
    with pytest.raises(learners.CheckpointError, match="format version 99"):
        restore(place)
    with pytest.warns(RuntimeWarning, match="format version 99"):
        assert save(place, 3, keep=1) == [1, 2, 3]


@sweep("code", [errno.EIO, errno.ESTALE, errno.EMFILE, errno.EACCES])
@sweep("file", ["metadata", "_CHECKPOINT_METADATA"])
def test_an_error_of_the_system_is_retried_or_raised(tmp_path, monkeypatch, code, file):
    save(tmp_path, 1, 2)
    read, left = pathlib.Path.read_bytes, [0]

    def failing(path):
        if path.name == file and "2" in path.relative_to(tmp_path).parts and left[0]:
            left[0] -= 1
            raise OSError(code, os.strerror(code))
        return read(path)

    monkeypatch.setattr(pathlib.Path, "read_bytes", failing)
    left[0] = 1
    assert (restore(tmp_path).step, left) == (2, [0])
    left[0] = 100
    with pytest.raises(learners.CheckpointError, match=f"cannot be read now.*{os.strerror(code)}"):
        restore(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["1", "2"]


def test_an_error_on_any_file_of_the_arrays_is_no_damage(tmp_path):
    save(tmp_path, 1, 2)
    errors = 0
    for path in [path for path in (tmp_path / "2/arrays").rglob("*") if path.is_file()]:
        data = path.read_bytes()
        path.unlink()
        path.symlink_to(path)  # opening it gives ELOOP
        try:
            assert restore(tmp_path).step == 2
        except learners.CheckpointError as error:
            errors += "cannot be read now" in str(error)
        path.unlink()
        path.write_bytes(data)
    assert (errors >= 3, sorted(os.listdir(tmp_path))) == (True, ["1", "2"])


def test_running_out_of_file_handles_is_no_damage(tmp_path, monkeypatch):
    save(tmp_path, 1, 2)
    read, limits = array_reader.read, resource.getrlimit(resource.RLIMIT_NOFILE)

    def starved(*args):
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            return read(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    monkeypatch.setattr(array_reader, "read", starved)
    with pytest.raises(learners.CheckpointError, match="cannot be read now.*Too many open files"):
        restore(tmp_path)


def test_one_wrong_read_proves_nothing(tmp_path, monkeypatch):
    save(tmp_path, 1, 2)
    read, errors = array_reader.read, iter([1])

    def flaky(*args):
        error = next(errors, 0)
        return {record: array + error for record, array in read(*args).items()}

    monkeypatch.setattr(array_reader, "read", flaky)
    assert restore(tmp_path).variables["params"]["w"][0] == 2


def test_a_listing_that_fails_is_no_empty_directory(tmp_path, monkeypatch):
    def failing(path):
        raise OSError(errno.EIO, "Input/output error")

    save(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", failing)
        with pytest.raises(learners.CheckpointError, match="Input/output error"):
            learners.Checkpointer(tmp_path, LEARNER).latest_step  # noqa: B018


@pytest.mark.slow
def test_a_damaged_step_gives_the_warning_alone(place):
    save(place, 1, 2)
    spoil(place / "2", "truncated")
    _, errors = start_python("learners.Checkpointer(sys.argv[1], LEARNER).restore(LIKE)", place).communicate()
    assert ("Falling back to step 1" in errors, len(errors.splitlines()) <= 2) == (True, True), errors


@pytest.mark.cloud
@pytest.mark.parametrize("status", [403, 503])
@pytest.mark.parametrize("path", ["2/manifest/", "2/_CHECKPOINT", "2/commit", "2/arrays/manifest", "2/arrays/.*/d/"])
def test_one_http_error_is_retried(status, path):
    place = in_the_bucket()
    save(place, 1, 2)
    left = faults(method="GET", path=f"{place.path.partition('/')[2]}/{path}", status=status, times=1)
    assert (restore(place).step, left(), place.names()) == (2, 0, ["1", "2"])


@pytest.mark.cloud
@pytest.mark.parametrize(
    ("path", "status"),
    [(x, 403) for x in ("/2/manifest/", "/2/commit", "/2/arrays/manifest", "/2/arrays/.*/d/", "/?(&|$)")]
    + [("/2/arrays/manifest", 400)],
)
def test_a_lasting_http_error_is_raised(path, status):
    place = in_the_bucket()
    save(place, 1, 2)
    faults(method="GET", path=place.path.partition("/")[2] + path, status=status, times=1000)
    with pytest.raises(learners.CheckpointError, match="cannot be read now"):
        restore(place)


FAILING_SAVES = """
with learners.Checkpointer(sys.argv[1], LEARNER, keep=1, timeout=float(sys.argv[2])) as checkpointer:
    checkpointer.save(*at(2))
"""


@pytest.mark.cloud
@pytest.mark.parametrize(
    ("fault", "timeout", "cause"),
    [({"status": 403}, "600", "PERMISSION_DENIED"), ({"delay": 4}, "2", "more than 2 s. Raise `timeout`")],
)
def test_an_upload_that_fails_or_takes_too_long_costs_no_step_and_is_removed(fault, timeout, cause):
    place = in_the_bucket()
    prefix = place.path.partition("/")[2]
    left = faults(method="POST", path=f"{prefix}/1/arrays/.*/d/", status=503, times=2)
    assert (save(place, 1), left()) == ([1], 0)
    faults(method="POST", path=f"{prefix}/2/arrays/.*/d/", times=2, **fault)
    # In another process, because Orbax abandons the other writes, which complain whenever they end.
    _, errors = start_python(FAILING_SAVES, place, timeout).communicate()
    assert re.search(f"CheckpointError: Saving .*/2 failed.*{cause}", errors), errors
    assert (learners.Checkpointer(place, LEARNER).steps, w_of(place), "2" in place.names()) == ([1], 1, True)
    save(place, 3, keep=1)
    assert place.names() == ["3"]
