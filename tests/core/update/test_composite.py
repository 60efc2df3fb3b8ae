import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import learners
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_close,
    assert_identical,
    compilations,
    params,
    random_like,
    random_tree,
    run,
    run_optax,
    single,
    sweep,
)

WARMUP = {"init_value": 0.0, "peak_value": 0.05, "warmup_steps": 5, "decay_steps": 40}
EVERYTHING = {
    "rules": [{"match": "frozen", "update": "none"}, {"ndim": 2, "learner": "a"}, {"learner": "b"}],
    "learners": {
        "a": {"optimizer": {"name": "adamw", "learning_rate": {"name": "warmup_cosine_decay_schedule", **WARMUP}}},
        "b": {
            "optimizer": {"name": "sgd", "learning_rate": 0.1, "momentum": 0.9},
            "lookahead": {"period": 2},
            "period": 2,
        },
    },
    "clip_global_norm": 1,
    "skip": {"spike": True},
    "averages": {"ema": {"decay": 0.9, "debias": True}, "target": {"decay": 0.5, "period": 2, "ndim": 2}},
}


def model(seed=0):
    return {"params": random_tree(seed, w=(4, 3), b=(3,), frozen=(3,)), "batch_stats": {"mean": jnp.zeros(3)}}


def loss_fn(variables, batch, key):
    p = variables["params"]
    out = batch @ p["w"] + (p["b"] * p["frozen"])[None]
    mean = 0.5 * variables["batch_stats"]["mean"] + 0.5 * out.mean(0)
    return learners.Loss(jnp.mean(out**2), state_updates={"batch_stats": {"mean": mean}}, metrics={"top": out.max()})


def test_a_composite_equals_its_parts():
    learner = learners.CompositeLearner(
        {
            "rules": [{"match": "w.", "learner": "a"}, {"learner": "b"}],
            "learners": {
                "a": {
                    "optimizer": EVERYTHING["learners"]["a"]["optimizer"]
                    | {"weight_decay": 0.3, "mask": {"exclude": "w2"}}
                },
                "b": {"optimizer": [{"name": "clip", "max_delta": 0.1}, {"name": "lion", "learning_rate": 0.01}]},
            },
            "clip_global_norm": 2,
        }
    )
    schedule = optax.warmup_cosine_decay_schedule(**WARMUP)
    parts = {
        "a": optax.adamw(schedule, weight_decay=0.3, mask={"w1": True, "w2": False, "b": False}),
        "b": optax.chain(optax.clip(0.1), optax.lion(0.01)),
    }
    tx = optax.chain(optax.clip_by_global_norm(2), optax.partition(parts, {"w1": "a", "w2": "a", "b": "b"}))
    tree = random_tree(w1=(3, 4), w2=(4,), b=(5,))
    assert_close(run(learner, {"params": tree}, 60)[0]["params"], run_optax(tx, tree, 60)[0])


def test_one_compilation_with_donation_and_an_equal_learner():
    step = jax.jit(lambda learner, v, s, x: learner.step(loss_fn, v, s, x), static_argnums=0, donate_argnums=(1, 2))
    variables, batches = model(), [jnp.ones((4, 4)), jnp.ones((4, 4)) * jnp.nan] * 4
    state = learners.CompositeLearner(EVERYTHING).init(variables)
    twins = [learners.CompositeLearner(EVERYTHING) for _ in range(2)]
    with compilations() as seen:
        for index, batch in enumerate(batches):
            variables, state, _ = step(twins[index % 2], variables, state, batch)
    assert (len(seen), state.step, state.applied) == (1, 8, 4)


@sweep("poison", ["gradient", "infinity", "overflow", "state update"])
def test_a_bad_step_changes_nothing_but_the_counters(poison):
    learner = learners.CompositeLearner(EVERYTHING)
    variables, state = run(learner, model(), 2)
    grads, written = random_like(variables["params"], 9), {"batch_stats": {"mean": jnp.ones(3)}}
    if poison == "state update":
        written["batch_stats"]["mean"] *= jnp.nan
    else:
        grads["w"] = grads["w"].at[0, 0].set({"gradient": jnp.nan, "infinity": jnp.inf, "overflow": 1e30}[poison])
    after, skipped = variables, state
    for _ in range(3):
        after, skipped, metrics = learner.update(after, skipped, grads, state_updates=written)
    assert (metrics["skipped"], metrics["consecutive_skips"], skipped.step, skipped.applied) == (1, 3, 5, 2)
    assert_identical((after, skipped.learners, skipped.averages), (variables, state.learners, state.averages))
    (a, x), (b, y) = run(learner, after, 2, skipped), run(learner, variables, 2, state)
    assert_identical((a, x.learners, x.averages, x.consecutive_skips), (b, y.learners, y.averages, jnp.int32(0)))


def skips(learner, norms):
    variables = params(w=0)
    state, flags = learner.init(variables), []
    for norm in norms:
        variables, state, metrics = learner.update(variables, state, {"w": jnp.float32(norm)})
        flags.append(int(metrics["skipped"]))
    return flags


def test_guards_on_the_norm():
    assert skips(single(skip={"max_norm": 2}), [1, 2, 3, 1]) == [0, 0, 1, 0]
    assert skips(single(skip={"nonfinite": False}), [1, np.nan]) == [0, 0]
    spike = single(skip={"spike": {"warmup_steps": 5, "patience": 3}})
    for level in (0.0, 0.1, 1e9):
        assert not any(skips(spike, [level] * 30))
    assert skips(spike, [1, 1.1, 0.9] * 3 + [50, 1]) == [0] * 9 + [1, 0]
    assert skips(spike, [1] * 10 + [9] * 8) == [0] * 10 + [1, 1, 1] + [0] * 5


@pytest.mark.slow
def test_vmap_over_seeds_and_scan_over_steps():
    learner = learners.CompositeLearner(EVERYTHING)
    batches = random_tree(x=(3, 6, 4, 4))["x"].at[1, 2].set(jnp.nan)

    def train(variables, batches):
        def body(carry, batch):
            *carry, metrics = learner.step(loss_fn, *carry, batch)
            return tuple(carry), metrics["skipped"]

        return jax.lax.scan(body, (variables, learner.init(variables)), batches)

    together, skipped = jax.jit(jax.vmap(train))(jax.tree.map(lambda *x: jnp.stack(x), *map(model, range(3))), batches)
    assert skipped.sum(1).tolist() == [0, 1, 0]
    for seed in range(3):
        variables, state = model(seed), learner.init(model(seed))
        for batch in batches[seed]:
            variables, state, _ = learner.step(loss_fn, variables, state, batch)
        assert_close(jax.tree.map(lambda x, seed=seed: x[seed], together), (variables, state))


def test_phases():
    learner, variables = single(own={"start_step": 2, "stop_step": 7, "period": 2}), params(w=0)
    state, seen = learner.init(variables), []
    for n in range(9):
        grad = 1.0 if n in (2, 4, 6) else jnp.nan  # outside its phase a gradient counts nowhere
        variables, state, metrics = learner.update(variables, state, {"w": jnp.float32(grad)})
        seen.append((-int(variables["params"]["w"]), int(metrics["grad_norm"])))
    assert seen == [(0, 0), (0, 0), (1, 1), (1, 0), (2, 1), (2, 0), (3, 1), (3, 0), (3, 0)]
    assert state.applied == 9


def test_only_gives_each_learner_its_own_clock():
    learner = learners.CompositeLearner(
        {
            "rules": [{"match": "actor", "learner": "actor"}, {"learner": "critic"}],
            "learners": {"actor": {"optimizer": SGD, "period": 2}, "critic": {"optimizer": SGD}},
            "averages": {
                "own": {"match": "critic", "decay": 0, "period": 3},
                "led": {"match": "critic", "decay": 0, "follows": "actor"},
            },
        }
    )
    variables = params(actor=0, critic=0)
    state, seen = learner.init(variables), []
    for _ in range(4):
        for name in ("critic", "actor"):
            variables, state, _ = learner.update(variables, state, {name: -1.0}, only=name)
        copies = (learner.eval_variables(variables, state, average=name)["params"]["critic"] for name in ("own", "led"))
        seen.append([int(x) for x in (variables["params"]["actor"], *copies)])
    assert seen == [[1, 0, 1], [1, 0, 1], [2, 3, 3], [2, 3, 3]]


def test_reset_restarts_the_moments_but_not_the_schedule():
    rate = {"name": "linear_schedule", "init_value": 1.0, "end_value": 0.0, "transition_steps": 10}
    learner = single({"name": "adam", "learning_rate": rate})
    variables, state = run(learner, params(w=0), 6)
    new, _, _ = learner.update(variables, learner.reset(variables, state, "main"), {"w": 1.0})
    assert_close(new["params"]["w"] - variables["params"]["w"], -0.4)


def test_rate_scales():
    scales = [
        {"match": r"blocks/(?P<layer>\d+)", "layer_decay": 0.5},
        {"match": "stack", "layer_decay": 0.5, "stack_axis": -1},
        {"match": "blocks/0|head", "scale": 10},
    ]
    learner = single(lr_scales=scales, rules=[{"match": "blocks/3", "update": "none"}, {"learner": "main"}])
    variables = {"params": {"blocks": [jnp.zeros(())] * 4, "head": jnp.zeros(()), "stack": jnp.zeros((2, 3))}}
    new, _, _ = learner.update(variables, learner.init(variables), jax.tree.map(lambda x: x - 1, variables["params"]))
    assert_close(new["params"], {"blocks": [1.25, 0.25, 0.5, 0], "head": 10, "stack": jnp.array([[0.25, 0.5, 1]] * 2)})


def test_lookahead():
    variables = params(w=1)
    for sync, expected in ((True, [(0.9, 1.0), (0.9, 0.9)]), (False, [(0.9, 1.0), (0.8, 0.9)])):
        learner = single(SGD | {"learning_rate": 0.1}, {"lookahead": {"period": 2, "step_size": 0.5, "sync": sync}})
        fast, state = variables, learner.init(variables)
        for pair in expected:
            fast, state, _ = learner.update(fast, state, {"w": 1.0})
            assert_close((fast, learner.eval_variables(fast, state)), [params(w=w) for w in pair])


def test_lookahead_equals_optax():
    learner = single(ADAM, {"lookahead": {"period": "1 epoch", "step_size": 0.3}}, steps_per_epoch=3)
    tree, tx = random_tree(w=(5,)), optax.lookahead(optax.adam(0.1), 3, 0.3)
    pair = optax.LookaheadParams.init_synced(tree)
    opt_state = tx.init(pair)
    for step in range(11):
        updates, opt_state = tx.update(random_like(tree, step + 1), opt_state, pair)
        pair = optax.apply_updates(pair, updates)
    variables, state = run(learner, {"params": tree}, 11)
    assert_close((variables, learner.eval_variables(variables, state)), [{"params": each} for each in pair])


@pytest.mark.parametrize(
    ("optimizer", "own"),
    [(SGD, {"lookahead": {"period": 2}, "master_weights": True}), ({"name": "schedule_free_sgd"}, {})],
)
def test_a_state_update_reaches_every_copy(optimizer, own):
    learner, variables = single(optimizer, own), {"params": {"w": jnp.ones((), jnp.bfloat16)}}
    variables, state, _ = learner.update(variables, learner.init(variables), {"w": 1.0}, state_updates=params(w=3))
    variables, state, _ = learner.update(variables, state, {"w": 0.0})
    assert_close((variables, learner.eval_variables(variables, state)), [params(w=3)] * 2)


def test_half_precision():
    b2 = {"name": "constant_schedule", "value": 0.999}
    variables = {"params": {"w": jnp.ones(2, jnp.bfloat16)}}
    learner = single(ADAM | {"b2": b2}, {"rounding": "nearest"})
    new, state, _ = learner.update(variables, learner.init(variables), variables["params"])
    assert_close(new["params"]["w"], jnp.full(2, 0.9), 2e-3)
    assert {str(x.dtype) for x in jax.tree.leaves(state)} == {"int32", "float32"}

    _, state = run(single(ADAM, {"state_dtype": "bfloat16"}), params(w=[1, 2]), 2)
    assert [str(x.dtype) for x in jax.tree.leaves(state) if x.ndim] == ["bfloat16"] * 2

    for master, expected in ((False, 1.0), (True, 0.9)):
        learner = single(SGD | {"learning_rate": 1e-3}, {"master_weights": master, "rounding": "nearest"})
        new, state = variables, learner.init(variables)
        for _ in range(100):
            new, state, _ = learner.update(new, state, variables["params"])
        assert_identical(new["params"]["w"], jnp.full(2, expected, jnp.bfloat16))


def test_requested_metrics():
    learner, variables = single(metrics={"update_norm": True, "param_norm": True, "per_leaf": True}), params(a=6, b=0)
    state = learner.init(variables)
    _, _, metrics = learner.update(variables, state, {"a": 3.0, "b": 4.0})
    assert [metrics[f"main/{x}"] for x in ("update_norm", "param_norm", "grad_norm/b", "update_norm/a")] == [5, 5, 4, 3]
    assert learner.update(variables, state, {"a": jnp.nan, "b": 4.0})[2]["main/update_norm"] == 0
