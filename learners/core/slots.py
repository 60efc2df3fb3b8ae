"""Names an array of state by what it means, not by where it sits in the pytree. Checkpoints store these names."""

from typing import NamedTuple

from learners.core.plan import Key

# The kinds of slot that belong to no part.
VARIABLE = "variable"
COUNTER = "counter"
"""A counter of the whole run."""
CLOCK = "clock"
"""A counter of one learner."""
AVERAGE = "average"

_SCALE = ":scale"


class Slot(NamedTuple):
    kind: str
    """One of the kinds above, or else the name of a part."""
    owner: str = ""
    """The learner or the average."""
    name: str = ""
    """Such as `mu` or `count`."""
    leaf: Key | None = None
    """The variable that it belongs to. None if all leaves of its owner share it."""
    algorithm: str = ""
    cohort: int = 0

    @property
    def is_variable(self) -> bool:
        return self.kind == VARIABLE

    @property
    def of_average(self) -> bool:
        return self.kind == AVERAGE

    @property
    def learner(self) -> str | None:
        """The learner whose state it is."""
        return None if self.kind in (VARIABLE, COUNTER, AVERAGE) else self.owner

    @property
    def scale(self) -> "Slot":
        """The slot of the rows' scales, if this one holds int8 codes."""
        return self._replace(name=self.name + _SCALE)

    @property
    def is_scale(self) -> bool:
        return self.name.endswith(_SCALE)
