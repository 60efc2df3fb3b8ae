"""The benchmark's `many_steps` row: what a save, a resume and `inspect` cost in a directory that keeps thousands.

Beside the emulator it also counts requests:

    python -m scripts.tools.with_emulator python -m scripts.benchmarks.run many_steps
"""

import dataclasses
import functools
import os
import tempfile
import time
import urllib.request
import uuid

import numpy as np
import orbax.checkpoint as ocp

import learners
from learners.checkpoint.storage.store import MANIFEST, Store
from learners.cli.inspection import inspect
from scripts.benchmarks.workloads import single

VARIABLES = {"params": {"w": np.ones(1024, np.float32)}}


@functools.cache
def learner():
    return single({"name": "adam", "learning_rate": 1e-3})


def fill(directory, count):
    """Steps 1 to `count`. Only the last has arrays, since no other's are read."""
    with learners.Checkpointer(directory, learner()) as checkpointer:
        checkpointer.save(VARIABLES, learner().init(VARIABLES), step=count)
    store = Store(directory)
    manifest, names = store.manifest(count), ("_CHECKPOINT_METADATA", "commit_success.txt")
    marks = {name: store.files.read(f"{count}/{name}") or b"" for name in names}
    for step in range(1, count):
        for name, data in (marks | {MANIFEST: dataclasses.replace(manifest, step=step).to_json().encode()}).items():
            store.files.write(f"{step}/{name}", data)


def calls(directory, count, **options):
    """Each starts as a new process would, knowing nothing of the directory."""
    state, steps = learner().init(VARIABLES), iter(range(count + 1, 10**9))

    def save():
        with learners.Checkpointer(directory, learner(), **options) as checkpointer:
            checkpointer.save(VARIABLES, state, step=next(steps))

    def resume():
        checkpointer = learners.Checkpointer(directory, learner(), **options)
        return checkpointer.restore(VARIABLES, checkpointer.latest_step)

    return {"inspect": lambda: str(inspect(directory)), "resume": resume, "save": save}


def requests_of(call, directory):
    """Counts only those that name the directory, since other processes may use the same emulator."""
    name = directory.rpartition("/")[2]

    def so_far():
        with urllib.request.urlopen(f"{os.environ['STORAGE_EMULATOR_HOST']}/requests/{name}") as response:
            return int(response.read())

    before = so_far()
    call()
    return so_far() - before


def milliseconds_of(call):
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return round(1e3 * np.median(seconds[1:]))


def orbax_latest(directory):
    with ocp.CheckpointManager(directory) as manager:
        return manager.latest_step()


def many_steps():
    for count in (3, 2000):
        with tempfile.TemporaryDirectory() as root:
            fill(root, count)
            sides = {"Orbax's latest_step": functools.partial(orbax_latest, root)} | calls(root, count)
            print(f"\n{count} steps on a disk, ms:", {name: milliseconds_of(call) for name, call in sides.items()})
        if "LEARNERS_BUCKET" in os.environ:
            root = f"{os.environ['LEARNERS_BUCKET']}/{uuid.uuid4().hex}"
            fill(root, count)
            counts = {name: requests_of(call, root) for name, call in calls(root, count).items()}
            print("In the emulator, requests:", counts)
