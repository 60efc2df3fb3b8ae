"""Decides which stored array fills each array of the run that is being restored. It reads only the manifest.

A `Slot` names an array by its meaning, such as "Adam's `mu` for `head/kernel`, in learner `rest`". A `Record` describes
a stored array. Matching gives each slot of the new run one of three outcomes:

- It is *carried over* from the record with the same meaning, even if another learner owned that record.
- It is *seeded* from a record with another meaning, as a new average starts from the stored weights.
- It gets no record, and starts as in `init`.

State that belongs to a leaf follows that leaf to its new learner. State that all leaves of a learner share, such as the
clock, comes from the learner's *predecessor*: the stored learner that it continues. A learner has two counters.
Its "clock" counts the accepted steps that included it, and sets its schedules. "updates" counts those on which it ran.

Two more terms occur here. Stored state is *stale* if it still fits, but means something else under the new config, as a
momentum does once the gradients ahead of it are scaled. Leaves whose optimizer state has the same step count form a
*cohort*, and each cohort gets an optax state of its own, so that Adam's bias correction stays right for all of them.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from learners.checkpoint.manifest import Record
from learners.checkpoint.migration import report_lines, stale
from learners.checkpoint.migration.cohorts import Cohort, find_cohorts, group_by_leaf
from learners.checkpoint.migration.record_index import RecordIndex, type_mismatch
from learners.config.calls import TransformSpec
from learners.core.gradients import state_owners
from learners.core.parts.optimizer import Optimizer, algorithms
from learners.core.plan import PARAMS, LeafKey, Plan, Shape, TransformCohorts, label
from learners.core.planning import state_spec
from learners.core.planning.state_spec import ArraySpec
from learners.core.state import CLOCK, COUNTER, VARIABLE, Slot
from learners.errors import CheckpointError, bullets, listing

# The run's count of accepted steps.
_APPLIED_STEPS = Slot(COUNTER, name="applied")


def variable_slot(plan: Plan, key: LeafKey) -> Slot:
    """Returns the slot of a model's variable. Its owner is the learner that trains the variable, if there is one."""
    learner = plan.by_key[key].learner if key in plan.by_key else None
    return Slot(VARIABLE, learner or "", leaf=key)


@dataclasses.dataclass
class MigrationReport:
    """What a restore did with the arrays of a run. The layers of a scanned array share one line.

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
    """The arrays that have the same values as before, in the same role."""
    moved: list[str] = dataclasses.field(default_factory=list)
    """The arrays that were carried over to another path, learner or dtype."""
    fresh: list[str] = dataclasses.field(default_factory=list)
    """The arrays that started afresh."""
    dropped: list[str] = dataclasses.field(default_factory=list)
    """The stored arrays that are no longer used."""

    @property
    def changed(self) -> bool:
        """Whether anything was moved, started afresh or dropped."""
        return bool(self.moved or self.fresh or self.dropped)

    def __str__(self) -> str:
        sections = [f"Kept {len(self.kept)} arrays."]
        for title, lines in (("Moved", self.moved), ("Started afresh", self.fresh), ("Dropped", self.dropped)):
            if lines:
                sections.append(f"{title} ({len(lines)}):{bullets(lines)}")
        return "\n".join(sections)


class Matching:
    """The stored record for each slot of a run. The constructor does the matching, or raises a CheckpointError.

    Args:
        stored: the checkpoint's records. Those that the new config makes stale are removed from this index.
        plan: the new run's plan, unrolled so that each layer of a stack is a leaf.
        variable_types: the shape and dtype of each variable to restore, including those outside the plan.
        old_config: the config that the checkpoint was saved with.

    Attributes:
        sources: the record to read for each slot that is carried over or seeded.
        plan: the given plan, with the cohorts that the stored optimizer state calls for.
    """

    def __init__(
        self,
        stored: RecordIndex,
        plan: Plan,
        variable_types: Mapping[LeafKey, tuple[Shape, np.dtype]],
        old_config: Mapping[str, Any],
    ) -> None:
        self.stored = stored
        self.plan = plan
        self.sources: dict[Slot, Record] = {}
        self._variable_types = variable_types
        self._seeded_slots: set[Slot] = set()
        self._used_records: set[Record] = set()

        self._stale_reasons = stale.find(stored, plan, old_config)
        for slot in self._stale_reasons:
            stored.forget(slot)

        self._match_variables()
        self._predecessors = {learner: self._find_predecessor(learner) for learner in plan.owned}
        self._match_counters_and_averages()
        cohorts = self._match_learners()
        self.plan = dataclasses.replace(plan, cohorts=cohorts)

    def report(self) -> MigrationReport:
        """Returns what a restore with this matching keeps, moves, starts afresh and drops."""
        dtypes = {variable_slot(self.plan, key): dtype for key, (_, dtype) in self._variable_types.items()}
        dtypes |= {array_spec.slot: array_spec.dtype for array_spec in _state_arrays(self.plan)}
        carried = {slot: record for slot, record in self.sources.items() if slot not in self._seeded_slots}

        kept, moved = report_lines.kept_and_moved(self.stored, self.plan, dtypes, carried)
        fresh_slots = [slot for slot in dtypes if slot not in carried]
        fresh = report_lines.fresh(self.stored, self.plan, fresh_slots, self._stale_reasons)
        unused_records = [record for record in self.stored.records if record not in self._used_records]
        dropped = report_lines.dropped(self.stored, unused_records, new_slots=dtypes.keys())
        return MigrationReport(kept, moved, fresh, dropped)

    def may_need_rename(self) -> bool:
        """Returns whether some parameters are new and others are gone, as they are when a module has a new name."""
        stored_params = [record for record in self.stored.records if _is_param(record.slot)]
        new_slots = [variable_slot(self.plan, key) for key in self._variable_types]
        some_are_gone = any(record not in self._used_records for record in stored_params)
        some_are_new = any(_is_param(slot) and slot not in self.sources for slot in new_slots)
        return some_are_gone and some_are_new

    def _set_source(self, slot: Slot, record: Record | None, seed: Record | None = None) -> None:
        """Carries `record` over into a slot, or else seeds the slot from `seed`. With neither, it starts afresh."""
        if record is not None:
            self.sources[slot] = record
            self._used_records.add(record)
        elif seed is not None:
            self.sources[slot] = seed
            self._seeded_slots.add(slot)

    def _match_variables(self) -> None:
        """Matches the model's variables by path, and raises for another shape, or a dtype that cannot be cast."""
        problems = []
        for key, (shape, dtype) in self._variable_types.items():
            record = self.stored.variable(key)
            if record is None:
                continue
            mismatch = type_mismatch(record, shape, dtype)
            if mismatch:
                problems.append(f"{label(key)}: {mismatch}")
            # A variable that changes its dtype is cast from its master weights, if any, since they have more digits.
            source = record if record.dtype == str(dtype) else self.stored.weights(key)
            self._set_source(variable_slot(self.plan, key), source)
            self._used_records.add(record)
        if problems:
            raise CheckpointError(
                f"These variables do not fit the checkpoint:{bullets(problems)}\n"
                "To start them afresh, restore with `migrate=True, rename={'their/path': None}`. "
                "To keep the stored part of a larger variable of the model, restore with `grow='its/path'`."
            )

    def _find_predecessor(self, learner: str) -> str | None:
        """Returns the stored learner that a learner continues, or None if it continues none.

        That is the stored learner of the same name, or else the one that trained most of its leaves, if any did.
        """
        if self.stored.counter(learner, "clock") is not None:
            return learner
        old_owners = self.stored.owners
        leaves_per_owner = Counter(old_owners[leaf.key] for leaf in self.plan.owned[learner] if leaf.key in old_owners)
        if not leaves_per_owner:
            return None
        # Checksums tell whether the clocks are equal, without reading an array.
        clocks = {self.stored.by_slot[Slot(CLOCK, owner, "clock")].checksum for owner in leaves_per_owner}
        if len(clocks) > 1:
            raise CheckpointError(
                f"Learner '{learner}' merges {listing(leaves_per_owner)}, whose clocks differ, so its schedules have "
                "no step to go on from. Give it the name of the one whose clock it should keep."
            )
        main_owner, _ = leaves_per_owner.most_common(1)[0]
        return main_owner

    def _match_counters_and_averages(self) -> None:
        """Matches the state that belongs to no learner. An average is known by its name, and a new one is seeded."""
        for array_spec in _state_arrays(self.plan):
            slot = array_spec.slot
            if slot.learner is None:
                self._set_source(slot, self.stored.by_slot.get(slot), seed=self._seed_for_average(slot))

    def _seed_for_average(self, slot: Slot) -> Record | None:
        """Returns the record that a new average's copy of a leaf, or its clock, starts from. None for other slots."""
        if slot.leaf:
            return self.stored.weights(slot.leaf)
        if slot.name == "clock":
            return self._clock_for_new_average(slot.owner)
        return None

    def _clock_for_new_average(self, average: str) -> Record | None:
        """Returns the stored counter that an average's clock would equal, had the average been there from the start."""
        followed_learner = self.plan.config.averages[average].follows
        if followed_learner:  # such an average ticks only when that learner runs
            return self.stored.counter(self._predecessors.get(followed_learner), "updates")

        old_learners = {self._predecessors[leaf.learner] for leaf in self.plan.averaged[average] if leaf.learner}
        if len(old_learners) == 1:
            clock = self.stored.counter(old_learners.pop(), "clock")
            if clock is not None:
                return clock
        return self.stored.by_slot[_APPLIED_STEPS]

    def _match_learners(self) -> tuple[TransformCohorts, ...]:
        """Matches the state of every learner. Returns the cohorts of the optax transforms that need more than one."""
        by_learner_and_part: dict[tuple[str, str], list[ArraySpec]] = defaultdict(list)
        for array_spec in _state_arrays(self.plan):
            slot = array_spec.slot
            by_learner_and_part[slot.owner, slot.kind].append(_decoded(array_spec))

        cohorts: list[TransformCohorts] = []
        for learner in self.plan.owned:
            self._match_clocks(learner)
            cohorts += self._match_optimizer(learner, by_learner_and_part[learner, Optimizer.name])
            for part in state_owners(self.plan, learner):
                if not isinstance(part, Optimizer):
                    self._match_part(learner, by_learner_and_part[learner, part.name])
        return tuple(cohorts)

    def _match_clocks(self, learner: str) -> None:
        """Gives a learner its predecessor's counters. Without one, its clock is the run's count of accepted steps."""
        predecessor = self._predecessors[learner]
        clock = self.stored.counter(predecessor, "clock")
        updates = self.stored.counter(predecessor, "updates")
        self._set_source(Slot(CLOCK, learner, "clock"), clock, seed=self.stored.by_slot[_APPLIED_STEPS])
        self._set_source(Slot(CLOCK, learner, "updates"), updates)

    def _match_optimizer(self, learner: str, array_specs: Sequence[ArraySpec]) -> list[TransformCohorts]:
        """Matches the state of a learner's optax chain, one transform at a time.

        Returns the cohorts of each transform whose leaves cannot all share one step count. `cohorts.py` says why.
        """
        chain = self.plan.config.learners[learner].optimizer
        split_transforms = []
        # `algorithms` numbers a transform that occurs twice, so each name is unique in the chain.
        for position, (transform, algorithm) in enumerate(zip(chain.transforms, algorithms(chain), strict=True)):
            transform_arrays = [array_spec for array_spec in array_specs if array_spec.slot.algorithm == algorithm]
            cohorts = find_cohorts(self.stored, transform_arrays, self._predecessors[learner])
            self._check_coupled_leaves(learner, transform, transform_arrays, cohorts)
            for number, cohort in enumerate(cohorts):
                for slot, record in cohort.sources.items():
                    self._set_source(slot._replace(cohort=number), record)
            if len(cohorts) > 1:
                split_transforms.append(TransformCohorts(learner, position, tuple(cohort.paths for cohort in cohorts)))
        return split_transforms

    def _check_coupled_leaves(
        self, learner: str, transform: TransformSpec, array_specs: Sequence[ArraySpec], cohorts: Sequence[Cohort]
    ) -> None:
        """Checks that a transform which couples its leaves, as Prodigy does, has not gained or lost a leaf."""
        old_learners = {record.slot.owner for cohort in cohorts for record in cohort.sources.values()}
        if not old_learners:  # all of its state starts afresh
            return
        old_learner = min(old_learners)  # any one will do: if there are several, none had the same leaves
        is_unchanged = len(cohorts) == 1 and self._has_same_leaves(learner, old_learner)
        if not is_unchanged and state_spec.couples_leaves(transform, array_specs):
            raise CheckpointError(
                f"Learner '{learner}': {transform.name} couples its leaves, so none can be added to its state or "
                "removed. Keep its leaves as they were and give new ones a learner of their own; or start it "
                "afresh with `load_variables` and `init`."
            )

    def _match_part(self, learner: str, array_specs: Sequence[ArraySpec]) -> None:
        """Matches the state of one part of a learner other than its optimizer, such as lookahead or K-FAC.

        The arrays that the leaves share are carried over only if they still describe all of the leaves.
        """
        predecessor = self._predecessors[learner]
        shared_arrays, arrays_by_leaf = group_by_leaf(array_specs)
        if arrays_by_leaf:
            is_leaf_complete = [self._match_leaf_of_part(leaf_arrays) for leaf_arrays in arrays_by_leaf.values()]
            keeps_shared_arrays = all(is_leaf_complete)
        else:
            keeps_shared_arrays = self._has_same_leaves(learner, predecessor)

        if keeps_shared_arrays:
            for array_spec in shared_arrays:
                self._set_source(array_spec.slot, self.stored.of_learner(predecessor, array_spec.slot))

    def _match_leaf_of_part(self, array_specs: Sequence[ArraySpec]) -> bool:
        """Matches the arrays that a part keeps for one leaf, and returns whether all of them are stored.

        They are carried over all together or not at all. Copies of the weights are the exception: a stored copy is
        always carried over, and a new one is seeded from the weights.
        """
        records = self.stored.fitting_leaf_state(array_specs)
        is_complete = len(records) == len(array_specs)
        for array_spec in array_specs:
            slot = array_spec.slot
            if array_spec.copy_of:
                self._set_source(slot, records.get(slot), seed=self.stored.weights(array_spec.copy_of))
            elif is_complete:
                self._set_source(slot, records[slot])
        return is_complete

    def _has_same_leaves(self, learner: str, old_learner: str | None) -> bool:
        """Returns whether a learner trains exactly the leaves that a stored learner trained."""
        return {leaf.key for leaf in self.plan.owned[learner]} == self.stored.leaves_of(old_learner)


def _state_arrays(plan: Plan) -> list[ArraySpec]:
    """Returns the arrays of a plan's state. The scales of int8 codes are left out, since they go with their codes."""
    return [array_spec for array_spec in state_spec.of(plan).entries if not array_spec.slot.is_scale]


def _decoded(array_spec: ArraySpec) -> ArraySpec:
    """Returns a float32 spec in place of one for int8 codes, since codes can be made from any floating-point array."""
    return array_spec._replace(dtype=np.dtype("float32")) if array_spec.has_scale else array_spec


def _is_param(slot: Slot) -> bool:
    return slot.kind == VARIABLE and slot.leaf is not None and slot.leaf[0] == PARAMS
