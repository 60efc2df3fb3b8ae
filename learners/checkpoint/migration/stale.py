"""Stored state whose names and shapes still fit, but which means something else under the new config."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from learners.checkpoint.manifest import Read, Record, Request
from learners.checkpoint.migration.record_index import Stored
from learners.config import registry
from learners.config.calls import COUNTING, counts_snapshots
from learners.core.gradients.accumulation import Accumulation, groups_of
from learners.core.parts import averages, matrices
from learners.core.plan import Plan
from learners.core.planning import state_spec
from learners.core.state import Slot
from learners.variables.learner_state import LearnerState, arrays_of

_FACTORS = ("scale", "scale_by_learning_rate", "scale_by_schedule", "sgd")
_KEEPS_SIZE = re.compile(r".*clip.*|add_.*|zero_nans|identity|centralize|masked|trace|ema")


def find(stored: Stored, plan: Plan, old_config: Mapping[str, Any]) -> Iterator[tuple[Slot, str]]:
    """Slots of a plan without stacks, each with the reason."""
    for slot, *_ in state_spec.of(plan).entries:
        if slot.of_average and slot.name != "clock":
            old, new = old_config.get("averages", {}).get(slot.owner), plan.config.averages[slot.owner]
            if old and new.debias and not (old.get("debias") or _counts(old) or counts_snapshots(new.decay)):
                yield slot, "`debias` cannot take the first value out of a stored average"
        elif _is_turned(stored, plan, slot):
            yield slot, "its rows and columns lie along other axes"
        elif _has_other_input(stored, plan, slot, old_config):
            yield slot, "the links before it now scale its input otherwise"


def _has_other_input(stored: Stored, plan: Plan, slot: Slot, old_config: Mapping[str, Any]) -> bool:
    """Whether a link's state sums up values of another size, as when a momentum has moved behind the rate."""
    record = stored.of_leaf(slot) if slot.leaf and slot.algorithm else None
    old_learner = record and old_config.get("learners", {}).get(record.slot.owner)
    if not old_learner:
        return False
    old_links = old_learner["optimizer"] if isinstance(old_learner["optimizer"], list) else [old_learner["optimizer"]]
    old_names = tuple(link["name"] for link in old_links)
    new_names = tuple(link.name for link in plan.config.learners[slot.owner].optimizer.links)
    return scalers_before(old_names, slot.algorithm) != scalers_before(new_names, slot.algorithm)


@functools.cache
def scalers_before(names: tuple[str, ...], algorithm: str) -> list[str]:
    """What changes the size of the updates ahead of the link with this state. All plain factors count as one kind."""
    families = list(map(registry.family_of, names))
    own = [index for index, family in enumerate(families) if family == re.split("[(#]", algorithm)[0]]
    occurrence = 1 if "(" in algorithm else int(algorithm.partition("#")[2] or 1)
    position = own[occurrence - 1] if occurrence <= len(own) else 0
    scalers = []
    for name, family in zip(names[:position], families, strict=False):
        if _KEEPS_SIZE.fullmatch(name):
            continue
        if name in _FACTORS or not name.startswith("scale_by_"):  # a whole optimizer ends in its rate
            scalers.append("factor")
        if name not in _FACTORS:
            scalers.append(family)
    return sorted(scalers)


def _counts(average: Mapping[str, Any]) -> bool:
    return isinstance(average["decay"], dict) and average["decay"].get("name") in COUNTING


def with_counts(state: LearnerState, old_config: Mapping[str, Any]) -> LearnerState:
    """Up to format 2 an average kept no count of its snapshots, and only the timing that it had then can tell it."""
    found = dict(state.averages)
    for name, old in old_config.get("averages", {}).items():
        new, timing = state.plan.config.averages.get(name), (old.get("period", 1), old.get("start_step", 0))
        if new and counts_snapshots(new.decay) and timing != (new.period, new.start_step):
            count = averages.snapshots(found[name], *timing)
            found[name] = found[name]._replace(weight=count + (count > 0))
    return state.replace(averages=found)


def with_tally(state: LearnerState, records: Sequence[Record], read: Read) -> LearnerState:
    """The calls that have waited are a sum over the learners, which a migration may have split, merged or dropped."""
    stored = [x for x in records if (x.slot.kind, x.slot.name) == (Accumulation.name, "waited")]
    if not stored or not Accumulation.is_enabled(state.plan.config):
        return state
    total, found = sum(read([Request(x, x.type, None) for x in stored])), {}
    for index, (name, group) in enumerate(zip(state.learners, groups_of(arrays_of(state).learners), strict=True)):
        tallied = group._replace(waited=0 * group.waited + (index == 0) * total)
        found[name] = state.learners[name]._replace(**{Accumulation.name: tallied})
    return state.replace(learners=found)


def _is_turned(stored: Stored, plan: Plan, slot: Slot) -> bool:
    record = stored.of_leaf(slot)
    if slot.leaf is None or record is None or record.sides is None:
        return False
    sides, leaf, variable = matrices.sides(plan, slot) or (), plan.by_key[slot.leaf], stored.variable(slot.leaf)
    whole = stored.span(variable)
    if whole and whole.record.shape == (leaf.position.stack if leaf.position else leaf).shape:
        return sides != record.sides
    return list(filter(None, sides)) != list(filter(None, record.sides))  # only the layers have moved
