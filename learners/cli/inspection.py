"""`learners inspect`: what a checkpoint directory holds, from its manifests."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import yaml

from learners.checkpoint.manifest import Record
from learners.checkpoint.storage.filesystems import resolve
from learners.checkpoint.storage.store import SET_ASIDE, Store, checkpoint_directory, step_at
from learners.errors import CheckpointError, listing
from learners.reports import render
from learners.reports.render import Document, Table, size

_OPENED = 5
"""How many of the newest steps are opened. There may be thousands, each a round trip away."""


@dataclasses.dataclass(frozen=True)
class StoredStep:
    step: int
    bytes: int | None = None
    """None if it was not opened."""
    problem: str | None = None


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
        older = [each.step for each in self.steps if each.bytes is None]
        span = listing(older) if len(older) <= 8 else f"{older[0]}, {older[1]}, ..., {older[-1]}"
        steps: list[list[object]] = [[span, "", f"{len(older):,} older, not opened"]] if older else []
        steps += [[each.step, size(each.bytes), each.problem or ""] for each in self.steps if each.bytes is not None]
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
    """A step's own folder is described alone."""
    store, folder = step_at(resolve(directory)) or (Store(checkpoint_directory(directory)), None)
    if folder:
        newest = store.manifest(folder)
        steps = [StoredStep(newest.step, sum(record.bytes for record in newest.arrays))]
    else:
        newest, opened = store.read_only(None, store.manifest), store.steps(limit=_OPENED)
        older = [number for number in store.numbers() if number < opened[0]] if len(opened) == _OPENED else []
        steps = [*map(StoredStep, older), *(_step(store, step) for step in opened)]
    return Inspection(
        directory=store.directory,
        steps=steps,
        set_aside=list(filter(SET_ASIDE.fullmatch, store.files.finished())),
        step=newest.step,
        learners=_owners([record for record in newest.records if not record.slot.of_average]),
        averages=_owners([record for record in newest.records if record.slot.of_average]),
        extra=newest.extra,
        config=newest.config,
    )


def _step(store: Store, step: int) -> StoredStep:
    try:
        return StoredStep(step, sum(record.bytes for record in store.manifest(step).arrays))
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
