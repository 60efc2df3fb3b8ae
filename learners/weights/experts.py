"""A stack within each layer of a stack, as a mixture's experts are. A config knows only of the layers."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from learners.checkpoint.manifest import Layers, Record, Request
from learners.checkpoint.storage import hosts
from learners.config.calls import to_plain
from learners.config.load import load_config
from learners.config.schema import Config, Stack
from learners.core.plan import PARAMS, LeafKey, LeafSpec, PyTree, Shape, label, with_axis, without_axis
from learners.core.planning import stacks
from learners.errors import CheckpointError, ConfigError, listing
from learners.variables.binding import Binding, bind
from learners.variables.containers import Variables
from learners.weights.converted import Converted
from learners.weights.names import Meaning

Stacks = Sequence[Stack | Mapping[str, object]]
_MOST_OPERANDS = 128
"""More layers are joined on the host. XLA's time to compile grows faster than their number."""


class Inner(NamedTuple):
    entry: int
    """Its place in `stacks`."""
    place: int
    """That of an expert's number in the path of a layer."""
    axis: int
    """Among those of one layer."""


def frozen_config(given: Stacks | None) -> Config:
    """A config that does nothing but name stacks."""
    return load_config({"stacks": to_plain(given or []), "rules": [{"update": "none"}]})


def inner_stack(entries: Sequence[Stack], collection: str, layers: Layers, ndim: int) -> Inner | None:
    """By the first entry that fits a layer's path beyond its number. `ndim` is that of a layer."""
    layer = LeafSpec(collection or PARAMS, tuple(layers.path_of(0).split("/")), (), np.dtype(float))
    for index, entry in enumerate(entries):
        prefix = stacks.prefix_of(entry, layer)
        if prefix is not None and len(prefix) > len(f"{layers.prefix}/0"):
            if not -ndim <= entry.axis < ndim:
                raise ConfigError(f"stacks[{index}].axis: there is no axis {entry.axis} in {layer.path}.")
            return Inner(index, prefix.count("/") + 1, entry.axis % ndim)
    return None


def bind_stacks(given: Stacks | None, tree: PyTree) -> tuple[Binding, dict[LeafKey, Inner]]:
    """The inner stacks come beside the binding, by their variables."""
    config, inner = frozen_config(given), {}
    declared = config.stacks or ()
    for prefix, members in stacks.find(config, Variables(tree).shapes() if given else ()).items():
        for variable, _, axis in () if stacks.is_unrolled(prefix, members) else members:
            layers = Layers(variable.path, prefix, axis, 0)
            if found := inner_stack(declared, variable.collection, layers, len(variable.shape) - 1):
                inner[variable.key] = found
    used = {found.entry for found in inner.values()}
    entries = (x.model_copy(update={"optional": True}) if n in used else x for n, x in enumerate(declared))
    return bind(config.model_copy(update={"stacks": tuple(entries)}), tree), inner


class Gathered:
    """Like `Converted`, with one array for all the experts of a layer, and for a very deep stack."""

    def __init__(self, converted: Converted, inner: Mapping[LeafKey, Inner]) -> None:
        self._converted = converted
        self._groups: dict[LeafKey, tuple[int, list[Record]]] = {}
        experts: dict[LeafKey, dict[int, Record]] = defaultdict(dict)
        layers: dict[LeafKey, dict[int, Record]] = defaultdict(dict)
        for record in converted.records:
            _, leaf, places = converted.meanings[record.key]
            keys = tuple(record.key[1].split("/"))
            if leaf and len(places) + (leaf.position is not None) == 2:
                experts[leaf.collection, "/".join(without_axis(keys, places[-1]))][int(keys[places[-1]])] = record
            elif leaf and leaf.position:
                layers[leaf.position.stack.key][leaf.position.number] = record
            elif leaf and places:
                layers[leaf.key][int(keys[places[0]])] = record
        taken = {record.key for record in converted.records}
        for key, by_number in experts.items():
            if key in taken:
                continue
            members = _in_order(key, by_number)
            axis = _axis(converted.meanings[members[0].key], members[0].shape, len(members), inner)
            self._groups[key] = axis, members
        for key, by_number in layers.items():
            if len(by_number) > _MOST_OPERANDS and key not in taken:
                axes = _axes_of_whole(converted.meanings[next(iter(by_number.values())).key], by_number)
                self._groups |= {key: (axes[0], _in_order(key, by_number))} if len(axes) == 1 else {}

        grouped = {member.key for _, members in self._groups.values() for member in members}
        self.records = [record for record in converted.records if record.key not in grouped]
        for key, (axis, members) in self._groups.items():
            widest = max((member.type for member in members), key=lambda dtype: dtype.itemsize)
            self.records.append(Record.of_variable("", key, with_axis(members[0].shape, axis, len(members)), widest))

    def members(self, key: LeafKey) -> list[LeafKey]:
        """What `Converted` has of this record."""
        return [expert.key for expert in self._groups[key][1]] if key in self._groups else [key]

    def read(self, requests: Sequence[Request]) -> list[Any]:
        plain = iter(self._converted.read([x for x in requests if x.record.key not in self._groups]))
        gathered = [x for x in requests if x.record.key in self._groups]
        experts = (Request(expert, x.dtype, None) for x in gathered for expert in self._groups[x.record.key][1])
        arrays = self._converted.one_by_one(experts)
        return [self._filled(x, arrays) if x.record.key in self._groups else next(plain) for x in requests]

    def _filled(self, request: Request, arrays: Iterator[np.ndarray]) -> jax.Array:
        """Copies only what lies in this host's shards."""
        (axis, experts), shape, sharding = self._groups[request.record.key], request.record.shape, request.sharding
        assert sharding is not None
        indices: dict[str, Any] = {str(x): x for x in sharding.addressable_devices_indices_map(shape).values()}
        shards = {name: np.empty(sharding.shard_shape(shape), request.dtype) for name in indices}
        for number, array in zip(range(len(experts)), arrays, strict=False):
            for name, index in indices.items():
                held = range(len(experts))[index[axis]]
                if number in held:
                    np.moveaxis(shards[name], axis, 0)[number - held.start] = array[without_axis(index, axis)]
        with hosts.sharing_errors():
            return jax.make_array_from_callback(shape, sharding, lambda index: shards[str(index)]).block_until_ready()


def _in_order(key: LeafKey, by_number: Mapping[int, Record]) -> list[Record]:
    lacking = [number for number in range(len(by_number)) if number not in by_number]
    if lacking:
        raise CheckpointError(f"The stored weights lack the experts {listing(lacking)} of {label(key)}.")
    experts = [by_number[number] for number in range(len(by_number))]
    for expert in experts:
        if expert.shape != experts[0].shape:
            raise CheckpointError(
                f"The experts of {label(key)} differ in shape: {list(experts[0].shape)} in {experts[0].key[1]}, but "
                f"{list(expert.shape)} in {expert.key[1]}."
            )
    return experts


def _axis(meaning: Meaning, shape: Shape, count: int, inner: Mapping[LeafKey, Inner]) -> int:
    """The first that gives the shape of a layer, unless `stacks` names one."""
    assert meaning.leaf is not None
    variable = meaning.leaf.position.stack if meaning.leaf.position else meaning.leaf
    if variable.key in inner:
        return min(inner[variable.key].axis, len(shape))
    layers = meaning._replace(places=meaning.places[:-1]).shapes.values()
    return next((axis for axis in range(len(shape) + 1) if with_axis(shape, axis, count) in layers), 0)


def _axes_of_whole(meaning: Meaning, by_number: Mapping[int, Record]) -> list[int]:
    """Those along which these layers fill their variable, if none is missing."""
    assert meaning.leaf is not None
    position, (shape, *others) = meaning.leaf.position, {record.shape for record in by_number.values()}
    variable, count = position.stack if position else meaning.leaf, len(by_number)
    axes = [position.axis] if position else range(len(shape) + 1)
    return [x for x in axes if not others and max(by_number) < count and with_axis(shape, x, count) == variable.shape]
