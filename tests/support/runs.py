"""What the tests of `learners train` share."""

import dataclasses
import json
import signal
import socket

import numpy as np

import learners
from learners.training.speed import SPEED_METRICS
from scripts.tools import kill_and_resume

TINY = "--task scripts.tools.kill_and_resume:task"


def lines(workdir, name="metrics.jsonl"):
    found = map(json.loads, (workdir / name).read().splitlines())
    return [{key: value for key, value in line.items() if key not in SPEED_METRICS} for line in found]


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def faulty(data):
    """`data` lists steps whose batch is NaN, and `!N` sends SIGTERM before step N."""
    task, events = kill_and_resume.task(), data.split(",")

    def batch(step, rows):
        if f"!{step + 1}" in events:
            signal.raise_signal(signal.SIGTERM)
        return task.batch(step, rows) * np.float32(np.nan if str(step + 1) in events else 1)

    return dataclasses.replace(task, batch=batch)


def with_a_step_metric():
    task = kill_and_resume.task()
    return dataclasses.replace(task, loss=lambda *args: learners.Loss(task.loss(*args).value, metrics={"step": 1.0}))
