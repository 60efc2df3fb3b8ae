"""Makes the first values of the state, each array in its shards and nowhere else."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec, Sharding

from learners.core.arrays import codec, placing
from learners.core.parts import averages, parts_of
from learners.core.plan import Flat, LeafKey, Plan
from learners.core.planning import state_spec
from learners.core.planning.state_spec import ArraySpec
from learners.core.state import CLOCK, COUNTER, Slot

_SMALL_BYTES = 2**16


def first_values(plan: Plan, leaves: Flat, replicated: Sharding | None, wanted: tuple[int, ...]) -> list[jax.Array]:
    """The arrays for the blueprint's entries with these indices.

    `replicated` is a sharding on the variables' devices, or None if they are traced or could be anywhere.
    """
    leaves = plan.mutable(leaves)
    is_traced = any(isinstance(value, jax.core.Tracer) for value in leaves.values())
    made = {} if is_traced or (plan.layout and not replicated) else _one_by_one(plan, leaves, replicated, wanted)
    rest = tuple(index for index in wanted if index not in made)
    if rest:
        made |= zip(rest, _maker(plan, replicated, rest)(leaves), strict=True)
    return [made[index] for index in wanted]


def _origin(plan: Plan, entry: ArraySpec, zeros: set[tuple[str, str]]) -> float | LeafKey | None:
    """The number that fills an array at first, or the leaf that it copies. None if only its owner's `init` can tell."""
    slot = entry.slot
    if slot.of_average:
        return averages.origin(plan, slot)
    if slot.kind in (COUNTER, CLOCK):
        return 0
    if entry.role == "weights" and not slot.algorithm:
        return slot.leaf
    if slot.algorithm and not slot.is_scale and entry.role not in ("moment", "second_moment", "counter"):
        return None  # an optimizer's other state, such as a basis, need not start at 0 even if its moments do
    return 0 if (slot.owner, slot.kind) in zeros else None


def _one_by_one(plan: Plan, leaves: Flat, replicated: Sharding | None, wanted: tuple[int, ...]) -> dict[int, jax.Array]:
    """Those that have an origin. Alike arrays share a small program, where one for all would be slow to compile."""
    entries, made, on_host = state_spec.of(plan).entries, {}, {}
    any_leaf = next(iter(leaves.values()), None)  # without a sharding, it says which device is meant
    anywhere = replicated is None and not any(getattr(leaf, "committed", False) for leaf in leaves.values())
    zeros = {(name, part.name) for name in plan.owned for part in parts_of(plan, name) if part.starts_at_zero}
    for index in wanted:
        entry, origin = entries[index]._replace(slot=Slot("")), _origin(plan, entries[index], zeros)
        if isinstance(origin, tuple) and origin in leaves:
            made[index] = _small_maker(None, entry, replicated)(leaves[origin])
        elif not isinstance(origin, int | float):
            continue
        elif entry.bytes <= _SMALL_BYTES and (replicated or (anywhere and not entry.offloaded)):
            on_host[index] = np.full(entry.shape, origin, entry.dtype)  # needs no program at all
        else:
            made[index] = _small_maker(origin, entry, replicated)(any_leaf)
    if replicated is None:
        return made | dict(zip(on_host, jax.device_put(list(on_host.values())), strict=True))
    return made | {index: _in_shards(value, entries[index].sharding(replicated)) for index, value in on_host.items()}


def _in_shards(value: np.ndarray, sharding: Sharding) -> jax.Array:
    return placing.from_host(value.shape, sharding, lambda index: np.array(value[index]))


@functools.lru_cache(maxsize=1024)
def _small_maker(number: float | None, entry: ArraySpec, replicated: Sharding | None) -> Callable[[Any], jax.Array]:
    """With no number, it copies its argument."""

    def make(array: jax.Array) -> jax.Array:
        array = jnp.array(array, entry.dtype) if number is None else jnp.full(entry.shape, number, entry.dtype)
        return state_spec.offloaded(entry, array)

    def on_mesh(array: jax.Array) -> jax.Array:
        return placing.run_on_mesh(placing.mesh_of(array), make, array, out_specs=lambda: entry.spec or PartitionSpec())

    return jax.jit(on_mesh, out_shardings=replicated and entry.sharding(replicated), keep_unused=not replicated)


@functools.lru_cache(maxsize=32)
def _maker(plan: Plan, replicated: Sharding | None, wanted: tuple[int, ...]) -> Callable[[Flat], list[jax.Array]]:
    everything = state_spec.of(plan).entries
    entries = [everything[index] for index in wanted]

    def make(variables: Flat) -> list[jax.Array]:
        leaves = codec.take(plan, variables, (leaf.key for leaf in plan.leaves if not leaf.frozen))
        values = jax.tree.leaves(state_spec.first_state(plan, leaves))
        floats = {key: x for key, x in leaves.items() if plan.layout and plan.by_key[key].floating}
        return [_place(plan, everything[index], jnp.copy(values[index]), floats) for index in wanted]

    def on_mesh(leaves: Flat) -> list[jax.Array]:
        mesh = plan.layout.mesh if plan.layout else placing.mesh_of(leaves)
        return placing.run_on_mesh(mesh, make, leaves, out_specs=lambda: [e.spec or PartitionSpec() for e in entries])

    shardings = replicated and [entry.sharding(replicated) for entry in entries]
    return jax.jit(on_mesh, out_shardings=shardings, keep_unused=True)


def _place(plan: Plan, entry: state_spec.ArraySpec, array: jax.Array, floats: Flat) -> jax.Array:
    # Zeros depend on no input, so an outer `jit` would put them on one device. `x < x` is never true, but ties an
    # array to the sharding of x, and a counter to its mesh.
    if entry.spec is None and entry.slot.leaf in floats:
        x = floats[entry.slot.leaf]
        if x.shape == array.shape and state_spec.leaf_axes(plan, entry) == tuple(range(x.ndim)):
            array = jnp.where(x < x, x.astype(array.dtype), array)
    if not entry.slot.owner and floats:
        x = min(floats.values(), key=jnp.size)
        array += jnp.any(x < x)
    return state_spec.offloaded(entry, placing.constrain(array, plan, entry.spec))
