"""Stored state whose names and shapes still fit, but which means something else under the new config."""

from collections.abc import Iterator, Mapping
from typing import Any

from learners.checkpoint.stored import Stored
from learners.config.calls import counts_snapshots
from learners.parts import matrices
from learners.plan import Plan
from learners.planning import blueprint
from learners.state import Slot


def find(stored: Stored, plan: Plan, old_config: Mapping[str, Any]) -> Iterator[tuple[Slot, str]]:
    """Slots of a plan without stacks, each with the reason."""
    for slot, *_ in blueprint.of(plan).entries:
        if slot.of_average and slot.name != "clock":
            old, new = old_config.get("averages", {}).get(slot.owner), plan.config.averages[slot.owner]
            if old is not None and new.debias and not old.get("debias") and not counts_snapshots(new.decay):
                yield slot, "`debias` cannot take the first value out of a stored average"
        elif _is_turned(stored, plan, slot):
            yield slot, "its rows and columns lie along other axes"


def _is_turned(stored: Stored, plan: Plan, slot: Slot) -> bool:
    record = stored.of_leaf(slot)
    if slot.leaf is None or record is None or record.sides is None:
        return False
    sides, leaf, variable = matrices.sides(plan, slot) or (), plan.by_key[slot.leaf], stored.variable(slot.leaf)
    whole = stored.span(variable)
    if whole and whole.record.shape == (leaf.position.stack if leaf.position else leaf).shape:
        return sides != record.sides
    return list(filter(None, sides)) != list(filter(None, record.sides))  # only the layers have moved
