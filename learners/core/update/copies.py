"""Copies of the weights: how they keep up with weights that are set from outside, and which are the ones to evaluate.

Users may load or change weights after `init`. So whatever reads or stores a copy first brings it up to date.
"""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp

from learners.core import parts
from learners.core.arrays import codec, control, placing
from learners.core.arrays.numerics import Condition, all_of, is_inexact, upcast
from learners.core.jaxprs import analysis
from learners.core.parts import averages, master
from learners.core.parts.base import Formula
from learners.core.plan import Flat, LeafKey, Plan, PyTree
from learners.core.planning import state_spec
from learners.core.state import CLOCK, COUNTER, AverageState, Slot, State, SubState

T = TypeVar("T")


@functools.lru_cache(maxsize=32)
def start_from_weights(plan: Plan) -> list[bool]:
    """For each entry of the blueprint. No role tells that of a registered optimizer's state."""
    traced = state_spec.first_state.trace(plan, state_spec.mutable_shapes(plan))
    return analysis.traced_depends_on_arguments(traced)


def up_to_date(plan: Plan, leaves: Flat, state: State) -> State:
    """Brings every copy of the weights up to date with the live ones.

    - Averages start from the live weights until the run's first update.
    - A learner's copies, such as slow weights or schedule-free's, do so until that learner's first update.
    - Master weights take every element that no longer rounds to the live one.
    """

    def merge_master(entry: state_spec.ArraySpec, copy: jax.Array) -> jax.Array:
        return _merged_master(plan, entry, leaves, copy) if _is_master(entry) else copy

    _, state = before_step(plan, leaves, state, dict.fromkeys(plan.owned, True), drops_nans=False)
    return state_spec.of(plan).map(merge_master, state)


def before_step(
    plan: Plan, leaves: Flat, state: State, running: Mapping[str, Condition], drops_nans: bool
) -> tuple[Flat, State]:
    """`up_to_date` for the averages and the learners that are `running`. A step merges master weights as it reads them.

    It returns the same leaves. Updating these waits until they have been read, which saves XLA a copy of them.
    """
    from_weights = state_spec.of(plan).assemble(start_from_weights(plan))

    def to_copy(leaves: Flat) -> Flat:
        live = codec.take(plan, leaves, state_spec.mutable_shapes(plan))
        return jax.tree.map(_without_nans, live) if drops_nans else live

    def first_sub_state(name: str, leaves: Flat) -> SubState:
        return state_spec.first_sub_state(plan, name, to_copy(leaves))

    def first_averages(leaves: Flat) -> dict[str, AverageState]:
        return {name: averages.init(plan, name, to_copy(leaves)) for name in plan.averaged}

    learners = dict(state.learners)
    for name in running:
        is_new = all_of(running[name], learners[name].updates == 0)
        first = functools.partial(first_sub_state, name)
        leaves, learners[name] = _afresh_if(is_new, first, leaves, learners[name], from_weights.learners[name])
    leaves, started = _afresh_if(state.applied == 0, first_averages, leaves, state.averages, from_weights.averages)
    return leaves, state._replace(learners=learners, averages=started)


def _without_nans(array: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(array), 0, array) if is_inexact(array) else array


def updates_slot(copy: Slot) -> Slot:
    """The counter that is 0 for as long as this copy starts from the live weights."""
    return Slot(COUNTER, name="applied") if copy.of_average else Slot(CLOCK, copy.owner, "updates")


def _is_master(entry: state_spec.ArraySpec) -> bool:
    return entry.slot.kind == master.MasterWeights.name


def _merged_master(plan: Plan, entry: state_spec.ArraySpec, leaves: Flat, copy: jax.Array) -> jax.Array:
    assert entry.slot.leaf is not None
    variable = placing.fetch(codec.holding(plan, leaves, [entry.slot.leaf]))
    (live,) = codec.take(plan, variable, [entry.slot.leaf]).values()
    return placing.store(master.merged(live, placing.fetch(copy)), copy)


def _afresh_if(
    condition: Condition, first: Callable[[Flat], T], leaves: Flat, old: T, wanted: PyTree
) -> tuple[Flat, T]:
    """Takes the wanted arrays from `first(leaves)`, and hands the leaves on, as `before_step` explains."""
    values, structure = jax.tree.flatten(old)
    indices = [index for index, is_wanted in enumerate(jax.tree.leaves(wanted)) if is_wanted]
    if not indices:
        return leaves, old
    stale = [values[index] for index in indices]

    def afresh(operand: tuple[Flat, list[jax.Array]]) -> tuple[Flat, list[jax.Array]]:
        handed_on, stale = operand
        fresh = jax.tree.leaves(first(leaves))  # from `handed_on`, a CPU would copy the master weights
        pairs = [(fresh[index], array) for index, array in zip(indices, stale, strict=True)]
        if any(map(placing.is_offloaded, stale)):
            return handed_on, placing.sequential_map(lambda pair: placing.store(*pair), pairs)
        return handed_on, [placing.store(*pair) for pair in pairs]

    leaves, new = control.when(condition, afresh, (leaves, stale), is_costly=control.is_large(stale))
    if control.is_large(stale) and placing.mesh_of(leaves):  # there XLA sees that the loop only hands the leaves on
        leaves, new = jax.lax.optimization_barrier((leaves, new))
    for index, array in zip(indices, new, strict=True):
        values[index] = array
    result: T = jax.tree.unflatten(structure, values)
    return leaves, result


def caught_up(plan: Plan, leaves: Flat, state: State) -> State:
    """`up_to_date` outside a step, also for a state that `vmap` has batched. Only stale arrays are made anew."""
    if not any(start_from_weights(plan)):
        return state
    flags = _find_stale(plan, leaves, state)
    is_traced = any(isinstance(flag, jax.core.Tracer) for flag in flags.values())
    stale = tuple(index for index, flag in flags.items() if is_traced or flag)
    arrays = dict(enumerate(jax.tree.leaves(state)))
    if stale:
        arrays |= zip(stale, _refresh(plan, stale, leaves, state), strict=True)
    return state_spec.of(plan).assemble(arrays.values())


@functools.partial(jax.jit, static_argnums=0)
def _find_stale(plan: Plan, leaves: Flat, state: State) -> dict[int, jax.Array]:
    """For the index of each copy among the blueprint's entries, whether `up_to_date` may change it."""
    mesh = placing.mesh_of((leaves, state))
    plan = placing.plan_on_mesh(plan, mesh)

    def of_member(leaves: Flat, state: State) -> dict[int, jax.Array]:
        arrays, flags = state_spec.of(plan).by_slot(state), {}
        for index, entry in enumerate(state_spec.of(plan).entries):
            if _is_master(entry):
                copy = placing.fetch(arrays[entry.slot])
                flags[index] = jnp.any(_merged_master(plan, entry, leaves, copy) != copy)
            elif start_from_weights(plan)[index]:
                flags[index] = arrays[updates_slot(entry.slot)] == 0
        return flags

    def of_any_member(leaves: Flat, state: State) -> dict[int, jax.Array]:
        return {index: flag.any() for index, flag in _map_members(of_member, plan, leaves, state).items()}

    return placing.run_on_mesh(mesh, of_any_member, leaves, state, out_specs=jax.sharding.PartitionSpec)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _refresh(plan: Plan, indices: tuple[int, ...], leaves: Flat, state: State) -> list[jax.Array]:
    mesh = placing.mesh_of((leaves, state))
    plan = placing.plan_on_mesh(plan, mesh)

    def chosen(state: State) -> list[jax.Array]:
        arrays = jax.tree.leaves(state)
        return [arrays[index] for index in indices]

    def of_member(leaves: Flat, state: State) -> list[jax.Array]:
        fresh = up_to_date(plan, placing.fetch(leaves), state)
        return chosen(state_spec.constrain_state(plan, fresh))

    of_all_members = functools.partial(_map_members, of_member, plan)
    return placing.run_on_mesh(mesh, of_all_members, leaves, state, out_specs=lambda: placing.type_specs(chosen(state)))


def _map_members(function: Callable[[Flat, State], T], plan: Plan, leaves: Flat, state: State) -> T:
    """Maps a function over the axes that `vmap` has added to the state. The members may share some arrays."""
    leaf_axes = {key: None if jnp.shape(x) == plan.variables[key].shape else 0 for key, x in leaves.items()}
    state_axes = state_spec.of(plan).map(lambda entry, x: None if jnp.shape(x) == entry.shape else 0, state)
    for _ in jnp.shape(state.step):
        function = jax.vmap(function, (leaf_axes, state_axes))
    return function(leaves, state)


@functools.lru_cache(maxsize=32)
def formulas(plan: Plan) -> dict[LeafKey, Formula]:
    """For the leaves whose weights to evaluate are not the live ones."""
    return parts.evaluation_weights([entry.slot for entry in state_spec.of(plan).entries])


def compute(plan: Plan, wanted: dict[LeafKey, Formula], live: Flat, state: State) -> Flat:
    by_slot = state_spec.of(plan).by_slot(state)
    found, live = {}, master.merge_master(codec.take(plan, live, wanted), master.of(state.learners.values()))
    for key, formula in wanted.items():
        stored = [upcast(codec.decode(by_slot[slot])) for slot in formula.slots]
        found[key] = formula.compute(upcast(live[key]), *stored) if formula.compute else stored[0]
    return found


@functools.partial(jax.jit, static_argnums=(0, 1))
def to_evaluate(plan: Plan, average: str | None, leaves: Flat, state: State) -> Flat:
    """Only the variables that differ from the live ones, in the live ones' dtypes and shardings."""
    mesh = placing.mesh_of((leaves, state))
    keys = formulas(plan) if average is None else [leaf.key for leaf in plan.averaged[average]]

    def gather(leaves: Flat, state: State) -> Flat:
        state = up_to_date(plan, leaves, state)
        if average is None:
            found = compute(plan, formulas(plan), leaves, state)
        else:
            found = placing.fetch(averages.copies(state.averages[average]))
        # Copies, so that they outlive a state that is donated to the next step.
        found = placing.store(jax.tree.map(jnp.copy, found), codec.take(plan, leaves, keys))
        found = codec.put(plan, codec.holding(plan, leaves, keys), found)
        return placing.constrain_to_variable_sharding(placing.plan_on_mesh(plan, mesh), found)

    def out_specs() -> PyTree:
        return placing.type_specs(codec.holding(plan, leaves, keys))

    return placing.run_on_mesh(mesh, gather, leaves, state, out_specs=out_specs)
