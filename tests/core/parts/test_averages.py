import jax
import jax.numpy as jnp
import numpy as np
import pytest

import learners
from learners.optimizers import schedules
from tests.support.helpers import assert_close, assert_identical, params, single


def follow(average, values, start=0.0, dtype=jnp.float32):
    """The copy after each step, while the live weight takes these values."""
    learner = single(averages={"x": average})
    variables = {"params": {"w": jnp.asarray(start, dtype)}}

    def body(carry, value):
        variables, state, _ = learner.update(*carry, {"w": 0.0}, state_updates={"params": {"w": value}})
        return (variables, state), state.averages["x"].copies["params"]["w"]

    return np.asarray(jax.lax.scan(body, (variables, learner.init(variables)), jnp.asarray(values, dtype))[1])


@pytest.mark.parametrize(
    ("average", "expected"),
    [
        ({"decay": 0.5}, [4.5, 3.25, 3.125, 3.5625]),
        ({"decay": 0.5, "init": "zeros"}, [0.5, 1.25, 2.125, 3.0625]),
        ({"decay": 0.5, "debias": True}, [1, 5 / 3, 17 / 7, 49 / 15]),
        ({"decay": 0, "period": 2}, [8, 2, 2, 4]),
        ({"decay": 0.5, "start_step": 3, "before_start": "hold"}, [8, 8, 5.5, 4.75]),
        ({"decay": 0.5, "start_step": 3}, [1, 2, 2.5, 3.25]),
        ({"decay": 0.5, "start_step": 3, "debias": True}, [1, 2, 3, 11 / 3]),
        ({"decay": 0, "start_step": 3}, [8, 8, 3, 4]),
        ({"decay": 0, "start_step": 3, "before_start": "copy"}, [1, 2, 3, 4]),
        ({"decay": {"name": "uniform_average"}}, [1, 1.5, 2, 2.5]),
        ({"decay": {"name": "uniform_average"}, "start_step": 3}, [1, 2, 3, 3.5]),
        ({"decay": {"name": "uniform_average"}, "period": 2}, [8, 2, 2, 3]),
        ({"decay": {"name": "ema_warmup", "decay": 0.2}}, [1.7, 1.9454545, 2.7890909, 3.7578182]),
    ],
)
def test_the_copy_step_by_step(average, expected):
    assert_close(follow(average, [1, 2, 3, 4], start=8), np.array(expected))


def test_slow_averages_keep_their_precision():
    assert_close(follow({"decay": 0.999}, [2] * 1000, start=1, dtype=jnp.bfloat16)[-1], 1.6323, 1e-4)
    assert follow({"decay": 0.999, "debias": True}, [1] * 10)[-1] == 1
    assert follow({"decay": 0}, [1e-4], start=1e4)[-1] == np.float32(1e-4)


def test_power_ema():
    assert [round(schedules.power_ema_exponent(width), 4) for width in (0.05, 0.1)] == [16.9722, 6.9372]
    values = np.random.default_rng(0).normal(size=50)
    weights = np.diff(np.arange(51.0) ** 7.9372)
    assert_close(
        follow({"decay": {"name": "power_ema", "width": 0.1}}, values)[-1], np.average(values, weights=weights), 1e-4
    )


@pytest.mark.parametrize(("policy", "mean", "count"), [("average", 2, 10), ("copy", 4, 10), ("live", 6, 11)])
def test_other_collections(policy, mean, count):
    learner = single(averages={"ema": {"decay": 0.5, "collections": policy}})
    variables = params(w=0) | {"stats": {"mean": jnp.zeros(()), "count": jnp.int32(0), "key": jax.random.key(0)}}
    written = {"stats": {"mean": 4.0, "count": 10, "key": jax.random.key(1)}}
    variables, state, _ = learner.update(variables, learner.init(variables), {"w": 0.0}, state_updates=written)
    variables["stats"] |= {"mean": jnp.float32(6), "count": jnp.int32(11)}
    ema = learner.eval_variables(variables, state, average="ema")
    assert ema["stats"] == {"mean": mean, "count": count, "key": jax.random.key(1)}


def test_evaluation_weights_outlive_a_donated_state():
    learner, variables = single(averages={"ema": {"decay": 0.5}}), params(w=[1, 2])
    state = learner.init(variables)
    ema = learner.eval_variables(variables, state, average="ema")
    jax.jit(learner.update, donate_argnums=(0, 1))(variables, state, {"w": jnp.ones(2)})
    assert ema["params"]["w"].tolist() == [1, 2]


def test_the_free_functions():
    new, old = {"w": jnp.ones(2), "n": 7}, {"w": jnp.zeros(2, jnp.bfloat16), "n": 0}
    periodic = jax.jit(lambda steps: learners.periodic_incremental_update(new, old, steps, 2, 0.25))
    assert_identical(periodic(4), {"n": jnp.int32(7), "w": jnp.full(2, 0.25, jnp.bfloat16)})
    assert_close(periodic(5), old)
    assert_close([learners.delayed_update(new, old, steps, 3) for steps in (2, 3)], [old, new])
    with pytest.raises(ValueError, match="update_period"):
        learners.periodic_incremental_update(new, old, 1, 0, 0.5)


@pytest.mark.parametrize("behind_an_input", [False, True])
def test_a_period_that_the_average_would_ignore_is_refused(behind_an_input):
    decay = {"name": "uniform_average", "period": 5}
    config = {"averages": {"swa": {"decay": decay}}}
    if behind_an_input:
        config = {"inputs": {"u": 1}, "averages": {"swa": {"decay": {"input": "u", "times": decay}}}}
    with pytest.raises(learners.ConfigError, match="Give `period` to the average alone"):
        single(**config)
