"""A vocabulary that grows from 32 to 40 tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import learners
from learners.core.arrays import codec
from tests.support.helpers import (
    ADAM,
    assert_close,
    assert_identical,
    both_meshes,
    is_split_as,
    mesh_of,
    put,
    random_like,
    random_tree,
    run,
    single,
    sweep,
)

GROW = "embed|head"


def model(tokens, seed=0):
    return {"params": random_tree(seed, embed=(tokens, 4), head=(4, tokens), norm=(4,))}


def old_part(variables):
    tree = variables["params"]
    return {"params": tree | {"embed": tree["embed"][:32], "head": tree["head"][:, :32]}}


def saved(path, learner, variables, steps=5):
    result = run(learner, variables, steps)
    with learners.Checkpointer(path, learner) as checkpointer:
        checkpointer.save(*result)
    return result


@sweep(
    ("optimizer", "own"),
    [
        (ADAM, {"lookahead": {"period": 4}}),
        (ADAM, {"offload": True}),
        ({"name": "schedule_free_adamw"}, {}),
        ({"name": "adagrad", "learning_rate": 0.1}, {}),
        ({"name": "sgd", "learning_rate": 0.1, "momentum": 0.9}, {}),
    ],
)
def test_the_old_rows_go_on_as_they_would_have(optimizer, own, tmp_path):
    learner = single(optimizer, own, averages={"ema": {"decay": 0.9, "debias": True, "init": "zeros"}})
    small, given = saved(tmp_path, learner, model(32)), model(40, seed=1)
    restored = learners.Checkpointer(tmp_path, learner).restore(given, grow=GROW)
    large = restored.variables, restored.state
    assert restored.report.moved == ["embed, grown from [32, 4]", "head, grown from [4, 32]"]
    for found in (large[0], learner.eval_variables(*large), learner.eval_variables(*large, average="ema")):
        assert_close(found["params"]["embed"][32:], given["params"]["embed"][32:])
    for seed in range(4):
        grads = random_like(given, seed)
        large = learner.update(*large, grads["params"])[:2]
        small = learner.update(*small, old_part(grads)["params"])[:2]
    assert_close(old_part(large[0]), small[0], 1e-6)
    assert_close(*(old_part(learner.eval_variables(*x, average="ema")) for x in (large, small)), 1e-6)

    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(*large)
        again = checkpointer.restore(given, grow=GROW)
    assert not again.report.changed
    assert_identical((again.variables, again.state), large)


@sweep("own", [{}, {"state_dtype": "int8"}, {"state_dtype": "bfloat16"}])
def test_the_new_rows_first_updates_are_no_larger_than_the_rate(own, tmp_path):
    learner, ones = single(ADAM, own), jax.tree.map(jnp.ones_like, model(40))
    step = jax.jit(lambda carry, _: (learner.update(*carry, old_part(ones)["params"])[:2], None))
    small = jax.lax.scan(step, (model(32), learner.init(model(32))), length=5000)[0]
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(*small)
        restored = checkpointer.restore(model(40), grow=GROW)
    moments = (codec.decode(x.learners["main"].optimizer[0][0].nu["embed"])[:32] for x in (restored.state, small[1]))
    assert_close(*moments, 1e-6)
    carry, sizes = (restored.variables, restored.state), []
    for _ in range(40):
        before, carry = carry[0], learner.update(*carry, ones["params"])[:2]
        sizes.append(np.abs(carry[0]["params"]["embed"] - before["params"]["embed"])[32:].max())
    assert 0.09 < max(sizes) <= 0.1 * (1.03 if own else 1.001)


@both_meshes
def test_onto_a_mesh_that_does_not_divide_the_stored_size(kind, tmp_path):
    learner, specs = single(ADAM), {"params": {"embed": P("x"), "head": P(None, "x"), "norm": P()}}
    small, given = saved(tmp_path, learner, model(32)), put(model(40, 1), mesh_of(kind, x=5), specs)
    restored = learners.Checkpointer(tmp_path, learner).restore(given, grow=GROW)
    for found in (restored.variables, learners.load_variables(tmp_path, given, grow=["embed", "head"])):
        assert is_split_as(found["params"]["embed"], P("x"))
        assert_identical(old_part(jax.device_get(found)), small[0])
        assert_identical(np.asarray(found["params"]["head"])[:, 32:], np.asarray(given["params"]["head"])[:, 32:])
    assert is_split_as(restored.state.learners["main"].optimizer[0][0].mu["head"], P(None, "x"))


@pytest.mark.slow
def test_a_renamed_stack_with_frozen_layers_and_an_nnx_model(tmp_path):
    rules = [{"match": "blocks/0/.*", "update": "none"}, {"learner": "main"}]
    learner = single(ADAM, rules=rules, stacks=[{"match": "blocks"}])
    small = saved(tmp_path / "a", learner, {"params": {"blocks": random_tree(w=(3, 2)), "old": jnp.ones(2)}})
    given = {"params": {"blocks": {"w": jnp.zeros((3, 5))}, "new": jnp.zeros(3)}}
    restored = learners.Checkpointer(tmp_path / "a", learner).restore(
        given, migrate=True, rename={"old": "new"}, grow=".*"
    )
    assert_identical(
        restored.variables["params"]["blocks"]["w"], jnp.pad(small[0]["params"]["blocks"]["w"], ((0, 0), (0, 3)))
    )
    assert run(learner, restored.variables, 1, restored.state)[1].applied == 6

    learner, (old, new) = single(ADAM), (nnx.Embed(tokens, 4, rngs=nnx.Rngs(tokens)) for tokens in (32, 40))
    expected, optimizer = jnp.concatenate([old.embedding[...], new.embedding[32:]]), learners.Optimizer(new, learner)
    with learners.Checkpointer(tmp_path / "b", learner) as checkpointer:
        checkpointer.save(old, learners.Optimizer(old, learner))
        checkpointer.restore(new, optimizer=optimizer, grow="embedding")
    assert_identical(new.embedding[...], expected)
    assert optimizer.train_step(new, lambda model, x: model(x).sum(), jnp.arange(40))["skipped"] == 0


def test_from_safetensors_and_what_cannot_grow(tmp_path):
    learners.export_variables(tmp_path / "w.safetensors", model(32))
    assert_identical(
        old_part(learners.load_variables(tmp_path / "w.safetensors", lambda: model(40), grow=GROW)), model(32)
    )
    for like, grow, message in (
        (model(40), "embed", "head: stored as"),
        (model(24), GROW, "embed: stored as"),
        (jax.eval_shape(lambda: model(40)), GROW, "Give real values"),
    ):
        with pytest.raises(learners.CheckpointError, match=message):
            learners.load_variables(tmp_path / "w.safetensors", like, grow=grow)


@sweep("optimizer", [{"name": "soap"}, {"name": "adafactor", "min_dim_size_to_factor": 2}])
def test_state_that_cannot_follow_is_refused(optimizer, tmp_path):
    """Adafactor's two statistics would change places."""
    learner = single(optimizer | {"learning_rate": 0.1})
    saved(tmp_path, learner, {"params": random_tree(w=(36, 36))}, 1)
    with pytest.raises(learners.CheckpointError, match="cannot be filled up"):
        learners.Checkpointer(tmp_path, learner).restore({"params": random_tree(w=(40, 36))}, grow="w")


@pytest.mark.slow
def test_rare_new_tokens_learn_as_under_a_new_adam(tmp_path):
    learner, targets = single(ADAM | {"learning_rate": 0.01}), random_tree(rows=(1020, 8))["rows"]

    def train(variables, state, steps):
        zipf = 1 / np.arange(1, len(variables["params"]["embed"]) + 1)
        tokens = np.random.default_rng(steps).choice(len(zipf), (steps, 64), p=zipf / zipf.sum())

        def loss_fn(variables, tokens, key):
            return jnp.mean((variables["params"]["embed"][tokens] - targets[tokens]) ** 2)

        return jax.lax.scan(lambda run, x: (learner.step(loss_fn, *run, x)[:2], None), (variables, state), tokens)[0]

    small = {"params": {"embed": jnp.zeros((1000, 8))}}
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(*train(small, learner.init(small), 300))
        grown = checkpointer.restore({"params": {"embed": jnp.zeros((1020, 8))}}, grow="embed")
    ends = [train(grown.variables, state, 1000)[0] for state in (grown.state, learner.init(grown.variables))]
    ours, new_adam = (np.mean((end["params"]["embed"] - targets)[1000:] ** 2) for end in ends)
    assert ours < 1.2 * new_adam < 0.5
