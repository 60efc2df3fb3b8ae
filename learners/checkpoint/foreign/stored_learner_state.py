"""Gives the arrays of a LearnerState their slots again, after other code has stored the state without its plan."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from learners.checkpoint.foreign.param_paths import ParamPaths, SplitKeys, fields_of
from learners.checkpoint.foreign.stored_tree import BOX_KEYS, Keys, StoredTree, split_at_slashes
from learners.checkpoint.manifest import Layers, Record
from learners.core.parts import PARTS
from learners.core.parts.base import Part
from learners.core.parts.optimizer import FieldNames, Optimizer
from learners.core.plan import LeafKey, Shape, with_axis, without_axis
from learners.core.state import AVERAGE, CLOCK, COUNTER, Slot

MARK = "consecutive_skips"
"""The key by which a LearnerState is recognized."""
_COUNTERS = ("step", "applied", MARK)
_CLOCKS = ("clock", "updates")
_RecordsByKeys = dict[Keys, Record]


def roots_in(tree: StoredTree) -> list[Keys]:
    """Returns the keys of each LearnerState in a tree."""
    unboxed_keys = {keys[:-1] if keys[-1] in BOX_KEYS else keys for keys in tree.records if keys}

    def has_all_counters(root: Keys) -> bool:
        return all((*root, name) in unboxed_keys for name in _COUNTERS)

    candidates = [keys[:-1] for keys in unboxed_keys if keys[-1:] == (MARK,)]
    return sorted(root for root in candidates if has_all_counters(root))


def batch_of(tree: StoredTree, root: Keys) -> Shape:
    """Returns the leading axes that `vmap` or `pmap` has added to the state at this root."""
    (step,) = tree.below((*root, "step")).values()
    return step.shape


def records_of(tree: StoredTree, root: Keys, variables: Mapping[LeafKey, Shape]) -> list[Record]:
    """Returns the records of a stored LearnerState, as a manifest would list them.

    Args:
        tree: holds the state.
        root: the keys of the state in the tree.
        variables: the shape of each of the model's variables.
    """
    stored = tree.below(root)
    if ("step",) not in stored:  # `nnx.Optimizer` puts each array into a variable
        stored = {keys[:-1]: record for keys, record in stored.items()}
    batch = batch_of(tree, root)
    stored = {keys: record._replace(shape=record.shape[len(batch) :], batch=batch) for keys, record in stored.items()}

    records = []
    for name in _COUNTERS:
        counter = stored.pop((name,))
        records.append(counter._replace(slot=Slot(COUNTER, name=name)))

    # All other keys start like `learners/NAME/optimizer` or `averages/NAME/copies`.
    by_field: dict[Keys, _RecordsByKeys] = defaultdict(dict)
    for keys, record in stored.items():
        keys_in_field = split_at_slashes(keys[3:])
        by_field[keys[:3]][keys_in_field] = record

    reader = _FieldReader(variables)
    for (kind, owner, field), field_records in by_field.items():
        if kind == "averages":
            records += reader.of_average(owner, field, field_records)
        else:
            records += reader.of_learner(owner, field, field_records)
    return records


class _FieldReader:
    """Gives slots to the arrays in one field of an average's or a learner's state."""

    def __init__(self, variables: Mapping[LeafKey, Shape]) -> None:
        self._shapes = variables
        self._paths = ParamPaths(variables)

    def of_average(self, average: str, field: str, records: _RecordsByKeys) -> Iterator[Record]:
        for keys, record in records.items():
            if field == "copies":
                split = self._paths.split_with_collection(keys)
                yield self._with_slot(record, Slot(AVERAGE, average, "copy"), split)
            else:
                yield record._replace(slot=Slot(AVERAGE, average, field))

    def of_learner(self, learner: str, field: str, records: _RecordsByKeys) -> Iterator[Record]:
        if field in _CLOCKS:
            yield records[()]._replace(slot=Slot(CLOCK, learner, field))
        elif field == Optimizer.name:
            yield from self._of_optimizer(learner, records)
        else:
            yield from self._of_part(learner, field, records)

    def _of_part(self, learner: str, field: str, records: _RecordsByKeys) -> Iterator[Record]:
        # A field that no part has is a gradient stage's, for which the base class stands in.
        part = next((part for part in PARTS if part.name == field), Part)
        for record, split, is_scale in self._split_keys(records, may_lack_field="" in part.roles):
            slot = Slot(field, learner, part.slot_name(split.root + split.suffix))
            yield self._with_slot(record, slot.scale if is_scale else slot, split)

    def _of_optimizer(self, learner: str, records: _RecordsByKeys) -> Iterator[Record]:
        for (position, cohort), state_records in _by_transform_and_cohort(records).items():
            algorithm = placeholder_algorithm(position)
            field_names = FieldNames()
            for record, split, is_scale in self._split_keys(state_records, may_lack_field=False):
                name = field_names.name(split.root, fields_of(split.root), split.suffix)
                slot = Slot(Optimizer.name, learner, name, algorithm=algorithm, cohort=cohort)
                yield self._with_slot(record, slot.scale if is_scale else slot, split)

    def _split_keys(self, records: _RecordsByKeys, may_lack_field: bool) -> Iterator[tuple[Record, SplitKeys, bool]]:
        """Yields each record with its split keys, and with whether it holds the scales of int8 codes.

        Args:
            records: those of one state.
            may_lack_field: whether the state may be a bare tree like the parameters, with no field above it.
        """
        decoded_keys = _decoded_keys(records)
        scalars = {decoded_keys[keys] for keys, record in records.items() if not record.shape}
        splits = self._paths.split_all(decoded_keys.values(), need_a_field=() if may_lack_field else scalars)
        for keys, record in records.items():
            decoded = decoded_keys[keys]
            is_scale = "scale" in keys[len(decoded) :]
            yield record, splits[decoded], is_scale

    def _with_slot(self, record: Record, slot: Slot, split: SplitKeys) -> Record:
        """Returns the record with its slot and leaf, and with its layers if it holds only some of a stack's."""
        record = record._replace(slot=slot._replace(leaf=split.leaf))
        if split.variable is None or split.layers is None:
            return record
        _, stack_path = split.variable
        stack_shape = self._shapes.get(split.variable, ())
        axis = _layer_axis(record.shape, stack_shape, len(split.layers))
        return record._replace(layers=Layers(stack_path, split.stack_prefix, axis, split.layers[0]))


def placeholder_algorithm(position: int | str) -> str:
    """Returns a stand-in for the algorithm of the transform at this position of a chain, which keys do not tell."""
    return f"transformation {position}'s"


def _by_transform_and_cohort(records: _RecordsByKeys) -> dict[tuple[str, int], _RecordsByKeys]:
    """Groups the records of a chain into optax states: one for each transform's position and each cohort."""
    states: dict[tuple[str, int], _RecordsByKeys] = defaultdict(dict)
    for (position, *keys), record in records.items():
        # Several cohorts lie in an `optax.partition`, under `inner_states/NUMBER`.
        is_in_partition = len(keys) > 2 and keys[0] == "inner_states" and keys[1].isdecimal()
        cohort = int(keys[1]) if is_in_partition else 0
        keys_in_state = keys[2:] if is_in_partition else keys
        states[position, cohort][tuple(keys_in_state)] = record
    return states


def _decoded_keys(records: _RecordsByKeys) -> dict[Keys, Keys]:
    """Maps the keys of int8 codes and of their scales to the keys of the one array that the two stand for.

    All other keys map to themselves.
    """
    box = BOX_KEYS[0]
    decoded = {keys: keys for keys in records}
    for keys in records:
        unboxed = keys[:-1] if keys[-1:] == (box,) else keys
        if unboxed[-1:] != ("codes",):
            continue
        parent = unboxed[:-1]
        # Scales have a box only if they are sharded.
        for scale_keys in [(*parent, "scale"), (*parent, "scale", box)]:
            if scale_keys in records:
                decoded[keys] = parent
                decoded[scale_keys] = parent
    return decoded


def _layer_axis(state_shape: Shape, stack_shape: Shape, layer_count: int) -> int:
    """Returns the axis along which an array of state has its layers.

    State that is shaped like its layers of the stack has them along the stack's axis. Any other has them first.
    """
    for axis in range(len(stack_shape)):
        layer_shape = without_axis(stack_shape, axis)
        if with_axis(layer_shape, axis, layer_count) == state_shape:
            return axis
    return 0
