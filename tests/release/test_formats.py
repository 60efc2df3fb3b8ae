"""A checkpoint of every format version must stay readable. The stored ones are never written again.

For a new version, run `python -m tests.release.test_formats` and commit what it writes.
"""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import learners
from learners.checkpoint.manifest import FORMAT_VERSION
from tests.helpers import assert_close

DATA = Path(__file__).parents[1] / "data"
CONFIG = {
    "rules": [
        {"match": "dense/.*", "learner": "dense"},
        {"match": "half|late", "learner": "adam"},
        {"match": "matrix", "learner": "muon"},
        {"match": "free", "learner": "free"},
    ],
    "learners": {
        "dense": {"optimizer": {"name": "sgd", "learning_rate": 0.1, "momentum": 0.9}, "kfac": True},
        "adam": {
            "optimizer": {"name": "adam", "learning_rate": 0.1},
            "lookahead": {"period": 2},
            "master_weights": True,
        },
        "muon": {"optimizer": [{"name": "muon", "learning_rate": 0.1}, {"name": "adafactor", "momentum": 0.5}]},
        "free": {"optimizer": {"name": "schedule_free_adamw"}},
    },
    "skip": {"spike": True},
    "averages": {"ema": {"decay": 0.9, "debias": True}},
}
LIKE = {
    "params": {
        "dense": {"kernel": jnp.eye(2), "bias": jnp.ones(2)},
        "half": jnp.ones(2, jnp.bfloat16),
        "late": jnp.ones(2),
        "matrix": jnp.array([[1.0, 2.0], [0.5, -1.0]]),
        "free": jnp.ones(2),
    },
    "other": {"key": jax.random.key(0)},
}


def loss_fn(variables, batch, key):
    p = variables["params"]
    out = jnp.array([[1.0, 2.0], [3.0, -1.0]]) @ p["dense"]["kernel"] + p["dense"]["bias"][None]
    return jnp.mean(out**2) + sum(jnp.sum(jnp.float32(p[name]) ** 2) for name in ("half", "late", "matrix", "free"))


def two_more_steps(learner, variables, state):
    for _ in range(2):
        variables, state, _ = learner.step(loss_fn, variables, state)
    return variables, state


def outcome(learner, restored):
    variables, state = two_more_steps(learner, restored.variables, restored.state)
    trees = variables, learner.eval_variables(variables, state), learner.eval_variables(variables, state, average="ema")
    return [float(x) for tree in trees for leaf in jax.tree.leaves(tree["params"]) for x in leaf.ravel()]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_checkpoint_opens_whole_and_trains_on(version, tmp_path):
    shutil.copytree(DATA / f"format_{version}", tmp_path / "copy")
    learner = learners.CompositeLearner(CONFIG)
    restored = learners.Checkpointer(tmp_path / "copy", learner).restore(LIKE)
    assert (restored.state.step, restored.extra, len(restored.state.plan.cohorts)) == (4, {"epoch": 1}, 1)
    assert_close(outcome(learner, restored), json.loads((tmp_path / "copy/expected.json").read_text()), 1e-3)


if __name__ == "__main__":
    directory = DATA / f"format_{FORMAT_VERSION}"
    directory.mkdir()
    first = learners.CompositeLearner(CONFIG | {"rules": [{"match": "late", "update": "none"}, *CONFIG["rules"]]})
    with learners.Checkpointer(directory, first) as checkpointer:
        checkpointer.save(*two_more_steps(first, LIKE, first.init(LIKE)))
    learner = learners.CompositeLearner(CONFIG)
    with learners.Checkpointer(directory, learner, keep=1) as checkpointer:
        migrated = checkpointer.restore(LIKE, migrate=True)
        checkpointer.save(*two_more_steps(learner, migrated.variables, migrated.state), extra={"epoch": 1})
        (directory / "expected.json").write_text(json.dumps(outcome(learner, checkpointer.restore(LIKE))) + "\n")
