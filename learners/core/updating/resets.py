"""Replaces arrays, or only those layers in them that a selector picks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from learners.config.selector import Selector
from learners.core.parts import averages
from learners.core.placing import arrays, runs
from learners.core.plan import Flat, Key, Leaf, Plan, PyTree, with_axis
from learners.core.planning import blueprint
from learners.core.planning.blueprint import Entry
from learners.core.state import State


def picked(leaf: Leaf, selector: Selector) -> list[bool]:
    """For each of its layers, or for the leaf if it is no run."""
    return [layer.fits(selector) for layer in leaf.layers or [leaf]]


def entries_to_reset(plan: Plan, learners: tuple[str, ...], names: tuple[str, ...], selector: Selector) -> list[int]:
    """Those of some learners and averages. What leaves share starts afresh only with all of them, and clocks never."""

    def is_whole(leaves: tuple[Leaf, ...]) -> bool:
        return all(all(picked(leaf, selector)) for leaf in leaves)

    whole = {(False, name): is_whole(plan.owned[name]) for name in learners}
    whole |= {(True, name): is_whole(plan.averaged[name]) for name in names}

    def is_reset(entry: Entry) -> bool:
        slot, owner = entry.slot, (entry.slot.of_average, entry.slot.owner)
        if owner not in whole or (slot.name == "clock" and not slot.algorithm):
            return False
        return any(picked(plan.by_key[slot.leaf], selector)) if slot.leaf else whole[owner]

    return [index for index, entry in enumerate(blueprint.of(plan).entries) if is_reset(entry)]


def _select(leaf: Leaf, selector: Selector, new: jax.Array, old: jax.Array) -> jax.Array:
    layers = picked(leaf, selector)
    if not all(layers):
        mask = np.reshape(layers, with_axis((1,) * (old.ndim - 1), leaf.axis_in(old.shape), -1))
        new = jnp.where(mask, arrays.fetch(new), arrays.fetch(old))
    return arrays.store(jnp.copy(arrays.fetch(new)), old)


@functools.partial(jax.jit, static_argnums=(0, 1))
def select(leaf: Leaf, selector: Selector, new: jax.Array, old: jax.Array) -> jax.Array:
    """An array of a run's state, with new values in the layers that are picked."""
    function = functools.partial(_select, leaf, selector)
    return arrays.on_mesh(arrays.mesh_of(old), function, new, old, out_specs=lambda: arrays.type_specs(old))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def take_average(plan: Plan, name: str, selector: Selector, leaves: Flat, state: State) -> tuple[Flat, State]:
    """Copies an average into the variables, and into every copy of the weights that would otherwise undo that."""
    mesh = arrays.mesh_of((leaves, state))
    keys = [leaf.key for leaf in plan.averaged[name] if any(picked(leaf, selector))]
    plan = arrays.seen_from(plan, mesh)

    def copy(leaves: Flat, state: State) -> tuple[Flat, State]:
        copies = averages.copies(state.averages[name])

        def write(key: Key, old: jax.Array) -> jax.Array:
            return _select(plan.by_key[key], selector, copies[key], old)

        new = {key: write(key, old) for key, old in runs.take(plan, leaves, keys).items()}
        new = arrays.like_variables(plan, runs.put(plan, runs.holding(plan, leaves, keys), new))
        return new, blueprint.constrain_state(plan, blueprint.map_weights(plan, write, keys, state))

    def out_specs() -> PyTree:
        return arrays.type_specs((runs.holding(plan, leaves, keys), state))

    return arrays.on_mesh(mesh, copy, leaves, state, out_specs=out_specs)
