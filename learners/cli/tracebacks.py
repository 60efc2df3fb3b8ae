"""A failed save ends in one message of ours. The libraries under it would first print dozens of tracebacks."""

import contextlib
import logging
import sys
from collections.abc import Iterator

import orbax.checkpoint  # noqa: F401  # it must create its logger, which is of a class of its own


@contextlib.contextmanager
def hiding_those_of_saves() -> Iterator[None]:
    logger = logging.getLogger("absl")
    previous_hook = sys.unraisablehook

    def on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        # TensorStore raises this for each write that ends after Orbax has given the save up.
        if str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    logger.addFilter(_is_no_orbax_traceback)
    sys.unraisablehook = on_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
        logger.removeFilter(_is_no_orbax_traceback)


def _is_no_orbax_traceback(record: logging.LogRecord) -> bool:
    return not (record.exc_info and "orbax" in record.pathname)
