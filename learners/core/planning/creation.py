"""Makes the first values of the state, each array in its shards and nowhere else."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec, Sharding

from learners.core.placing import arrays, runs
from learners.core.plan import Flat, Plan
from learners.core.planning import blueprint, origins
from learners.core.slots import Slot

_SMALL_BYTES = 2**16


def first_values(plan: Plan, leaves: Flat, replicated: Sharding | None, wanted: tuple[int, ...]) -> list[jax.Array]:
    """The arrays for the blueprint's entries with these indices.

    `replicated` is a sharding on the variables' devices, or None if they are traced or could be anywhere.
    """
    leaves = plan.moving(leaves)
    is_traced = any(isinstance(value, jax.core.Tracer) for value in leaves.values())
    made = {} if is_traced or (plan.layout and not replicated) else _one_by_one(plan, leaves, replicated, wanted)
    rest = tuple(index for index in wanted if index not in made)
    if rest:
        made |= zip(rest, _maker(plan, replicated, rest)(leaves), strict=True)
    return [made[index] for index in wanted]


def _one_by_one(plan: Plan, leaves: Flat, replicated: Sharding | None, wanted: tuple[int, ...]) -> dict[int, jax.Array]:
    """Those that have an origin. Alike arrays share a small program, where one for all would be slow to compile."""
    entries, found, made, on_host = blueprint.of(plan).entries, origins.of(plan), {}, {}
    any_leaf = next(iter(leaves.values()), None)  # without a sharding, it says which device is meant
    anywhere = replicated is None and not any(getattr(leaf, "committed", False) for leaf in leaves.values())
    for index in wanted:
        entry, origin = entries[index], found[index]
        if origin is None or (origin.leaf is not None and origin.leaf not in leaves):
            continue
        if origin.number and entry.bytes <= _SMALL_BYTES and (replicated or (anywhere and not entry.offloaded)):
            on_host[index] = np.full(entry.shape, origin.value(), entry.dtype)  # needs no program at all
        else:
            make = _small_maker(origin._replace(leaf=None), entry._replace(slot=Slot("")), replicated)
            made[index] = make(leaves[origin.leaf] if origin.leaf else any_leaf)
    if replicated is None:
        return made | dict(zip(on_host, jax.device_put(list(on_host.values())), strict=True))
    return made | {index: _in_shards(value, entries[index].sharding(replicated)) for index, value in on_host.items()}


def _in_shards(value: np.ndarray, sharding: Sharding) -> jax.Array:
    return jax.make_array_from_callback(value.shape, sharding, lambda index: np.array(value[index]))


@functools.lru_cache(maxsize=1024)
def _small_maker(
    origin: origins.Origin, entry: blueprint.Entry, replicated: Sharding | None
) -> Callable[[jax.Array | None], jax.Array]:
    def make(array: jax.Array) -> jax.Array:
        if origin.number:
            array = jnp.full(entry.shape, origin.value())
        else:
            array = functools.reduce(jnp.astype, origin.dtypes, array)
        return blueprint.offloaded(entry, jnp.array(array, entry.dtype))

    def on_mesh(array: jax.Array) -> jax.Array:
        return arrays.on_mesh(arrays.mesh_of(array), make, array, out_specs=lambda: entry.spec or PartitionSpec())

    return jax.jit(on_mesh, out_shardings=replicated and entry.sharding(replicated), keep_unused=not replicated)


@functools.lru_cache(maxsize=32)
def _maker(plan: Plan, replicated: Sharding | None, wanted: tuple[int, ...]) -> Callable[[Flat], list[jax.Array]]:
    everything = blueprint.of(plan).entries
    entries = [everything[index] for index in wanted]

    def make(variables: Flat) -> list[jax.Array]:
        leaves = runs.take(plan, variables, (leaf.key for leaf in plan.leaves if not leaf.frozen))
        values = jax.tree.leaves(blueprint.first_state(plan, leaves))
        floats = {key: x for key, x in leaves.items() if plan.layout and plan.by_key[key].floating}
        return [_place(plan, everything[index], jnp.copy(values[index]), floats) for index in wanted]

    def on_mesh(leaves: Flat) -> list[jax.Array]:
        mesh = plan.layout.mesh if plan.layout else arrays.mesh_of(leaves)
        return arrays.on_mesh(mesh, make, leaves, out_specs=lambda: [e.spec or PartitionSpec() for e in entries])

    shardings = replicated and [entry.sharding(replicated) for entry in entries]
    return jax.jit(on_mesh, out_shardings=shardings, keep_unused=True)


def _place(plan: Plan, entry: blueprint.Entry, array: jax.Array, floats: Flat) -> jax.Array:
    # Zeros depend on no input, so an outer `jit` would put them on one device. `x < x` is never true, but ties an
    # array to the sharding of x, and a counter to its mesh.
    if entry.spec is None and entry.slot.leaf in floats:
        x = floats[entry.slot.leaf]
        if x.shape == array.shape and blueprint.leaf_axes(plan, entry) == tuple(range(x.ndim)):
            array = jnp.where(x < x, x.astype(array.dtype), array)
    if not entry.slot.owner and floats:
        x = min(floats.values(), key=jnp.size)
        array += jnp.any(x < x)
    return blueprint.offloaded(entry, arrays.constrain(array, plan, entry.spec))
