"""Finds and mends *stale* state, whose names and shapes still fit but which means something else under the new config.

For example, a momentum that moves behind the learning rate keeps its shape, but now sums up values of another size.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from learners.checkpoint.manifest import Read, Record, Request
from learners.checkpoint.migration.record_index import RecordIndex
from learners.config import registry
from learners.config.calls import SNAPSHOT_SCHEDULES, counts_snapshots
from learners.core.gradients.accumulation import Accumulation, groups_of
from learners.core.parts import averages, matrices
from learners.core.plan import Plan
from learners.core.planning import state_spec
from learners.core.state import Slot
from learners.variables.learner_state import LearnerState, arrays_of

# The transforms that only multiply the updates by a number, and those that count as leaving their size alone.
_PLAIN_FACTORS = ("scale", "scale_by_learning_rate", "scale_by_schedule", "sgd")
_KEEPS_SIZE = re.compile(r".*clip.*|add_.*|zero_nans|identity|centralize|masked|trace|ema")


def find(stored: RecordIndex, plan: Plan, old_config: Mapping[str, Any]) -> dict[Slot, str]:
    """Returns the slots of an unrolled plan whose stored state is stale, each with the reason."""
    reasons = {}
    for array_spec in state_spec.of(plan).entries:
        slot = array_spec.slot
        if slot.of_average and slot.name != "clock":
            if _is_newly_debiased(plan, slot.owner, old_config):
                reasons[slot] = "`debias` cannot take the first value out of a stored average"
        elif _has_other_matrix_axes(stored, plan, slot):
            reasons[slot] = "its rows and columns lie along other axes"
        elif _has_other_input_scale(stored, plan, slot, old_config):
            reasons[slot] = "the chain now scales its input differently"
    return reasons


def _is_newly_debiased(plan: Plan, average: str, old_config: Mapping[str, Any]) -> bool:
    """Returns whether an average now has `debias`, although its first value is mixed into the stored copy."""
    old_options = old_config.get("averages", {}).get(average)
    new_options = plan.config.averages[average]
    if not old_options or not new_options.debias or old_options.get("debias"):
        return False
    # A decay that counts its snapshots discounts the first value with or without `debias`.
    old_decay = old_options["decay"]
    counted_snapshots = isinstance(old_decay, dict) and old_decay.get("name") in SNAPSHOT_SCHEDULES
    return not (counted_snapshots or counts_snapshots(new_options.decay))


def _has_other_matrix_axes(stored: RecordIndex, plan: Plan, slot: Slot) -> bool:
    """Returns whether SOAP's stored state took other axes of its variable for the rows and the columns."""
    record = stored.of_leaf(slot)
    if slot.leaf is None or record is None or record.sides is None:
        return False
    new_sides = matrices.sides(plan, slot) or ()
    leaf = plan.by_key[slot.leaf]
    new_shape = leaf.position.stack.shape if leaf.position else leaf.shape
    stored_variable = stored.span(stored.variable(slot.leaf))
    if stored_variable and stored_variable.record.shape == new_shape:
        return new_sides != record.sides
    # The axis of the layers may have moved, come or gone. Its side is 0, so compare only the other axes.
    return [side for side in new_sides if side] != [side for side in record.sides if side]


def _has_other_input_scale(stored: RecordIndex, plan: Plan, slot: Slot, old_config: Mapping[str, Any]) -> bool:
    """Returns whether the transforms ahead of the one with this state now give it updates of another size."""
    if not slot.leaf or not slot.algorithm:
        return False
    record = stored.of_leaf(slot)
    if record is None:
        return False
    old_learner = old_config.get("learners", {}).get(record.slot.owner)
    if not old_learner:
        return False
    old_optimizer = old_learner["optimizer"]
    old_chain = old_optimizer if isinstance(old_optimizer, list) else [old_optimizer]
    old_names = tuple(transform["name"] for transform in old_chain)
    new_names = tuple(transform.name for transform in plan.config.learners[slot.owner].optimizer.transforms)
    return scalers_before(old_names, slot.algorithm) != scalers_before(new_names, slot.algorithm)


@functools.cache
def scalers_before(names: tuple[str, ...], algorithm: str) -> list[str]:
    """Returns the kinds of transform that change the size of the updates before they reach an algorithm, sorted.

    A kind is an optimizer's family, or "factor" for any multiplication by a number.

    Args:
        names: the names of the transforms in an optax chain.
        algorithm: one of them, as a slot names it: `adam`, `adam#2` or `schedule_free(sgd)`.
    """
    families = [registry.family_of(name) for name in names]
    position = _position_in_chain(families, algorithm)
    scalers = []
    for name, family in zip(names[:position], families[:position], strict=True):
        if _KEEPS_SIZE.fullmatch(name):
            continue
        if name in _PLAIN_FACTORS:
            scalers.append("factor")
        elif name.startswith("scale_by_"):
            scalers.append(family)
        else:  # a whole optimizer, which ends in its learning rate
            scalers += [family, "factor"]
    return sorted(scalers)


def _position_in_chain(families: Sequence[str], algorithm: str) -> int:
    """Returns the index of an algorithm's transform among the families of a chain, or 0 if the chain lacks it."""
    algorithm_family = re.split("[(#]", algorithm)[0]
    positions = [index for index, family in enumerate(families) if family == algorithm_family]
    _, _, number = algorithm.partition("#")
    occurrence = int(number) if number and "(" not in algorithm else 1
    return positions[occurrence - 1] if occurrence <= len(positions) else 0


def with_snapshot_counts(state: LearnerState, old_config: Mapping[str, Any]) -> LearnerState:
    """Returns the state with a count of snapshots in each counting average whose `period` or `start_step` has changed.

    Up to format 2 an average stored no such count. It follows from the clock, but only with the old timing.
    """
    new_averages = dict(state.averages)
    for name, old_options in old_config.get("averages", {}).items():
        new_options = state.plan.config.averages.get(name)
        if new_options is None or not counts_snapshots(new_options.decay):
            continue
        old_period = old_options.get("period", 1)
        old_start_step = old_options.get("start_step", 0)
        if (old_period, old_start_step) != (new_options.period, new_options.start_step):
            count = averages.snapshots(new_averages[name], old_period, old_start_step)
            weight = jnp.where(count > 0, count + 1, count)  # a weight above 1 stands for 1 + the count
            new_averages[name] = new_averages[name]._replace(weight=weight)
    return state.replace(averages=new_averages)


def with_tally(state: LearnerState, records: Sequence[Record], read: Read) -> LearnerState:
    """Returns the state with the stored run's total of the calls that only accumulated gradients.

    That total is the sum of `waited` over the learners, which a migration may have split, merged or dropped. So the
    first learner gets the whole stored sum, and the others get 0.
    """
    tallies = [record for record in records if record.slot.kind == Accumulation.name and record.slot.name == "waited"]
    if not tallies or not Accumulation.is_enabled(state.plan.config):
        return state
    total = sum(read([Request(record, record.type, None) for record in tallies]))
    groups = groups_of(arrays_of(state).learners)
    sub_states = {}
    for index, (name, group) in enumerate(zip(state.learners, groups, strict=True)):
        share = total if index == 0 else 0 * total
        waited = 0 * group.waited + share  # the product keeps the array's sharding
        sub_states[name] = state.learners[name]._replace(**{Accumulation.name: group._replace(waited=waited)})
    return state.replace(learners=sub_states)
