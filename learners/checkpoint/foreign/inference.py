"""Fills in what the keys of a stored LearnerState do not tell, from the config under which the state is adopted."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from learners.checkpoint.foreign.stored_learner_state import placeholder_algorithm
from learners.checkpoint.foreign.stored_tree import as_rng_if_needed
from learners.checkpoint.manifest import Layers, Record
from learners.checkpoint.migration import stale
from learners.checkpoint.migration.record_index import unowned
from learners.core.parts.optimizer import algorithms
from learners.core.plan import LeafKey, Plan
from learners.core.planning import state_spec
from learners.core.state import Slot

_Transform = tuple[str, str]
"""A transform of a chain, known by its learner and its algorithm. A stored one has a placeholder for the latter."""


def complete_records(plan: Plan, records: Sequence[Record]) -> list[Record]:
    """Returns the records with their algorithms, their types of PRNG key and their layers, where those fit the plan."""
    planned_dtypes = {unowned(spec.slot): spec.dtype for spec in state_spec.of(plan).entries}
    typed_records = []
    for record in _with_algorithms(plan, records):
        dtype = planned_dtypes.get(unowned(record.slot))
        typed_records.append(record if dtype is None else as_rng_if_needed(record, dtype))
    return _with_whole_stacks(plan, typed_records)


def _with_algorithms(plan: Plan, records: Sequence[Record]) -> Iterator[Record]:
    """Yields the records, with each placeholder replaced by the algorithm that it matches in the plan, if any."""
    matches = _match_transforms(plan, records)
    for record in records:
        slot = record.slot
        algorithm = matches.get((slot.owner, slot.algorithm), slot.algorithm)
        yield record._replace(slot=slot._replace(algorithm=algorithm))


def _match_transforms(plan: Plan, records: Sequence[Record]) -> dict[_Transform, str]:
    """Returns, for each stored transform, the first algorithm of the plan that may continue it and has its fields."""
    planned_slots = _by_transform(spec.slot for spec in state_spec.of(plan).entries)
    stored_slots = _by_transform(record.slot for record in records)
    variable_of = {record.key: record.variable for record in records if record.slot.leaf}

    matches: dict[_Transform, str] = {}
    taken_algorithms: dict[str, set[str]] = defaultdict(set)
    for (learner, placeholder), slots in stored_slots.items():
        variables = {variable_of[slot.leaf] for slot in slots if slot.leaf}
        stored_fields = _field_names(slots)
        for successor, algorithm in _candidates(plan, learner, placeholder, variables):
            planned_fields = _field_names(planned_slots.get((successor, algorithm), []))
            if planned_fields == stored_fields and algorithm not in taken_algorithms[learner]:
                matches[learner, placeholder] = algorithm
                taken_algorithms[learner].add(algorithm)
                break
    return matches


def _by_transform(slots: Iterable[Slot]) -> dict[_Transform, list[Slot]]:
    """Groups the slots of the optimizers' state, without the scales of int8 codes."""
    slots_by_transform = defaultdict(list)
    for slot in slots:
        if slot.algorithm and not slot.is_scale:
            slots_by_transform[slot.owner, slot.algorithm].append(slot)
    return slots_by_transform


def _field_names(slots: Collection[Slot]) -> set[str]:
    """Returns the slots' names, without the numbers under which SM3 keeps an array for each axis."""
    return {re.sub(r"\.[0-9]+$", "", slot.name) for slot in slots}


def _candidates(plan: Plan, learner: str, placeholder: str, variables: Collection[LeafKey]) -> Iterator[_Transform]:
    """Yields the plan's transforms that may continue a stored one, in order of preference."""
    for successor in _successors(plan, learner, variables):
        for algorithm in _algorithms_with_same_input(plan, successor, placeholder):
            yield successor, algorithm


def _successors(plan: Plan, learner: str, variables: Collection[LeafKey]) -> list[str]:
    """Returns the learners that may continue a stored one: the one of its name, then those that have its variables."""
    successors = [learner] if learner in plan.owned else []
    for name, leaves in plan.owned.items():
        if any(leaf.variable.key in variables for leaf in leaves):
            successors.append(name)
    return successors


def _algorithms_with_same_input(plan: Plan, learner: str, placeholder: str) -> Iterator[str]:
    """Yields the algorithms in a learner's chain that get updates of the same size as a stored transform did.

    The transform at the stored position does. A first transform may also have moved behind transforms that keep the
    size of the updates. Any other move may change that size, as when a momentum moves behind the learning rate.
    """
    chain = plan.config.learners[learner].optimizer
    transform_names = tuple(transform.name for transform in chain.transforms)
    was_first = placeholder == placeholder_algorithm(0)
    for position, algorithm in enumerate(algorithms(chain)):
        has_same_position = placeholder == placeholder_algorithm(position)
        gets_gradients = not stale.scalers_before(transform_names, algorithm)
        if has_same_position or (was_first and gets_gradients):
            yield algorithm


def _with_whole_stacks(plan: Plan, records: Sequence[Record]) -> list[Record]:
    """Marks the state of a whole stack as layers, if all of it has the shapes that a config with `stacks` gives it."""
    marked_records = []
    unfit_stacks = set()
    for record in records:
        leaves = plan.leaves_by_variable.get(record.slot.leaf) if record.slot.leaf else None
        position = leaves[0].position if leaves else None
        if position:
            stack, prefix, stack_axis, _ = position
            layer_count = stack.shape[stack_axis]
            axis = stack_axis if record.shape == stack.shape else 0
            has_all_layers = axis < len(record.shape) and record.shape[axis] == layer_count
            if not has_all_layers:
                unfit_stacks.add(stack.key)
            record = record._replace(layers=Layers(stack.path, prefix, axis, 0))
        marked_records.append(record)
    return [record._replace(layers=None) if record.slot.leaf in unfit_stacks else record for record in marked_records]
