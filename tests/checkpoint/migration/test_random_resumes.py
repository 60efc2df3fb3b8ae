"""A random run stops at a random step, and resumes with one key changed. The NumPy model of the manual never stops.

LEARNERS_SEEDS=200 with -m '' tries more of them.
"""

import copy
import os
import random

import numpy as np
import pytest

import learners
from tests.support.helpers import assert_identical, sweep
from tests.support.random_runs import SHAPES, draw_average, draw_config, setting, train
from tests.support.reference import Reference

CHANGES = {
    "averages.p.period": lambda rng, old: 4 - old,
    "averages.p.debias": lambda rng, old: not old,
    "stacks.0.axis": lambda rng, old: 1 - old,
    "averages.p.start_step": lambda rng, old: 9 - old,
    "averages.q.period": lambda rng, old: 4 - old,
    "averages.q.decay": lambda rng, old: setting(rng, 0, 0.9),
    "learners.x.optimizer.learning_rate": lambda rng, old: setting(rng, 0.01, 0.2),
    "learners.x.period": lambda rng, old: 3 - old,
    "learners.y.start_step": lambda rng, old: old + 6,
    "learners.y.stop_step": lambda rng, old: 108 - old,
    "learners.y.clip_global_norm": lambda rng, old: rng.uniform(0.1, 2),
    "learners.x.lookahead.period": lambda rng, old: old + 1,
    "learners.x.offload": lambda rng, old: not old,
    "lr_scales.0.scale": lambda rng, old: {"input": "u", "times": rng.uniform(0.1, 3)},
    "clip_global_norm": lambda rng, old: setting(rng, 0.5, 3),
    "accumulate": lambda rng, old: rng.choice([2, 4]),
    "skip.max_norm": lambda rng, old: rng.uniform(5, 50),
}


def draw(rng, key):
    """`p` counts snapshots, unless it is to be debiased, and `q` does not."""
    config = draw_config(rng)
    counting = rng.choice([{"name": "uniform_average"}, {"name": "power_ema", "exponent": 2}])
    decays = {"p": 0.8 if "debias" in key else counting, "q": setting(rng, 0, 0.9)}
    config["averages"] = {name: draw_average(rng) | {"decay": decay} for name, decay in decays.items()}
    if key.startswith("averages.p"):  # so that it has something to average on both sides of the stop
        config["averages"]["p"] |= {"match": ".*", "start_step": 0, "debias": False, "follows": "x"}
        config["learners"]["x"] |= {"start_step": 0, "stop_step": 99, "period": 1}
    config["learners"]["x"].setdefault("lookahead", {"period": 2, "step_size": 0.5, "sync": True})
    config["accumulate"] = 3 if key == "accumulate" else config["accumulate"]
    if key.startswith("stacks"):  # the reference knows of no layers, so nothing here may tell them apart
        config |= {"stacks": [{"match": "a", "axis": rng.randrange(2)}], "constraints": []}
    return config


def with_layers(node):
    """Under `stacks`, the paths of `a` have a number."""
    if isinstance(node, dict):
        return {k: x.replace("a", r"a(/\d)?") if k == "match" else with_layers(x) for k, x in node.items()}
    return list(map(with_layers, node)) if isinstance(node, list) else node


def learner_for(config):
    return learners.CompositeLearner(with_layers(config) | ({"stacks": config["stacks"]} if "stacks" in config else {}))


@sweep("seed", range(int(os.environ.get("LEARNERS_SEEDS", 2 * len(CHANGES)))), quick=[0])
def test_a_resume_with_one_key_changed(seed, tmp_path):
    rng, (key, change) = random.Random(seed), list(CHANGES.items())[seed % len(CHANGES)]
    config = draw(rng, key)
    like = {"params": {path: np.full(shape, rng.random(), np.float32) for path, shape in SHAPES.items()}}
    learner, reference = learner_for(config), Reference(config, like["params"])
    variables, state = train(rng, learner, like, learner.init(like), reference, steps=rng.randint(5, 20))
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(variables, state)

    node = changed = copy.deepcopy(config)
    *outer, last = (int(part) if part.isdecimal() else part for part in key.split("."))
    for part in outer:
        node = node[part]
    node[last] = change(rng, node[last])
    learner, migrate = learner_for(changed), bool(Reference.restarted_averages(config, changed))
    checkpointer = learners.Checkpointer(tmp_path, learner)
    if migrate:
        with pytest.raises(learners.CheckpointError, match="migrate=True"):
            checkpointer.restore(like)
    restored = checkpointer.restore(like, migrate=migrate)
    assert_identical(restored.variables, variables)
    reference.migrate(changed)
    train(rng, learner, restored.variables, restored.state, reference)
