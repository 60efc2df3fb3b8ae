"""What a run tells as it goes: metrics.jsonl, TensorBoard events, a picture, the task's callback and each skip."""

import collections
import contextlib
import io
import json
import math
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from learners.checkpoint.storage.files import Disk, Files, unused_name
from learners.cli.sources import say
from learners.errors import CheckpointError, MissingExtra, missing_extra
from learners.gradients import blame
from learners.jobs.job import Task
from learners.state import SkipReason
from learners.update.metrics import Metrics

Entry = dict[str, Any]

_NAME = "metrics.jsonl"
_UNSAVED = "no-checkpoint-yet"
"""Tells a run that was killed before its first save from one whose checkpoints have gone."""
_UPLOAD_SECONDS = 10


def read(workdir: Files) -> list[Entry]:
    lines = []
    for text in (workdir.read(_NAME) or b"").splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):  # a kill may have cut a line short
            line = json.loads(text)
            lines += [line] if isinstance(line["step"], int) else []
    return lines


def check_not_orphaned(workdir: Files) -> None:
    """For a workdir without checkpoints, before a new run empties its record."""
    if workdir.read(_UNSAVED) is None and (lines := read(workdir)):
        raise CheckpointError(
            f"{workdir.path(_NAME)} records a run up to step {lines[-1]['step']}, but {workdir.path('checkpoints')} "
            f"holds no step. Put the checkpoints back. To start anew, delete {_NAME} or choose another --workdir."
        )


def set_aside(workdir: Files, after: int) -> None:
    """Keeps a copy of the record that a rollback is about to cut short."""
    lines = read(workdir)
    if any(line["step"] > after for line in lines):
        workdir.write(unused_name(workdir, "metrics.rolled-back", ".jsonl"), _encoded(lines))


def cut(workdir: Files, after: int, decision: Mapping[str, Any] | None = None) -> None:
    """A recovery adds its line, and moves back those of earlier ones that it would cut."""
    lines = read(workdir)
    moved = [line | {"step": after} for line in lines if "recovery" in line and line["step"] > after]
    kept = [line for line in lines if line["step"] <= after]
    workdir.write(_NAME, _encoded([*kept, *moved, dict(decision)] if decision else kept))


def note_recovery(workdir: Files, decision: Mapping[str, Any]) -> None:
    """Once, however often the run is started before its next save."""
    if dict(decision) not in read(workdir):
        set_aside(workdir, after=decision["step"])
        cut(workdir, decision["step"], decision)


class Journal:
    """Forgets what was logged after `resumed_at`, since those steps are about to be taken again."""

    def __init__(self, workdir: Files, resumed_at: int, tensorboard: bool, rollbacks: Sequence[int] = ()) -> None:
        self._workdir, self._rollbacks = workdir, rollbacks
        self._events: Any = _event_writer(workdir, resumed_at) if tensorboard else None
        self.lines = [line for line in read(workdir) if line["step"] <= resumed_at]
        self._content = bytearray(_encoded(self.lines))
        self._unsent, self._next_upload = False, 0.0
        if resumed_at:
            self.note_saved()
        else:
            workdir.write(_UNSAVED, b"Until this run has saved, it may be started again from its beginning.\n")
        workdir.write(_NAME, bytes(self._content))

    def note_saved(self) -> None:
        self._workdir.delete(_UNSAVED)

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        finite = {name: x if math.isfinite(x) else None for name, x in metrics.items()}  # JSON has no NaN
        line = {"step": step} | finite
        self.lines.append(line)
        if isinstance(self._workdir, Disk):
            with open(self._workdir.path(_NAME), "ab") as file:
                file.write(_encoded([line]))
        else:  # an object in a bucket can only be replaced
            self._content += _encoded([line])
            self._unsent = True
            if time.monotonic() >= self._next_upload:
                self.flush()
        for name, value in metrics.items() if self._events else ():
            self._events.add_scalar(name, value, step)

    def flush(self) -> None:
        """Call it before a save, or a resumed run would lack the lines before its checkpoint."""
        if not self._unsent:
            return
        start = time.monotonic()
        try:
            self._workdir.write(_NAME, bytes(self._content))
            self._unsent = False
        except OSError as error:
            warnings.warn(f"{self._workdir.path(_NAME)} is not up to date: {error}", RuntimeWarning, stacklevel=1)
        # However long the file grows, these uploads take at most a hundredth of the run's time.
        self._next_upload = time.monotonic() + max(_UPLOAD_SECONDS, 100 * (time.monotonic() - start))

    def close(self) -> None:
        self.flush()
        if self._events:
            self._events.close()
        with contextlib.suppress(MissingExtra):
            from learners.reports import plots

            if self.lines:
                picture = io.BytesIO()
                plots.run(self.lines, picture, self._rollbacks)
                self._workdir.write("metrics.png", picture.getvalue())


def _encoded(lines: Iterable[Entry]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def _event_writer(workdir: Files, resumed_at: int) -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise missing_extra("--tensorboard", "tensorboard") from None
    return SummaryWriter(workdir.path("tensorboard"), purge_step=resumed_at + 1)


def on_host(metrics: Metrics) -> dict[str, float]:
    return {name: value.item() for name, value in jax.device_get(metrics).items()}


def without_culprits(metrics: Mapping[str, float]) -> dict[str, float]:
    """Their codes mean nothing to a reader."""
    return {name: value for name, value in metrics.items() if name not in blame.METRICS}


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
            say(f"Step {step} was skipped (reason: {reason_of(metrics)}). {blame.sentence(metrics)}")
        metrics = without_culprits(metrics)
        self._journal.write(step, metrics)
        try:
            if self._task.on_log:
                self._task.on_log(step, dict(metrics))
        except Exception as error:  # a tracker that is down must not end the run
            warnings.warn(f"The task's `on_log` failed: {error!r}", RuntimeWarning, stacklevel=1)
