"""What a run tells as it goes: the journal's lines, the task's callback, and each skipped step."""

import collections
import time
import warnings
from collections.abc import Mapping

import jax

from learners.cli.train.journal import Journal
from learners.cli.train.options import say
from learners.core.reasons import SkipReason
from learners.core.updating.metrics import Metrics
from learners.jobs.task import Task


def on_host(metrics: Metrics) -> dict[str, float]:
    return {name: value.item() for name, value in jax.device_get(metrics).items()}


def reason_of(metrics: Mapping[str, float]) -> str:
    return SkipReason(int(metrics["skip_reason"])).name.lower().replace("_", " ")


class Progress:
    """Only process 0 has a journal, and the others tell nothing."""

    def __init__(self, task: Task, journal: Journal | None, step: int) -> None:
        self._task, self._journal = task, journal
        self._under_way: collections.deque[tuple[int, Metrics]] = collections.deque()
        self._since = step, time.perf_counter()

    def unlogged(self, step: int, metrics: Metrics) -> None:
        """For a step that the loop does not wait for. It is looked at once the device is done with it."""
        if self._journal:
            metrics["skip_reason"].copy_to_host_async()
            self._under_way.append((step, metrics))
            self.catch_up(wait=False)

    def catch_up(self, wait: bool = True) -> None:
        while self._under_way and (wait or self._under_way[0][1]["skip_reason"].is_ready()):
            step, metrics = self._under_way.popleft()
            if metrics["skip_reason"].item():
                self._write(step, on_host(metrics))

    def log(self, step: int, metrics: Mapping[str, float], finished_at: float) -> None:
        first, start = self._since
        speed = (step - first) * self._task.batch_size / (finished_at - start)
        self._write(step, {**metrics, "examples_per_second": speed})
        self._since = step, time.perf_counter()  # so that an evaluation is not counted

    def _write(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._journal is None:
            return
        if metrics["skip_reason"]:
            say(f"Step {step} was skipped (reason: {reason_of(metrics)}).")
        self._journal.write(step, metrics)
        try:
            if self._task.on_log:
                self._task.on_log(step, dict(metrics))
        except Exception as error:  # a tracker that is down must not end the run
            warnings.warn(f"The task's `on_log` failed: {error!r}", RuntimeWarning, stacklevel=1)
