"""Every way to read weights gives the same ones, also after a late load and beside idle learners.

LEARNERS_SEEDS=200 with -m '' tries more random runs.
"""

import copy
import os
import random
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import jax_utils
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file

import learners
from learners.checkpoint import snapshot
from learners.variables.containers import Variables
from learners.variables.learner_state import caught_up
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_close,
    assert_identical,
    both_meshes,
    mesh_of,
    params,
    put,
    random_like,
    single,
    sweep,
)

FREE = {"name": "schedule_free_adamw", "learning_rate": 0.1}
SAM = {"name": "sam", "optimizer": ADAM, "adv_optimizer": SGD}


def draw_learner(rng):
    optimizer = rng.choice([ADAM, ADAM, SGD | {"momentum": 0.5}, FREE, SAM])
    own = {"optimizer": optimizer, "start_step": rng.choice([0, 0, 3, 99]), "master_weights": rng.random() < 0.6}
    can_look_ahead = optimizer not in (FREE, SAM)
    return own | ({"lookahead": {"period": 2}} if can_look_ahead and rng.random() < 0.7 else {})


def draw_config(rng):
    rules = [{"match": "stack/0", "update": "none"}, {"match": "a|stack/1", "learner": "x"}, {"learner": "y"}]
    average = {"decay": 0.8, "start_step": rng.choice([0, 4]), "debias": rng.random() < 0.5}
    return {
        "stacks": [{"match": "stack"}],
        "rules": rules,
        "learners": {name: draw_learner(rng) for name in "xy"},
        "averages": {"ema": average | {"match": rng.choice([".*", "a|stack/2"])}},
    }


def exported(command, directory, options=""):
    command(f"export {directory} out.safetensors {options}")
    return {"params": load_file("out.safetensors")}


def saved(directory, learner, *run):
    with learners.Checkpointer(directory, learner) as checkpointer:
        checkpointer.save(*run)
    return directory


def migrated(directory, config, like):
    """What the new learner reads after a migration: the live weights, those to evaluate, and each average."""
    learner = learners.CompositeLearner(config)
    restored = learners.Checkpointer(directory, learner).restore(like, migrate=True)
    names = None, *learner.config.averages
    found = {name: learner.eval_variables(restored.variables, restored.state, average=name) for name in names}
    return found | {"live": restored.variables}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@sweep("seed", range(int(os.environ.get("LEARNERS_SEEDS", "12"))))
def test_all_readers_agree_in_a_random_run(seed, command, monkeypatch):
    rng = random.Random(seed)
    if seed % 3 == 1:  # as release 0.1.0 stored it
        monkeypatch.setattr(snapshot, "caught_up", lambda state, leaves: state)
    config, dtype = draw_config(rng), rng.choice([jnp.bfloat16, jnp.bfloat16, jnp.float32])
    variables = optax.tree.cast(params(a=np.zeros(3), b=0, stack=np.zeros((3, 2))), dtype)
    learner, tolerance = learners.CompositeLearner(config), 1e-2 if dtype == jnp.bfloat16 else 1e-5
    state, update = learner.init(variables), jax.jit(learner.update, static_argnames="only")
    for stop in range(3):
        for _ in range(rng.choice([0, 1, 3])):
            grads = random_like(variables["params"], rng.randrange(99))
            variables, state, _ = update(variables, state, grads, only=rng.choice([None, "x"]))
            variables = random_like(variables, rng.randrange(99)) if rng.random() < 0.2 else variables
        variables = random_like(variables, rng.randrange(99)) if rng.random() < 0.7 else variables
        directory = saved(f"run{stop}", learner, variables, state)

        expected = {name: learner.eval_variables(variables, state, average=name) for name in (None, "ema")}
        expected["live"] = variables
        for name, path in (("x", "a"), ("y", "b")):
            if state.learners[name].updates == 0:
                assert_close(expected[None]["params"][path], variables["params"][path], tolerance)
        for name, choice, option in ((None, {}, ""), ("live", {"slow": False}, "--no-slow")):
            assert_close(learners.load_variables(directory, variables, **choice), expected[name], tolerance)
            assert_close(exported(command, directory, option), expected[name], tolerance)
        assert_close(learners.load_variables(directory, variables, average="ema"), expected["ema"], tolerance)
        assert_close(exported(command, directory, "--average ema"), expected["ema"], tolerance)

        wider = copy.deepcopy(config)
        wider["averages"]["new"] = {"decay": 0.9, "init": "zeros"}
        found = migrated(directory, wider, optax.tree.cast(variables, jnp.float32))
        for name, weights in (expected | {"new": variables}).items():
            assert_close(found[name], weights, tolerance)

        # optax's state holds neither averages nor lookahead's slow weights, so those start from the live ones.
        chains = [own.optimizer for own in caught_up(state, Variables(variables).leaves).learners.values()]
        adopted = learner.adopt(variables, chains, step=int(state.applied))
        assert_identical(learner.eval_variables(variables, adopted, average="ema"), variables)
        for name, path in (("x", "a"), ("y", "b")):
            source = variables if "lookahead" in config["learners"][name] else expected[None]
            assert_close(learner.eval_variables(variables, adopted)["params"][path], source["params"][path], tolerance)


IDLE = {"optimizer": SGD, "master_weights": True, "lookahead": True, "start_step": 5}
LATE = {
    "rules": [{"match": "head", "learner": "head"}, {"learner": "body"}],
    "learners": {"head": {"optimizer": SGD | {"learning_rate": 0.1}, "master_weights": True}, "body": IDLE},
}
SEVENS = optax.tree.cast(params(body=[7, 7], head=[7, 7]), jnp.bfloat16)


def late_run():
    """The body is loaded before its first update, and the head after it."""
    learner, zeros = learners.CompositeLearner(LATE), optax.tree.zeros_like(SEVENS)
    _, state, _ = learner.update(SEVENS, learner.init(zeros), SEVENS["params"])
    return learner, SEVENS, state


@pytest.mark.parametrize("release", ["this one", "0.1.0"])
def test_a_checkpoint_holds_the_weights_that_were_loaded_late(release, tmp_path):
    if release == "0.1.0":  # it is `late_run`, as that release saved it
        shutil.copytree(Path(__file__).parents[1] / "data" / "format_3_late_weights", tmp_path, dirs_exist_ok=True)
    else:
        state = learners.Checkpointer(saved(tmp_path, *late_run()), late_run()[0]).restore(SEVENS).state
        assert state.learners["body"].slow["body"].tolist() == state.learners["head"].master["head"].tolist() == [7, 7]
    with_average = LATE | {"averages": {"ema": {"decay": 0.9}}}
    for like in (SEVENS, optax.tree.cast(SEVENS, jnp.float32)):
        assert_identical(list(migrated(tmp_path, with_average, like).values()), [like] * 3)
    assert_identical(learners.load_variables(tmp_path, SEVENS, slow=True), SEVENS)


@both_meshes
@sweep("is_refreshed", [True, False], quick=[False])
def test_in_some_layers_of_a_split_stack(kind, is_refreshed, tmp_path, monkeypatch):
    if not is_refreshed:
        monkeypatch.setattr(snapshot, "caught_up", lambda state, leaves: state)
    rules = [{"match": "stack/0", "update": "none"}, {"learner": "all"}]
    config = {"stacks": [{"match": "stack"}], "rules": rules, "learners": {"all": IDLE | {"offload": True}}}
    loaded = optax.tree.cast(params(stack=np.arange(16).reshape(4, 4)), jnp.bfloat16)
    loaded, learner = put(loaded, mesh_of(kind, x=2, y=2), P("x", "y")), learners.CompositeLearner(config)
    saved(tmp_path, learner, loaded, learner.init(jax.tree.map(lambda x: 0 * x, loaded)))
    wide = optax.tree.cast(loaded, jnp.float32)
    assert_identical(list(migrated(tmp_path, config, wide).values()), [wide] * 2)
    assert_identical(learners.load_variables(tmp_path, loaded), loaded)


@sweep("is_refreshed", [True, False], quick=[True, False])
def test_each_member_of_a_batched_run_follows_until_its_own_first_update(is_refreshed, tmp_path, monkeypatch):
    if not is_refreshed:
        monkeypatch.setattr(snapshot, "caught_up", lambda state, leaves: state)
    learner, zeros = single(own={"lookahead": True}, averages={"ema": {"decay": 0.5}}), params(w=[0, 0])
    _, state, _ = jax.vmap(learner.update)(zeros, jax.vmap(learner.init)(zeros), {"w": jnp.array([np.nan, 2])})
    saved(tmp_path, learner, params(w=[7, 8]), state)
    assert_identical(learners.load_variables(tmp_path, zeros, average="ema"), params(w=[7, -1]))
    assert_identical(learners.load_variables(tmp_path, zeros), params(w=[7, 0]))


@sweep("decay", [{"name": "ema_warmup", "decay": 0.999}, 0.999, {"name": "uniform_average"}])
def test_an_adopted_run_starts_its_averages_from_the_weights(decay, tmp_path):
    learner, variables = (
        single(ADAM, {"lookahead": True}, averages={"ema": {"decay": decay, "init": "zeros"}}),
        params(w=1),
    )
    state = learner.adopt(variables, optax.adam(0.1).init(variables["params"]), step=100_000)
    for _ in range(2):
        assert learner.eval_variables(variables, state, average="ema") == learner.eval_variables(variables, state)
        variables, state, _ = learner.update(variables, state, {"w": 0.0})
    assert learners.load_variables(saved(tmp_path, learner, variables, state), variables, average="ema") == params(w=1)


def test_a_schedule_free_run_gives_the_weights_that_optax_evaluates(command):
    tx, learner, variables = optax.contrib.schedule_free_adamw(0.1), single(FREE), params(w=0)
    theirs, their_state, state = variables["params"], tx.init(variables["params"]), learner.init(variables)
    for _ in range(20):
        variables, state, _ = learner.update(variables, state, {"w": 1.0})
        updates, their_state = tx.update({"w": jnp.ones(())}, their_state, theirs)
        theirs = optax.apply_updates(theirs, updates)
    directory = saved("run", learner, variables, state)
    expected = {"params": optax.contrib.schedule_free_eval_params(their_state, theirs)}
    assert_close([learners.load_variables(directory, variables), exported(command, directory)], [expected] * 2)
    assert_close(
        [expected, learners.load_variables(directory, variables, slow=False)], [params(w=-1.05), params(w=-1.145)]
    )


def test_adapters_are_not_dropped_without_a_word(tmp_path):
    base, with_lora = params(kernel=1), params(kernel=1, lora_a=2, lora_b=3)
    saved(tmp_path, single(), with_lora, single().init(with_lora))
    with pytest.raises(learners.CheckpointError, match="(?s)lora_a: left over.*lora_b: left over"):
        learners.load_variables(tmp_path, base)
    assert learners.load_variables(tmp_path, base, allow_unused="lora_.") == base


def test_statistics_that_only_a_field_holds_are_exported(command):
    class State(learners.TrainState):
        batch_stats: dict

    statistics = {"norm": {"mean": jnp.array([5.0])}}
    ts = State.create(apply_fn=None, variables=params(w=[1]), learner=single(), batch_stats=statistics)
    learners.export_variables("direct.safetensors", ts.variables)
    for found in (exported(command, saved("run", ts.learner, ts))["params"], load_file("direct.safetensors")):
        assert {name: x.tolist() for name, x in found.items()} == {"w": [1], "norm.mean": [5]}
    assert_identical(*(exported(command, x) for x in (saved("pmap", ts.learner, jax_utils.replicate(ts)), "run")))
    assert ts.with_state(ts.variables, ts.opt_state).apply_gradients(grads=ts.params).params["w"] == 0
    assert_identical(learners.load_variables("run", optax.tree.zeros_like(ts.variables)), ts.variables)
    assert_identical(learners.Checkpointer("run", ts.learner).restore(ts).train_state.variables, ts.variables)


def test_the_axis_of_devices_is_not_exported(command):
    variables, devices = params(w=[1, 2, 3]), jax.devices("cpu")[:2]
    replicated = jax_utils.replicate((variables, single().init(variables)), devices)
    with pytest.raises(learners.CheckpointError, match="a copy for each device.*unreplicate"):
        learners.export_variables("direct.safetensors", replicated[0])
    assert_identical(exported(command, saved("replicas", single(), *replicated)), variables)

    members = params(w=[[1, 2, 3], [4, 5, 6]])
    assert_identical(exported(command, saved("sweep", single(), members, replicated[1])), members)
    learners.export_variables("split.safetensors", put(members, mesh_of(x=2), P("x")))
    assert_identical(load_file("split.safetensors"), members["params"])


def test_weights_in_host_memory_are_saved(tmp_path):
    learner, variables, state = late_run()
    on_host = jax.tree.map(lambda x: jax.device_put(x, x.sharding.with_memory_kind("pinned_host")), (variables, state))
    assert_identical(learners.load_variables(saved(tmp_path, learner, *on_host), SEVENS), SEVENS)
