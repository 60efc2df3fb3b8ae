"""`reset`: starts some of the state afresh, and copies an average into the live weights."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from learners.config.selector import Selection, Selector, read_selection
from learners.core.arrays import codec, placing
from learners.core.gradients.accumulation import Accumulation
from learners.core.parts import averages
from learners.core.parts.optimizer import algorithms
from learners.core.plan import Cohorts, Flat, LeafKey, LeafSpec, Plan, PyTree, misses
from learners.core.planning import stacks, state_spec
from learners.core.planning.state_spec import ArraySpec
from learners.core.state import AVERAGE, Slot, State
from learners.core.update import copies
from learners.errors import ConfigError, listing, suggest
from learners.variables import shardings
from learners.variables.binding import Binding
from learners.variables.containers import Variables
from learners.variables.learner_state import LearnerState, arrays_of, assemble, with_arrays


def reset(
    view: Variables, state: LearnerState, names: Sequence[str], select: Selection, weights_from: str | None
) -> tuple[Variables, LearnerState]:
    plan, config, selector = state.plan, state.plan.config, read_selection(select)
    for name in names:
        if name not in config.learners and name not in config.averages:
            known = [*config.learners, *config.averages]
            raise ConfigError(f"There is no learner '{name}', and no such average. {suggest(name, known)}")
    if weights_from is not None and weights_from not in config.averages:
        raise ConfigError(
            f"weights_from: there is no average '{weights_from}'. {suggest(weights_from, config.averages)}"
        )
    learners = tuple(name for name in plan.owned if name in names)
    averages = tuple(name for name in plan.averaged if name in names and name not in config.learners)
    if select is not None:
        _check(plan.unrolled, learners, (*averages, *([weights_from] if weights_from else [])), selector)

    split = _with_cohorts(plan, learners, selector)
    if split != plan:
        plan, state = split, assemble(split, jax.tree.leaves(_regrouped(plan, split, arrays_of(state))))
    if weights_from is not None:
        _check_trackers(plan, [name for name in plan.owned if name not in learners], weights_from, selector)
        leaves, arrays = _take_average(plan, weights_from, selector, plan.mutable(view.leaves), arrays_of(state))
        view, state = Variables(view.rebuild(leaves)), with_arrays(state, arrays)
    wanted = tuple(_entries_to_reset(plan, learners, averages, selector))
    binding = Binding(view, plan, shardings.find(view)[0] if plan.layout else None).with_copying_averages()
    entries, new = state_spec.of(plan).entries, jax.tree.leaves(state)
    for index, fresh in zip(wanted, binding.first_values(wanted), strict=True):
        key = entries[index].slot.leaf
        whole = key is None or all(_picked(plan.by_key[key], selector))
        new[index] = fresh if key is None or whole else _in_picked_layers(plan.by_key[key], selector, fresh, new[index])
    return view, with_arrays(state, state_spec.of(plan).assemble(new))


def _check(twin: Plan, learners: Sequence[str], averages: Sequence[str], selector: Selector) -> None:
    leaves = [leaf for name in learners for leaf in twin.owned[name]]
    leaves += [leaf for name in averages for leaf in twin.averaged[name]]
    if not selector.optional and not any(leaf.fits(selector) for leaf in leaves):
        raise ConfigError(f"select: {misses(selector, leaves, f'leaf of {listing([*learners, *averages])}')}")


def _check_trackers(plan: Plan, learners: Sequence[str], average: str, selector: Selector) -> None:
    """An optimizer that computes the weights from sums of its own would lead them straight back."""
    with_copies = {e.slot.owner for e in state_spec.of(plan).entries if e.role == "weights" and e.slot.algorithm}
    written = {leaf.learner for leaf in plan.unrolled.averaged[average] if leaf.fits(selector)}
    for name in learners:
        if name in written and plan.config.learners[name].reuse_gradient:
            raise ConfigError(
                f"weights_from: learner '{name}' would reuse the old weights' gradient. Reset it in the same call."
            )
        tracker = plan.config.learners[name].optimizer.first_with("tracks_weights")
        if tracker and name in written and name not in with_copies:
            raise ConfigError(
                f"weights_from: {tracker} keeps its own track of the weights, and would undo that. Reset learner "
                f"'{name}' in the same call."
            )


def _picked(leaf: LeafSpec, selector: Selector) -> list[bool]:
    """For each of its layers, or for the leaf if it is no span."""
    return [layer.fits(selector) for layer in leaf.members]


def _with_cohorts(plan: Plan, learners: tuple[str, ...], selector: Selector) -> Plan:
    """The plan in which the picked leaves have counts of their own, so that their bias correction can start afresh."""
    twin, cohorts = plan.unrolled, {(each.learner, each.link): each.groups for each in plan.cohorts}
    for name in learners:
        chosen = {leaf.path: leaf.fits(selector) for leaf in twin.owned[name]}
        if len({*chosen.values()}) == 1:
            continue
        if plan.config.learners[name].lookahead:
            raise ConfigError(
                f"select: the leaves of learner '{name}' share the period of `lookahead`, so it is reset only as a "
                "whole. Give these leaves a learner of their own."
            )
        chain = plan.config.learners[name].optimizer
        for index, (link, algorithm) in enumerate(zip(chain.links, algorithms(chain), strict=True)):
            own = [e for e in state_spec.of(plan).entries if (e.slot.learner, e.slot.algorithm) == (name, algorithm)]
            if own and state_spec.couples_leaves(link, own):
                raise ConfigError(
                    f"select: {link.name} couples its leaves, so learner '{name}' is reset only as a whole."
                )
            if len({entry.slot.leaf is None for entry in own}) == 2:
                groups = cohorts.get((name, index), [tuple(chosen)])
                parts = (tuple(x for x in group if chosen[x] == side) for group in groups for side in (False, True))
                cohorts[name, index] = tuple(filter(None, parts))
    return stacks.with_cohorts(plan, tuple(Cohorts(*key, groups) for key, groups in sorted(cohorts.items())))


def _regrouped(old: Plan, new: Plan, state: State) -> State:
    """The same state for a plan from `_with_cohorts`. Counts are repeated, and spans of layers cut."""
    values = state_spec.of(old).by_slot(state)
    cohorts = {slot._replace(name="", cohort=0): slot.cohort for slot in values if slot.leaf}
    holders = {layer.key: leaf for leaf in old.leaves for layer in leaf.members}

    def source(slot: Slot) -> Slot:
        """Where an array of a leaf was."""
        assert slot.leaf is not None
        slot = slot._replace(leaf=holders[new.by_key[slot.leaf].first_layer.key].key, cohort=0)
        return slot._replace(cohort=cohorts[slot._replace(name="")])

    entries = state_spec.of(new).entries
    descents = {_group(entry.slot): source(entry.slot).cohort for entry in entries if entry.slot.leaf}

    def one(entry: ArraySpec) -> jax.Array:
        slot = entry.slot
        if slot.leaf is None:  # a copy, because one buffer cannot be donated twice
            return jnp.copy(values[slot._replace(cohort=descents.get(_group(slot), 0))])
        before = source(slot)
        if before.leaf == slot.leaf:
            return values[before]
        return _cut(new, entry, holders[new.by_key[slot.leaf].first_layer.key], values[before])

    return state_spec.of(new).assemble(map(one, entries))


def _group(slot: Slot) -> Slot:
    """Equal for the arrays of some leaves and for the counts that they share."""
    return slot._replace(name="", leaf=None)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _cut(plan: Plan, entry: ArraySpec, span: LeafSpec, array: jax.Array) -> jax.Array:
    """The layers of an entry, out of the state of a longer span."""
    assert entry.slot.leaf is not None
    leaf, mesh = plan.by_key[entry.slot.leaf], placing.mesh_of(array)
    layers = codec.slice_layers(
        placing.fetch(array), leaf.start - span.start, len(leaf.layers), span.axis_in(array.shape)
    )
    return state_spec.offloaded(entry, placing.constrain(layers, placing.plan_on_mesh(plan, mesh), entry.spec))


def _entries_to_reset(plan: Plan, learners: tuple[str, ...], names: tuple[str, ...], selector: Selector) -> list[int]:
    """Those of some learners and averages, but never their clocks."""

    def is_whole(leaves: tuple[LeafSpec, ...]) -> bool:
        return all(all(_picked(leaf, selector)) for leaf in leaves)

    whole = {(False, name): is_whole(plan.owned[name]) for name in learners}
    whole |= {(True, name): is_whole(plan.averaged[name]) for name in names}
    entries = state_spec.of(plan).entries
    slots = [entry.slot for entry in entries]
    of_picked = {slot for slot in slots if slot.leaf and any(_picked(plan.by_key[slot.leaf], selector))}
    # The counts of their cohort, and those by which K-FAC knows that its factors are due.
    restarted = {_group(slot) for slot in of_picked if slot.kind not in (AVERAGE, Accumulation.name)}

    def is_reset(slot: Slot) -> bool:
        owner = slot.of_average, slot.owner
        if owner not in whole or (slot.name == "clock" and not slot.algorithm):
            return False
        return slot in of_picked if slot.leaf else whole[owner] or _group(slot) in restarted

    return [index for index, entry in enumerate(entries) if entry.role != "tally" and is_reset(entry.slot)]


def _select(leaf: LeafSpec, selector: Selector, new: jax.Array, old: jax.Array) -> jax.Array:
    layers = _picked(leaf, selector)
    if not all(layers):
        mask = leaf.by_member(layers, old.shape)
        new = jnp.where(mask, placing.fetch(new), placing.fetch(old))
    return placing.store(jnp.copy(placing.fetch(new)), old)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _in_picked_layers(leaf: LeafSpec, selector: Selector, new: jax.Array, old: jax.Array) -> jax.Array:
    """An array of a span's state, with new values in the layers that are picked."""
    function = functools.partial(_select, leaf, selector)
    return placing.run_on_mesh(placing.mesh_of(old), function, new, old, out_specs=lambda: placing.type_specs(old))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _take_average(plan: Plan, name: str, selector: Selector, leaves: Flat, state: State) -> tuple[Flat, State]:
    """Copies an average into the variables, and into every copy of the weights that would otherwise undo that."""
    mesh = placing.mesh_of((leaves, state))
    keys = [leaf.key for leaf in plan.averaged[name] if any(_picked(leaf, selector))]
    plan = placing.plan_on_mesh(plan, mesh)

    def copy(leaves: Flat, state: State) -> tuple[Flat, State]:
        state = copies.up_to_date(plan, leaves, state)
        average = averages.copies(state.averages[name])

        def write(key: LeafKey, old: jax.Array) -> jax.Array:
            return _select(plan.by_key[key], selector, average[key], old)

        new = {key: write(key, old) for key, old in codec.take(plan, leaves, keys).items()}
        new = placing.constrain_to_variable_sharding(plan, codec.put(plan, codec.holding(plan, leaves, keys), new))
        state = state_spec.of(plan).map(lambda e, old: write(e.copy_of, old) if e.copy_of in keys else old, state)
        return new, state_spec.constrain_state(plan, state)

    def out_specs() -> PyTree:
        return placing.type_specs((codec.holding(plan, leaves, keys), state))

    return placing.run_on_mesh(mesh, copy, leaves, state, out_specs=out_specs)
