"""AdamW, Muon, NorMuon, SOAP and K-FAC on the `text` task: python -m scripts.race [PICTURE]

Only the optimizer of the blocks' kernels differs. Each gets the same number of rates, tried on one seed. The best is
then run on three. A run that decays its rate is best only at its end, so the steps that an optimizer needs are found
from whole runs of several lengths, and not read off one curve. Needs the `plot` extra.
"""

import functools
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

import learners
from learners.cli.tasks import text
from learners.jobs.job import Job
from scripts.curves import draw

SEEDS, STEPS = range(3), 800
"""AdamW's loss after so many steps is the goal."""
REST_RATE = 8e-3


def rate(name):
    shape = {"name": "warmup_cosine_decay_schedule", "init_value": 0, "peak_value": 1}
    return {"input": name, "times": shape | {"warmup_steps": "5%", "decay_steps": "100%"}}


def decaying(name, **arguments):
    return {"optimizer": {"name": name, "learning_rate": rate("rate"), "weight_decay": 0.1, **arguments}}


def doubling(first):
    return [first * 2**index for index in range(5)]


class Entrant(NamedTuple):
    learner: dict
    rates: list[float]
    lengths: tuple[int, ...] = (400, 480, 600)
    tuned_at: int = 400


MOMENTUM = {"optimizer": {"name": "sgd", "learning_rate": rate("rate"), "momentum": 0.9}}
ENTRANTS = {
    "AdamW": Entrant(decaying("adamw", b2=0.95), doubling(1e-3), (400, STEPS), tuned_at=STEPS),
    "Muon": Entrant(decaying("muon", consistent_rms=0.2), doubling(3e-3)),
    "NorMuon": Entrant(decaying("normuon", consistent_rms=0.2), doubling(3e-3)),
    "SOAP": Entrant(decaying("soap"), doubling(3e-3)),
    "K-FAC": Entrant(MOMENTUM | {"kfac": {"damping": 0.01, "kl_clip": None}}, doubling(2.5e-3), (400, STEPS)),
}


@functools.cache
def task():
    """Python's standard library is over 4 MB of text, and the longest run reads 0.8 MB."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    order = np.random.default_rng(0).permutation(len(sources))
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(b"".join(sources[index].read_bytes() for index in order))
        return text.task(file.name)


@functools.cache
def program(name, steps):
    own = ENTRANTS[name].learner
    layers = "blocks/.*/(kernel|bias)" if "kfac" in own else "blocks/.*/kernel"
    rest = {"name": "adamw", "learning_rate": rate("rest"), "b2": 0.95, "weight_decay": 0.1, "mask": {"ndim": 2}}
    config = {
        "total_steps": steps,
        "inputs": {"rate": 0, "rest": REST_RATE},
        "rules": [{"match": layers, "learner": "matrices"}, {"learner": "rest"}],
        "learners": {"matrices": own, "rest": {"optimizer": rest}},
        "clip_global_norm": 1,
    }
    job = Job(task(), learners.CompositeLearner(config), None)

    def step(variables, state, batch, rate):
        return job.learner.step(job.loss, variables, state, batch, inputs={"rate": rate})[:2]

    return job, jax.jit(step, donate_argnums=(0, 1))


def run(name, steps, rate, seed):
    """Yields the variables and the state before each step, and after the last."""
    job, step = program(name, steps)
    variables = job.create(seed)
    carry = variables, job.learner.init(variables)
    for index in range(steps):
        yield carry
        carry = jax.block_until_ready(step(*carry, job.batch(seed * STEPS + index), rate))
    yield carry


@functools.cache
def final_loss(name, steps, rate, seed):
    *_, (variables, _) = run(name, steps, rate, seed)
    loss = np.nan_to_num(program(name, steps)[0].evaluate(variables)["loss"], nan=np.inf)
    print(f"  {name}, {steps} steps, rate {rate:g}, seed {seed}: {loss:.4f}", flush=True)
    return loss


def costs():
    """The seconds of a step and the bytes of state. All take turns of two periods, since a machine's speed drifts."""
    runs = {name: run(name, each.tuned_at, each.rates[1], 0) for name, each in ENTRANTS.items()}
    sizes = {name: sum(array.nbytes for array in jax.tree.leaves(next(each)[1])) for name, each in runs.items()}
    seconds = {name: [] for name in runs}
    for _ in range(11):
        for name, each in runs.items():
            start = time.perf_counter()
            for _ in range(20):
                next(each)
            seconds[name].append((time.perf_counter() - start) / 20)
    return {name: (np.median(seconds[name][1:]), sizes[name]) for name in runs}  # the first turn compiles


def tuned(name):
    grid, steps = ENTRANTS[name].rates, ENTRANTS[name].tuned_at
    best = min(grid, key=lambda rate: final_loss(name, steps, rate, SEEDS[0]))
    if best in (grid[0], grid[-1]):
        print(f"The best rate of {name} lies at the edge of its grid.")
    return best


def main(picture=None):
    cost, rates, losses = costs(), {}, {}
    for name, entrant in ENTRANTS.items():
        rates[name] = tuned(name)
        losses[name] = np.array([[final_loss(name, n, rates[name], seed) for seed in SEEDS] for n in entrant.lengths])

    goal = losses["AdamW"].mean(1)[-1]
    print(
        "\n| | Rate | Mean loss (steps) | Steps to the goal | ms a step | Seconds to it | State |\n" + "|---" * 7 + "|"
    )
    drawn = {}
    for name, own in losses.items():
        steps, (seconds, size) = np.array(ENTRANTS[name].lengths), cost[name]
        # Between the two lengths around the goal, or NaN if it lies outside them all.
        needed = np.interp(-goal, -own.mean(1), steps, left=np.nan, right=np.nan)
        means = ", ".join(f"{loss:.3f} ({n})" for loss, n in zip(own.mean(1), steps, strict=True))
        print(
            f"| {name} | {rates[name]:g} | {means} | {needed:.0f} ({needed / STEPS:.0%}) | {1e3 * seconds:.1f} | "
            f"{needed * seconds:.1f} | {size / 1e6:.1f} MB |"
        )
        drawn[name] = steps, own, seconds
    if picture:
        labels = {"xlabel": "{} of the whole run", "ylabel": "held-out loss at its end"}
        draw(picture, drawn, goal, "AdamW's final loss", marker="o", **labels)


if __name__ == "__main__":
    main(*sys.argv[1:])
