"""Stochastic rounding, the default for all that is stored narrower than float32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_identical,
    both_meshes,
    mesh_of,
    put,
    random_tree,
    run,
    single,
    sweep,
)
from tests.support.twins import FROZEN, config, stack_all, train, unrolled, with_stacks

NARROW = {"state_dtype": "bfloat16"}
EMA = {"ema": {"decay": 0.999, "dtype": "bfloat16"}}


def full(value, dtype=jnp.bfloat16):
    return {"params": {"w": jnp.full((64, 64), value, dtype)}}


def repeat(learner, variables, gradient, steps, state=None):
    def step(carry, _):
        return learner.update(*carry, full(gradient, jnp.float32)["params"])[:2], None

    return jax.lax.scan(step, (variables, learner.init(variables) if state is None else state), length=steps)[0]


def mean(array):
    return np.float64(array).mean()


@sweep("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.device
def test_small_updates_add_up(dtype):
    adam = ADAM | {"learning_rate": 1e-4}
    stalled, moved = (repeat(single(adam, own), full(1, dtype), 1, 1000)[0] for own in ({"rounding": "nearest"}, {}))
    assert (mean(stalled["params"]["w"]), mean(moved["params"]["w"])) == (1, pytest.approx(0.9, abs=1e-3))


@pytest.mark.parametrize(
    ("dtype", "value", "neighbours"),
    [
        (jnp.bfloat16, -(1 + 2**-9), [-(1 + 2**-7), -1]),
        (jnp.bfloat16, 2 - 2**-9, [2 - 2**-7, 2]),
        (jnp.float16, 1 + 2**-12, [1, 1 + 2**-10]),
        (jnp.float16, -2.25 * 2**-24, [-3 * 2**-24, -2 * 2**-24]),
    ],
)
@pytest.mark.device
def test_a_value_goes_to_one_of_its_neighbours_and_is_right_on_average(dtype, value, neighbours):
    found = np.float64(repeat(single(SGD), full(0, dtype), -value, 1)[0]["params"]["w"])
    assert np.unique(found).tolist() == neighbours
    assert found.mean() == pytest.approx(value, abs=0.03 * np.diff(neighbours)[0])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.device
def test_every_value_that_does_not_change_is_stored_unchanged(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    sizes = np.abs(np.float32(values))
    variables = {"params": {"w": jnp.asarray(values[sizes >= 2.0**-126])}}  # a CPU flushes smaller ones in any sum
    learner = single(SGD)
    new, state, _ = learner.update(variables, learner.init(variables), optax.tree.zeros_like(variables["params"]))
    assert state.applied == 1
    assert_identical(new, variables)


@pytest.mark.slow
@pytest.mark.device
def test_a_second_moment_decays_as_in_float32():
    learner = single(ADAM | {"learning_rate": 1e-3}, NARROW)
    variables, state = repeat(learner, full(0, jnp.float32), 1, 100)
    assert mean(repeat(learner, variables, 0.01, 9900, state)[0]["params"]["w"]) == pytest.approx(-4.47, rel=0.03)


@pytest.mark.device
def test_an_average_keeps_moving():
    learner = single(averages=EMA)
    variables, state = repeat(learner, full(1), 1, 1)
    copy = repeat(learner, variables, 0, 685, state)[1].averages["ema"].copies["params"]["w"]
    assert (copy.dtype, mean(copy)) == (jnp.bfloat16, pytest.approx(0.503, abs=3e-3))


@sweep("microbatches", [None, 1, 2], ids=["hook", "loss", "microbatches"])
def test_small_state_updates_add_up(microbatches):
    def nudge(variables, aux=None):
        return {"params": {"w": jnp.float32(variables["params"]["w"]) + 0.001 / (microbatches or 1)}}

    def hook(variables, aux):
        return {"params": {"w": variables["params"]["w"] + 0.001}}

    def loss_fn(variables, batch, key):
        return learners.Loss(0.0, state_updates=nudge(variables) if microbatches else None)

    def step(carry, _):
        return learner.step(loss_fn, *carry, after_update=None if microbatches else hook)[:2], None

    learner = learners.CompositeLearner({"rules": [{"update": "state"}], "microbatches": microbatches or 1})
    found = jax.lax.scan(step, (full(4), learner.init(full(4))), length=1000)[0][0]["params"]["w"]
    assert (found.dtype, mean(found)) == (jnp.bfloat16, pytest.approx(5, abs=0.01))


@pytest.mark.device
def test_a_float16_moment_is_right_on_average_among_the_subnormals():
    learner = single(ADAM, {"state_dtype": "float16"})
    _, state = repeat(learner, full(1, jnp.float32), 4e-7, 100)
    assert mean(optax.tree.get(state.learners, "mu")["w"]) == pytest.approx(4e-7, rel=0.02)


def test_leaves_steps_and_positions_draw_their_own_bits():
    learner, variables = single(SGD), {"params": dict.fromkeys("ab", full(1)["params"]["w"])}
    grads, state, draws = jax.tree.map(lambda w: w * -(2.0**-8), variables["params"]), learner.init(variables), []
    for _ in range(2):
        new, state, _ = learner.update(variables, state, grads)
        draws += [np.asarray(w > 1) for w in new["params"].values()]
    draws += [draws[0].T, np.roll(draws[0], 1, 0), np.roll(draws[0], 1, 1)]
    assert np.abs(np.corrcoef([x.ravel() for x in draws]) - np.eye(7)).max() < 0.06


@both_meshes
def test_any_mesh_draws_the_same_bits(kind):
    learner = single(SGD | {"learning_rate": 2**-8}, averages=EMA)
    variables = {"params": optax.tree.cast(random_tree(a=(8, 6), b=(8,)), jnp.bfloat16)}
    split = put(variables, mesh_of(kind, x=4, y=2), {"params": {"a": P("x", "y"), "b": P()}})
    assert_identical(run(learner, split, 3), run(learner, variables, 3))


@sweep("axis", [0, 1])
def test_a_stack_draws_the_bits_of_its_twin(axis):
    recipe = config(SGD | {"learning_rate": 2**-8, "momentum": 0.5}, NARROW, [FROZEN])
    like = optax.tree.cast(unrolled(), jnp.bfloat16)
    expected = train(learners.CompositeLearner(recipe), like, 3)[0]
    assert_identical(
        train(with_stacks(recipe, axis), stack_all(like, axis), 3, axis=axis)[0], stack_all(expected, axis)
    )


@pytest.mark.device
def test_master_weights_are_rounded_to_the_nearest():
    found, _ = repeat(single(SGD, {"master_weights": True}), full(1), 1e-4, 1000)
    assert_identical(found, full(0.9))


@pytest.mark.device
def test_as_optax_and_nnx_round_as_update_does():
    learner, variables, grads = single(SGD), full(1), full(1e-3, jnp.float32)["params"]
    expected = learner.update(variables, learner.init(variables), grads)[0]["params"]
    tx, model = learner.as_optax(), nnx.Dict(w=nnx.Param(variables["params"]["w"]))
    deltas, _ = tx.update(grads, tx.init(variables["params"]), variables["params"])
    learners.Optimizer(model, learner).update(model, nnx.State({"w": nnx.Param(grads["w"])}))
    assert_identical([optax.apply_updates(variables["params"], deltas), {"w": model.w[...]}], [expected] * 2)


def test_a_gradient_passes_through():
    learner = single(SGD | {"learning_rate": {"input": "lr"}}, inputs={"lr": 1})

    def weight(lr):
        new = learner.update(full(1), learner.init(full(1)), full(2)["params"], inputs={"lr": lr})[0]
        return jnp.float32(new["params"]["w"][0, 0])

    assert jax.grad(weight)(0.01) == -2


learners.register(
    "narrow_adam", lambda learning_rate, b1, mu_dtype=jnp.bfloat16: optax.adam(learning_rate, b1, mu_dtype=mu_dtype)
)


@sweep(
    ("optimizer", "field", "expected"),
    [
        (ADAM | {"b1": 0.999, "mu_dtype": "bfloat16"}, "mu", 0.95),
        ({"name": "narrow_adam", "learning_rate": 0.1, "b1": 0.999}, "mu", 0.95),
        (SGD | {"momentum": 0.999, "accumulator_dtype": "bfloat16"}, "trace", 950),
    ],
    ids=["mu_dtype", "registered", "accumulator_dtype"],
)
def test_optaxs_own_narrow_types_round_stochastically_too(optimizer, field, expected):
    moment = optax.tree.get(repeat(single(optimizer), full(1, jnp.float32), 1, 3000)[1].learners, field)["w"]
    assert (moment.dtype, mean(moment)) == (jnp.bfloat16, pytest.approx(expected, rel=0.01))
