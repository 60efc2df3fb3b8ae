import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.experimental import io_callback
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import (
    assert_close,
    assert_identical,
    both_meshes,
    collectives,
    mesh_of,
    params,
    put,
    random_tree,
    single,
    sweep,
)

VARIABLES = {"params": random_tree(w=(3,)), "stats": {"calls": jnp.zeros(())}}
X = random_tree(1, x=(16, 3))["x"]


def masked_loss(variables, batch, key):
    out, mask = batch["x"] @ variables["params"]["w"], batch["mask"]
    value, mean = (jnp.sum(x * mask) / mask.sum() for x in (out**2, out))
    return learners.Loss(value, mask.sum(), {"stats": {"calls": variables["stats"]["calls"] + 1}}, {"mean": mean})


def step(count, batch, variables=VARIABLES):
    learner = single(microbatches=count)
    return learner.step(masked_loss, variables, learner.init(variables), batch)


@pytest.mark.parametrize(("mask", "calls"), [(np.arange(16) < 11, 4), (np.arange(16) % 4 != 1, 3)])
def test_microbatches_equal_the_whole_batch(mask, calls):
    batch = {"x": X, "mask": jnp.float32(mask), "temperature": 1.0}
    new, _, metrics = step(4, batch)
    x, w = np.asarray(X)[mask], np.asarray(VARIABLES["params"]["w"])
    assert_close(new["params"]["w"], w - 2 * x.T @ (x @ w) / len(x))
    assert_close(
        [metrics["loss"], metrics["mean"], new["stats"]["calls"]], [np.mean((x @ w) ** 2), np.mean(x @ w), calls]
    )


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize(
    ("batch", "reason"),
    [
        ({"x": X.at[5].set(jnp.nan), "mask": jnp.ones(16)}, learners.SkipReason.GRADIENT),
        ({"x": X, "mask": jnp.zeros(16)}, learners.SkipReason.EMPTY_BATCH),
    ],
    ids=["nan", "empty"],
)
def test_a_nan_or_an_empty_batch_is_skipped(count, batch, reason):
    new, _, metrics = step(count, batch)
    assert (metrics["skipped"], metrics["skip_reason"]) == (1, reason)
    assert_identical(new, VARIABLES)


def test_a_nan_that_a_later_microbatch_overwrites_is_still_seen():
    def loss_fn(variables, batch, key):
        return learners.Loss(variables["params"]["w"].sum(), state_updates={"stats": {"calls": batch[0]}})

    learner = single(microbatches=2)
    assert learner.step(loss_fn, VARIABLES, learner.init(VARIABLES), jnp.array([jnp.nan, 1.0]))[2]["skipped"] == 1


def test_a_batch_that_does_not_divide():
    with pytest.raises(learners.ConfigError, match=r"batch\['mask'\] has 16 rows, which do not divide into 3"):
        step(3, {"x": X, "mask": jnp.ones(16)})


@both_meshes
def test_a_sharded_batch_is_not_reshuffled(kind):
    learner, batch, mesh = single(microbatches=2), {"x": X, "mask": jnp.ones(16)}, mesh_of(kind, data=8)
    variables = put(VARIABLES, mesh, P())
    args = variables, learner.init(variables), put(batch, mesh, P("data"))
    compiled = jax.jit(lambda *args: learner.step(masked_loss, *args)).lower(*args).compile()
    assert set(collectives(compiled)) == {"all-reduce"}
    assert_close(compiled(*args)[0], step(2, batch)[0])


def test_keys_differ_by_call_and_microbatch():
    def loss_fn(variables, batch, key):
        drawn = variables["stats"]["drawn"].at[batch[0]].set(jax.random.uniform(key))
        return learners.Loss(variables["params"]["w"], state_updates={"stats": {"drawn": drawn}})

    learner, variables = single(microbatches=2), params(w=0) | {"stats": {"drawn": jnp.zeros(4)}}
    state = learner.init(variables)
    for batch in jnp.arange(4).reshape(2, 2):
        variables, state, _ = learner.step(loss_fn, variables, state, batch, key=jax.random.key(0))
    assert len({0.0, *variables["stats"]["drawn"].tolist()}) == 5


def test_frozen_leaves_stay_out_of_the_backward_pass():
    def loss_fn(variables, batch, key):
        # Reverse mode cannot pass through a while loop, so this fails if it tries.
        feature = jax.lax.while_loop(lambda x: x < 5, lambda x: 2 * x, variables["params"]["frozen"])
        return feature * variables["params"]["w"]

    learner, variables = (
        single(rules=[{"match": "frozen", "update": "none"}, {"learner": "main"}]),
        params(frozen=1, w=0),
    )
    assert learner.step(loss_fn, variables, learner.init(variables))[0]["params"] == {"frozen": 1, "w": -8}


@pytest.mark.parametrize("layer", [linen.Dense, linen.remat(linen.Dense)])
def test_mutable_true_does_not_undo_the_optimizer(layer):
    module = layer(1)
    variables = module.init(jax.random.key(0), X)

    def loss_fn(variables, batch, key):
        out, mutated = module.apply(variables, batch, mutable=True)
        return learners.Loss(out.mean(), state_updates=mutated)

    assert single().step(loss_fn, variables, single().init(variables), X)[0]["params"]["bias"] == -1


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_fp8_scales_are_overwritten_with_their_gradients(count):
    module = linen.Dense(4, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    variables = module.init(jax.random.key(0), X)

    def loss_fn(variables, batch, key=None):
        return jnp.mean(module.apply(variables, batch) ** 2)

    learner = single(microbatches=count)
    new, _, _ = learner.step(loss_fn, variables, learner.init(variables), X)
    each = [jax.grad(loss_fn)(variables, X[index::count])["_overwrite_with_gradient"] for index in range(count)]
    assert_close(new["_overwrite_with_gradient"], jax.tree.map(lambda *x: jnp.stack(x).max(0), *each))


@sweep("count", [1, 2])
@sweep("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_an_idle_step_does_no_backward_pass(transform, count):
    passes = []

    @jax.custom_vjp
    def watched(x):
        return x

    watched.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.callback(lambda: passes.append(1)), g)[1:])

    def loss_fn(variables, batch, key):
        calls = variables["stats"]["calls"] + 1
        return learners.Loss(watched(3 * variables["params"]["w"]), state_updates={"stats": {"calls": calls}})

    learner, variables = (
        single(own={"period": 3}, microbatches=count),
        params(w=1) | {"stats": {"calls": jnp.zeros(())}},
    )
    step, state, seen = transform(lambda *args: learner.step(loss_fn, *args)), learner.init(variables), []
    for _ in range(4):
        variables, state, metrics = step(variables, state, jnp.zeros(2))
        jax.effects_barrier()
        seen.append((len(passes) // count, metrics["loss"], variables["stats"]["calls"] // count))
    assert seen == [(1, 3, 1), (1, -6, 2), (1, -6, 3), (2, -6, 4)]


def test_a_callback_in_the_loss_of_a_phased_learner_runs_once_under_vmap():
    calls = []

    def loss_fn(variables, batch, key):
        io_callback(lambda: calls.append(1), None)
        return variables["params"]["w"]

    learner, variables = single(own={"period": 2}), params(w=[0, 0])
    step, state = jax.jit(jax.vmap(lambda *args: learner.step(loss_fn, *args)[:2])), jax.vmap(learner.init)(variables)
    for _ in range(3):
        variables, state = step(variables, state)
    jax.effects_barrier()
    assert (len(calls), variables["params"]["w"].tolist()) == (3, [-2, -2])
