import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import (
    ADAM,
    assert_close,
    both_meshes,
    is_split_as,
    mesh_of,
    params,
    put,
    random_tree,
    single,
    sweep,
)

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


def uphill(weights, grads, adaptive=False, rho=0.05):
    sizes = jax.tree.map(lambda w: abs(w) if adaptive else 1, weights)
    length = optax.tree.norm(jax.tree.map(jnp.multiply, sizes, grads))
    return jax.tree.map(lambda w, size, g: w + rho * size**2 * g / length, weights, sizes, grads)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(6, use_bias=False)(x))
        return jnp.mean(nn.Dense(1)(nn.Dropout(0.5, deterministic=False)(x)) ** 2)


@sweep("adaptive", [False, True])
def test_two_passes_with_dropout_and_batch_statistics(adaptive):
    key, variables = jax.random.key(1), Net().init(jax.random.key(0), X)

    def loss_fn(variables, x, key):
        value, mutated = Net().apply(variables, x, mutable="batch_stats", rngs={"dropout": key})
        return learners.Loss(value, state_updates=mutated)

    def at(weights):
        loss = loss_fn(variables | {"params": weights}, X, jax.random.fold_in(key, 0))
        return loss.value, loss

    grads, first = jax.jit(jax.grad(at, has_aux=True))(variables["params"])
    second = jax.jit(jax.grad(at, has_aux=True))(uphill(variables["params"], grads, adaptive))[0]
    learner = single(sam={"adaptive": adaptive})
    ours, _, metrics = jax.jit(lambda v: learner.step(loss_fn, v, learner.init(v), X, key=key))(variables)
    assert_close(ours, {"params": optax.tree.sub(variables["params"], second), **first.state_updates})
    assert_close(metrics["loss"], first.value)


@pytest.mark.slow
def test_an_nnx_model_draws_the_same_mask_twice():
    def loss_fn(model, x):
        return jnp.mean(model(x) ** 2)

    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    graphdef, weights, rest = nnx.split(nnx.clone(model), nnx.Param, ...)
    grad = jax.grad(lambda w: loss_fn(nnx.merge(graphdef, w, rest, copy=True), X))
    learners.Optimizer(model, single(sam=True)).train_step(model, loss_fn, X)
    assert_close(nnx.state(model, nnx.Param), optax.tree.sub(weights, grad(uphill(weights, grad(weights)))))


def layers_loss(variables, x, key):
    return jnp.mean(jnp.tanh(jnp.einsum("bi,lio->blo", x, variables["params"]["layers"])) ** 2)


FROZEN = {"stacks": [{"match": "layers"}], "rules": [{"match": "layers/0", "update": "none"}, {"learner": "main"}]}
LAYERS = {"params": random_tree(layers=(3, 4, 8))}


def by_hand():
    def grad(upper):
        whole = jnp.concatenate([LAYERS["params"]["layers"][:1], upper])
        return jax.grad(lambda w: layers_loss({"params": {"layers": w}}, X, None))(whole)[1:]

    upper = LAYERS["params"]["layers"][1:]
    return LAYERS["params"]["layers"].at[1:].add(-grad(uphill(upper, grad(upper), rho=0.5)))


def test_the_perturbation_is_that_of_the_whole_batch():
    learner = single(sam={"rho": 0.5}, microbatches=2, loss_scale="dynamic", **FROZEN)

    def step(variables, state, x):
        return learner.step(layers_loss, variables, state, x, axis_name="x")[0]

    step = jax.shard_map(step, mesh=mesh_of(x=2), in_specs=(P(), P(), P("x")), out_specs=P())
    assert_close(jax.jit(step)(LAYERS, learner.init(LAYERS), X)["params"]["layers"], by_hand())


@both_meshes
def test_on_a_mesh(kind):
    learner = single(sam={"rho": 0.5}, sharding={"state_axes": ["d"]}, **FROZEN)
    variables = put(LAYERS, mesh_of(kind, d=2, x=4), P(None, None, "x"))
    ours = jax.jit(lambda *run: learner.step(layers_loss, *run, X)[0])(variables, learner.init(variables))
    assert_close(ours["params"]["layers"], by_hand())
    assert is_split_as(ours["params"]["layers"], P(None, None, "x"))


def test_no_gradient_is_no_fault_and_gradients_alone_are_refused():
    learner, variables = single(ADAM, sam=True), params(w=0)
    state = learner.init(variables)
    assert learner.step(lambda v, *_: v["params"]["w"] ** 2, variables, state)[2]["skipped"] == 0
    for call in (lambda: learner.update(variables, state, {"w": 1.0}), learner.as_optax):
        with pytest.raises(learners.ConfigError, match="sam: "):
            call()
