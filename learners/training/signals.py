"""Catches SIGTERM and Ctrl-C, so that a run can save before it stops."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

import jax

from learners.checkpoint.storage import hosts

_received: list[int] = []
"""The signals that have yet to end the run. Like their handlers, they belong to the whole process."""


def is_main_thread() -> bool:
    """Returns whether this is the main thread, which is the only one that Python lets handle a signal."""
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def caught(on_signal: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Holds the signals back until `stop_if_received`, or until the block ends. A second Ctrl-C is not held back."""
    if not is_main_thread():
        yield
        return
    previous = {number: signal.getsignal(number) or signal.SIG_DFL for number in (signal.SIGTERM, signal.SIGINT)}

    def note(number: int, frame: object) -> None:
        if _received and number == signal.SIGINT:
            raise KeyboardInterrupt
        _received.append(number)
        on_signal()

    try:
        for number in previous:
            signal.signal(number, note)
        yield
        stop_if_received()
    finally:
        _received.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)


def can_stop_alone() -> bool:
    """Returns whether a signal has come, and there is no other host to agree with."""
    return bool(_received) and jax.process_count() == 1


def agree() -> str | None:
    """Returns the name of the signal to stop for, if any host has received one. All hosts call it together."""
    if jax.process_count() > 1:
        number = max(hosts.gather_json(max(_received, default=0)))
        if not number:
            return None
        _received.append(number)
    return signal.Signals(_received[0]).name if _received else None


def stop_if_received() -> None:
    """Stops if any host has received a signal. All hosts call it together."""
    if agree():
        stop()


def stop() -> NoReturn:
    """Raises as Python does for Ctrl-C, or exits with the status of SIGTERM."""
    if _received[0] == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + _received[0])
