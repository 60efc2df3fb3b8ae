"""Checkpoints of int8 and bfloat16 state."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import (
    ADAM,
    assert_identical,
    both_meshes,
    is_split_as,
    mesh_of,
    put,
    random_tree,
    run,
    single,
    sweep,
)
from tests.support.int8 import INT8, moment, value_of
from tests.support.stack_checkpoints import LOWER_HALF, form, through
from tests.support.twins import FROZEN, config, stack_all, train, unrolled

VARIABLES = {"params": random_tree(w=(8, 16), bias=(16,))}


def stored_as(dtype, **own):
    return single(ADAM, {"state_dtype": dtype, "rounding": "stochastic", **own})


def values(state, name):
    found = moment(state, name)
    return value_of(found) if hasattr(found, "codes") else np.float64(found)


@pytest.mark.slow
def test_a_resumed_run_is_exact_by_any_means_of_storage(tmp_path):
    learner = single(ADAM, INT8, averages={"ema": {"decay": 0.99, "dtype": "bfloat16", "rounding": "stochastic"}})
    like = optax.tree.cast(VARIABLES, jnp.bfloat16)
    variables, state = run(learner, like, 3)
    restored = through(tmp_path / "ours", learner, (variables, state), learner, like)
    assert_identical(run(learner, restored.variables, 3, restored.state, 3), run(learner, like, 6))

    assert_identical(serialization.from_bytes(learner.init(like), serialization.to_bytes(state)), state)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "plain", state)
        checkpointer.wait_until_finished()
        assert_identical(checkpointer.restore(tmp_path / "plain", learner.init(like)), state)


@sweep(("before", "after"), list(itertools.permutations(["float32", "bfloat16", "int8"], 2)))
def test_state_moves_between_types(tmp_path, before, after):
    saved = run(stored_as(before), VARIABLES, 3)
    with pytest.raises(learners.CheckpointError, match="w: adam mu.*cast from"):
        through(tmp_path, stored_as(before), saved, stored_as(after), VARIABLES)
    restored = learners.Checkpointer(tmp_path, stored_as(after)).restore(VARIABLES, migrate=True)
    assert restored.report.fresh == restored.report.dropped == []
    tolerance = {"float32": 1e-6, "bfloat16": 2**-8, "int8": 0.08}[after]
    for name in ("mu", "nu"):
        np.testing.assert_allclose(values(restored.state, name), values(saved[1], name), rtol=tolerance)
    assert run(stored_as(after), restored.variables, 1, restored.state)[1].applied == 4


@pytest.mark.slow
@both_meshes
def test_it_is_converted_in_its_shards_and_in_host_memory(tmp_path, kind):
    like = put(VARIABLES, mesh_of(kind, x=4, y=2), {"params": {"w": P("x", "y"), "bias": P()}})
    wide, narrow = stored_as("float32", offload=True), stored_as("int8", offload=True)
    there = through(tmp_path / "wide", wide, run(wide, VARIABLES, 2), narrow, like, migrate=True)
    assert all(map(is_split_as, moment(there.state, "mu"), (P("x", "y"), P("x"))))
    back = through(tmp_path / "narrow", narrow, (there.variables, there.state), wide, like, migrate=True)
    assert {x.sharding.memory_kind for each in (there, back) for x in jax.tree.leaves(moment(each.state, "mu"))} == {
        "pinned_host"
    }
    np.testing.assert_allclose(values(back.state, "mu"), values(there.state, "mu"), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(None, 1), (-1, None), (0, 0)], ids=str)
def test_codes_follow_their_layers_exactly(tmp_path, axes):
    recipes = [config({"name": "sgd", "learning_rate": 1, "momentum": 0.5}, INT8, [x]) for x in (LOWER_HALF, FROZEN)]

    def end(directory, axes):
        (old, before), (new, after) = map(form, recipes, axes)
        restored = through(directory, old, train(old, before, 2, axis=axes[0]), new, after, migrate=True)
        return train(new, restored.variables, 2, restored.state, 2, axis=axes[1])[0]

    expected = end(tmp_path / "twin", (None, None))
    assert_identical(end(tmp_path / "ours", axes), expected if axes[1] is None else stack_all(expected, axes[1]))


@sweep("axis", [1, -1])
def test_adding_stacks_keeps_the_moments(tmp_path, axis):
    old, (new, like) = learners.CompositeLearner(config(own=INT8)), form(config(own=INT8), axis)
    saved = train(old, like, 2, axis=axis, like=unrolled())
    state = through(tmp_path, old, saved, new, like).state
    before, after = (moment(each, "nu", "layers") for each in (saved[1], state))
    np.testing.assert_allclose(after["scale"], value_of(before["scale"]), rtol=1e-6)
    largest_of_each_row = np.moveaxis(value_of(before["kernel"]), axis, 0).max(-1)
    np.testing.assert_allclose(after["kernel"].scale, largest_of_each_row, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [("float32", "int8"), ("int8", "bfloat16"), ("int8", "int8")])
def test_a_batched_run(tmp_path, before, after):
    old, new, members = stored_as(before), stored_as(after), jax.tree.map(lambda x: jnp.stack([x, 2 * x]), VARIABLES)
    saved = jax.vmap(lambda v: old.update(v, old.init(v), v["params"]))(members)
    whole = through(tmp_path / "all", old, saved, new, members, migrate=True)
    one = through(tmp_path / "one", old, jax.tree.map(lambda x: x[1], saved), new, VARIABLES, migrate=True)
    assert_identical(jax.tree.map(lambda x: x[1], whole.state), one.state)
