"""Kills `learners train` at random moments, and checks every resume: python -m scripts.tools.kill_and_resume [KILLS]

A run that is killed again and again must end with the checkpoint and the metrics of one that never was. Its frozen
weights are stored once. Half way it is rolled back and given another rate, and that command too is killed and repeated.
"""

import functools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import learners
from learners.training.speed import SPEED_METRICS

ROOT = Path(__file__).parents[2]
CONFIG = {
    "rules": [{"match": "body/kernel", "update": "none"}, {"learner": "all"}],
    "learners": {"all": {"optimizer": {"name": "adam", "learning_rate": 0.01}}},
    "averages": {"ema": {"decay": 0.9}},
}
FORK = 2
"""The step to roll back to."""


def task():
    """A regression small enough that most of the time goes to writing checkpoints, where a kill does most harm."""

    def init(key):
        kernels = {name: {"kernel": jax.random.normal(key, (8, 8)), "bias": jnp.zeros(8)} for name in ("body", "head")}
        return {"params": kernels, "batch_stats": {"mean": jnp.zeros(8)}}

    def loss(variables, x, key):
        out = x + 0.1 * jax.random.normal(key, x.shape)
        for layer in variables["params"].values():
            out = jnp.tanh(out @ layer["kernel"] + layer["bias"][None])
        mean = 0.9 * variables["batch_stats"]["mean"] + 0.1 * out.mean(0)
        return learners.Loss(jnp.mean((out - x) ** 2), state_updates={"batch_stats": {"mean": mean}})

    def batch(step, rows):
        return np.random.default_rng(step).standard_normal((8, 8), np.float32)[rows]

    def evaluate(variables, x):
        return {"loss": loss(variables, x, jax.random.key(0)).value}

    return learners.Task(
        init=init, loss=loss, batch_size=8, batch=batch, evaluate=evaluate, held_out=[batch(0, slice(8))]
    )


def start(workdir, steps, *options, config="default"):
    command = [sys.executable, "-m", "learners", "train", config, "--task", "scripts.tools.kill_and_resume:task"]
    command += ["--workdir", os.fspath(workdir), "--steps", str(steps), "--log-every", "1", *options]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, output
    assert "damaged" not in output, output
    return output


def logged(workdir):
    path = workdir / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def journal(workdir):
    """Its lines, less the figures that depend on the machine."""
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if name not in SPEED_METRICS} for line in lines]


def kill(run, workdir, steps, number, rng, during_rollback=False):
    done = logged(workdir)
    target = (FORK if done == steps else done) + rng.randint(2, 5)  # a whole record is about to be cut short

    def is_time():
        # The copy of the record is a rollback's first act, so the kill falls among its renames.
        return (
            (workdir / "metrics.rolled-back.jsonl").exists() if during_rollback else target <= logged(workdir) < steps
        )

    process = run("--save-every", "1", "--keep", "1")
    while process.poll() is None and not is_time():
        time.sleep(0.001)
    time.sleep(rng.uniform(0, 0.002 if during_rollback else 0.1))
    process.send_signal(number)
    finish(process, -number if number == signal.SIGKILL else 128 + number)
    left = sorted(path.name for path in (workdir / "checkpoints").iterdir() if not path.name.startswith("."))
    print(f"{number.name} after step {logged(workdir)}, leaving {left}", flush=True)


def contents(workdir, step):
    """The manifest holds a checksum of every array. Where the frozen ones lie depends on when the kills fell."""
    manifest = json.loads((workdir / f"checkpoints/{step}/manifest/metadata").read_text())
    return [{**array, "folder": bool(array["folder"])} for array in manifest["arrays"]], manifest["metrics"]


def check(root, signals, seed=0):
    rng, killed, whole, config = random.Random(seed), root / "killed", root / "whole", root / "config.json"
    config.write_text(json.dumps(CONFIG))
    before, after = signals[: len(signals) // 2], signals[len(signals) // 2 :]
    steps = 12 * (len(after) + 2)

    def command(workdir, steps, *options):
        return functools.partial(start, workdir, steps, "--frozen", "once", *options, config=str(config))

    for process in [command(workdir, FORK, "--keep-every", str(FORK))() for workdir in (killed, whole)]:
        finish(process)
    new_rate = "learners.all.optimizer.learning_rate=0.003"
    reference = command(whole, steps, new_rate)()
    for number in before:
        kill(command(killed, steps), killed, steps, number, rng)
    finish(command(killed, steps)())
    old_end = contents(killed, steps)

    rollback = command(killed, steps, new_rate, "--from-step", str(FORK))
    kill(rollback, killed, steps, after[0], rng, during_rollback=True)
    for number in after[1:]:
        kill(rollback, killed, steps, number, rng)
    assert "Resuming" in finish(rollback())
    finish(reference)

    assert journal(killed) == journal(whole)
    assert contents(killed, steps) == contents(whole, steps) != old_end
    assert contents(killed, f"{steps}.rolled-back") == old_end
    assert not list((killed / "checkpoints").glob("*.rolled-back.*")), "it was rolled back twice"
    assert len(list((killed / "checkpoints").glob("frozen-*"))) == 1
    like = jax.eval_shape(task().init, jax.random.key(0))
    ours, theirs = (jax.tree.leaves(learners.load_variables(run / "checkpoints", like)) for run in (killed, whole))
    assert all(np.array_equal(a, b) for a, b in zip(ours, theirs, strict=True))


if __name__ == "__main__":
    kills = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    with tempfile.TemporaryDirectory() as directory:
        check(Path(directory), [signal.SIGKILL] * kills)
    print(f"After {kills} kills and a rollback, the checkpoint and metrics.jsonl equal those of an unbroken run.")
