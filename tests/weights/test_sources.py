"""The right bytes, whatever else is in the folder."""

import json
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file, save_file

import learners
from tests.support.helpers import params
from tests.support.places import LIKE, save, w_of
from tests.support.weights import write_raw


def value_in(source, **options):
    return float(learners.load_variables(source, params(w=[0]), **options)["params"]["w"][0])


def test_a_steps_own_folder_gives_that_steps_weights(place, command):
    save(place, 10, 20, 30, frozen="once")
    assert [w_of(place / name) for name in ("20", "20/", "20/arrays")] == [20] * 3
    command(f"export {place.root}/20 out.safetensors")
    assert {name: x[0] for name, x in load_file("out.safetensors").items()} == {"w": 20, "base": 0}
    assert "State at step 20" in command(f"inspect {place.root}/20")
    assert "base" in command(f"explain diffusion --weights {place.root}/20")
    with pytest.raises(learners.CheckpointError, match="is step 20, not 10"):
        w_of(place / "20", step=10)
    with pytest.raises(learners.CheckpointError, match="holds only frozen weights"):
        w_of(place / "frozen-10")


def test_a_step_that_is_linked_or_copied(tmp_path):
    save(tmp_path / "shared", 10, 20, frozen="once")
    save(tmp_path / "whole", 30)
    (tmp_path / "best").symlink_to(tmp_path / "shared/10")
    shutil.copytree(tmp_path / "whole/30", tmp_path / "copy")
    assert [w_of(tmp_path / name) for name in ("best", "copy")] == [10, 30]


def test_of_several_models_in_a_folder_only_model_is_taken(tmp_path):
    def write(name, value, **options):
        learners.export_variables(tmp_path / f"{name}.safetensors", params(w=[value], x=[0]), **options)

    write("model-ema", 2, max_shard_bytes=4)
    assert value_in(tmp_path, allow_unused=True) == 2
    write("other", 3)
    with pytest.raises(learners.CheckpointError, match="several models: model-ema.*, other"):
        value_in(tmp_path)
    for limit in (8, 4):
        write("model", 1, max_shard_bytes=limit)
        assert value_in(tmp_path, allow_unused=True) == 1
    save_file({"w": np.float32([4])}, tmp_path / "model.safetensors")
    with pytest.raises(learners.CheckpointError, match="several models: model.safetensors.index.json, model.safe"):
        value_in(tmp_path)


def test_negative_offsets_are_refused(tmp_path):
    write_raw(tmp_path / "model.safetensors", b"1234", dtype="F8_E4M3", shape=[1], data_offsets=[-2, -1])
    with pytest.raises(learners.CheckpointError, match="damaged safetensors header"):
        value_in(tmp_path)


@pytest.mark.parametrize("prefix", [None, "my-run"])
def test_plain_orbax_gives_its_newest_committed_step(prefix, tmp_path):
    with ocp.CheckpointManager(tmp_path, options=ocp.CheckpointManagerOptions(step_prefix=prefix)) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave(params(w=[step])))
    (tmp_path / "events.out.host_7").touch()
    assert value_in(tmp_path) == 2
    newest = tmp_path / (f"{prefix}_2" if prefix else "2")  # as Orbax leaves it on a mounted bucket until it commits
    (newest / "commit_success.txt").unlink(missing_ok=True)
    metadata = newest / "_CHECKPOINT_METADATA"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"commit_timestamp_nsecs": None}))
    assert value_in(tmp_path) == 1
    for source, step in ((tmp_path, 2), (newest, None)):
        with pytest.raises(learners.CheckpointError, match="has not finished writing"):
            value_in(source, step=step)


def test_other_buckets_are_refused_at_once():
    with pytest.raises(learners.CheckpointError, match="nor one in Cloud Storage"):
        learners.load_variables("s3://bucket/run", LIKE)


def test_a_name_cannot_steer_the_terminal(command, tmp_path):
    save_file({"w\x1b[2J\x9b": np.ones((2, 2), np.float32)}, tmp_path / "model.safetensors")
    with pytest.raises(learners.CheckpointError) as error:
        value_in(tmp_path)
    for text in (str(error.value), command("explain diffusion --weights model.safetensors")):
        assert r"w\x1b[2J\x9b" in text
        assert not {"\x1b", "\x9b"} & set(text)
