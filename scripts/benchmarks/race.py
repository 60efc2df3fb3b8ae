"""Muon against AdamW on the `text` task, both tuned alike.

    python -m scripts.benchmarks.race tune AdamW      # prints the settings for TUNED
    python -m scripts.benchmarks.race report [PICTURE]
    python -m scripts.benchmarks.race larger

A run that decays its rate is best only at its end. So the steps that an optimizer needs are found from whole runs of
several lengths, and not read off one curve. The picture needs the `plot` extra.
"""

import dataclasses
import functools
import itertools
import os
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads spin while they wait, on the cores that XLA needs

import jax
import numpy as np
from flax import nnx

import learners
from learners.jobs.job import Job
from learners.tasks import text

TRIALS, TUNING_SEED, SEEDS = 40, 0, (1, 2, 3)
STEPS = {"AdamW": 800, "Muon": 360, "Muon in bfloat16": 360}
"""The length at which each is tuned. AdamW's loss there is the goal."""
LENGTHS = {"AdamW": (400, 800), "Muon": (360, 420, 480), "Muon in bfloat16": (360, 420, 480)}
SMALL, LARGE = (96, 2), (192, 4)
"""The width and the depth."""


class Settings(NamedTuple):
    """`rate`, `momentum` and `optimizer` are those of the blocks' kernels. The rest always has AdamW."""

    optimizer: str
    rate: float
    rest_rate: float = 0.008
    decay: int = 50
    """The last percent of the run, in which the rates fall to 0 on a line."""
    warmup: int = 5
    momentum: float = 0.9
    rest_momentum: float = 0.9
    b2: float = 0.95
    outer_momentum: float = 0
    ns_dtype: str | None = None


RATES, MOMENTA = (
    [1e-3, 2e-3, 3e-3, 4e-3, 6e-3, 8e-3, 0.012, 0.016, 0.024, 0.032, 0.048],
    [0.3, 0.5, 0.7, 0.8, 0.9, 0.95],
)
LADDERS = {
    "momentum": MOMENTA,
    "rest_rate": RATES,
    "rate": RATES,
    "rest_momentum": MOMENTA,
    "warmup": [1, 2, 5, 10, 20, 30],
    "decay": [20, 35, 50, 70],
    "outer_momentum": [0, 0.5, 0.7],
    "b2": [0.8, 0.9, 0.95, 0.99, 0.999],
}
VARIANTS = {"AdamW": ["adamw", "nadamw"], "Muon": ["muon", "normuon"]}
FIRST = {"AdamW": Settings("adamw", 0.004), "Muon": Settings("muon", 0.012)}
TUNED = {
    "AdamW": Settings("adamw", 0.003, 0.006, decay=35, momentum=0.5, rest_momentum=0.95, outer_momentum=0.5),
    "Muon": Settings("muon", 0.024, 0.012, momentum=0.7, rest_momentum=0.8),
}
TUNED["Muon in bfloat16"] = TUNED["Muon"]._replace(ns_dtype="bfloat16")  # not tuned again, so only the type differs


def config(settings, steps):
    def learner(rate, **optimizer):
        phases = {"warmup_steps": f"{settings.warmup}%", "decay_steps": f"{settings.decay}%"}
        schedule = {"name": "wsd", "peak_value": rate, "stable_steps": f"{100 - settings.warmup - settings.decay}%"}
        own = {"optimizer": {"learning_rate": schedule | phases, "weight_decay": 0.1, **optimizer}}
        outer = {"period": 10, "step_size": 0.7, "momentum": settings.outer_momentum}
        return own | ({"lookahead": outer} if settings.outer_momentum else {})

    adam, muon = {"b1": settings.momentum, "b2": settings.b2}, {"beta": settings.momentum, "consistent_rms": 0.2}
    if settings.ns_dtype:
        muon["ns_dtype"] = settings.ns_dtype
    return {
        "total_steps": steps,
        "stacks": [{"match": "blocks", "optional": True}],
        "rules": [{"match": "blocks/.*/kernel", "learner": "matrices"}, {"learner": "rest"}],
        "learners": {
            "matrices": learner(
                settings.rate, name=settings.optimizer, **muon if "muon" in settings.optimizer else adam
            ),
            "rest": learner(
                settings.rest_rate, name="adamw", b1=settings.rest_momentum, b2=settings.b2, mask={"ndim": 2}
            ),
        },
        "clip_global_norm": 1,
    }


@functools.cache
def task(size):
    """Python's standard library is over 4 MB of text, and the longest run reads 0.8 MB."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    order = np.random.default_rng(0).permutation(len(sources))
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(b"".join(sources[index].read_bytes() for index in order))
        return dataclasses.replace(text.task(file.name), init=lambda key: text.Transformer(nnx.Rngs(key), *size))


@functools.lru_cache(maxsize=2)
def program(settings, steps, size):
    job = Job(task(size), learners.CompositeLearner(config(settings, steps)), None)
    return job, jax.jit(lambda *arguments: job.learner.step(job.loss, *arguments)[:2], donate_argnums=(0, 1))


def run(settings, steps, seed, size):
    """Yields the variables after each step."""
    job, step = program(settings, steps, size)
    variables = job.create(seed)
    state = job.learner.init(variables)
    for index in range(steps):
        variables, state = jax.block_until_ready(step(variables, state, job.batch(seed * STEPS["AdamW"] + index)))
        yield variables


@functools.cache
def final_loss(settings, steps, seed, size=SMALL):
    *_, variables = run(settings, steps, seed, size)
    loss = np.nan_to_num(program(settings, steps, size)[0].evaluate(variables)["loss"], nan=np.inf)
    print(f"  {loss:.4f}: {steps} steps, seed {seed}, {tuple(settings)}", flush=True)
    return loss


def seconds_of_a_step(size):
    """They take turns of two lookahead periods, since a machine's speed drifts."""
    runs = {name: run(settings, STEPS[name], 0, size) for name, settings in TUNED.items()}
    seconds = {name: [] for name in runs}
    for _, (name, each) in itertools.product(range(16), runs.items()):
        start = time.perf_counter()
        for _ in range(20):
            next(each)
        seconds[name].append((time.perf_counter() - start) / 20)
    return {name: np.median(own[1:]) for name, own in seconds.items()}  # the first turn compiles


def tune(name):
    """One setting after another moves along its ladder for as long as that helps, until the trials are spent."""
    best, ladders = FIRST[name], LADDERS | {"optimizer": VARIANTS[name]}
    losses = {best: final_loss(best, STEPS[name], TUNING_SEED)}
    for _, (key, ladder), direction in itertools.product(range(TRIALS), ladders.items(), (1, -1)):
        while 0 <= (rung := ladder.index(getattr(best, key)) + direction) < len(ladder) and len(losses) < TRIALS:
            other = best._replace(**{key: ladder[rung]})
            losses[other] = final_loss(other, STEPS[name], TUNING_SEED)
            if losses[other] >= losses[best]:
                break
            best = other
    print(f"{name}, after {len(losses)} trials: {losses[best]:.4f} with {best}")


def table(losses, size):
    """`losses` has for each optimizer a row for each of its lengths, and a column for each seed."""
    goal, seconds = np.mean(losses["AdamW"][STEPS["AdamW"]]), seconds_of_a_step(size)
    print("\n| | Mean loss (steps) | Steps to the goal | ms a step | Seconds to it |\n" + "|---" * 5 + "|")
    for name, own in losses.items():
        means = {steps: np.mean(each) for steps, each in own.items()}
        # Between the two lengths around the goal, or NaN if it lies outside them all.
        needed = np.interp(-goal, [-x for x in means.values()], list(means), left=np.nan, right=np.nan)
        share, listed = needed / STEPS["AdamW"], ", ".join(f"{loss:.3f} ({steps})" for steps, loss in means.items())
        print(
            f"| {name} | {listed} | {needed:.0f} ({share:.0%}) | {1e3 * seconds[name]:.1f} | "
            f"{needed * seconds[name]:.1f} ({share * seconds[name] / seconds['AdamW']:.0%}) |"
        )
    return goal, seconds


def report(picture=None):
    losses = {x: {n: [final_loss(TUNED[x], n, seed) for seed in SEEDS] for n in LENGTHS[x]} for x in TUNED}
    goal, seconds = table(losses, SMALL)
    if picture:
        from scripts.benchmarks.curves import draw

        curves = {x: (np.array([*own]), np.array([*own.values()]), seconds[x]) for x, own in losses.items()}
        labels = {"xlabel": "{} of the whole run", "ylabel": "held-out loss at its end"}
        draw(picture, curves, goal, "AdamW's final loss", marker="o", **labels)


def larger():
    """On one seed. Each gets three trials, since a wider model needs lower rates."""
    losses = {}
    for name, tuned in TUNED.items():
        tried = [tuned._replace(rate=tuned.rate / x, rest_rate=tuned.rest_rate / x) for x in (1, 2, 4)]
        best = min(tried, key=lambda settings: final_loss(settings, STEPS[name], SEEDS[0], LARGE))
        lengths = (STEPS[name],) if name == "AdamW" else (300, 360, 420)
        losses[name] = {steps: [final_loss(best, steps, SEEDS[0], LARGE)] for steps in lengths}
    table(losses, LARGE)


if __name__ == "__main__":
    commands = {command.__name__: command for command in (tune, report, larger)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
