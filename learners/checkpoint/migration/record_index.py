"""Indexes a checkpoint's records by meaning, under their new paths, with each stack split into its layers.

A model may keep its layers stacked in one array, as `scan` does, or as one variable for each layer. So that either form
can restore the other, the index has a record for each layer. A `Span` says where in the stored array that layer lies.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from learners.checkpoint.manifest import Layers, Record
from learners.checkpoint.migration.renaming import Rename, routes
from learners.core.parts.master import MasterWeights
from learners.core.plan import LeafKey, LeafSpec, Plan, Shape, type_name, without_axis
from learners.core.planning import stacks
from learners.core.planning.state_spec import ArraySpec
from learners.core.state import CLOCK, VARIABLE, Slot
from learners.errors import CheckpointError


class Span(NamedTuple):
    """Neighbouring layers in a stored array, or a whole array that has no layers."""

    record: Record
    axis: int | None = None
    """The axis of the layers. None if the array belongs to one layer, or is one number for all layers."""
    start: int = 0
    length: int = 1

    def is_followed_by(self, layer: "Span") -> bool:
        """Returns whether a single layer lies directly after this span, in the same array."""
        return self.axis is not None and layer == Span(self.record, self.axis, self.start + self.length)


class _Stack(NamedTuple):
    """How to split a stored variable whose record names no axis of layers, or the wrong one."""

    layers: Layers
    shape: Shape
    """The shape of the whole variable."""

    @property
    def depth(self) -> int:
        return self.shape[self.layers.axis]


_Stacks = Mapping[LeafKey, _Stack]


class RecordIndex:
    """An index of a checkpoint's records.

    Args:
        records: the records, as a manifest lists them.
        plan: the new run's plan. If it is given, the index splits what was stored as a stack, and what the plan's
            config takes for one.
        rename: maps stored paths to new paths. It applies only if a plan is given.

    Attributes:
        by_slot: the records by their new slots. A record's own `slot` keeps the path from before the rename.
        records: the records, a stack's layer by layer and without int8 scales, even those that the rename discards.
        origins: for the record of each single layer, where the layer lies in the stored array.
        owners: the learner that trained each leaf.
    """

    def __init__(self, records: Sequence[Record], plan: Plan | None = None, rename: Rename | None = None) -> None:
        records = _attach_scales(records)
        self.by_slot = {record.slot: record for record in records}
        self.origins: dict[Record, Span] = {}
        if plan is not None:
            unsplit = self.by_slot
            self.by_slot = self._split_and_rename(plan, unsplit, rename, turned_stacks={})
            # Only after the rename can a stored stack be compared with the plan's. If their axes differ, start over.
            turned_stacks = self._find_turned_stacks(plan)
            if turned_stacks:
                self.origins.clear()
                self.by_slot = self._split_and_rename(plan, unsplit, rename, turned_stacks)

        split_records = {span.record for span in self.origins.values()}
        self.records = [record for record in (*records, *self.origins) if record not in split_records]
        self.owners: dict[LeafKey, str] = {}
        self._by_unowned_slot: dict[Slot, Record] = {}
        for slot, record in self.by_slot.items():
            if slot.leaf and slot.is_variable and slot.owner:
                self.owners[slot.leaf] = slot.owner
            if slot.leaf and not slot.of_average:
                self._by_unowned_slot[unowned(slot)] = record

    def span(self, record: Record | None) -> Span | None:
        """Returns where a record's values lie: in a layer of a stored stack, or in a whole array."""
        if record is None:
            return None
        return self.origins.get(record, Span(record))

    def of_leaf(self, slot: Slot) -> Record | None:
        """Returns the record for a slot that belongs to a leaf, whichever learner owned that leaf."""
        return self._by_unowned_slot.get(unowned(slot))

    def fitting_leaf_state(self, array_specs: Iterable[ArraySpec]) -> dict[Slot, Record]:
        """Returns the records for arrays that belong to a leaf, without those that are missing or do not fit."""
        records = {}
        for array_spec in array_specs:
            record = self.of_leaf(array_spec.slot)
            if record is not None and not type_mismatch(record, array_spec.shape, array_spec.dtype):
                records[array_spec.slot] = record
        return records

    def of_learner(self, learner: str | None, slot: Slot) -> Record | None:
        """Returns a stored learner's record for a slot that its leaves share."""
        if learner is None:
            return None
        return self.by_slot.get(slot._replace(owner=learner))

    def counter(self, learner: str | None, name: str) -> Record | None:
        """Returns the record of a stored learner's `clock` or `updates`."""
        return self.of_learner(learner, Slot(CLOCK, name=name))

    def variable(self, key: LeafKey) -> Record | None:
        return self.of_leaf(Slot(VARIABLE, leaf=key))

    def weights(self, key: LeafKey) -> Record | None:
        """Returns the most precise copy of a variable: its master weights, or else the variable itself."""
        return self.of_leaf(Slot(MasterWeights.name, leaf=key)) or self.variable(key)

    def leaves_of(self, learner: str | None) -> set[LeafKey]:
        """Returns the leaves that a stored learner trained."""
        return {key for key, owner in self.owners.items() if owner == learner}

    def forget(self, slot: Slot) -> None:
        """Hides a slot's record from all look-ups. It stays in `records`, so a report lists it as dropped."""
        self.by_slot.pop(slot, None)
        self._by_unowned_slot.pop(unowned(slot), None)

    def _split_and_rename(
        self, plan: Plan, records: Mapping[Slot, Record], rename: Rename | None, turned_stacks: _Stacks
    ) -> dict[Slot, Record]:
        # The first split lets a rename reach single layers. The second is for a rename that leads into a stack.
        records = self._split_stacks(plan, records, turned_stacks)
        records = renamed(records.values(), rename)
        return self._split_stacks(plan, records, turned_stacks)

    def _find_turned_stacks(self, plan: Plan) -> _Stacks:
        """Returns the stored variables whose layers the config now takes along another axis.

        A stack counts as turned only if all of its variables have kept their shapes.
        """
        turned = {}
        reshaped_prefixes = set()
        for slot, record in self.by_slot.items():
            if not slot.is_variable or slot.leaf is None or record not in self.origins:
                continue
            leaf = plan.unrolled.by_key.get(slot.leaf)
            stack_record = self.origins[record].record
            if leaf is None or leaf.position is None or stack_record.layers is None:
                continue
            if stack_record.shape != leaf.position.stack.shape:
                reshaped_prefixes.add(stack_record.layers.prefix)
            elif stack_record.layers.axis != leaf.axis:
                new_layers = stack_record.layers._replace(axis=leaf.axis, owners=())
                turned[stack_record.key] = _Stack(new_layers, stack_record.shape)
        return {key: stack for key, stack in turned.items() if stack.layers.prefix not in reshaped_prefixes}

    def _split_stacks(self, plan: Plan, records: Mapping[Slot, Record], turned_stacks: _Stacks) -> dict[Slot, Record]:
        """Returns the records with each stack replaced by its layers. A slot may differ from its renamed record's."""
        undeclared_stacks = _find_undeclared_stacks(plan, records)
        split_records: dict[Slot, Record] = {}
        for slot, record in records.items():
            split_records |= self._split_if_stacked(plan, slot, record, turned_stacks, undeclared_stacks)
        return split_records

    def _split_if_stacked(
        self, plan: Plan, slot: Slot, record: Record, turned_stacks: _Stacks, undeclared_stacks: _Stacks
    ) -> dict[Slot, Record]:
        """Returns what takes a record's place in the index: its layers, the record itself, or nothing."""
        if slot.leaf is None or record in self.origins:
            return {slot: record}
        collection, path = slot.leaf

        if record.layers:
            variable_key = (collection, record.layers.variable)
            if variable_key in turned_stacks:
                stack = turned_stacks[variable_key]
                if record.shape != stack.shape or path != stack.layers.variable:
                    return {}  # this state was made for the layers along the old axis
                return self._split_into_layers(slot, record, stack.layers, stack.layers.axis, stack.depth)
            if variable_key not in plan.unrolled.by_key:  # otherwise the new plan takes the stack for one leaf
                axis = record.layers.axis
                return self._split_into_layers(slot, record, record.layers, axis, record.shape[axis])

        if slot.leaf in undeclared_stacks:
            stack = undeclared_stacks[slot.leaf]
            possible_axes = list(layer_axes(record.shape, stack.shape, stack.layers.axis))
            if possible_axes:
                return self._split_into_layers(slot, record, stack.layers, possible_axes[0], stack.depth)
        return {slot: record}

    def _split_into_layers(
        self, slot: Slot, record: Record, layers: Layers, axis: int | None, depth: int
    ) -> dict[Slot, Record]:
        """Returns a record for each of the `depth` layers along an axis, and notes in `origins` where each lies."""
        collection = record.key[0]
        layer_shape = record.shape if axis is None else without_axis(record.shape, axis)
        is_renamed = slot != record.slot
        layer_records = {}
        for index in range(depth):
            number = layers.start + index
            layer_slot = slot._replace(leaf=(collection, layers.path_of(number)))
            if layers.owners:
                layer_slot = layer_slot._replace(owner=layers.owners[index])
            stored_slot = record.slot if is_renamed else layer_slot
            layer_record = record._replace(slot=stored_slot, shape=layer_shape, layers=layers._replace(start=number))
            layer_records[layer_slot] = layer_record
            self.origins[layer_record] = Span(record, axis, index)
        return layer_records


def unowned(slot: Slot) -> Slot:
    """Returns a slot without its learner and cohort, so that arrays of one meaning compare equal."""
    return slot._replace(owner="", cohort=0)


def _attach_scales(records: Sequence[Record]) -> list[Record]:
    """Returns the records, with each record of int8 scales moved into the `scale` field of the record of its codes."""
    scales = {record.slot: record for record in records if record.slot.is_scale}
    return [record._replace(scale=scales.get(record.slot.scale)) for record in records if not record.slot.is_scale]


def _find_undeclared_stacks(plan: Plan, records: Mapping[Slot, Record]) -> _Stacks:
    """Returns the variables that the plan's config takes for stacks, although their records name no layers.

    They were stored by a run without `stacks`, or in another format.
    """
    collections = {collection for collection, _ in plan.variables}
    candidates = []
    if plan.config.stacks:
        for slot, record in records.items():
            if not slot.is_variable or slot.leaf is None or record.layers:
                continue
            collection, path = slot.leaf
            if collection in collections and slot.leaf not in plan.unrolled.by_key:
                candidates.append(LeafSpec(collection, (path,), record.shape, record.type))

    undeclared = {}
    for prefix, members in stacks.find(plan.config, candidates).items():
        if stacks.has_one_depth(members) and not stacks.is_unrolled(prefix, members):
            for variable, _, axis in members:
                layers = Layers(variable.path, prefix, axis % len(variable.shape), start=0)
                undeclared[variable.key] = _Stack(layers, variable.shape)
    return undeclared


def layer_axes(state: Shape, variable: Shape, axis: int) -> Iterator[int | None]:
    """Yields the axes along which the layers may lie in state that was made for a whole stack, the likeliest first.

    None stands for state that is one number for the whole stack, from which each layer starts.

    Args:
        state: the shape of the array of state.
        variable: the shape of the stacked variable.
        axis: the axis of the layers in the variable.
    """
    if state[-len(variable) :] == variable:  # L-BFGS puts an axis for its history in front
        yield len(state) - len(variable) + axis
    if state in ((), (1,)):
        yield None
    for lost_axis in reversed(range(len(variable))):  # Adafactor's statistics lack one axis
        if lost_axis != axis and state == without_axis(variable, lost_axis):
            yield axis - 1 if lost_axis < axis else axis


def type_mismatch(record: Record, shape: Shape, dtype: np.dtype, kinds: Sequence[type] = ()) -> str | None:
    """Returns why a record cannot become an array of this shape and dtype, or None if it can.

    A cast is allowed among real floating-point types, among complex ones, and within each of `kinds`.
    """
    stored_dtype = (record.scale or record).type  # int8 codes stand for values of their scales' type
    kinds = (jnp.floating, jnp.complexfloating, *kinds)
    is_castable = any(jnp.issubdtype(stored_dtype, kind) and jnp.issubdtype(dtype, kind) for kind in kinds)
    if record.shape == shape and (record.dtype == str(dtype) or is_castable):
        return None
    return f"stored as {type_name(record.shape, record.dtype)}, but wanted as {type_name(shape, dtype)}"


def renamed(records: Collection[Record], rename: Rename | None) -> dict[Slot, Record]:
    """Returns the records by the slots that they have after a rename, without those that the rename discards."""
    new_paths = _new_paths({record.key[1] for record in records if record.slot.leaf}, rename)
    by_new_slot = {record.slot: record for record in records if not record.slot.leaf}
    old_paths: dict[LeafKey, str] = {}
    for record in records:
        if not record.slot.leaf:
            continue
        collection, old_path = record.key
        if old_path not in new_paths:
            continue
        new_path = new_paths[old_path]
        new_key = (collection, new_path)
        first_old_path = old_paths.setdefault(new_key, old_path)
        if first_old_path != old_path:
            raise CheckpointError(f"rename: both {first_old_path} and {old_path} would become {new_path}.")
        by_new_slot[record.slot._replace(leaf=new_key)] = record
    return by_new_slot


def _new_paths(old_paths: Collection[str], rename: Rename | None) -> dict[str, str]:
    """Returns the new path for each old path that the rename does not discard."""
    new_paths = {}
    for route in routes(old_paths, rename):
        if len(route.sources) > 1 or len(route.targets) > 1:
            raise CheckpointError(
                f"rename: {route} would split or join weights, which their state cannot follow. Use `load_variables`."
            )
        if route.targets:
            new_paths[route.sources[0]] = route.targets[0]
    return new_paths
