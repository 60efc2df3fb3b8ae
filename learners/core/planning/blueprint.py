"""The state that a plan calls for: the meaning, role, type and place of each of its arrays."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.tree_util import PyTreeDef

from learners.config.calls import Stage
from learners.core.numerics import counter, widen
from learners.core.parts import averages, parts_of
from learners.core.parts.base import Part
from learners.core.placing import arrays, specs
from learners.core.plan import Flat, Key, Plan, PyTree, Shape
from learners.core.planning import axes
from learners.core.slots import CLOCK, COUNTER, Slot
from learners.core.state import State, SubState, sub_state
from learners.core.storing import quantization
from learners.core.storing.quantization import Quantized
from learners.optimizers.roles import Role


class Entry(NamedTuple):
    slot: Slot
    role: Role | None
    """None in a registered optimizer's state, unless that says it."""
    shape: Shape
    dtype: np.dtype
    spec: PartitionSpec | None
    """None without a mesh, and where it follows a leaf whose spec traced code could not see."""
    offloaded: bool
    quantized: bool = False
    """Whether it holds int8 codes. The next entry then holds their scales."""

    @property
    def bytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)

    def sharding(self, replicated: Sharding) -> Sharding:
        """Its sharding on the devices of a replicated one."""
        if isinstance(replicated, NamedSharding):
            replicated = NamedSharding(replicated.mesh, self.spec or PartitionSpec())
        return replicated.with_memory_kind("pinned_host") if self.offloaded else replicated

    @property
    def copy_of(self) -> Key | None:
        """The leaf, if this is a learner's own copy of it, such as its master or its slow weights."""
        return self.slot.leaf if self.role == "weights" and self.slot.learner else None


class Blueprint(NamedTuple):
    structure: PyTreeDef
    entries: tuple[Entry, ...]
    """One for each leaf of the state."""

    def assemble(self, leaves: Iterable[PyTree]) -> State:
        state: State = jax.tree.unflatten(self.structure, leaves)
        return state

    def by_slot(self, state: State) -> dict[Slot, jax.Array]:
        return dict(zip((entry.slot for entry in self.entries), jax.tree.leaves(state), strict=True))

    def map(self, function: Callable[[Entry, jax.Array], jax.Array], state: State) -> State:
        return self.assemble(map(function, self.entries, jax.tree.leaves(state)))


@functools.partial(jax.jit, static_argnums=0)  # so that finding the shapes and making the arrays share one trace
def first_state(plan: Plan, leaves: Flat) -> State:
    learners = {name: first_sub_state(plan, name, leaves) for name in plan.owned}
    copies = {name: averages.init(plan, name, leaves) for name in plan.averaged}
    return State(counter(), counter(), counter(), learners, copies)


def first_sub_state(plan: Plan, name: str, leaves: Flat) -> SubState:
    weights, fields = {leaf.key: widen(leaves[leaf.key]) for leaf in plan.owned[name]}, {}
    for part in parts_of(plan, name):
        state = part.init(weights)
        if state is not None:
            state, wanted = jax.tree.map(_strongly_typed, state), part.options.state_dtype
            fields[part.name] = _as_stored(part, state, wanted) if wanted else state
    return sub_state(clock=counter(), updates=counter(), **fields)


def _strongly_typed(value: jax.typing.ArrayLike) -> jax.Array:
    array = value if isinstance(value, jax.Array) else jnp.asarray(value)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _as_stored(part: Part, state: PyTree, wanted: str) -> PyTree:
    meanings = list(part.describe(state))
    # An optimizer's own average of the weights may pass for a moment.
    formulas = part.evaluation_weights([slot for slot, _ in meanings]) if wanted == "int8" else {}
    evaluated = {slot for formula in formulas.values() for slot in formula.slots}

    def one(meaning: tuple[Slot, Role | None], x: jax.Array) -> jax.Array | Quantized:
        slot, role = meaning
        if slot.leaf is None or not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        leaf = part.plan.by_key[slot.leaf]
        codes = quantization.CODE_TYPES.get(role) if wanted == "int8" and slot not in evaluated else None
        if codes is not None and quantization.saves_bytes(leaf, x.shape):
            return quantization.encode_constant(x, codes, leaf.layer_axis)
        return x.astype(_storage_type(wanted, role, x.dtype))

    values, structure = jax.tree.flatten(state)
    return jax.tree.unflatten(structure, map(one, meanings, values))


def _storage_type(wanted: str, role: Role | None, dtype: np.dtype) -> np.dtype:
    # In float16 the square of 1e-4 is 0, and Adam would divide by that. State of unknown role may hold squares too.
    narrowed = {"float16": ("moment",), "int8": ()}.get(wanted, ("moment", "second_moment", None))
    return jnp.dtype(wanted) if role in narrowed else dtype


def _describe(plan: Plan, state: State) -> Iterator[tuple[Slot, Role | None]]:
    for name in ("step", "applied", "consecutive_skips"):
        yield Slot(COUNTER, name=name), "counter"
    for learner, own in sorted(state.learners.items()):
        yield from ((Slot(CLOCK, learner, name), "counter") for name in ("clock", "updates"))
        parts = {part.name: part for part in parts_of(plan, learner)}
        for name in own._fields:
            if name in parts:
                yield from _describe_part(parts[name], getattr(own, name))
    for name, average in sorted(state.averages.items()):
        yield from averages.describe(name, average)


def _describe_part(part: Part, state: PyTree) -> Iterator[tuple[Slot, Role | None]]:
    nodes = jax.tree.leaves(state, is_leaf=quantization.is_quantized)
    for (slot, role), node in zip(part.describe(quantization.without_scales(state)), nodes, strict=True):
        yield slot, role
        if quantization.is_quantized(node):
            yield slot.scale, "other"


def moving_shapes(plan: Plan) -> dict[Key, jax.ShapeDtypeStruct]:
    """What `first_state` takes."""
    return {leaf.key: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in plan.leaves if not leaf.frozen}


def _outline(plan: Plan) -> Blueprint:
    """A blueprint that does not yet say where the arrays lie."""
    state = first_state.eval_shape(plan, moving_shapes(plan))
    shapes, structure = jax.tree.flatten(state)
    meanings = list(_describe(plan, state))
    scales = {slot for slot, _ in meanings if slot.is_scale}
    entries = (
        Entry(slot, role, x.shape, x.dtype, None, False, quantized=bool(scales) and slot.scale in scales)
        for (slot, role), x in zip(meanings, shapes, strict=True)
    )
    return Blueprint(structure, tuple(entries))


@functools.lru_cache(maxsize=32)
def _probed_shapes(plan: Plan) -> dict[Slot, Shape]:
    try:
        return {entry.slot: entry.shape for entry in _outline(axes.with_distinct_sizes(plan)).entries}
    except Exception:  # a registered optimizer may insist on the real shapes
        return {}


def leaf_axes(plan: Plan, entry: Entry) -> axes.LeafAxes:
    """For each axis of an array of state, the axis of its leaf that it runs along."""
    if entry.slot.leaf is None or entry.role in ("factor", "split_factor") or not entry.shape:
        return (None,) * len(entry.shape)
    leaf = plan.by_key[entry.slot.leaf]
    if entry.slot.is_scale:
        return quantization.scale_axes(len(leaf.shape), leaf.layer_axis)
    # With two axes of one size, an array of the leaf's shape may as well be a factor for one of them.
    in_doubt = entry.role is None and len(set(leaf.layer_shape)) < len(leaf.layer_shape)
    if entry.shape == leaf.shape and not in_doubt:
        return tuple(range(len(leaf.shape)))
    probed = _probed_shapes(plan).get(entry.slot)
    return axes.trace_in_run(leaf, entry.shape, probed) if leaf.layers else axes.trace(leaf.shape, entry.shape, probed)


def _placed(plan: Plan, entry: Entry) -> Entry:
    slot = entry.slot
    if slot.leaf is None or not entry.shape:
        return entry._replace(spec=PartitionSpec() if plan.layout else None)
    owner = plan.config.averages[slot.owner] if slot.of_average else plan.config.learners[slot.owner]
    if plan.layout is None:
        return entry._replace(offloaded=owner.offload)
    leaf = plan.by_key[slot.leaf]
    if entry.role == "split_factor":
        return entry._replace(spec=specs.factor_spec(plan.layout.mesh, leaf, entry.shape), offloaded=owner.offload)
    spec = PartitionSpec() if entry.role == "factor" else specs.state_spec(plan, leaf.key)
    if spec is not None:
        spec = axes.project(spec, len(leaf.shape), leaf_axes(plan, entry))
        spec = specs.split_further(plan, spec, specs.divisible_shape(leaf, entry.shape))
    return entry._replace(spec=spec, offloaded=owner.offload)


@functools.lru_cache(maxsize=32)
def of(plan: Plan) -> Blueprint:
    structure, entries = _outline(plan)
    return Blueprint(structure, tuple(_placed(plan, entry) for entry in entries))


def couples_leaves(stage: Stage, entries: Iterable[Entry]) -> bool:
    """Whether a stage with this state holds only for exactly the leaves that it has."""
    traits = [each.traits.couples_leaves for each in stage.walk()]
    # One that does not say is taken to couple its leaves if they share more than a count.
    shares_floats = any(entry.slot.leaf is None and jnp.issubdtype(entry.dtype, jnp.floating) for entry in entries)
    return True in traits or (None in traits and shares_floats)


def offloaded(entry: Entry, array: jax.Array) -> jax.Array:
    return arrays.move(array, jax.memory.Space.Host) if entry.offloaded else array


def offload_state(plan: Plan, state: State) -> State:
    """Offloads what the config offloads, in case the state was loaded onto the device by other code."""
    return of(plan).map(offloaded, state) if any(entry.offloaded for entry in of(plan).entries) else state


def constrain_state(plan: Plan, state: State) -> State:
    """Holds each array to its sharding."""
    if plan.layout is None:
        return state
    return of(plan).map(lambda entry, array: arrays.constrain(array, plan, entry.spec), state)
