"""The benchmark's `loading` row: the host memory that it takes to load safetensors onto one device."""

import functools
import tempfile

import jax
import numpy as np
import safetensors.flax

import learners
from learners.jobs.job import Job
from scripts.memory import peak_rise
from scripts.workloads import filled, shapes, single

LIKE = {"params": shapes({f"layer_{index}": (2048, 2048) for index in range(16)})}


def with_load_variables(file):
    return learners.load_variables(file, LIKE)


def in_a_task(file):
    """As `learners train` starts, if the task's `init` loads the weights itself."""
    task = learners.Task(
        init=lambda key: with_load_variables(file), loss=lambda *_: 0.0, batch=lambda *_: None, batch_size=1
    )
    return Job(task, single({"name": "sgd", "learning_rate": 0.1}), None).create(0)


SIDES = {"ours": with_load_variables, "ours, in a task's init": in_a_task, "safetensors": safetensors.flax.load_file}


def prepared(name, file):
    jax.devices()  # starting the backend is no part of loading
    return functools.partial(SIDES[name], file)


def loading():
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(LIKE))
    print(f"\nLoading {size / 2**20:.0f} MiB in {len(LIKE['params'])} leaves: rise in host memory")
    with tempfile.TemporaryDirectory() as root:
        file = f"{root}/model.safetensors"
        learners.export_variables(file, filled(LIKE))
        for name in SIDES:
            rises = [peak_rise(prepared, name, file) / 2**20 for _ in range(3)]
            print(f"  {name:<24}{np.median(rises):.0f} MiB [{min(rises):.0f}, {max(rises):.0f}]")
