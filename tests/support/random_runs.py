"""Draws random configs, and trains under them beside the NumPy reference."""

import jax
import numpy as np

import learners
from tests.support.helpers import assert_close

SHAPES = {"a": (3, 3), "b": (3,), "c": (), "d": (2,), "e": (2,)}


def setting(rng, low, high):
    """A number or a schedule; at times multiplied by an input."""
    first, last = rng.uniform(low, high), rng.uniform(low, high)
    schedule = {"name": "linear_schedule", "init_value": first, "end_value": last, "transition_steps": 9}
    chosen = rng.choice([first, schedule])
    return {"input": "u", "times": chosen} if rng.random() < 0.3 else chosen


def selector(rng):
    return {"match": rng.choice([".*", "a|c|e", "a|b|d"]), "optional": True}


def draw_learner(rng):
    optimizer = rng.choice(
        [
            {"name": "sgd", "momentum": rng.choice([0.5, 0.9])},
            {"name": "adam"},
            {"name": "adamw", "weight_decay": 0.3, "mask": selector(rng)},
        ]
    )
    lookahead = {"period": rng.randint(1, 3), "step_size": rng.uniform(0.2, 0.8), "sync": rng.random() < 0.7}
    lookahead["momentum"] = rng.choice([0, 0.6])
    decay = {"rate": 0.05, "cautious": rng.random() < 0.5}
    return {
        "optimizer": optimizer | {"learning_rate": setting(rng, 0.01, 0.2)},
        "clip_global_norm": rng.choice([0.5, np.inf]),
        "start_step": rng.choice([0, 0, 2]),
        "stop_step": rng.choice([9, 99, 99]),
        "period": rng.choice([1, 1, 2]),
        "offload": rng.random() < 0.2,
        **({"lookahead": lookahead} if rng.random() < 0.5 else {}),
        **({"independent_decay": selector(rng) | decay} if rng.random() < 0.3 else {}),
    }


def draw_constraint(rng):
    name = rng.choice(["clip", "max_norm", "unit_norm"])
    return selector(rng) | {"name": name, "max" if name == "clip" else "norm": setting(rng, 0.3, 1)}


def draw_average(rng):
    timing = {"period": rng.choice([1, 1, 3]), "start_step": rng.choice([0, 4]), "debias": rng.random() < 0.5}
    timing |= {"before_start": "hold"} if rng.random() < 0.5 else {}
    follows = {"follows": rng.choice("xy")} if rng.random() < 0.3 else {}
    decay = rng.choice([setting(rng, 0, 0.9)] * 2 + [{"name": "uniform_average"}, {"name": "power_ema", "exponent": 2}])
    return {**selector(rng), "decay": decay, "init": rng.choice(["copy", "zeros"]), **timing, **follows}


def draw_rules(rng):
    others = [
        {"learner": "x"},
        {"learner": "y"},
        {"learner": "y", "update": "optimizer"},
        {"update": "none"},
        {"update": "state"},
    ]
    owners = {"a": others[0], "b": others[1]} | {path: rng.choice(others) for path in "cde"}
    return [{"match": path, **owner} for path, owner in owners.items()]


def draw_config(rng):
    spike = {"spike": {"warmup_steps": 2, "patience": 2}} if rng.random() < 0.6 else {}
    ramp = {"name": "linear_schedule", "init_value": 1.1, "end_value": 3.4, "transition_steps": 3}
    return {
        "accumulate": rng.choice([1, 1, 2, ramp]),
        "inputs": {"u": 0.9},
        "rules": draw_rules(rng),
        "constraints": [draw_constraint(rng) for _ in range(rng.choice([0, 0, 1, 2]))],
        "learners": {name: draw_learner(rng) for name in "xy"},
        "lr_scales": [
            {"match": "a", "scale": {"input": "u", "times": 1}},
            *(selector(rng) | {"scale": setting(rng, 0.1, 3)} for _ in range(rng.randint(0, 2))),
        ],
        "clip_global_norm": rng.choice([setting(rng, 0.5, 3), np.inf]),
        "skip": {"max_norm": rng.choice([500, np.inf]), **spike},
        "averages": {name: draw_average(rng) for name in "pq" if rng.random() < 0.7},
    }


def draw_change(rng, config):
    """Other owners for some leaves, new options for one learner, and an average more or less."""
    averages = {name: average for name, average in config["averages"].items() if rng.random() < 0.8}
    learners = config["learners"] | {rng.choice("xy"): draw_learner(rng)}
    return config | {
        "accumulate": 1,
        "rules": draw_rules(rng),
        "learners": learners,
        "averages": averages | {"r": draw_average(rng)},
    }


def train(rng, learner, variables, state, reference, steps=16):
    numbers, level = np.random.default_rng(rng.randrange(2**32)), 1
    calls, written = (
        rng.choice([[("x", "y")], [("x",), ("y",)], [("x",), ("x", "y")]]),
        rng.choice(["", "a", "cd", "be"]),
    )
    given = rng.choice(["", "u"])
    update = jax.jit(learner.update, static_argnames="only")
    for x in jax.tree.leaves(state):
        assert (x.sharding.memory_kind == "pinned_host") == (jax.typeof(x).memory_space == jax.memory.Space.Host)
    for index in range(steps):
        if rng.random() < (0.5 if index < 2 else 0.05):  # weights are loaded
            loaded = {path: np.float32(numbers.normal(size=shape)) for path, shape in SHAPES.items()}
            variables = {"params": loaded}
            reference.weights = {path: np.float64(x) for path, x in loaded.items()}
        only, level = rng.choice(calls), level * rng.choice([1] * 9 + [20])
        size = rng.choice([1] * 8 + [1e3, np.nan])
        grads = {path: np.float32(level * size * numbers.normal(size=shape)) for path, shape in SHAPES.items()}
        new = {
            path: np.float32(rng.choice([1] * 19 + [np.nan]) * numbers.normal(size=SHAPES[path])) for path in written
        }
        inputs = {name: rng.uniform(0.5, 1) for name in given}
        grouping = {"weight": rng.uniform(1, 3), "flush": rng.random() < 0.1}
        variables, state, metrics = update(
            variables, state, grads, state_updates={"params": new}, only=only, inputs=inputs, **grouping
        )
        exact = ({path: np.float64(x) for path, x in each.items()} for each in (grads, new))
        reason = reference.call(*exact, only, inputs, **grouping)
        assert learners.SkipReason(int(metrics["skip_reason"])).name == reason
        assert_close(
            variables["params"], reference.weights, 2e-4 * max(1, *(abs(x).max() for x in reference.weights.values()))
        )
    assert (state.step, state.applied) == (reference.step, reference.applied)
    for average in (None, *reference.averages):
        found = learner.eval_variables(variables, state, average=average)["params"]
        assert_close(found, reference.evaluation_weights(average), 2e-3)
    return variables, state
