"""Calls as a user of Flax would first guess them. Each works, or gets an error that shows the right call."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx

import learners
from tests.helpers import ADAM, assert_identical, single
from tests.models import NnxNet, X, as_linen, linen_loss, nnx_loss, train_state


def twice(tree):
    return jax.tree.map(lambda x: jnp.stack([x, x]), tree)


@pytest.mark.parametrize("wrong", [optax.adam(0.1), {"rules": []}, "default"], ids=["optax", "dict", "name"])
def test_what_is_no_learner(wrong):
    with pytest.raises(TypeError, match=r"learners.CompositeLearner\(config\)"):
        train_state(wrong)
    with pytest.raises(TypeError, match=r"learners.CompositeLearner\(config\)"):
        learners.Optimizer(NnxNet(), wrong)


def test_flaxs_keywords():
    with pytest.raises(TypeError, match="'params'.*variables=.*learner=.*as_optax"):
        learners.TrainState.create(apply_fn=None, params={}, tx=optax.sgd(1))
    with pytest.raises(TypeError, match="'wrt'.*update: none"):
        learners.Optimizer(NnxNet(), single(), wrt=nnx.Param)


def test_nnx_arguments_in_another_order_or_place():
    net = NnxNet()
    optimizer = learners.Optimizer(net, single())
    with pytest.raises(TypeError, match=r"update\(model, grads\)"):
        optimizer.update(nnx.grad(nnx_loss)(net, X), net)
    with pytest.raises(TypeError, match=r"train_step\(model, loss_fn, batch\)"):
        optimizer.train_step(nnx_loss, X)
    with pytest.raises(learners.ConfigError, match=r"learners.Optimizer\(model, learner\)"):
        single().init(nnx.as_pure(nnx.state(net)))
    with pytest.raises(TypeError, match="eqx.partition"):
        learners.Optimizer(eqx.nn.Linear(2, 2, key=jax.random.key(0)), single())


def test_a_field_that_hides_a_property():
    with pytest.raises(TypeError, match="`metrics`.*another name"):

        class State(learners.TrainState):
            metrics: dict


def test_a_skip_holds_back_statistics_outside_the_variables():
    class State(learners.TrainState):
        batch_stats: dict

    ts = State.create(apply_fn=None, variables={"params": {"w": 1.0}}, learner=single(), batch_stats={"mean": 0.0})
    for gradient, mean, expected in ((1.0, 2.0, 2), (jnp.nan, 2.0, 0), (1.0, jnp.nan, 0)):
        new = jax.jit(lambda ts, g, m: ts.apply_gradients(grads={"w": g}, batch_stats={"mean": m}))(ts, gradient, mean)
        assert new.batch_stats == {"mean": expected}


def test_dropout_without_a_key():
    def loss(variables, batch, key):
        return linen.Dropout(0.5, deterministic=False).apply({}, batch, rngs={"dropout": key}).sum()

    ts = train_state(single())
    with pytest.raises(ValueError, match="Pass `key=`"):
        ts.train_step(loss, X)
    assert ts.train_step(loss, X, key=jax.random.key(0)).metrics["skipped"] == 0


def test_a_loss_that_returns_more_than_a_scalar():
    ts = train_state(single())
    with pytest.raises(learners.ConfigError, match=r"aux=\{'logits': "):
        ts.train_step(lambda *_: (1.0, X), X)
    with pytest.raises(learners.ConfigError, match=r"Loss\(value, state_updates="):
        ts.train_step(lambda variables, *_: learners.Loss(1.0, variables), X)


def test_a_replicated_state_outside_pmap(tmp_path):
    ts = train_state(single(averages={"ema": {"decay": 0.5}}))
    with pytest.raises(learners.ConfigError, match="unreplicate"):
        twice(ts).eval_variables(average="ema")
    with learners.Checkpointer(tmp_path, ts.learner) as checkpointer:
        checkpointer.save(twice(ts))
        with pytest.raises(learners.CheckpointError, match="replicate"):
            checkpointer.restore(ts)


def test_more_collections_than_optax_saw():
    learner, variables = single(), as_linen(NnxNet())
    with pytest.raises(learners.ConfigError, match="Leave out batch_stats"):
        learner.eval_variables(variables, learner.as_optax().init(variables["params"]))


@pytest.mark.slow
def test_each_replicas_own_statistics_could_split_the_verdict():
    ts, rows = train_state(single(ADAM)), X.reshape(2, 4, -1)

    def run(statistics, **keywords):
        def step(rows):
            grads = jax.grad(lambda params: linen_loss(ts.variables | {"params": params}, rows).value)(ts.params)
            updates = linen_loss(ts.variables, rows).state_updates if statistics else None
            return ts.apply_gradients(grads=jax.lax.pmean(grads, "batch"), state_updates=updates, **keywords).params

        return jax.pmap(step, "batch")(rows)

    with pytest.raises(learners.ConfigError, match="state updates.*`axis_name`"):
        run(statistics=True)
    assert_identical(run(statistics=True, axis_name=()), run(statistics=False))
    assert_identical(run(statistics=True, axis_name="batch"), run(statistics=False))


def test_a_step_in_the_place_of_the_state(tmp_path):
    ts = train_state(single())
    with learners.Checkpointer(tmp_path, ts.learner) as checkpointer:
        with pytest.raises(TypeError, match="step=500"):
            checkpointer.save(ts, 500)
        checkpointer.save(ts, ts.opt_state)
        assert checkpointer.steps == [0]


def test_restoring_a_model_without_its_optimizer_says_so(tmp_path, caplog):
    net, learner = NnxNet(), single()
    optimizer = learners.Optimizer(net, learner)
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(net, optimizer)
        checkpointer.restore(net, optimizer=optimizer)
        assert "optimizer=" not in caplog.text
        checkpointer.restore(net)
    assert "optimizer=optimizer" in caplog.text


def test_hints_for_configs(tmp_path):
    (tmp_path / "config.py").write_text("def get_config():\n    return {}\n")
    with pytest.raises(learners.ConfigError, match=r"get_config\(\)"):
        learners.CompositeLearner(tmp_path / "config.py")
    with pytest.raises(learners.ConfigError, match="mask: .*exclude"):
        single({"name": "adamw", "learning_rate": 0.1, "mask": lambda params: params})
    with pytest.raises(learners.ConfigError, match="The collections: batch_stats, params"):
        single(rules=[{"collection": "Param", "update": "none"}, {"learner": "main"}]).explain(as_linen(NnxNet()))
    attention = {"params": {"query": {"kernel": jnp.ones((8, 2, 4))}}}
    with pytest.raises(learners.ConfigError, match=r"attention.*reduction_axis: 0, output_axis: \[1, 2\]"):
        single({"name": "muon", "learning_rate": 0.1}).init(attention)
