"""The state that a plan calls for: the meaning, shape and place of each array, and how it is first made."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from learners.core import averages, placement, sharding, sublearner
from learners.core.numerics import counter
from learners.core.plan import Flat, Leaf, Plan
from learners.core.slots import Slot, slots
from learners.core.state import LearnerState


class Entry(NamedTuple):
    slot: Slot
    shape: tuple[int, ...]
    dtype: Any
    spec: PartitionSpec | None
    offloaded: bool

    @property
    def bytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)


class Blueprint(NamedTuple):
    structure: Any
    entries: tuple[Entry, ...]

    def assemble(self, arrays: Any) -> LearnerState:
        state: LearnerState = jax.tree.unflatten(self.structure, arrays)
        return state


@functools.partial(jax.jit, static_argnums=0)  # so that finding the shapes and making the arrays share one trace
def _build(plan: Plan, leaves: Flat) -> LearnerState:
    learners = {name: sublearner.init(plan, name, leaves) for name in plan.owned}
    copies = {name: averages.init(plan, name, leaves) for name in plan.averaged}
    return LearnerState(counter(), counter(), counter(), learners, copies, plan)


def _shapes(plan: Plan) -> tuple[LearnerState, dict[Slot, Any]]:
    state = _build.eval_shape(plan, plan.moving(plan.abstract()))
    return state, dict(zip(slots(plan, state), jax.tree.leaves(state), strict=True))


@functools.lru_cache(maxsize=32)
def of(plan: Plan) -> Blueprint:
    state, shapes = _shapes(plan)
    lopsided = functools.cache(lambda: _lopsided(plan))

    def spec(slot: Slot, shape: tuple[int, ...]) -> PartitionSpec | None:
        if slot.leaf is None or slot.kind == "kfac" or not shape:
            return PartitionSpec()
        leaf, own = plan.by_key[slot.leaf], plan.specs[slot.leaf]
        if shape == leaf.shape or own is None:
            return own
        sizes, probed = lopsided()
        return _factored_spec(
            leaf, own, shape, sizes.by_key[slot.leaf].shape, probed[slot].shape if slot in probed else ()
        )

    def entry(slot: Slot, shape: tuple[int, ...], dtype: Any) -> Entry:
        owners: Any = plan.config.averages if slot.kind == "average" else plan.config.learners
        offloaded = slot.leaf is not None and shape != () and owners[slot.owner].offload
        split = sharding.split_further(plan, spec(slot, shape), shape) if slot.leaf else PartitionSpec()
        return Entry(slot, shape, dtype, split if plan.layout else None, offloaded)

    return Blueprint(jax.tree.structure(state), tuple(entry(slot, x.shape, x.dtype) for slot, x in shapes.items()))


def _lopsided(plan: Plan) -> tuple[Plan, dict[Slot, Any]]:
    """The state of a model whose leaves have no two axes alike, which shows the axis behind each factored one."""

    def distinct(leaf: Leaf) -> Leaf:
        shape, previous = list(leaf.shape), 0
        for axis in sorted(range(len(shape)), key=leaf.shape.__getitem__):  # stable, so ties keep their order
            shape[axis] = previous = max(shape[axis], previous + 1)
        return leaf._replace(shape=tuple(shape))

    probe = dataclasses.replace(plan, leaves=tuple(map(distinct, plan.leaves)), layout=None)
    return probe, _shapes(probe)[1]


def _factored_spec(
    leaf: Leaf, spec: PartitionSpec, shape: tuple[int, ...], leaf_probe: tuple[int, ...], probe: tuple[int, ...]
) -> PartitionSpec:
    axis_of_size = {size: axis for axis, size in enumerate(leaf_probe)}
    own = sharding.axes_of(spec, len(leaf.shape))
    split: list[tuple[str, ...]] = [()] * len(shape)
    for axis in reversed(range(len(shape) if len(probe) == len(shape) else 0)):
        source = axis_of_size.pop(probe[axis], None)
        if source is not None and leaf.shape[source] == shape[axis]:
            split[axis] = own[source]
    return sharding.to_spec(split) if any(split) else PartitionSpec()


def place(entry: Entry, home: Sharding) -> Sharding:
    """An entry's sharding, given any sharding on the variables' devices."""
    if isinstance(home, NamedSharding):
        home = NamedSharding(home.mesh, entry.spec or PartitionSpec())
    return home.with_memory_kind("pinned_host") if entry.offloaded else home


def _map(plan: Plan, function: Callable[[Entry, Any], Any], state: LearnerState) -> LearnerState:
    arrays, structure = jax.tree.flatten(state)
    mapped: LearnerState = jax.tree.unflatten(structure, list(map(function, of(plan).entries, arrays)))
    return mapped


def _in_memory(entry: Entry, array: Any) -> Any:
    return placement.move(array, jax.memory.Space.Host) if entry.offloaded else array


def in_memory(plan: Plan, state: LearnerState) -> LearnerState:
    """Offloads what the config offloads, in case the state was loaded onto the device by other code."""
    owners: tuple[Any, ...] = (*plan.config.learners.values(), *plan.config.averages.values())
    return _map(plan, _in_memory, state) if any(owner.offload for owner in owners) else state


def in_place(plan: Plan, state: LearnerState) -> LearnerState:
    """Holds each array to its sharding."""
    return (
        _map(plan, lambda entry, array: placement.constrain(array, plan, entry.spec), state) if plan.layout else state
    )


def fresh(plan: Plan, leaves: Flat, home: Sharding | None, wanted: tuple[int, ...]) -> list[Any]:
    """The first values of the entries with these indices, each made in its shards and nowhere else.

    `home` is a sharding on the variables' devices, or None if they are traced or could be anywhere.
    """
    arrays: list[Any] = _maker(plan, home, wanted)(plan.moving(leaves))
    return arrays


@functools.lru_cache(maxsize=32)
def _maker(plan: Plan, home: Sharding | None, wanted: tuple[int, ...]) -> Any:
    entries = [of(plan).entries[index] for index in wanted]

    def make(leaves: Flat) -> list[jax.Array]:
        everything = jax.tree.leaves(_build(plan, leaves))
        floats = {key: x for key, x in leaves.items() if plan.layout and plan.by_key[key].floating}
        return [born(entry, jnp.copy(everything[index]), floats) for entry, index in zip(entries, wanted, strict=True)]

    def born(entry: Entry, array: jax.Array, floats: dict[Any, jax.Array]) -> jax.Array:
        # Zeros depend on no input, so an outer `jit` would put them on one device. `x < x` is never true, but
        # ties an array to the sharding of x, and a counter to its mesh.
        if entry.spec is None and (x := floats.get(entry.slot.leaf)) is not None and x.shape == array.shape:
            array = jnp.where(x < x, x.astype(array.dtype), array)
        if entry.slot.kind == "counter" and floats:
            x = min(floats.values(), key=jnp.size)
            array += jnp.any(x < x)
        return _in_memory(entry, placement.constrain(array, plan, entry.spec))

    def on_mesh(leaves: Flat) -> list[jax.Array]:
        mesh = plan.layout.mesh if plan.layout else placement.mesh_of(leaves)
        return placement.on_mesh(mesh, make, leaves, out_specs=lambda: [e.spec or PartitionSpec() for e in entries])

    return jax.jit(on_mesh, out_shardings=home and [place(entry, home) for entry in entries], keep_unused=True)
