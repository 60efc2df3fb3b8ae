"""An `nnx.state(optimizer)` that a release stored opens through `adopt`, and trains on.

To record a release, run `python -m tests.release.test_optimizers COMMIT` on it. A record is never written again.
"""

import json
import sys
from pathlib import Path

import flax
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import learners

RECORDS = Path(__file__).parents[1] / "data" / "optimizers"
RATE = {"name": "cosine_decay_schedule", "init_value": 0.1, "decay_steps": 20}
CONFIG = {
    "rules": [{"match": "linear/kernel", "learner": "matrix"}, {"learner": "rest"}],
    "learners": {
        "matrix": {"optimizer": {"name": "muon", "learning_rate": RATE}, "lookahead": {"period": 2}},
        "rest": {"optimizer": {"name": "adam", "learning_rate": RATE}, "state_dtype": "int8"},
    },
    "averages": {"ema": {"decay": 0.9, "debias": True}},
}
BATCH = jnp.array([[1.0, 2.0], [3.0, -1.0], [0.0, 0.5]])


class Model(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(2, 3, use_bias=False, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(3, momentum=0.9, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return jnp.mean((self.norm(self.linear(x)) - jnp.eye(3)) ** 2)


def create():
    model = Model()
    return model, learners.Optimizer(model, learners.CompositeLearner(CONFIG))


@nnx.jit
def train(model, optimizer, batch):
    optimizer.update(model, nnx.compat.grad(Model.__call__)(model, batch))


def values(tree):
    return {jax.tree_util.keystr(at): np.float64(x).tolist() for at, x in jax.tree.leaves_with_path(tree)}


def three_steps_later(model, optimizer):
    for batch in (BATCH * jnp.nan, BATCH, BATCH):
        train(model, optimizer, batch)
    return values([nnx.state(model), nnx.state(optimizer.eval_model(model, average="ema"))])


def by_orbax(directory):
    return directory / "orbax"


def by_flax(directory):
    return flax.serialization.msgpack_restore((directory / "flax.msgpack").read_bytes())


@pytest.mark.parametrize("source", [by_orbax, by_flax])
@pytest.mark.parametrize("record", sorted(RECORDS.glob("*")), ids=lambda path: path.name)
def test_a_stored_optimizer_opens_whole_and_trains_on(record, source):
    expected = json.loads((record / "expected.json").read_text())
    model = learners.load_variables(record / "orbax", Model(), slow=False)
    optimizer = learners.Optimizer(model, learners.CompositeLearner(CONFIG))
    optimizer.set_state(optimizer.learner.adopt(model, source(record)))
    optimizer.sync(model)
    assert values(optimizer.state) == expected["state"]
    assert optimizer.step[...] == 4
    later = three_steps_later(model, optimizer)
    assert later.keys() == expected["later"].keys()
    for path, value in expected["later"].items():
        np.testing.assert_allclose(later[path], value, atol=2e-3, err_msg=path)


if __name__ == "__main__":
    directory = RECORDS / sys.argv[1]
    directory.mkdir(parents=True)
    model, optimizer = create()
    for batch in (BATCH, BATCH * jnp.nan, BATCH, BATCH):
        train(model, optimizer, batch)
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(directory / "orbax", {"model": nnx.state(model), "optimizer": nnx.state(optimizer)})
    (directory / "flax.msgpack").write_bytes(flax.serialization.to_bytes(nnx.to_pure_dict(nnx.state(optimizer))))
    expected = {"state": values(optimizer.state), "later": three_steps_later(model, optimizer)}
    (directory / "expected.json").write_text(json.dumps(expected) + "\n")
