"""`learners inspect`: what a checkpoint directory holds, from its manifests."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import yaml

from learners.checkpoint.manifest import Record
from learners.checkpoint.storage.store import SET_ASIDE, Store
from learners.errors import CheckpointError
from learners.reports import render
from learners.reports.render import Document, Table, size


@dataclasses.dataclass(frozen=True)
class StoredStep:
    step: int
    bytes: int
    problem: str | None


@dataclasses.dataclass(frozen=True)
class StoredOwner:
    algorithms: list[str]
    leaves: int
    bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Inspection(render.Report):
    directory: str
    steps: list[StoredStep]
    set_aside: list[str]
    step: int
    """The newest sound one, which the fields below describe."""
    learners: dict[str, StoredOwner]
    averages: dict[str, StoredOwner]
    extra: Any
    config: dict[str, Any]

    def _document(self) -> Document:
        steps = [[each.step, size(each.bytes), each.problem or ""] for each in self.steps]
        owners = [
            [name, " > ".join(owner.algorithms) or kind, owner.leaves, size(owner.bytes)]
            for kind, group in (("stateless", self.learners), ("average", self.averages))
            for name, owner in group.items()
        ]
        return [
            Table(f"Steps in {self.directory}", ["step", "size in memory", ""], steps),
            *(f"Set aside: {name}" for name in self.set_aside),
            Table(f"State at step {self.step}", ["owner", "kind", "leaves", "size"], owners),
            *([f"\nExtra: {self.extra}"] if self.extra is not None else []),
            "\nConfig\n" + yaml.safe_dump(self.config, sort_keys=False, default_flow_style=None, allow_unicode=True),
        ]


def inspect(directory: str) -> Inspection:
    store = Store(directory)
    newest = store.read_only(None, store.manifest)
    return Inspection(
        directory=store.directory,
        steps=[_step(store, step) for step in store.steps()],
        set_aside=list(filter(SET_ASIDE.fullmatch, store.files.finished())),
        step=newest.step,
        learners=_owners([record for record in newest.records if not record.slot.of_average]),
        averages=_owners([record for record in newest.records if record.slot.of_average]),
        extra=newest.extra,
        config=newest.config,
    )


def _step(store: Store, step: int) -> StoredStep:
    try:
        return StoredStep(step, sum(record.bytes for record in store.manifest(step).arrays), None)
    except CheckpointError as error:
        return StoredStep(step, 0, str(error))


def _owners(records: Sequence[Record]) -> dict[str, StoredOwner]:
    owners = {}
    for name in sorted({record.slot.owner for record in records} - {""}):
        own = [record for record in records if record.slot.owner == name]
        owners[name] = StoredOwner(
            algorithms=list(dict.fromkeys(record.slot.algorithm for record in own if record.slot.algorithm)),
            leaves=len({record.slot.leaf for record in own} - {None}),
            bytes=sum(record.bytes for record in own if not record.slot.is_variable),
        )
    return owners
