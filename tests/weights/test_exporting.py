import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file

import learners
from tests.support import twins
from tests.support.helpers import assert_close, assert_identical, mesh_of, params, put, random_tree, run, single
from tests.support.models import NnxNet, as_linen


def test_names_layouts_and_types(tmp_path):
    tree = {"params": {"dense": random_tree(kernel=(8, 4))}, "counts": {"dense": {"kernel": jnp.arange(8)}}}
    options = {"rename": {"(.*)/kernel": r"\1/weight"}, "transform": lambda path, array: array.T, "dtype": "bfloat16"}
    learners.export_variables(tmp_path / "new/m.safetensors", put(tree, mesh_of(x=8), P("x")), **options)
    expected = {"dense.weight": jnp.bfloat16(tree["params"]["dense"]["kernel"].T), "counts.dense.weight": jnp.arange(8)}
    assert_identical(load_file(tmp_path / "new/m.safetensors"), expected)
    (tmp_path / "other").touch()
    assert (tmp_path / "new/m.safetensors").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_an_nnx_model_comes_back(place):
    model = NnxNet()
    nnx.update(model, jax.tree.map(lambda x: x + 1, nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat))))
    learners.export_variables(f"{place.root}/m.safetensors", model, max_shard_bytes=100)
    assert_identical(as_linen(learners.load_variables(place.root, NnxNet())), as_linen(model))


def test_shards_an_index_and_replacing_an_export(tmp_path):
    tree, path = {"params": random_tree(a=(4,), b=(4,), c=(4,))}, tmp_path / "m.safetensors"

    def export(tree, size):
        learners.export_variables(path, tree, max_shard_bytes=size)
        assert_identical(learners.load_variables(path, tree), tree)
        return sorted(file.name for file in tmp_path.iterdir())

    assert export(tree, 100) == ["m.safetensors"]
    shards = [f"m-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert export(jax.tree.map(jnp.sin, tree), 32) == [*shards, "m.safetensors.index.json"]
    index = json.loads((tmp_path / "m.safetensors.index.json").read_text())
    assert index == {"metadata": {"total_size": 48}, "weight_map": {"a": shards[0], "b": shards[0], "c": shards[1]}}
    with pytest.raises(learners.CheckpointError, match="c holds values beyond the range of float16"):
        learners.export_variables(path, params(a=[1], b=[1], c=[1e6]), dtype="float16", max_shard_bytes=4)
    assert_identical(learners.load_variables(tmp_path, tree), jax.tree.map(jnp.sin, tree))
    assert export(tree, 100) == ["m.safetensors"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.bin", {}, "must end in .safetensors"),
        ("m.safetensors", {"dtype": "int8"}, "floating-point type"),
        ("m.safetensors", {"dtype": "bf16"}, "floating-point type"),
        ("m.safetensors", {"select": "x"}, "fits no leaf"),
        ("m.safetensors", {"select": "*"}, "not globs"),
        ("m.safetensors", {"rename": {".*": "same"}}, "would be written as same"),
    ],
)
def test_mistakes(name, options, message, tmp_path):
    with pytest.raises((learners.CheckpointError, learners.ConfigError), match=message):
        learners.export_variables(tmp_path / name, params(a=1, b=2), **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.slow
def test_the_command_writes_live_slow_and_averaged_layers(axis, command, tmp_path):
    own = {"lookahead": {"period": 2}}
    recipe = twins.config(own=own, rules=[twins.FROZEN], averages={"ema": {"decay": 0.5}})
    learner, twin = twins.with_stacks(recipe, axis), learners.CompositeLearner(recipe)
    scanned = twins.train(learner, twins.stack_all(twins.unrolled(), axis), 3, axis=axis)[:2]
    unrolled = twins.train(twin, twins.unrolled(), 3)[:2]
    with learners.Checkpointer("run", learner) as checkpointer:
        checkpointer.save(*scanned)

    def kernels(variables):
        return {
            f"layers.{n}.kernel": np.asarray(layer["kernel"]).T for n, layer in variables["params"]["layers"].items()
        }

    options = {"--no-slow": unrolled[0], "--slow": twin.eval_variables(*unrolled), "": twin.eval_variables(*unrolled)}
    options["--average ema"] = twin.eval_variables(*unrolled, average="ema")
    for option, expected in options.items():
        command(f"export run out.safetensors {option} --unroll --select .*/kernel --transpose .*")
        assert_close(load_file("out.safetensors"), kernels(expected))
    command("export run out.safetensors --step 3 --no-slow")
    assert_identical(learners.load_variables("out.safetensors", scanned[0]), scanned[0])
    learners.export_variables("out.safetensors", scanned[0], stacks=learner.config.stacks)
    assert_close(learners.load_variables("out.safetensors", unrolled[0]), unrolled[0])
    assert "matches none" in command("export run out.safetensors --transpose .*/weight", status=2)
    assert "Did you mean 'ema'" in command("export run out.safetensors --average emma", status=2)


def test_evaluation_weights_that_are_computed_keep_the_models_type(command):
    learner = single({"name": "schedule_free_adamw", "learning_rate": 0.01})
    variables, state = run(learner, {"params": {"w": jnp.ones(6, jnp.bfloat16)}}, 3)
    with learners.Checkpointer("run", learner) as checkpointer:
        checkpointer.save(variables, state)
    command("export run m.safetensors --slow")
    assert_identical(load_file("m.safetensors"), learner.eval_variables(variables, state)["params"])
