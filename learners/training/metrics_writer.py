"""Sends a run's metrics to `metrics.jsonl`, TensorBoard and the task's `on_log`, and plots them at the end."""

import contextlib
import io
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from learners.checkpoint.storage import hosts
from learners.checkpoint.storage.filesystems import Files
from learners.core.gradients import skip_source
from learners.errors import MissingExtra, printable
from learners.training import metrics_file
from learners.training.console import say
from learners.training.metrics_file import Appender

if TYPE_CHECKING:
    from learners.training.tensorboard import EventFile

OnLog = Callable[[int, Mapping[str, float]], object]


class MetricsWriter:
    """Writes metrics on process 0. A full disk, or a tracker that is down, costs a warning and does not end the run."""

    def __init__(self, workdir: Files, tensorboard: bool, on_log: OnLog | None) -> None:
        self._workdir = workdir
        self._has_tensorboard = tensorboard
        self._on_log = on_log
        self._file: Appender | None = None
        self._events: EventFile | None = None
        self._rollbacks: list[int] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        has_written = self._file is not None
        self._close()
        if has_written:
            with contextlib.suppress(MissingExtra), self._writing("metrics.png"):
                self._draw()

    def open(self, step: int, has_saved: bool, rollback: Mapping[str, Any] | None) -> None:
        """Goes on from a step. It forgets what was logged after that, since those steps are about to be taken again."""
        hosts.on_process_0(lambda: self._open(step, has_saved, rollback))

    def _open(self, step: int, has_saved: bool, rollback: Mapping[str, Any] | None) -> None:
        self._close()
        if has_saved:
            metrics_file.mark_saved(self._workdir)
        else:
            metrics_file.mark_unsaved(self._workdir)
        metrics_file.cut(self._workdir, after=step)
        self._file = Appender(self._workdir)
        self._rollbacks = [rollback["step"]] if rollback else []
        if self._has_tensorboard:
            from learners.training.tensorboard import EventFile

            with self._writing("tensorboard"):
                self._events = EventFile(self._workdir.path("tensorboard"), first_step=step + 1)

    def write(self, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
        """Logs a step, and returns its line."""
        logged = skip_source.without_culprits(metrics)
        line = {"step": step} | logged
        if self._file is None:
            return line
        if metrics["skip_reason"]:
            say(f"Step {step} was skipped (reason: {skip_source.reason_of(metrics)}). {skip_source.sentence(metrics)}")
        # JSON has no NaN.
        self._file.add({name: value if math.isfinite(value) else None for name, value in line.items()})
        if self._events:
            with self._writing("tensorboard"):
                self._events.add(step, logged)
        if self._on_log:
            try:
                self._on_log(step, logged)
            except Exception as error:
                warnings.warn(printable(f"The task's `on_log` failed: {error!r}"), RuntimeWarning, stacklevel=1)
        return line

    def flush(self) -> None:
        if self._file:
            self._file.flush()

    def note_saved(self) -> None:
        if self._file:
            metrics_file.mark_saved(self._workdir)

    def _close(self) -> None:
        self.flush()
        self._file = None
        if self._events:
            with self._writing("tensorboard"):
                self._events.close()
        self._events = None

    def _draw(self) -> None:
        from learners.reports import plots

        lines = metrics_file.read(self._workdir)
        if lines:
            picture = io.BytesIO()
            plots.run(lines, picture, self._rollbacks)
            self._workdir.write("metrics.png", picture.getvalue())

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            warnings.warn(f"{self._workdir.path(name)} could not be written: {error}", RuntimeWarning, stacklevel=1)
