"""Parameters that come from no Flax model."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import learners
from tests.support.helpers import assert_close, assert_identical, single

ADAMW = {"name": "adamw", "learning_rate": 0.1, "weight_decay": 0.1}
X = jnp.arange(6.0).reshape(2, 3)


def mlp():
    return eqx.nn.MLP(3, 2, 4, depth=1, key=jax.random.key(0))


@pytest.mark.slow
def test_an_equinox_model_trains_as_under_optax_and_is_restored(tmp_path):
    params, static = eqx.partition(mlp(), eqx.is_array)
    learner, tx = single(ADAMW), optax.adamw(0.1, weight_decay=0.1)

    def loss(variables, batch, key=None):
        return jnp.mean(jax.vmap(eqx.combine(variables["params"], static))(batch) ** 2)

    ts = learners.TrainState.create(apply_fn=None, variables={"params": params}, learner=learner)
    ts = jax.jit(lambda ts: ts.train_step(loss, X))(ts)
    grads = jax.grad(loss)({"params": params}, X)["params"]
    expected = eqx.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
    assert_close(ts.params, expected)
    ours = learner.as_optax()
    assert_close(eqx.apply_updates(params, ours.update(grads, ours.init(params), params)[0]), expected)
    assert learner.explain(ts.variables).rules[0].groups[0].paths == ["layers/0/bias"]
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(ts)
        assert_identical(checkpointer.restore({"params": params}).variables, ts.variables)


def test_a_whole_equinox_model_gets_the_right_call():
    learner = single(ADAMW)
    with pytest.raises(learners.ConfigError, match=r"got MLP\. .*eqx.partition"):
        learner.init(mlp())
    state = learner.init({"params": eqx.filter(mlp(), eqx.is_array)})
    for call in (learner.init, learner.explain, lambda variables: learner.update(variables, state, None)):
        with pytest.raises(learners.ConfigError, match="must be an array, but activation is a .*eqx.partition"):
            call({"params": mlp()})


def test_a_dropout_rate_is_not_trained_silently():
    model = eqx.nn.Sequential([eqx.nn.Linear(3, 2, key=jax.random.key(0)), eqx.nn.Dropout(0.1)])
    with pytest.raises(learners.ConfigError, match="would be trained: layers/1/p. .*eqx.partition"):
        single(ADAMW).init({"params": model})
    assert single(ADAMW).init({"params": {"p": 0.1}}).step == 0  # in a dict, a float is meant as a weight


@pytest.mark.parametrize("params", [{"dense": {"kernel": X}}, [X, X], X], ids=["dict", "list", "array"])
def test_a_bare_tree_gets_the_right_call_and_works_through_optax(params):
    learner = single({"name": "sgd", "learning_rate": 0.5})
    state = learner.init({"params": params})
    calls = (
        learner.init,
        learner.explain,
        lambda bare: learner.update(bare, state, params),
        lambda bare: learners.TrainState.create(apply_fn=None, variables=bare, learner=learner),
    )
    for call in calls:
        with pytest.raises(learners.ConfigError, match=r"\{'params': "):
            call(params)
    halves = jax.tree.map(lambda x: x / 2, params)
    assert_close(learner.update({"params": params}, state, params)[0], {"params": halves})
    tx = learner.as_optax()
    assert_close(optax.apply_updates(params, tx.update(params, tx.init(params), params)[0]), halves)
