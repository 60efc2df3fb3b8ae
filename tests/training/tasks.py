"""Small tasks whose results can be worked out by hand. They use only what every release offers."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import learners

SPEED = ("step_seconds", "data_wait_seconds", "examples_per_second", "weight_per_second", "peak_memory_bytes")


class Stream:
    def __init__(self, batch_at, length=None):
        self.batch_at = batch_at
        self.length = length
        self.index = 0

    def __next__(self):
        if self.index == self.length:
            raise StopIteration
        self.index += 1
        return self.batch_at(self.index - 1)

    def get_state(self):
        return self.index

    def set_state(self, index):
        self.index = index


def task_of(loss, batch_at, batch_size, is_stream=False, length=None, **fields):
    if is_stream or length is not None:
        fields["stream"] = Stream(batch_at, length)
    else:
        fields["batch"] = lambda step, rows: batch_at(step)[rows]
    return learners.Task(init=lambda key: {"params": {"w": jnp.zeros(())}}, loss=loss, batch_size=batch_size, **fields)


def linear(gradient_at=lambda index: index + 1, weight_at=lambda index: 1, **fields):
    """Each batch holds its gradient and its weight. The loss's value is the gradient too."""

    def loss(variables, batch, key):
        gradient, weight = batch[0]
        w = variables["params"]["w"]
        value = gradient * (1 + w - jax.lax.stop_gradient(w))
        metrics = dict.fromkeys(("mean", "row_mean", "sum", "max", "min"), gradient)
        return learners.Loss(value, weight, metrics=metrics, reduce={name: name for name in metrics})

    return task_of(loss, lambda index: np.float32([[gradient_at(index), weight_at(index)]] * 2), 2, **fields)


def mean_of_rows(bad=range(0), shift=0.0, **fields):
    """It learns the mean of its rows, which is 0 but in the `bad` batches."""

    def batch_at(index):
        return np.float32(np.random.default_rng(index).normal(shift if index in bad else 0, size=(8, 16)))

    return task_of(lambda variables, x, key: jnp.mean((variables["params"]["w"] - x) ** 2), batch_at, 8, **fields)


def by_step():
    return mean_of_rows()


def streamed():
    return mean_of_rows(is_stream=True)


def with_nans():
    return mean_of_rows(range(45, 63), np.nan, is_stream=True)


def log(workdir, speed=False):
    lines = map(json.loads, Path(workdir, "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if speed or name not in SPEED} for line in lines]


def column(workdir, name):
    return [line.get(name) for line in log(workdir, speed=True)]


def recoveries(workdir):
    return [(line["diverged_at"], line["back_to"]) for line in log(workdir) if "recovery" in line]


def weight_of(result):
    return float(result.variables["params"]["w"])
