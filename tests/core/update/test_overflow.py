"""Steps that would store a NaN or an infinity are skipped, and no others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from learners import SkipReason
from learners.core.update import overflow, sublearner
from tests.support.helpers import SGD, assert_close, params, plain, single, sweep

RISING = {"name": "linear_schedule", "init_value": 0, "end_value": 0.03, "transition_steps": 6}
FLIP = {"name": "scale", "step_size": -1}
DECAY = {"name": "add_decayed_weights", "weight_decay": 0.1}
ADAMW = {"name": "adamw", "learning_rate": 0.1, "weight_decay": 0.1}


def train(learner, variables, grads, steps):
    def step(carry, _):
        *carry, metrics = learner.update(*carry, grads)
        return tuple(carry), metrics["skip_reason"]

    end, reasons = jax.lax.scan(step, (variables, learner.init(variables)), length=steps)
    assert all(np.isfinite(x).all() for x in plain(end).values())
    return set(reasons.tolist())


@sweep("rate", [RISING, {"input": "u", "times": RISING}], quick=[RISING, {"input": "u", "times": RISING}])
def test_a_decay_is_held_against_the_rate_of_its_own_leaves(rate):
    learner = single(
        {"name": "adamw", "learning_rate": rate, "weight_decay": 1, "mask": {"match": "a"}},
        lr_scales=[{"match": "b", "scale": 100}],
        inputs={"u": 1, "tau": 0.9},
        averages={"ema": {"decay": {"input": "tau"}}},
    )
    assert train(learner, params(a=1, b=1), {"a": 1.0, "b": 1.0}, 20) == {0}


def test_an_input_that_another_feature_reads_causes_no_skip():
    optimizer = {"name": "adamw", "learning_rate": RISING, "weight_decay": 100}
    learner = single(optimizer, inputs={"tau": 0.9}, averages={"ema": {"decay": {"input": "tau"}}})
    assert train(learner, params(w=1), {"w": 1.0}, 20) == {0}


@sweep(
    "chain",
    [
        [ADAMW, FLIP],
        [DECAY, SGD, FLIP],
        [DECAY, {"name": "trace", "decay": 0.9}, SGD | {"momentum": 0.9}],
        [DECAY, {"name": "scale", "step_size": {"input": "u"}}],
        [{"name": "lion", "learning_rate": 0.1, "weight_decay": 0.1}, FLIP],
    ],
)
def test_a_decay_that_climbs_never_stores_an_infinity(chain):
    assert train(single(chain, inputs={"u": 1}), params(w=1), {"w": 1.0}, 100_000) == {0, SkipReason.RESULT}


@pytest.mark.parametrize(
    "chain",
    [[ADAMW], [{"name": "scale_by_adam"}, DECAY, FLIP], [SGD, DECAY | {"weight_decay": -0.1}], [SGD, FLIP]],
)
def test_a_decay_that_shrinks_needs_no_check(chain):
    assert not overflow.needs_check(single(chain).init(params(w=1)).plan, "main")


@sweep("name", ["amsgrad", "adam", "radam", "rmsprop", "adamax", "lion"], quick=["amsgrad", "adam"])
def test_gradients_at_the_end_of_the_range_store_nothing_infinite(name):
    learner = single({"name": name, "learning_rate": 0.1})
    assert train(learner, params(w=1), {"w": 1.84467e19}, 3) == {SkipReason.GRADIENT}
    assert 0 in train(learner, params(w=1), {"w": 1.8e19}, 20_000)


def test_amsgrad_under_a_rising_b2_stores_nothing_infinite():
    b2 = {"name": "linear_schedule", "init_value": 0, "end_value": 0.999, "transition_steps": 1}
    learner = single({"name": "amsgrad", "learning_rate": 0.1, "b2": b2})
    assert train(learner, params(w=1), {"w": 1e19}, 3) == {0, SkipReason.RESULT}


@sweep("name", ["muon", "normuon"])
def test_a_matrix_whose_squares_underflow_is_skipped(name):
    learner = single({"name": name, "learning_rate": 0.1, "eps": 1e-20})
    reasons = train(learner, params(w=np.ones((4, 4))), {"w": jnp.full((4, 4), 5e-20)}, 3)
    assert SkipReason.RESULT in reasons


def test_a_nan_that_the_dry_run_has_missed_is_not_stored(monkeypatch):
    monkeypatch.setattr(sublearner, "dry_run", lambda *_: jnp.array(True))
    learner = single({"name": "rmsprop", "learning_rate": 0.123, "momentum": 0.5, "eps": 0, "centered": True})
    variables = params(w=[1, 1])
    variables, state, _ = learner.update(variables, learner.init(variables), {"w": jnp.float32([0, 1])})
    assert all(np.isfinite(x).all() for x in plain(state).values())
    assert_close(variables["params"]["w"], np.float32([1, 1 - 0.123 / 0.3]))


@pytest.mark.parametrize("depths", [{"a": 40, "b": 2}, {"a": 2, "b": 40}])
def test_the_deepest_stack_decides_whether_layer_decay_can_overflow(depths):
    learner = single(stacks=[], lr_scales=[{"layer_decay": 8, "stack_axis": 0}])
    variables = {"params": {name: jnp.ones((depth, 3)) for name, depth in depths.items()}}
    grads = {name: jnp.full((depth, 3), 1e6) for name, depth in depths.items()}  # times 8**39, they overflow
    new, _, metrics = learner.update(variables, learner.init(variables), grads)
    assert metrics["skip_reason"] == SkipReason.RESULT
    assert_close(new, variables)
