"""A TrainState that a release stored opens whole and trains on, whichever of three ways stored it.

To record a release, run `python -m tests.release.test_train_states COMMIT` on it. A record is never written again.
"""

import json
import shutil
import sys
from pathlib import Path

import flax
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import linen

import learners
from tests.support.helpers import sweep

RECORDS = Path(__file__).parents[1] / "data" / "train_states"
ADAM = {"name": "adam", "learning_rate": {"name": "cosine_decay_schedule", "init_value": 0.1, "decay_steps": 20}}
FREE = {"name": "schedule_free_adamw"}
CONFIGS = {
    "everything": {
        "rules": [
            {"match": "frozen", "update": "none"},
            {"match": "dense/.*", "learner": "dense"},
            {"match": "half|boxed", "learner": "adam"},
            {"match": "matrix", "learner": "matrix"},
            {"match": "free", "learner": "free"},
        ],
        "learners": {
            "dense": {"optimizer": {"name": "sgd", "learning_rate": 0.1, "momentum": 0.9}, "kfac": True},
            "adam": {"optimizer": ADAM, "lookahead": {"period": 2}, "master_weights": True, "state_dtype": "bfloat16"},
            "matrix": {
                "optimizer": [
                    {"name": "muon", "learning_rate": 0.1},
                    {"name": "scale_by_factored_rms", "min_dim_size_to_factor": 2},
                    {"name": "scale", "step_size": 0.1},
                ]
            },
            "free": {"optimizer": FREE, "period": 2},
        },
        "clip_global_norm": 20,
        "skip": {"spike": {"warmup_steps": 2}},
        "averages": {"ema": {"decay": 0.9, "debias": True}, "swa": {"decay": {"name": "uniform_average"}, "period": 2}},
        "metrics": {"update_norm": True, "param_norm": True, "per_leaf": True},
    },
    # Narrow types that lose what these optimizers need. A later release may widen them, and so take other steps.
    "narrow": {
        "rules": [{"match": "free", "learner": "free"}, {"learner": "adam"}],
        "learners": {
            "adam": {"optimizer": ADAM, "state_dtype": "float16"},
            "free": {"optimizer": FREE, "state_dtype": "bfloat16"},
        },
    },
    # The kinds of state that came with the second release. Rounding decides SOAP's bases here, so its rate is small.
    "second": {
        "stacks": [{"match": "boxed"}],
        "rules": [
            {"match": "frozen|boxed/0", "update": "none"},
            {"match": "matrix", "learner": "matrix"},
            {"learner": "few"},
        ],
        "learners": {
            "few": {"optimizer": ADAM | {"learning_rate": 0.01}, "state_dtype": "int8", "rounding": "stochastic"},
            "matrix": {
                "optimizer": [
                    {"name": "soap", "learning_rate": 1},
                    {"name": "scale", "step_size": -1},
                    {"name": "normuon", "learning_rate": 1e-3},
                ]
            },
        },
        "loss_scale": {"init": 8, "growth_period": 2},
        "averages": {"ema": {"decay": 0.9, "dtype": "bfloat16", "rounding": "stochastic"}},
    },
    # Those of the third release. The record ends in the middle of a group.
    "third": {
        "rules": [{"match": "frozen", "update": "none"}, {"learner": "outer"}],
        "learners": {
            "outer": {"optimizer": ADAM, "lookahead": {"period": 2, "momentum": 0.5}, "rounding": "stochastic"}
        },
        "accumulate": 2,
        "skip": {"spike": {"watch": ["grad_norm", "loss"]}},
        "averages": {"power": {"decay": {"name": "power_ema", "width": 0.1}}},
    },
    "search": {
        "rules": [{"match": "frozen|half", "update": "none"}, {"learner": "search"}],
        "learners": {"search": {"optimizer": {"name": "lbfgs", "memory_size": 2}, "rounding": "stochastic"}},
    },
}
ROUNDED_TO_NEAREST = ("90c2c92", "b602d72")  # the releases in which that was the default
BATCH = jnp.array([[1.0, 2.0], [3.0, -1.0]])


class State(learners.TrainState):
    key: jax.Array


def create(config, seed=0, overrides=()):
    params = {
        "dense": {"kernel": jnp.eye(2), "bias": jnp.ones(2)},
        "half": jnp.ones(2, jnp.bfloat16),
        "boxed": linen.Partitioned(jnp.ones((2, 3)), ("data", None)),
        "matrix": jnp.array([[1.0, 2.0], [0.5, -1.0]]),
        "free": jnp.ones(2),
        "frozen": jnp.ones(2),
    }
    variables = {"params": params, "batch_stats": {"mean": jnp.zeros(2)}}
    learner = learners.CompositeLearner(learners.load_config(CONFIGS[config], overrides))
    return State.create(apply_fn=None, variables=variables, learner=learner, key=jax.random.PRNGKey(seed))


def loss_fn(variables, batch, key):
    params = linen.unbox(variables["params"])
    out = batch @ params["dense"]["kernel"] + params["dense"]["bias"][None]
    others = sum(jnp.sum(jnp.float32(x) ** 2) for name, x in params.items() if name != "dense")
    mean = 0.9 * variables["batch_stats"]["mean"] + 0.1 * out.mean(0)
    return learners.Loss(jnp.mean(out**2) + others, 1.0, {"batch_stats": {"mean": mean}}, {"largest": out.max()})


@jax.jit
def train(ts, batches):
    return jax.lax.scan(lambda ts, batch: (ts.train_step(loss_fn, batch), None), ts, batches)[0]


def values(tree):
    return {jax.tree_util.keystr(at): np.float64(x).tolist() for at, x in jax.tree.leaves_with_path(tree)}


def contents(ts):
    return values(ts.replace(packed_metrics=None))


def three_steps_later(ts):
    ts = train(ts, jnp.stack([BATCH] * 3))
    return values([ts.variables, *(ts.eval_variables(average=name) for name in (None, *ts.opt_state.averages))])


def by_checkpointer(directory, like):
    with learners.Checkpointer(directory / "checkpointer", like.learner) as checkpointer:
        return checkpointer.restore(like).train_state


def by_flax(directory, like):
    return flax.serialization.from_bytes(like, (directory / "flax.msgpack").read_bytes())


def by_orbax(directory, like):
    with ocp.StandardCheckpointer() as orbax:
        return orbax.restore(directory / "orbax", like)


def by_adopt(directory, like):
    """The state is read by its keys alone."""
    ts = by_flax(directory, like)
    return ts.replace(opt_state=like.learner.adopt(ts.variables, directory / "orbax"))


@sweep("restore", [by_checkpointer, by_flax, by_orbax, by_adopt], quick=[by_flax])
@sweep("record", sorted(RECORDS.glob("*/*")), ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_train_state_opens_whole_and_trains_on(record, restore, tmp_path):
    expected = json.loads((record / "expected.json").read_text())
    ts = restore(shutil.copytree(record, tmp_path / "copy"), create(record.name))
    assert contents(ts).items() >= expected["contents"].items()
    if restore is not by_checkpointer:  # which does not store the last step's metrics
        assert ts.metrics.items() >= expected["metrics"].items()
    if record.parent.name in ROUNDED_TO_NEAREST and "rounding" not in json.dumps(CONFIGS[record.name]):
        nearest = [f"learners.{name}.rounding=nearest" for name in ts.learner.config.learners]
        ts = restore(tmp_path / "copy", create(record.name, overrides=nearest))
    later = three_steps_later(ts)
    assert later.keys() == expected["later"].keys()
    for path, value in expected["later"].items():
        np.testing.assert_allclose(later[path], value, atol=1e-4 if record.name == "everything" else 2e-2, err_msg=path)


if __name__ == "__main__":
    for name in CONFIGS:
        directory = RECORDS / sys.argv[1] / name
        directory.mkdir(parents=True)
        ts = train(create(name, seed=7), jnp.stack([BATCH, BATCH * jnp.nan, BATCH, BATCH]))
        with learners.Checkpointer(directory / "checkpointer", ts.learner) as checkpointer:
            checkpointer.save(ts)
        (directory / "flax.msgpack").write_bytes(flax.serialization.to_bytes(ts))
        with ocp.StandardCheckpointer() as orbax:
            orbax.save(directory / "orbax", ts)
        metrics = {name: float(value) for name, value in ts.metrics.items()}
        expected = {"contents": contents(ts), "metrics": metrics, "later": three_steps_later(ts)}
        (directory / "expected.json").write_text(json.dumps(expected) + "\n")
