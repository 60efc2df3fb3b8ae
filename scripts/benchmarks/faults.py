"""Shows what `learners train --recover` does about bad data, and that it leaves clean runs alone.

python -m scripts.benchmarks.faults recover
python -m scripts.benchmarks.faults clean
"""

import contextlib
import dataclasses
import functools
import io
import itertools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import learners
from learners.cli import resolve
from learners.tasks import text

FIRST = 230
FAULTS = {
    "none": (0, None),
    "nan": (70, lambda windows, rng: (windows, np.nan)),
    "ascent": (25, lambda windows, rng: (windows, -1)),
    "zeros": (30, lambda windows, rng: (0 * windows, 1)),
    "noise": (50, lambda windows, rng: (rng.integers(256, size=windows.shape, dtype=np.int32), 1)),
}
"""How many batches are bad from `FIRST` on, and what they hold: bytes, and a factor on the loss."""
VARIANTS = {
    "plain": [],
    "spike": ["skip.spike=true"],
    "accumulate": ["accumulate=2"],
    "accumulate and spike": ["accumulate=2", "skip.spike=true"],
}
"""Overrides of the recipe `default`."""


def task(data):
    clean, (count, spoil) = text.task(), FAULTS[data]

    def batch(step, rows):
        windows, factor = clean.batch(step, slice(None)), 1
        if FIRST <= step < FIRST + count:
            windows, factor = spoil(windows, np.random.default_rng(step))
        return windows[rows], np.full(len(windows), factor, np.float32)[rows]

    def loss(model, batch):
        return text.loss(model, batch[0]).value * batch[1].mean()

    return dataclasses.replace(clean, batch=batch, loss=loss)


def journal(config, task, overrides=(), data=None, **options):
    learner = learners.CompositeLearner(learners.load_config(config, overrides))
    with tempfile.TemporaryDirectory() as workdir, contextlib.redirect_stdout(io.StringIO()):
        status = 0
        try:
            learners.train(resolve.task(task, data, None), learner, workdir, save_every=100, **options)
        except learners.DivergenceError:
            status = 1
        lines = list(map(json.loads, Path(workdir, "metrics.jsonl").read_text().splitlines()))
    return status, lines[-1].get("eval/live/loss"), [line for line in lines if "recovery" in line]


def recover():
    for name, overrides in VARIANTS.items():
        run = functools.partial(journal, "default", overrides=overrides, task="scripts.benchmarks.faults:task")
        _, clean_loss, decisions = run(data="none", recover=5)
        print(f"{name}, no fault: held-out loss {clean_loss:.3f}, {len(decisions)} recoveries", flush=True)
        limits = (5,) if overrides else (0, 5)
        for fault, limit in itertools.product(("nan", "ascent", "noise", "zeros"), limits):
            status, loss, decisions = run(data=fault, recover=limit)
            outcome = "stops" if status else f"held-out loss {loss:.3f} ({loss / clean_loss - 1:+.1%})"
            went = [f"{each['diverged_at']} to {each['back_to']}" for each in decisions]
            print(f"{name}, {fault}, --recover {limit}: {outcome}, went back from {went}", flush=True)


def clean():
    for name, config in (
        ("text", "default"),
        ("text-scanned", "fewer_steps"),
        ("digits", "kfac"),
        ("digits", "digits"),
    ):
        found = [journal(config, task=name, seed=seed, recover=1) for seed in range(10)]
        print(f"{name}, {config}: {sum(status or len(decisions) for status, _, decisions in found)} of 10", flush=True)


if __name__ == "__main__":
    commands = {"recover": recover, "clean": clean}
    commands.get("".join(sys.argv[1:]), lambda: sys.exit(__doc__))()
