"""Gives the arrays of a LearnerState their meanings again, after other code has stored it without its plan."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from learners.arrays.codec import Scaled
from learners.checkpoint import stale
from learners.checkpoint.foreign.param_paths import Located, ParamPaths, fields_of
from learners.checkpoint.foreign.stored_tree import BOX_KEYS, Keys, StoredTree, as_key_if_wanted
from learners.checkpoint.manifest import Layers, Record
from learners.parts import PARTS
from learners.parts.base import Part
from learners.parts.optimizer import FieldNames, Optimizer, algorithms
from learners.plan import PARAMS, Key, Plan, Shape
from learners.planning import blueprint
from learners.state import AVERAGE, CLOCK, COUNTER, Slot

_COUNTERS = ("step", "applied", "consecutive_skips")
_CLOCKS = ("clock", "updates")
_LINK = "link {} of the optimizer:"
"""Stands for the algorithm of a stored link, which its keys do not tell."""


def roots_in(tree: StoredTree) -> list[Keys]:
    """The keys under which a tree holds a LearnerState."""
    unboxed = {keys[:-1] if keys[-1] in BOX_KEYS else keys for keys in tree.records if keys}
    candidates = [keys[:-1] for keys in unboxed if keys[-1:] == (_COUNTERS[-1],)]
    return sorted(root for root in candidates if all((*root, name) in unboxed for name in _COUNTERS))


def batch_of(tree: StoredTree, root: Keys) -> Shape:
    """The leading axes that `vmap` or `pmap` has added to the state at this root."""
    (step,) = tree.below((*root, _COUNTERS[0])).values()
    return step.shape


def records_of(tree: StoredTree, root: Keys, variables: Mapping[Key, Shape]) -> list[Record]:
    """The records of the state at this root, as a manifest would list them. `variables` gives the model's shapes."""
    arrays = tree.below(root)
    if (_COUNTERS[0],) not in arrays:  # `nnx.Optimizer` puts each array into a variable
        arrays = {keys[:-1]: record for keys, record in arrays.items()}
    batch = batch_of(tree, root)
    paths = ParamPaths(variables)

    # By a learner or an average, and by one of its fields.
    groups: dict[Keys, dict[Keys, Record]] = defaultdict(dict)
    for keys, record in arrays.items():
        groups[keys[:3]][keys[3:]] = record._replace(shape=record.shape[len(batch) :], batch=batch)

    records = [groups[(name,)][()]._replace(slot=Slot(COUNTER, name=name)) for name in _COUNTERS]
    for keys, own in groups.items():
        if len(keys) == 3:
            read_field = _of_average if keys[0] == "averages" else _of_learner
            for record, located in read_field(*keys[1:], own, paths):
                records.append(_with_layers(record, located, variables))
    return records


def _of_average(
    name: str, field: str, arrays: dict[Keys, Record], paths: ParamPaths
) -> Iterator[tuple[Record, Located]]:
    for keys, record in arrays.items():
        if field == "copies":
            located = paths.with_collection(keys)
            yield record._replace(slot=Slot(AVERAGE, name, "copy", located.leaf)), located
        else:
            yield record._replace(slot=Slot(AVERAGE, name, field)), Located(keys)


def _of_learner(
    name: str, field: str, arrays: dict[Keys, Record], paths: ParamPaths
) -> Iterator[tuple[Record, Located]]:
    if field in _CLOCKS:
        yield arrays[()]._replace(slot=Slot(CLOCK, name, field)), Located(())
    elif field == Optimizer.name:
        yield from _of_chain(name, arrays, paths)
    else:
        part = next((part for part in PARTS if part.name == field), Part)
        for record, located, is_scale in _locate(arrays, paths, may_lack_field="" in part.roles):
            slot = Slot(field, name, part.slot_name(located.before + located.after), located.leaf)
            yield record._replace(slot=slot.scale if is_scale else slot), located


def _of_chain(learner: str, arrays: dict[Keys, Record], paths: ParamPaths) -> Iterator[tuple[Record, Located]]:
    states: dict[tuple[str, int], dict[Keys, Record]] = defaultdict(dict)
    for (link, *keys), record in arrays.items():
        has_cohorts = len(keys) > 2 and keys[0] == "inner_states" and keys[1].isdecimal()
        cohort, rest = (int(keys[1]), keys[2:]) if has_cohorts else (0, keys)
        states[link, cohort][tuple(rest)] = record
    for (link, cohort), own in states.items():
        field_names = FieldNames()
        for record, located, is_scale in _locate(own, paths, may_lack_field=False):
            name = field_names.name(located.before, fields_of(located.before), located.after)
            slot = Slot(Optimizer.name, learner, name, located.leaf, _LINK.format(link), cohort)
            yield record._replace(slot=slot.scale if is_scale else slot), located


def _locate(
    arrays: dict[Keys, Record], paths: ParamPaths, may_lack_field: bool
) -> Iterator[tuple[Record, Located, bool]]:
    """Yields each array with its cut keys, and with whether it holds the scales of int8 codes."""
    unboxed = {keys[:-1] if keys[-2:-1] in _SCALED and keys[-1] in BOX_KEYS else keys: x for keys, x in arrays.items()}
    coded = {keys[:-1] for keys in unboxed if all((*keys[:-1], field) in unboxed for field in Scaled._fields)}
    own_keys = {keys: keys[:-1] if keys[:-1] in coded else keys for keys in unboxed}
    located = paths.locate({own_keys[keys]: may_lack_field or bool(x.shape) for keys, x in unboxed.items()})
    for keys, record in unboxed.items():
        yield record, located[own_keys[keys]], keys[:-1] in coded and keys[-1] == "scale"


_SCALED = [(field,) for field in Scaled._fields]


def _with_layers(record: Record, located: Located, variables: Mapping[Key, Shape]) -> Record:
    """Says which layers of a stack an array holds, if it holds only some."""
    if located.variable is None or located.layers is None:
        return record
    stack = variables.get(located.variable, ())
    differing = [axis for axis, sizes in enumerate(zip(record.shape, stack, strict=False)) if sizes[0] != sizes[1]]
    is_like_stack = len(record.shape) == len(stack) and len(differing) == 1
    axis = differing[0] if is_like_stack and record.shape[differing[0]] == len(located.layers) else 0
    return record._replace(layers=Layers(located.variable[1], located.prefix, axis, located.layers[0]))


def in_terms_of(plan: Plan, records: Sequence[Record]) -> list[Record]:
    """Fills in what only a config tells, from a plan that may differ from the stored one."""
    dtypes = {entry.slot._replace(owner="", cohort=0): entry.dtype for entry in blueprint.of(plan).entries}
    typed = []
    for record in _with_algorithms(plan, records):
        dtype = dtypes.get(record.slot._replace(owner="", cohort=0))
        typed.append(record if dtype is None else as_key_if_wanted(record, dtype))
    return _with_whole_stacks(plan, typed)


def _with_algorithms(plan: Plan, records: Sequence[Record]) -> Iterator[Record]:
    """Takes each stored link for one of the plan's that keeps the same fields."""
    planned = _by_link(entry.slot for entry in blueprint.of(plan).entries)
    renamed: dict[tuple[str, str], str] = {}
    for (learner, link), slots in _by_link(record.slot for record in records).items():
        taken = {algorithm for (owner, _), algorithm in renamed.items() if owner == learner}
        for heir in _heirs(plan, learner, slots):
            for algorithm in _links_with_the_input_of(plan, heir, link):
                if algorithm not in taken and _fields(planned.get((heir, algorithm), ())) == _fields(slots):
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


def _heirs(plan: Plan, learner: str, slots: Collection[Slot]) -> list[str]:
    """The learners that may continue a stored one: that of its name, and then those that have its leaves."""
    variables = {(PARAMS, re.sub(r"/\{[0-9.]+\}", "", slot.leaf[1])) for slot in slots if slot.leaf}
    with_its_leaves = [name for name, leaves in plan.owned.items() if any(x.variable.key in variables for x in leaves)]
    return [learner, *with_its_leaves] if learner in plan.owned else with_its_leaves


def _links_with_the_input_of(plan: Plan, learner: str, stored_link: str) -> Iterator[str]:
    """A link that has moved in its chain may get updates of another size, as a momentum does behind the rate."""
    chain = plan.config.learners[learner].optimizer
    link_names = tuple(link.name for link in chain.links)
    for index, algorithm in enumerate(algorithms(chain)):
        gets_gradients = not stale.scalers_before(link_names, algorithm)
        if stored_link == _LINK.format(index) or (stored_link == _LINK.format(0) and gets_gradients):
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
