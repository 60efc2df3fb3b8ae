"""What the tests of `learners train` share."""

import json
import socket

from learners.training.speed import SPEED_METRICS

TINY = "--task scripts.tools.kill_and_resume:task"


def lines(workdir, name="metrics.jsonl"):
    found = map(json.loads, (workdir / name).read().splitlines())
    return [{key: value for key, value in line.items() if key not in SPEED_METRICS} for line in found]


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"
