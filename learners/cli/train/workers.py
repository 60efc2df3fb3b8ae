"""Keeps a stream's worker processes alive through SIGTERM, which schedulers send to a whole group.

Several hosts need further batches to stop at the same step. New workers cannot give those, since one that is killed
may leave a lock taken.
"""

import contextlib
import multiprocessing
import signal
from collections.abc import Iterator
from multiprocessing import resource_tracker
from typing import NoReturn

import jax

PATIENCE_SECONDS = 5


@contextlib.contextmanager
def shielding(stream: object) -> Iterator[None]:
    """Threads and processes that start within inherit the blocked signal. This thread sees it only afterwards.

    So one host leaves an unknown stream alone: its workers may have started before, and a read may never return.
    """
    if jax.process_count() == 1 and not type(stream).__module__.startswith("grain."):
        yield
        return
    resource_tracker.ensure_running()  # its start unblocks the signal again
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def ending_them(stream: object) -> Iterator[None]:
    """At its exit, Python would send them that signal and wait."""
    if stream is None:
        yield
        return
    others = set(multiprocessing.active_children())
    try:
        yield
    finally:
        if hasattr(stream, "close") and set(multiprocessing.active_children()) - others:
            with contextlib.suppress(Exception):
                start_alarm()
                stream.close()
            signal.alarm(0)
        for child in set(multiprocessing.active_children()) - others:
            child.kill()


def start_alarm() -> None:
    """Ends a wait for workers that have died all the same, with a TimeoutError."""

    def ring(*_: object) -> NoReturn:
        raise TimeoutError(f"The task's stream has not answered in {PATIENCE_SECONDS} seconds.")

    signal.signal(signal.SIGALRM, ring)
    signal.alarm(PATIENCE_SECONDS)
