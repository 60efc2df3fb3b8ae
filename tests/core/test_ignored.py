"""Nothing is accepted and then ignored."""

import copy
import pickle

import jax
import jax.numpy as jnp
import optax
import pytest

import learners
from tests.support.helpers import ADAM, SGD, params, single
from tests.support.models import NnxNet, X, nnx_loss

VARIABLES = params(w=0) | {"batch_stats": {"mean": jnp.zeros(())}}


def update(learner, **keywords):
    return learner.update(VARIABLES, learner.init(VARIABLES), {"w": 1.0}, **keywords)[0]["params"]["w"]


@pytest.mark.parametrize(
    ("keyword", "message"),
    [
        ("learning_rate", "Hyperparameters come from the config"),
        ("b2", "Hyperparameters come from the config"),
        ("batch_stat", "Did you mean state_updates={'batch_stats'"),
        ("axis_names", "Did you mean 'axis_name'"),
    ],
)
def test_a_keyword_that_is_surely_a_mistake(keyword, message):
    with pytest.raises(TypeError, match=message):
        update(single(ADAM), **{keyword: 0.0})


@learners.register("boosted")
def boosted():
    def update(grads, state, params=None, *, boost=1.0, learning_rate=1.0, **_):
        return jax.tree.map(lambda g: boost * learning_rate * g, grads), state

    return optax.chain(optax.GradientTransformationExtraArgs(lambda _: (), update), optax.sgd(1.0))


def test_a_keyword_is_refused_unless_an_optimizer_reads_it():
    assert update(single({"name": "boosted"}), boost=2.0, learning_rate=3.0, value=1.0) == -6
    for optimizer in (SGD, {"name": "boosted"}):
        with pytest.raises(TypeError, match="'bost'. No optimizer of this config reads it"):
            update(single(optimizer), bost=2.0)
    model = NnxNet()
    with pytest.raises(TypeError, match="its own `nnx.Rngs`"):
        learners.Optimizer(model, single()).train_step(model, nnx_loss, X, key=jax.random.key(0))


def test_in_an_optax_chain_a_keyword_may_be_another_members():
    tx, tree = optax.chain(single().as_optax(), boosted()), {"w": 1.0}
    assert tx.update(tree, tx.init(tree), tree, boost=2.0)[0] == {"w": 2}
    with pytest.raises(TypeError, match="Hyperparameters come from the config"):
        tx.update(tree, tx.init(tree), tree, lr=0.1)


def test_an_optimizer_that_reads_a_key_gets_one():
    def noise(grads, state, params=None, *, key, **_):
        return jax.tree.map(lambda _: jax.random.normal(key), grads), state

    def loss_fn(variables, batch, key):
        return jax.random.normal(key) * (1 + 0 * variables["params"]["w"])

    learners.register("noise", lambda: optax.chain(optax.GradientTransformationExtraArgs(lambda _: (), noise)))
    learner, key = single({"name": "noise"}), jax.random.key(0)
    assert update(learner, key=key) == jax.random.normal(key)
    state, draws = learner.init(VARIABLES), set()
    for _ in range(2):
        variables, state, metrics = learner.step(loss_fn, VARIABLES, state, key=key)
        draws |= {float(variables["params"]["w"]), float(metrics["loss"])}
    assert len(draws) == 4


def test_rules_that_cannot_act():
    rules = [{"collection": "batch_stats", "learner": "main"}, {"learner": "main"}]
    with pytest.raises(
        learners.ConfigError, match=r"rules\[0\]: gives batch_stats:mean .* only floating leaves of `params` train"
    ):
        single(rules=rules).init(VARIABLES)
    with pytest.raises(learners.ConfigError, match="only `params` train"):
        single(rules=[rules[0] | {"optional": True}, {"update": "none"}]).init(VARIABLES)
    single(rules=[{"match": "w", "learner": "main"}, {"learner": "main"}]).init(VARIABLES)  # a catch-all may
    with pytest.warns(UserWarning, match=r"sharding.rules\[1\]: 'w' fits only leaves that earlier rules took"):
        single(sharding={"rules": [{"spec": []}, {"match": "w", "spec": []}]}).init(VARIABLES)


def test_a_table_in_a_batch_of_microbatches():
    learner, batch = single(microbatches=2), {"labels": jnp.zeros(8), "class_weights": jnp.ones(4), "scale": 1.0}
    with pytest.raises(learners.ConfigError, match=r"batch\['class_weights'\] has 4, batch\['labels'\] has 8"):
        learner.step(lambda v, *_: v["params"]["w"], VARIABLES, learner.init(VARIABLES), batch)


def test_a_config_cannot_be_changed():
    config = single(vars={"sizes": [1, {"a": 2}]}).config
    changes = [
        config.learners.clear,
        lambda: config.averages.update(ema=None),
        lambda: config.vars["sizes"].append(3),
        lambda: config.vars["sizes"][1].pop("a"),
    ]
    for change in changes:
        with pytest.raises(TypeError, match="cannot be changed"):
            change()
    config.to_dict()["vars"]["sizes"].clear()
    assert config.vars == {"sizes": [1, {"a": 2}]}
    assert copy.deepcopy(config) == pickle.loads(pickle.dumps(config)) == config


@pytest.mark.slow
def test_a_regex_that_backtracks_without_end_gets_an_error():
    pattern = r"(\w|\w\w|/)+(?<=x)"
    variables = {"params": {"encoder_block_0/self_attention_layer/query_projection_matrix/kernel_12": jnp.ones(())}}
    with pytest.raises(learners.ConfigError, match="given up after 2 seconds"):
        single(rules=[{"match": pattern, "update": "none"}, {"learner": "main"}]).init(variables)


def test_a_keyword_that_is_only_compared_is_read():
    @learners.register("phased")
    def phased():
        def update(grads, state, params=None, *, phase, **_):
            return jax.tree.map(lambda x: jnp.where(phase == 0, 0, -x), grads), state

        return optax.GradientTransformationExtraArgs(lambda _: (), update)

    learner, variables = single({"name": "phased"}), params(w=1)
    assert learner.update(variables, learner.init(variables), {"w": 3.0}, phase=jnp.int32(1))[0] == params(w=-2)
