"""Makes the first values of the state, each array in its shards and nowhere else."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec, Sharding

from learners.core.placing import arrays, runs
from learners.core.plan import Flat, Plan
from learners.core.planning import blueprint


def first_values(plan: Plan, leaves: Flat, replicated: Sharding | None, wanted: tuple[int, ...]) -> list[jax.Array]:
    """The arrays for the blueprint's entries with these indices.

    `replicated` is a sharding on the variables' devices, or None if they are traced or could be anywhere.
    """
    return _maker(plan, replicated, wanted)(plan.moving(leaves))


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
