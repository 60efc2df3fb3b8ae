"""The state that a plan calls for: the meaning, role, type and place of each of its arrays."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.tree_util import GetAttrKey, KeyPath, PyTreeDef

from learners.config.calls import TransformSpec
from learners.core.arrays import codec, placing, specs
from learners.core.arrays.codec import Codec, Coded, Scaled, is_scaled
from learners.core.arrays.numerics import counter, is_narrow, upcast
from learners.core.gradients import state_owners
from learners.core.parts import averages
from learners.core.parts.base import Part
from learners.core.plan import Flat, LeafKey, LeafSpec, Plan, PyTree, Shape
from learners.core.planning import axis_probing
from learners.core.planning.axis_probing import LeafAxes
from learners.core.state import CLOCK, COUNTER, Slot, State, SubState, sub_state
from learners.optimizers import state_dtypes
from learners.optimizers.state_dtypes import STORAGE
from learners.optimizers.traits import Role


class ArraySpec(NamedTuple):
    """One array of the state, without its value."""

    slot: Slot
    role: Role | None
    """None in the state of a registered optimizer that does not declare the role."""
    shape: Shape
    dtype: np.dtype
    spec: PartitionSpec | None
    """None without a mesh, and where the array follows a leaf whose spec traced code could not see."""
    offloaded: bool
    has_scale: bool = False
    """Whether the array holds codes. The next entry then holds their scales."""

    @property
    def bytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)

    def sharding(self, replicated: Sharding) -> Sharding:
        """Returns the array's sharding on the devices of a replicated sharding."""
        sharding = replicated
        if isinstance(replicated, NamedSharding):
            sharding = NamedSharding(replicated.mesh, self.spec or PartitionSpec())
        return sharding.with_memory_kind("pinned_host") if self.offloaded else sharding

    @property
    def copy_of(self) -> LeafKey | None:
        """The leaf of which the array is a learner's copy, such as its master or slow weights. Otherwise None."""
        return self.slot.leaf if self.role == "weights" and self.slot.learner else None


class StateSpec(NamedTuple):
    """The whole state, without its values."""

    structure: PyTreeDef
    entries: tuple[ArraySpec, ...]
    """One for each array of the state, in pytree order."""

    def assemble(self, leaves: Iterable[PyTree]) -> State:
        state: State = jax.tree.unflatten(self.structure, leaves)
        return state

    def by_slot(self, state: State) -> dict[Slot, jax.Array]:
        slots = [entry.slot for entry in self.entries]
        return dict(zip(slots, jax.tree.leaves(state), strict=True))

    def map(self, function: Callable[[ArraySpec, jax.Array], PyTree], state: State) -> State:
        """Returns the state with `function(entry, array)` in the place of each array."""
        return self.assemble(map(function, self.entries, jax.tree.leaves(state)))


@functools.lru_cache(maxsize=32)
def of(plan: Plan) -> StateSpec:
    """Returns the spec of the state that the plan calls for."""
    structure, entries = _unplaced_spec(plan)
    return StateSpec(structure, tuple(_with_placement(plan, entry) for entry in entries))


@functools.partial(jax.jit, static_argnums=0)  # so that finding the shapes and making the arrays share one trace
def first_state(plan: Plan, leaves: Flat) -> State:
    """Returns the state before the first step, given the leaves that are not frozen."""
    sub_states = {name: first_sub_state(plan, name, leaves) for name in plan.owned}
    average_states = {name: averages.init(plan, name, leaves) for name in plan.averaged}
    return State(
        step=counter(), applied=counter(), consecutive_skips=counter(), learners=sub_states, averages=average_states
    )


def first_sub_state(plan: Plan, name: str, leaves: Flat) -> SubState:
    """Returns one learner's state before the first step, in the types in which it is stored."""
    params = {leaf.key: upcast(leaves[leaf.key]) for leaf in plan.owned[name]}
    fields = {}
    for part in state_owners(plan, name):
        state = part.init(params)
        if state is None:
            continue
        state = jax.tree.map(_strongly_typed, state)
        if part.options.state_dtype:
            state = _in_state_dtype(part, state, part.options.state_dtype)
        fields[part.name] = state
    return sub_state(clock=counter(), updates=counter(), **fields)


def _strongly_typed(value: jax.typing.ArrayLike) -> jax.Array:
    array = value if isinstance(value, jax.Array) else jnp.asarray(value)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _in_state_dtype(part: Part, state: PyTree, state_dtype: str) -> PyTree:
    """Returns a part's first state, with its moments in the form that `state_dtype` stores them in."""
    descriptions = list(part.describe(state))
    form_by_role = STORAGE[state_dtype]

    # An optimizer's own average of the weights may pass for a moment, and its readers expect no codes there.
    evaluation_slots: set[Slot] = set()
    if state_dtypes.has_codes(state_dtype):
        formulas = part.evaluation_weights([slot for slot, _ in descriptions])
        for formula in formulas.values():
            evaluation_slots.update(formula.slots)

    def narrow(description: tuple[Slot, Role | None], array: jax.Array) -> Coded:
        slot, role = description
        if slot.leaf is None or role not in form_by_role or slot in evaluation_slots:
            return array
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return array
        return Codec(part.plan.by_key[slot.leaf]).first(array, form_by_role[role])

    arrays, structure = jax.tree.flatten(state)
    return jax.tree.unflatten(structure, map(narrow, descriptions, arrays))


def mutable_shapes(plan: Plan) -> dict[LeafKey, jax.ShapeDtypeStruct]:
    """Returns the shapes of the leaves that `first_state` takes."""
    return {leaf.key: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in plan.leaves if not leaf.frozen}


def _unplaced_spec(plan: Plan) -> StateSpec:
    """Returns a spec that does not yet say how the arrays are sharded, or which are offloaded."""
    state = first_state.eval_shape(plan, mutable_shapes(plan))
    arrays, structure = jax.tree.flatten(state)
    descriptions = list(_describe(plan, state))
    scale_slots = {slot for slot, _ in descriptions if slot.is_scale}

    entries = []
    for (slot, role), array in zip(descriptions, arrays, strict=True):
        has_scale = bool(scale_slots) and slot.scale in scale_slots
        entries.append(ArraySpec(slot, role, array.shape, array.dtype, spec=None, offloaded=False, has_scale=has_scale))
    return StateSpec(structure, tuple(entries))


def _describe(plan: Plan, state: State) -> Iterator[tuple[Slot, Role | None]]:
    """Yields the slot and the role of each array of the state, in pytree order."""
    for name in ("step", "applied", "consecutive_skips"):
        yield Slot(COUNTER, name=name), "counter"
    for learner, learner_state in sorted(state.learners.items()):
        for name in ("clock", "updates"):
            yield Slot(CLOCK, learner, name), "counter"
        parts = {part.name: part for part in state_owners(plan, learner)}
        for name in learner_state._fields:
            if name in parts:
                yield from _describe_part(parts[name], getattr(learner_state, name))
    for name, average_state in sorted(state.averages.items()):
        yield from averages.describe(name, average_state)


def _describe_part(part: Part, state: PyTree) -> Iterator[tuple[Slot, Role | None]]:
    """Yields what the part says of its arrays, and adds the scales of codes, of which the part knows nothing."""
    nodes = jax.tree.leaves(state, is_leaf=is_scaled)
    descriptions = part.describe(codec.without_scales(state))
    for (slot, role), node in zip(descriptions, nodes, strict=True):
        yield slot, role
        if is_scaled(node):
            yield slot.scale, "other"


def _with_placement(plan: Plan, entry: ArraySpec) -> ArraySpec:
    """Returns the entry with its `spec` and `offloaded` filled in."""
    slot = entry.slot
    if slot.leaf is None or not entry.shape:
        return entry._replace(spec=PartitionSpec() if plan.layout else None)
    owner = plan.config.averages[slot.owner] if slot.of_average else plan.config.learners[slot.owner]
    spec = _partition_spec(plan, entry, plan.by_key[slot.leaf])
    return entry._replace(spec=spec, offloaded=owner.offload)


def _partition_spec(plan: Plan, entry: ArraySpec, leaf: LeafSpec) -> PartitionSpec | None:
    """Returns how to shard an array of state that belongs to the leaf."""
    if plan.layout is None:
        return None
    if entry.role == "split_factor":
        return specs.factor_spec(plan.layout.mesh, leaf, specs.state_spec(plan, leaf.key), entry.shape)
    leaf_spec = PartitionSpec() if entry.role == "factor" else specs.state_spec(plan, leaf.key)
    if leaf_spec is None:
        return None
    spec = project(leaf_spec, len(leaf.shape), leaf_axes(plan, entry))
    return specs.split_further(plan, spec, specs.divisible_shape(leaf, entry.shape))


def leaf_axes(plan: Plan, entry: ArraySpec) -> LeafAxes:
    """Returns, for each axis of an array of state, the axis of its leaf that it runs along, or None.

    For example, Adafactor's statistics of a matrix's rows give `(0,)`, and those of its columns `(1,)`.
    """
    if entry.slot.leaf is None or entry.role in ("factor", "split_factor") or not entry.shape:
        return (None,) * len(entry.shape)
    leaf = plan.by_key[entry.slot.leaf]
    if entry.slot.is_scale:
        return codec.scale_axes(len(leaf.shape), leaf.layer_axis)

    # With two axes of one size, an array of the leaf's shape may as well be a factor for one of them.
    has_equal_axes = len(set(leaf.layer_shape)) < len(leaf.layer_shape)
    may_be_factor = entry.role is None and has_equal_axes
    if entry.shape == leaf.shape and not may_be_factor:
        return tuple(range(len(leaf.shape)))
    return axis_probing.match_axes(leaf, entry.shape, _probed_shapes(plan).get(entry.slot))


@functools.lru_cache(maxsize=32)
def _probed_shapes(plan: Plan) -> dict[Slot, Shape]:
    """Returns the shape that each array of state would have if the axes of each leaf all differed in size."""
    leaves = tuple(axis_probing.with_distinct_sizes(leaf) for leaf in plan.leaves)
    probing_plan = dataclasses.replace(plan, leaves=leaves, layout=None)
    try:
        return {entry.slot: entry.shape for entry in _unplaced_spec(probing_plan).entries}
    except Exception:  # a registered optimizer may insist on the real shapes
        return {}


def project(spec: PartitionSpec, ndim: int, axes: LeafAxes) -> PartitionSpec:
    """Returns the partition spec of an array of state, given the `spec` and `ndim` of its leaf, and its `leaf_axes`."""
    if axes == tuple(range(ndim)):
        return spec
    leaf_split = specs.axes_of(spec, ndim)
    split = [() if axis is None else leaf_split[axis] for axis in axes]
    return specs.to_spec(split) if any(split) else PartitionSpec()


def couples_leaves(transform: TransformSpec, entries: Iterable[ArraySpec]) -> bool:
    """Returns whether a transform's state, given by its entries, is valid only for exactly the leaves that it has."""
    declared = [inner.traits.couples_leaves for inner in transform.walk()]
    # A transform that does not say is taken to couple its leaves if they share more than a count.
    shares_floats = any(entry.slot.leaf is None and jnp.issubdtype(entry.dtype, jnp.floating) for entry in entries)
    return True in declared or (None in declared and shares_floats)


def offloaded(entry: ArraySpec, array: jax.Array) -> jax.Array:
    """Moves the array to host memory if its entry is offloaded."""
    return placing.move(array, jax.memory.Space.Host) if entry.offloaded else array


def offload_state(plan: Plan, state: State) -> State:
    """Offloads what the config offloads, in case the state was loaded onto the device by other code."""
    spec = of(plan)
    if not any(entry.offloaded for entry in spec.entries):
        return state
    return spec.map(offloaded, state)


def constrain_state(plan: Plan, state: State) -> State:
    """Constrains each array of the state to its sharding."""
    if plan.layout is None:
        return state
    return of(plan).map(lambda entry, array: placing.constrain(array, plan, entry.spec), state)


def decode_state(part: Part, stored: PyTree) -> PyTree:
    """Turns a part's state as it is stored into the plain arrays that the part works on.

    What a registered optimizer narrows by itself stays as it is.
    """
    if not part.options.narrows_state:
        return placing.fetch(stored)
    codecs = _codecs(part.plan, part.learner)

    def decode(path: KeyPath, array: Coded) -> jax.Array:
        leaf_codec = codecs.get((GetAttrKey(part.name), *path))
        return leaf_codec.decode(array) if leaf_codec else codec.decode(array)

    return jax.tree.map_with_path(decode, stored, is_leaf=is_scaled)


def encode_state(part: Part, new: PyTree, stored: PyTree, step: jax.Array) -> PyTree:
    """Turns a part's new state into the form that `stored` has. It is the reverse of `decode_state`."""

    def encode(path: KeyPath, array: jax.Array, old: Coded) -> Any:
        if isinstance(old, Scaled) or is_narrow(old.dtype):
            leaf_codec = _codecs(part.plan, part.learner).get((GetAttrKey(part.name), *path))
            if leaf_codec:
                return leaf_codec.encode(array, old, step)
        return placing.store(array, old)

    return jax.tree.map_with_path(encode, new, stored)


@functools.lru_cache(maxsize=256)
def _codecs(plan: Plan, learner: str) -> dict[KeyPath, Codec]:
    """Returns a codec for each array of a learner's state that belongs to a leaf.

    They go by the array's path, not its position, since under offload a part gets only a share of its state at a time.
    """
    spec = of(plan)
    rounding = plan.config.learners[learner].rounding
    entry_indices = spec.assemble(range(len(spec.entries))).learners[learner]

    codecs = {}
    for path, index in jax.tree.leaves_with_path(codec.without_scales(entry_indices)):
        slot = spec.entries[index].slot
        if slot.leaf:
            name = f"{slot.kind} {slot.algorithm} {slot.name}"
            codecs[path] = Codec(plan.by_key[slot.leaf], name, rounding, is_moment=True)
    return codecs
