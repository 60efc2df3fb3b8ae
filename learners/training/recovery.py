"""The decision to go back after a divergence. It is stored before anything else changes, so a kill cannot alter it."""

import dataclasses
import json
from typing import Any, NamedTuple, Self

import pydantic

from learners.checkpoint.manifest import digest
from learners.checkpoint.storage import hosts
from learners.checkpoint.storage.filesystems import Files, json_object
from learners.checkpoint.storage.store import Store
from learners.errors import CheckpointError, Damaged, failing_as
from learners.training.record import RunRecord

_NAME = "recovery.json"
_CHECKSUM = "sha256"


@pydantic.with_config(pydantic.ConfigDict(extra="forbid"))
@dataclasses.dataclass(frozen=True)
class Recovery:
    """One decision to go back, as `recovery.json` holds it."""

    number: int
    """Counted from 1. The recovery is under way until a step has been saved with this many `recoveries`."""
    problem: str
    diverged_at: int
    back_to: int
    is_proven: bool
    """Whether a sound step has followed `back_to`. If not, the update of `back_to` itself may be the cause."""
    position: dict[str, Any]
    """The position in the data at the divergence."""
    rollback: dict[str, Any] | None
    """The `from_step` that the run had been through."""

    @classmethod
    def read(cls, workdir: Files) -> Self | None:
        """Returns the workdir's last decision. All hosts call it together."""
        fields = hosts.on_process_0(lambda: _read_fields(workdir))
        return None if fields is None else cls(**fields)

    def write(self, workdir: Files) -> None:
        """Stores the decision. All hosts call it together."""

        def write() -> None:
            fields = dataclasses.asdict(self)
            with failing_as(f"{workdir.path(_NAME)} cannot be written"):
                workdir.write(_NAME, json.dumps(fields | {_CHECKSUM: digest(fields)}).encode())

        hosts.on_process_0(write)

    @property
    def line(self) -> dict[str, Any]:
        """The decision's line in `metrics.jsonl`."""
        return {
            "step": self.back_to,
            "recovery": self.number,
            "reason": self.problem,
            "diverged_at": self.diverged_at,
            "back_to": self.back_to,
            "batches_passed_over": self.diverged_at - self.back_to,
        }


def _read_fields(workdir: Files) -> dict[str, Any] | None:
    content = workdir.read(_NAME)
    if content is None:
        return None
    fields = json_object(content) or {}
    checksum = fields.pop(_CHECKSUM, digest(fields))  # release 0.1.0 wrote none
    if checksum != digest(fields) or not _has_all_fields(fields):
        raise CheckpointError(
            f"{workdir.path(_NAME)} is damaged, and it may hold a recovery that is under way. Delete it to go on from "
            "the newest checkpoint. If the run meets that divergence again, it recovers anew."
        )
    return fields


def _has_all_fields(fields: dict[str, Any]) -> bool:
    try:
        pydantic.TypeAdapter(Recovery).validate_json(json.dumps(fields), strict=True)
    except pydantic.ValidationError:
        return False
    return True


def forget(workdir: Files) -> None:
    hosts.on_process_0(lambda: workdir.delete(_NAME))


class Target(NamedTuple):
    step: int
    is_proven: bool


def choose_target(store: Store, sound_step: int, last: Recovery | None) -> Target | None:
    """Returns the newest stored step that was sound. One that no sound step has followed gets a single try."""
    # A run that was stopped and resumed must go where an unbroken one goes.
    steps = store.steps(lambda step: step <= sound_step and _is_scheduled(store, step), limit=2)
    steps = steps or store.steps(lambda step: step <= sound_step, limit=2)
    if not steps:
        return None
    newest = steps[-1]
    if last is not None and last.back_to == newest == sound_step:  # it has had its try
        return Target(newest if last.is_proven else steps[0], is_proven=True)
    return Target(newest, is_proven=newest < sound_step)


def _is_scheduled(store: Store, step: int) -> bool:
    try:
        return not RunRecord.of(store.manifest_in(str(step))).is_unscheduled
    except Damaged:
        return True  # the restore will say so, and go further back
