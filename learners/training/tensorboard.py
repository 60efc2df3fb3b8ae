"""Writes TensorBoard's event files. Importing this module needs the `tensorboard` extra."""

import time
from collections.abc import Mapping

from learners.errors import missing_extra

try:
    from tensorboardX import summary
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.record_writer import directory_check
except ImportError:
    raise missing_extra("--tensorboard", "tensorboard") from None

_FLUSH_SECONDS = 120


class EventFile:
    """Writes in the caller's thread. The thread of a `SummaryWriter` dies on a full disk, and its caller then hangs."""

    def __init__(self, folder: str, first_step: int) -> None:
        """Starts a new file, which tells TensorBoard to drop what earlier files hold from `first_step` on."""
        directory_check(folder)
        self._writer = EventsWriter(f"{folder}/events")
        self._writer.write_event(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))
        self._next_flush = 0.0

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        event = Event(step=step, wall_time=time.time())
        for name, value in metrics.items():
            event.summary.MergeFrom(summary.scalar(name, value))
        self._writer.write_event(event)
        if time.monotonic() >= self._next_flush:
            self._next_flush = time.monotonic() + _FLUSH_SECONDS
            self._writer.flush()

    def close(self) -> None:
        self._writer.close()
