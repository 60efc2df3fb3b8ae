"""Scores the spike detector on seeded series of gradient norms whose true spikes are known.

python -m scripts.benchmarks.spikes
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import learners

STEPS = 2000
SEEDS = 20


class Series(NamedTuple):
    norms: np.ndarray
    is_spike: np.ndarray
    """The batches that should be skipped."""
    is_hard: np.ndarray
    """The good batches that look most like spikes."""


def series(name: str, seed: int) -> Series:
    rng, step = np.random.default_rng(seed), np.arange(STEPS)
    norms = rng.lognormal(0, 0.5 if name == "heavy noise" else 0.1, STEPS)
    is_spike = (step >= 200) & (step % 100 == 0)
    is_hard = ~is_spike
    if name in ("sparse rewards", "rare rewards", "mixed tasks"):
        is_spike = np.zeros(STEPS, bool)
    if name == "sparse rewards":
        is_hard = (step >= 30) & (rng.random(STEPS) < 0.25)
        norms[is_hard] *= 1000
    elif name == "rare rewards":
        is_hard = rng.random(STEPS) < 0.03
        norms[~is_hard] = 0
    elif name == "mixed tasks":
        is_hard = step % 25 == 24
        norms[is_hard] *= 3
    elif name == "early outlier":
        norms[seed % 10] = 1000
    elif name == "falling start":
        norms *= 1 + 100 * np.exp(-step / 10)
    elif name == "slow rise":
        norms *= 1000 ** (step / STEPS)
    elif name == "lasting jump":
        norms[1020:] *= 30
    elif name == "bursts":
        is_spike = (step >= 200) & (step % 200 < 5)
        is_hard = ~is_spike
    norms[is_spike] *= 20
    return Series(norms.astype(np.float32), is_spike, is_hard)


NAMES = {
    "steady": "Noise of 10%",
    "heavy noise": "Noise of 50%",
    "bursts": "Five spikes in a row, every 200 steps",
    "early outlier": "One of the first ten norms is 1,000",
    "falling start": "The norm falls from 100 to 1",
    "slow rise": "The norm grows 1,000 times",
    "lasting jump": "The norm jumps 30 times, for good",
    "sparse rewards": "A quarter of the batches are 1,000 times larger",
    "rare rewards": "97% of the batches have no gradient",
    "mixed tasks": "Every 25th batch is 3 times larger",
}


@functools.cache
def _learner() -> learners.CompositeLearner:
    sgd = {"optimizer": {"name": "sgd", "learning_rate": 1}}
    return learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}, "skip": {"spike": True}})


@jax.jit
def skipped(norms: jax.Array) -> jax.Array:
    """Whether each step of a run with these gradient norms is skipped."""

    def step(carry: tuple, norm: jax.Array) -> tuple[tuple, jax.Array]:
        variables, state, metrics = _learner().update(*carry, {"w": norm})
        return (variables, state), metrics["skipped"] == 1

    variables = {"params": {"w": jnp.zeros(())}}
    return jax.lax.scan(step, (variables, _learner().init(variables)), norms)[1]


class Score(NamedTuple):
    caught: int
    spikes: int
    lost: int
    good: int


def score(name: str, seeds: int = SEEDS) -> Score:
    counts = np.zeros(4, int)
    for seed in range(seeds):
        norms, is_spike, is_hard = series(name, seed)
        is_skipped = np.asarray(skipped(norms))
        counts += [is_skipped[is_spike].sum(), is_spike.sum(), is_skipped[~is_spike].sum(), is_hard.sum()]
    return Score(*counts.tolist())


if __name__ == "__main__":
    print("| Series | Spikes caught | Good batches skipped |\n|---|---|---|")
    for name, title in NAMES.items():
        caught, spikes, lost, good = score(name)
        print(f"| {title} | {f'{caught} of {spikes}' if spikes else 'It has none'} | {lost:,} of {good:,} |")
