"""The two ways in which reading a step fails. Only the first lets an older step take its place."""

from learners.errors import CheckpointError


class Damaged(CheckpointError):
    """A step's files are not what was written."""


class Unreachable(CheckpointError):
    """The files gave no answer, which says nothing about them."""
