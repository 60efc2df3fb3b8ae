"""The one matcher of stored names: records under their new paths, a stack's layer by layer, to look up by meaning."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from learners.checkpoint.manifest import Layers, Record
from learners.checkpoint.migration.renaming import Rename, routes
from learners.core.parts.master import MasterWeights
from learners.core.plan import LeafKey, LeafSpec, Plan, Shape, type_name, without_axis
from learners.core.planning import stacks
from learners.core.state import CLOCK, VARIABLE, Slot
from learners.errors import CheckpointError

Stacks = Mapping[LeafKey, tuple[Layers, Shape]]
"""How to split some stored variables, with their shapes."""


class Span(NamedTuple):
    """Neighbouring layers in a stored array."""

    record: Record
    axis: int | None = None
    """None if the array is one layer's, or one number for all of them."""
    start: int = 0
    length: int = 1

    def is_followed_by(self, layer: "Span") -> bool:
        return self.axis is not None and layer == Span(self.record, self.axis, self.start + self.length)


class Stored:
    """Given a plan, it splits what was stored as a stack, and what the plan's config takes for one.

    Attributes:
        records: all of them, also those that a rename discards.
        origins: where the records of single layers lie.
        owners: the learner that trained each leaf.
    """

    def __init__(self, records: Sequence[Record], plan: Plan | None = None, rename: Rename | None = None) -> None:
        scales = {record.slot: record for record in records if record.slot.is_scale}
        records = [x._replace(scale=scales.get(x.slot.scale)) for x in records if not x.slot.is_scale]
        self.by_slot = {record.slot: record for record in records}
        self.origins: dict[Record, Span] = {}
        if plan is not None:
            whole = self.by_slot
            self.by_slot = self._placed(plan, whole, rename, turned={})
            if turned := self._turned_stacks(plan):
                self.origins.clear()
                self.by_slot = self._placed(plan, whole, rename, turned)
        split = {span.record for span in self.origins.values()}
        self.records = [record for record in (*records, *self.origins) if record not in split]
        self.owners = {slot.leaf: slot.owner for slot in self.by_slot if slot.is_variable and slot.leaf and slot.owner}
        self._by_leaf = {unowned(slot): x for slot, x in self.by_slot.items() if slot.leaf and not slot.of_average}

    def span(self, record: Record | None) -> Span | None:
        return record and self.origins.get(record, Span(record))

    def of_leaf(self, slot: Slot) -> Record | None:
        """The record of a slot that belongs to a leaf, whichever learner had it."""
        return self._by_leaf.get(unowned(slot))

    def forget(self, slot: Slot) -> None:
        self.by_slot.pop(slot, None)
        self._by_leaf.pop(unowned(slot), None)

    def of_learner(self, learner: str | None, slot: Slot) -> Record | None:
        """The record of a slot that leaves share, as this learner had it."""
        return None if learner is None else self.by_slot.get(slot._replace(owner=learner))

    def counter(self, learner: str | None, name: str) -> Record | None:
        return self.of_learner(learner, Slot(CLOCK, name=name))

    def variable(self, key: LeafKey) -> Record | None:
        return self.of_leaf(Slot(VARIABLE, leaf=key))

    def weights(self, key: LeafKey) -> Record | None:
        """The most precise copy of a variable."""
        return self.of_leaf(Slot(MasterWeights.name, leaf=key)) or self.variable(key)

    def leaves_of(self, learner: str | None) -> set[LeafKey]:
        return {key for key, owner in self.owners.items() if owner == learner}

    def _placed(
        self, plan: Plan, whole: dict[Slot, Record], rename: Rename | None, turned: Stacks
    ) -> dict[Slot, Record]:
        """Split before the rename, so that it can reach single layers; and after it, which may lead into a stack."""
        return self._split(plan, renamed(self._split(plan, whole, turned).values(), rename), turned)

    def _turned_stacks(self, plan: Plan) -> Stacks:
        """The variables whose layers the config now seeks on another axis, though their stack has the same shapes."""
        found, reshaped = {}, set()
        for slot, record in self.by_slot.items():
            leaf = plan.unrolled.by_key.get(slot.leaf) if slot.is_variable and slot.leaf else None
            if leaf and leaf.position and record in self.origins and (old := self.origins[record].record).layers:
                if old.shape != leaf.position.stack.shape:
                    reshaped.add(old.layers.prefix)
                elif old.layers.axis != leaf.axis:
                    found[old.key] = old.layers._replace(axis=leaf.axis, owners=()), old.shape
        return {key: (layers, shape) for key, (layers, shape) in found.items() if layers.prefix not in reshaped}

    def _split(self, plan: Plan, records: Mapping[Slot, Record], turned: Stacks) -> dict[Slot, Record]:
        """The slots may have other paths than their records, after a rename."""
        undeclared = _undeclared_stacks(plan, records)
        result: dict[Slot, Record] = {}
        for slot, record in records.items():
            layers, axes, depth = record.layers, list[int | None](), 0
            if slot.leaf is None or record in self.origins:
                pass
            elif layers and (slot.leaf[0], layers.variable) in turned:
                layers, shape = turned[slot.leaf[0], layers.variable]
                if record.shape != shape or slot.leaf[1] != layers.variable:
                    continue  # it was made for the layers along the old axis
                axes, depth = [layers.axis], shape[layers.axis]
            elif layers and (slot.leaf[0], layers.variable) not in plan.unrolled.by_key:
                axes, depth = [layers.axis], record.shape[layers.axis]
            elif slot.leaf in undeclared:
                layers, shape = undeclared[slot.leaf]
                axes, depth = list(layer_axes(record.shape, shape, layers.axis)), shape[layers.axis]
            result |= self._layers(slot, record, layers, axes[0], depth) if layers and axes else {slot: record}
        return result

    def _layers(self, slot: Slot, record: Record, layers: Layers, axis: int | None, depth: int) -> dict[Slot, Record]:
        shape, result = record.shape if axis is None else without_axis(record.shape, axis), {}
        for index in range(depth):
            number = layers.start + index
            own = slot._replace(leaf=(record.key[0], layers.path_of(number)))
            own = own._replace(owner=layers.owners[index]) if layers.owners else own
            stored_as = own if slot == record.slot else record.slot
            result[own] = record._replace(slot=stored_as, shape=shape, layers=layers._replace(start=number))
            self.origins[result[own]] = Span(record, axis, index)
        return result


def unowned(slot: Slot) -> Slot:
    """The same for an array of one meaning, whichever learner and cohort it belongs to."""
    return slot._replace(owner="", cohort=0)


def _undeclared_stacks(plan: Plan, records: Mapping[Slot, Record]) -> Stacks:
    """The variables that were stored whole, by a run without `stacks` or in another format."""
    collections, variables = {collection for collection, _ in plan.variables}, []
    for slot, record in records.items() if plan.config.stacks else ():
        is_unknown = not record.layers and slot.leaf not in plan.unrolled.by_key
        if slot.is_variable and slot.leaf and slot.leaf[0] in collections and is_unknown:
            variables.append(LeafSpec(slot.leaf[0], (slot.leaf[1],), record.shape, record.type))
    found = {}
    for prefix, members in stacks.find(plan.config, variables).items():
        if stacks.has_one_depth(members) and not stacks.is_unrolled(prefix, members):
            for variable, _, axis in members:
                found[variable.key] = Layers(variable.path, prefix, axis % len(variable.shape), 0), variable.shape
    return found


def layer_axes(state: Shape, variable: Shape, axis: int) -> Iterator[int | None]:
    """Where the layers may lie in state that was made for a whole stack, the likeliest first."""
    if state[-len(variable) :] == variable:  # L-BFGS puts an axis for its history in front
        yield len(state) - len(variable) + axis
    if state in ((), (1,)):  # one number for the whole stack, from which each layer starts
        yield None
    for lost in reversed(range(len(variable))):  # Adafactor's statistics lack one axis
        if lost != axis and state == without_axis(variable, lost):
            yield axis - (lost < axis)


def conflict(record: Record, shape: Shape, dtype: np.dtype, kinds: Sequence[type] = ()) -> str | None:
    """Why a record cannot become an array of this type, even by a cast among real, complex or these kinds."""
    stored = (record.scale or record).type
    kinds = jnp.floating, jnp.complexfloating, *kinds
    castable = any(jnp.issubdtype(stored, kind) and jnp.issubdtype(dtype, kind) for kind in kinds)
    if record.shape == shape and (record.dtype == str(dtype) or castable):
        return None
    return f"stored as {type_name(record.shape, record.dtype)}, but wanted as {type_name(shape, dtype)}"


def renamed(records: Collection[Record], rename: Rename | None) -> dict[Slot, Record]:
    """By their new slots."""
    paths: dict[str, str] = {}
    for route in routes({record.key[1] for record in records if record.slot.leaf}, rename):
        if len(route.sources) > 1 or len(route.targets) > 1:
            raise CheckpointError(
                f"rename: {route} would split or join weights, which their state cannot follow. Use `load_variables`."
            )
        paths |= dict(zip(route.sources, route.targets, strict=False))
    result = {record.slot: record for record in records if not record.slot.leaf}
    origins: dict[LeafKey, LeafKey] = {}
    for record in records:
        if record.slot.leaf and (path := paths.get(record.key[1])) is not None:
            new = record.key[0], path
            if origins.setdefault(new, record.key) != record.key:
                raise CheckpointError(f"rename: both {origins[new][1]} and {record.key[1]} would become {path}.")
            result[record.slot._replace(leaf=new)] = record
    return result
