"""Calls as a user of Flax would first guess them. Each works, or gets an error that shows the right call."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx
from flax.training import common_utils

import learners
from tests.support.helpers import ADAM, assert_identical, single
from tests.support.models import NnxNet, X, as_linen, linen_loss, nnx_loss, train_state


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
        optimizer.update(nnx.compat.grad(nnx_loss)(net, X), net)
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


class WithStatistics(learners.TrainState):
    batch_stats: dict


def test_a_field_starts_as_its_collection():
    variables = {"params": {"w": jnp.ones(())}, "batch_stats": {"mean": jnp.full((), 3.0)}}
    ts = WithStatistics.create(apply_fn=None, variables=variables, learner=single())
    assert ts.batch_stats == {"mean": 3}
    step = jax.jit(lambda ts: ts.apply_gradients(grads={"w": 1.0}, batch_stats={"mean": 4.0}), donate_argnums=0)
    ts = step(ts)
    assert ts.batch_stats == ts.variables["batch_stats"] == {"mean": 4}


def test_statistics_that_only_a_field_holds_are_evaluated_too():
    learner = single(averages={"ema": {"decay": 0.5}})
    ts = WithStatistics.create(apply_fn=None, variables={"params": {"w": 1.0}}, learner=learner, batch_stats={"m": 0.0})
    ts = ts.apply_gradients(grads={"w": 1.0}, batch_stats={"m": 2.0})
    assert ts.eval_variables(average="ema") == {"params": {"w": 0.5}, "batch_stats": {"m": 2}}


def test_flaxs_get_metrics_reads_a_replicated_train_state():
    ts = learners.TrainState.create(apply_fn=None, variables={"params": {"w": jnp.ones(())}}, learner=single())
    step = jax.pmap(lambda ts, x: ts.train_step(lambda v, x, _: v["params"]["w"] * x, x, axis_name="b"), "b")
    assert common_utils.get_metrics([step(twice(ts), jnp.array([1.0, 3.0])).metrics])["loss"].tolist() == [2]


class Dropping(nnx.Module):
    def __init__(self):
        self.linear, self.dropout = nnx.Linear(16, 1, rngs=nnx.Rngs(0)), nnx.Dropout(0.5)

    def __call__(self, rngs):
        return self.linear(self.dropout(jnp.ones(16), rngs=rngs)).sum()


def test_rngs_that_are_passed_with_each_call():
    model, plain, rngs = Dropping(), Dropping(), nnx.Rngs(1)
    optimizer = learners.Optimizer(model, single())
    for loss, keywords in [
        (lambda model, _: model(rngs), {}),
        (lambda model, _: model(None), {"rngs": rngs}),
        (lambda model, _, constants: model(constants["rngs"]), {"constants": {"rngs": rngs}}),
    ]:
        with pytest.raises(Exception, match="set `model.rngs = rngs`"):
            optimizer.train_step(model, loss, **keywords)

    model.rngs = nnx.Rngs(1)
    optimizer, peer = learners.Optimizer(model, single()), nnx.Optimizer(plain, optax.sgd(1.0), wrt=nnx.Param)
    for _ in range(3):
        optimizer.train_step(model, lambda model, _: model(model.rngs))
        peer.update(plain, nnx.compat.grad(Dropping.__call__)(plain, rngs))
    assert_identical(model.linear.kernel[...], plain.linear.kernel[...])


def test_statistics_of_an_eval_model_never_reach_the_live_one():
    model, x = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0)), jnp.array([[1.0], [3.0]])
    optimizer = learners.Optimizer(model, single())

    def loss(model, x):
        return model(x).sum()

    def mean_after_a_skip():
        assert optimizer.update(model, nnx.compat.grad(loss)(model, x * jnp.nan))["skipped"]
        return float(model.mean[0])

    learners.reestimate_batch_stats(optimizer.eval_model(model), loss, [x], learner=optimizer)
    assert mean_after_a_skip() == 0
    learners.reestimate_batch_stats(model, loss, [x], learner=optimizer)
    assert mean_after_a_skip() == pytest.approx(2)


def test_slips_of_a_first_port(tmp_path):
    ts = train_state(single())
    with pytest.raises(TypeError, match=r"loss_fn\(variables, batch, key\)"):
        ts.train_step(lambda variables, batch: 0.0, X)
    with pytest.raises(learners.ConfigError, match=r"as in \{'batch_stats': "):
        ts.train_step(lambda v, *_: learners.Loss(0.0, state_updates=v["batch_stats"]), X)
    with pytest.raises(learners.ConfigError, match=r"Pass its `variables` or `eval_variables\(\)`"):
        learners.export_variables(tmp_path / "model.safetensors", ts)
    with pytest.raises(learners.ConfigError, match="keys such as decay"):
        single(averages={"ema": 0.99})


def test_the_length_of_a_run_in_epochs():
    config = single(own={"start_step": "10%"}, total_steps="90 epochs", steps_per_epoch=20).config
    assert (config.total_steps, config.learners["main"].start_step) == (1800, 180)
    with pytest.raises(learners.ConfigError, match="total_steps: '90 epochs' needs `steps_per_epoch`"):
        single(total_steps="90 epochs")
    with pytest.raises(learners.ConfigError, match="total_steps: it is what `%` refers to"):
        single(total_steps="50%")


def test_metrics_that_no_step_has_measured_are_nan(tmp_path):
    new = learners.TrainState.create(apply_fn=None, variables={"params": {"w": jnp.ones(())}}, learner=single())
    ts = new.train_step(lambda v, *_: 3 * v["params"]["w"])
    assert ts.metrics["loss"] == 3
    ts = ts.train_step(lambda v, *_: jnp.nan * v["params"]["w"])
    with learners.Checkpointer(tmp_path, ts.learner) as checkpointer:
        checkpointer.save(ts)
        restored = checkpointer.restore(new).train_state
    for blank in (restored, ts.with_state(ts.variables, ts.opt_state)):
        for metrics in (blank.metrics, jax.jit(lambda ts: ts.metrics)(blank)):
            assert jnp.isnan(metrics["loss"]) and jnp.isnan(metrics["grad_norm"])
            assert (metrics["consecutive_skips"], metrics["total_skips"]) == (1, 1)
