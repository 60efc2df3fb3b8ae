"""States that a trainer has stored with plain Orbax or Flax. The oracles are optax, and a Checkpointer's `restore`."""

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import nnx
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1 as ocp_v1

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
    random_like,
    random_tree,
    run,
    run_optax,
    single,
    sweep,
)
from tests.support.models import NnxNet, X, as_linen, nnx_loss

# Some parameters have the names of optax's fields, and of a box's key.
TREE = {
    "layers": random_tree(kernel=(3, 4, 5), value=(3, 4)),
    "head": random_tree(1, kernel=(3, 2), scale=(2,)),
    **random_tree(2, mu=(2, 2), count=(), mean=()),
}
STACKS = [{"match": "layers", "axis": 1}]
EMA = {"ema": {"decay": 0.5}}
MUON = {"name": "muon", "learning_rate": 0.1}
LION = {"name": "lion", "learning_rate": 0.1}


def two(matrices=MUON, rest=ADAM, own=None, match=r"(layers/\d|head)/kernel", first_rules=(), **config):
    rules = [*first_rules, {"match": match, "learner": "matrices"}, {"learner": "rest"}]
    optimizers = {"matrices": {"optimizer": matrices}, "rest": {"optimizer": rest, **(own or {})}}
    return learners.CompositeLearner({"stacks": STACKS, "rules": rules, "learners": optimizers} | config)


def stored(path, tree):
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(path / "7", tree)
    return path / "7"


def trained(learner, path, steps=3, tree=TREE):
    variables, state = run(learner, {"params": tree}, steps)
    return variables, state, stored(path, {"params": variables["params"], "opt_state": ({}, state), "step": steps})


LOWEST_FROZEN = [{"match": "layers/0/.*", "update": "none"}]
ONE_SCALED = [{"match": "layers/2/.*", "scale": 0.5}]
UNCHANGED = {
    "spans": two(first_rules=LOWEST_FROZEN, lr_scales=ONE_SCALED, averages=EMA, skip={"spike": True}),
    "int8": two(own={"state_dtype": "int8", "lookahead": {"period": 2}}, lr_scales=ONE_SCALED),
    "factors": two(
        {"name": "soap", "learning_rate": 0.1}, {"name": "adafactor", "learning_rate": 0.1, "min_dim_size_to_factor": 2}
    ),
    "normuon": two(
        {"name": "normuon", "learning_rate": 0.1}, {"name": "schedule_free_adamw"}, first_rules=LOWEST_FROZEN
    ),
    "stages": two(own={"lookahead": {"period": 2, "momentum": 0.5}}, accumulate=2),
    "twice": two(SGD, [{"name": "scale_by_adam"}, ADAM], {"offload": True}),
    "noise": two(rest=[{"name": "add_noise", "eta": 0.1, "gamma": 0.5, "key": 0}, ADAM]),
    "slashes": single(rules=[{"learner": "a/b"}], learners={"a/b": {"optimizer": ADAM}}, averages={"c/d": EMA["ema"]}),
    "coupled": two(rest={"name": "prodigy"}),
}


@sweep("name", UNCHANGED, quick=["spans", "int8"])
def test_a_state_under_the_same_config_comes_back_whole(name, tmp_path):
    learner = UNCHANGED[name]
    variables, state, path = trained(learner, tmp_path)
    assert_identical(learner.adopt(variables, path), state)
    assert_identical(learner.adopt(variables, state), state)
    assert_identical(learner.adopt(variables, flax.serialization.to_state_dict(state)), state)


@pytest.mark.slow
def test_an_offloaded_state_is_adopted_onto_the_device():
    variables, state = run(two(own={"offload": True}), {"params": TREE}, 3)
    adopted = two().adopt(variables, state)
    assert_identical(adopted, state)
    assert {array.sharding.memory_kind for array in jax.tree.leaves(adopted)} == {"device"}


SPANS = {"lr_scales": ONE_SCALED, "averages": EMA}
EDITS = {
    "a scale for one layer": (two(averages=EMA), two(**SPANS), False),
    "no more scale": (two(**SPANS), two(averages=EMA), False),
    "weight decay": (two(), two(rest=ADAM | {"name": "adamw", "mask": {"ndim": 2}}), False),
    "a clip in front": (two(), two(rest=[{"name": "clip", "max_delta": 1}, ADAM]), False),
    "a layer thaws": (two(first_rules=LOWEST_FROZEN, averages=EMA), two(averages=EMA), True),
    "a layer freezes": (two(averages=EMA), two(first_rules=LOWEST_FROZEN, averages=EMA), True),
    "a new average": (two(), two(**SPANS), True),
    "another optimizer": (two(), two(rest=LION), True),
    "leaves move": (two(ADAM), two(ADAM, match=r"layers/[01]/kernel"), True),
    "learners merge": (two(ADAM), single(ADAM, stacks=STACKS), True),
    "int8": (two(), two(own={"state_dtype": "int8"}), True),
    "lookahead": (two(), two(own={"lookahead": True}), True),
}


@sweep("name", EDITS, quick=["a scale for one layer", "a layer thaws"])
def test_an_edited_config_gets_what_a_restore_gives(name, tmp_path):
    old, new, needs_migration = EDITS[name]
    variables, state, path = trained(old, tmp_path / "plain")
    with learners.Checkpointer(tmp_path / "ours", old) as checkpointer:
        checkpointer.save(variables, state)
    expected = learners.Checkpointer(tmp_path / "ours", new).restore(variables, migrate=needs_migration).state
    for source in (path, state):
        if needs_migration:
            with pytest.raises(learners.CheckpointError, match="migrate=True"):
                new.adopt(variables, source)
        assert_identical(new.adopt(variables, source, needs_migration), expected)


def test_cohorts_come_back(tmp_path):
    learner = two(averages=EMA)
    variables, state = run(learner, {"params": TREE}, 2)
    state = learner.reset(variables, state, "rest", select="layers/1/value|mu")
    variables, state = run(learner, variables, 1, state)
    adopted = learner.adopt(variables, stored(tmp_path, state))
    assert_identical(run(learner, variables, 2, adopted)[0], run(learner, variables, 2, state)[0])


def test_a_momentum_that_moves_behind_the_rate_is_not_carried_over(tmp_path):
    variables, _, path = trained(single(SGD | {"learning_rate": 1e-3, "momentum": 0.9}), tmp_path)
    moved = single([{"name": "scale_by_learning_rate", "learning_rate": 1e-3}, {"name": "trace", "decay": 0.9}])
    with pytest.raises(learners.CheckpointError, match="Started afresh"):
        moved.adopt(variables, path)


def test_a_changed_model_keeps_the_state_of_its_other_leaves(tmp_path, caplog):
    learner, old = (
        single(ADAM, averages=EMA),
        {"body": random_tree(kernel=(3,)), "kernel": jnp.ones(3), "old": {"kernel": jnp.ones(3)}},
    )
    variables, state, path = trained(learner, tmp_path, tree=old)
    del variables["params"]["old"]
    adopted = learner.adopt(variables, path, migrate=True)
    moments = state.learners["main"].optimizer[0][0].mu
    assert_identical(adopted.learners["main"].optimizer[0][0].mu, {name: moments[name] for name in ("body", "kernel")})
    assert "old/kernel: adam mu" in caplog.text


@both_meshes
@pytest.mark.parametrize("whose", ["ours", "optax"])
def test_the_state_is_read_into_its_shards(kind, whose, tmp_path):
    learner, tree = single(ADAM), random_tree(w=(8, 2))
    tree, opt_state = run_optax(learner.as_optax() if whose == "ours" else optax.adam(0.1), tree, 2)
    variables = put({"params": tree}, mesh_of(kind, x=4), P("x"))
    state = learner.adopt(variables, stored(tmp_path, opt_state))
    assert is_split_as(state.learners["main"].optimizer[0][0].nu["w"], P("x"))
    assert_identical(state.learners["main"].optimizer[0][0].nu, optax.tree.get(opt_state, "nu"))


STOCK = {
    "adamw": (
        optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1)),
        single(ADAM | {"name": "adamw"}, clip_global_norm=1),
    ),
    "spans": (optax.adam(0.1), single(ADAM, stacks=STACKS, lr_scales=[{"match": "layers/2/.*", "scale": 1.0}])),
    "injected": (optax.inject_hyperparams(optax.adam)(0.1), single(ADAM)),
    "momentum": (optax.sgd(1.0, 0.9), single(SGD | {"momentum": 0.9})),
}


@sweep("name", STOCK, quick=["spans"])
def test_a_stored_optax_run_goes_on_the_same(name, tmp_path):
    tx, learner = STOCK[name]
    tree, opt_state = run_optax(tx, TREE, 3)
    state = learner.adopt(
        {"params": tree}, stored(tmp_path, {"params": tree, "opt_state": opt_state, "step": 3}).parent
    )
    assert state.step == 3
    assert_close(run(learner, {"params": tree}, 3, state, first=3)[0]["params"], run_optax(tx, TREE, 6)[0])


def test_a_new_leaf_beside_an_optax_state_starts_under_a_count_of_its_own(tmp_path):
    tx, learner, new = optax.adam(0.1), single(ADAM), random_tree(3, new=(2,))
    tree, opt_state = run_optax(tx, random_tree(w=(3,), gone=(2,)), 5)
    variables, path = {"params": {"w": tree["w"]} | new}, stored(tmp_path, opt_state)
    with pytest.raises(learners.ConfigError, match="(?s)mu of new is missing.*mu of gone has no place.*migrate=True"):
        learner.adopt(variables, path)
    grads = random_like(variables["params"], 9)
    found = learner.update(variables, learner.adopt(variables, path, migrate=True), grads)[0]["params"]
    assert_close(found["new"], new["new"] - 0.1 * jnp.sign(grads["new"]))
    assert_close(found["w"], tree["w"] + tx.update({"w": grads["w"], "gone": tree["gone"]}, opt_state)[0]["w"])


def test_what_cannot_be_adopted_is_named(tmp_path):
    learner, variables = single(ADAM), {"params": TREE}
    state = learner.init(variables)
    with learners.Checkpointer(tmp_path / "ours", learner) as checkpointer:
        checkpointer.save(variables, state)
    for source, message in [
        (tmp_path / "ours", "Use its `restore`"),
        (tmp_path / "ours" / "0", "Use its `restore`"),
        (tmp_path / "nothing", "no Orbax checkpoint"),
        ({"actor": state, "critic": state}, "several learners: actor, critic"),
        (jax.tree.map(lambda x: x[None], state), "batched"),
    ]:
        with pytest.raises(learners.CheckpointError, match=message):
            learner.adopt(variables, source)
    with pytest.raises(learners.ConfigError, match="slow=False"):
        learner.adopt(jax.eval_shape(lambda: variables), state)
    with pytest.raises(learners.ConfigError, match="does not hold the state"):
        learner.adopt(variables, stored(tmp_path / "weights", variables))
    with pytest.raises(learners.ConfigError, match="(?s)mu of count is missing.* has no place"):
        single(LION).adopt(variables, stored(tmp_path / "adam", optax.adam(0.1).init(TREE)))


@sweep("name", ["spans", "int8", "normuon"])
def test_a_plain_step_gives_the_weights_to_evaluate(name, tmp_path):
    learner = UNCHANGED[name]
    variables, state, path = trained(learner, tmp_path)
    like = jax.eval_shape(lambda: variables)
    for average in (None, *state.averages):
        expected = learner.eval_variables(variables, state, average=average)
        assert_close(learners.load_variables(path, like, average=average), expected, 1e-6)
    assert not np.allclose(expected["params"]["mu"], variables["params"]["mu"])
    assert_identical(learners.load_variables(path, like, slow=False), variables)


def test_the_average_is_exported_from_a_step_of_orbax_v1(tmp_path, command):
    """The optimizer was given all collections, as many Linen programs do."""
    learner = single(SGD, averages=EMA)
    tx, variables = learner.as_optax(), {"params": {"w": jnp.zeros(2)}}
    updates, opt_state = tx.update({"params": {"w": jnp.ones(2)}}, tx.init(variables), variables)
    with ocp_v1.training.Checkpointer(tmp_path / "run") as orbax:
        orbax.save_checkpointables(
            1, {"state": {"params": optax.apply_updates(variables, updates), "opt_state": opt_state}}
        )
    command("export run ema.safetensors --average ema")
    assert safetensors.numpy.load_file("ema.safetensors")["w"].tolist() == [-0.5, -0.5]
    assert "Did you mean 'ema'" in command("export run other.safetensors --average emma", status=2)


def test_an_nnx_run_in_items_of_its_own(tmp_path):
    """As Tunix stores it."""
    learner, model = single(ADAM, averages=EMA), NnxNet()
    optimizer = learners.Optimizer(model, learner)
    for _ in range(2):
        optimizer.train_step(model, nnx_loss, X)
    with ocp_v1.training.Checkpointer(tmp_path) as orbax:
        orbax.save_checkpointables(2, {"model_params": nnx.state(model), "optimizer_state": nnx.state(optimizer)})
    loaded = learners.load_variables(tmp_path, NnxNet(), average="ema")
    assert_identical(as_linen(loaded), as_linen(optimizer.eval_model(model, average="ema")))
    assert_identical(learner.adopt(model, tmp_path), optimizer.state)


@pytest.mark.parametrize("tree", [jnp.ones(3), [jnp.ones(3), (jnp.ones(2),)]], ids=["bare", "list"])
@pytest.mark.parametrize("whose", ["ours", "optax"])
def test_parameters_in_no_dict(tree, whose):
    learner = single(ADAM)
    halfway, opt_state = run_optax(learner.as_optax() if whose == "ours" else optax.adam(0.1), tree, 2)
    state = learner.adopt({"params": halfway}, flax.serialization.to_state_dict(opt_state))
    assert_close(run_optax(learner.as_optax(), halfway, 2, state, first=2)[0], run_optax(optax.adam(0.1), tree, 4)[0])


def test_a_stored_state_under_pmap_gives_its_average(tmp_path):
    learner = single(ADAM, averages=EMA)
    variables, state = run(learner, {"params": TREE}, 2)
    expected = learner.eval_variables(variables, state, average="ema")
    tree, expected = jax.tree.map(lambda x: jnp.stack([x, x]), (variables | {"opt_state": state}, expected))
    assert_identical(learners.load_variables(stored(tmp_path, tree), expected, average="ema"), expected)


SLOW = single(SGD, {"lookahead": {"period": 5}})


@pytest.mark.parametrize("form", ["items", "one tree"])
def test_another_models_state_is_not_used(form, tmp_path):
    actor, (critic, state) = {"params": random_tree(w=(3,))}, run(SLOW, {"params": random_tree(1, w=(3,))}, 2)
    other = {"critic": critic | {"opt_state": state}}
    ocp_v1.save_checkpointables(
        tmp_path / "0", {"state": actor} | other if form == "items" else {"state": actor | other}
    )
    assert_identical(learners.load_variables(tmp_path, actor, allow_unused=True), actor)


def test_slow_weights_in_two_states_are_not_passed_over(tmp_path):
    variables, state = run(SLOW, {"params": random_tree(w=(3,))}, 2)
    path = stored(tmp_path, variables | {"opt_state": (state, state)})
    with pytest.raises(learners.CheckpointError, match="states of 2 learners.*slow=False"):
        learners.load_variables(path, variables)


def test_the_weights_load_after_an_optax_state_was_deleted(tmp_path):
    tree = random_tree(w=(3,))
    ocp_v1.save_checkpointables(tmp_path / "0", {"params": tree, "opt_state": optax.adam(0.1).init(tree)})
    (tmp_path / "0" / "opt_state" / "manifest.ocdbt").unlink()
    assert_identical(learners.load_variables(tmp_path, {"params": tree}), {"params": tree})


def test_a_learners_state_in_an_open_group_is_refused():
    tree, opt_state = run_optax(optax.MultiSteps(single(ADAM).as_optax(), 4), random_tree(w=(3,)), 3)
    with pytest.raises(learners.ConfigError, match="holds the gradients of 3 calls"):
        single(ADAM).adopt({"params": tree}, opt_state)


def test_layers_along_another_axis_are_refused(tmp_path):
    old, new = (single(ADAM, stacks=[{"match": "layers", "axis": x}], lr_scales=ONE_SCALED) for x in (1, 0))
    variables, state, path = trained(old, tmp_path, tree={"layers": random_tree(kernel=(3, 3, 3))})
    for source in (path, state):
        with pytest.raises(learners.CheckpointError, match="along axis 1, but `stacks` says 0"):
            new.adopt(variables, source, migrate=True)


def test_donating_an_adopted_state_leaves_the_source_alive():
    tree, opt_state = run_optax(optax.adam(0.1), random_tree(w=(4,)), 1)
    state = single(ADAM).adopt(put({"params": tree}, mesh_of(x=2), P()), opt_state)
    jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)(state)
    assert_identical(opt_state, run_optax(optax.adam(0.1), random_tree(w=(4,)), 1)[1])


def test_a_stored_run_of_plain_sgd_gives_its_step(tmp_path):
    path = stored(tmp_path, {"params": TREE, "opt_state": optax.sgd(0.1).init(TREE), "step": 4})
    assert single(SGD).adopt({"params": TREE}, path).applied == 4


def test_a_state_in_memory_that_was_made_for_all_collections():
    learner = single(ADAM, averages=EMA)
    variables, opt_state = run_optax(learner.as_optax(), {"params": TREE}, 2)
    assert_identical(jax.tree.leaves(learner.adopt(variables, opt_state)), jax.tree.leaves(opt_state))


def test_a_bare_array_is_no_state():
    with pytest.raises(learners.ConfigError, match="does not hold the state"):
        single({"name": "adam", "learning_rate": 0.1}).adopt({"params": {"w": jnp.ones(2)}}, jnp.ones(3))
