"""K-FAC against SGD with momentum and Adam on an autoencoder: python -m scripts.benchmarks.compare_kfac [PICTURE]

Each gets a grid of six settings and three seeds, and is judged by its best mean loss on all images at the end.
K-FAC's steps cost more, and it gets a third as many.
Needs the `digits` and `plot` extras.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from sklearn.datasets import load_digits

import learners
from scripts.benchmarks.curves import draw

STEPS, CHUNK, BATCH, SEEDS = {"SGD": 3000, "Adam": 3000, "K-FAC": 1000}, 25, 256, range(3)
IMAGES = jnp.asarray(load_digits().data / 16, jnp.float32)
HIDDEN = [layer for width in (128, 64, 32, 8, 32, 64, 128) for layer in (linen.Dense(width), jnp.tanh)]
MODEL = linen.Sequential([*HIDDEN, linen.Dense(64)])


def momentum(rate):
    return {"optimizer": {"name": "sgd", "learning_rate": rate, "momentum": 0.9}}


GRIDS = {
    "SGD": {f"rate {rate}": momentum(rate) for rate in (0.005, 0.01, 0.015, 0.02, 0.025, 0.03)},
    "Adam": {
        f"rate {r}": {"optimizer": {"name": "adam", "learning_rate": r}} for r in (3e-4, 1e-3, 2e-3, 3e-3, 5e-3, 1e-2)
    },
    "K-FAC": {
        f"rate {rate}, damping {damping}": momentum(rate) | {"kfac": {"damping": damping}}
        for rate in (0.01, 0.03, 0.1)
        for damping in (0.03, 0.1)
    },
}


def loss_fn(variables, images, key=None):
    return jnp.mean(jnp.sum((MODEL.apply(variables, images) - images) ** 2, axis=-1)) / 2


def train(settings, steps):
    """For each seed, the loss after every chunk of steps; and the seconds per step, without compiling or scoring."""
    learner = learners.CompositeLearner({"rules": [{"learner": "all"}], "learners": {"all": settings}})

    @jax.jit
    def chunk(carry, indices):
        return jax.lax.scan(lambda c, rows: (learner.step(loss_fn, *c, IMAGES[rows])[:2], None), carry, indices)[0]

    score, curves, seconds = jax.jit(loss_fn), [], []
    for seed in SEEDS:
        variables = MODEL.init(jax.random.key(seed), IMAGES[:1])
        carry, curve = (variables, learner.init(variables)), []
        for indices in np.random.default_rng(seed).integers(len(IMAGES), size=(steps // CHUNK, CHUNK, BATCH)):
            start = time.perf_counter()
            carry = jax.block_until_ready(chunk(carry, indices))
            seconds.append(time.perf_counter() - start)
            curve.append(float(score(carry[0], IMAGES)))
        curves.append(curve)
    return np.where(np.isfinite(curves), curves, np.inf), np.median(seconds) / CHUNK


def main(picture=None):
    best = {}
    for name, grid in GRIDS.items():
        runs = {label: train(settings, STEPS[name]) for label, settings in grid.items()}
        print(name, {label: f"{curves[:, -1].mean():.3g}" for label, (curves, _) in runs.items()}, flush=True)
        label = min(runs, key=lambda label: runs[label][0][:, -1].mean())
        best[name] = label, *runs[label]

    goal = best["SGD"][1][:, -1].mean()
    print(f"\nSGD's mean loss after {STEPS['SGD']} steps: {goal:.4f}")
    print(
        "| | Best setting | Final loss | Steps to SGD's loss, by seed | ms a step | Seconds to it |\n"
        + "|---" * 6
        + "|"
    )
    drawn = {}
    for name, (label, curves, seconds) in best.items():
        steps = CHUNK * np.arange(1, curves.shape[1] + 1)
        reached = [steps[np.argmax(curve <= goal)] if (curve <= goal).any() else np.inf for curve in curves]
        each = ", ".join(f"{count:.0f}" if count < np.inf else "never" for count in reached)
        final, until = curves[:, -1].mean(), np.median(reached) * seconds
        print(f"| {name} | {label} | {final:.4f} | {each} | {1e3 * seconds:.2f} | {until:.1f} |")
        drawn[name] = steps, curves.T, seconds
    if picture:
        draw(picture, drawn, goal, "SGD's final loss", ylabel="loss on all images", yscale="log")


if __name__ == "__main__":
    main(*sys.argv[1:])
