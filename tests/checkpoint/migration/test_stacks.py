"""Checkpoints of scanned models. A run through a checkpoint must end where the unrolled twin's does."""

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_close,
    assert_identical,
    both_meshes,
    is_split_as,
    mesh_of,
    put,
    sweep,
)
from tests.support.stack_checkpoints import LOWER_HALF, form, through
from tests.support.stack_configs import ADAFACTOR, EVERYTHING
from tests.support.twins import FROZEN, config, stack_all, train, unrolled, with_stacks

EMA = {"ema": {"decay": 0.5}}


def end_of(directory, first, second, axes, place=lambda tree: tree, migrate=True):
    """Three steps, a checkpoint, and three more. Returns the live and the averaged weights, and the restore."""
    (old, before), (new, after) = form(first, axes[0]), form(second, axes[1])
    restored = through(directory, old, train(old, before, 3, axis=axes[0]), new, place(after), migrate=migrate)
    variables, state, _ = train(new, restored.variables, 3, restored.state, 3, axis=axes[1])
    weights = [variables, *(new.eval_variables(variables, state, average=x) for x in (None, *state.averages))]
    return weights, restored


def assert_like_the_twin(tmp_path, first, second, axes, **options):
    found, restored = end_of(tmp_path / "ours", first, second, axes, **options)
    expected, _ = end_of(tmp_path / "twin", first, second, (None, None))
    assert_close(found, expected if axes[1] is None else [stack_all(x, axes[1]) for x in expected])
    return restored


@pytest.mark.slow
def test_runs_resume_exactly(tmp_path):
    learner, like = form(EVERYTHING, 1)
    run = train(learner, like, 3, axis=1)
    restored = through(tmp_path, learner, run, learner, like)
    assert_identical((restored.variables, restored.state), run[:2])
    for average in ("ema", "top"):
        expected = learner.eval_variables(*run[:2], average=average)
        assert_identical(learners.load_variables(tmp_path, like, average=average), expected)
    assert_identical(learners.load_variables(tmp_path, like, slow=True), learner.eval_variables(*run[:2]))


@pytest.mark.slow
def test_evaluation_weights_of_a_run_are_loaded_into_a_split_stack(tmp_path):
    learner, like = form(config({"name": "schedule_free_adamw", "learning_rate": 0.1}, rules=[FROZEN]), 0)
    run = train(learner, like, 3, axis=0)
    through(tmp_path, learner, run, learner, like)
    like = put(like, mesh_of(x=4), {"params": {"layers": {"kernel": P("x"), "scale": P("x")}, "head": P()}})
    loaded = learners.load_variables(tmp_path, like, slow=True)
    assert_close(loaded, learner.eval_variables(*run[:2]))
    assert is_split_as(loaded["params"]["layers"]["kernel"], P("x"))


@sweep("axis", [0, 1])
def test_stacks_can_be_added_to_a_running_config_and_taken_off(tmp_path, axis):
    recipe = config(ADAM, {"lookahead": True}, averages=EMA, skip={"spike": True})
    old, (new, like) = learners.CompositeLearner(recipe), form(recipe, axis)
    run = train(old, like, 3, axis=axis)
    restored = through(tmp_path / "added", old, run, new, like)
    assert_identical((restored.variables, restored.state), run[:2])
    assert_identical(through(tmp_path / "removed", new, (run[0], restored.state), old, like).state, run[1])
    assert_identical(serialization.from_bytes(new.init(like), serialization.to_bytes(run[1])), run[1])
    assert_identical(train(new, run[0], 1, run[1], axis=axis)[0], train(old, run[0], 1, run[1], axis=axis)[0])
    with learners.Checkpointer(tmp_path / "added", new) as checkpointer:
        checkpointer.save(restored.variables, restored.state)


@pytest.mark.parametrize("axis", [0, 1])
def test_adafactor_keeps_its_statistics_when_stacks_are_added(tmp_path, axis):
    recipe = config(ADAFACTOR | {"min_dim_size_to_factor": 6})
    old, (new, like) = learners.CompositeLearner(recipe), form(recipe, axis)
    run = train(old, like, 3, axis=axis)
    before, after = (x.learners["main"].optimizer[0][0] for x in (run[1], through(tmp_path, old, run, new, like).state))
    assert_identical(after.v_row["layers"]["kernel"], before.v_row["layers"]["kernel"])
    assert_identical(after.v_col["layers"]["kernel"], jnp.moveaxis(before.v_col["layers"]["kernel"], axis, 0))


@pytest.mark.slow
def test_a_mask_that_cuts_a_stack_needs_no_migration(tmp_path):
    first = config(ADAM | {"name": "adamw"})
    second = config(ADAM | {"name": "adamw", "weight_decay": 0.5, "mask": {"match": "layers/[12]/.*"}})
    assert_like_the_twin(tmp_path, first, second, (0, 0), migrate=False)


@pytest.mark.parametrize("optimizer", [ADAM, SGD | {"momentum": 0.9}, ADAFACTOR], ids=lambda x: x["name"])
@pytest.mark.slow
def test_layers_can_be_unfrozen(tmp_path, optimizer):
    first, second = config(optimizer, rules=[LOWER_HALF], averages=EMA), config(optimizer, averages=EMA)
    restored = assert_like_the_twin(tmp_path, first, second, (1, 1))
    assert "layers/{0..1}/kernel: copy of average 'ema'" in restored.report.fresh
    learner, like = form(second, 1)
    with pytest.raises(learners.CheckpointError, match="migrate=True"):
        learners.Checkpointer(tmp_path / "ours", learner).restore(like)
    again = through(tmp_path / "again", learner, (restored.variables, restored.state), learner, like)
    assert_identical(again.state, restored.state)


@pytest.mark.parametrize("axes", [(None, 1), (0, None), (0, 1)], ids=str)
@pytest.mark.slow
def test_a_checkpoint_moves_between_the_forms(tmp_path, axes):
    report = assert_like_the_twin(tmp_path, EVERYTHING, EVERYTHING, axes).report
    assert (report.fresh, report.dropped, bool(report.moved)) == ([], [], None in axes)


def test_a_run_without_stacks_moves_to_the_unrolled_form(tmp_path):
    old, like = learners.CompositeLearner(config()), stack_all(unrolled())
    new = learners.CompositeLearner(config(stacks=[{"match": "layers", "optional": True}]))
    restored = through(tmp_path, old, train(old, like, 3, axis=0), new, unrolled(), migrate=True)
    assert_close(train(new, restored.variables, 2, restored.state, 3)[0], train(old, unrolled(), 5)[0])


def test_a_rename_reaches_single_layers(tmp_path):
    def as_in_linen(tree):
        return {"params": {"head": tree["head"], **{f"layers_{n}": x for n, x in tree["layers"].items()}}}

    (scanned, like), plain = form(config(), 0), learners.CompositeLearner(config())
    run, target = train(scanned, like, 3, axis=0), as_in_linen(unrolled()["params"])
    out = through(tmp_path / "a", scanned, run, plain, target, migrate=True, rename={r"layers/(.*)": r"layers_\1"})
    assert_close(out.variables, as_in_linen(train(plain, unrolled(), 3)[0]["params"]))
    rename = {r"layers_(.*)": r"layers/\1"}
    back = through(tmp_path / "b", plain, (out.variables, out.state), scanned, like, migrate=True, rename=rename)
    assert_identical((back.variables, back.state), run[:2])


def test_a_stack_can_grow(tmp_path):
    learner, like = form(config(averages=EMA), 0)
    run, deeper = train(learner, like, 3, axis=0), stack_all(unrolled(6))
    found = through(tmp_path, learner, run, learner, deeper, migrate=True).variables["params"]["layers"]["kernel"]
    assert_identical(found, deeper["params"]["layers"]["kernel"].at[:4].set(run[0]["params"]["layers"]["kernel"]))


@pytest.mark.slow
@both_meshes
def test_layers_are_unfrozen_onto_a_mesh_and_into_host_memory(tmp_path, kind):
    def place(tree):
        specs = {"params": {"layers": {"kernel": P("x"), "scale": P(None, "x")}, "head": P()}}
        return put(tree, mesh_of(kind, x=4), specs)

    first = config(rules=[LOWER_HALF], averages=EMA)
    second = config(own={"offload": True}, rules=[FROZEN], averages=EMA)
    state = assert_like_the_twin(tmp_path, first, second, (None, 0), place=place).state
    assert is_split_as(state.averages["ema"].copies["params"]["layers/{2..3}/kernel"], P(None, "x"))
    assert {x.sharding.memory_kind for x in jax.tree.leaves(state.learners) if x.ndim} == {"pinned_host"}


@pytest.mark.slow
def test_a_batched_run_is_unfrozen(tmp_path):
    (old, like), (new, _) = form(config(rules=[LOWER_HALF], averages=EMA), 1), form(config(averages=EMA), 1)
    members = jax.tree.map(lambda x: jnp.stack([x, 2 * x]), like)
    run = jax.vmap(lambda variables: train(old, variables, 2, axis=1))(members)
    whole = through(tmp_path / "all", old, run, new, members, migrate=True)
    one = through(tmp_path / "one", old, jax.tree.map(lambda x: x[1], run), new, like, migrate=True)
    assert_identical(jax.tree.map(lambda x: x[1], (whole.variables, whole.state)), (one.variables, one.state))


@pytest.mark.slow
def test_master_weights_follow_their_layers(tmp_path):
    (old, like), (new, _) = form(config(own={"master_weights": True}, rules=[FROZEN]), 0), form(config(), 0)
    run = train(old, optax.tree.cast(like, jnp.bfloat16), 2, axis=0)
    kernel = through(tmp_path, old, run, new, like, migrate=True).variables["params"]["layers"]["kernel"]
    assert_identical(kernel[1:], run[1].learners["main"].master["layers/{1..3}/kernel"])
    assert_identical(kernel[0], jnp.float32(run[0]["params"]["layers"]["kernel"][0]))


def test_plain_orbax_stores_runs(tmp_path):
    learner, like = form(config(rules=[FROZEN], averages=EMA), 0)
    state = train(learner, like, 2, axis=0)[1]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        assert_identical(checkpointer.restore(tmp_path / "state", learner.init(like)), state)


def test_arrays_that_come_from_one_stack_each_keep_their_own_precision(tmp_path):
    learner = with_stacks(config())
    variables, state, _ = train(learner, stack_all(unrolled()), 1, axis=0)
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(variables, state)
    rules = [{"match": "layers/0/.*", "learner": "narrow"}, {"learner": "wide"}]
    both = {"narrow": {"optimizer": ADAM, "state_dtype": "bfloat16"}, "wide": {"optimizer": ADAM}}
    averages = {"coarse": {"match": "layers/0/.*", "decay": 0.9, "dtype": "bfloat16"}, "ema": {"decay": 0.9}}
    new = with_stacks({"rules": rules, "learners": both, "averages": averages})
    restored = learners.Checkpointer(tmp_path, new).restore(variables, migrate=True)
    assert_identical(new.eval_variables(restored.variables, restored.state, average="ema"), variables)
    before, after = (optax.tree.get(x.learners[name], "mu") for x, name in [(state, "main"), (restored.state, "wide")])
    assert_identical(jax.tree.leaves(after["layers"]), [x[1:] for x in jax.tree.leaves(before["layers"])])


def test_one_number_for_a_whole_stack_goes_to_each_layer(tmp_path):
    variables, settings = stack_all(unrolled()), config({"name": "novograd", "learning_rate": 0.1})
    old, new = learners.CompositeLearner(settings), with_stacks(settings)
    run = train(old, variables, 1, axis=0)
    restored = through(tmp_path, old, run, new, variables)
    before, after = (jax.tree.leaves(optax.tree.get(x.learners, "nu")["layers"]) for x in (run[1], restored.state))
    assert_identical(after, [jnp.full(4, x) for x in before])
