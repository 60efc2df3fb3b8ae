"""Keeps a stream's worker processes alive through SIGTERM, which schedulers send to a whole group.

Several hosts need further batches to stop at the same step. New workers cannot give those, since one that is killed
may leave a lock taken.
"""

import contextlib
import multiprocessing
import signal
from collections.abc import Iterator
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

import jax

from learners.training import signals

PATIENCE_SECONDS = 5


class Workers:
    """The processes that a stream starts while it is shielded."""

    def __init__(self, stream: object) -> None:
        self.processes: set[BaseProcess] = set()
        self._stream = stream
        # One host leaves an unknown stream alone: its workers may have started before, and a read may never return.
        self._is_shielded = type(stream).__module__.startswith("grain.") or jax.process_count() > 1

    @contextlib.contextmanager
    def shielding(self) -> Iterator[None]:
        """Blocks SIGTERM, so that threads and processes which start within inherit the block.

        This thread gets the signal only when the `with` block ends.
        """
        if not self._is_shielded:
            yield
            return
        resource_tracker.ensure_running()  # its start unblocks the signal again
        others = set(multiprocessing.active_children())
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            self.processes |= set(multiprocessing.active_children()) - others

    def end(self) -> None:
        """Closes the stream and ends its workers. At its exit, Python would send them SIGTERM and wait for ever."""
        if hasattr(self._stream, "close"):
            with contextlib.suppress(Exception), Alarm() as alarm:
                alarm.start()
                self._stream.close()
        for process in self.processes:
            process.kill()


class Alarm:
    """A timer that raises a TimeoutError, to end a wait for workers that have died despite their shield.

    The end of its `with` block stops it, and gives back any alarm that the program had set.
    """

    def __init__(self) -> None:
        self._previous: tuple[Any, int] | None = None

    def __enter__(self) -> "Alarm":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._previous:
            handler, seconds = self._previous
            signal.alarm(seconds)
            signal.signal(signal.SIGALRM, handler)

    def start(self) -> None:
        if self._previous is None and signals.is_main_thread():
            handler = signal.signal(signal.SIGALRM, _ring) or signal.SIG_DFL
            self._previous = handler, signal.alarm(PATIENCE_SECONDS)


def _ring(*_: object) -> NoReturn:
    raise TimeoutError(f"The task's stream has not answered in {PATIENCE_SECONDS} seconds.")
