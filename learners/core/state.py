"""The pytrees that hold a run's arrays."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax

from learners.core.plan import PyTree


class SubState(Protocol):
    """One learner's state: a named tuple of two counters, and of a field for each of its parts."""

    clock: jax.Array
    """Accepted calls that included the learner. Its schedules read this."""
    updates: jax.Array
    """How often it has run."""

    @property
    def _fields(self) -> tuple[str, ...]: ...

    def _replace(self, **fields: PyTree) -> Self: ...


# Plain Orbax restores only into the very structure that it stored. So the parts of the first release have their field
# whether they are used or not, and a later part has one only where it is used.
STORED_FIELDS = ("clock", "updates", "optimizer", "master", "slow", "kfac", "spike")


def sub_state(**fields: PyTree) -> SubState:
    fields = dict.fromkeys(STORED_FIELDS) | {"master": {}, "slow": {}} | fields
    return _named_tuple(tuple(fields))(**fields)


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Callable[..., SubState]:
    def rebuild(state: Any) -> tuple[Callable[[], SubState], tuple[()]]:
        return functools.partial(sub_state, **state._asdict()), ()

    # pickle cannot find such a class by its name.
    return type("SubState", (collections.namedtuple("SubState", fields),), {"__slots__": (), "__reduce__": rebuild})


class AverageState(NamedTuple):
    clock: jax.Array
    weight: jax.Array
    """The share of the copy that counts as data: below 1 only while its first value is being discounted."""
    copies: dict[str, dict[str, jax.Array]]
    """By collection, then by path."""


class State(NamedTuple):
    """The arrays of a `learners.LearnerState`, without its plan."""

    step: jax.Array
    applied: jax.Array
    consecutive_skips: jax.Array
    learners: dict[str, SubState]
    averages: dict[str, AverageState]
