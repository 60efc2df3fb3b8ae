"""The benchmark's rows for loading safetensors onto one device: its host memory, and its time for many tensors."""

import functools
import tempfile
import time

import jax
import numpy as np
import safetensors.flax
import safetensors.numpy

import learners
from learners.jobs.job import Job
from scripts.benchmarks.memory import peak_rise
from scripts.benchmarks.workloads import filled, shapes, single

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


def many_tensors():
    print("\nLoading layers of 250 experts, each a tensor of 8 x 4: seconds, the median of 3")
    for layers in (4, 12, 120):
        paths = [f"layers/{layer}/experts/{expert}/w" for layer in range(layers) for expert in range(250)]
        stacked = {"params": shapes({"layers/experts/w": (layers, 250, 8, 4)})}
        apart = {"params": shapes(dict.fromkeys(paths, (8, 4)))}
        with tempfile.TemporaryDirectory() as root:
            file = f"{root}/model.safetensors"
            safetensors.numpy.save_file({x.replace("/", "."): np.ones((8, 4), np.float32) for x in paths}, file)
            sides = {
                "into one stack": functools.partial(
                    learners.load_variables, file, stacked, stacks=[{"match": "layers"}]
                ),
                "into a leaf each": functools.partial(learners.load_variables, file, apart),
                "safetensors.flax": functools.partial(safetensors.flax.load_file, file),
            }
            print(f"  {len(paths):,} tensors:", {name: seconds_of(call) for name, call in sides.items()})


def seconds_of(call):
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready(call())
        seconds.append(time.perf_counter() - start)
    return round(float(np.median(seconds)), 2)
