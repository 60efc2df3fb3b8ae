"""Measures how fast a run is, and how much memory it takes."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Self

import jax

from learners.jobs.job import Job
from learners.training.data import DataIterator

SPEED_METRICS = ("step_seconds", "data_wait_seconds", "examples_per_second", "weight_per_second", "peak_memory_bytes")


class SpeedMeter:
    """Measures the steps between one line of the log and the next, without the time that went into compiling."""

    def __init__(self, job: Job, data: DataIterator, weight_seen: float) -> None:
        self._job = job
        self._data = data
        self._thread = threading.get_ident()
        self._compiled_at = 0.0
        self._step_began_at = 0.0
        self._restart(weight_seen)

    def __enter__(self) -> Self:
        jax.monitoring.register_event_duration_secs_listener(self._on_event)
        self._restart(self._weight_before)
        return self

    def __exit__(self, *exception: object) -> None:
        jax.monitoring.unregister_event_duration_listener(self._on_event)

    def _restart(self, weight_seen: float) -> None:
        self._steps = 0
        self._weight_before = weight_seen
        self._data_seconds_before = self._data.seconds
        self._started_at = time.perf_counter()
        """Time that does not count is added to this."""

    def _on_event(self, event: str, duration_secs: float, **details: str | int) -> None:
        """Notes when this thread last finished tracing, lowering or compiling. JAX reports each as an event."""
        if "/compile/" in event and threading.get_ident() == self._thread:
            self._compiled_at = time.perf_counter()

    def begin_step(self) -> None:
        self._step_began_at = time.perf_counter()

    def end_step(self) -> None:
        """Counts a step that has been handed to the device. If it had to be compiled, that time is left out."""
        self._steps += 1
        if self._compiled_at > self._step_began_at:
            self._started_at += self._compiled_at - self._step_began_at

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves out the work within, such as a save or an evaluation."""
        seconds = time.perf_counter() - self._started_at
        data_seconds = self._data.seconds - self._data_seconds_before
        yield
        self._started_at = time.perf_counter() - seconds
        self._data_seconds_before = self._data.seconds - data_seconds

    def measure(self, weight_seen: float) -> dict[str, float]:
        """Returns the speed of the steps since the last call. The device must have finished them."""
        seconds = time.perf_counter() - self._started_at
        speed = {
            "step_seconds": seconds / self._steps,
            "data_wait_seconds": (self._data.seconds - self._data_seconds_before) / self._steps,
            "examples_per_second": self._steps * self._job.task.batch_size / seconds,
            "weight_per_second": (weight_seen - self._weight_before) / seconds,
        }
        self._restart(weight_seen)
        return speed | self._peak_memory()

    def _peak_memory(self) -> dict[str, float]:
        """Returns the peak memory of this host's fullest device as a metric. A CPU reports none."""
        device_stats = (device.memory_stats() or {} for device in self._job.local_devices)
        peaks = [stats["peak_bytes_in_use"] for stats in device_stats if "peak_bytes_in_use" in stats]
        return {"peak_memory_bytes": max(peaks)} if peaks else {}
