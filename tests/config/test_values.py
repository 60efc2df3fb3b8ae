import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import optax
import pytest
import yaml

import learners
from learners.config import files
from learners.config.json_schema import json_schema
from tests.support.helpers import ADAM, SGD, assert_close, random_tree, run, run_optax, single


def rates(schedule, steps, **config):
    learner = single(SGD | {"learning_rate": schedule}, **config)
    return jax.vmap(learner.config.learners["main"].optimizer.rate)(jnp.array(steps))


def test_durations_round_to_the_nearest_step():
    for text, steps in (("5%", 53), ("2 epochs", 14), ("1.5epoch", 11), ("1e2", 100), ("30 steps", 30), (1e4, 10_000)):
        config = single(own={"start_step": text}, total_steps=1050, steps_per_epoch=7).config
        assert config.learners["main"].start_step == steps


@pytest.mark.parametrize("milestones", [[10, "50%", "3 epochs"], ["3 epochs", "50%", 10]])
def test_multi_step_at_and_around_its_milestones(milestones):
    schedule = {"name": "multi_step", "init_value": 8, "factor": 0.5, "milestones": milestones}
    found = rates(schedule, [0, 9, 10, 11, 29, 30, 49, 50, 999], total_steps=100, steps_per_epoch=10)
    assert found.tolist() == [8, 8, 4, 4, 4, 2, 2, 1, 1]


@pytest.mark.slow
def test_nested_and_keyed_schedules_equal_optaxs():
    line, steps = {"init_value": 1.0, "end_value": 0.0, "transition_steps": 5}, np.arange(20)
    cosine = {"init_value": 0.0, "peak_value": 1.0, "warmup_steps": 2, "decay_steps": 8}
    pairs = [
        (
            {"name": "join_schedules", "schedules": [0.5, {"name": "linear_schedule", **line}], "boundaries": ["25%"]},
            optax.join_schedules([optax.constant_schedule(0.5), optax.linear_schedule(**line)], [5]),
        ),
        (
            {"name": "piecewise_constant_schedule", "init_value": 1, "boundaries_and_scales": {"50%": 0.1, 3: 2}},
            optax.piecewise_constant_schedule(1.0, {10: 0.1, 3: 2}),
        ),
        (
            {"name": "sgdr_schedule", "cosine_kwargs": [cosine, cosine | {"decay_steps": "40%"}]},
            optax.sgdr_schedule([cosine] * 2),
        ),
    ]
    for ours, theirs in pairs:
        assert_close(rates(ours, steps, total_steps=20), jax.vmap(theirs)(steps))


def test_any_hyperparameter_follows_a_schedule():
    def line(first, last):
        return {"init_value": first, "end_value": last, "transition_steps": 8}

    values = {"learning_rate": line(0.1, 0.01), "b1": line(0.5, 0.9), "eps": line(1, 0.1), "weight_decay": line(0, 1)}
    named = {name: {"name": "linear_schedule", **x} for name, x in values.items()}
    learner = single({"name": "adamw", **named}, clip_global_norm={"name": "linear_schedule", **line(2, 0.1)})
    tx = optax.chain(
        optax.inject_hyperparams(optax.clip_by_global_norm)(optax.linear_schedule(**line(2, 0.1))),
        optax.inject_hyperparams(optax.adamw)(**{name: optax.linear_schedule(**x) for name, x in values.items()}),
    )
    tree = random_tree(w=(6,))
    assert_close(run(learner, {"params": tree}, 10)[0]["params"], run_optax(tx, tree, 10)[0])


LINE = {"name": "linear_schedule", "init_value": 0.5, "end_value": 0.9, "transition_steps": 5}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rules": [{"learner": "mian"}]}, r"rules\[0\].learner: .*Did you mean 'main'"),
        ({"rules": [{"learner": "main", "update": "none"}]}, "no optimizer runs"),
        ({"rules": [{"update": "frozen"}]}, r"rules\[0\].update: expected 'all'"),
        ({"rules": {"learner": "main"}}, "rules: expected a list"),
        ({"clip_norm": 1}, "clip_norm: unknown key. Did you mean 'clip_global_norm'"),
        ({"optimizer": {"name": "adamww"}}, "learners.main.optimizer.name: .*Did you mean 'adamw'"),
        ({"optimizer": [SGD, ADAM | {"beta1": 0.9}]}, r"optimizer\[1\].beta1: .*Did you mean 'b1'"),
        ({"optimizer": {"name": "adam"}}, "learning_rate: adam needs this argument"),
        ({"optimizer": {"name": "os.system"}}, "unknown optimizer"),
        ({"optimizer": optax.adam(0.1)}, "plain data"),
        ({"optimizer": LINE}, "is no optimizer"),
        ({"optimizer": ADAM | {"b2": 1}}, r"b2: must lie in \[0, 1\)"),
        ({"optimizer": ADAM | {"b1": LINE | {"end_value": 2}}}, "b1.end_value: must lie in"),
        ({"optimizer": ADAM | {"learning_rate": True}}, "expected a number"),
        ({"optimizer": ADAM | {"learning_rate": float("nan")}}, "expected a number"),
        ({"optimizer": ADAM | {"learning_rate": [0.1]}}, "learning_rate: expected a number"),
        ({"optimizer": ADAM | {"learning_rate": LINE | {"transition_steps": -1}}}, "at least 0"),
        ({"optimizer": {"name": "rprop", "learning_rate": LINE}}, "cannot follow a schedule"),
        ({"optimizer": {"name": "schedule_free_sgd"}, "own": {"lookahead": True}}, "lookahead: schedule_free_sgd"),
        ({"own": {"period": 0}}, "period: must be at least 1"),
        ({"own": {"period": 2.5}}, "whole number"),
        ({"own": {"period": "1%"}, "total_steps": 10}, "rounds to 0"),
        ({"own": {"start_step": "2 epochs"}}, "needs `steps_per_epoch`"),
        ({"own": {"start_step": "5%"}}, "needs `total_steps`"),
        ({"own": {"start_step": 5, "stop_step": 5}}, "never runs"),
        ({"own": {"state_dtype": "int16"}}, "not a floating-point type, or int8"),
        ({"averages": {"ema": {"decay": 1.5}}}, r"averages.ema.decay: must lie in \[0, 1\]"),
        ({"averages": {"ema": {}}}, "decay: this key is required"),
        ({"averages": {"ema": {"decay": 0.5, "follows": "x"}}}, "no learner 'x'"),
        ({"averages": {"ema": {"decay": {"name": "power_ema", "width": 0.5}}}}, "between 0 and 0.288"),
        ({"lr_scales": [{"layer_decay": 0.5}]}, "needs either a group"),
        ({"clip_global_norm": 0}, "must lie in"),
        ({"microbatches": 0}, "at least 1"),
    ],
)
def test_mistakes_are_named(config, message):
    with pytest.raises(learners.ConfigError, match=message):
        single(**config)


def test_the_schema_accepts_every_recipe_and_refuses_a_typo():
    validator = jsonschema.Draft202012Validator(json_schema())
    for path in files.RECIPES.glob("*.yaml"):
        validator.validate(yaml.safe_load(path.read_text()))
    assert not validator.is_valid({"averages": {"ema": {"decai": 0.9}}})
