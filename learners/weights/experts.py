"""Handles an *inner stack*: a stack within each layer of a stack, such as the experts of a mixture.

A config knows only of the layers. A file may number both, as in `layers/3/experts/5/kernel`, so loading gathers the
experts of a layer into one array, and exporting takes them apart.
"""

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
from learners.weights.converted import ConvertedSource
from learners.weights.names import ResolvedName

Stacks = Sequence[Stack | Mapping[str, object]]
_MAX_LAYERS_JOINED_ON_DEVICE = 128
"""More layers are joined on the host, since XLA's time to compile grows faster than their number."""

_NumberedRecords = dict[LeafKey, dict[int, Record]]
"""By the key of a stacked array, the records of its slices by their numbers."""


class InnerStack(NamedTuple):
    """Where the experts lie in one layer of a variable."""

    entry_index: int
    """The index of the entry of `stacks` that names them."""
    number_position: int
    """The position of an expert's number among the segments of a layer's path."""
    axis: int
    """The experts' axis, among the axes of one layer."""


def config_with_stacks(entries: Stacks | None) -> Config:
    """Returns a config that names these stacks and trains nothing."""
    return load_config({"stacks": to_plain(entries or []), "rules": [{"update": "none"}]})


def find_inner_stack(entries: Sequence[Stack], collection: str, layers: Layers, layer_ndim: int) -> InnerStack | None:
    """Returns the inner stack of the first entry that matches a layer's path beyond the layer's number."""
    segments = tuple(layers.path_of(0).split("/"))
    first_layer = LeafSpec(collection or PARAMS, segments, (), np.dtype(float))
    layer_prefix = f"{layers.prefix}/0"
    for index, entry in enumerate(entries):
        prefix = stacks.prefix_of(entry, first_layer)
        if prefix is None or len(prefix) <= len(layer_prefix):
            continue
        if not -layer_ndim <= entry.axis < layer_ndim:
            raise ConfigError(f"stacks[{index}].axis: there is no axis {entry.axis} in {first_layer.path}.")
        return InnerStack(entry_index=index, number_position=prefix.count("/") + 1, axis=entry.axis % layer_ndim)
    return None


def bind_stacks(entries: Stacks | None, tree: PyTree) -> tuple[Binding, dict[LeafKey, InnerStack]]:
    """Binds the variables to a config with only these stacks. Also returns each variable's inner stack, if any."""
    config = config_with_stacks(entries)
    declared = config.stacks or ()
    variables = Variables(tree).shapes() if entries else []

    inner_stacks = {}
    for prefix, members in stacks.find(config, variables).items():
        if stacks.is_unrolled(prefix, members):
            continue
        for variable, _, axis in members:
            layers = Layers(variable.path, prefix, axis, 0)
            inner_stack = find_inner_stack(declared, variable.collection, layers, len(variable.shape) - 1)
            if inner_stack is not None:
                inner_stacks[variable.key] = inner_stack

    # An entry for experts may match no variable's own path, which planning accepts only of an optional entry.
    relaxed = list(declared)
    for index in {inner_stack.entry_index for inner_stack in inner_stacks.values()}:
        relaxed[index] = declared[index].model_copy(update={"optional": True})
    config = config.model_copy(update={"stacks": tuple(relaxed)})
    return bind(config, tree), inner_stacks


class _Group(NamedTuple):
    """Converted arrays that are stacked into one on the host."""

    axis: int
    members: list[Record]


class GatheredSource:
    """A `ConvertedSource` with one array for all the experts of a layer, and one for all layers of a very deep stack.

    Attributes:
        records: a record for each gathered array, after those of the arrays that stay as they are.
    """

    def __init__(self, converted: ConvertedSource, inner_stacks: Mapping[LeafKey, InnerStack]) -> None:
        self._converted = converted
        self._groups = _find_groups(converted, inner_stacks)

        grouped_keys = {member.key for group in self._groups.values() for member in group.members}
        self.records = [record for record in converted.records if record.key not in grouped_keys]
        for key, (axis, members) in self._groups.items():
            shape = with_axis(members[0].shape, axis, len(members))
            widest_dtype = max((member.type for member in members), key=lambda dtype: dtype.itemsize)
            self.records.append(Record.of_variable("", key, shape, widest_dtype))

    def converted_keys(self, key: LeafKey) -> list[LeafKey]:
        """Returns the keys of the converted records that the record of this key is made of."""
        if key not in self._groups:
            return [key]
        return [member.key for member in self._groups[key].members]

    def read(self, requests: Sequence[Request]) -> list[Any]:
        plain_requests = []
        member_requests = []
        for request in requests:
            group = self._groups.get(request.record.key)
            if group is None:
                plain_requests.append(request)
            else:
                member_requests += [Request(member, request.dtype, None) for member in group.members]

        plain_arrays = iter(self._converted.read(plain_requests))
        member_arrays = self._converted.read_lazily(member_requests)
        arrays = []
        for request in requests:
            if request.record.key in self._groups:
                arrays.append(self._stack_into_shards(request, member_arrays))
            else:
                arrays.append(next(plain_arrays))
        return arrays

    def _stack_into_shards(self, request: Request, member_arrays: Iterator[np.ndarray]) -> jax.Array:
        """Takes one group's arrays off the iterator, and copies only what lies in this host's shards."""
        axis, members = self._groups[request.record.key]
        shape = request.record.shape
        sharding = request.sharding
        assert sharding is not None

        # Replicas share one shard. An index is known by its text, since slices are not hashable before Python 3.12.
        device_indices = sharding.addressable_devices_indices_map(shape).values()
        indices: dict[str, Any] = {str(index): index for index in device_indices}
        shards = {name: np.empty(sharding.shard_shape(shape), request.dtype) for name in indices}
        numbers = range(len(members))
        for number in numbers:
            array = next(member_arrays)
            for name, index in indices.items():
                numbers_in_shard = numbers[index[axis]]
                if number in numbers_in_shard:
                    shard_by_member = np.moveaxis(shards[name], axis, 0)
                    shard_by_member[number - numbers_in_shard.start] = array[without_axis(index, axis)]

        with hosts.sharing_errors():
            stacked = jax.make_array_from_callback(shape, sharding, lambda index: shards[str(index)])
            return stacked.block_until_ready()


def _find_groups(converted: ConvertedSource, inner_stacks: Mapping[LeafKey, InnerStack]) -> dict[LeafKey, _Group]:
    """Returns the arrays to stack on the host, by the key of the result. A key that is stored whole gets no group."""
    experts, layers = _numbered_records(converted)
    stored_keys = {record.key for record in converted.records}
    groups = {}
    for key, by_number in experts.items():
        if key in stored_keys:
            continue
        members = _ordered_members(key, by_number)
        name = converted.resolved_names[members[0].key]
        axis = _expert_axis(name, members[0].shape, len(members), inner_stacks)
        groups[key] = _Group(axis, members)

    for key, by_number in layers.items():
        if key in stored_keys or len(by_number) <= _MAX_LAYERS_JOINED_ON_DEVICE:
            continue
        any_layer = next(iter(by_number.values()))
        axes = _axes_that_fill_variable(converted.resolved_names[any_layer.key], by_number)
        if len(axes) == 1:
            groups[key] = _Group(axes[0], _ordered_members(key, by_number))
    return groups


def _numbered_records(converted: ConvertedSource) -> tuple[_NumberedRecords, _NumberedRecords]:
    """Returns the records of single experts by their layer, and the records of single layers by their variable."""
    experts: _NumberedRecords = defaultdict(dict)
    layers: _NumberedRecords = defaultdict(dict)
    for record in converted.records:
        _, leaf, number_positions = converted.resolved_names[record.key]
        if leaf is None:
            continue
        segments = tuple(record.key[1].split("/"))
        # In a stack that the config names, the leaf is a layer already, so only the expert's number is left.
        is_expert = len(number_positions) == (2 if leaf.position is None else 1)
        if is_expert:
            expert = int(segments[number_positions[-1]])
            layer_path = "/".join(without_axis(segments, number_positions[-1]))
            experts[leaf.collection, layer_path][expert] = record
        elif leaf.position is not None:
            layers[leaf.position.stack.key][leaf.position.number] = record
        elif number_positions:
            layer = int(segments[number_positions[0]])
            layers[leaf.key][layer] = record
    return experts, layers


def _ordered_members(key: LeafKey, by_number: Mapping[int, Record]) -> list[Record]:
    """Returns the records in the order of their numbers, and checks that they have no gap and one shape."""
    numbers = range(len(by_number))
    missing = [number for number in numbers if number not in by_number]
    if missing:
        raise CheckpointError(f"The stored weights lack the experts {listing(missing)} of {label(key)}.")
    members = [by_number[number] for number in numbers]
    first = members[0]
    for member in members:
        if member.shape != first.shape:
            raise CheckpointError(
                f"The experts of {label(key)} differ in shape: {list(first.shape)} in {first.key[1]}, but "
                f"{list(member.shape)} in {member.key[1]}."
            )
    return members


def _variable_of(leaf: LeafSpec) -> LeafSpec:
    return leaf.position.stack if leaf.position else leaf


def _expert_axis(
    name: ResolvedName, expert_shape: Shape, num_experts: int, inner_stacks: Mapping[LeafKey, InnerStack]
) -> int:
    """Returns the axis that `stacks` names for the experts, or else the first along which they make up a layer."""
    assert name.leaf is not None
    variable = _variable_of(name.leaf)
    if variable.key in inner_stacks:
        return min(inner_stacks[variable.key].axis, len(expert_shape))

    layer_name = name._replace(number_positions=name.number_positions[:-1])
    layer_shapes = layer_name.possible_shapes.values()
    for axis in range(len(expert_shape) + 1):
        if with_axis(expert_shape, axis, num_experts) in layer_shapes:
            return axis
    return 0  # No axis fits. The wrong shape is reported later, with all the others.


def _axes_that_fill_variable(name: ResolvedName, by_number: Mapping[int, Record]) -> list[int]:
    """Returns the axes along which these layers fill their variable. With a gap or unequal shapes, there are none."""
    assert name.leaf is not None
    num_layers = len(by_number)
    layer_shapes = {record.shape for record in by_number.values()}
    if len(layer_shapes) > 1 or max(by_number) >= num_layers:
        return []
    layer_shape = layer_shapes.pop()
    variable = _variable_of(name.leaf)
    position = name.leaf.position
    candidates = [position.axis] if position else range(len(layer_shape) + 1)
    return [axis for axis in candidates if with_axis(layer_shape, axis, num_layers) == variable.shape]
