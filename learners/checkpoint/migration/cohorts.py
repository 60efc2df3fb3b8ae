"""Groups the leaves of an optax transform by the step count that their stored state was made under.

Adam's moments mean something only together with their count, which sets the bias correction. But optax keeps one count
for a whole tree. If a leaf is unfrozen at step 1,000, its moments need a count of 0 while the other leaves need 1,000.
So the leaves whose stored counts agree form a *cohort*, which gets an optax state of its own. New leaves form another.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from learners.checkpoint.manifest import Record
from learners.checkpoint.migration.record_index import RecordIndex, type_mismatch
from learners.core.plan import LeafKey
from learners.core.planning.state_spec import ArraySpec
from learners.core.state import Slot


class Cohort(NamedTuple):
    """Leaves that share one optax state."""

    leaves: list[LeafKey]
    sources: dict[Slot, Record]
    """The stored record for each array of that state. Empty if the leaves start afresh."""

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(path for _, path in self.leaves)


def find_cohorts(stored: RecordIndex, array_specs: Sequence[ArraySpec], predecessor: str | None) -> list[Cohort]:
    """Returns the cohorts of one optax transform, with their stored state. The cohort of new leaves comes last.

    Args:
        stored: the checkpoint's records.
        array_specs: the arrays of the transform's state.
        predecessor: the stored learner that the transform's learner continues.
    """
    shared_arrays, arrays_by_leaf = group_by_leaf(array_specs)
    if not arrays_by_leaf:  # as with a schedule, whose only state is its count
        sources = _find_shared_records(stored, shared_arrays, predecessor, cohort_number=0)
        return [Cohort([], sources or {})]

    cohorts_by_counts: dict[tuple[int, ...], Cohort] = {}
    new_leaves = []
    for key, leaf_arrays in arrays_by_leaf.items():
        leaf_records = stored.fitting_leaf_state(leaf_arrays)
        count_records = _find_counts_of_leaf(stored, shared_arrays, leaf_arrays, leaf_records)
        if count_records is None:
            new_leaves.append(key)
            continue
        # Checksums tell whether two counts are equal, without reading an array.
        counts = tuple(record.checksum for record in count_records.values())
        cohort = cohorts_by_counts.setdefault(counts, Cohort([], {}))
        cohort.leaves.append(key)
        cohort.sources.update(leaf_records)
        cohort.sources.update(count_records)

    cohorts = list(cohorts_by_counts.values())
    if new_leaves:
        cohorts.append(Cohort(new_leaves, {}))
    return cohorts


def group_by_leaf(array_specs: Sequence[ArraySpec]) -> tuple[list[ArraySpec], dict[LeafKey, list[ArraySpec]]]:
    """Returns the arrays that all leaves share, such as Adam's count, and the arrays of each leaf, such as moments."""
    shared_arrays = []
    arrays_by_leaf = defaultdict(list)
    for array_spec in array_specs:
        if array_spec.slot.leaf is None:
            shared_arrays.append(array_spec)
        else:
            arrays_by_leaf[array_spec.slot.leaf].append(array_spec)
    return shared_arrays, arrays_by_leaf


def _find_counts_of_leaf(
    stored: RecordIndex,
    shared_arrays: Sequence[ArraySpec],
    leaf_arrays: Sequence[ArraySpec],
    leaf_records: dict[Slot, Record],
) -> dict[Slot, Record] | None:
    """Returns the records of the shared arrays that a leaf's state was made under. None if the leaf must start afresh.

    `leaf_records` has a record for each of `leaf_arrays` that is stored.
    """
    if not shared_arrays:  # without a count, as in plain momentum, old and new leaves can share one state
        return {}
    if len(leaf_records) < len(leaf_arrays):
        return None
    old_slot = leaf_records[leaf_arrays[0].slot].slot
    return _find_shared_records(stored, shared_arrays, old_slot.owner, old_slot.cohort)


def _find_shared_records(
    stored: RecordIndex, shared_arrays: Sequence[ArraySpec], old_learner: str | None, cohort_number: int
) -> dict[Slot, Record] | None:
    """Returns the record of each shared array in one cohort of a stored learner. None if any is missing or unfit."""
    records = {}
    for array_spec in shared_arrays:
        record = stored.of_learner(old_learner, array_spec.slot._replace(cohort=cohort_number))
        if record is None or type_mismatch(record, array_spec.shape, array_spec.dtype):
            return None
        records[array_spec.slot] = record
    return records
