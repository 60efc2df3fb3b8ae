"""Random configs against a NumPy model of the manual, through skips, `only=`, loads, a restore and a migration.

LEARNERS_SEEDS=200 with -m '' tries more of them.
"""

import functools
import os
import random

import jax
import numpy as np
import pytest

import learners
from tests.support.helpers import assert_close, sweep
from tests.support.random_runs import SHAPES, draw_change, draw_config, train
from tests.support.reference import Reference


@sweep("seed", range(int(os.environ.get("LEARNERS_SEEDS", "10"))), quick=[0])
@pytest.mark.device
def test_a_random_run_follows_the_manual(seed, tmp_path):
    rng = random.Random(seed)
    config = draw_config(rng)
    variables = {"params": {path: np.full(shape, rng.random(), np.float32) for path, shape in SHAPES.items()}}
    learner, reference = learners.CompositeLearner(config), Reference(config, variables["params"])
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(*train(rng, learner, variables, learner.init(variables), reference))
    for average in (None, *reference.averages):
        found = learners.load_variables(tmp_path, variables, average=average)["params"]
        assert_close(found, reference.evaluation_weights(average), 2e-3)

    migrate = seed % 4 != 0
    if migrate:
        config = draw_change(rng, config)
        reference.migrate(config)
    learner = learners.CompositeLearner(config)
    restored = learners.Checkpointer(tmp_path, learner).restore(variables, migrate=migrate)
    train(rng, learner, restored.variables, restored.state, reference)


@sweep("seed", range(int(os.environ.get("LEARNERS_SEEDS", "6"))), quick=[])
def test_a_random_run_in_double_precision_follows_it_to_the_last_digits(seed):
    """Through `step`: in turns with SAM or with accumulation, and on real or on complex weights."""
    rng, numbers, unit = random.Random(seed), np.random.default_rng(seed), (1, 0.6 + 0.8j)[seed % 3 == 0]
    config = draw_config(rng) | ({"accumulate": 1, "sam": {"rho": 0.3, "adaptive": seed % 4 == 1}} if seed % 2 else {})
    config["constraints"] = [x for x in config["constraints"] if x["name"] != "clip"]

    def draw():
        return {path: numbers.normal(size=shape) * unit + numbers.normal(size=shape) for path, shape in SHAPES.items()}

    def loss_fn(variables, targets, key):
        return sum((abs(variables["params"][path] - x) ** 4).sum() for path, x in targets.items()) / 40

    def rising(weights):
        return {path: abs(weights[path] - x) ** 2 * (weights[path] - x) / 10 for path, x in targets.items()}

    with jax.enable_x64():
        learner, variables = learners.CompositeLearner(config), {"params": draw()}
        state, reference = learner.init(variables), Reference(config, variables["params"])
        step = jax.jit(functools.partial(learner.step, loss_fn))
        for _ in range(12):
            targets = draw()
            variables, state, _ = step(variables, state, targets)
            reference.call(reference.gradients(rising, "xy"), {}, "xy", {})
        for average in (None, *reference.averages):
            found = learner.eval_variables(variables, state, average=average)["params"]
            for path, expected in reference.evaluation_weights(average).items():
                np.testing.assert_allclose(found[path], expected, 1e-10, 1e-12)
