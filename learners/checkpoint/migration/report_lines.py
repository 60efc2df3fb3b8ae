"""Words the lines of a `MigrationReport`, and decides which differences count as a move."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from learners.checkpoint.manifest import FIELDS, Record
from learners.checkpoint.migration.record_index import RecordIndex
from learners.core.parts import describe
from learners.core.plan import RNGS, Plan, label
from learners.core.state import CLOCK, Slot
from learners.optimizers import state_dtypes
from learners.reports import render


def kept_and_moved(
    stored: RecordIndex, plan: Plan, dtypes: Mapping[Slot, np.dtype], carried: Mapping[Slot, Record]
) -> tuple[list[str], list[str]]:
    """Returns the lines for the arrays that are carried over unchanged, and for those carried over with a change.

    Args:
        stored: the checkpoint's records.
        plan: the new run's unrolled plan.
        dtypes: the dtype of every slot of the new run, in the order of the report.
        carried: the record of each slot that is carried over.
    """
    kept = _Lines()
    moved = _Lines()
    for slot, dtype in dtypes.items():
        if slot not in carried:
            continue
        record = carried[slot]
        is_layer = _is_layer(plan, slot)
        was_layer = record in stored.origins
        changes_stacking = slot.is_variable and slot.leaf in plan.by_key and is_layer != was_layer
        is_same_slot = record.slot._replace(cohort=0) == slot._replace(cohort=0)
        if is_same_slot and _counts_as_same_dtype(plan, record, dtype) and not changes_stacking:
            kept.add(describe(slot), is_layer)
            continue

        phrases = [describe(slot)]
        if changes_stacking:
            phrases.append("into a stack" if is_layer else "out of a stack")
        phrases += _describe_changes(record, slot, dtype)
        moved.add(", ".join(phrase for phrase in phrases if phrase), is_layer or was_layer)
    return kept.folded(), moved.folded()


def fresh(stored: RecordIndex, plan: Plan, slots: Iterable[Slot], stale_reasons: Mapping[Slot, str]) -> list[str]:
    """Returns the lines for slots that start afresh, with the reason wherever stored state was stale."""
    # A Linen model has no RNG state among its variables, so an NNX model that restores it is not missing any.
    ignored_collections = {RNGS} - {_collection(slot) for slot in stored.by_slot}
    lines = _Lines()
    for slot in slots:
        if _collection(slot) in ignored_collections:
            continue
        line = describe(slot)
        if slot.kind == CLOCK and slot.name == "clock":
            line += ", at the run's count of updates, so its schedules do not restart"
        reason = stale_reasons.get(slot._replace(cohort=0))  # staleness is found before there are cohorts
        if reason:
            line += f", since {reason}"
        lines.add(line, _is_layer(plan, slot))
    return lines.folded()


def dropped(stored: RecordIndex, unused_records: Iterable[Record], new_slots: Iterable[Slot]) -> list[str]:
    """Returns the lines for records that the new run does not use."""
    # Only an NNX model has a place for RNG state, and only a TrainState has one for further fields.
    ignored_collections = {RNGS, FIELDS} - {_collection(slot) for slot in new_slots}
    lines = _Lines()
    for record in unused_records:
        if _collection(record.slot) not in ignored_collections:
            lines.add(describe(record.slot), is_layer=record in stored.origins)
    return lines.folded()


class _Lines:
    """One list of a report. The layers of a stack are folded into one line, as in `blocks/{0..11}/kernel`."""

    def __init__(self) -> None:
        self._groups: dict[object, list[str]] = defaultdict(list)

    def add(self, line: str, is_layer: bool) -> None:
        # Layers are grouped by their line without its numbers. Any other line gets a group that no other has.
        group = render.text_around_numbers(line) if is_layer else len(self._groups)
        self._groups[group].append(line)

    def folded(self) -> list[str]:
        return [render.fold_paths(lines) for lines in self._groups.values()]


def _is_layer(plan: Plan, slot: Slot) -> bool:
    """Returns whether a slot belongs to one layer of a stack."""
    return slot.leaf in plan.by_key and plan.by_key[slot.leaf].position is not None


def _collection(slot: Slot) -> str | None:
    return slot.leaf[0] if slot.leaf else None


def _counts_as_same_dtype(plan: Plan, record: Record, dtype: np.dtype) -> bool:
    """Returns whether a record has this dtype, or differs from it for a reason that should not need `migrate=True`."""
    if record.dtype == str(dtype):
        return True
    # Up to format 2, the library's own scalars were float32 even beside float64 weights.
    if record.slot.leaf is None and record.dtype == "float32" and str(dtype) == "float64":
        return True

    options = plan.config.learners.get(record.slot.learner or "")
    state_dtype = options.state_dtype if options else None
    # The first release let `state_dtype` narrow more than the moments. Those arrays are now widened again.
    if record.dtype == state_dtype:
        return True
    # The config still asks for codes, but `stacks` has shown that a quantized matrix was a stack of vectors.
    return record.scale is not None and state_dtypes.has_codes(state_dtype)


def _describe_changes(record: Record, slot: Slot, dtype: np.dtype) -> list[str]:
    """Returns a phrase for each of the path, the learner and the dtype that differs between a record and its slot."""
    old_slot = record.slot
    changes = []
    if old_slot.leaf and old_slot.leaf != slot.leaf:
        changes.append(f"renamed from {label(old_slot.leaf)}")
    if old_slot.owner != slot.owner:
        move = f"from {_describe_owner(old_slot)}"
        if slot.is_variable:  # the description of any other array names its new learner
            move += f" to {_describe_owner(slot)}"
        changes.append(move)
    if old_slot.kind != slot.kind:
        changes.append(f"cast from {record.dtype} master weights to {dtype}")
    elif record.dtype != str(dtype):
        changes.append(f"cast from {record.dtype} to {dtype}")
    return changes


def _describe_owner(slot: Slot) -> str:
    return f"learner '{slot.owner}'" if slot.owner else "no learner"
