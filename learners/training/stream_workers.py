"""Keeps a stream's worker processes alive through SIGTERM, which schedulers send to a whole group.

Several hosts need further batches to stop at the same step. New workers cannot give those, since one that is killed
may leave a lock taken.
"""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from typing import NoReturn

import jax

from learners.training import signals

PATIENCE_SECONDS = 5


def shielding(stream: object) -> contextlib.AbstractContextManager[None]:
    """Threads and processes that start within inherit a blocked SIGTERM. This thread sees it only afterwards.

    So one host leaves an unknown stream alone: its workers may have started before, and a read may never return.
    """
    is_shielded = type(stream).__module__.startswith("grain.") or jax.process_count() > 1
    return _blocking_sigterm() if is_shielded else contextlib.nullcontext()


@contextlib.contextmanager
def _blocking_sigterm() -> Iterator[None]:
    resource_tracker.ensure_running()  # its start unblocks the signal again
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def ending_workers(stream: object) -> Iterator[None]:
    """Ends the workers that start within. At its exit, Python would send them SIGTERM and wait for ever."""
    others = set(multiprocessing.active_children())
    try:
        yield
    finally:
        if hasattr(stream, "close") and set(multiprocessing.active_children()) - others:
            attempt(stream.close)
        for child in set(multiprocessing.active_children()) - others:
            child.kill()


def attempt(clean_up: Callable[[], None]) -> None:
    """Gives a stream a few seconds to clean up. If it fails, that must not hide how the run has ended."""
    with contextlib.suppress(Exception):
        start_alarm()
        clean_up()
    stop_alarm()


def start_alarm() -> None:
    """Ends a wait for workers that have died all the same, with a TimeoutError."""

    def ring(*_: object) -> NoReturn:
        raise TimeoutError(f"The task's stream has not answered in {PATIENCE_SECONDS} seconds.")

    if signals.is_main_thread():
        signal.signal(signal.SIGALRM, ring)
        signal.alarm(PATIENCE_SECONDS)


def stop_alarm() -> None:
    signal.alarm(0)
