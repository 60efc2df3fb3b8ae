"""`axis_name`: replicas under `pmap`, `shard_map` or a named `vmap` make the update of one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import ADAM, SGD, assert_close, assert_identical, mesh_of, params, random_tree, single, sweep
from tests.support.models import NnxNet, X, as_linen, linen_loss, nnx_loss, train_state

WAYS = ["pmap", "shard_map", "unchecked shard_map", "vmap"]


def on_replicas(way, function, shared, batch, count=2):
    """`function(shared, rows)` on each replica's rows. Checks that all get the same, and returns that."""
    batch = jax.tree.map(lambda x: jnp.reshape(x, (count, -1, *x.shape[1:])), batch)
    if way in ("pmap", "vmap"):
        mapped = getattr(jax, way)(function, axis_name="x", in_axes=(None, 0))
        results = (jax.jit(mapped) if way == "vmap" else mapped)(shared, batch)
        first = jax.tree.map(lambda x: np.asarray(x)[0], results)
        assert_identical(jax.tree.map(lambda x: np.asarray(x)[-1], results), first)
        return first

    def local(shared, rows):
        return function(shared, jax.tree.map(lambda x: x[0], rows))

    mesh = mesh_of(AxisType.Explicit if way == "explicit shard_map" else AxisType.Auto, x=count)
    batch = jax.device_put(batch, jax.NamedSharding(mesh, P("x")))
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(P(), P("x")), out_specs=P(), check_vma="unchecked" not in way)
    return jax.device_get(jax.jit(mapped)(shared, batch))


def linear(variables, b, key=None):
    return learners.Loss(jnp.mean(variables["params"]["w"] * b), state_updates={"stats": {"mean": 1 / b.mean()}})


START = params(w=0) | {"stats": {"mean": jnp.zeros(())}}


@pytest.mark.parametrize("way", [*WAYS, "explicit shard_map"])
@pytest.mark.parametrize(
    ("b", "w", "mean"), [([1.0, 3.0], -2, 2 / 3), ([0.0, 3.0], 0, 0)], ids=["mean", "one is infinite"]
)
def test_step_and_update_take_the_mean_and_reach_one_verdict(way, b, w, mean):
    learner = single()

    def both(start, b):
        by_step = learner.step(linear, *start, b, axis_name="x")
        return by_step[0], learner.update(
            *start, {"w": b[0]}, state_updates=linear(START, b).state_updates, axis_name="x"
        )[0]

    expected = params(w=w) | {"stats": {"mean": mean}}
    assert_close(on_replicas(way, both, (START, learner.init(START)), jnp.array(b)), [expected] * 2)


def masked_loss(variables, batch, key):
    out = linen.Dense(2).apply(variables, batch["x"])
    value, mean = (jnp.sum(x * batch["mask"]) / batch["mask"].sum() for x in (jnp.sum(out**2, -1), out[:, 0]))
    return learners.Loss(value, batch["mask"].sum(), metrics={"mean": mean})


DENSE = {"params": random_tree(kernel=(4, 2), bias=(2,))}
ROWS = random_tree(1, x=(16, 4))["x"]


@sweep("way", WAYS, quick=["pmap"])
@sweep(
    ("own", "count", "mask"),
    [
        ({"lookahead": {"period": 2}, "period": 2}, 2, np.arange(16) < 7),
        ({"kfac": {"kl_clip": None, "damping": 1}}, 1, np.arange(16) % 3 < np.arange(16) // 8 + 1),
        ({"kfac": True}, 2, np.arange(16) >= 0),
    ],
    ids=["an empty replica", "kfac with weights", "kfac in microbatches"],
)
def test_replicas_equal_one_device_with_the_whole_batch(way, own, count, mask):
    config = {
        "clip_global_norm": 1,
        "skip": {"spike": True},
        "averages": {"ema": {"decay": 0.5}},
        "microbatches": count,
    }
    learner, batch = single(SGD | {"momentum": 0.5}, own, **config), {"x": ROWS, "mask": jnp.float32(mask)}

    def train(start, batch, axis_name=None):
        def step(carry, _):
            *carry, metrics = learner.step(masked_loss, *carry, batch, axis_name=axis_name)
            return tuple(carry), metrics

        return jax.lax.scan(step, start, length=3)

    start = DENSE, learner.init(DENSE)
    (ours, state), metrics = on_replicas(way, functools.partial(train, axis_name="x"), start, batch, count=4)
    (theirs, whole), expected = jax.jit(train)(start, batch)
    assert state.applied == 3
    assert_close((ours, state.averages, metrics), (theirs, whole.averages, expected), 1e-4)


def test_two_axes_and_a_key_for_each_replica():
    def loss_fn(variables, b, key):
        draws = jax.lax.all_gather(jax.random.uniform(key), ("x", "y"))
        return learners.Loss(
            variables["params"]["w"] * b.mean(), metrics={"least gap": jnp.diff(jnp.sort(draws)).min()}
        )

    learner, variables = single(), params(w=0)

    @functools.partial(jax.shard_map, mesh=mesh_of(x=4, y=2), in_specs=P(("x", "y")), out_specs=P())
    def step(b):
        return learner.step(loss_fn, variables, learner.init(variables), b, key=jax.random.key(0), axis_name=("x", "y"))

    new, _, metrics = jax.jit(step)(jnp.arange(8.0))
    assert (new["params"]["w"], metrics["least gap"] > 0) == (-3.5, True)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["pmap", "shard_map"])
def test_the_adapters_agree(way):
    learner, model = single(SGD | {"momentum": 0.9}, clip_global_norm=1), NnxNet()
    halves = [linen_loss(as_linen(model), rows).state_updates["batch_stats"] for rows in (X[:4], X[4:])]
    expected = train_state(learner).train_step(
        lambda v, *_: (linen_loss(v, X[:4]).value + linen_loss(v, X[4:]).value) / 2
    )
    expected = {"params": expected.params, "batch_stats": jax.tree.map(lambda a, b: (a + b) / 2, *halves)}

    def all_four(shared, rows):
        ts, model, optimizer = shared
        local = jax.lax.pcast(ts.params, "x", to="varying")
        grads = jax.grad(lambda p: linen_loss(ts.variables | {"params": p}, rows).value)(local)
        loss = linen_loss(ts.variables, rows)
        manual = ts.apply_gradients(grads=grads, **loss.state_updates, value=loss.value, axis_name="x")
        twin, twins = nnx.clone((model, optimizer))
        nnx_loss(twin, rows)
        twins.update(twin, nnx.State(jax.tree.map(nnx.Param, grads)), axis_name="x")
        model, optimizer = nnx.clone((model, optimizer))
        optimizer.train_step(model, nnx_loss, rows, axis_name="x")
        stepped = ts.train_step(linen_loss, rows, axis_name="x")
        return [manual.variables, stepped.variables, as_linen(twin), as_linen(model)], manual.metrics[
            "loss"
        ] - stepped.metrics["loss"]

    found = on_replicas(way, all_four, (train_state(learner), model, learners.Optimizer(model, learner)), X)
    assert_close(found, ([expected] * 4, 0))


def test_parameters_that_are_only_handed_back_still_train():
    module = linen.remat(linen.Dense)(8)
    variables, learner = module.init(jax.random.key(0), X), single()

    def loss_fn(variables, batch, key):
        out, mutated = module.apply(variables, batch, mutable=True)
        return learners.Loss(out.mean(), state_updates=jax.tree.map(jnp.copy, mutated))

    def step(start, rows):
        return learner.step(loss_fn, *start, rows, axis_name="x")[0]

    found = on_replicas("pmap", step, (variables, learner.init(variables)), X[:6], count=3)
    grads = jax.grad(lambda variables: module.apply(variables, X[:6]).mean())(variables)
    assert_close(found, jax.tree.map(jnp.subtract, variables, grads))


@pytest.mark.parametrize("way", ["pmap", "shard_map"])
def test_a_loss_that_reduces_by_itself(way):
    learner, variables = single(microbatches=2), params(w=0)

    def step(start, b, **options):
        return learner.step(lambda v, b, _: jax.lax.pmean(v["params"]["w"] * b.mean(), "x"), *start, b, **options)[0]

    start, b = (variables, learner.init(variables)), jnp.array([0.0, 2.0, 2.0, 4.0])
    assert on_replicas(way, functools.partial(step, axis_name="x"), start, b) == params(w=-2)
    if way == "shard_map":  # under `pmap`, the gradient of a `pmean` is each replica's own
        assert on_replicas(way, functools.partial(step, axis_name=()), start, b) == params(w=-2)


def test_without_an_axis_name_step_is_refused_unless_replicas_are_independent():
    learner = single(ADAM, microbatches=2)

    def step(w, b, **options):
        variables = {"params": {"w": w[0]}}
        new = learner.step(
            lambda v, b, _: v["params"]["w"] * b.mean(), variables, learner.init(variables), b, **options
        )
        return new[0]["params"]["w"][None]

    b = jnp.array([1.0, 1.0, -3.0, -3.0])
    with pytest.raises(learners.ConfigError, match=r"without `axis_name`.*here: x"):
        jax.pmap(step, "x")(jnp.zeros((2, 1)), b.reshape(2, 2))
    mapped = jax.shard_map(functools.partial(step, axis_name=()), mesh=mesh_of(x=2), in_specs=P("x"), out_specs=P("x"))
    assert_close(jax.jit(mapped)(jnp.zeros(2), b), jnp.array([-0.1, 0.1]))
    with pytest.raises(learners.ConfigError, match="no axis 'x' here"):
        step(jnp.zeros(1), b, axis_name="x")


def test_shard_map_never_sums_the_gradients_unasked():
    learner, variables = single(), params(w=0)

    def step(axis_name, b):
        new = learner.step(
            lambda v, b, _: v["params"]["w"] * b.mean(), variables, learner.init(variables), b, axis_name=axis_name
        )
        return new[0]["params"]["w"][None]

    def run(axis_name):
        specs = {"in_specs": P(("x", "y")), "out_specs": P(("x", "y"))}
        return jax.jit(jax.shard_map(functools.partial(step, axis_name), mesh=mesh_of(x=2, y=2), **specs))(
            jnp.arange(4.0)
        )

    assert run(()).tolist() == [0, -1, -2, -3]
    with pytest.raises(learners.ConfigError, match="also differs along y"):
        run("x")


def on_shards(learner, **options):
    def update(w, grad):
        variables = {"params": {"w": w}}
        return learner.update(variables, learner.init(variables), {"w": grad}, **options)[0]["params"]["w"]

    mapped = jax.shard_map(update, mesh=mesh_of(x=2), in_specs=P("x"), out_specs=P("x"))
    return jax.jit(mapped)(jnp.zeros(2), jnp.array([3.0, 4.0])).tolist()


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"clip_global_norm": 1}, {}, "split along x, so `clip_global_norm` would measure each shard"),
        ({"optimizer": {"name": "lamb", "learning_rate": 1}}, {}, "lamb would measure each shard"),
        ({}, {"axis_name": "x"}, "would average the gradients of different shards"),
    ],
)
def test_shards_of_a_model_are_not_measured_alone(config, options, message):
    with pytest.raises(learners.ConfigError, match=message):
        on_shards(single(**config), **options)


def test_shards_may_take_an_elementwise_update():
    with pytest.raises(learners.ConfigError, match="skip the step for its own shard"):
        on_shards(single())
    assert on_shards(single(skip={"nonfinite": False})) == [-3, -4]
    assert on_shards(single(clip_global_norm=1), axis_name=()) == [-1, -1]


def test_gradients_that_shard_map_has_summed_are_refused():
    learner, variables = single(), params(w=0)

    def update(start, b):
        grads = jax.grad(lambda p: p["w"] * b.mean())(start[0]["params"])
        return learner.update(*start, grads, axis_name="x")[0]

    arguments = (variables, learner.init(variables)), jnp.array([1.0, 3.0])
    assert on_replicas("pmap", update, *arguments) == params(w=-2)
    with pytest.raises(learners.ConfigError, match="already the same along 'x'.*pcast"):
        on_replicas("shard_map", update, *arguments)
