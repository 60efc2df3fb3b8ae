"""Implements `reset`, which starts some of the state afresh, and can copy an average into the live weights.

An optimizer such as Adam has one count for all its leaves, from which it corrects the bias of its moments. If only some
leaves are reset, they need a count of their own. So they become a new *cohort*, which changes the plan and the
structure of the state. A span of stacked layers is cut where a cohort ends.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from learners.config.selector import Selection, Selector, read_selection
from learners.core.arrays import codec, placing
from learners.core.gradients.accumulation import Accumulation
from learners.core.parts import averages
from learners.core.parts.optimizer import algorithms
from learners.core.plan import Flat, LeafKey, LeafSpec, Plan, PyTree, TransformCohorts, why_nothing_matches
from learners.core.planning import stacks, state_spec
from learners.core.planning.state_spec import ArraySpec
from learners.core.state import AVERAGE, Slot, State
from learners.core.update import copies
from learners.errors import ConfigError, listing, suggest
from learners.variables import shardings
from learners.variables.binding import Binding
from learners.variables.containers import Variables
from learners.variables.learner_state import LearnerState, arrays_of, assemble, with_arrays

_Groups = tuple[tuple[str, ...], ...]
"""The paths of the leaves in each cohort."""


def reset(
    view: Variables, state: LearnerState, names: Sequence[str], select: Selection, weights_from: str | None
) -> tuple[Variables, LearnerState]:
    """Resets the selected leaves of the learners and averages in `names`, and returns the variables and the state.

    The variables change only with `weights_from`, the average that is first copied into them.
    """
    plan = state.plan
    selector = read_selection(select)
    _check_names(plan, names, weights_from)
    learner_names = tuple(name for name in plan.owned if name in names)
    # A name that both a learner and an average have means the learner.
    average_names = tuple(name for name in plan.averaged if name in names and name not in plan.config.learners)
    if select is not None:
        affected_averages = (*average_names, weights_from) if weights_from else average_names
        _check_selects_a_leaf(plan, learner_names, affected_averages, selector)

    new_plan = _with_new_cohorts(plan, learner_names, selector)
    if new_plan != plan:
        arrays = _regroup(plan, new_plan, arrays_of(state))
        state = assemble(new_plan, jax.tree.leaves(arrays))
        plan = new_plan

    if weights_from is not None:
        other_learners = [name for name in plan.owned if name not in learner_names]
        _check_can_take_average(plan, other_learners, weights_from, selector)
        leaves, arrays = _take_average(plan, weights_from, selector, plan.mutable(view.leaves), arrays_of(state))
        view = Variables(view.rebuild(leaves))
        state = with_arrays(state, arrays)

    indices = _indices_to_reset(plan, learner_names, average_names, selector)
    return view, _reset_arrays(plan, view, state, indices, selector)


def _check_names(plan: Plan, names: Sequence[str], weights_from: str | None) -> None:
    config = plan.config
    for name in names:
        if name not in config.learners and name not in config.averages:
            known_names = [*config.learners, *config.averages]
            raise ConfigError(f"There is no learner '{name}', and no such average. {suggest(name, known_names)}")
    if weights_from is not None and weights_from not in config.averages:
        raise ConfigError(
            f"weights_from: there is no average '{weights_from}'. {suggest(weights_from, config.averages)}"
        )


def _check_selects_a_leaf(
    plan: Plan, learner_names: Sequence[str], average_names: Sequence[str], selector: Selector
) -> None:
    leaves = [leaf for name in learner_names for leaf in plan.unrolled.owned[name]]
    leaves += [leaf for name in average_names for leaf in plan.unrolled.averaged[name]]
    if not selector.optional and not any(leaf.fits(selector) for leaf in leaves):
        noun = f"leaf of {listing([*learner_names, *average_names])}"
        raise ConfigError(f"select: {why_nothing_matches(selector, leaves, noun)}")


def _selected_layers(leaf: LeafSpec, selector: Selector) -> list[bool]:
    """Returns whether each layer of a span is selected. A leaf that is no span counts as one layer."""
    return [layer.fits(selector) for layer in leaf.members]


# Giving the selected leaves a cohort of their own.


def _with_new_cohorts(plan: Plan, learner_names: tuple[str, ...], selector: Selector) -> Plan:
    """Returns a plan in which the selected leaves have their own counts, so that bias correction can start afresh."""
    groups_by_transform = {(cohorts.learner, cohorts.transform_index): cohorts.groups for cohorts in plan.cohorts}
    for name in learner_names:
        is_selected = {leaf.path: leaf.fits(selector) for leaf in plan.unrolled.owned[name]}
        if all(is_selected.values()) or not any(is_selected.values()):
            continue
        if plan.config.learners[name].lookahead:
            raise ConfigError(
                f"select: the leaves of learner '{name}' share the period of `lookahead`, so it is reset only as a "
                "whole. Give these leaves a learner of their own."
            )
        all_paths = tuple(is_selected)
        for index in _transforms_to_split(plan, name):
            groups = groups_by_transform.get((name, index), (all_paths,))
            groups_by_transform[name, index] = _split_groups(groups, is_selected)

    cohorts = tuple(
        TransformCohorts(name, index, groups) for (name, index), groups in sorted(groups_by_transform.items())
    )
    return stacks.with_cohorts(plan, cohorts)


def _transforms_to_split(plan: Plan, learner: str) -> list[int]:
    """Returns the positions in a learner's chain of the transforms whose leaves have state, and also share a count.

    Raises an error for a transform that couples its leaves, since its state cannot be split.
    """
    chain = plan.config.learners[learner].optimizer
    learner_entries = [entry for entry in state_spec.of(plan).entries if entry.slot.learner == learner]
    indices = []
    for index, (transform, algorithm) in enumerate(zip(chain.transforms, algorithms(chain), strict=True)):
        entries = [entry for entry in learner_entries if entry.slot.algorithm == algorithm]
        if entries and state_spec.couples_leaves(transform, entries):
            raise ConfigError(
                f"select: {transform.name} couples its leaves, so learner '{learner}' is reset only as a whole."
            )
        has_shared_state = any(entry.slot.leaf is None for entry in entries)
        has_leaf_state = any(entry.slot.leaf is not None for entry in entries)
        if has_shared_state and has_leaf_state:
            indices.append(index)
    return indices


def _split_groups(groups: _Groups, is_selected: Mapping[str, bool]) -> _Groups:
    """Splits each group into the paths that are not selected and those that are. No group is left empty."""
    new_groups = []
    for group in groups:
        new_groups.append(tuple(path for path in group if not is_selected[path]))
        new_groups.append(tuple(path for path in group if is_selected[path]))
    return tuple(group for group in new_groups if group)


def _regroup(old_plan: Plan, new_plan: Plan, state: State) -> State:
    """Returns the same state for a plan from `_with_new_cohorts`. Counts are repeated, and spans of layers are cut."""
    old_arrays = state_spec.of(old_plan).by_slot(state)
    old_cohorts = {slot._replace(name="", cohort=0): slot.cohort for slot in old_arrays if slot.leaf}
    old_leaf_by_layer = {layer.key: leaf for leaf in old_plan.leaves for layer in leaf.members}

    def old_leaf(slot: Slot) -> LeafSpec:
        """Returns the leaf of the old plan that holds the layers of this slot's leaf."""
        assert slot.leaf is not None
        return old_leaf_by_layer[new_plan.by_key[slot.leaf].first_layer.key]

    def old_slot(slot: Slot) -> Slot:
        """Returns the slot in which an array of a leaf was."""
        slot = slot._replace(leaf=old_leaf(slot).key)
        return slot._replace(cohort=old_cohorts[slot._replace(name="", cohort=0)])

    entries = state_spec.of(new_plan).entries
    parent_cohorts = {_cohort_id(entry.slot): old_slot(entry.slot).cohort for entry in entries if entry.slot.leaf}

    def new_array(entry: ArraySpec) -> jax.Array:
        slot = entry.slot
        if slot.leaf is None:
            parent_slot = slot._replace(cohort=parent_cohorts.get(_cohort_id(slot), 0))
            return jnp.copy(old_arrays[parent_slot])  # one buffer cannot be donated twice
        source = old_slot(slot)
        if source.leaf == slot.leaf:
            return old_arrays[source]
        return _cut_layers(new_plan, entry, old_leaf(slot), old_arrays[source])

    return state_spec.of(new_plan).assemble(new_array(entry) for entry in entries)


def _cohort_id(slot: Slot) -> Slot:
    """Returns a value that is equal for the arrays of a cohort's leaves and for the counts that they share."""
    return slot._replace(name="", leaf=None)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _cut_layers(plan: Plan, entry: ArraySpec, span: LeafSpec, array: jax.Array) -> jax.Array:
    """Returns the layers that belong to `entry`, out of an array of the state of a longer span."""
    assert entry.slot.leaf is not None
    leaf = plan.by_key[entry.slot.leaf]
    mesh = placing.mesh_of(array)
    offset = leaf.start - span.start
    layers = codec.slice_layers(placing.fetch(array), offset, len(leaf.layers), span.axis_in(array.shape))
    layers = placing.constrain(layers, placing.plan_on_mesh(plan, mesh), entry.spec)
    return state_spec.offloaded(entry, layers)


# Copying an average into the live weights.


def _check_can_take_average(plan: Plan, other_learners: Sequence[str], average: str, selector: Selector) -> None:
    """Checks that the learners which are not reset can go on from the average's weights."""
    entries = state_spec.of(plan).entries
    learners_with_copies = {entry.slot.owner for entry in entries if entry.role == "weights" and entry.slot.algorithm}
    affected_learners = {leaf.learner for leaf in plan.unrolled.averaged[average] if leaf.fits(selector)}
    for name in other_learners:
        if name not in affected_learners:
            continue
        options = plan.config.learners[name]
        if options.reuse_gradient:
            raise ConfigError(
                f"weights_from: learner '{name}' would reuse the old weights' gradient. Reset it in the same call."
            )
        # An optimizer that computes the weights from sums of its own would lead them straight back. One that keeps
        # a plain copy of the weights gets the average written into that copy.
        tracker = options.optimizer.first_with("tracks_weights")
        if tracker and name not in learners_with_copies:
            raise ConfigError(
                f"weights_from: {tracker} keeps its own track of the weights, and would undo that. Reset learner "
                f"'{name}' in the same call."
            )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _take_average(plan: Plan, name: str, selector: Selector, leaves: Flat, state: State) -> tuple[Flat, State]:
    """Copies an average into the variables, and into every copy of the weights that would otherwise undo that."""
    mesh = placing.mesh_of((leaves, state))
    keys = [leaf.key for leaf in plan.averaged[name] if any(_selected_layers(leaf, selector))]
    key_set = set(keys)
    plan = placing.plan_on_mesh(plan, mesh)

    def copy_average(leaves: Flat, state: State) -> tuple[Flat, State]:
        state = copies.up_to_date(plan, leaves, state)
        average = averages.copies(state.averages[name])

        def overwrite(key: LeafKey, array: jax.Array) -> jax.Array:
            return _merge_layers(plan.by_key[key], selector, average[key], array)

        def overwrite_if_copy(entry: ArraySpec, array: jax.Array) -> jax.Array:
            return overwrite(entry.copy_of, array) if entry.copy_of in key_set else array

        new_params = {key: overwrite(key, param) for key, param in codec.take(plan, leaves, keys).items()}
        new_variables = codec.put(plan, codec.variables_holding(plan, leaves, keys), new_params)
        new_variables = placing.constrain_to_variable_sharding(plan, new_variables)
        new_state = state_spec.of(plan).map(overwrite_if_copy, state)
        return new_variables, state_spec.constrain_state(plan, new_state)

    def out_specs() -> PyTree:
        return placing.type_specs((codec.variables_holding(plan, leaves, keys), state))

    return placing.run_on_mesh(mesh, copy_average, leaves, state, out_specs=out_specs)


# Giving arrays their initial values again.


def _indices_to_reset(
    plan: Plan, learner_names: tuple[str, ...], average_names: tuple[str, ...], selector: Selector
) -> tuple[int, ...]:
    """Returns the indices of the state's arrays that start afresh. Clocks and tallies are never among them."""

    def are_all_selected(leaves: tuple[LeafSpec, ...]) -> bool:
        return all(all(_selected_layers(leaf, selector)) for leaf in leaves)

    is_whole_learner = {name: are_all_selected(plan.owned[name]) for name in learner_names}
    is_whole_average = {name: are_all_selected(plan.averaged[name]) for name in average_names}

    entries = state_spec.of(plan).entries
    slots = [entry.slot for entry in entries]
    selected_slots = {slot for slot in slots if slot.leaf and any(_selected_layers(plan.by_key[slot.leaf], selector))}
    # With a leaf go the counts of its cohort, and those by which K-FAC knows that its factors are due.
    restarted_cohorts = {_cohort_id(slot) for slot in selected_slots if slot.kind not in (AVERAGE, Accumulation.name)}

    def is_reset(slot: Slot) -> bool:
        is_whole = is_whole_average if slot.of_average else is_whole_learner
        is_clock = slot.name == "clock" and not slot.algorithm
        if slot.owner not in is_whole or is_clock:
            return False
        if slot.leaf:
            return slot in selected_slots
        return is_whole[slot.owner] or _cohort_id(slot) in restarted_cohorts

    return tuple(index for index, entry in enumerate(entries) if entry.role != "tally" and is_reset(entry.slot))


def _reset_arrays(
    plan: Plan, view: Variables, state: LearnerState, indices: tuple[int, ...], selector: Selector
) -> LearnerState:
    """Returns the state with initial values in the selected layers of the arrays with these indices."""
    mesh = None
    if plan.layout:
        mesh, _ = shardings.read_mesh_and_specs(view)
    binding = Binding(view, plan, mesh).with_copying_averages()

    entries = state_spec.of(plan).entries
    arrays = jax.tree.leaves(state)
    for index, initial_value in zip(indices, binding.first_values(indices), strict=True):
        key = entries[index].slot.leaf
        if key is None or all(_selected_layers(plan.by_key[key], selector)):
            arrays[index] = initial_value
        else:
            arrays[index] = _merge_layers_on_mesh(plan.by_key[key], selector, initial_value, arrays[index])
    return with_arrays(state, state_spec.of(plan).assemble(arrays))


def _merge_layers(leaf: LeafSpec, selector: Selector, new: jax.Array, old: jax.Array) -> jax.Array:
    """Returns an array that has `new` in the leaf's selected layers and `old` in the others, stored as `old` is."""
    is_selected = _selected_layers(leaf, selector)
    if not all(is_selected):
        mask = leaf.broadcast_members(is_selected, old.shape)
        new = jnp.where(mask, placing.fetch(new), placing.fetch(old))
    return placing.store(jnp.copy(placing.fetch(new)), old)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _merge_layers_on_mesh(leaf: LeafSpec, selector: Selector, new: jax.Array, old: jax.Array) -> jax.Array:
    """Runs `_merge_layers` as a program of its own, whose result is sharded as `old` is."""
    merge = functools.partial(_merge_layers, leaf, selector)
    return placing.run_on_mesh(placing.mesh_of(old), merge, new, old, out_specs=lambda: placing.type_specs(old))
