"""Finds the stored state for one stage of an optax chain.

Moments mean something only together with the count that they were made under, and optax keeps one count for a whole
tree. So leaves whose stored counts agree form a cohort with an optax state of its own, and new leaves form another.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from learners.checkpoint.manifest import Record
from learners.checkpoint.stored import Stored, conflict
from learners.core.plan import Key
from learners.core.planning.blueprint import Entry
from learners.core.slots import Slot


class Cohort(NamedTuple):
    leaves: list[Key]
    sources: dict[Slot, Record]
    """Empty for leaves that start afresh."""


def find(stored: Stored, entries: Sequence[Entry], ancestor: str | None) -> list[Cohort]:
    """`entries` are those of a stage with one cohort, and `ancestor` is the stored learner that its own continues."""
    shared = [entry for entry in entries if entry.slot.leaf is None]
    by_leaf: dict[Key, list[Entry]] = defaultdict(list)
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


def donors(cohorts: Sequence[Cohort]) -> set[str]:
    """The stored learners that some state comes from."""
    return {record.slot.owner for cohort in cohorts for record in cohort.sources.values()}


def _if_it_fits(record: Record | None, entry: Entry) -> list[Record]:
    return [record] if record and not conflict(record, entry.shape, entry.dtype) else []


def _shared_sources(
    stored: Stored, shared: Sequence[Entry], learner: str | None, cohort: int
) -> dict[Slot, Record] | None:
    """All of them, or None."""
    found = {
        entry.slot: record
        for entry in shared
        for record in _if_it_fits(stored.of_learner(learner, entry.slot._replace(cohort=cohort)), entry)
    }
    return found if len(found) == len(shared) else None
