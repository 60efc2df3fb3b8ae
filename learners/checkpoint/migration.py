"""Where each array of a restored run comes from: a stored array, layers of several, or a fresh start."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

from learners.checkpoint import splicing
from learners.checkpoint.manifest import Manifest, Record
from learners.checkpoint.matching import Matching, variable_slot
from learners.checkpoint.splicing import Splice
from learners.checkpoint.stored import Renames, Stored, matches_any
from learners.checkpoint.unstacking import Span
from learners.errors import CheckpointError
from learners.plan import Key, Plan
from learners.planning import blueprint, stacks
from learners.planning.blueprint import Entry
from learners.state import Slot
from learners.variables.containers import Value, type_of


class Migration:
    """Where each array of a restored run comes from.

    Attributes:
        plan: the new plan, with the cohorts that the stored counts call for.
        sources: what is behind each slot. A slot without one starts as in `init`.
    """

    def __init__(self, records: Sequence[Record], plan: Plan, like: Mapping[Key, Value], renames: Renames) -> None:
        # Scanned or not, both sides are matched as their unrolled twins.
        twin, self.stored = plan.unrolled, Stored(records, plan, renames)
        types = {key: type_of(value) for key, value in like.items() if key not in plan.types} | twin.types
        self._matching = Matching(self.stored, twin, types)
        twin, self.report = self._matching.plan, self._matching.report()
        self.plan = dataclasses.replace(plan, leaves=stacks.join(twin).leaves, cohorts=twin.cohorts)

        found = {variable_slot(self.plan, key): self._of_variable(key) for key in like}
        for entry in blueprint.of(self.plan).entries:
            found |= {} if entry.slot.is_scale else self._with_scale(entry, self._of_state(entry))
        self.sources = {slot: source for slot, source in found.items() if source is not None}

    @property
    def records(self) -> list[Record]:
        """The stored arrays that it reads."""
        spans = (x.spans if isinstance(x, Splice) else [Span(x)] for x in self.sources.values())
        return [span.record for each in spans for span in each]

    def _of_variable(self, key: Key) -> Record | Splice | None:
        runs = [leaf for leaf in self.plan.within.get(key, ()) if leaf.layers]
        keys = [layer.key for run in runs for layer in run.layers] or [key]
        return self._source([variable_slot(self._matching.plan, key) for key in keys], runs[0].axis if runs else None)

    def _of_state(self, entry: Entry) -> Record | Splice | None:
        leaf = self.plan.by_key[entry.slot.leaf] if entry.slot.leaf else None
        if leaf is None or not leaf.layers:
            return self._source([entry.slot], None)
        return self._source([entry.slot._replace(leaf=x.key) for x in leaf.layers], leaf.axis_in(entry.shape))

    def _with_scale(self, entry: Entry, source: Record | Splice | None) -> dict[Slot, Record | Splice | None]:
        """Codes are read as they are if their rows stay the same. Otherwise a splice converts them by their values."""
        if not isinstance(source, Record) or not (entry.has_scale or source.scale):
            return {entry.slot: source}
        assert entry.slot.leaf is not None
        same_rows = source.layer_axis == self.plan.by_key[entry.slot.leaf].layer_axis
        if entry.has_scale and source.dtype == str(entry.dtype) and same_rows:
            return {entry.slot: source, entry.slot.scale: source.scale}
        return {entry.slot: Splice((Span(source),), None, len(source.shape))}

    def _source(self, slots: list[Slot], axis: int | None) -> Record | Splice | None:
        records = map(self._matching.sources.get, slots)
        return splicing.source_of([record and self.stored.span(record) for record in records], axis)


def migrate_once(
    manifest: Manifest, plan: Plan, like: Mapping[Key, Value], renames: Renames
) -> tuple[Migration, list[str]]:
    """Leaves out the renames that the step has been through, since a preempted job is started again as it was.

    Also returns those of them that would have changed something.
    """
    done = [pattern for pattern, new in renames.items() if [pattern, new] in manifest.renames]
    if done:
        with contextlib.suppress(CheckpointError):  # a leaf has changed its shape again, so the rename is meant
            rest = {pattern: new for pattern, new in renames.items() if pattern not in done}
            migration = Migration(manifest.records, plan, like, rest)
            return migration, [pattern for pattern in done if matches_any(pattern, migration.stored.records)]
    return Migration(manifest.records, plan, like, renames), []
