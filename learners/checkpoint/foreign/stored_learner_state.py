"""Gives the arrays of a LearnerState their meanings again, after other code has stored it without its plan."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from learners.checkpoint.foreign.param_paths import Located, ParamPaths, fields_of
from learners.checkpoint.foreign.stored_tree import BOX_KEYS, Keys, StoredTree, split_paths
from learners.checkpoint.manifest import Layers, Record
from learners.core.parts import PARTS
from learners.core.parts.base import Part
from learners.core.parts.optimizer import FieldNames, Optimizer
from learners.core.plan import LeafKey, Shape, with_axis, without_axis
from learners.core.state import AVERAGE, CLOCK, COUNTER, Slot

MARK = "consecutive_skips"
"""The key by which a LearnerState is known."""
_COUNTERS = ("step", "applied", MARK)
_CLOCKS = ("clock", "updates")
Arrays = dict[Keys, Record]


def roots_in(tree: StoredTree) -> list[Keys]:
    """The keys under which a tree holds a LearnerState."""
    unboxed = {keys[:-1] if keys[-1] in BOX_KEYS else keys for keys in tree.records if keys}
    candidates = [keys[:-1] for keys in unboxed if keys[-1:] == (MARK,)]
    return sorted(root for root in candidates if all((*root, name) in unboxed for name in _COUNTERS))


def batch_of(tree: StoredTree, root: Keys) -> Shape:
    """The leading axes that `vmap` or `pmap` has added to the state at this root."""
    (step,) = tree.below((*root, "step")).values()
    return step.shape


def records_of(tree: StoredTree, root: Keys, variables: Mapping[LeafKey, Shape]) -> list[Record]:
    """The records of the state at this root, as a manifest would list them. `variables` gives the model's shapes."""
    arrays = tree.below(root)
    if ("step",) not in arrays:  # `nnx.Optimizer` puts each array into a variable
        arrays = {keys[:-1]: record for keys, record in arrays.items()}
    batch = batch_of(tree, root)
    arrays = {keys: record._replace(shape=record.shape[len(batch) :], batch=batch) for keys, record in arrays.items()}
    records = [arrays.pop((name,))._replace(slot=Slot(COUNTER, name=name)) for name in _COUNTERS]

    # All other keys start like `learners/NAME/optimizer` or `averages/NAME/copies`.
    fields: dict[Keys, Arrays] = defaultdict(dict)
    for keys, record in arrays.items():
        fields[keys[:3]][split_paths(keys[3:])] = record
    reader = _Reader(variables)
    for (kind, owner, field), own in fields.items():
        records += reader.of_average(owner, field, own) if kind == "averages" else reader.of_learner(owner, field, own)
    return records


class _Reader:
    """Gives slots to the arrays in one field of an average's or a learner's state."""

    def __init__(self, variables: Mapping[LeafKey, Shape]) -> None:
        self._shapes = variables
        self._paths = ParamPaths(variables)

    def of_average(self, name: str, field: str, arrays: Arrays) -> Iterator[Record]:
        for keys, record in arrays.items():
            if field == "copies":
                yield self._with_slot(record, Slot(AVERAGE, name, "copy"), self._paths.with_collection(keys))
            else:
                yield record._replace(slot=Slot(AVERAGE, name, field))

    def of_learner(self, name: str, field: str, arrays: Arrays) -> Iterator[Record]:
        if field in _CLOCKS:
            yield arrays[()]._replace(slot=Slot(CLOCK, name, field))
        elif field == Optimizer.name:
            yield from self._of_chain(name, arrays)
        else:
            part = next((part for part in PARTS if part.name == field), Part)  # or else it is a stage's
            for record, located, is_scale in self._locate(arrays, may_lack_field="" in part.roles):
                slot = Slot(field, name, part.slot_name(located.before + located.after))
                yield self._with_slot(record, slot.scale if is_scale else slot, located)

    def _of_chain(self, learner: str, arrays: Arrays) -> Iterator[Record]:
        states: dict[tuple[str, int], Arrays] = defaultdict(dict)
        for (link, *keys), record in arrays.items():
            if len(keys) > 2 and keys[0] == "inner_states" and keys[1].isdecimal():  # a cohort, in `optax.partition`
                states[link, int(keys[1])][tuple(keys[2:])] = record
            else:
                states[link, 0][tuple(keys)] = record

        for (link, cohort), own in states.items():
            field_names = FieldNames()
            for record, located, is_scale in self._locate(own, may_lack_field=False):
                name = field_names.name(located.before, fields_of(located.before), located.after)
                slot = Slot(Optimizer.name, learner, name, algorithm=link_at(link), cohort=cohort)
                yield self._with_slot(record, slot.scale if is_scale else slot, located)

    def _locate(self, arrays: Arrays, may_lack_field: bool) -> Iterator[tuple[Record, Located, bool]]:
        """Yields each array with its cut keys, and with whether it holds the scales of int8 codes."""
        decoded = _without_coding(arrays)
        scalars = {decoded[keys] for keys, record in arrays.items() if not record.shape}
        located = self._paths.locate(decoded.values(), need_a_field=() if may_lack_field else scalars)
        for keys, record in arrays.items():
            coding = keys[len(decoded[keys]) :]
            yield record, located[decoded[keys]], "scale" in coding

    def _with_slot(self, record: Record, slot: Slot, located: Located) -> Record:
        """Also says which layers of a stack the array holds, if it holds only some."""
        record = record._replace(slot=slot._replace(leaf=located.leaf))
        if located.variable is None or located.layers is None:
            return record
        axis = _layer_axis(record.shape, self._shapes.get(located.variable, ()), len(located.layers))
        return record._replace(layers=Layers(located.variable[1], located.prefix, axis, located.layers[0]))


def link_at(position: int | str) -> str:
    """Stands for the algorithm of a stored link of a chain, which its keys do not tell."""
    return f"link {position}'s"


def _without_coding(arrays: Arrays) -> dict[Keys, Keys]:
    """Maps the keys of int8 codes and of their scales to those of the one array that they stand for."""
    decoded = {keys: keys for keys in arrays}
    for keys in arrays:
        box = keys[-1:] if keys[-1:] == BOX_KEYS[:1] else ()
        parent = keys[: -1 - len(box)]
        codes, scale = (*parent, "codes"), (*parent, "scale")
        scales = [each for each in (scale, (*scale, BOX_KEYS[0])) if each in arrays]  # only a split one has a box
        if keys == codes + box and scales:
            decoded |= dict.fromkeys([keys, *scales], parent)
    return decoded


def _layer_axis(state: Shape, stack: Shape, length: int) -> int:
    """State that is shaped like its layers of the stack has them along the same axis. Any other has them first."""
    fitting = (axis for axis in range(len(stack)) if with_axis(without_axis(stack, axis), axis, length) == state)
    return next(fitting, 0)
