"""Kills `learners train` at random moments, and checks every resume: python -m scripts.kill_and_resume [KILLS]

A run that is killed again and again must end with the checkpoint and the metrics of one that never was.
"""

import json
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

ROOT = Path(__file__).parents[1]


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


def start(workdir, steps, *options):
    command = [sys.executable, "-m", "learners", "train", "default", "--task", "scripts.kill_and_resume:task"]
    command += ["--workdir", str(workdir), "--steps", str(steps), "--log-every", "1", *options]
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


def check(root, signals, seed=0):
    rng, steps, killed, whole = random.Random(seed), 12 * (len(signals) + 1), root / "killed", root / "whole"
    reference = start(whole, steps)
    for number in signals:
        target = logged(killed) + rng.randint(2, 5)
        process = start(killed, steps, "--save-every", "1", "--keep", "1")
        while process.poll() is None and logged(killed) < target:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.1))
        process.send_signal(number)
        finish(process, -number if number == signal.SIGKILL else 128 + number)
        left = sorted(path.name for path in (killed / "checkpoints").iterdir())
        print(f"{number.name} after step {logged(killed)}, leaving {left}", flush=True)
    assert "Resuming" in finish(start(killed, steps))
    finish(reference)

    assert (killed / "metrics.jsonl").read_text() == (whole / "metrics.jsonl").read_text()
    ours, theirs = (json.loads((run / f"checkpoints/{steps}/manifest/metadata").read_text()) for run in (killed, whole))
    assert ours == theirs  # they hold a checksum of every array


if __name__ == "__main__":
    kills = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    with tempfile.TemporaryDirectory() as directory:
        check(Path(directory), [signal.SIGKILL] * kills)
    print(f"After {kills} kills, the checkpoint and metrics.jsonl equal those of an uninterrupted run.")
