"""The pytrees that hold a run's state, and the slots that name their arrays.

A *slot* names an array by what it means, such as "Adam's `mu` for `dense/kernel`, in the learner `main`", and not by
its place in a pytree. Checkpoints go by slots, so an array can be found again after the config has changed.
"""

import collections
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax

from learners.core.plan import LeafKey, PyTree


class SubState(Protocol):
    """One learner's state: a named tuple of two counters, and of a field for each of its parts."""

    clock: jax.Array
    """The number of accepted calls that included the learner. Its schedules read this."""
    updates: jax.Array
    """The number of updates that the learner has made."""

    @property
    def _fields(self) -> tuple[str, ...]: ...

    def _replace(self, **fields: PyTree) -> Self: ...


# Plain Orbax restores only into the very structure that it stored. So the parts of the first release have their field
# whether they are used or not, and a later part has one only where it is used.
STORED_FIELDS = ("clock", "updates", "optimizer", "master", "slow", "kfac", "spike")


def sub_state(**fields: PyTree) -> SubState:
    """Returns a learner's state with these fields, and with a placeholder in each other of the `STORED_FIELDS`."""
    placeholders: dict[str, PyTree] = dict.fromkeys(STORED_FIELDS) | {"master": {}, "slow": {}}
    fields = placeholders | fields
    sub_state_class = _sub_state_class(tuple(fields))
    return sub_state_class(**fields)


@functools.cache  # two states have the same pytree structure only if they share their class
def _sub_state_class(fields: tuple[str, ...]) -> Callable[..., SubState]:
    def reduce_for_pickle(state: Any) -> tuple[Callable[[], SubState], tuple[()]]:
        # pickle cannot find a generated class by its name, so it is told to call `sub_state`.
        return functools.partial(sub_state, **state._asdict()), ()

    return type(
        "SubState",
        (collections.namedtuple("SubState", fields),),
        {"__slots__": (), "__reduce__": reduce_for_pickle},
    )


class AverageState(NamedTuple):
    """The state of one entry of the config's `averages`."""

    clock: jax.Array
    weight: jax.Array
    """A value up to 1 is the share of the copy that counts as data, by which `debias` corrects.

    A value above 1 belongs to a decay that counts snapshots, as SWA's does, and is 1 + their number.
    """
    copies: dict[str, dict[str, jax.Array]]
    """The copy of each leaf, by collection and then by path."""


class State(NamedTuple):
    """The arrays of a `learners.LearnerState`, without its plan."""

    step: jax.Array
    applied: jax.Array
    consecutive_skips: jax.Array
    learners: dict[str, SubState]
    averages: dict[str, AverageState]


# The kinds of slot that belong to no part.
VARIABLE = "variable"
COUNTER = "counter"
"""A counter of the whole run."""
CLOCK = "clock"
"""A counter of one learner."""
AVERAGE = "average"

_SCALE_SUFFIX = ":scale"


class Slot(NamedTuple):
    """The meaning of one array of a run."""

    kind: str
    """One of the kinds above, or else the name of a part."""
    owner: str = ""
    """The name of the learner or the average."""
    name: str = ""
    """The array's name within its part, such as `mu` or `count`."""
    leaf: LeafKey | None = None
    """The leaf that the array belongs to, or None if all leaves of the owner share the array."""
    algorithm: str = ""
    """For optax state, the transform of the chain that keeps it, such as `adam`."""
    cohort: int = 0

    @property
    def is_variable(self) -> bool:
        return self.kind == VARIABLE

    @property
    def of_average(self) -> bool:
        return self.kind == AVERAGE

    @property
    def learner(self) -> str | None:
        """The learner whose state holds the array, if any does."""
        return None if self.kind in (VARIABLE, COUNTER, AVERAGE) else self.owner

    @property
    def scale(self) -> "Slot":
        """The slot of the rows' scales, if this one holds int8 codes."""
        return self._replace(name=self.name + _SCALE_SUFFIX)

    @property
    def is_scale(self) -> bool:
        return self.name.endswith(_SCALE_SUFFIX)


class SkipReason(enum.IntEnum):
    """Why a step was skipped: the values of the metric `skip_reason`.

    Example:
        >>> import learners
        >>> learners.SkipReason(3).name
        'RESULT'
    """

    NONE = 0
    """The step was accepted."""
    GRADIENT = 1
    """A gradient is not finite, or their norm overflows."""
    STATE_UPDATE = 2
    """A state update is not finite in the type that it would be stored in."""
    RESULT = 3
    """All inputs are finite, but the new weights or the new state would not be."""
    NORM = 4
    """The gradient norm is above `skip.max_norm`."""
    SPIKE = 5
    """A learner's gradient norm, or a watched loss, leaps above those before it."""
    EMPTY_BATCH = 6
    """The whole batch has a `Loss.weight` of 0."""
    HYPERPARAMETER = 7
    """A schedule or an input has a value that is not finite, or that the config would refuse."""
    LOSS = 8
    """The loss is not finite, and an optimizer or the spike test needs it."""
    REPLICA = 9
    """Under `accumulate`, one replica's state has replaced the others', so the calls of this group are lost."""
    WORKER = 10
    """Another of DiLoCo's workers skips this step, on which all were to sync."""
