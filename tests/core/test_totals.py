"""Microbatches add their gradients inside the backward pass. The results are those of the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import learners
from tests.helpers import assert_close, both_meshes, mesh_of, put, random_tree, single, sweep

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

    assert_close(meta_gradient(descend), meta_gradient(descend_by_hand), 1e-4)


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


def test_a_count_of_tokens_does_not_overflow_a_float16_backward_pass():
    def loss_fn(variables, batch, key):
        value = jnp.mean(variables["params"]["w"].astype(jnp.float16) * batch.astype(jnp.float16))
        return learners.Loss(value, weight=1e6 * jnp.sum(batch))

    learner = single(microbatches=2)
    variables = {"params": {"w": jnp.zeros(())}}
    variables, _, metrics = learner.step(loss_fn, variables, learner.init(variables), np.float32([1, 3]))
    assert not metrics["skipped"]
    assert variables["params"]["w"] == -(1 * 1 + 3 * 3) / 4
