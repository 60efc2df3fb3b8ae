"""The line of steps that a save continues. A save after restoring an older step starts a new one: a rollback."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Line:
    renames: list[list[str | None]] = dataclasses.field(default_factory=list)
    """The last `rename` on this line."""
    restored: int | None = None
    """The step that was restored, until the next save."""
    later: Sequence[int] = ()
    """The steps that stood after it at that time."""
    damaged: Sequence[int] = ()
    """Those of them that were found damaged, but could not be set aside then."""

    def left_behind(self, steps: Sequence[int]) -> tuple[list[int], list[int]]:
        """Which of the present steps a save sets aside as damaged, and which as rolled back."""
        damaged = [step for step in steps if step in self.damaged]
        # Steps that another run has added since the newest was restored are no reason to roll back.
        if self.restored is None or set(self.later) <= set(self.damaged):
            return damaged, []
        return damaged, [step for step in steps if step > self.restored and step not in damaged]


_last_restored: dict[str, Line] = {}
"""By directory, for a program that restores with one Checkpointer and saves with another."""


class Lines:
    """What one Checkpointer remembers from a restore to the saves after it."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._own: Line | None = None

    def restored(self, line: Line) -> None:
        self._own = _last_restored[self._directory] = line

    def continued_by(self, step: int, steps: Sequence[int]) -> Line:
        line = self._own or _last_restored.get(self._directory)
        if line is None or (line.restored is not None and step < line.restored):
            return Line()
        # Another Checkpointer may only have looked at an old step. A save beyond all steps is no sign of going back.
        if self._own is None and (line.restored not in steps or step > max(steps)):
            return Line(line.renames if steps else [], damaged=line.damaged)
        return line

    def settle(self, line: Line) -> None:
        """Notes that what the line left behind has been set aside."""
        self._own = _last_restored[self._directory] = Line(line.renames)
