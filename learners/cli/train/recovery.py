"""The decision to go back after a divergence. It is stored before anything else changes, so a kill cannot alter it."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from learners.checkpoint.storage import hosts
from learners.checkpoint.storage.files import Files
from learners.checkpoint.storage.store import Store

_NAME = "recovery.json"
COUNT, WATCHDOG = "recoveries", "watchdog"
"""In a step's `extra`."""


class Recovery(NamedTuple):
    number: int
    """Counted from 1. It is under way until a step has been saved with this `COUNT`."""
    problem: str
    diverged_at: int
    back_to: int
    is_proven: bool
    """Whether a sound step has followed that one. If not, its own update may be the cause."""
    position: dict[str, Any]
    """That of the data at the divergence."""
    rollback: dict[str, Any] | None
    """The --from-step that the run had been through."""

    @classmethod
    def read(cls, workdir: Files) -> Self | None:
        text = hosts.on_first(lambda: (workdir.read(_NAME) or b"").decode())
        return cls(**json.loads(text)) if text else None

    def write(self, workdir: Files) -> None:
        hosts.on_first(lambda: workdir.write(_NAME, json.dumps(self._asdict()).encode()))

    @property
    def line(self) -> Mapping[str, Any]:
        """For the journal."""
        return {
            "step": self.back_to,
            "recovery": self.number,
            "reason": self.problem,
            "diverged_at": self.diverged_at,
            "back_to": self.back_to,
            "batches_passed_over": self.diverged_at - self.back_to,
        }


def forget(workdir: Files) -> None:
    hosts.on_first(lambda: workdir.delete(_NAME))


def step_to_go_back_to(store: Store, sound_step: int, last: Recovery | None) -> tuple[int, bool] | None:
    """The newest that was sound, and `is_proven`. One that is not gets a single try."""
    steps = store.steps(lambda step: step <= sound_step, limit=2)
    if steps and last and last.back_to == steps[-1] == sound_step:
        return (steps[-1] if last.is_proven else steps[0]), True
    return (steps[-1], steps[-1] < sound_step) if steps else None
