"""`Watchdog`, on curves and on small trainings. The benchmarks `healthy_runs` and `faults` judge it on more."""

import functools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import learners
from scripts.benchmarks import healthy_runs

STEPS = np.arange(600)
SINCE_300 = np.maximum(STEPS - 300, 0)


def noise(seed=0):
    return np.random.default_rng(seed).normal(size=len(STEPS))


FALLING = 2 + 4 * np.exp(-STEPS / 40) + 0.05 * noise()


def changed(start, stop, values, curve=FALLING):
    return np.concatenate([curve[:start], np.broadcast_to(values, stop - start), curve[stop:]])


def through_json(watchdog):
    return learners.Watchdog(**json.loads(json.dumps(vars(watchdog), allow_nan=False)))


def verdict(losses, watchdog=None, first_step=1):
    """Returns the step of the alarm and the last sound step, or None."""
    watchdog = watchdog or learners.Watchdog()
    for step, loss in enumerate(losses, first_step):
        if watchdog.has_diverged(step, {"loss": loss, "consecutive_skips": 0}):
            return step, watchdog.sound_step
    return None


HEALTHY = {
    "falling": FALLING,
    "constant": np.ones(600),
    "heavy tails": 2.3 * np.exp(-STEPS / 20) + 0.01 * np.exp(2 * noise()),
    "a spike that heals": changed(300, 310, 9),
    "a few NaNs": changed(300, 310, math.nan),
    "a drop": changed(300, 600, 0.1),
    "a slow rise": FALLING + SINCE_300 / 400,
    "a steep rise": 0.01 * noise() + SINCE_300,
    "a rise from exactly 0": SINCE_300**2 * np.exp(0.3 * noise()),
    "a rise from exactly 0, without noise": SINCE_300 / 100,
    "noise after exactly 0": (STEPS >= 300) * abs(noise()),
    "noise after nearly 0": (STEPS >= 300) * abs(noise()) + 1e-8 * noise(1),
    "a rise from nearly 0 by a high power": SINCE_300**4.0 + 1e-8 * noise(),
    "a mix of two tasks": (noise(1) > 0) + 0.01 * noise(),
    "a restart that heals": FALLING + 3 * (STEPS >= 300) * np.exp(-SINCE_300 / 30),
}
LEAPS = {
    "a jump of 50": (changed(300, 600, 50, np.zeros(600)) + 0.1 * noise(), (315, 300)),
    "a jump within the earlier fall": (changed(300, 600, 3), (330, 300)),
    "a jump during a rise": (0.05 * STEPS + 50 * (STEPS >= 300) + 0.1 * noise(), (315, 300)),
    "a jump after a spike": (changed(300, 600, 20, changed(250, 260, 20)), (315, 300)),
    "a jump over five steps": (FALLING + 10 * np.minimum(SINCE_300, 5), (331, 301)),
    "a drop and then a jump": (changed(300, 600, [0.1] * 30 + [5] * 270), (335, 300)),
    "a jump and then a drop": (changed(300, 330, [14, 12, 10, 8, 6, 4, 2] + [0] * 23), (316, 300)),
    "a few huge losses and then a wreck": (changed(300, 600, [1e4] * 3 + [20] * 297), (315, 300)),
    "a jump and then an explosion": (changed(300, 340, 60 * 2.0 ** np.arange(40)), (330, 300)),
    "NaNs": (changed(300, 600, math.nan), (315, 300)),
    "NaNs from the start": (np.full(600, math.nan), (15, 0)),
}
CURVES = HEALTHY | {name: curve for name, (curve, _) in LEAPS.items()}


@pytest.mark.parametrize("name", HEALTHY)
def test_what_is_no_leap_raises_no_alarm_and_soon_counts_as_sound(name):
    alarm, longest_lag = healthy_runs.judge([{"loss": loss, "consecutive_skips": 0} for loss in HEALTHY[name]])
    assert alarm is None
    assert longest_lag < 50


@pytest.mark.parametrize("name", LEAPS)
def test_a_leap_is_caught_and_the_step_before_it_is_sound(name):
    curve, expected = LEAPS[name]
    assert verdict(curve) == expected


@pytest.mark.parametrize("level", [2, 1000, -1000])
def test_a_jump_of_50_is_caught_at_any_level(level):
    assert verdict(level + 50 * (STEPS >= 300) + 0.1 * noise()) == (315, 300)


@pytest.mark.parametrize("name", CURVES)
def test_neither_offset_nor_scale_matters(name):
    def states(losses):
        watchdog = learners.Watchdog()
        for step, loss in enumerate(losses, 1):
            yield watchdog.has_diverged(step, {"loss": loss, "consecutive_skips": 0}), watchdog.sound_step

    rng = np.random.default_rng(0)
    expected = list(states(CURVES[name]))
    for _ in range(4):
        scale = 10 ** rng.uniform(-6, 6)
        offset = scale * rng.uniform(-1000, 1000)
        assert list(states(scale * CURVES[name] + offset)) == expected


@pytest.mark.parametrize("name", ["a few NaNs", "a steep rise", "a drop and then a jump", "NaNs"])
def test_its_fields_go_through_json_at_any_step(name):
    unbroken = learners.Watchdog()
    resumed = learners.Watchdog()
    for step, loss in enumerate(CURVES[name][:360], 1):
        resumed = through_json(resumed)
        for watchdog in (unbroken, resumed):
            watchdog.has_diverged(step, {"loss": np.float32(loss), "consecutive_skips": np.int32(0)})
        assert vars(resumed) == vars(unbroken)


@pytest.mark.parametrize(
    "run",
    [
        functools.partial(healthy_runs.vae, start=0, length=1000),
        functools.partial(healthy_runs.noisy_labels, start=300, length=1000),
        functools.partial(healthy_runs.grpo, kl_weight=0.04),
        functools.partial(healthy_runs.grpo, kl_weight=0.04, frozen_steps=150),
        functools.partial(healthy_runs.ppo, epochs=4, minibatches=4, rate=1e-3),
        functools.partial(healthy_runs.gan, data="ring", watched=healthy_runs.BOTH_SIDES),
    ],
    ids=healthy_runs.describe,
)
def test_a_healthy_training_raises_no_alarm(run):
    with jax.numpy_rank_promotion("allow"):
        histories = list(healthy_runs.record(run, seeds=range(2)))
    for history in histories:
        alarm, longest_lag = healthy_runs.judge(history)
        assert alarm is None
        assert longest_lag < 50


def train(batch_at, **options):
    """Learns the mean of noise, and returns each call's metrics. `batch_at` gives a factor on the loss and a weight."""
    sgd = {"optimizer": {"name": "sgd", "learning_rate": 1e-3}}
    learner = learners.CompositeLearner({"rules": [{"learner": "all"}], "learners": {"all": sgd}, **options})

    def loss_fn(variables, batch, rng):
        factor, weight = batch
        errors = variables["params"]["w"] - jax.random.normal(rng, (8, 16))
        return learners.Loss(factor * jnp.mean(errors**2), weight=weight)

    def train_step(carry, index):
        variables, state, metrics = learner.step(loss_fn, *carry, batch_at(index), key=jax.random.key(index))
        return (variables, state), metrics

    variables = {"params": {"w": jnp.zeros((1, 16))}}
    _, metrics = jax.device_get(jax.lax.scan(train_step, (variables, learner.init(variables)), jnp.arange(300)))
    return [{name: values[index] for name, values in metrics.items()} for index in range(300)]


def verdicts_with_and_without_skipped(history):
    for names in (history[0].keys(), ("loss", "consecutive_skips")):
        watchdog = learners.Watchdog()
        steps = enumerate(({name: metrics[name] for name in names} for metrics in history), 1)
        alarm = next((step for step, metrics in steps if watchdog.has_diverged(step, metrics)), None)
        yield alarm, watchdog.sound_step


def test_calls_that_accumulate_between_spikes_count():
    history = train(lambda index: (jnp.where(index >= 200, 30.0, 1.0), 1.0), accumulate=4, skip={"spike": True})
    assert list(verdicts_with_and_without_skipped(history)) == [(219, 200)] * 2
    assert not any(metrics["updated"] for metrics in history[200:219])


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize(("factor", "weight"), [(1000.0, 0.0), (math.nan, 1.0)])
def test_the_loss_of_a_skipped_step_does_not_count(factor, weight, accumulate):
    def batch_at(index):
        is_bad = (index >= 200) & (index < 240)
        return jnp.where(is_bad, factor, 1.0), jnp.where(is_bad, weight, 1.0)

    history = train(batch_at, accumulate=accumulate)
    assert list(verdicts_with_and_without_skipped(history)) == [(None, 300)] * 2


def test_a_drop_counts_if_steps_are_skipped_during_it():
    watchdog = learners.Watchdog()
    for step, loss in enumerate(changed(300, 325, -3), 1):
        watchdog.has_diverged(step, {"loss": loss, "consecutive_skips": step == 308})
    assert watchdog.problem.startswith("the loss has leapt")
    assert watchdog.sound_step == 300


@pytest.mark.parametrize(("spikes", "expected"), [(0, (None, 600)), (10, ("the loss has leapt", 300))])
def test_a_leap_that_is_small_beside_the_fall_counts_if_spikes_come_with_it(spikes, expected):
    converged = 0.01 * np.exp(0.3 * noise()) + 8 * np.exp(-STEPS / 15)
    watchdog = learners.Watchdog()
    for step, loss in enumerate(converged * np.where(STEPS >= 300, 30, 1), 1):
        watchdog.has_diverged(step, {"loss": loss, "consecutive_skips": step - 300 if 0 < step - 300 <= spikes else 0})
    assert (watchdog.problem and watchdog.problem[:18], watchdog.sound_step) == expected


def test_a_restarted_watchdog_takes_a_new_level_but_remembers_the_fall():
    watchdog = learners.Watchdog()
    verdict(FALLING[:200], watchdog)
    small_stage = 2 + 0.2 * (STEPS >= 400) + 0.002 * noise()
    assert verdict(small_stage[200:], first_step=201) == (415, 400)
    assert verdict(small_stage[200:], watchdog.restarted(200), first_step=201) is None
    assert verdict(changed(400, 600, 50)[200:], watchdog.restarted(200), first_step=201) == (415, 400)


def test_it_watches_another_metric():
    watchdog = through_json(learners.Watchdog(watch="kl"))
    for step, kl in enumerate(changed(300, 600, 50), 1):
        watchdog.has_diverged(step, {"kl": kl, "consecutive_skips": 0})
    assert watchdog.sound_step == 300
    assert watchdog.problem.startswith("the kl has leapt")


def test_it_watches_skips_alone():
    watchdog = learners.Watchdog(max_skips=3, watch=None)
    assert verdict(changed(300, 600, 50), watchdog) is None
    assert [watchdog.has_diverged(600 + n, {"consecutive_skips": n}) for n in (1, 2, 3)] == [False, False, True]
    assert (watchdog.sound_step, watchdog.problem) == (600, "3 steps in a row were skipped")


def test_an_unknown_metric_is_refused_with_a_suggestion():
    with pytest.raises(learners.ConfigError, match="no metric 'los' to watch. Did you mean 'loss'"):
        verdict([1.0], learners.Watchdog(watch="los"))


@pytest.mark.parametrize(("bad_batches", "expected"), [(0, None), (1, None), (2, (320, 300))])
def test_a_retry_minds_the_end_of_the_bad_data(bad_batches, expected):
    watchdog = learners.Watchdog()
    verdict(FALLING[:300], watchdog)
    watchdog.is_retry = True
    assert verdict(changed(300, 300 + bad_batches, 9)[300:], watchdog, first_step=301) == expected
    assert not watchdog.is_retry


# fmt: off
STORED_BY_LAST_RELEASE = {
    "max_skips": 50, "sound_step": 44, "problem": None, "is_retry": False,
    "_losses": [
        2.0, 2.0, 2.1, 2.0, 1.9, 2.0, 2.1, 2.1, 1.9, 1.9, 1.9, 2.0, 1.8, 2.0, 1.9, 1.9, 1.9, 2.0, 2.0, 2.1, 2.0, 2.1,
        1.9, 2.0, 2.1, 2.0, 1.9, 1.9, 2.0, 2.0, 1.9, 2.0, 2.0, 2.1, 2.0, 2.0, 1.9, 2.0, 2.1, 2.1, 1.9, 2.2, 2.1, 2.1,
    ],
    "_first": 2.0, "_lowest": 1e38, "_last_sound": 2.1, "_wait": 0, "_retried": 0,
}
# fmt: on


def test_the_fields_of_the_last_release_still_open():
    assert verdict(2 + 0.1 * noise(), learners.Watchdog(**STORED_BY_LAST_RELEASE), first_step=45) is None
    assert verdict(52 + 0.1 * noise(), learners.Watchdog(**STORED_BY_LAST_RELEASE), first_step=45) == (59, 44)

    during_a_leap = STORED_BY_LAST_RELEASE | {
        "_losses": STORED_BY_LAST_RELEASE["_losses"] + [52.0, 52.0, 52.1, 52.2],
        "_wait": 20,
    }
    assert verdict(52 + 0.1 * noise(), through_json(learners.Watchdog(**during_a_leap)), first_step=49) == (63, 44)
