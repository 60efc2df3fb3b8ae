"""Microbatches, replicas and `accumulate` split one batch in three ways, which must all give the same update.

LEARNERS_SEEDS=200 with -m '' tries more random batches.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import jax_utils, linen

import learners
from tests.support.helpers import ADAM, SGD, assert_close, params, single, sweep

PARTS = 4


def masked_loss(variables, batch, key):
    """All is 0 / 0 in a part without tokens."""
    x, mask, w = batch["x"], batch["mask"], variables["params"]["w"]
    errors, tokens = (w * x - 1) ** 2, mask.sum()
    written = {"stats": {"level": (mask * batch["level"]).sum() / tokens, "count": jnp.int32(jnp.where(tokens, 3, 9))}}
    written["params"] = variables["params"] | {"v": jnp.copy(variables["params"]["v"])}  # handed back
    value = (mask * errors).sum() / tokens + variables["params"]["v"] ** 2
    return learners.Loss(value, tokens, written, {"x": (mask * x).sum() / tokens})


def by_microbatches(config, variables, batches):
    learner = single(**config, microbatches=PARTS)
    step, state = jax.jit(lambda *run: learner.step(masked_loss, *run)), learner.init(variables)
    for batch in batches:
        interleaved = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), batch)
        variables, state, metrics = step(variables, state, interleaved)
    return learner, variables, state, metrics


def by_replicas(config, variables, batches):
    learner, devices = single(**config), jax.devices("cpu")[:PARTS]
    step = jax.pmap(lambda *run: learner.step(masked_loss, *run, axis_name="x"), "x", devices=devices)
    run = jax_utils.replicate((variables, learner.init(variables)), devices)
    for batch in batches:
        *run, metrics = step(*run, batch)
    return learner, *jax.tree.map(lambda x: np.asarray(x)[-1], (*run, metrics))


def by_accumulation(config, variables, batches):
    learner = single(**config, accumulate=PARTS)
    step = jax.jit(lambda *run, flush: learner.step(masked_loss, *run, flush=flush))
    state = learner.init(variables)
    for batch in batches:
        for index in range(PARTS):  # an empty part does not count, so the group needs a flush
            part = {name: x[index] for name, x in batch.items()}
            variables, state, _ = step(variables, state, part, flush=index == PARTS - 1)
    return learner, variables, state, None


@sweep("seed", range(int(os.environ.get("LEARNERS_SEEDS", "8"))))
def test_all_three_equal_the_whole_batch(seed):
    rng = np.random.default_rng(seed)
    config = {
        "optimizer": (SGD | {"learning_rate": 0.1}, ADAM)[seed % 2],
        "own": {"lookahead": {"period": 2}} if rng.random() < 0.5 else {},
        "clip_global_norm": rng.choice([0.5, np.inf]),
        "averages": {"ema": {"decay": 0.5}},
    }
    batches = []
    for step in range(4):
        mask = (rng.random((PARTS, 2, 3)) < 0.7) & (rng.random((PARTS, 1, 1)) < 0.6)
        mask[rng.integers(PARTS), 0, 0] = step != 2  # or else the batch may be empty
        mask &= step != 2 or seed % 4 > 0
        drawn = {"x": rng.normal(size=mask.shape), "mask": mask, "level": np.full(mask.shape, 6 + step)}
        batches.append(jax.tree.map(jnp.float32, drawn))
    first = params(w=0.5, v=1) | {"stats": {"level": jnp.zeros(()), "count": jnp.int32(0)}}

    whole, expected = single(**config), first
    state = whole.init(first)
    for batch in batches:
        expected, state, metrics = whole.step(masked_loss, expected, state, batch)
    assert (expected["stats"]["level"], expected["stats"]["count"]) == (9, 3)
    assert expected["params"]["v"] < 1
    for way in (by_microbatches, by_replicas, by_accumulation):
        learner, variables, found, reported = way(config, first, batches)
        assert found.applied == state.applied
        assert_close(variables, expected, 1e-4)
        # An average starts from what the first update finds, and the calls before it have written statistics.
        for average in (None, "ema"):
            theirs = whole.eval_variables(expected, state, average=average)["params"]
            assert_close(learner.eval_variables(variables, found, average=average)["params"], theirs, 1e-4)
        for name in ("loss", "x", "grad_norm") if reported else ():
            assert_close(reported[name], metrics[name], 1e-4)


@sweep("only", ["a", None], quick=["a", None])
@sweep("wrap", [jax.jit, lambda function: function], ids=["jit", "plain"])
def test_one_of_two_networks_may_hand_its_parameters_back(only, wrap):
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(1)(linen.BatchNorm(use_running_average=False)(x))

    x = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
    variables = {name: {"a": tree, "b": tree} for name, tree in Net().init(jax.random.key(0), x).items()}
    own = {"optimizer": SGD | {"learning_rate": 0.1}}
    rules = [{"match": f"{name}/.*", "learner": name} for name in "ab"]
    learner = learners.CompositeLearner({"rules": rules, "learners": {"a": own, "b": own}})

    def trained(mutable):
        def loss_fn(variables, x, key):
            apply = wrap(lambda tree: jax.tree.map(jnp.copy, Net().apply(tree, x, mutable=mutable)))
            out, mutated = apply({name: tree["a"] for name, tree in variables.items()})
            return learners.Loss(jnp.mean((out - 2) ** 2), state_updates={k: {"a": v} for k, v in mutated.items()})

        def step(carry, _):
            *carry, metrics = learner.step(loss_fn, *carry, x, only=only)
            return tuple(carry), metrics["loss"]

        return jax.lax.scan(step, (variables, learner.init(variables)), length=30)

    (found, _), losses = trained(True)
    assert losses[-1] < 0.01 < 4 < losses[0]
    assert_close(found, trained(["batch_stats"])[0][0])


def test_a_lone_state_update_is_meant_even_if_it_changes_nothing():
    learner, variables = single(), params(a=1, b=1)

    def stepped(written):
        def loss_fn(v, *_):
            return learners.Loss(v["params"]["a"] + v["params"]["b"], state_updates={"params": {"a": written(v)}})

        return learner.step(loss_fn, variables, learner.init(variables))[0]

    assert stepped(lambda v: jnp.ones(())) == params(a=1, b=0)
    assert stepped(lambda v: v["params"]["a"]) == params(a=0, b=0)


def test_a_network_may_lie_beside_other_parameters():
    learner, variables = single(), params(position=1, kernel=1, temperature=1)

    def loss_fn(v, *_):
        network = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))(
            {x: v["params"][x] for x in ("position", "kernel")}
        )
        return learners.Loss(sum(v["params"].values()), state_updates={"params": network})

    assert learner.step(loss_fn, variables, learner.init(variables))[0] == params(position=0, kernel=0, temperature=0)


@sweep(("batches", "variance"), [([17, 1, 1, 1], 36.75), ([1, 1e4, 1, 1, 1, 1], 0.5)])
def test_replicas_judge_a_call_by_their_common_gradient(batches, variance):
    learner = single(SGD | {"learning_rate": 0}, accumulate=2, skip={"max_norm": 5.5})
    variables, devices = params(w=1) | {"stats": {"var": jnp.zeros(())}}, jax.devices("cpu")[:2]

    def loss_fn(v, x, key):
        return learners.Loss(v["params"]["w"] * x, state_updates={"stats": {"var": (v["stats"]["var"] + x * x) / 2}})

    step = jax.pmap(lambda *run: learner.step(loss_fn, *run, axis_name="x")[:2], "x", devices=devices)
    run = jax_utils.replicate((variables, learner.init(variables)), devices)
    for batch in np.float32(batches).reshape(-1, 2):
        run = step(*run, batch)
    assert run[0]["stats"]["var"].tolist() == [variance] * 2


def test_apply_gradients_reports_the_loss_by_weight():
    ts = learners.TrainState.create(apply_fn=None, variables=params(w=0), learner=single())

    def loss(value, weight):
        return ts.apply_gradients(grads={"w": value}, value=value, weight=weight, axis_name="x").metrics["loss"]

    found = jax.vmap(loss, axis_name="x")(jnp.array([1.0, 5.0, np.nan]), jnp.array([9, 1, 0]))
    assert_close(found, np.full(3, 1.4))


@pytest.mark.parametrize("way", ["microbatches", "replicas"])
def test_an_array_in_aux_keeps_every_token_or_is_refused(way):
    tokens = np.arange(12, dtype=np.float32).reshape(4, 3)

    def aux_of(arrange, **reduce):
        learner, variables = single(microbatches=2 if way == "microbatches" else 1), params(w=1)

        def step(rows, **options):
            def loss_fn(v, rows, key):
                return learners.Loss(v["params"]["w"] * rows.mean(), aux={"t": arrange(rows)}, reduce=reduce)

            return learner.step(loss_fn, variables, learner.init(variables), rows, **options)[2]["aux"]["t"]

        if way == "microbatches":
            return step(tokens)
        return jax.vmap(lambda rows: step(rows, axis_name="x"), axis_name="x")(tokens.reshape(2, 2, 3))[0]

    assert aux_of(jnp.ravel, t="rows").tolist() == list(range(12))
    assert aux_of(jnp.mean) == 5.5
    for arrange in (jnp.ravel, jnp.transpose, lambda rows: rows.sum(0)):
        with pytest.raises(learners.ConfigError, match="say how microbatches and replicas combine it"):
            aux_of(arrange)
    for time_major in (jnp.transpose, lambda rows: rows.T.repeat(2, axis=0)):
        with pytest.raises(learners.ConfigError, match="axis of the examples first"):
            aux_of(time_major, t="rows")


@sweep("skip", [{"max_norm": 10}, {"spike": {"warmup_steps": 2}}, {"spike": {"warmup_steps": 2, "watch": ["loss"]}}])
@sweep("position", range(4))
def test_a_call_that_dooms_its_group_writes_no_statistics(skip, position):
    learner = single(SGD | {"learning_rate": 0}, accumulate=4, skip=skip)
    variables = params(w=1) | {"stats": {"var": jnp.zeros(())}}

    def loss_fn(v, x, key):
        return learners.Loss(v["params"]["w"] * x, state_updates={"stats": {"var": (v["stats"]["var"] + x * x) / 2}})

    def step(carry, x):
        *carry, metrics = learner.step(loss_fn, *carry, x)
        return tuple(carry), (metrics["skipped"], carry[0]["stats"]["var"])

    batches = jnp.ones(20).at[12 + position].set(1e4)
    skipped, variances = jax.lax.scan(step, (variables, learner.init(variables)), batches)[1]
    assert np.flatnonzero(skipped).tolist() == [15]
    assert variances[:12].tolist() == [1 - 0.5**n for n in range(1, 13)]
    assert variances.max() < 1


@pytest.mark.parametrize("order", [1, -1])
def test_a_huge_gradient_of_tiny_weight_swallows_no_other(order):
    learner, variables = single(accumulate=2), params(w=0)
    state = learner.init(variables)
    for gradient, weight in [(1e8, 1e-12), (1.0, 1.0)][::order]:
        variables, state, _ = learner.update(variables, state, {"w": gradient}, weight=weight)
    assert variables["params"]["w"] == pytest.approx(-1.0001, 1e-6)


@pytest.mark.slow
@pytest.mark.cpu_program
def test_the_program_of_accumulate_grows_with_the_learners_and_not_their_square():
    def size(count):
        names = [f"w{index}" for index in range(count)]
        rules = [{"match": name, "learner": name} for name in names]
        config = {"rules": rules, "learners": dict.fromkeys(names, {"optimizer": ADAM}), "accumulate": 4}  # noqa: RUF024
        learner, variables = learners.CompositeLearner(config), params(**dict.fromkeys(names, np.ones(4)))
        compiled = jax.jit(learner.update).lower(variables, learner.init(variables), variables["params"]).compile()
        return compiled.as_text().count("\n")

    assert size(40) < 4.5 * size(10)
