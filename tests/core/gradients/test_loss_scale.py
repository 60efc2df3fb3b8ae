import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.dynamic_scale import DynamicScale
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import ADAM, SGD, assert_close, assert_identical, mesh_of, params, random_tree, single
from tests.support.models import NnxNet, X, as_linen, linen_loss, nnx_loss, train_state

HALF = linen.Sequential([linen.Dense(8, dtype=jnp.float16), jnp.tanh, linen.Dense(2, dtype=jnp.float16)])
FAST = {"init": 8, "growth_period": 2}


def half_loss(variables, x, key=None):
    return jnp.mean(jnp.float32(HALF.apply(variables, x)) ** 2)


def linear(variables, slope, key):
    return slope * sum(jax.tree.leaves(variables))


def scales(learner, slopes, variables=params(w=0), **keywords):
    state, found = learner.init(variables), []
    for slope in slopes:
        variables, state, metrics = learner.step(linear, variables, state, jnp.float32(slope), **keywords)
        found.append(float(metrics["loss_scale"]))
    return found, variables, state


@pytest.mark.slow
@pytest.mark.device
def test_equals_flaxs_dynamic_scale_on_a_float16_model():
    learner, tx = single(ADAM, loss_scale={"init": 2**22, "growth_period": 4}), optax.adam(0.1)

    @jax.jit
    def flax_step(variables, opt_state, scale):
        scale, is_finite, _, grads = scale.value_and_grad(half_loss)(variables, X)
        updates, new = tx.update(grads, opt_state)
        new = optax.apply_updates(variables, updates), new
        return *jax.tree.map(lambda a, b: jnp.where(is_finite, a, b), new, (variables, opt_state)), scale

    first = HALF.init(jax.random.key(0), X)
    theirs = first, tx.init(first), DynamicScale(growth_interval=3, scale=jnp.float32(2**22), minimum_scale=1)
    ts, seen = learners.TrainState.create(apply_fn=None, variables=first, learner=learner), []
    step = jax.jit(lambda ts: ts.train_step(half_loss, X))
    for _ in range(30):
        ts, theirs = step(ts), flax_step(*theirs)
        assert ts.metrics["loss_scale"] == theirs[2].scale
        seen.append(float(theirs[2].scale))
    assert {after / before for before, after in itertools.pairwise(seen)} == {0.5, 1, 2}
    assert_close(ts.variables, theirs[0], 2e-3)


def test_the_scale_grows_after_a_period_and_bad_batches_take_it_down_to_one():
    found, variables, state = scales(single(loss_scale=FAST), [1, np.inf, 1, 1, 1, *[np.nan] * 4])
    assert (found, variables["params"]["w"], state.applied) == ([8, 4, 4, 8, 8, 4, 2, 1, 1], -4, 4)


@pytest.mark.device
def test_a_loss_that_needs_a_scale_below_one_trains():
    def steep(variables, batch, key):
        # A GPU's compiler would drop the two casts, and with them the overflow.
        return 2e5 * jnp.float32(jax.lax.optimization_barrier(jnp.float16(variables["params"]["w"])))

    learner = single(ADAM, loss_scale="dynamic")
    step = jax.jit(lambda run, _: (learner.step(steep, *run)[:2], None))
    (_, state), _ = jax.lax.scan(step, (params(w=1), learner.init(params(w=1))), length=60)
    assert (state.step - state.applied, state.learners["main"].loss_scale.scale) == (18, 0.25)


@pytest.mark.parametrize("loss_scale", [1024, "dynamic"])
@pytest.mark.device
def test_a_scale_saves_gradients_that_float16_would_lose(loss_scale):
    def tiny(variables, batch, key):
        return 2.0**-30 * jnp.float32(jnp.float16(variables["params"]["w"]))

    def after(**config):
        learner = single(SGD | {"learning_rate": 2**10}, microbatches=2, **config)
        return learner.step(tiny, params(w=0), learner.init(params(w=0)), jnp.ones(2))[0]["params"]["w"]

    assert (after(), after(loss_scale=loss_scale)) == (0, -(2.0**-20))


def test_an_overflow_is_skipped_without_the_other_checks():
    assert scales(single(loss_scale=FAST, skip={"nonfinite": False}), [np.inf])[1]["params"]["w"] == 0


def test_steps_without_a_gradient_leave_the_scale():
    assert scales(single(SGD, {"start_step": 3}, loss_scale=FAST), [1] * 5)[0] == [8, 8, 8, 8, 16]
    learner = single(loss_scale=FAST)
    empty = learner.step(lambda v, *_: learners.Loss(v["params"]["w"] / 0, 0.0), params(w=1), learner.init(params(w=1)))
    assert (empty[2]["loss_scale"], empty[2]["skip_reason"]) == (8, learners.SkipReason.EMPTY_BATCH)


def test_learners_that_take_turns_keep_their_own_scales():
    rules, each = [{"match": name, "learner": name} for name in "ab"], {name: {"optimizer": SGD} for name in "ab"}
    learner = learners.CompositeLearner({"rules": rules, "learners": each, "loss_scale": FAST})
    _, variables, state = scales(learner, [np.inf], params(a=0, b=0), only="a")
    assert [learner.step(linear, variables, state, 1.0, only=x)[2]["loss_scale"] for x in ("a", "b", None)] == [4, 8, 4]


def test_one_replicas_overflow_lowers_every_scale():
    learner = single(loss_scale=FAST)
    step = jax.shard_map(
        lambda x: learner.step(linear, params(w=0), learner.init(params(w=0)), x[0], axis_name="x")[::2],
        mesh=mesh_of(x=2),
        in_specs=P("x"),
        out_specs=P(),
    )
    results = [jax.jit(step)(jnp.array(slopes)) for slopes in ([1.0, 3.0], [1.0, np.inf])]
    assert [(v["params"]["w"], metrics["loss_scale"]) for v, metrics in results] == [(-2, 8), (0, 4)]


@pytest.mark.slow
def test_kfac_is_unscaled_too():
    def after(**config):
        learner, variables = single(SGD, {"kfac": True}, **config), {"params": random_tree(kernel=(4, 2))}
        return learner.step(
            lambda v, *_: jnp.mean((X @ v["params"]["kernel"]) ** 2), variables, learner.init(variables)
        )

    assert_close(after(loss_scale=1024)[0], after()[0])
    assert after(loss_scale={"init": 2.0**100})[2]["loss_scale"] == 2.0**99


def test_nnx_and_a_checkpoint(tmp_path):
    learner, model = single(loss_scale=FAST), NnxNet()
    optimizer = learners.Optimizer(model, learner)
    step = nnx.jit(lambda model, optimizer: optimizer.train_step(model, nnx_loss, X))
    step(model, optimizer)
    assert_close(as_linen(model), train_state(single()).train_step(linen_loss, X).variables)
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(model, optimizer)
        resumed = learners.Optimizer(model, learner)
        checkpointer.restore(model, optimizer=resumed)
    assert_identical(resumed.state, optimizer.state)
    assert step(model, resumed)["loss_scale"] == 16


def test_where_there_is_no_loss_to_scale():
    learner = single(loss_scale="dynamic")
    with pytest.raises(learners.ConfigError, match="nothing would be scaled"):
        learner.update(params(w=0), learner.init(params(w=0)), {"w": 1.0})
    with pytest.raises(learners.ConfigError, match="loss_scale: optax never sees the loss"):
        learner.as_optax()


@pytest.mark.parametrize("value", [0, True, "auto", {"factor": 1}, {"init": 0}, {"growth_interval": 5}], ids=str)
def test_a_wrong_setting_is_refused(value):
    with pytest.raises(learners.ConfigError, match="config: loss_scale"):
        single(loss_scale=value)
