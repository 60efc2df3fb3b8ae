"""The two ways in which reading a step fails. Only the first lets an older step take its place."""

import contextlib
from collections.abc import Iterator

from learners.errors import CheckpointError


class Damaged(CheckpointError):
    """A step's files are not what was written."""


class Unreachable(CheckpointError):
    """The files gave no answer, which says nothing about them."""


@contextlib.contextmanager
def failing_as(what: str, kind: type[CheckpointError] = CheckpointError) -> Iterator[None]:
    """Puts what was being done before the message of an OSError."""
    try:
        yield
    except OSError as error:
        raise kind(f"{what}: {error}") from error
