"""Sends a scanned model, or its unrolled twin, through a checkpoint."""

import learners
from tests.support.twins import stack_all, unrolled, with_stacks

LOWER_HALF = {"match": "layers/[01]/.*", "update": "none"}


def through(directory, old, run, new, like, **options):
    with learners.Checkpointer(directory, old) as checkpointer:
        checkpointer.save(*run[:2])
    return learners.Checkpointer(directory, new).restore(like, **options)


def form(recipe, axis):
    """The learner and the first variables. `axis` is None for the unrolled form."""
    if axis is None:
        return learners.CompositeLearner(recipe), unrolled()
    return with_stacks(recipe, axis), stack_all(unrolled(), axis)
