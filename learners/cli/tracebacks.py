"""Hides the dozens of tracebacks that Orbax and TensorStore print when a save fails. One message of ours reports it."""

import contextlib
import logging
import sys
from collections.abc import Iterator

# This import must create the "absl" logger, which has a class of its own, before `getLogger` makes a plain one.
import orbax.checkpoint  # noqa: F401


@contextlib.contextmanager
def hiding_save_tracebacks() -> Iterator[None]:
    logger = logging.getLogger("absl")
    previous_hook = sys.unraisablehook

    def on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        # TensorStore raises this for each write that ends after Orbax has given the save up.
        if str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    logger.addFilter(_should_log)
    sys.unraisablehook = on_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
        logger.removeFilter(_should_log)


def _should_log(record: logging.LogRecord) -> bool:
    is_orbax_traceback = record.exc_info and "orbax" in record.pathname
    return not is_orbax_traceback
