"""SIGTERM and Ctrl-C, on which a run saves and stops."""

import contextlib
import signal
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils


@contextlib.contextmanager
def caught(then: Callable[[], None]) -> Iterator[list[int]]:
    """Notes the signals, for the loop to act on. A second Ctrl-C ends the process at once."""
    numbers: list[int] = []

    def note(number: int, frame: object) -> None:
        numbers.append(number)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        then()

    previous = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield numbers
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def agreed(numbers: list[int], sync: bool) -> int:
    """The signal to stop for, or 0. Several hosts compare notes on logged steps, so that all stop at the same one."""
    number = numbers[0] if numbers else 0
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.asarray(number)).max()) if sync else 0
