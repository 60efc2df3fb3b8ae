"""Nothing that is not finite is stored, and a skip says why."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import learners
from learners import SkipReason
from learners.core.update import overflow
from scripts.benchmarks.workloads import CHECKED
from tests.support.helpers import ADAM, SGD, assert_close, assert_identical, params, plain, single, sweep

ADAMW = {"name": "adamw", "learning_rate": 1e-3, "weight_decay": 0.1}
WARMUP = {"name": "linear_schedule", "init_value": 0, "end_value": 1, "transition_steps": 5}
COSINE = {
    "name": "warmup_cosine_decay_schedule",
    "init_value": 0,
    "peak_value": 0.02,
    "warmup_steps": 5,
    "decay_steps": 9,
}
learners.register("nan_from", lambda step: lambda count: jnp.where(count >= step, jnp.nan, 0.5))
learners.register("own_sgd", lambda: optax.sgd(1.0))
NAN_FROM_1 = {"name": "nan_from", "step": 1}


def leap(before, after):
    """No argument names `after`."""
    return {"name": "multi_step", "init_value": before, "factor": after / before, "milestones": [1]}


def late_decay(decay):
    return {"name": "add_decayed_weights", "weight_decay": decay}


def train(learner, variables, gradients):
    """The variables and state at the end, and each step's reason. `gradients` has the steps on its first axis."""

    def step(carry, grads):
        *carry, metrics = learner.update(*carry, grads)
        return tuple(carry), metrics["skip_reason"]

    (variables, state), reasons = jax.lax.scan(step, (variables, learner.init(variables)), gradients)
    assert all(np.isfinite(np.float32(x)).all() for x in plain((variables, state)).values())
    assert state.step - state.applied == np.count_nonzero(reasons)
    return variables, state, reasons.tolist()


@pytest.mark.parametrize(
    ("reason", "config", "gradient", "loss"),
    [
        (SkipReason.NONE, {}, 1, {}),
        (SkipReason.GRADIENT, {}, np.nan, {}),
        (SkipReason.STATE_UPDATE, {}, 1, {"state_updates": {"stats": {"mean": np.inf}}}),
        (SkipReason.RESULT, {"optimizer": ADAM | {"eps": 0}}, 0, {}),
        (SkipReason.NORM, {"skip": {"max_norm": 2}}, 3, {}),
        (SkipReason.SPIKE, {"skip": {"spike": {"warmup_steps": 1}}}, 9, {}),
        (SkipReason.EMPTY_BATCH, {}, np.nan, {"weight": 0}),
        (SkipReason.HYPERPARAMETER, {"optimizer": SGD | {"learning_rate": NAN_FROM_1}}, 1, {}),
        (SkipReason.LOSS, {"optimizer": {"name": "polyak_sgd"}}, 1, {"value": np.inf}),
    ],
)
def test_a_skip_says_why_and_is_counted(reason, config, gradient, loss):
    def loss_fn(gradient, value=0.0, **fields):
        return lambda v, *_: learners.Loss(gradient * v["params"]["w"] + value, **fields)

    variables = params(w=1) | {"stats": {"mean": jnp.zeros(())}}
    ts = learners.TrainState.create(apply_fn=None, variables=variables, learner=single(**config))
    before = ts.train_step(loss_fn(0 if reason is SkipReason.RESULT else 1))
    after = before.train_step(loss_fn(gradient, **loss))
    _, _, metrics = ts.learner.step(loss_fn(gradient, **loss), before.variables, before.opt_state)
    total = {SkipReason.NONE: 0, SkipReason.RESULT: 2}.get(reason, 1)
    for found in (metrics, after.metrics):
        assert (found["skip_reason"], found["skipped"], found["total_skips"]) == (reason, bool(reason), total)
    if reason:
        ours, expected = (x.opt_state.learners["main"] for x in (after, before))
        if reason is SkipReason.SPIKE:  # it counts its spikes
            expected = expected._replace(spike=expected.spike._replace(seen=jnp.int32(-1)))
        assert_identical((after.variables, ours), (before.variables, expected))


@pytest.mark.parametrize(
    "config",
    [
        {"optimizer": ADAM | {"b1": NAN_FROM_1}},
        {"own": {"lookahead": {"step_size": NAN_FROM_1}}},
        {"clip_global_norm": NAN_FROM_1},
        {"lr_scales": [{"scale": NAN_FROM_1}]},
        {"averages": {"ema": {"decay": NAN_FROM_1}}},
    ],
)
def test_every_scheduled_hyperparameter_is_checked(config):
    assert train(single(**config), params(w=1), {"w": jnp.ones(2)})[2] == [0, SkipReason.HYPERPARAMETER]


@sweep(
    ("config", "weight", "gradient"),
    [
        (
            {"optimizer": {"name": "rmsprop", "learning_rate": 1e-3, "centered": True}},
            jnp.ones(64),
            jnp.linspace(1, 9, 64),
        ),
        ({"optimizer": ADAM | {"eps": 0}}, jnp.ones(2), jnp.array([0.0, 1.0])),
        ({"optimizer": ADAM | {"eps": 0}, "own": {"offload": True}}, jnp.ones(2), jnp.array([0.0, 1.0])),
        ({"optimizer": {"name": "adafactor", "learning_rate": 1, "decay_offset": 500}}, *jnp.ones(2)),
        ({"optimizer": {"name": "ademamix", "learning_rate": 1e6, "alpha": 1e33}}, *jnp.ones(2)),
        ({}, jnp.float16(65_000), jnp.float16(-100)),
        ({"own": {"master_weights": True}}, jnp.float16(65_000), jnp.float16(-100)),
        ({"averages": {"ema": {"decay": 0, "dtype": "float16"}}}, jnp.float32(65_000), jnp.float32(-100)),
        ({"optimizer": SGD | {"momentum": 0.9}, "own": {"state_dtype": "float16"}}, jnp.float32(0), jnp.float32(1e4)),
        ({"optimizer": ADAMW | {"learning_rate": 10, "weight_decay": 1}}, jnp.float32(1), jnp.float32(1)),
        ({"optimizer": [SGD | {"learning_rate": 1e-3}, late_decay(WARMUP | {"end_value": -5})]}, *jnp.ones(2)),
        ({"optimizer": [SGD | {"learning_rate": 1e-3}, late_decay(leap(-0.5, -5))]}, *jnp.ones(2)),
        ({"optimizer": SGD | {"learning_rate": WARMUP | {"end_value": 1e25}}}, jnp.float32(1), jnp.float32(1e15)),
        ({"optimizer": SGD | {"learning_rate": 1e25}}, jnp.float32(1), jnp.float32(1e15)),
        ({"optimizer": [{"name": "scale", "step_size": 1e5}, ADAM]}, jnp.float32(1), jnp.float32(1e18)),
        ({"optimizer": {"name": "own_sgd"}, "lr_scales": [{"scale": 1e25}]}, jnp.float32(1), jnp.float32(1e15)),
    ],
)
def test_a_result_that_is_not_finite_is_not_stored(config, weight, gradient):
    gradients = {"w": jnp.broadcast_to(gradient, (200, *weight.shape))}
    assert train(single(**config), {"params": {"w": weight}}, gradients)[2][-1] == SkipReason.RESULT


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"optimizer": SGD | {"learning_rate": leap(1, 1e6)}}, SkipReason.NONE),
        ({"optimizer": SGD | {"learning_rate": leap(1, 1e25)}}, SkipReason.HYPERPARAMETER),
        ({"lr_scales": [{"scale": leap(1, 1e25)}]}, SkipReason.HYPERPARAMETER),
        ({"optimizer": ADAMW | {"learning_rate": leap(1, 19)}}, SkipReason.NONE),
        ({"optimizer": ADAMW | {"learning_rate": leap(1, 21)}}, SkipReason.HYPERPARAMETER),
        ({"optimizer": ADAM | {"b2": leap(0.5, 1)}}, SkipReason.HYPERPARAMETER),
    ],
)
def test_a_schedule_is_checked_on_the_step_that_could_overflow(config, reason):
    learner, variables = single(**config), params(w=1)
    assert not overflow.needs_check(learner.init(variables).plan, "main")
    assert train(learner, variables, {"w": jnp.full(3, 1e15)})[2] == [0, reason, reason]


def beside_sgd(optimizer, **config):
    both = {"risky": {"optimizer": optimizer}, "sgd": {"optimizer": SGD}}
    return learners.CompositeLearner(
        {"rules": [{"match": "a", "learner": "risky"}, {"learner": "sgd"}], "learners": both, **config}
    )


def test_one_leafs_scale_does_not_make_anothers_decay_overshoot():
    optimizer = ADAMW | {"learning_rate": WARMUP | {"end_value": 0.03}, "weight_decay": 1, "mask": {"match": "a"}}
    learner = single(optimizer, lr_scales=[{"match": "b", "scale": 100}])
    assert train(learner, params(a=1, b=1), {"a": jnp.ones(9), "b": jnp.ones(9)})[2] == [0] * 9


@pytest.mark.parametrize(
    "entry",
    [
        {"lr_scales": [{"match": "a", "scale": NAN_FROM_1}]},
        {"constraints": [{"match": "a", "name": "clip", "max": NAN_FROM_1}]},
    ],
)
def test_the_schedules_of_a_learner_that_has_stopped_count_nowhere(entry):
    both = {"early": {"optimizer": SGD, "stop_step": 1}, "late": {"optimizer": SGD}}
    rules = [{"match": "a", "learner": "early"}, {"learner": "late"}]
    learner = learners.CompositeLearner({"rules": rules, "learners": both, **entry})
    assert train(learner, params(a=1, b=1), {"a": jnp.ones(3), "b": jnp.ones(3)})[2] == [0] * 3


def test_one_learners_result_holds_back_all_others():
    learner, variables = beside_sgd(ADAM | {"eps": 0}, averages={"ema": {"decay": 0.5}}), params(a=[1, 1], b=1)
    new, state, reasons = train(learner, variables, {"a": jnp.array([[0.0, 1.0]]), "b": jnp.ones(1)})
    assert reasons == [SkipReason.RESULT]
    assert_identical((new, state.averages), (variables, learner.init(variables).averages))


@sweep("name", ["prodigy", "dadapt_adamw"])
@sweep(("rate", "first_gradient"), [(WARMUP, 1), (1, 0)])
def test_training_goes_on_after_a_rate_or_a_gradient_of_zero(name, rate, first_gradient):
    gradients = jnp.ones(30).at[0].set(first_gradient)
    variables, state, _ = train(single({"name": name, "learning_rate": rate}), params(w=0), {"w": gradients})
    assert variables["params"]["w"] < 0
    assert state.applied >= 29


def test_a_learner_without_a_gradient_does_not_hold_back_the_one_that_will_bring_it():
    variables, _, reasons = train(
        beside_sgd({"name": "prodigy"}), params(a=1, b=1), {"a": jnp.zeros(3), "b": jnp.ones(3)}
    )
    assert reasons == [0, 0, 0]
    assert_identical(variables, params(a=1, b=-2))


@pytest.mark.parametrize(
    "optimizer",
    [
        ADAMW | {"learning_rate": COSINE},
        SGD | {"momentum": 0.9},
        {"name": "muon", "learning_rate": COSINE, "weight_decay": 0.1},
        {"name": "lion", "learning_rate": {"name": "multi_step", "init_value": 1e-4, "factor": 2, "milestones": [5]}},
        [{"name": "clip_by_global_norm", "max_norm": 1}, {"name": "add_decayed_weights", "weight_decay": 1e-4}, ADAM],
    ],
)
def test_the_usual_optimizers_pay_for_no_check(optimizer):
    learner = single(optimizer, {"lookahead": True, "state_dtype": "bfloat16"}, averages={"ema": {"decay": 0.9}})
    assert not overflow.needs_check(learner.init({"params": {"w": jnp.ones((2, 2), jnp.bfloat16)}}).plan, "main")


def test_placeholders_in_a_state_are_no_reason_to_skip():
    def update(grads, history, params=None):
        return jax.tree.map(jnp.negative, grads), jnp.roll(history, 1).at[0].set(grads["w"])

    learners.register("remembering", lambda: optax.GradientTransformation(lambda _: jnp.full(3, jnp.nan), update))
    assert train(single({"name": "remembering"}), params(w=0), {"w": jnp.ones(4)})[2] == [0] * 4


@pytest.mark.parametrize("only", ["risky", None])
def test_a_lasting_rise_under_alternating_calls_costs_patience_skips(only):
    learner = beside_sgd(SGD, skip={"spike": {"warmup_steps": 5, "patience": 3}})

    def skips(others):
        def step(carry, norm):
            *carry, metrics = learner.update(*carry, {"a": norm, "b": 1.0}, only=only)
            for name in others:
                *carry, _ = learner.update(*carry, {"b": 1.0}, only=name)
            return tuple(carry), metrics["skipped"]

        variables = params(a=0, b=0)
        norms = jnp.array([1.0] * 10 + [50, 1] + [9] * 20)
        return jax.lax.scan(step, (variables, learner.init(variables)), norms)

    (_, state), alternating = skips(["sgd"])
    assert alternating.tolist() == skips([])[1].tolist() == [0] * 10 + [1, 0] + [1] * 3 + [0] * 17
    assert state.learners["risky"].spike == (17, 9, 0)  # the statistics of the new level


def test_counters_stay_at_the_largest_integer():
    largest = np.iinfo(np.int32).max
    learner = single(
        SGD | {"learning_rate": WARMUP},
        averages={"swa": {"decay": {"name": "uniform_average"}}},
        skip={"spike": {"deviations": 99}},
    )
    variables = params(w=0)
    state = jax.tree.map(lambda x: jnp.full_like(x, largest) if x.dtype == jnp.int32 else x, learner.init(variables))
    variables, state, _ = learner.update(variables, state, {"w": jnp.nan})
    assert state.consecutive_skips == largest
    for _ in range(2):
        variables, state, _ = learner.update(variables, state, {"w": 1.0})
    assert_close([variables, learner.eval_variables(variables, state, average="swa")], [params(w=-2), params(w=-1.5)])
    assert {int(x) for x in jax.tree.leaves(state) if x.dtype == jnp.int32} == {0, largest}


@sweep("name", CHECKED, quick=["ademamix"])
@pytest.mark.device
def test_a_step_with_a_dry_run_is_skipped_exactly_if_optax_would_store_a_nan(name):
    """Sizes from 1e-25 to the edge of float32, with rows of zeros, in runs that go back and forth between them."""
    rng, arguments = np.random.default_rng(0), {"learning_rate": 0.5}
    arguments |= {"min_dim_size_to_factor": 2} if name == "adafactor" else {}
    learner, tx = single({"name": name, **arguments}), CHECKED[name][1](**arguments)
    assert not overflow.needs_check(learner.init(params(w=np.ones((2, 2)))).plan, "main")

    def both(carry, grads):
        variables, state, _ = new = learner.update(*carry, grads)
        (old,), own = carry[0].values(), carry[1].learners["main"].optimizer[0]
        updates, own = tx.update(grads, own, old)
        expected = optax.apply_updates(old, updates), own
        is_finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(expected)]).all()
        return (variables, state), (new[2]["skip_reason"], is_finite)

    @jax.jit
    def run(weights, gradients):
        variables = {"params": {"w": weights}}
        return jax.lax.scan(both, (variables, learner.init(variables)), {"w": gradients})

    reasons = []
    for size in (0, 1e-20, 1, 1e11, 1e18, 1e25, 3.4e38) * 4:
        sizes = rng.choice([0, 1e-25, 1, 3e3, 5e4, 1e9, 1.8e19], (40, 1, 1), p=rng.dirichlet([0.5] * 7))
        gradients = sizes * rng.choice([-1, 0, 1, 1], (40, 1, 1)) * rng.choice([0, 1]) * np.array([[1, 0], [0, 0]])
        gradients += sizes * rng.uniform(-0.01, 0.01, (40, 2, 2)) * rng.choice([0, 1], (40, 2, 1))
        end, (reason, is_finite) = run(np.float32(size * rng.uniform(0.99, 1, (2, 2))), np.float32(gradients))
        np.testing.assert_array_equal(reason, np.where(is_finite, 0, SkipReason.RESULT))
        assert all(np.isfinite(x).all() for x in plain(end).values())
        reasons += reason.tolist()
    assert 0 in reasons
    assert SkipReason.RESULT in reasons or name in ("ademamix", "schedule_free_adamw")  # these only average


def test_a_momentum_that_outlasts_the_second_moment_does_not_overflow():
    learner = single(ADAM | {"learning_rate": 100, "b1": 0.999, "b2": 0, "eps": 1e-20})
    variables, _, reasons = train(learner, params(w=0), {"w": jnp.array([1e19, 0])})
    assert (reasons, variables["params"]["w"]) == ([0, SkipReason.RESULT], pytest.approx(-100, 1e-3))
