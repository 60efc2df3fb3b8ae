import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import assert_close, both_meshes, mesh_of, params, put, single, sweep

REWARDS = np.random.default_rng(0).normal(size=32).astype(np.float32)


def grouped(variables, rewards, key):
    groups = rewards.reshape(-1, 4)
    advantages = (groups - groups.mean(1, keepdims=True)).ravel()
    value = jnp.mean((advantages * variables["params"]["w"]) ** 2)
    return learners.Loss(value, aux={"advantages": advantages}, reduce={"advantages": "rows"})


@both_meshes
def test_groups_of_rows_stay_together(kind):
    learner, mesh = single(microbatches={"count": 4, "group_size": 4}), mesh_of(kind, x=2)
    variables = put(params(w=1), mesh, P())
    step = jax.jit(lambda rewards: learner.step(grouped, variables, learner.init(variables), rewards))
    found, _, metrics = step(put(REWARDS, mesh, P("x")))
    advantages = (REWARDS.reshape(8, 4) - REWARDS.reshape(8, 4).mean(1, keepdims=True)).ravel()
    assert_close([found["params"]["w"], metrics["aux"]["advantages"]], [1 - 2 * np.mean(advantages**2), advantages])
    with pytest.raises(learners.ConfigError, match="4 microbatches of whole groups of 4"):
        step(REWARDS[:24])
    assert learners.load_config(learner.config.to_dict()) == learner.config


@sweep(("microbatches", "replicas"), [(2, 1), (1, 2), (2, 2), (1, 1)])
def test_a_mean_by_rows(microbatches, replicas):
    def loss_fn(variables, batch, key):
        tokens, reward = batch
        return learners.Loss(
            variables["params"]["w"], tokens.sum(), metrics={"r": reward.mean()}, reduce={"r": "row_mean"}
        )

    learner, batch = single(microbatches=microbatches), np.float32([[1, 12, 0, 12], [1, 0, 1, 0]])
    step = jax.vmap(
        lambda x: learner.step(loss_fn, params(w=0), learner.init(params(w=0)), x, axis_name="x"), axis_name="x"
    )
    assert step(tuple(batch.reshape(2, replicas, -1)))[2]["r"].tolist() == [0.5] * replicas


def test_a_table_is_whole_in_every_microbatch_and_has_no_gradient():
    def loss_fn(variables, labels, key, constants):
        return jnp.mean(constants["table"][labels]) * variables["params"]["w"]

    ts = learners.TrainState.create(apply_fn=None, variables=params(w=0), learner=single(microbatches=2))

    def moved(table):
        return ts.train_step(loss_fn, jnp.arange(8) % 4, constants={"table": table, "name": "classes"}).params["w"]

    value, grad = jax.jit(jax.value_and_grad(moved))(jnp.float32([1, 1, 1, 100]))
    assert (value, grad.tolist()) == (-25.75, [0] * 4)


class Scanned(nnx.Module):
    def __init__(self, seed):
        self.layers = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(seed)))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)


@sweep("jit", [nnx.jit, jax.jit, lambda function: function], ids=["nnx", "jax", "eager"])
def test_a_scanned_reference_model(jit):
    def loss_fn(model, x, constants):
        return jnp.mean((model(x) - constants(x)) ** 2)

    model, reference, x = Scanned(0), Scanned(1), REWARDS.reshape(8, 4)
    expected, optimizer = loss_fn(model, x, reference), learners.Optimizer(model, single(microbatches=2))
    step = jit(lambda model, optimizer, reference: optimizer.train_step(model, loss_fn, x, constants=reference))
    assert_close(step(model, optimizer, reference)["loss"], expected)


@pytest.mark.parametrize("split", ["microbatches", "replicas"])
def test_different_examples_are_never_averaged_by_default(split):
    def aux_of(entry, **reduce):
        def loss_fn(variables, x, key):
            return learners.Loss(variables["params"]["w"], aux={"out": entry(x)}, reduce=reduce)

        learner, variables, x = single(microbatches=1 + (split == "microbatches")), params(w=0), jnp.arange(4.0)
        step = functools.partial(learner.step, loss_fn, variables, learner.init(variables))
        if split == "microbatches":
            return step(x)[2]["aux"]["out"].tolist()
        return jax.vmap(lambda x: step(x, axis_name="b")[2], axis_name="b")(x.reshape(2, 2))["aux"]["out"][0].tolist()

    with pytest.raises(learners.ConfigError, match="'out' is no scalar"):
        aux_of(lambda x: x)
    assert aux_of(lambda x: x, out="rows") == [0, 1, 2, 3]
    assert aux_of(lambda x: x, out="mean") == ([0.5, 2.5] if split == "microbatches" else [1, 2])
