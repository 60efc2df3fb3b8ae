"""Copies of the weights: how they keep up with weights that are set from outside, and which are the ones to evaluate.

Users may load or change weights after `init`. So whatever reads or stores a copy first brings it up to date.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from learners.core import parts
from learners.core.arrays import codec, control, placing
from learners.core.arrays.numerics import Condition, all_of, is_inexact, upcast
from learners.core.jaxprs import analysis
from learners.core.parts import averages, master
from learners.core.parts.base import Formula
from learners.core.plan import Flat, LeafKey, Plan, PyTree, Shape
from learners.core.planning import state_spec
from learners.core.state import CLOCK, COUNTER, AverageState, Slot, State, SubState

T = TypeVar("T")


@functools.lru_cache(maxsize=32)
def start_from_weights(plan: Plan) -> list[bool]:
    """Returns, for each array of the state, whether its first value depends on the weights.

    That is found by tracing, since no role tells it for the state of a registered optimizer.
    """
    traced = state_spec.first_state.trace(plan, state_spec.mutable_shapes(plan))
    return analysis.traced_depends_on_arguments(traced)


def up_to_date(plan: Plan, variables: Flat, state: State) -> State:
    """Brings every copy of the weights up to date with the live ones.

    - Averages start from the live weights until the run's first update.
    - A learner's copies, such as slow weights or schedule-free's, do so until that learner's first update.
    - Master weights take every element that no longer rounds to the live one.
    """

    def merge_if_master(entry: state_spec.ArraySpec, array: jax.Array) -> jax.Array:
        return _merged_master(plan, entry, variables, array) if _is_master(entry) else array

    all_active = dict.fromkeys(plan.owned, True)
    _, state = before_step(plan, variables, state, all_active, drops_nans=False)
    return state_spec.of(plan).map(merge_if_master, state)


def before_step(
    plan: Plan, variables: Flat, state: State, activity: Mapping[str, Condition], drops_nans: bool
) -> tuple[Flat, State]:
    """Starts the averages, and the copies of each active learner, from the live weights if they have had no update yet.

    Later changes are not merged into master weights here, since a step does that as it reads them. With `drops_nans`, a
    NaN is copied as 0.

    The variables come back with the same values. A step must go on with those: their update then waits until they have
    been read here, which saves XLA a copy of them.
    """
    is_copy = state_spec.of(plan).assemble(start_from_weights(plan))

    def live_leaves(variables: Flat) -> Flat:
        leaves = codec.take(plan, variables, state_spec.mutable_shapes(plan))
        return jax.tree.map(_without_nans, leaves) if drops_nans else leaves

    def first_sub_state(learner: str, variables: Flat) -> SubState:
        return state_spec.first_sub_state(plan, learner, live_leaves(variables))

    def first_averages(variables: Flat) -> dict[str, AverageState]:
        return {name: averages.init(plan, name, live_leaves(variables)) for name in plan.averaged}

    sub_states = dict(state.learners)
    for learner, is_active in activity.items():
        old = sub_states[learner]
        is_first_update = all_of(is_active, old.updates == 0)
        init = functools.partial(first_sub_state, learner)
        variables, sub_states[learner] = _restart_if(is_first_update, init, variables, old, is_copy.learners[learner])
    variables, new_averages = _restart_if(
        state.applied == 0, first_averages, variables, state.averages, is_copy.averages
    )
    return variables, state._replace(learners=sub_states, averages=new_averages)


def _without_nans(array: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(array), 0, array) if is_inexact(array) else array


def updates_slot(copy: Slot) -> Slot:
    """Returns the slot of the counter that is 0 for as long as this copy starts from the live weights."""
    return Slot(COUNTER, name="applied") if copy.of_average else Slot(CLOCK, copy.owner, "updates")


def _is_master(entry: state_spec.ArraySpec) -> bool:
    return entry.slot.kind == master.MasterWeights.name


def _merged_master(plan: Plan, entry: state_spec.ArraySpec, variables: Flat, stored: jax.Array) -> jax.Array:
    """Returns one leaf's master weights, with the elements that were set from outside, in the memory they lay in."""
    key = entry.slot.leaf
    assert key is not None
    variable = placing.fetch(codec.variables_holding(plan, variables, [key]))
    live = codec.take(plan, variable, [key])[key]
    return placing.store(master.merged(live, placing.fetch(stored)), stored)


def _restart_if(
    condition: Condition, init: Callable[[Flat], T], variables: Flat, old: T, is_copy: PyTree
) -> tuple[Flat, T]:
    """If the condition holds, replaces the arrays of `old` that `is_copy` marks by those of `init(variables)`.

    The variables are handed on, as `before_step` explains.
    """
    structure: Any
    arrays, structure = jax.tree.flatten(old)
    indices = [index for index, is_marked in enumerate(jax.tree.leaves(is_copy)) if is_marked]
    if not indices:
        return variables, old
    old_copies = [arrays[index] for index in indices]

    def restart(operand: tuple[Flat, list[jax.Array]]) -> tuple[Flat, list[jax.Array]]:
        handed_on, old_copies = operand
        fresh = jax.tree.leaves(init(variables))  # from `handed_on`, a CPU would copy the master weights
        new_and_old = [(fresh[index], old_copy) for index, old_copy in zip(indices, old_copies, strict=True)]
        if any(placing.is_offloaded(old_copy) for old_copy in old_copies):
            return handed_on, placing.sequential_map(lambda pair: placing.store(*pair), new_and_old)
        return handed_on, [placing.store(new_copy, old_copy) for new_copy, old_copy in new_and_old]

    is_large = control.is_large(old_copies)
    handed_on, new_copies = control.when(condition, restart, (variables, old_copies), is_costly=is_large)
    if is_large and placing.mesh_of(handed_on):  # on a mesh, XLA sees that the loop only hands the variables on
        handed_on, new_copies = jax.lax.optimization_barrier((handed_on, new_copies))
    for index, new_copy in zip(indices, new_copies, strict=True):
        arrays[index] = new_copy
    new: T = jax.tree.unflatten(structure, arrays)
    return handed_on, new


def caught_up(plan: Plan, variables: Flat, state: State) -> State:
    """Does what `up_to_date` does, outside a step, and also for a state that `vmap` has batched.

    Only stale arrays are made anew, so a state that is up to date costs no memory.
    """
    if not any(start_from_weights(plan)):
        return state
    is_stale = _find_stale(plan, variables, state)
    is_traced = any(isinstance(flag, jax.core.Tracer) for flag in is_stale.values())
    stale_indices = tuple(index for index, flag in is_stale.items() if is_traced or flag)
    arrays = jax.tree.leaves(state)
    if stale_indices:
        for index, array in zip(stale_indices, _refresh(plan, stale_indices, variables, state), strict=True):
            arrays[index] = array
    return state_spec.of(plan).assemble(arrays)


@functools.partial(jax.jit, static_argnums=0)
def _find_stale(plan: Plan, variables: Flat, state: State) -> dict[int, jax.Array]:
    """Returns whether `up_to_date` may change each copy, by the copy's index among the state's arrays."""
    mesh = placing.mesh_of((variables, state))
    plan = placing.plan_on_mesh(plan, mesh)

    def in_one_run(variables: Flat, state: State) -> dict[int, jax.Array]:
        arrays = state_spec.of(plan).by_slot(state)
        is_stale = {}
        for index, entry in enumerate(state_spec.of(plan).entries):
            if _is_master(entry):
                copy = placing.fetch(arrays[entry.slot])
                is_stale[index] = jnp.any(_merged_master(plan, entry, variables, copy) != copy)
            elif start_from_weights(plan)[index]:
                is_stale[index] = arrays[updates_slot(entry.slot)] == 0
        return is_stale

    def in_any_run(variables: Flat, state: State) -> dict[int, jax.Array]:
        is_stale = _map_runs(in_one_run, plan, variables, state)
        return {index: flags.any() for index, flags in is_stale.items()}

    return placing.run_on_mesh(mesh, in_any_run, variables, state, out_specs=jax.sharding.PartitionSpec)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _refresh(plan: Plan, indices: tuple[int, ...], variables: Flat, state: State) -> list[jax.Array]:
    """Returns the arrays of the up-to-date state that have these indices."""
    mesh = placing.mesh_of((variables, state))
    plan = placing.plan_on_mesh(plan, mesh)

    def pick(state: State) -> list[jax.Array]:
        arrays = jax.tree.leaves(state)
        return [arrays[index] for index in indices]

    def in_one_run(variables: Flat, state: State) -> list[jax.Array]:
        fresh = up_to_date(plan, placing.fetch(variables), state)
        return pick(state_spec.constrain_state(plan, fresh))

    in_all_runs = functools.partial(_map_runs, in_one_run, plan)
    return placing.run_on_mesh(mesh, in_all_runs, variables, state, out_specs=lambda: placing.type_specs(pick(state)))


def _map_runs(function: Callable[[Flat, State], T], plan: Plan, variables: Flat, state: State) -> T:
    """Maps a function over the runs that `vmap` has batched, if any. An array without that axis is shared by all."""

    def batch_axis(array: jax.Array, planned_shape: Shape) -> int | None:
        return None if jnp.shape(array) == planned_shape else 0

    variable_axes = {key: batch_axis(array, plan.variables[key].shape) for key, array in variables.items()}
    state_axes = state_spec.of(plan).map(lambda entry, array: batch_axis(array, entry.shape), state)
    for _ in jnp.shape(state.step):
        function = jax.vmap(function, (variable_axes, state_axes))
    return function(variables, state)


@functools.lru_cache(maxsize=32)
def formulas(plan: Plan) -> dict[LeafKey, Formula]:
    """Returns a formula for each leaf whose weights to evaluate are not the live ones."""
    return parts.evaluation_weights([entry.slot for entry in state_spec.of(plan).entries])


def compute(plan: Plan, leaf_formulas: dict[LeafKey, Formula], variables: Flat, state: State) -> Flat:
    """Returns the result of each formula, in float32 at least."""
    arrays = state_spec.of(plan).by_slot(state)
    live = codec.take(plan, variables, leaf_formulas)
    live = master.merge_master(live, master.of(state.learners.values()))
    results = {}
    for key, formula in leaf_formulas.items():
        stored = [upcast(codec.decode(arrays[slot])) for slot in formula.slots]
        results[key] = formula.compute(upcast(live[key]), *stored) if formula.compute else stored[0]
    return results


@functools.partial(jax.jit, static_argnums=(0, 1))
def to_evaluate(plan: Plan, average: str | None, variables: Flat, state: State) -> Flat:
    """Returns the variables of an average, or without one those that the parts' formulas give.

    Only those that differ from the live ones are returned, in the live ones' dtypes and shardings.
    """
    mesh = placing.mesh_of((variables, state))
    keys = list(formulas(plan)) if average is None else [leaf.key for leaf in plan.averaged[average]]

    def gather(variables: Flat, state: State) -> Flat:
        state = up_to_date(plan, variables, state)
        if average is None:
            leaves = compute(plan, formulas(plan), variables, state)
        else:
            leaves = placing.fetch(averages.copies(state.averages[average]))
        leaves = jax.tree.map(jnp.copy, leaves)  # so that they outlive a state that is donated to the next step
        leaves = placing.store(leaves, codec.take(plan, variables, keys))
        results = codec.put(plan, codec.variables_holding(plan, variables, keys), leaves)
        return placing.constrain_to_variable_sharding(placing.plan_on_mesh(plan, mesh), results)

    def out_specs() -> PyTree:
        return placing.type_specs(codec.variables_holding(plan, variables, keys))

    return placing.run_on_mesh(mesh, gather, variables, state, out_specs=out_specs)
