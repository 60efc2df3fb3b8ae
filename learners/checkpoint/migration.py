"""Matches what a checkpoint holds with what a plan calls for, by meaning. Reads the manifest alone."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from learners.checkpoint.manifest import Record, describe
from learners.config import registry
from learners.config.calls import Chain, Stage
from learners.core import blueprint, matrices
from learners.core.plan import RNGS, Cohorts, Flat, Key, Plan, label, type_name
from learners.core.slots import Slot, algorithms
from learners.errors import CheckpointError, bullets, listing
from learners.variables.containers import type_of

FIELDS = "train_state"
"""The collection under which the further fields of a TrainState subclass are stored."""
Renames = Mapping[str, str | None]


@dataclasses.dataclass
class Report:
    """What a restore did with each array, one line for each."""

    kept: list[str] = dataclasses.field(default_factory=list)
    """Bit-identical, and in the same role."""
    moved: list[str] = dataclasses.field(default_factory=list)
    """Carried over to another path, learner or dtype."""
    fresh: list[str] = dataclasses.field(default_factory=list)
    """Started afresh."""
    dropped: list[str] = dataclasses.field(default_factory=list)

    @property
    def changed(self) -> bool:
        return bool(self.moved or self.fresh or self.dropped)

    def __str__(self) -> str:
        parts = {"Moved": self.moved, "Started afresh": self.fresh, "Dropped": self.dropped}
        lists = [f"{title} ({len(lines)}):{bullets(lines)}" for title, lines in parts.items() if lines]
        return "\n".join([f"Kept {len(self.kept)} arrays.", *lists])


def renamed(records: Sequence[Record], renames: Renames) -> dict[Slot, Record]:
    """The records by their slots under the new paths. The first pattern that fits applies, and None discards."""
    paths: dict[str, str | None] = {}
    stored = {record.slot.leaf[1] for record in records if record.slot.leaf}
    for pattern, replacement in renames.items():
        try:
            matches = {path: match for path in stored - paths.keys() if (match := re.fullmatch(pattern, path))}
            paths |= {path: replacement and match.expand(replacement) for path, match in matches.items()}
        except (re.error, IndexError) as error:
            raise CheckpointError(f"rename: '{pattern}' -> '{replacement}' is not valid: {error}.") from None
        if not matches:
            raise CheckpointError(f"rename: '{pattern}' matches no whole path. Stored: {listing(sorted(stored))}.")
    result: dict[Slot, Record] = {}
    origin: dict[Key, Key] = {}
    for record in records:
        if (old := record.slot.leaf) is None:
            result[record.slot] = record
        elif (path := paths.get(old[1], old[1])) is not None:
            if origin.setdefault(new := (old[0], path), old) != old:
                raise CheckpointError(f"rename: both {label(origin[new])} and {label(old)} would become {path}.")
            result[record.slot._replace(leaf=new)] = record
    return result


def variable_slot(plan: Plan, key: Key) -> Slot:
    owner = plan.by_key[key].learner if key in plan.by_key else None
    return Slot("variable", owner or "", leaf=key)


class Migration:
    """Where each array of a restored run comes from.

    Attributes:
        plan: the new plan, with the cohorts that the stored counts call for.
        sources: the record behind each slot. A slot without one starts as in `init`.
    """

    def __init__(self, records: Sequence[Record], plan: Plan, like: Flat, renames: Renames) -> None:
        self._old = renamed(records, renames)
        self._by_leaf = {s._replace(owner="", cohort=0): s for s in self._old if s.leaf and s.kind != "average"}
        self._owners = {s.leaf: s.owner for s in self._old if s.kind == "variable" and s.owner}
        self._used: set[Record] = set()
        self._seeded: set[Slot] = set()
        self.sources: dict[Slot, Record] = {}

        self._variables(plan, like)
        self._ancestors = {name: self._ancestor(plan, name) for name in plan.owned}
        stages = defaultdict(list)
        for entry in blueprint.of(plan).entries:
            stages[entry.slot.owner, entry.slot.algorithm].append(entry)
        cohorts = [
            Cohorts(name, index, groups)
            for name in plan.owned
            for index, algorithm in enumerate(algorithms(plan, name))
            if len(groups := self._stage(plan, name, index, stages[name, algorithm])) > 1
        ]
        self.plan = dataclasses.replace(plan, cohorts=tuple(cohorts))
        entries = blueprint.of(self.plan).entries
        self._others(entries)

        types = {variable_slot(plan, key): type_of(value)[1] for key, value in like.items()}
        self.report = self._report(records, types | {entry.slot: entry.dtype for entry in entries})

    def _stored(self, slot: Slot) -> Record | None:
        """The record of a per-leaf slot, whichever learner had it."""
        return self._old.get(self._by_leaf.get(slot._replace(owner="", cohort=0)))  # type: ignore[arg-type]

    def _take(self, slot: Slot, record: Record | None, seed: bool = False) -> None:
        """A seed is a first value for new state, such as the weights for a new average."""
        if record is not None:
            self.sources[slot] = record
            self._seeded.add(slot) if seed else self._used.add(record)

    def _weights(self, key: Key) -> Record | None:
        """The most precise copy of a variable."""
        return self._stored(Slot("master", leaf=key)) or self._stored(Slot("variable", leaf=key))

    def _variables(self, plan: Plan, like: Flat) -> None:
        problems = []
        for key, value in like.items():
            if record := self._stored(Slot("variable", leaf=key)):
                shape, dtype = type_of(value)
                if mismatch := conflict(record, shape, dtype):
                    problems.append(f"{label(key)}: {mismatch}")
                self._take(variable_slot(plan, key), record if str(dtype) == record.dtype else self._weights(key))
                self._used.add(record)
        if problems:
            raise CheckpointError(
                f"These variables do not fit the checkpoint:{bullets(problems)}\n"
                "To start them afresh, restore with `migrate=True, rename={'their/path': None}`."
            )

    def _ancestor(self, plan: Plan, name: str) -> str | None:
        """The stored learner whose clock this one continues."""
        if Slot("clock", name, "clock") in self._old:
            return name
        donors = Counter(self._owners[leaf.key] for leaf in plan.owned[name] if leaf.key in self._owners)
        if len({self._old[Slot("clock", donor, "clock")].checksum for donor in donors}) > 1:
            raise CheckpointError(
                f"Learner '{name}' merges {listing(donors)}, whose clocks differ, so its schedules have no step to "
                "go on from. Give it the name of the one whose clock it should keep."
            )
        return donors.most_common(1)[0][0] if donors else None

    def _same_leaves(self, plan: Plan, name: str, old: str | None) -> bool:
        return {leaf.key for leaf in plan.owned[name]} == {key for key, owner in self._owners.items() if owner == old}

    def _stage(self, plan: Plan, name: str, index: int, entries: list[blueprint.Entry]) -> tuple[tuple[str, ...], ...]:
        """Finds the sources for one stage of a chain, and returns its cohorts."""
        shared = [entry for entry in entries if entry.slot.leaf is None]
        by_leaf: dict[Key, list[blueprint.Entry]] = defaultdict(list)
        for entry in entries:
            if entry.slot.leaf:
                by_leaf[entry.slot.leaf].append(entry)

        def fitting(entry: blueprint.Entry, record: Record | None) -> Record | None:
            return record if record and not conflict(record, entry.shape, entry.dtype) else None

        def counts(owner: str | None, cohort: int) -> list[Any]:
            return [fitting(e, self._old.get(e.slot._replace(owner=owner or "", cohort=cohort))) for e in shared]

        # Moments mean something only together with their count. Leaves whose counts agree share a cohort.
        groups: dict[Any, dict[Key, list[Any]]] = defaultdict(dict)
        for key, mine in by_leaf.items():
            found: list[Any] = [fitting(entry, self._stored(entry.slot)) for entry in mine]
            if shared and all(found):
                found += counts(found[0].slot.owner, found[0].slot.cohort)
            whole = all(found) or not shared
            identity = tuple(record.checksum for record in found[len(mine) :]) if whole else None
            groups[identity][key] = found if whole else []
        if not by_leaf and all(found := counts(self._ancestors[name], 0)):
            for entry, record in zip(shared, found, strict=True):
                self._take(entry.slot, record)

        stage = plan.config.learners[name].optimizer.stages[index]
        donors = {self._owners[key] for key in by_leaf if any(any(group.get(key, ())) for group in groups.values())}
        donors |= {self._ancestors[name] or ""} if shared and shared[0].slot in self.sources else set()
        if donors and _couples(stage, shared) and (len(groups) > 1 or not self._same_leaves(plan, name, min(donors))):
            raise CheckpointError(
                f"Learner '{name}': {stage.name} couples its leaves, so its state cannot follow a change in who they "
                "are. Keep its leaves as they were and give new ones a learner of their own; or start it afresh "
                "with `load_variables` and `init`."
            )

        ordered = sorted(groups.items(), key=lambda item: item[0] is None)
        for cohort, (_, group) in enumerate(ordered):
            for key, found in group.items():
                for entry, record in zip(by_leaf[key] + shared, found, strict=False):
                    self._take(entry.slot._replace(cohort=cohort), record)
        return tuple(tuple(path for _, path in group) for _, group in ordered)

    def _others(self, entries: Sequence[blueprint.Entry]) -> None:
        applied = self._old[Slot("counter", name="applied")]
        sizes = {key: size for name in self.plan.owned for key, size in matrices.factor_sizes(self.plan, name).items()}
        stored = {key: self._stored(Slot("kfac", name="inputs.values", leaf=key)) for key in sizes}
        factored = {key for key, record in stored.items() if record and record.shape == sizes[key][:1]}
        # K-FAC's ages go on only if every layer's factors do. Otherwise the next update refreshes them all.
        stale = {self.plan.by_key[key].learner for key in sizes.keys() - factored}
        for entry in entries:
            slot, ancestor = entry.slot, self._ancestors.get(entry.slot.owner)
            inherited = self._old.get(slot._replace(owner=ancestor or ""))
            if slot.kind == "clock":
                self._take(slot, inherited or (applied if slot.name == "clock" else None), seed=not inherited)
            elif slot.kind == "spike":
                self._take(slot, inherited if self._same_leaves(self.plan, slot.owner, ancestor) else None)
            elif slot.kind == "kfac" and slot.leaf:
                self._take(slot, self._stored(slot) if slot.leaf in factored else None)
            elif slot.kind == "kfac":
                self._take(slot, None if slot.owner in stale else inherited)
            elif slot.kind != "optimizer":
                own = self._stored(slot) if slot.kind in ("master", "slow") else self._old.get(slot)
                self._take(slot, own or self._seed(slot, applied), seed=not own)

    def _seed(self, slot: Slot, applied: Record) -> Record | None:
        if slot.leaf:
            return self._weights(slot.leaf)
        if slot.name != "clock":
            return None
        if follows := self.plan.config.averages[slot.owner].follows:
            return self._old.get(Slot("clock", self._ancestors.get(follows) or "", "updates"))
        owners = {self._ancestors[leaf.learner] for leaf in self.plan.averaged[slot.owner] if leaf.learner}
        return self._old.get(Slot("clock", owners.pop() or "", "clock"), applied) if len(owners) == 1 else applied

    def _report(self, records: Sequence[Record], dtypes: dict[Slot, Any]) -> Report:
        report = Report()
        # One framework's model has RNG state where the other's has none.
        no_rngs = not any(slot.leaf and slot.leaf[0] == RNGS for slot in self._old)
        for slot, dtype in dtypes.items():
            record = self.sources.get(slot)
            if record is None or slot in self._seeded:
                if not (no_rngs and slot.leaf and slot.leaf[0] == RNGS):
                    report.fresh.append(describe(slot))
            elif record.slot._replace(cohort=0) == slot._replace(cohort=0) and record.dtype == str(dtype):
                report.kept.append(describe(slot))
            else:
                report.moved.append(f"{describe(slot)}, {_origin(record, slot, dtype)}")
        unasked = {RNGS, FIELDS} - {slot.leaf[0] for slot in dtypes if slot.leaf}
        unused = (record.slot for record in records if record not in self._used)
        report.dropped += [describe(slot) for slot in unused if not (slot.leaf and slot.leaf[0] in unasked)]
        return report


def conflict(record: Record, shape: tuple[int, ...], dtype: Any) -> str | None:
    """Why a record cannot become an array of this type, even by a cast between floating-point types."""
    castable = all(jnp.issubdtype(each, jnp.floating) for each in (record.type, dtype))
    if record.shape == shape and (record.dtype == str(dtype) or castable):
        return None
    return f"stored as {type_name(record.shape, record.dtype)}, but wanted as {type_name(shape, dtype)}"


def _couples(stage: Stage, shared: list[blueprint.Entry]) -> bool:
    # A user's optimizer is taken to couple its leaves if they share more than a count.
    suspect = not stage.built_in and any(jnp.issubdtype(entry.dtype, jnp.floating) for entry in shared)
    return suspect or Chain((stage,)).among(registry.COUPLED) is not None


def _origin(record: Record, slot: Slot, dtype: Any) -> str:
    old, changes = record.slot, []
    if old.leaf and old.leaf != slot.leaf:
        changes.append(f"renamed from {label(old.leaf)}")
    if old.owner != slot.owner:
        before, after = (f"learner '{name}'" if name else "no learner" for name in (old.owner, slot.owner))
        changes.append(f"from {before} to {after}")
    if record.dtype != str(dtype) or old.kind != slot.kind:
        changes.append(f"cast from {record.dtype}{' master weights' * (old.kind != slot.kind)} to {dtype}")
    return ", ".join(changes)
