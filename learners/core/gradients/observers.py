"""The parts that take statistics from the backward pass, as the gradient stages deal with them."""

import jax

from learners.core.arrays import placing
from learners.core.parts import parts_of
from learners.core.parts.base import Observer
from learners.core.plan import PyTree
from learners.core.step import Call, Statistics


def of(call: Call) -> dict[tuple[str, str], Observer]:
    """Returns the included learners' observers, by the keys that their statistics have."""
    observers = {}
    for learner in call.learners:
        for part in parts_of(call.plan, learner):
            if isinstance(part, Observer):
                observers[learner, part.name] = part
    return observers


def probes(call: Call, near: PyTree) -> Statistics:
    """Returns zeros in the shape of all statistics, on the mesh of the arrays in `near`."""
    zeros = {key: part.probe() for key, part in of(call).items()}
    return placing.replicated(zeros, placing.mesh_of(near))


def weigh(call: Call, statistics: Statistics, factor: jax.Array) -> Statistics:
    """Returns the statistics as they would be if the loss had been multiplied by `factor`."""
    return {key: part.weigh(statistics[key], factor) for key, part in of(call).items()}


def normalize(call: Call, total: Statistics, sample_weights: jax.Array) -> Statistics:
    """Returns the statistics of the whole batch, from their weighed sum and each microbatch's weight."""
    return {key: part.normalize(total[key], sample_weights) for key, part in of(call).items()}
