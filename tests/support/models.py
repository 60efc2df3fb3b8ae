"""The same small network in Linen and in NNX."""

import jax
import jax.numpy as jnp
from flax import linen, nnx

import learners
from tests.support.helpers import random_tree

X = random_tree(x=(8, 4))["x"]


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=False, momentum=0.9, name="norm")(linen.Dense(6, name="stem")(x))
        return linen.Dense(2, name="head")(jnp.tanh(x))


class NnxNet(nnx.Module):
    def __init__(self, dropout=0.0):
        rngs = nnx.Rngs(0)
        self.stem, self.head = nnx.Linear(4, 6, rngs=rngs), nnx.Linear(6, 2, rngs=rngs)
        self.norm = nnx.BatchNorm(6, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(jnp.tanh(self.norm(self.stem(x)))))


def as_linen(model):
    kinds = {"params": nnx.Param, "batch_stats": nnx.BatchStat}
    return {name: jax.tree.map(jnp.copy, nnx.to_pure_dict(nnx.state(model, kind))) for name, kind in kinds.items()}


def linen_loss(variables, batch, key=None):
    out, mutated = LinenNet().apply(variables, batch, mutable=["batch_stats"])
    return learners.Loss(jnp.mean((out - 1) ** 2), state_updates=mutated, metrics={"größe": out.max()})


def nnx_loss(model, batch):
    return jnp.mean((model(batch) - 1) ** 2)


def train_state(learner, cls=learners.TrainState, **fields):
    return cls.create(apply_fn=None, variables=as_linen(NnxNet()), learner=learner, **fields)
