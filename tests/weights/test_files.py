"""Folders and functions that could give a mix of weights without a word."""

import jax.numpy as jnp
import numpy as np
import pytest

import learners
from learners.checkpoint.storage import filesystems
from tests.support.helpers import assert_close, assert_identical, params


@pytest.mark.parametrize("renames", [0, 1, 2])
@pytest.mark.parametrize("old_shard_bytes", [8, 16, 99])
def test_an_export_that_fails_half_way_never_loads_as_a_mix(renames, old_shard_bytes, tmp_path, monkeypatch):
    old, new = (params(a=[x, x], b=[x, x], c=[x, x]) for x in (1, 2))
    learners.export_variables(tmp_path / "model.safetensors", old, max_shard_bytes=old_shard_bytes)
    replace, calls = filesystems.Disk.replace, iter(range(9))

    def failing(*arguments):
        if next(calls) == renames:
            raise OSError("The disk has gone.")
        replace(*arguments)

    monkeypatch.setattr(filesystems.Disk, "replace", failing)
    with pytest.raises(OSError, match="has gone"):
        learners.export_variables(tmp_path / "model.safetensors", new, max_shard_bytes=8)
    if old_shard_bytes == 99 or (old_shard_bytes, renames) == (16, 0):  # no file of the old model was touched
        assert_identical(learners.load_variables(tmp_path, new), old)
    else:
        with pytest.raises(learners.CheckpointError, match="of the 3 shards of model"):
            learners.load_variables(tmp_path, new, allow_missing=True)


def test_of_several_files_the_model_is_loaded(tmp_path):
    for name, value in (("ema", 1), ("model", 2)):
        learners.export_variables(tmp_path / f"{name}.safetensors", params(w=value))
    assert learners.load_variables(tmp_path, params(w=0)) == params(w=2)


@pytest.mark.parametrize("gain", ["g", "z"])
@pytest.mark.parametrize("remember", [dict.__setitem__, dict.setdefault])
def test_a_transform_may_not_remember_other_tensors(gain, remember, tmp_path):
    learners.export_variables(tmp_path / "model.safetensors", params(v=[3, 4], **{gain: 5}))
    seen = {}

    def folding(path, array):
        remember(seen, path, array)
        return seen.get(gain, 1) * array / np.linalg.norm(array)

    like = params(v=[0, 0])
    with pytest.raises(learners.CheckpointError, match="makes NaNs of v. If it remembers an earlier tensor"):
        learners.load_variables(tmp_path, like, transform=folding, allow_unused=gain)
    known = learners.load_variables(tmp_path, params(**{gain: 0}), allow_unused="v")["params"][gain]
    found = learners.load_variables(
        tmp_path, like, transform=lambda path, array: known * array / np.linalg.norm(array), allow_unused=gain
    )
    assert_close(found["params"]["v"], jnp.array([3, 4]))
