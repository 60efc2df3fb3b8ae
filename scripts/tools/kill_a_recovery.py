"""Kills a run that recovers, and a branch that does, at random moments: python -m scripts.tools.kill_a_recovery [KILLS]

Each must end with the checkpoint and the metrics of one that was never killed.
"""

import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import learners
from scripts.tools.kill_and_resume import ROOT, journal

SGD = {"optimizer": {"name": "sgd", "learning_rate": 0.01}}
CONFIG = {"rules": [{"learner": "all"}], "learners": {"all": SGD}, "accumulate": 3}
STEP_SECONDS = 0.002


class Batches:
    """A stream with a leap just after step 120, where the branch starts, and with NaNs later on."""

    index = 0

    def __next__(self):
        time.sleep(STEP_SECONDS)
        self.index += 1
        shift = 5 if 124 < self.index <= 160 else np.nan if 250 < self.index <= 275 else 0
        return np.float32(np.random.default_rng(self.index).normal(shift, size=(8, 16)))

    def get_state(self):
        return self.index

    def set_state(self, index):
        self.index = index


def task():
    return learners.Task(
        init=lambda key: {"params": {"w": np.zeros((1, 1), np.float32)}},
        loss=lambda variables, x, key: ((variables["params"]["w"] - x) ** 2).mean(),
        batch_size=8,
        stream=Batches(),
    )


def start(workdir, *flags):
    command = [sys.executable, "-m", "learners", "train", workdir.parent / "config.json", "--workdir", workdir]
    command += [
        "--task",
        "scripts.tools.kill_a_recovery:task",
        "--save-every",
        "20",
        "--recover",
        "9",
        "--max-skips",
        "12",
    ]
    return subprocess.Popen([*command, *flags], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output


def kill(process, number, rng):
    """Waits for a start or for a decision to go back, and then for a little longer. Returns the exit status."""
    cue, longest_wait = rng.choice([("Diverged", 0.05), ("Diverged", 0.4), ("Resuming", 0.05), ("Resuming", 1)])
    seen = []
    for line in process.stdout:
        seen.append(line)
        if line.startswith(cue):
            break
    time.sleep(rng.uniform(0, longest_wait))
    process.send_signal(number)
    seen.append(process.communicate(timeout=300)[0])
    # Amid NaNs, a signal ends the run with status 1 and no save. A run may also have ended before the signal.
    assert process.returncode in (0, 1, 128 + number, -number), "".join(seen)
    assert "Traceback" not in "".join(seen) or "already at" in "".join(seen) or "Metrics and" in "".join(seen), seen
    return process.returncode


def outcome(workdir):
    """The log, and the last step's manifest with its checksums and its record of the run."""
    lines = journal(workdir)
    return lines, json.loads((workdir / f"checkpoints/{lines[-1]['step']}/manifest/metadata").read_text())


def check(root, signals, is_branch, seed=0):
    """Sends the signals in turn to a run. Returns how many of them came before its end."""
    (root / "config.json").write_text(json.dumps(CONFIG))
    flags = ["--steps", "120"]
    if is_branch:
        finish(start(root / "trunk", "--steps", "40"))
        flags = ["--branch-from", root / "trunk", "--cooldown", "80"]
    unbroken = start(root / "unbroken", *flags)
    rng = random.Random(seed)
    statuses = [kill(start(root / "killed", *flags), number, rng) for number in signals]
    finish(start(root / "killed", *flags))
    finish(unbroken)

    lines, manifest = outcome(root / "unbroken")
    assert sum("recovery" in line for line in lines) >= 2
    assert outcome(root / "killed") == (lines, manifest)
    return sum(status != 0 for status in statuses)


if __name__ == "__main__":
    wanted = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    for is_branch in (False, True):
        kills = seed = 0
        while kills < wanted:
            signals = random.Random(seed).choices([signal.SIGKILL, signal.SIGTERM, signal.SIGINT], k=4)
            with tempfile.TemporaryDirectory() as directory:
                kills += check(Path(directory), signals, is_branch, seed)
            seed += 1
        print(f"{seed} {'branches' if is_branch else 'runs'} were killed {kills} times, and ended as unbroken ones.")
