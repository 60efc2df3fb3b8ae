"""Microbatches add their gradients inside the backward pass. The results are those of the whole batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import assert_close, both_meshes, mesh_of, put, random_tree, single, sweep

PARAMS = random_tree(layers=(3, 4, 4), tied=(4, 4))
ROWS = random_tree(1, x=(8, 4))["x"]
MASKS = [[0, 3, 1, 0, 0, 9, 0, 0], [1, 1, 1, 1, 1, 1, 1, 1], [1e-3, 1e4, 0, 0, 0, 0, 0, 0]]


def masked_mean(params, batch):
    rows, mask = batch
    hidden, _ = jax.lax.scan(lambda x, layer: (jnp.tanh(x @ layer), None), rows @ params["tied"], params["layers"])
    errors = jnp.sum((hidden @ params["tied"].T) ** 2, axis=1)
    return jnp.sum(mask * errors) / jnp.sum(mask)  # 0 / 0 for a microbatch of padding


def descend(params, batch, **config):
    def loss_fn(variables, batch, key):
        return learners.Loss(masked_mean(variables["params"], batch), weight=jnp.sum(batch[1]))

    learner = single(**{"microbatches": 4} | config)
    variables = {"params": params}
    return learner.step(loss_fn, variables, learner.init(variables), batch)[0]["params"]


def descend_by_hand(params, batch):
    return jax.tree.map(jnp.subtract, params, jax.grad(masked_mean)(params, batch))


@sweep("mask", MASKS)
def test_a_scanned_model_with_a_tied_weight(mask):
    batch = ROWS, jnp.float32(mask)
    assert_close(jax.jit(descend)(PARAMS, batch), descend_by_hand(PARAMS, batch))


@pytest.mark.slow
@pytest.mark.parametrize("in_axes", [(None, (None, 0)), (0, (None, 0))], ids=["shared weights", "own weights"])
def test_members_of_a_vmap_have_their_own_padding(in_axes):
    params = PARAMS if in_axes[0] is None else jax.tree.map(lambda x: jnp.stack([x, -x, x / 2]), PARAMS)
    batch = ROWS, jnp.float32(MASKS)
    assert_close(jax.jit(jax.vmap(descend, in_axes))(params, batch), jax.vmap(descend_by_hand, in_axes)(params, batch))


@pytest.mark.slow
def test_a_gradient_passes_through_the_step():
    batch = ROWS, jnp.float32(MASKS[0])

    def meta_gradient(step):
        return jax.jit(jax.grad(lambda params: masked_mean(step(params, batch), batch)))(PARAMS)

    ours, by_hand = meta_gradient(descend), meta_gradient(descend_by_hand)
    # The elements reach several hundred. The first bound is the tighter one for small elements, the second for large.
    assert_close(ours, by_hand, 1e-3)
    for actual, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(by_hand), strict=True):
        largest = jnp.abs(expected).max()
        assert_close(actual / largest, expected / largest)


@both_meshes
def test_zero1(kind):
    mesh = mesh_of(kind, data=2)
    batch = ROWS, jnp.float32(MASKS[0])
    learner = single(microbatches=4, sharding={"state_axes": ["data"]})

    def loss_fn(variables, batch, key):
        return learners.Loss(masked_mean(variables["params"], batch), weight=jnp.sum(batch[1]))

    with jax.set_mesh(mesh):
        variables = {"params": put(PARAMS, mesh, P())}
        step = jax.jit(learner.step, static_argnums=0)
        stepped, _, _ = step(loss_fn, variables, learner.init(variables), put(batch, mesh, P("data")))
    assert_close(stepped["params"], descend_by_hand(PARAMS, batch))


@jax.custom_vjp
def clipped_backwards(x):
    return x


clipped_backwards.defvjp(lambda x: (x, None), lambda _, grad: (jnp.clip(grad, -1, 1),))
HALVES = {
    "float16": lambda w: (w.astype(jnp.float16) / 2).astype(jnp.float32),
    "a bfloat16 loss": lambda w: w.astype(jnp.bfloat16) / 2,
    "a clip in the backward pass": lambda w: clipped_backwards(w) / 2,
}


@pytest.mark.parametrize("name", HALVES)
@pytest.mark.parametrize("weights", [[3, 1001e3], [1001e3, 3]], ids=["light first", "heavy first"])
def test_a_backward_pass_that_is_not_linear_never_sees_the_weight(name, weights):
    def loss_fn(variables, batch, key):
        return learners.Loss(HALVES[name](variables["params"]["w"]), weight=jnp.sum(batch))

    learner = single(microbatches=2)
    variables = {"params": {"w": jnp.zeros(())}}
    variables, _, _ = learner.step(loss_fn, variables, learner.init(variables), np.float32(weights))
    assert_close(variables["params"]["w"], -0.5, 1e-6)


@sweep("identity", [lambda x: x, clipped_backwards], ids=["linear", "custom"])
def test_a_gradient_by_the_weights_of_the_examples(identity):
    def loss_fn(variables, batch, key):
        targets, weights = batch
        errors = (identity(variables["params"]["w"]) - targets) ** 2 / 2
        return learners.Loss(jnp.sum(weights * errors) / weights.sum(), weight=weights.sum())

    def stepped(weights):
        variables = {"params": {"w": jnp.zeros(())}}
        batch = jnp.arange(4) / 8, weights
        return learner.step(loss_fn, variables, learner.init(variables), batch)[0]["params"]["w"]

    learner = single(microbatches=2)
    assert_close(jax.grad(stepped)(jnp.ones(4)), np.float32([-3, -1, 1, 3]) / 64)


def test_an_independent_replica_with_padding_still_joins_the_collectives():
    def mean_loss(w, rows, mask):
        centred = w * rows - jax.lax.pmean(jnp.mean(w * rows), "workers")
        return jnp.sum(mask * centred**2) / jnp.maximum(mask.sum(), 1)

    def ours(rows, mask):
        def loss_fn(variables, batch, key):
            return learners.Loss(mean_loss(variables["params"]["w"], *batch), weight=batch[1].sum())

        variables = {"params": {"w": jnp.ones(())}}
        return learner.step(loss_fn, variables, learner.init(variables), (rows, mask), axis_name=())[0]["params"]["w"]

    def by_hand(rows, mask):
        grads = jnp.stack([jax.grad(mean_loss)(1.0, rows[index], mask[index]) for index in range(2)])
        return 1 - jnp.sum(mask * grads) / mask.sum()

    learner = single(microbatches=2)
    batch = np.float32([[1, 2], [3, 7]]), np.float32([[1, 0], [0, 1]])
    assert_close(jax.pmap(ours, "workers")(*batch), jax.pmap(by_hand, "workers")(*batch))


def layer(x, weights):
    return jnp.tanh(x @ weights), None


@jax.custom_vjp
def halved_backwards(x):
    return x


halved_backwards.defvjp(lambda x: (x, None), lambda _, grad: (grad / 2,))


def in_shard_map(layers, x):
    def scanned(layers, x):
        return jax.lax.scan(layer, x, layers)[0]

    return jax.shard_map(scanned, mesh=mesh_of(data=2), in_specs=(P(), P("data")), out_specs=P("data"))(layers, x)


def within_each_layer(part):
    return lambda layers, x: jax.lax.scan(lambda x, weights: (jnp.tanh(x * part(weights)), None), x, layers)[0]


MODELS = {
    "a slice of each layer": within_each_layer(lambda weights: weights[1:2]),
    "a strided slice": within_each_layer(lambda weights: jax.lax.slice(weights, (1, 0), (4, 4), (3, 1))),
    "a clamped slice": within_each_layer(lambda weights: jax.lax.dynamic_slice_in_dim(weights, jnp.int32(9), 1)),
    "a slice that is clamped at 0": within_each_layer(
        lambda weights: jax.lax.dynamic_slice_in_dim(weights, jnp.int32(-1), 1, allow_negative_indices=False)
    ),
    "a repeated row": within_each_layer(lambda weights: weights[jnp.array([1, 1, -1])].sum(0, keepdims=True)),
    "checkpoint": lambda layers, x: jax.lax.scan(jax.checkpoint(layer), x, layers)[0],
    "checkpoint of a scan": jax.checkpoint(lambda layers, x: jax.lax.scan(layer, x, layers)[0]),
    "reversed": lambda layers, x: jax.lax.scan(layer, x, layers, reverse=True, unroll=2)[0],
    "some layers": lambda layers, x: jax.lax.scan(layer, x, layers[1:].swapaxes(1, 2))[0],
    "indexed": lambda layers, x: jax.lax.fori_loop(0, 3, lambda index, x: layer(x, layers[index])[0], x),
    "gathered twice": lambda layers, x: x * layers[0][jnp.array([[1, 1, 2, 1]]), jnp.array([[0, 0, 3, 0]])],
    "rows gathered twice": lambda layers, x: x @ layers.reshape(12, 4)[jnp.array([1, 1, 2, 1])],
    "out of bounds": lambda layers, x: x @ layers.at[jnp.array([1, 1, 7, -1])].get(mode="fill", fill_value=0)[:, 0],
    "cond": lambda layers, x: jax.lax.cond(layers.sum() > 0, lambda: x @ layers[0], lambda: x @ layers[1]),
    "custom_vjp": lambda layers, x: jax.lax.scan(layer, x, halved_backwards(layers))[0],
    "jit": jax.jit(lambda layers, x: jax.lax.scan(layer, x, layers)[0]),
    "shard_map": in_shard_map,
    "unused": lambda layers, x: x,
}


@sweep("name", MODELS)
def test_any_backward_pass_adds_in_place(name):
    def loss_fn(variables, batch, key):
        return jnp.mean(MODELS[name](variables["params"]["layers"], batch) ** 2)

    learner = single(microbatches=2)
    variables = {"params": PARAMS}
    stepped, _, _ = jax.jit(learner.step, static_argnums=0)(loss_fn, variables, learner.init(variables), ROWS)
    assert_close(stepped, jax.tree.map(jnp.subtract, variables, jax.grad(loss_fn)(variables, ROWS, None)))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map", "pmap", "vmap"])
@pytest.mark.parametrize("name", ["checkpoint", "a slice of each layer", "a repeated row"])
def test_a_scanned_model_on_several_devices(name, way):
    def loss_fn(variables, batch, key):
        return jnp.mean(MODELS[name](variables["params"]["layers"], batch) ** 2)

    def step(variables, batch, axis_name=None):
        return learner.step(loss_fn, variables, learner.init(variables), batch, axis_name=axis_name)[0]

    learner = single(microbatches=2)
    variables = {"params": PARAMS}
    mesh = mesh_of(AxisType.Explicit if way == "explicit" else AxisType.Auto, data=2)
    replica = functools.partial(step, variables, axis_name="data")
    if way in ("pmap", "vmap"):
        stepped = getattr(jax, way)(replica, axis_name="data")(ROWS.reshape(2, 4, 4))
        stepped = jax.tree.map(lambda x: np.asarray(x)[0], stepped)
    elif way == "shard_map":
        stepped = jax.jit(jax.shard_map(replica, mesh=mesh, in_specs=P("data"), out_specs=P()))(ROWS)
    else:
        with jax.set_mesh(mesh):
            stepped = jax.jit(step)(put(variables, mesh, P()), put(ROWS, mesh, P("data")))
    assert_close(stepped, jax.tree.map(jnp.subtract, variables, jax.grad(loss_fn)(variables, ROWS, None)))
