"""Copies of the weights: how they start, and which of them are the weights to evaluate.

Until the first update, whatever starts from the weights follows them. So weights may be loaded after `init`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp

from learners import parts
from learners.arrays import codec, placing
from learners.arrays.numerics import Condition, all_of, once_if, widen
from learners.parts import averages, master
from learners.parts.base import Formula
from learners.parts.optimizer import reads_inputs
from learners.plan import Flat, Key, Plan, PyTree
from learners.planning import blueprint
from learners.state import AverageState, State, SubState

T = TypeVar("T")


@functools.lru_cache(maxsize=32)
def start_from_weights(plan: Plan) -> list[bool]:
    """For each entry of the blueprint. No role tells that of a registered optimizer's state."""
    return reads_inputs(blueprint.first_state.trace(plan, blueprint.moving_shapes(plan)).jaxpr.jaxpr)


def following(plan: Plan, leaves: Flat, state: State, running: Mapping[str, Condition] | None = None) -> State:
    """The state with these leaves in its copies: the averages', and those of all learners or of the `running` ones."""
    learners = dict.fromkeys(plan.owned, True) if running is None else running
    from_weights = blueprint.of(plan).assemble(start_from_weights(plan))
    shapes = blueprint.moving_shapes(plan)

    def of_learner(name: str) -> SubState:
        def first(leaves: Flat) -> SubState:
            return blueprint.first_sub_state(plan, name, codec.take(plan, leaves, shapes))

        is_new = all_of(learners[name], state.learners[name].updates == 0)
        return _afresh_if(is_new, first, leaves, state.learners[name], from_weights.learners[name])

    def first_averages(leaves: Flat) -> dict[str, AverageState]:
        return {name: averages.init(plan, name, codec.take(plan, leaves, shapes)) for name in plan.averaged}

    return state._replace(
        learners=state.learners | {name: of_learner(name) for name in learners},
        averages=_afresh_if(state.applied == 0, first_averages, leaves, state.averages, from_weights.averages),
    )


def _afresh_if(condition: Condition, first: Callable[[Flat], T], leaves: Flat, old: T, wanted: PyTree) -> T:
    """Takes the wanted arrays from `first(leaves)`, at no cost to later steps."""
    values, structure = jax.tree.flatten(old)
    indices = [index for index, is_wanted in enumerate(jax.tree.leaves(wanted)) if is_wanted]
    if not indices:
        return old

    def afresh(leaves: Flat, stale: list[jax.Array]) -> list[jax.Array]:
        fresh = jax.tree.leaves(first(leaves))
        pairs = [(fresh[index], array) for index, array in zip(indices, stale, strict=True)]
        if any(map(placing.is_offloaded, stale)):
            return placing.in_turns(lambda pair: placing.store(*pair), pairs)
        return [placing.store(*pair) for pair in pairs]

    new = once_if(afresh, condition, leaves, [values[index] for index in indices])
    for index, array in zip(indices, new, strict=True):
        values[index] = array
    result: T = jax.tree.unflatten(structure, values)
    return result


@functools.partial(jax.jit, static_argnums=0)
def caught_up(plan: Plan, leaves: Flat, state: State) -> State:
    """`following` outside an update, for code that is about to read the copies."""
    mesh = placing.mesh_of((leaves, state))
    plan = placing.seen_from(plan, mesh)

    def follow(leaves: Flat, state: State) -> State:
        return blueprint.constrain_state(plan, following(plan, leaves, state))

    return placing.on_mesh(mesh, follow, leaves, state, out_specs=lambda: placing.type_specs(state))


@functools.lru_cache(maxsize=32)
def formulas(plan: Plan) -> dict[Key, Formula]:
    """For the leaves whose weights to evaluate are not the live ones."""
    return parts.evaluation_weights([entry.slot for entry in blueprint.of(plan).entries])


def compute(plan: Plan, wanted: dict[Key, Formula], live: Flat, state: State) -> Flat:
    by_slot = blueprint.of(plan).by_slot(state)
    found, live = {}, master.with_digits(codec.take(plan, live, wanted), master.of(state.learners.values()))
    for key, formula in wanted.items():
        stored = [widen(codec.decode(by_slot[slot])) for slot in formula.slots]
        found[key] = formula.compute(widen(live[key]), *stored) if formula.compute else stored[0]
    return found


@functools.partial(jax.jit, static_argnums=(0, 1))
def to_evaluate(plan: Plan, average: str | None, leaves: Flat, state: State) -> Flat:
    """Only the variables that differ from the live ones, in the live ones' dtypes and shardings."""
    mesh = placing.mesh_of((leaves, state))
    keys = formulas(plan) if average is None else [leaf.key for leaf in plan.averaged[average]]

    def gather(leaves: Flat, state: State) -> Flat:
        state = following(plan, leaves, state)
        if average is None:
            found = compute(plan, formulas(plan), leaves, state)
        else:
            found = placing.fetch(averages.copies(state.averages[average]))
        # Copies, so that they outlive a state that is donated to the next step.
        found = placing.store(jax.tree.map(jnp.copy, found), codec.take(plan, leaves, keys))
        found = codec.put(plan, codec.holding(plan, leaves, keys), found)
        return placing.like_variables(placing.seen_from(plan, mesh), found)

    def out_specs() -> PyTree:
        return placing.type_specs(codec.holding(plan, leaves, keys))

    return placing.on_mesh(mesh, gather, leaves, state, out_specs=out_specs)
