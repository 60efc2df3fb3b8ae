"""Makes the first values of the state, each array directly in its shards.

One program that makes every array is slow to compile. But most arrays have a simple *origin*: they are filled with one
number, or they copy a leaf. Those are made one by one, and only the rest need a program that runs each part's `init`.
"""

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
    """Returns the first values of some arrays of the state.

    Args:
        plan: The plan that calls for the state.
        leaves: The model's variables.
        replicated: A replicated sharding on the variables' devices, or None if they are traced or could be anywhere.
        wanted: The indices of the arrays in `StateSpec.entries`.
    """
    variables = plan.mutable(leaves)
    is_traced = any(isinstance(value, jax.core.Tracer) for value in variables.values())
    lacks_devices = plan.layout is not None and replicated is None

    arrays: dict[int, jax.Array] = {}
    if not is_traced and not lacks_devices:
        arrays = _make_from_origins(plan, variables, replicated, wanted)

    remaining = tuple(index for index in wanted if index not in arrays)
    if remaining:
        program = _init_program(plan, replicated, remaining)
        arrays.update(zip(remaining, program(variables), strict=True))
    return [arrays[index] for index in wanted]


def _origin(plan: Plan, entry: ArraySpec, zero_parts: set[tuple[str, str]]) -> float | LeafKey | None:
    """Returns the number that fills an array at first, the key of the leaf that it copies, or None if it is neither.

    `zero_parts` holds the learner and the name of each part whose state starts at zero.
    """
    slot = entry.slot
    if slot.of_average:
        return averages.origin(plan, slot)
    if slot.kind in (COUNTER, CLOCK):
        return 0
    if entry.role == "weights" and not slot.algorithm:
        return slot.leaf
    if slot.algorithm and not slot.is_scale and entry.role not in ("moment", "second_moment", "counter"):
        return None  # an optimizer's other state, such as a basis, need not start at 0 even if its moments do
    return 0 if (slot.owner, slot.kind) in zero_parts else None


def _parts_starting_at_zero(plan: Plan) -> set[tuple[str, str]]:
    zero_parts: set[tuple[str, str]] = set()
    for learner in plan.owned:
        zero_parts.update((learner, part.name) for part in parts_of(plan, learner) if part.starts_at_zero)
    return zero_parts


def _make_from_origins(
    plan: Plan, variables: Flat, replicated: Sharding | None, indices: tuple[int, ...]
) -> dict[int, jax.Array]:
    """Returns, by their indices, those of the arrays that are a constant or the copy of a whole variable."""
    entries = state_spec.of(plan).entries
    zero_parts = _parts_starting_at_zero(plan)
    any_variable = next(iter(variables.values()), None)  # without a sharding, it says which device is meant
    is_committed = any(getattr(variable, "committed", False) for variable in variables.values())

    arrays = {}
    host_arrays = {}
    for index in indices:
        origin = _origin(plan, entries[index], zero_parts)
        entry = entries[index]._replace(slot=Slot(""))  # so that arrays of one type and sharding share a program
        if isinstance(origin, tuple) and origin in variables:
            arrays[index] = _fill_or_copy_program(None, entry, replicated)(variables[origin])
        elif isinstance(origin, int | float):
            can_place_from_host = replicated is not None or not (is_committed or entry.offloaded)
            if entry.bytes <= _SMALL_BYTES and can_place_from_host:
                host_arrays[index] = np.full(entry.shape, origin, entry.dtype)  # needs no program at all
            else:
                arrays[index] = _fill_or_copy_program(origin, entry, replicated)(any_variable)

    if replicated is None:
        device_arrays = jax.device_put(list(host_arrays.values()))
    else:
        device_arrays = [_shard(array, entries[index].sharding(replicated)) for index, array in host_arrays.items()]
    arrays.update(zip(host_arrays, device_arrays, strict=True))
    return arrays


def _shard(host_array: np.ndarray, sharding: Sharding) -> jax.Array:
    return placing.from_host(host_array.shape, sharding, lambda index: np.array(host_array[index]))


@functools.lru_cache(maxsize=1024)
def _fill_or_copy_program(
    fill_value: float | None, entry: ArraySpec, replicated: Sharding | None
) -> Callable[[Any], jax.Array]:
    """Returns a jitted function that makes one array full of `fill_value`, or copies its argument if that is None."""

    def make(variable: jax.Array) -> jax.Array:
        if fill_value is None:
            array = jnp.array(variable, entry.dtype)
        else:
            array = jnp.full(entry.shape, fill_value, entry.dtype)
        return state_spec.offloaded(entry, array)

    def on_mesh(variable: jax.Array) -> jax.Array:
        mesh = placing.mesh_of(variable)
        return placing.run_on_mesh(mesh, make, variable, out_specs=lambda: entry.spec or PartitionSpec())

    sharding = None if replicated is None else entry.sharding(replicated)
    return jax.jit(on_mesh, out_shardings=sharding, keep_unused=replicated is None)


@functools.lru_cache(maxsize=32)
def _init_program(
    plan: Plan, replicated: Sharding | None, indices: tuple[int, ...]
) -> Callable[[Flat], list[jax.Array]]:
    """Returns a jitted function from the variables to the arrays with these indices, which runs each part's `init`."""
    all_entries = state_spec.of(plan).entries
    entries = [all_entries[index] for index in indices]

    def make(variables: Flat) -> list[jax.Array]:
        leaves = codec.take(plan, variables, (leaf.key for leaf in plan.leaves if not leaf.frozen))
        arrays = jax.tree.leaves(state_spec.first_state(plan, leaves))
        anchors = {}
        if plan.layout:
            anchors = {key: leaf for key, leaf in leaves.items() if plan.by_key[key].floating}
        return [_place(plan, all_entries[index], jnp.copy(arrays[index]), anchors) for index in indices]

    def out_specs() -> list[PartitionSpec]:
        return [entry.spec or PartitionSpec() for entry in entries]

    def on_mesh(variables: Flat) -> list[jax.Array]:
        mesh = plan.layout.mesh if plan.layout else placing.mesh_of(variables)
        return placing.run_on_mesh(mesh, make, variables, out_specs=out_specs)

    shardings = None if replicated is None else [entry.sharding(replicated) for entry in entries]
    return jax.jit(on_mesh, out_shardings=shardings, keep_unused=True)


def _place(plan: Plan, entry: ArraySpec, array: jax.Array, anchors: Flat) -> jax.Array:
    """Returns a new array of state with its sharding, in its memory space.

    Zeros depend on no input, so an outer `jit` would put them on one device. So they are made to depend on one of the
    `anchors`, the floating leaves on the mesh. `leaf < leaf` is never true, so no value changes.
    """
    if entry.spec is None and entry.slot.leaf in anchors:  # the array is to follow its leaf's unknown sharding
        leaf = anchors[entry.slot.leaf]
        if leaf.shape == array.shape and state_spec.leaf_axes(plan, entry) == tuple(range(leaf.ndim)):
            array = jnp.where(leaf < leaf, leaf.astype(array.dtype), array)
    if not entry.slot.owner and anchors:  # a counter of the whole run is tied to the mesh
        smallest = min(anchors.values(), key=jnp.size)
        array += jnp.any(smallest < smallest)
    array = placing.constrain(array, plan, entry.spec)
    return state_spec.offloaded(entry, array)
