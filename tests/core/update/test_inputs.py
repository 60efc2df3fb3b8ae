"""Hyperparameters that are given at run time."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import learners
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_close,
    assert_identical,
    compilations,
    params,
    random_like,
    random_tree,
    run,
    run_optax,
    single,
)
from tests.support.models import NnxNet, X, as_linen, linen_loss, nnx_loss, train_state

LR = {"input": "lr"}
COSINE = {"name": "cosine_decay_schedule", "init_value": 1, "decay_steps": 5}
TREE = random_tree(a=(3, 2), b=(2,))


def with_rate(optimizer=ADAM, rate=LR, own=None, **config):
    return single(optimizer | {"learning_rate": rate}, own, **{"inputs": {"lr": 0.1}} | config)


@pytest.mark.slow
def test_a_sweep_is_one_program_and_equals_separate_runs():
    learner, rates = with_rate(rate=LR | {"times": COSINE}), np.geomspace(1e-3, 1, 16, dtype=np.float32)
    grads = [random_like(TREE, step + 1) for step in range(3)]

    @jax.jit
    @jax.vmap
    def sweep(lr):
        variables, state = {"params": TREE}, learner.init({"params": TREE})
        for each in grads:
            variables, state, metrics = learner.update(variables, state, each, inputs={"lr": lr})
        return variables["params"], metrics

    sweep(2 * rates)
    with compilations() as seen:
        found, metrics = sweep(rates)
    assert seen == []
    for index, rate in enumerate(rates):
        expected, _ = run_optax(optax.adam(optax.cosine_decay_schedule(rate, 5)), TREE, 3)
        assert_close(jax.tree.map(lambda x, index=index: x[index], found), expected)
    assert_close(metrics["inputs/lr"], rates)
    assert_close(metrics["main/learning_rate"], rates * optax.cosine_decay_schedule(1, 5)(2))


def test_the_gradient_by_a_rate_equals_optaxs():
    def loss(tree):
        return jnp.sum(jnp.sin(tree["a"]) @ tree["b"])

    def ours(lr):
        learner, variables = with_rate(clip_global_norm=1), {"params": TREE}
        state = learner.init(variables)
        for _ in range(2):
            variables, state, _ = learner.step(lambda v, *_: loss(v["params"]), variables, state, inputs={"lr": lr})
        return loss(variables["params"])

    def theirs(lr):
        tx, tree = optax.chain(optax.clip_by_global_norm(1), optax.adam(lr)), TREE
        state = tx.init(tree)
        for _ in range(2):
            updates, state = tx.update(jax.grad(loss)(tree), state)
            tree = optax.apply_updates(tree, updates)
        return loss(tree)

    assert_close(jax.jit(jax.grad(ours))(0.05), jax.jit(jax.grad(theirs))(0.05), 1e-4)


def test_an_input_goes_wherever_a_schedule_goes():
    def config(x):
        joined = {"name": "join_schedules", "schedules": [0.1, x], "boundaries": [1]}
        own = {"optimizer": {"name": "adamw", "learning_rate": joined, "b1": x, "weight_decay": x}}
        own |= {"lookahead": {"period": 2, "step_size": x}, "clip_global_norm": x, "independent_decay": None}
        return {
            "rules": [{"learner": "main"}],
            "learners": {"main": own},
            "lr_scales": [{"match": "a", "scale": x}],
            "constraints": [{"match": "b", "name": "max_norm", "norm": x}],
            "clip_global_norm": x,
            "skip": {"spike": {"decay": x}},
            "averages": {"ema": {"decay": x}},
        }

    learner = learners.CompositeLearner(config({"input": "x"}) | {"inputs": {"x": 0.9}})
    assert learners.load_config(learner.config.to_dict()) == learner.config
    expected = run(learners.CompositeLearner(config(0.25)), {"params": TREE}, 3)
    assert_close(run(learner, {"params": TREE}, 3, inputs={"x": 0.25}), expected)
    assert "input x" in str(learner.explain({"params": TREE}))


def test_kfac_reads_inputs():
    def after(damping, **given):
        learner = single(SGD, {"kfac": {"damping": damping}}, inputs={"d": 1} if given else {})
        variables = {"params": random_tree(kernel=(4, 2))}
        return learner.step(
            lambda v, *_: jnp.sum((X @ v["params"]["kernel"]) ** 2), variables, learner.init(variables), **given
        )[0]

    assert_close(after({"input": "d"}, inputs={"d": 0.1}), after(0.1))


def test_a_value_that_is_left_out_is_the_default_and_a_new_one_compiles_nothing():
    learner, variables = with_rate(SGD), params(w=0)
    state, grads = learner.init(variables), {"w": jnp.float32(1)}
    assert_close(learner.update(variables, state, grads)[0], params(w=-0.1))
    learner.update(variables, state, grads, inputs={"lr": 0.5})
    with compilations() as seen:
        new, _, _ = learner.update(variables, state, grads, inputs={"lr": 0.25})
    assert (new["params"]["w"], seen) == (-0.25, [])


@pytest.mark.parametrize("value", [np.nan, np.inf, -1.0, 1e30, 30.0])
@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_a_value_that_cannot_be_used_skips_the_step(name, value):
    learner, variables = with_rate({"name": name, "weight_decay": 0.1}), params(w=1)
    new, state, metrics = learner.update(variables, learner.init(variables), {"w": 1.0}, inputs={"lr": value})
    assert (new["params"]["w"], state.applied, metrics["skip_reason"]) == (1, 0, learners.SkipReason.HYPERPARAMETER)


def test_a_limit_may_warm_up_from_zero():
    warmup = {"name": "linear_schedule", "init_value": 0, "end_value": 1, "transition_steps": 2}
    assert run(with_rate(clip_global_norm=LR | {"times": warmup}), params(w=1), 2)[1].applied == 2


@pytest.mark.slow
def test_both_adapters_replicas_and_a_checkpoint(tmp_path):
    learner, fixed = with_rate(SGD, microbatches=2), single(SGD | {"learning_rate": 0.5}, microbatches=2)
    expected = train_state(fixed).train_step(linen_loss, X)
    step = jax.pmap(
        lambda ts, lr: ts.train_step(linen_loss, X, axis_name="x", inputs={"lr": lr}), "x", in_axes=(None, 0)
    )
    found = jax.tree.map(lambda x: np.asarray(x)[1], step(train_state(learner), jnp.array([0.25, 0.75])))
    assert_close(found.variables, expected.variables)
    assert found.metrics["inputs/lr"] == 0.5

    model = NnxNet()
    optimizer = learners.Optimizer(model, learner)
    nnx.jit(lambda model, optimizer, lr: optimizer.train_step(model, nnx_loss, X, inputs={"lr": lr}))(
        model, optimizer, 0.5
    )
    assert_close(as_linen(model), expected.variables)

    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(found)
    assert_identical(learners.Checkpointer(tmp_path, fixed).restore(expected).state, found.opt_state)


def test_as_optax_takes_inputs():
    assert_close(
        run_optax(with_rate().as_optax(), TREE, 2, inputs={"lr": 0.3})[0], run_optax(optax.adam(0.3), TREE, 2)[0]
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"inputs": {"rl": 1}}, "declares no 'rl'"),
        ({"inputs": {"lr": jnp.ones(2)}}, "must be one number"),
        ({"inputs": {"lr": "0.1"}}, "must be one number"),
        ({"inputs": 0.1}, "must map names"),
        ({"input": {"lr": 1}}, "Did you mean 'inputs'"),
        ({"lr": 1}, "inputs="),
    ],
)
def test_a_wrong_call_names_the_fix(keywords, message):
    with pytest.raises((learners.ConfigError, TypeError), match=message):
        run(with_rate(), params(w=1), 1, **keywords)


@pytest.mark.parametrize(
    ("rate", "config", "message"),
    [
        ({"input": "rate"}, {}, "learning_rate.input: `inputs` at the top of the config declares no 'rate'"),
        (LR | {"time": 2}, {}, "Did you mean 'times'"),
        (LR | {"times": -1}, {}, r"must lie in \[0, inf\)"),
        (COSINE | {"init_value": LR}, {}, "times: SCHEDULE"),
        (LR, {"inputs": {"lr": "fast"}}, "inputs.lr: expected a number"),
    ],
)
def test_a_wrong_config_names_the_fix(rate, config, message):
    with pytest.raises(learners.ConfigError, match=message):
        with_rate(rate=rate, **config)


def test_a_traced_number_in_a_config_points_to_inputs():
    with pytest.raises(learners.ConfigError, match="learning_rate: a config cannot hold a traced number.*`inputs`"):
        jax.jit(lambda lr: single(SGD | {"learning_rate": lr}) and None)(0.1)


def test_a_value_for_an_input_that_nothing_reads_is_refused():
    with pytest.raises(learners.ConfigError, match="nothing reads the input 'lr'"):
        run(with_rate(rate=0.1), params(w=0), 1, inputs={"lr": 1.0})
