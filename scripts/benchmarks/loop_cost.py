"""What `learners.train` adds to a tiny step, beside a bare Python loop around the same `learner.step`."""

import contextlib
import io
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import learners
from scripts.benchmarks.timing import show

STEPS = 3000
WARMUP = 1000
ROWS = np.random.default_rng(0).standard_normal((STEPS, 8, 16), np.float32)
ADAM = {"optimizer": {"name": "adam", "learning_rate": 1e-3}}
CONFIG = {"rules": [{"learner": "all"}], "learners": {"all": ADAM}}


def one_matrix(key):
    return {"params": {"w": jax.random.normal(key, (16, 16))}}


def loss_of_one_matrix(variables, x, key):
    return jnp.mean((x @ variables["params"]["w"] - x) ** 2)


def mlp(key):
    rngs = nnx.Rngs(key)
    return nnx.Sequential(nnx.Linear(16, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 16, rngs=rngs))


def loss_of_mlp(model, x):
    return jnp.mean((model(x) - x) ** 2)


class Clocked:
    """Gives batches, and times the steps after the warm-up, so that neither side counts its start or its end."""

    def __init__(self):
        self.times = {}

    def __call__(self, step, rows):
        if step in (WARMUP, STEPS - 100):
            self.times[step] = time.perf_counter()
        return ROWS[step, rows]

    def seconds_per_step(self):
        return (self.times[STEPS - 100] - self.times[WARMUP]) / (STEPS - 100 - WARMUP)


def bare(init, loss, learner):
    """It logs nothing, and never waits for the device."""
    variables = init(jax.random.key(0))
    loss_fn = loss
    if isinstance(variables, nnx.Module):
        graph, variables = nnx.split(variables)

        def loss_fn(variables, x, key):
            return loss(nnx.merge(graph, variables), x)

    def train_step(variables, state, x):
        return learner.step(loss_fn, variables, state, x, key=jax.random.key(0))

    train_step = jax.jit(train_step, donate_argnums=(0, 1))
    state = learner.init(variables)
    batch = Clocked()
    for step in range(STEPS):
        variables, state, _ = train_step(variables, state, batch(step, slice(8)))
    jax.block_until_ready(variables)
    return batch.seconds_per_step()


def ours(init, loss, learner, **options):
    batch = Clocked()
    task = learners.Task(init=init, loss=loss, batch_size=8, batch=batch)
    with tempfile.TemporaryDirectory() as workdir, contextlib.redirect_stdout(io.StringIO()):
        learners.train(task, learner, workdir, steps=STEPS, save_every=STEPS, **options)
    return batch.seconds_per_step()


def loop_cost():
    learner = learners.CompositeLearner(CONFIG)
    for title, model in {"one matrix": (one_matrix, loss_of_one_matrix), "an NNX MLP": (mlp, loss_of_mlp)}.items():
        seconds = {"ours": [], "bare loop": [], "ours with recover": []}
        for _ in range(7):
            seconds["ours"].append(1000 * ours(*model, learner))
            seconds["bare loop"].append(1000 * bare(*model, learner))
            seconds["ours with recover"].append(1000 * ours(*model, learner, recover=1))
        show(f"1,000 steps of Adam on {title}", seconds)
