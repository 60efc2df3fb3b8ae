"""Reads `metrics.jsonl`, adds to it, and cuts it short when a run goes back."""

import contextlib
import io
import json
import time
import warnings
from collections.abc import Iterable
from typing import Any

from learners.checkpoint.storage.filesystems import Disk, Files, unused_name
from learners.errors import CheckpointError, failing_as

Line = dict[str, Any]

NAME = "metrics.jsonl"
_UNSAVED = "no-checkpoint-yet"
"""A marker file. It tells a run that was killed before its first save from a run whose checkpoints have gone."""
_UPLOAD_SECONDS = 10


def read(workdir: Files) -> list[Line]:
    lines = []
    for text in (workdir.read(NAME) or b"").splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):  # a kill may have cut a line short
            line = json.loads(text)
            if isinstance(line["step"], int):
                lines.append(line)
    return lines


def last_line(workdir: Files) -> Line:
    lines = read(workdir)
    return lines[-1] if lines else {}


def _encode(lines: Iterable[Line]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def _write(workdir: Files, name: str, content: bytes) -> None:
    with failing_as(f"{workdir.path(name)} cannot be written"):
        workdir.write(name, content)


def mark_unsaved(workdir: Files) -> None:
    _write(workdir, _UNSAVED, b"Until this run has saved, it may be started again from its beginning.\n")


def mark_saved(workdir: Files) -> None:
    workdir.delete(_UNSAVED)


def check_not_orphaned(workdir: Files) -> None:
    """Refuses a workdir whose checkpoints have gone, before a new run empties its metrics."""
    if workdir.read(_UNSAVED) is None and (lines := read(workdir)):
        raise CheckpointError(
            f"{workdir.path(NAME)} records a run up to step {lines[-1]['step']}, but {workdir.path('checkpoints')} "
            f"holds no step. Put the checkpoints back. To start anew, delete {NAME} or choose another --workdir."
        )


def set_aside(workdir: Files, after: int) -> None:
    """Keeps a copy of the file, if a rollback to this step is about to cut it short."""
    lines = read(workdir)
    if any(line["step"] > after for line in lines):
        _write(workdir, unused_name(workdir, "metrics.rolled-back", ".jsonl"), _encode(lines))


def cut(workdir: Files, after: int) -> None:
    """Drops the lines after a step."""
    _write(workdir, NAME, _encode(line for line in read(workdir) if line["step"] <= after))


def note_recovery(workdir: Files, decision: Line) -> None:
    """Cuts the file back for a recovery and adds its line: once, however often the run starts before its next save."""
    lines = read(workdir)
    if decision in lines:
        return
    step = decision["step"]
    set_aside(workdir, after=step)
    kept = [line for line in lines if line["step"] <= step]
    earlier_recoveries = [line | {"step": step} for line in lines if "recovery" in line and line["step"] > step]
    _write(workdir, NAME, _encode([*kept, *earlier_recoveries, decision]))


class Appender:
    """Adds lines to the file. Those that cannot be written now, as on a full disk, wait for the next attempt."""

    def __init__(self, workdir: Files) -> None:
        self._workdir = workdir
        self._unsent = bytearray()
        self._file: io.FileIO | None = None
        self._uploaded = b""
        if not isinstance(workdir, Disk):
            self._uploaded = workdir.read(NAME) or b""
        self._next_attempt = 0.0

    def add(self, line: Line) -> None:
        self._unsent += _encode([line])
        if time.monotonic() >= self._next_attempt:
            self._send()

    def flush(self) -> None:
        """Stores all lines. Call it before a save, or a resumed run would lack those before its checkpoint."""
        self._send()
        file = self._file
        self._file = None
        if file:
            with contextlib.suppress(OSError):
                file.close()  # a network file system may hold the lines back until then

    def _send(self) -> None:
        if not self._unsent:
            return
        try:
            if isinstance(self._workdir, Disk):
                self._append()
            else:
                self._upload()
        except OSError as error:
            self._next_attempt = time.monotonic() + _UPLOAD_SECONDS
            warnings.warn(f"{self._workdir.path(NAME)} is not up to date: {error}", RuntimeWarning, stacklevel=1)

    def _append(self) -> None:
        self._file = self._file or io.FileIO(self._workdir.path(NAME), "ab")
        while self._unsent:  # a disk that fills up takes only a part
            written = self._file.write(self._unsent)
            del self._unsent[:written]

    def _upload(self) -> None:
        """Writes the whole file anew, since an object in a bucket cannot be appended to."""
        start = time.monotonic()
        self._workdir.write(NAME, self._uploaded + self._unsent)
        self._uploaded += self._unsent
        self._unsent = bytearray()
        # However long the file grows, these uploads take at most a hundredth of the run's time.
        seconds = time.monotonic() - start
        self._next_attempt = time.monotonic() + max(_UPLOAD_SECONDS, 100 * seconds)
