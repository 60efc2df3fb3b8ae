"""A run's record: metrics.jsonl, TensorBoard events and a picture."""

import contextlib
import io
import json
import math
import time
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from learners.checkpoint.storage.files import Disk, Files
from learners.errors import MissingExtra, missing_extra

Entry = dict[str, Any]

_NAME = "metrics.jsonl"
_UPLOAD_SECONDS = 10


def read(workdir: Files) -> list[Entry]:
    lines = []
    for text in (workdir.read(_NAME) or b"").splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):  # a kill may have cut a line short
            line = json.loads(text)
            lines += [line] if isinstance(line["step"], int) else []
    return lines


def set_aside(workdir: Files, after: int) -> None:
    """Keeps a copy of the record that a rollback is about to cut short."""
    lines = read(workdir)
    if any(line["step"] > after for line in lines):
        workdir.write(workdir.unused_name("metrics.rolled-back", ".jsonl"), _encoded(lines))


def cut(workdir: Files, after: int) -> None:
    workdir.write(_NAME, _encoded(line for line in read(workdir) if line["step"] <= after))


class Journal:
    """Forgets what was logged after `resumed_at`, since those steps are about to be taken again."""

    def __init__(self, workdir: Files, resumed_at: int, tensorboard: bool) -> None:
        self._workdir = workdir
        self._events: Any = _event_writer(workdir, resumed_at) if tensorboard else None
        self.lines = [line for line in read(workdir) if line["step"] <= resumed_at]
        self._content = bytearray(_encoded(self.lines))
        self._unsent, self._next_upload = False, 0.0
        workdir.write(_NAME, bytes(self._content))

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
                plots.run(self.lines, picture)
                self._workdir.write("metrics.png", picture.getvalue())


def _encoded(lines: Iterable[Entry]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def _event_writer(workdir: Files, resumed_at: int) -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise missing_extra("--tensorboard", "tensorboard") from None
    return SummaryWriter(workdir.path("tensorboard"), purge_step=resumed_at + 1)
