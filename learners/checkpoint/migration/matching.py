"""Matches what a checkpoint holds with what a plan calls for, by meaning. Reads the manifest alone."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from learners.checkpoint.manifest import FIELDS, Record
from learners.checkpoint.migration import stale
from learners.checkpoint.migration.record_index import Stored, conflict
from learners.core.gradients import state_owners
from learners.core.parts import describe
from learners.core.parts.optimizer import Optimizer, algorithms
from learners.core.plan import RNGS, Cohorts, LeafKey, Plan, Shape, label
from learners.core.planning import state_spec
from learners.core.planning.state_spec import ArraySpec
from learners.core.state import CLOCK, COUNTER, VARIABLE, Slot
from learners.errors import CheckpointError, bullets, listing
from learners.optimizers import state_dtypes
from learners.reports import render

_APPLIED = Slot(COUNTER, name="applied")


def variable_slot(plan: Plan, key: LeafKey) -> Slot:
    owner = plan.by_key[key].learner if key in plan.by_key else None
    return Slot(VARIABLE, owner or "", leaf=key)


@dataclasses.dataclass
class MigrationReport:
    """What a restore did with each array, one line for each.

    Example:
        >>> import jax.numpy as jnp, learners
        >>> learner = learners.CompositeLearner("default")
        >>> variables = {"params": {"body": {"kernel": jnp.eye(4)}, "head": {"kernel": jnp.ones((4, 1))}}}
        >>> with learners.Checkpointer("migrated", learner) as checkpointer:
        ...     checkpointer.save(variables, learner.init(variables))
        >>> changed = learners.CompositeLearner({"extends": "default", "learners": {"rest": {"lookahead": True}}})
        >>> learners.Checkpointer("migrated", changed).restore(variables, migrate=True).report.fresh
        ["head/kernel: slow weights of learner 'rest'"]
    """

    kept: list[str] = dataclasses.field(default_factory=list)
    """The same values, in the same role."""
    moved: list[str] = dataclasses.field(default_factory=list)
    """Carried over to another path, learner or dtype."""
    fresh: list[str] = dataclasses.field(default_factory=list)
    """Started afresh."""
    dropped: list[str] = dataclasses.field(default_factory=list)
    """Stored, but no longer used."""

    @property
    def changed(self) -> bool:
        """Whether anything was moved, started afresh or dropped."""
        return bool(self.moved or self.fresh or self.dropped)

    def __str__(self) -> str:
        parts = {"Moved": self.moved, "Started afresh": self.fresh, "Dropped": self.dropped}
        lists = [f"{title} ({len(lines)}):{bullets(lines)}" for title, lines in parts.items() if lines]
        return "\n".join([f"Kept {len(self.kept)} arrays.", *lists])


class Matching:
    """Finds the record for each slot of a plan without stacks.

    Attributes:
        plan: the plan, with the cohorts that the stored counts call for.
    """

    def __init__(
        self, stored: Stored, plan: Plan, like: Mapping[LeafKey, tuple[Shape, np.dtype]], old_config: Mapping[str, Any]
    ) -> None:
        self.plan = plan
        self.sources: dict[Slot, Record] = {}
        self.stored, self._like = stored, like
        self._used: set[Record] = set()
        self._seeded: set[Slot] = set()
        self._stale = dict(stale.find(stored, plan, old_config))
        for slot in self._stale:
            stored.forget(slot)

        self._match_variables()
        self._ancestors = {name: self._ancestor(name) for name in plan.owned}
        groups: dict[tuple[str, str], list[ArraySpec]] = defaultdict(list)
        for entry in _without_scales(plan):
            # Codes stand for floating-point values, and can come from any.
            values = entry._replace(dtype=np.dtype("float32")) if entry.has_scale else entry
            groups[entry.slot.kind, entry.slot.owner].append(values)
            if entry.slot.learner is None:
                self._match_run_state(entry.slot)
        split: list[Cohorts] = []
        for name in plan.owned:
            self._match_clocks(name)
            split += self._match_chain(name, groups[Optimizer.name, name])
            for part in state_owners(plan, name):
                if not isinstance(part, Optimizer):
                    self._match_part(name, groups[part.name, name])
        self.plan = dataclasses.replace(plan, cohorts=tuple(split))

    def _carry(self, slot: Slot, record: Record | None, first_value: Record | None = None) -> None:
        """Takes the slot's own record; or else a first value for new state, such as the weights for a new average."""
        if record is not None:
            self.sources[slot] = record
            self._used.add(record)
        elif first_value is not None:
            self.sources[slot] = first_value
            self._seeded.add(slot)

    def _match_variables(self) -> None:
        problems = []
        for key, (shape, dtype) in self._like.items():
            record = self.stored.variable(key)
            if record is None:
                continue
            mismatch = conflict(record, shape, dtype)
            if mismatch:
                problems.append(f"{label(key)}: {mismatch}")
            self._carry(
                variable_slot(self.plan, key), record if str(dtype) == record.dtype else self.stored.weights(key)
            )
            self._used.add(record)
        if problems:
            raise CheckpointError(
                f"These variables do not fit the checkpoint:{bullets(problems)}\n"
                "To start them afresh, restore with `migrate=True, rename={'their/path': None}`. "
                "To keep the stored part of a larger one, restore with `grow='its/path'`."
            )

    def _ancestor(self, name: str) -> str | None:
        """The stored learner whose clock this one continues."""
        if self.stored.counter(name, "clock"):
            return name
        owners = self.stored.owners
        donors = Counter(owners[leaf.key] for leaf in self.plan.owned[name] if leaf.key in owners)
        if len({self.stored.by_slot[Slot(CLOCK, donor, "clock")].checksum for donor in donors}) > 1:
            raise CheckpointError(
                f"Learner '{name}' merges {listing(donors)}, whose clocks differ, so its schedules have no step to "
                "go on from. Give it the name of the one whose clock it should keep."
            )
        return donors.most_common(1)[0][0] if donors else None

    def _has_the_leaves_of(self, name: str, old: str | None) -> bool:
        return {leaf.key for leaf in self.plan.owned[name]} == self.stored.leaves_of(old)

    def _match_clocks(self, name: str) -> None:
        ancestor, stored = self._ancestors[name], self.stored
        self._carry(Slot(CLOCK, name, "clock"), stored.counter(ancestor, "clock"), stored.by_slot[_APPLIED])
        self._carry(Slot(CLOCK, name, "updates"), stored.counter(ancestor, "updates"))

    def _match_chain(self, name: str, entries: Sequence[ArraySpec]) -> Iterator[Cohorts]:
        """Yields the links that need several cohorts."""
        chain = self.plan.config.learners[name].optimizer
        for index, (link, algorithm) in enumerate(zip(chain.links, algorithms(chain), strict=True)):
            own = [entry for entry in entries if entry.slot.algorithm == algorithm]
            found = _cohorts(self.stored, own, self._ancestors[name])
            donors = {record.slot.owner for cohort in found for record in cohort.sources.values()}
            regrouped = donors and (len(found) > 1 or not self._has_the_leaves_of(name, min(donors)))
            if regrouped and state_spec.couples_leaves(link, own):
                raise CheckpointError(
                    f"Learner '{name}': {link.name} couples its leaves, so its state cannot follow a change in who "
                    "they are. Keep its leaves as they were and give new ones a learner of their own; or start it "
                    "afresh with `load_variables` and `init`."
                )
            for number, cohort in enumerate(found):
                for slot, record in cohort.sources.items():
                    self._carry(slot._replace(cohort=number), record)
            if len(found) > 1:
                yield Cohorts(name, index, tuple(tuple(path for _, path in cohort.leaves) for cohort in found))

    def _match_part(self, name: str, entries: Sequence[ArraySpec]) -> None:
        """A leaf keeps all of a part's state, or only its copies of the weights.

        What leaves share goes on only if it still speaks for all.
        """
        by_leaf: dict[LeafKey | None, list[ArraySpec]] = defaultdict(list)
        for entry in entries:
            by_leaf[entry.slot.leaf].append(entry)
        shared, ancestor = by_leaf.pop(None, []), self._ancestors[name]
        intact = bool(by_leaf) or self._has_the_leaves_of(name, ancestor)
        for own in by_leaf.values():
            found = {entry: record for entry in own for record in _if_it_fits(self.stored.of_leaf(entry.slot), entry)}
            fits = len(found) == len(own)
            intact &= fits
            for entry in own:
                weights = self.stored.weights(entry.copy_of) if entry.copy_of else None
                self._carry(entry.slot, found.get(entry) if fits or entry.copy_of else None, weights)
        for entry in shared if intact else ():
            self._carry(entry.slot, self.stored.of_learner(ancestor, entry.slot))

    def _match_run_state(self, slot: Slot) -> None:
        """The run's counters, and averages, which are known by their names."""
        if slot.leaf:
            first_value = self.stored.weights(slot.leaf)
        else:
            first_value = self._clock_for(slot.owner) if slot.name == "clock" else None
        self._carry(slot, self.stored.by_slot.get(slot), first_value)

    def _clock_for(self, average: str) -> Record | None:
        """The clock that a new average would have by now."""
        follows = self.plan.config.averages[average].follows
        if follows:
            return self.stored.counter(self._ancestors.get(follows), "updates")
        owners = {self._ancestors[leaf.learner] for leaf in self.plan.averaged[average] if leaf.learner}
        own = self.stored.counter(owners.pop(), "clock") if len(owners) == 1 else None
        return own or self.stored.by_slot[_APPLIED]

    def _keeps_its_type(self, record: Record, dtype: np.dtype) -> bool:
        """The first release let `state_dtype` narrow more than moments. Widening those again is no migration.

        Nor is it one where `stacks` shows that a quantized matrix was a stack of vectors.
        """
        if record.slot.leaf is None and (record.dtype, str(dtype)) == ("float32", "float64"):
            return True  # up to format 2, the library's own scalars were float32 beside any weights
        options = self.plan.config.learners.get(record.slot.learner or "")
        asked = options.state_dtype if options else None
        return record.dtype in (str(dtype), asked) or (record.scale is not None and state_dtypes.has_codes(asked))

    def _change_of_form(self, slot: Slot, record: Record) -> str | None:
        leaf = self.plan.by_key.get(slot.leaf) if slot.leaf and slot.is_variable else None
        if leaf is None or (leaf.position is not None) == (record in self.stored.origins):
            return None
        return "into a stack" if leaf.position else "out of a stack"

    def report(self) -> MigrationReport:
        dtypes = {variable_slot(self.plan, key): dtype for key, (_, dtype) in self._like.items()}
        dtypes |= {entry.slot: entry.dtype for entry in _without_scales(self.plan)}
        # One framework's model has RNG state where the other's has none, and only a TrainState has further fields.
        never_stored = {RNGS} - set(map(_collection, self.stored.by_slot))
        not_asked_for = {RNGS, FIELDS} - set(map(_collection, dtypes))
        kept, moved, fresh = _ReportLines(), _ReportLines(), _ReportLines()
        for slot, dtype in dtypes.items():
            record = self.sources.get(slot)
            is_layer = slot.leaf in self.plan.by_key and self.plan.by_key[slot.leaf].position is not None
            if record is None or slot in self._seeded:
                if _collection(slot) not in never_stored:
                    fresh.add(", since ".join(filter(None, (describe(slot), self._stale.get(slot)))), is_layer)
                continue
            form = self._change_of_form(slot, record)
            same = record.slot._replace(cohort=0) == slot._replace(cohort=0) and self._keeps_its_type(record, dtype)
            if same and not form:
                kept.add(describe(slot), is_layer)
            else:
                changes = ", ".join(filter(None, (describe(slot), form, _origin(record, slot, dtype))))
                moved.add(changes, is_layer or record in self.stored.origins)
        dropped = _ReportLines()
        for record in self.stored.records:
            if record not in self._used and _collection(record.slot) not in not_asked_for:
                dropped.add(describe(record.slot), record in self.stored.origins)
        return MigrationReport(*(lines.folded() for lines in (kept, moved, fresh, dropped)))


class _ReportLines:
    """Those of a report. The layers of a stack share one."""

    def __init__(self) -> None:
        self._alike: dict[object, list[str]] = defaultdict(list)

    def add(self, line: str, is_layer: bool) -> None:
        self._alike[render.shape_of(line) if is_layer else len(self._alike)].append(line)

    def folded(self) -> list[str]:
        return list(map(render.folded, self._alike.values()))


def _without_scales(plan: Plan) -> Iterator[ArraySpec]:
    return (entry for entry in state_spec.of(plan).entries if not entry.slot.is_scale)


def _collection(slot: Slot) -> str | None:
    return slot.leaf[0] if slot.leaf else None


def _origin(record: Record, slot: Slot, dtype: np.dtype) -> str:
    old, changes = record.slot, []
    if old.leaf and old.leaf != slot.leaf:
        changes.append(f"renamed from {label(old.leaf)}")
    if old.owner != slot.owner:
        before, after = (f"learner '{name}'" if name else "no learner" for name in (old.owner, slot.owner))
        changes.append(f"from {before} to {after}")
    if old.kind != slot.kind:
        changes.append(f"cast from {record.dtype} master weights to {dtype}")
    elif record.dtype != str(dtype):
        changes.append(f"cast from {record.dtype} to {dtype}")
    return ", ".join(changes)


class Cohort(NamedTuple):
    leaves: list[LeafKey]
    sources: dict[Slot, Record]
    """Empty for leaves that start afresh."""


def _cohorts(stored: Stored, entries: Sequence[ArraySpec], ancestor: str | None) -> list[Cohort]:
    """The stored state for one link of an optax chain. `ancestor` is the stored learner that its own continues.

    Moments mean something only together with the count that they were made under, and optax keeps one count for a whole
    tree. So leaves whose stored counts agree form a cohort with an optax state of its own, and new leaves form another.
    """
    shared = [entry for entry in entries if entry.slot.leaf is None]
    by_leaf: dict[LeafKey, list[ArraySpec]] = defaultdict(list)
    for entry in entries:
        if entry.slot.leaf:
            by_leaf[entry.slot.leaf].append(entry)
    if not by_leaf:
        return [Cohort([], _shared_sources(stored, shared, ancestor, cohort=0) or {})]

    by_counts: dict[tuple[int, ...], Cohort] = {}
    newcomers = Cohort([], {})
    for key, own in by_leaf.items():
        sources = {entry.slot: record for entry in own for record in _if_it_fits(stored.of_leaf(entry.slot), entry)}
        counts: dict[Slot, Record] | None = {}
        if shared and len(sources) < len(own):
            counts = None
        elif shared:
            donor = sources[own[0].slot].slot
            counts = _shared_sources(stored, shared, donor.owner, donor.cohort)
        if counts is None:
            newcomers.leaves.append(key)
            continue
        cohort = by_counts.setdefault(tuple(record.checksum for record in counts.values()), Cohort([], {}))
        cohort.leaves.append(key)
        cohort.sources.update(sources)
        cohort.sources.update(counts)
    return [*by_counts.values(), newcomers] if newcomers.leaves else list(by_counts.values())


def _if_it_fits(record: Record | None, entry: ArraySpec) -> list[Record]:
    return [record] if record and not conflict(record, entry.shape, entry.dtype) else []


def _shared_sources(
    stored: Stored, shared: Sequence[ArraySpec], learner: str | None, cohort: int
) -> dict[Slot, Record] | None:
    """All of them, or None."""
    found = {
        entry.slot: record
        for entry in shared
        for record in _if_it_fits(stored.of_learner(learner, entry.slot._replace(cohort=cohort)), entry)
    }
    return found if len(found) == len(shared) else None
