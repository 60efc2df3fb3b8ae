"""The weights to evaluate: an average, or those that a part keeps beside the live ones."""

import functools

import jax
import jax.numpy as jnp

from learners.core import parts
from learners.core.numerics import widen
from learners.core.parts import averages, master
from learners.core.parts.base import Formula
from learners.core.placing import arrays, runs
from learners.core.plan import Flat, Key, Plan, PyTree
from learners.core.planning import blueprint
from learners.core.state import State
from learners.core.updating import copies, sublearner


@functools.lru_cache(maxsize=32)
def formulas(plan: Plan) -> dict[Key, Formula]:
    """For the leaves whose weights to evaluate are not the live ones."""
    return parts.evaluation_weights([entry.slot for entry in blueprint.of(plan).entries])


def masters(plan: Plan, state: State) -> Flat:
    """The more precise copies that stand for some leaves. They may be offloaded."""
    found: Flat = {}
    for name, own in state.learners.items():
        found |= sublearner.precise_weights(plan, name, own)
    return found


def compute(plan: Plan, wanted: dict[Key, Formula], live: Flat, state: State) -> Flat:
    by_slot = blueprint.of(plan).by_slot(state)
    found, live = {}, master.with_digits(runs.take(plan, live, wanted), masters(plan, state))
    for key, formula in wanted.items():
        stored = [widen(arrays.fetch(by_slot[slot])) for slot in formula.slots]
        found[key] = formula.compute(widen(live[key]), *stored) if formula.compute else stored[0]
    return found


@functools.partial(jax.jit, static_argnums=(0, 1))
def weights(plan: Plan, average: str | None, leaves: Flat, state: State) -> Flat:
    """Only the variables that differ from the live ones, in the live ones' dtypes and shardings."""
    mesh = arrays.mesh_of((leaves, state))
    keys = formulas(plan) if average is None else [leaf.key for leaf in plan.averaged[average]]

    def gather(leaves: Flat, state: State) -> Flat:
        state = copies.following(plan, leaves, state)
        if average is None:
            found = compute(plan, formulas(plan), leaves, state)
        else:
            found = arrays.fetch(averages.copies(state.averages[average]))
        # Copies, so that they outlive a state that is donated to the next step.
        found = arrays.store(jax.tree.map(jnp.copy, found), runs.take(plan, leaves, keys))
        found = runs.put(plan, runs.holding(plan, leaves, keys), found)
        return arrays.like_variables(arrays.seen_from(plan, mesh), found)

    def out_specs() -> PyTree:
        return arrays.type_specs(runs.holding(plan, leaves, keys))

    return arrays.on_mesh(mesh, gather, leaves, state, out_specs=out_specs)
