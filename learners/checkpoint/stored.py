"""The records of a manifest, under their new paths, to be looked up by meaning."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
import regex

from learners.checkpoint.manifest import Record
from learners.checkpoint.unstacking import Span, Unstacker
from learners.config import patterns
from learners.errors import CheckpointError, ConfigError, listing
from learners.parts.master import MasterWeights
from learners.plan import Key, Plan, Shape, label, type_name
from learners.state import CLOCK, VARIABLE, Slot

Renames = Mapping[str, str | None]


class Stored:
    """Given a plan, it holds stacks layer by layer.

    Attributes:
        records: all of them, also those that a rename discards.
        origins: where the records of single layers lie.
    """

    def __init__(self, records: Sequence[Record], plan: Plan | None = None, renames: Renames | None = None) -> None:
        records = _with_scales(records)
        self.by_slot = {record.slot: record for record in records}
        self.origins: dict[Record, Span] = {}
        if plan is not None:
            # Before the rename, so that it can reach single layers; and after it, which may have led into a stack.
            unstacker = Unstacker(plan)
            self.by_slot = unstacker.split(_renamed(list(unstacker.split(self.by_slot).values()), renames or {}))
            self.origins = unstacker.origins
        split = {span.record for span in self.origins.values()}
        self.records = [record for record in (*records, *self.origins) if record not in split]
        self.owners = {slot.leaf: slot.owner for slot in self.by_slot if slot.is_variable and slot.leaf and slot.owner}
        """The learner that trained each leaf."""
        self._by_leaf = {_unowned(slot): x for slot, x in self.by_slot.items() if slot.leaf and not slot.of_average}

    def span(self, record: Record) -> Span:
        return self.origins.get(record) or Span(record)

    def of_leaf(self, slot: Slot) -> Record | None:
        """The record of a slot that belongs to a leaf, whichever learner had it."""
        return self._by_leaf.get(_unowned(slot))

    def of_learner(self, learner: str | None, slot: Slot) -> Record | None:
        """The record of a slot that leaves share, as this learner had it."""
        return None if learner is None else self.by_slot.get(slot._replace(owner=learner))

    def counter(self, learner: str | None, name: str) -> Record | None:
        return self.of_learner(learner, Slot(CLOCK, name=name))

    def variable(self, key: Key) -> Record | None:
        return self.of_leaf(Slot(VARIABLE, leaf=key))

    def weights(self, key: Key) -> Record | None:
        """The most precise copy of a variable."""
        return self.of_leaf(Slot(MasterWeights.name, leaf=key)) or self.variable(key)

    def leaves_of(self, learner: str | None) -> set[Key]:
        return {key for key, owner in self.owners.items() if owner == learner}


def conflict(record: Record, shape: Shape, dtype: np.dtype) -> str | None:
    """Why a record cannot become an array of this type, even by a cast between floating-point types."""
    castable = all(jnp.issubdtype(each, jnp.floating) for each in ((record.scale or record).type, dtype))
    if record.shape == shape and (record.dtype == str(dtype) or castable):
        return None
    return f"stored as {type_name(record.shape, record.dtype)}, but wanted as {type_name(shape, dtype)}"


def matches_any(pattern: str, records: Sequence[Record]) -> bool:
    return any(patterns.fullmatch(pattern, record.slot.leaf[1]) for record in records if record.slot.leaf)


def _with_scales(records: Sequence[Record]) -> list[Record]:
    """An int8 moment is matched as one array, like any other."""
    scales = {record.slot: record for record in records if record.slot.is_scale}
    return [record._replace(scale=scales.get(record.slot.scale)) for record in records if not record.slot.is_scale]


def _unowned(slot: Slot) -> Slot:
    return slot._replace(owner="", cohort=0)


def _renamed(records: Sequence[Record], renames: Renames) -> dict[Slot, Record]:
    paths = new_paths({record.slot.leaf[1] for record in records if record.slot.leaf}, renames)
    result: dict[Slot, Record] = {}
    origins: dict[Key, Key] = {}
    for record in records:
        old = record.slot.leaf
        if old is None:
            result[record.slot] = record
            continue
        path = paths.get(old[1], old[1])
        if path is None:
            continue
        new = old[0], path
        if origins.setdefault(new, old) != old:
            raise CheckpointError(f"rename: both {label(origins[new])} and {label(old)} would become {path}.")
        result[record.slot._replace(leaf=new)] = record
    return result


def new_paths(stored: set[str], renames: Renames) -> dict[str, str | None]:
    """The first pattern that fits a path applies, and None discards."""
    paths: dict[str, str | None] = {}
    for pattern, replacement in renames.items():
        try:
            matches = [patterns.fullmatch(pattern, path) for path in stored - paths.keys()]
            renamed = {match[0]: replacement and match.expand(replacement) for match in matches if match}
        except (regex.error, IndexError, ConfigError) as error:
            raise CheckpointError(
                f"rename: '{pattern}' -> '{replacement}' is not valid: {str(error).rstrip('.')}."
            ) from None
        if not renamed:
            raise CheckpointError(f"rename: '{pattern}' matches no whole path. Stored: {listing(sorted(stored))}.")
        paths |= renamed
    return paths
