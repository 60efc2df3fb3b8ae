"""Reads the records of stacked arrays as one record for each layer, so that a migration can match layers."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from learners.checkpoint.manifest import Layers, Record
from learners.plan import Key, Leaf, Plan, Shape, without_axis
from learners.planning import stacks
from learners.state import Slot


class Span(NamedTuple):
    """Neighbouring layers in a stored array."""

    record: Record
    axis: int | None = None
    """None if the array is one layer's."""
    start: int = 0
    length: int = 1

    def is_followed_by(self, other: "Span") -> bool:
        return self.axis is not None and (other.record, other.start) == (self.record, self.start + self.length)


class Unstacker:
    """Splits what was stored as a stack, and what the new config takes for one.

    Attributes:
        origins: where each record that it has made lies.
    """

    def __init__(self, plan: Plan) -> None:
        self._config, self._wanted_whole = plan.config, plan.unrolled.by_key
        self.origins: dict[Record, Span] = {}

    def split(self, records: Mapping[Slot, Record]) -> dict[Slot, Record]:
        """The slots may have other paths than their records, after a rename."""
        undeclared, result = self._undeclared(records), {}
        for slot, record in records.items():
            if slot.leaf is None or record in self.origins:
                result[slot] = record
            elif record.layers and (slot.leaf[0], record.layers.variable) not in self._wanted_whole:
                axis = record.layers.axis
                result |= self._layers(slot, record, record.layers, axis, record.shape[axis])
            elif slot.leaf in undeclared:
                result |= self._undeclared_layers(slot, record, *undeclared[slot.leaf])
            else:
                result[slot] = record
        return result

    def _undeclared(self, records: Mapping[Slot, Record]) -> dict[Key, tuple[Layers, Shape]]:
        """The variables that a run without `stacks` has stored whole."""
        collections = {collection for collection, _ in self._wanted_whole}
        variables = [
            Leaf(slot.leaf[0], (slot.leaf[1],), record.shape, record.type)
            for slot, record in (records.items() if self._config.stacks else ())
            if slot.is_variable and slot.leaf and slot.leaf[0] in collections
            if not record.layers and slot.leaf not in self._wanted_whole
        ]
        return {
            variable.key: (Layers(variable.path, prefix, axis % len(variable.shape), 0), variable.shape)
            for prefix, members in stacks.find(self._config, variables).items()
            if stacks.has_one_depth(members) and not stacks.is_unrolled(prefix, members)
            for variable, _, axis in members
        }

    def _undeclared_layers(self, slot: Slot, record: Record, layers: Layers, variable: Shape) -> Mapping[Slot, Record]:
        axes = list(_layer_axes(record.shape, variable, layers.axis))
        return self._layers(slot, record, layers, axes[0], variable[layers.axis]) if axes else {slot: record}

    def _layers(self, slot: Slot, record: Record, layers: Layers, axis: int | None, depth: int) -> dict[Slot, Record]:
        assert slot.leaf is not None
        shape, result = record.shape if axis is None else without_axis(record.shape, axis), {}
        for index in range(depth):
            number = layers.start + index
            own = slot._replace(leaf=(slot.leaf[0], layers.path_of(number)))
            own = own._replace(owner=layers.owners[index]) if layers.owners else own
            stored_as = own if slot == record.slot else record.slot
            result[own] = record._replace(slot=stored_as, shape=shape, layers=layers._replace(start=number))
            self.origins[result[own]] = Span(record, axis, index)
        return result


def _layer_axes(state: Shape, variable: Shape, axis: int) -> Iterator[int | None]:
    """Where the layers may lie in state that was made for a whole stack, the likeliest first."""
    if state[-len(variable) :] == variable:  # L-BFGS puts an axis for its history in front
        yield len(state) - len(variable) + axis
    if state in ((), (1,)):  # one number for the whole stack, from which each layer starts
        yield None
    for lost in reversed(range(len(variable))):  # Adafactor's statistics lack one axis
        if lost != axis and state == without_axis(variable, lost):
            yield axis - (lost < axis)
