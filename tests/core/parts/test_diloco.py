"""Lookahead's outer momentum, and workers that share only their slow steps."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import learners
from learners import SkipReason
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_close,
    assert_identical,
    both_meshes,
    mesh_of,
    params,
    put,
    random_tree,
    run,
    single,
    sweep,
)

OUTER = {"period": 3, "step_size": 0.7, "momentum": 0.9}
DILOCO = {"lookahead": OUTER | {"axis_name": "w"}}
FIRST = {"params": random_tree(w=(2, 3))}


def on_workers(kind, function):
    """Each argument and result has the 4 workers on its first axis."""
    if kind == "pmap":
        return jax.pmap(function, "w", devices=jax.devices("cpu")[:4])
    if kind == "vmap":
        return jax.jit(jax.vmap(function, axis_name="w"))
    specs = {"mesh": mesh_of(w=4), "in_specs": P("w"), "out_specs": P("w")}
    return jax.jit(jax.shard_map(one_each(function), **specs, check_vma=kind != "unchecked"))


def one_each(function):
    return lambda *args: jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], args)))


def program(kind, learner, **keywords):
    step = functools.partial(learner.step, lambda v, x, _: jnp.sum(v["params"]["w"] * x), axis_name=(), **keywords)
    carry = jax.tree.map(lambda x: jnp.stack([x] * 4), (FIRST, learner.init(FIRST)))
    return on_workers(kind, step), carry


def train(kind, learner, slopes, **keywords):
    step, carry = program(kind, learner, **keywords)
    weights, reasons = [], []
    for slope in slopes:
        *carry, metrics = jax.block_until_ready(step(*carry, slope))
        weights.append(np.asarray(carry[0]["params"]["w"]))
        reasons.append(metrics["skip_reason"].tolist())
    return np.array(weights), reasons


def by_the_paper(inner, slopes):
    """Algorithm 1 of Douillard et al. A worker passes over a NaN, and a sync waits for a step without one."""
    slow, outer = FIRST["params"]["w"], optax.sgd(0.7, 0.9, nesterov=True)
    live, states, outer_state, found, is_due = [slow] * 4, [inner.init(slow)] * 4, outer.init(slow), [], False
    for step, grads in enumerate(slopes):
        is_due |= step % 3 == 2
        sound = np.isfinite(grads).all((1, 2))
        for index in np.flatnonzero(sound) if sound.all() or not is_due else ():
            change, states[index] = inner.update(grads[index], states[index], live[index])
            live[index] = live[index] + change
        if is_due and sound.all():
            change, outer_state = outer.update(slow - sum(live) / 4, outer_state)
            slow, is_due = slow + change, False
            live = [slow] * 4
        found.append(np.array(live))
    return np.array(found)


def slopes(steps):
    return np.float32(np.random.default_rng(0).normal(size=(steps, 4, 2, 3)))


@sweep("kind", ["shard_map", "unchecked", "pmap", "vmap"])
@sweep(
    ("optimizer", "tx"),
    [
        (ADAM, optax.adam(0.1)),
        (ADAM | {"eps": 0}, optax.adam(0.1, eps=0)),
        ({"name": "adagrad", "learning_rate": 0.1}, optax.adagrad(0.1)),
    ],
    ids=["adam", "checked", "dry run"],
)
def test_workers_follow_the_paper_also_when_one_skips(kind, optimizer, tx):
    given = slopes(12)
    given[3, 1] = given[5, 2] = np.nan
    given[8, 0] *= 1e6
    weights, reasons = train(kind, single(optimizer, DILOCO), given, after_update=lambda variables, aux: {})
    assert_close(weights, by_the_paper(tx, given), 1e-4)
    assert reasons[3:7] == [[0, 1, 0, 0], [0] * 4, [SkipReason.WORKER] * 2 + [1, SkipReason.WORKER], [0] * 4]
    assert [step for step, own in enumerate(weights) if (own == own[0]).all()] == [2, 6, 8, 11]


@sweep("kind", ["shard_map", "pmap"])
def test_every_collective_lies_in_a_branch_that_only_a_sync_takes(kind, monkeypatch):
    learner = single(ADAM, DILOCO, clip_global_norm=1, averages={"ema": {"decay": 0.9}})
    step, carry = program(kind, learner)
    text = step.lower(*carry, slopes(1)[0]).compile().as_text()
    holders = [
        block for block in text.split("\n\n") if re.search(r" (all-\w+|collective-\w+|reduce-scatter)[-\w]*\(", block)
    ]
    branches = set(
        re.findall(r"%[\w.-]+", " ".join(re.findall(r"(?:branch|true|false)_computations?=\S+(?: %\S+})?", text)))
    )
    assert len(holders) == 2  # the verdict, and the weights
    assert all(block.split()[0] in branches for block in holders)

    seen = []
    for name in ("pmean", "pmin"):

        def noted(x, axis_name, original=getattr(jax.lax, name)):
            if axis_name:
                jax.debug.callback(lambda: seen.append(now))
            return original(x, axis_name)

        monkeypatch.setattr(jax.lax, name, noted)
    jax.clear_caches()
    step, carry = program(kind, learner)
    for now, slope in enumerate(slopes(7)):  # noqa: B007
        *carry, _ = jax.block_until_ready(step(*carry, slope))
        jax.effects_barrier()
    assert set(seen) == {2, 5}


def test_a_skip_does_not_part_workers_whose_slow_step_follows_a_schedule():
    falling = {"name": "linear_schedule", "init_value": 0.9, "end_value": 0.1, "transition_steps": 8}
    given = slopes(6)
    given[0, 0] = np.nan
    own = {"lookahead": DILOCO["lookahead"] | {"step_size": falling, "momentum": falling}}
    weights, _ = train("shard_map", single(SGD, own), given)
    assert [step for step, own in enumerate(weights) if (own == own[0]).all()] == [2, 5]


@pytest.mark.slow
def test_workers_come_together_again_after_a_reset():
    learner = single(SGD, DILOCO)
    step, carry = program("pmap", learner)
    variables, state, _ = step(*carry, slopes(1)[0])
    state = on_workers("pmap", lambda *run: learner.reset(*run, "main"))(variables, state)
    for slope in slopes(90):
        variables, state, _ = jax.block_until_ready(step(variables, state, slope))
    assert np.ptp(variables["params"]["w"], axis=0).max() < 1e-4


@pytest.mark.slow
@both_meshes
@pytest.mark.parametrize("name", ["adam", "muon"])
def test_each_workers_model_may_be_split(name, kind):
    learner, mesh = single({"name": name, "learning_rate": 0.1}, DILOCO), mesh_of(kind, w=4, fsdp=2)
    step, carry = program("vmap", learner)
    own = one_each(functools.partial(learner.update, axis_name=()))
    update = jax.jit(jax.shard_map(own, mesh=mesh, in_specs=P("w"), out_specs=P("w"), axis_names={"w"}))
    split = put(carry, mesh, jax.tree.map(lambda x: P("w", "fsdp") if x.ndim == 3 else P("w"), carry))
    for slope in slopes(4):
        carry, split = step(*carry, slope)[:2], update(*split, put({"w": slope}, mesh, P("w", "fsdp")))[:2]
    assert_close(split[0], carry[0], 1e-4)


@pytest.mark.slow
def test_the_error_shows_how_to_resume_with_more_workers(tmp_path):
    learner = single(SGD, DILOCO)
    step, four = program("vmap", learner)
    two = jax.tree.map(lambda x: x[:2], four)
    for _ in range(3):
        two = step(*two, jnp.array([1.0, 3.0]))[:2]
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(*two)
        with pytest.raises(learners.CheckpointError, match="restore the stored number first") as error:
            checkpointer.restore(four[0])
        restored = checkpointer.restore(two[0])
    four = eval(str(error.value).rpartition("them: ")[2].rstrip("."), {"jax": jax, "jnp": jnp, "restored": restored})
    for _ in range(3):
        four = step(*four, jnp.array([0.0, 1.0, 3.0, 4.0]))[:2]
        two = step(*two, jnp.array([1.0, 3.0]))[:2]
    assert_close(four[0]["params"]["w"][3], two[0]["params"]["w"][0])


def test_explain_names_a_learner_that_is_never_shared():
    both = {"shared": {"optimizer": SGD, **DILOCO}, "own": {"optimizer": SGD}}
    rules = [{"match": "a", "learner": "shared"}, {"learner": "own"}]
    report = learners.CompositeLearner({"rules": rules, "learners": both}).explain(params(a=1, b=1))
    assert "own: has no `lookahead.axis_name`" in str(report)


def test_outer_momentum_by_hand():
    """d is 2 in each period: m = 2 and then 3, and the slow weights move by 0.5 (2 + 1) and 0.5 (2 + 1.5)."""
    learner, variables = single(SGD, {"lookahead": {"period": 2, "momentum": 0.5}}), params(w=0)
    state, found = learner.init(variables), []
    for _ in range(4):
        variables, state, _ = learner.update(variables, state, {"w": 1.0})
        found.append(float(variables["params"]["w"]))
    assert found == [-1, -1.5, -2.5, -3.25]
    assert learner.eval_variables(variables, state)["params"]["w"] == -3.25


@pytest.mark.slow
def test_momentum_joins_a_run_and_the_slow_weights_stay(tmp_path):
    before, after = (single(ADAM, {"lookahead": OUTER | {"momentum": x}}) for x in (0, 0.9))
    variables, state = run(before, FIRST, 4)
    with learners.Checkpointer(tmp_path, before) as checkpointer:
        checkpointer.save(variables, state)
    restored = learners.Checkpointer(tmp_path, after).restore(FIRST, migrate=True)
    slow = before.eval_variables(variables, state)
    assert_identical(after.eval_variables(variables, restored.state), slow)
    with learners.Checkpointer(tmp_path, after) as checkpointer:
        checkpointer.save(*run(after, variables, 3, restored.state))
    assert_identical(
        learners.load_variables(tmp_path, FIRST, slow=True),
        after.eval_variables(*run(after, variables, 3, restored.state)),
    )


@pytest.mark.parametrize(
    ("own", "config", "message"),
    [
        ({}, {}, "lies under no axis 'w'"),
        ({"stop_step": 9}, {}, "miss a sync"),
        ({}, {"accumulate": 2}, "Use `microbatches`"),
        ({"lookahead": {"momentum": 1}}, {}, "lookahead.momentum"),
    ],
)
def test_mistakes(own, config, message):
    with pytest.raises(learners.ConfigError, match=message):
        run(single(ADAM, DILOCO | own, **config), FIRST, 1)


def test_cautious_decay_spares_what_the_update_would_enlarge():
    learner, variables = (
        single(SGD, {"independent_decay": {"rate": 0.5, "cautious": True}}),
        params(w=[4, 4, -4, -4, 4]),
    )
    new, _, _ = learner.update(variables, learner.init(variables), {"w": jnp.array([1.0, -1, 1, -1, 0])})
    assert new["params"]["w"].tolist() == [1, 5, -5, -1, 4]
