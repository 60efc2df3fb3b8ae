"""A checkpoint of every format version must stay readable. The stored ones are never written again.

For a new version, run `python -m tests.release.test_formats` and commit what it writes, with the paths
taken out of each `commit_success.txt`.
"""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import learners
from learners.checkpoint.manifest import FORMAT_VERSION
from tests.support.helpers import ADAM, assert_close, assert_identical, single, sweep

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
BATCHED = single(ADAM, rules=[{"match": "base", "update": "none"}, {"learner": "main"}])
WEIGHTS = jnp.arange(6.0).reshape(2, 3)
EXTRA = {"keys": [jax.random.key(1)], "buffer": np.array([0.1, 0.2]), "epoch": 3}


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


def format_of(step):
    return json.loads((step / "manifest/metadata").read_text())["format_version"]


@sweep("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_checkpoint_opens_whole_and_trains_on(version, tmp_path):
    shutil.copytree(DATA / f"format_{version}", tmp_path / "copy")
    learner = learners.CompositeLearner(CONFIG)
    restored = learners.Checkpointer(tmp_path / "copy", learner).restore(LIKE)
    assert (restored.state.step, restored.extra, len(restored.state.plan.cohorts)) == (4, {"epoch": 1}, 1)
    assert_close(outcome(learner, restored), json.loads((tmp_path / "copy/expected.json").read_text()), 1e-3)

    with learners.Checkpointer(tmp_path / "copy", learner, keep=2) as checkpointer:  # beside a step of today's format
        checkpointer.save(restored.variables, restored.state, extra={"epoch": 1})
        assert format_of(tmp_path / "copy/4") == version
        checkpointer.save(restored.variables, restored.state, extra={"epoch": 1}, metrics={"loss": 1})
        assert format_of(tmp_path / "copy/4") == FORMAT_VERSION
        later = two_more_steps(learner, restored.variables, restored.state)
        checkpointer.save(*later)
        assert_identical(checkpointer.restore(LIKE, 4).state, restored.state)
        assert_identical(checkpointer.restore(LIKE).state, later[1])
        checkpointer.save(*later, step=7)
        assert checkpointer.steps == [6, 7]


def batched_like(name):
    return {"params": {name: jnp.zeros((2, 3)), "base": jnp.zeros(4)}}


def test_what_format_2_added_stays_readable(tmp_path):
    directory = shutil.copytree(DATA / "format_2_batched", tmp_path / "copy")
    with learners.Checkpointer(directory, BATCHED, keep=1, keep_best="loss") as checkpointer:
        restored = checkpointer.restore(batched_like("new"), migrate=True, rename={"old": "new"})
        assert (checkpointer.best_step, restored.step, restored.report.changed) == (200, 200, False)
        checkpointer.save(restored.variables, restored.state, step=201, metrics={"loss": 0})
        assert checkpointer.steps == [200, 201]  # a milestone
    assert_identical(restored.variables, {"params": {"new": WEIGHTS, "base": jnp.arange(4.0)}})
    assert_identical(restored.extra, EXTRA)
    assert restored.state.step.tolist() == [0, 0]


def train_state():
    return learners.TrainState.create(apply_fn=None, variables={"params": {"w": WEIGHTS}}, learner=single(ADAM))


def test_what_format_3_added_stays_readable(tmp_path):
    directory = shutil.copytree(DATA / "format_3_train_state", tmp_path / "copy")
    with learners.Checkpointer(directory, single(ADAM), keep=1) as checkpointer:
        ts = checkpointer.restore(train_state()).train_state
        assert (ts.step, ts.opt_state.step) == (1001, 1)
        checkpointer.save(ts.apply_gradients(grads=ts.params), metrics={"loss": 2})
        assert (checkpointer.best_step, checkpointer.steps) == (1001, [1001, 1002])


def write_train_state(directory):
    ts = train_state().replace(step=1000)
    with learners.Checkpointer(directory, ts.learner, keep_best="loss") as checkpointer:
        checkpointer.save(ts.apply_gradients(grads=ts.params), metrics={"loss": 1})


if __name__ == "__main__":
    write_train_state(DATA / f"format_{FORMAT_VERSION}_train_state")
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
