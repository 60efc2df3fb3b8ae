"""Implements `learners inspect`, which describes a checkpoint directory from its manifests."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import yaml

from learners.checkpoint.manifest import Manifest, Record
from learners.checkpoint.storage.filesystems import resolve
from learners.checkpoint.storage.store import SET_ASIDE, Store, checkpoint_directory, step_at
from learners.errors import CheckpointError, listing
from learners.reports import render
from learners.reports.render import Document, Table, size

_STEPS_TO_OPEN = 5
"""How many of the newest steps are opened. There may be thousands, each a round trip away."""


@dataclasses.dataclass(frozen=True)
class StoredStep:
    step: int
    bytes: int | None = None
    """The size of the step's arrays in memory, or None if the step was not opened."""
    problem: str | None = None
    """Why the step's manifest cannot be read, if it cannot."""


@dataclasses.dataclass(frozen=True)
class StoredOwner:
    """The stored state of one learner or one average."""

    algorithms: list[str]
    leaves: int
    bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Inspection(render.Report):
    """The report that `learners inspect` prints."""

    directory: str
    steps: list[StoredStep]
    set_aside: list[str]
    step: int
    """The newest sound step, which the fields below describe."""
    learners: dict[str, StoredOwner]
    averages: dict[str, StoredOwner]
    extra: Any
    config: dict[str, Any]

    def _document(self) -> Document:
        document: Document = [self._steps_table()]
        for name in self.set_aside:
            document.append(f"Set aside: {name}")
        document.append(self._owners_table())
        if self.extra is not None:
            document.append(f"\nExtra: {self.extra}")
        config = yaml.safe_dump(self.config, sort_keys=False, default_flow_style=None, allow_unicode=True)
        document.append(f"\nConfig\n{config}")
        return document

    def _steps_table(self) -> Table:
        rows: list[list[object]] = []
        older = [stored.step for stored in self.steps if stored.bytes is None]
        if older:
            numbers = listing(older) if len(older) <= 8 else f"{older[0]}, {older[1]}, ..., {older[-1]}"
            rows.append([numbers, "", f"{len(older):,} older, not opened"])
        for stored in self.steps:
            if stored.bytes is not None:
                rows.append([stored.step, size(stored.bytes), stored.problem or ""])
        return Table(f"Steps in {self.directory}", ["step", "size in memory", ""], rows)

    def _owners_table(self) -> Table:
        rows = [_owner_row(name, owner, default_kind="stateless") for name, owner in self.learners.items()]
        rows += [_owner_row(name, owner, default_kind="average") for name, owner in self.averages.items()]
        return Table(f"State at step {self.step}", ["owner", "kind", "leaves", "size"], rows)


def _owner_row(name: str, owner: StoredOwner, default_kind: str) -> list[object]:
    kind = " > ".join(owner.algorithms) or default_kind
    return [name, kind, owner.leaves, size(owner.bytes)]


def inspect(directory: str) -> Inspection:
    """Describes a checkpoint directory or a workdir. Given the folder of one step, it describes only that step."""
    store, step_folder = step_at(resolve(directory)) or (Store(checkpoint_directory(directory)), None)
    if step_folder:
        newest = store.manifest(step_folder)
        steps = [StoredStep(newest.step, _total_bytes(newest))]
    else:
        newest = store.read_only(None, store.manifest)
        steps = _list_steps(store)
    return Inspection(
        directory=store.directory,
        steps=steps,
        set_aside=[name for name in store.files.finished() if SET_ASIDE.fullmatch(name)],
        step=newest.step,
        learners=_owners([record for record in newest.records if not record.slot.of_average]),
        averages=_owners([record for record in newest.records if record.slot.of_average]),
        extra=newest.extra,
        config=newest.config,
    )


def _list_steps(store: Store) -> list[StoredStep]:
    """Returns all steps, oldest first. Only the newest few are opened."""
    newest = store.steps(limit=_STEPS_TO_OPEN)
    older = []
    if len(newest) == _STEPS_TO_OPEN:
        older = [StoredStep(step) for step in store.numbers() if step < newest[0]]
    return older + [_open_step(store, step) for step in newest]


def _open_step(store: Store, step: int) -> StoredStep:
    try:
        return StoredStep(step, _total_bytes(store.manifest(step)))
    except CheckpointError as error:
        return StoredStep(step, bytes=0, problem=str(error))


def _total_bytes(manifest: Manifest) -> int:
    return sum(record.bytes for record in manifest.arrays)


def _owners(records: Sequence[Record]) -> dict[str, StoredOwner]:
    """Sums up the records of each learner or average, by its name."""
    names = {record.slot.owner for record in records if record.slot.owner}
    owners = {}
    for name in sorted(names):
        owner_records = [record for record in records if record.slot.owner == name]
        algorithms = [record.slot.algorithm for record in owner_records if record.slot.algorithm]
        leaves = {record.slot.leaf for record in owner_records if record.slot.leaf is not None}
        owners[name] = StoredOwner(
            algorithms=list(dict.fromkeys(algorithms)),
            leaves=len(leaves),
            bytes=sum(record.bytes for record in owner_records if not record.slot.is_variable),
        )
    return owners
