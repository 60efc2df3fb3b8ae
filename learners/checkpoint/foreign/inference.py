"""Fills in what the keys of a stored LearnerState do not tell, from the config under which it is adopted."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from learners.checkpoint.foreign.stored_learner_state import link_at
from learners.checkpoint.foreign.stored_tree import as_key_if_wanted
from learners.checkpoint.manifest import Layers, Record
from learners.checkpoint.migration import stale
from learners.checkpoint.migration.record_index import unowned
from learners.core.parts.optimizer import algorithms
from learners.core.plan import LeafKey, Plan
from learners.core.planning import state_spec
from learners.core.state import Slot


def in_terms_of(plan: Plan, records: Sequence[Record]) -> list[Record]:
    """The records with their algorithms, their types of PRNG key and their layers, as far as they fit this plan."""
    dtypes = {unowned(entry.slot): entry.dtype for entry in state_spec.of(plan).entries}
    typed = []
    for record in _with_algorithms(plan, records):
        dtype = dtypes.get(unowned(record.slot))
        typed.append(record if dtype is None else as_key_if_wanted(record, dtype))
    return _with_whole_stacks(plan, typed)


def _with_algorithms(plan: Plan, records: Sequence[Record]) -> Iterator[Record]:
    """Takes each stored link for one of the plan's that keeps the same fields."""
    planned = _by_link(entry.slot for entry in state_spec.of(plan).entries)
    variable_of = {record.key: record.variable for record in records if record.slot.leaf}
    renamed: dict[tuple[str, str], str] = {}
    for (learner, link), slots in _by_link(record.slot for record in records).items():
        taken = {algorithm for (owner, _), algorithm in renamed.items() if owner == learner}
        variables = {variable_of[slot.leaf] for slot in slots if slot.leaf}
        for heir in _heirs(plan, learner, variables):
            for algorithm in _links_with_the_input_of(plan, heir, link):
                has_same_fields = _fields(planned[heir, algorithm]) == _fields(slots)
                if has_same_fields and algorithm not in taken:
                    renamed.setdefault((learner, link), algorithm)
    for record in records:
        algorithm = renamed.get((record.slot.owner, record.slot.algorithm), record.slot.algorithm)
        yield record._replace(slot=record.slot._replace(algorithm=algorithm))


def _by_link(slots: Iterable[Slot]) -> dict[tuple[str, str], list[Slot]]:
    links = defaultdict(list)
    for slot in slots:
        if slot.algorithm and not slot.is_scale:
            links[slot.owner, slot.algorithm].append(slot)
    return links


def _fields(slots: Collection[Slot]) -> set[str]:
    """Their names, less the numbers under which SM3 keeps an array for each axis."""
    return {re.sub(r"\.[0-9]+$", "", slot.name) for slot in slots}


def _heirs(plan: Plan, learner: str, variables: Collection[LeafKey]) -> list[str]:
    """The learners that may continue a stored one: that of its name, and then those that have its leaves."""
    with_its_leaves = [name for name, leaves in plan.owned.items() if any(x.variable.key in variables for x in leaves)]
    return [learner, *with_its_leaves] if learner in plan.owned else with_its_leaves


def _links_with_the_input_of(plan: Plan, learner: str, stored_link: str) -> Iterator[str]:
    """The link at the stored one's position. A first link may also have moved behind links that keep the updates' size.

    Any other move may give it updates of another size, as a momentum gets behind the rate.
    """
    chain = plan.config.learners[learner].optimizer
    link_names = tuple(link.name for link in chain.links)
    for index, algorithm in enumerate(algorithms(chain)):
        gets_gradients = not stale.scalers_before(link_names, algorithm)
        if stored_link == link_at(index) or (stored_link == link_at(0) and gets_gradients):
            yield algorithm


def _with_whole_stacks(plan: Plan, records: Sequence[Record]) -> list[Record]:
    """Marks the state of a whole stack as layers, if all of it has the shapes that a config with `stacks` gives it."""
    marked, unstacked = [], set()
    for record in records:
        leaves = plan.within.get(record.slot.leaf) if record.slot.leaf else None
        position = leaves[0].position if leaves else None
        if position:
            stack, prefix, axis, _ = position
            own_axis = axis if record.shape == stack.shape else 0
            if record.shape[own_axis : own_axis + 1] != (stack.shape[axis],):
                unstacked.add(stack.key)
            record = record._replace(layers=Layers(stack.path, prefix, own_axis, 0))
        marked.append(record)
    return [record._replace(layers=None) if record.slot.leaf in unstacked else record for record in marked]
