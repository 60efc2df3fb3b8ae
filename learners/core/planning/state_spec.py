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
from learners.core.plan import Flat, LeafKey, LeafSpec, Plan, PyTree, Shape, with_axis, without_axis
from learners.core.state import CLOCK, COUNTER, Slot, State, SubState, sub_state
from learners.optimizers import state_dtypes
from learners.optimizers.state_dtypes import STORAGE
from learners.optimizers.traits import Role

LeafAxes = tuple[int | None, ...]


class ArraySpec(NamedTuple):
    slot: Slot
    role: Role | None
    """None in a registered optimizer's state, unless that says it."""
    shape: Shape
    dtype: np.dtype
    spec: PartitionSpec | None
    """None without a mesh, and where it follows a leaf whose spec traced code could not see."""
    offloaded: bool
    has_scale: bool = False
    """Whether it holds codes. The next entry then holds their scales."""

    @property
    def bytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)

    def sharding(self, replicated: Sharding) -> Sharding:
        """Its sharding on the devices of a replicated one."""
        if isinstance(replicated, NamedSharding):
            replicated = NamedSharding(replicated.mesh, self.spec or PartitionSpec())
        return replicated.with_memory_kind("pinned_host") if self.offloaded else replicated

    @property
    def copy_of(self) -> LeafKey | None:
        """The leaf, if this is a learner's own copy of it, such as its master or its slow weights."""
        return self.slot.leaf if self.role == "weights" and self.slot.learner else None


class StateSpec(NamedTuple):
    structure: PyTreeDef
    entries: tuple[ArraySpec, ...]
    """One for each leaf of the state."""

    def assemble(self, leaves: Iterable[PyTree]) -> State:
        state: State = jax.tree.unflatten(self.structure, leaves)
        return state

    def by_slot(self, state: State) -> dict[Slot, jax.Array]:
        return dict(zip((entry.slot for entry in self.entries), jax.tree.leaves(state), strict=True))

    def map(self, function: Callable[[ArraySpec, jax.Array], PyTree], state: State) -> State:
        return self.assemble(map(function, self.entries, jax.tree.leaves(state)))


@functools.partial(jax.jit, static_argnums=0)  # so that finding the shapes and making the arrays share one trace
def first_state(plan: Plan, leaves: Flat) -> State:
    learners = {name: first_sub_state(plan, name, leaves) for name in plan.owned}
    copies = {name: averages.init(plan, name, leaves) for name in plan.averaged}
    return State(counter(), counter(), counter(), learners, copies)


def first_sub_state(plan: Plan, name: str, leaves: Flat) -> SubState:
    weights, fields = {leaf.key: upcast(leaves[leaf.key]) for leaf in plan.owned[name]}, {}
    for part in state_owners(plan, name):
        state = part.init(weights)
        if state is not None:
            state, wanted = jax.tree.map(_strongly_typed, state), part.options.state_dtype
            fields[part.name] = _as_stored(part, state, wanted) if wanted else state
    return sub_state(clock=counter(), updates=counter(), **fields)


def _strongly_typed(value: jax.typing.ArrayLike) -> jax.Array:
    array = value if isinstance(value, jax.Array) else jnp.asarray(value)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _as_stored(part: Part, state: PyTree, state_dtype: str) -> PyTree:
    meanings, forms = list(part.describe(state)), STORAGE[state_dtype]
    # An optimizer's own average of the weights may pass for a moment, and readers expect no codes there.
    formulas = part.evaluation_weights([slot for slot, _ in meanings]) if state_dtypes.has_codes(state_dtype) else {}
    evaluated = {slot for formula in formulas.values() for slot in formula.slots}

    def one(meaning: tuple[Slot, Role | None], array: jax.Array) -> Coded:
        slot, role = meaning
        if slot.leaf is None or role not in forms or slot in evaluated or not jnp.issubdtype(array.dtype, jnp.floating):
            return array
        return Codec(part.plan.by_key[slot.leaf]).first(array, forms[role])

    values, structure = jax.tree.flatten(state)
    return jax.tree.unflatten(structure, map(one, meanings, values))


def _describe(plan: Plan, state: State) -> Iterator[tuple[Slot, Role | None]]:
    for name in ("step", "applied", "consecutive_skips"):
        yield Slot(COUNTER, name=name), "counter"
    for learner, own in sorted(state.learners.items()):
        yield from ((Slot(CLOCK, learner, name), "counter") for name in ("clock", "updates"))
        parts = {part.name: part for part in state_owners(plan, learner)}
        for name in own._fields:
            if name in parts:
                yield from _describe_part(parts[name], getattr(own, name))
    for name, average in sorted(state.averages.items()):
        yield from averages.describe(name, average)


def _describe_part(part: Part, state: PyTree) -> Iterator[tuple[Slot, Role | None]]:
    nodes = jax.tree.leaves(state, is_leaf=is_scaled)
    for (slot, role), node in zip(part.describe(codec.without_scales(state)), nodes, strict=True):
        yield slot, role
        if is_scaled(node):
            yield slot.scale, "other"


def mutable_shapes(plan: Plan) -> dict[LeafKey, jax.ShapeDtypeStruct]:
    """What `first_state` takes."""
    return {leaf.key: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in plan.leaves if not leaf.frozen}


def _outline(plan: Plan) -> StateSpec:
    """A blueprint that does not yet say where the arrays lie."""
    state = first_state.eval_shape(plan, mutable_shapes(plan))
    shapes, structure = jax.tree.flatten(state)
    meanings = list(_describe(plan, state))
    scales = {slot for slot, _ in meanings if slot.is_scale}
    entries = (
        ArraySpec(slot, role, x.shape, x.dtype, None, False, has_scale=bool(scales) and slot.scale in scales)
        for (slot, role), x in zip(meanings, shapes, strict=True)
    )
    return StateSpec(structure, tuple(entries))


@functools.lru_cache(maxsize=32)
def _probed_shapes(plan: Plan) -> dict[Slot, Shape]:
    try:
        return {entry.slot: entry.shape for entry in _outline(_probing_plan(plan)).entries}
    except Exception:  # a registered optimizer may insist on the real shapes
        return {}


def leaf_axes(plan: Plan, entry: ArraySpec) -> LeafAxes:
    """For each axis of an array of state, that of its leaf behind it, such as the rows behind Adafactor's statistics.

    No optimizer says that. But if its state is made for a leaf whose axes all differ in size, the sizes tell.
    """
    if entry.slot.leaf is None or entry.role in ("factor", "split_factor") or not entry.shape:
        return (None,) * len(entry.shape)
    leaf = plan.by_key[entry.slot.leaf]
    if entry.slot.is_scale:
        return codec.scale_axes(len(leaf.shape), leaf.layer_axis)
    # With two axes of one size, an array of the leaf's shape may as well be a factor for one of them.
    in_doubt = entry.role is None and len(set(leaf.layer_shape)) < len(leaf.layer_shape)
    if entry.shape == leaf.shape and not in_doubt:
        return tuple(range(len(leaf.shape)))
    probed = _probed_shapes(plan).get(entry.slot)
    return _trace_in_span(leaf, entry.shape, probed) if leaf.layers else _trace(leaf.shape, entry.shape, probed)


def _placed(plan: Plan, entry: ArraySpec) -> ArraySpec:
    slot = entry.slot
    if slot.leaf is None or not entry.shape:
        return entry._replace(spec=PartitionSpec() if plan.layout else None)
    owner = plan.config.averages[slot.owner] if slot.of_average else plan.config.learners[slot.owner]
    if plan.layout is None:
        return entry._replace(offloaded=owner.offload)
    leaf = plan.by_key[slot.leaf]
    if entry.role == "split_factor":
        own = specs.factor_spec(plan.layout.mesh, leaf, specs.state_spec(plan, leaf.key), entry.shape)
        return entry._replace(spec=own, offloaded=owner.offload)
    spec = PartitionSpec() if entry.role == "factor" else specs.state_spec(plan, leaf.key)
    if spec is not None:
        spec = project(spec, len(leaf.shape), leaf_axes(plan, entry))
        spec = specs.split_further(plan, spec, specs.divisible_shape(leaf, entry.shape))
    return entry._replace(spec=spec, offloaded=owner.offload)


@functools.lru_cache(maxsize=32)
def of(plan: Plan) -> StateSpec:
    structure, entries = _outline(plan)
    return StateSpec(structure, tuple(_placed(plan, entry) for entry in entries))


def couples_leaves(link: TransformSpec, entries: Iterable[ArraySpec]) -> bool:
    """Whether a link with this state holds only for exactly the leaves that it has."""
    traits = [each.traits.couples_leaves for each in link.walk()]
    # One that does not say is taken to couple its leaves if they share more than a count.
    shares_floats = any(entry.slot.leaf is None and jnp.issubdtype(entry.dtype, jnp.floating) for entry in entries)
    return True in traits or (None in traits and shares_floats)


def offloaded(entry: ArraySpec, array: jax.Array) -> jax.Array:
    return placing.move(array, jax.memory.Space.Host) if entry.offloaded else array


def offload_state(plan: Plan, state: State) -> State:
    """Offloads what the config offloads, in case the state was loaded onto the device by other code."""
    return of(plan).map(offloaded, state) if any(entry.offloaded for entry in of(plan).entries) else state


def constrain_state(plan: Plan, state: State) -> State:
    """Holds each array to its sharding."""
    if plan.layout is None:
        return state
    return of(plan).map(lambda entry, array: placing.constrain(array, plan, entry.spec), state)


@functools.lru_cache(maxsize=256)
def _codecs(plan: Plan, learner: str) -> dict[KeyPath, Codec]:
    """By the path in a learner's state, since under offload a part gets only a share of its state at a time."""
    entries, rounding, codecs = of(plan).entries, plan.config.learners[learner].rounding, {}
    numbered = codec.without_scales(of(plan).assemble(range(len(entries))).learners[learner])
    for path, index in jax.tree.leaves_with_path(numbered):
        slot = entries[index].slot
        if slot.leaf:
            name = f"{slot.kind} {slot.algorithm} {slot.name}"
            codecs[path] = Codec(plan.by_key[slot.leaf], name, rounding, is_moment=True)
    return codecs


def decode_state(part: Part, stored: PyTree) -> PyTree:
    """A part's state as it works on it. What a registered optimizer narrows by itself stays as it is."""
    if not part.options.narrows_state:
        return placing.fetch(stored)
    codecs = _codecs(part.plan, part.learner)

    def one(path: KeyPath, array: Coded) -> jax.Array:
        own = codecs.get((GetAttrKey(part.name), *path))
        return own.decode(array) if own else codec.decode(array)

    return jax.tree.map_with_path(one, stored, is_leaf=is_scaled)


def encode_state(part: Part, new: PyTree, stored: PyTree, step: jax.Array) -> PyTree:
    """The reverse of `decode_state`."""

    def one(path: KeyPath, values: jax.Array, like: Coded) -> Any:
        is_coded = isinstance(like, Scaled) or is_narrow(like.dtype)
        own = _codecs(part.plan, part.learner).get((GetAttrKey(part.name), *path)) if is_coded else None
        return own.encode(values, like, step) if own else placing.store(values, like)

    return jax.tree.map_with_path(one, new, stored)


def _distinct(shape: Shape) -> Shape:
    sizes, previous = list(shape), 0
    for axis in sorted(range(len(shape)), key=shape.__getitem__):  # stable, so that ties keep their order
        sizes[axis] = previous = max(shape[axis], previous + 1)
    return tuple(sizes)


def _with_distinct_sizes(leaf: LeafSpec) -> LeafSpec:
    """A span keeps its length."""
    shape = _distinct(leaf.layer_shape)
    shape = with_axis(shape, leaf.axis, len(leaf.layers)) if leaf.layers else shape
    return leaf._replace(shape=shape, layers=tuple(map(_with_distinct_sizes, leaf.layers)))


def _probing_plan(plan: Plan) -> Plan:
    return dataclasses.replace(plan, leaves=tuple(map(_with_distinct_sizes, plan.leaves)), layout=None)


def _trace_in_span(leaf: LeafSpec, state: Shape, probed: Shape | None) -> LeafAxes:
    """`_trace` for one layer, with the axis of the layers put back."""
    axis = leaf.axis_in(state)
    if probed is not None:
        probed = without_axis(probed, _with_distinct_sizes(leaf).axis_in(probed))
    found = _trace(leaf.layer_shape, without_axis(state, axis), probed)
    return with_axis(tuple(None if x is None else x + (x >= leaf.axis) for x in found), axis, leaf.axis)


def _trace(leaf: Shape, state: Shape, probed: Shape | None) -> LeafAxes:
    """`probed` is the shape that this array of state takes under `_probing_plan`."""
    if probed is None or len(probed) != len(state):
        return tuple(range(len(leaf))) if state == leaf else (None,) * len(state)
    unused = {size: axis for axis, size in enumerate(_distinct(leaf))}
    found: list[int | None] = [None] * len(state)
    for axis in reversed(range(len(state))):  # from the end, because a history of updates has its own axis first
        source = unused.pop(probed[axis], None)
        if source is not None and leaf[source] == state[axis]:
            found[axis] = source
    return tuple(found)


def project(spec: PartitionSpec, ndim: int, axes: LeafAxes) -> PartitionSpec:
    """The spec for an array of state, from that of its leaf, which has `ndim` axes."""
    if axes == tuple(range(ndim)):
        return spec
    own = specs.axes_of(spec, ndim)
    split = [() if axis is None else own[axis] for axis in axes]
    return specs.to_spec(split) if any(split) else PartitionSpec()
