"""Takes over the state of a plain optax optimizer, field by field.

An optax state is a nest of named tuples, such as `ScaleByAdamState(count, mu, nu)`. *Their* state is the one that is
adopted, and *ours* is the one that the config's optimizers need. The two may nest their tuples differently, so arrays
are paired by what they are, not by where they lie: by the tuple's class, the field's name and the parameter.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from learners.checkpoint.foreign.param_paths import ParamPaths
from learners.checkpoint.foreign.stored_tree import (
    BOX_KEYS,
    Keys,
    StoredTree,
    as_rng_if_needed,
    join_keys,
    split_at_slashes,
    tuple_classes,
    tuple_order,
)
from learners.checkpoint.manifest import Record
from learners.checkpoint.migration.record_index import Span, layer_axes, type_mismatch
from learners.checkpoint.restoring import assemble_state
from learners.core.arrays import trees
from learners.core.arrays.codec import without_scales
from learners.core.parts.optimizer import Optimizer
from learners.core.plan import PARAMS, LeafKey, LeafSpec, Plan, Shape, without_axis
from learners.core.planning import state_spec
from learners.core.planning.state_spec import ArraySpec
from learners.core.state import CLOCK, COUNTER, Slot
from learners.errors import ConfigError, bullets, listing
from learners.variables import resetting
from learners.variables.binding import Binding
from learners.variables.learner_state import LearnerState, arrays_of, caught_up, with_arrays

_log = logging.getLogger("learners")
_STATE_NAMES = ("opt_state", "optimizer_state", "optimizer")
"""What trainers call the optax state in a checkpoint, the most specific name first."""


class _Field(NamedTuple):
    """One array of an optax state, ours or theirs."""

    tuple_keys: Keys
    """Where the named tuple that holds the array lies."""
    tuple_class: str
    """The name of that tuple's class. Empty if it is not known, as in a checkpoint."""
    name: str
    """The field of the tuple, such as `mu`."""
    variable: LeafKey | None
    """The parameter that the array belongs to. None if all parameters share it, as they do a count."""
    suffix: Keys
    """Any keys below the variable's."""

    @property
    def place(self) -> tuple[str, LeafKey | None, Keys]:
        """Where the array lies within its tuple."""
        return self.name, self.variable, self.suffix

    def __str__(self) -> str:
        name = f"{self.tuple_class}.{self.name}" if self.tuple_class else self.name
        return f"{name} of {self.variable[1]}" if self.variable else name


def adopt(binding: Binding, tree: StoredTree, migrate: bool, step: int | None) -> LearnerState:
    """Returns a learner's state whose optimizers continue the optax state in this tree."""
    plan = binding.plan
    root = _find_root(tree)
    their_records = _their_fields(plan, tree, root)
    pairing = _Pairing(plan, tree, their_records)
    if pairing.problems and not migrate:
        raise ConfigError(
            f"{tree.name} does not hold the state of this config's optimizers:{bullets(pairing.problems)}\n"
            "`migrate=True` starts what is missing afresh, and drops what has no place."
        )
    if step is None:
        step = _infer_step(tree, their_records, root)
    if pairing.problems:
        _log.warning("Adopted an optax state, but for:%s", bullets(pairing.problems))

    initial_binding = binding.with_copying_averages() if step > 0 else binding
    abstract_arrays = binding.abstract_entries()
    state = assemble_state(plan, abstract_arrays, pairing.spans_of, tree.read, initial_binding.first_values)
    state = _advance_clocks(state, step)
    if pairing.incomplete_leaves:
        state = _reset_leaves(binding, state, pairing.incomplete_leaves)
    return caught_up(state, binding.variables.leaves)


def _reset_leaves(binding: Binding, state: LearnerState, leaves: Collection[LeafSpec]) -> LearnerState:
    """Starts these leaves afresh with counts of their own, since moments mean something only with their count."""
    layers = [layer for leaf in leaves for layer in leaf.members]
    pattern = "|".join(re.escape(layer.path) for layer in layers)
    owners = sorted({leaf.learner for leaf in leaves if leaf.learner})
    _, state = resetting.reset(binding.variables, state, owners, pattern, weights_from=None)
    return state


def _find_root(tree: StoredTree) -> Keys:
    """Returns the keys of the optax state, in a tree that may also hold the parameters."""
    for name in _STATE_NAMES:
        candidates = {keys[: keys.index(name) + 1] for keys in tree.records if name in keys[:-1]}
        roots = {root for root in candidates if not _is_inside_optax_state(tree, root)}
        if len(roots) > 1:
            places = listing(sorted(join_keys(root) for root in roots))
            raise ConfigError(
                f"{tree.name} holds several optax states: {places}. Restore the right one, and pass that."
            )
        if roots:
            return roots.pop()

    # Plain SGD's state has no arrays, so only a TrainState's `step` and `params` beside it show its place.
    for keys in tree.records:
        parent = keys[:-1]
        is_near_the_top = len(keys) <= 3  # below an item's name, and one more key
        if keys[-1:] == ("step",) and is_near_the_top and tree.below((*parent, PARAMS)):
            return *parent, "opt_state"
    return ()


def _is_inside_optax_state(tree: StoredTree, keys: Keys) -> bool:
    """Returns whether keys that end in one of `_STATE_NAMES` lead to only a part of an optax state.

    They may lead to the state of a parameter with that name, which only a tree in memory shows, by its named tuples.
    Or they may lead to the field `opt_state` of optax's SAM.
    """
    is_within_a_field = any(keys[:length] in tree.classes for length in range(len(keys) - 1))
    if is_within_a_field:
        return True
    sam_counter = (*keys[:-1], "steps_since_sync")
    return bool(tree.below(sam_counter))


def _their_fields(plan: Plan, tree: StoredTree, root: Keys) -> dict[_Field, Record]:
    """Returns the record of each array of the optax state at this root."""
    records = {split_at_slashes(keys): record for keys, record in tree.below(root).items()}
    if all(keys and keys[-1] in BOX_KEYS for keys in records):  # `nnx.Optimizer` puts each array into a variable
        records = {keys[:-1] or keys: record for keys, record in records.items()}
    if (PARAMS, "") in plan.variables:  # the parameters are one bare array, whose path is the empty key
        records = {(*keys, "") if record.shape else keys: record for keys, record in records.items()}

    scalars = {keys for keys, record in records.items() if not record.shape}
    splits = ParamPaths(plan.variables).split_all(records, need_a_field=scalars)
    fields = {}
    for keys, split in splits.items():
        tuple_keys = split.root[:-1]
        name = split.root[-1] if split.root else ""
        if name == "acc_grads":  # `MultiSteps` has emptied them with its last update
            continue
        tuple_class = tree.classes.get(root + tuple_keys, "")
        fields[_Field(tuple_keys, tuple_class, name, split.leaf, split.suffix)] = records[keys]
    return fields


def _our_fields(plan: Plan) -> Iterator[tuple[_Field, ArraySpec]]:
    """Yields each array of the plan's optimizers, with its spec."""
    spec = state_spec.of(plan)
    # In this state each array is replaced by the index of its spec.
    state_of_indices = without_scales(spec.assemble(range(len(spec.entries))))
    chains = {learner: getattr(state, Optimizer.name) for learner, state in state_of_indices.learners.items()}
    classes = dict(tuple_classes(chains))

    indices = jax.tree.leaves_with_path(chains)
    for path, index in sorted(indices, key=lambda item: tuple_order(trees.names(item[0]))):
        # The first key is the learner's name, which must not be taken for a part of a parameter's path.
        before, leaf, after = trees.locate(plan, path[1:])
        root = trees.names(path[:1] + before)
        tuple_keys = root[:-1]
        variable = leaf.variable.key if leaf else None
        field = _Field(tuple_keys, classes.get(tuple_keys, ""), root[-1], variable, trees.names(after))
        yield field, spec.entries[index]


class _Pairing:
    """Finds, for each array of our optimizers, the array of theirs that it continues.

    Attributes:
        problems: a sentence for each array that is missing, does not fit, or is left over.
        incomplete_leaves: the leaves that miss some of their state.
    """

    def __init__(self, plan: Plan, tree: StoredTree, their_records: dict[_Field, Record]) -> None:
        self._plan = plan
        self._tree = tree
        self._their_records = their_records
        self._theirs_by_place: dict[object, list[_Field]] = defaultdict(list)
        for field in their_records:
            self._theirs_by_place[field.place].append(field)
        self._taken: dict[LeafKey, set[_Field]] = defaultdict(set)
        """For each leaf, their fields that it has used."""
        self._source_tuples: dict[Keys, set[Keys]] = defaultdict(set)
        """For each of our tuples, their tuples that its moments come from."""
        self._spans: dict[Slot, list[Span | None]] = {}
        self.incomplete_leaves: set[LeafSpec] = set()
        self.problems: list[str] = []

        our_fields = list(_our_fields(plan))
        self._our_moments = _moments_by_tuple(field for field, _ in our_fields)
        self._their_moments = _moments_by_tuple(their_records)
        # The moments go first, since they show which of their tuples a count must come from.
        for field, spec in our_fields:
            if spec.slot.leaf:
                self._pair_for_leaf(field, spec, plan.by_key[spec.slot.leaf])
        for field, spec in our_fields:
            if not spec.slot.leaf:
                self._pair_shared(field, spec)
        for field in their_records:
            if self._is_left_over(field):
                self.problems.append(f"{field} has no place in this config")

    def spans_of(self, spec: ArraySpec) -> list[Span | None]:
        """Returns where an array of ours lies in their state, or `[None]` if it starts afresh."""
        return self._spans.get(spec.slot, [None])

    def _candidates(self, ours: _Field) -> list[_Field]:
        return [theirs for theirs in self._theirs_by_place[ours.place] if self._is_same_algorithm(ours, theirs)]

    def _is_same_algorithm(self, ours: _Field, theirs: _Field) -> bool:
        if theirs.tuple_class:
            return theirs.tuple_class == ours.tuple_class
        # Where the class is not known, the moments tell: Lion's `mu` has no `nu` beside it, and Adam's has.
        return self._their_moments[theirs.tuple_keys] == self._our_moments[ours.tuple_keys]

    def _pair_for_leaf(self, ours: _Field, spec: ArraySpec, leaf: LeafSpec) -> None:
        """Pairs an array that belongs to one leaf with the first candidate that the leaf has not used yet."""
        # Their state may be that of the whole variable, or that of just the leaf's layers of a stack.
        candidates = self._candidates(ours) or self._candidates(ours._replace(variable=leaf.key))
        unused = [field for field in candidates if field not in self._taken[leaf.key]]
        if not unused:
            self.incomplete_leaves.add(leaf)
            self.problems.append(f"{ours} is missing")
            return

        theirs = unused[0]
        self._taken[leaf.key].add(theirs)
        record = self._their_records[theirs]
        spans = _spans_in(record, spec, leaf)
        if spans is None:
            self.incomplete_leaves.add(leaf)
            self.problems.append(f"{ours} has shape {record.shape}, not {spec.shape}")
            return
        self._spans[spec.slot] = spans
        self._source_tuples[ours.tuple_keys].add(theirs.tuple_keys)

    def _pair_shared(self, ours: _Field, spec: ArraySpec) -> None:
        """Pairs an array that all leaves share, such as a count. It comes from the tuples that gave the moments."""
        candidates = self._candidates(ours)
        source_tuples = self._source_tuples[ours.tuple_keys]
        if source_tuples:
            candidates = [field for field in candidates if field.tuple_keys in source_tuples]
        records = [self._their_records[field] for field in candidates]

        spans = _spans_in(records[0], spec, None) if records else None
        if spans is None:
            self.incomplete_leaves.update(self._plan.owned[spec.slot.owner])
            self.problems.append(f"{ours} is missing")
            return
        values = self._tree.read_to_host(records) if len(records) > 1 else []
        if any(not np.array_equal(value, values[0]) for value in values):
            raise ConfigError(
                f"{self._tree.name}: {ours} differs ({listing(values)}) among the leaves of learner "
                f"'{spec.slot.owner}'. Split them between learners as the optax optimizer did."
            )
        self._spans[spec.slot] = spans

    def _is_left_over(self, theirs: _Field) -> bool:
        """Returns whether a parameter's array goes unused. The state of a leaf that no longer trains is not missed."""
        if theirs.variable is None:
            return False
        if theirs.variable not in self._plan.leaves_by_variable:
            return theirs not in self._taken[theirs.variable]
        leaves = self._plan.leaves_by_variable[theirs.variable]
        return any(leaf.learner and theirs not in self._taken[leaf.key] for leaf in leaves)


def _moments_by_tuple(fields: Iterable[_Field]) -> dict[Keys, set[str]]:
    """Returns the names of the fields that each named tuple keeps for every parameter."""
    moments = defaultdict(set)
    for field in fields:
        if field.variable:
            moments[field.tuple_keys].add(field.name)
    return moments


def _spans_in(record: Record, spec: ArraySpec, leaf: LeafSpec | None) -> list[Span | None] | None:
    """Returns where an array of ours, or each of its layers, lies in their record. None if the record does not fit."""
    record = as_rng_if_needed(record, spec.dtype)
    dtype = np.dtype("float32") if spec.has_scale else spec.dtype

    def fits(stored: Record, shape: Shape) -> bool:
        return not type_mismatch(stored, shape, dtype, [jnp.integer])

    if leaf is None or not leaf.layers:
        return [Span(record)] if fits(record, spec.shape) else None

    our_axis = leaf.axis_in(spec.shape)
    if fits(record, spec.shape):
        return [Span(record, our_axis, index) for index in range(len(leaf.layers))]

    # Their array was made for the whole stack, so the leaf's layers must be picked out of it.
    layer_shape = without_axis(spec.shape, our_axis)
    for their_axis in layer_axes(record.shape, leaf.variable.shape, leaf.axis):
        one_layer = record if their_axis is None else record._replace(shape=without_axis(record.shape, their_axis))
        if fits(one_layer, layer_shape):
            return [Span(record, their_axis, layer.start) for layer in leaf.layers]
    return None


def refuse_partial_accumulation(tree: StoredTree) -> None:
    """Raises if a `MultiSteps` anywhere in the tree has accumulated gradients that it has not applied yet."""
    wrappers = {keys[: keys.index("gradient_step")] for keys in tree.records if "gradient_step" in keys}
    records: list[Record] = []
    for wrapper in wrappers:
        records += tree.below((*wrapper, "mini_step")).values()
    mini_steps = tree.read_to_host(records)
    calls = max((int(mini_step.max()) for mini_step in mini_steps), default=0)
    if calls:
        raise ConfigError(
            f"`MultiSteps` holds the gradients of {calls} calls, which would be lost. Adopt its state right after an "
            "update; or pass its `inner_opt_state` to drop them."
        )


def _infer_step(tree: StoredTree, their_records: dict[_Field, Record], root: Keys) -> int:
    """Returns the number of updates so far, as the optimizer counts them, or else `MultiSteps`, or else the trainer."""
    counts = _distinct_counts(tree, _shared_scalars(their_records, "count"))
    if not counts:
        counts = _distinct_counts(tree, _shared_scalars(their_records, "gradient_step"))
    if not counts:
        counts = _distinct_counts(tree, _trainer_steps(tree, root))
    if len(counts) != 1:
        raise ConfigError(f"The optax state does not tell the step (it counts {sorted(counts)}). Pass `step=`.")
    return counts.pop()


def _distinct_counts(tree: StoredTree, records: list[Record]) -> set[int]:
    return {int(count) for count in tree.read_to_host(records)}


def _shared_scalars(their_records: dict[_Field, Record], name: str) -> list[Record]:
    """Returns the records of the scalar fields with this name that belong to no parameter."""
    place = (name, None, ())
    return [record for field, record in their_records.items() if field.place == place and not record.shape]


def _trainer_steps(tree: StoredTree, root: Keys) -> list[Record]:
    """Returns the record of a `step` that lies beside the optax state, bare or in a box, if there is one."""
    if not root:
        return []
    bare = (*root[:-1], "step")
    boxed = (*bare, BOX_KEYS[0])
    return [tree.records[keys] for keys in (bare, boxed) if keys in tree.records]


def _advance_clocks(state: LearnerState, step: int) -> LearnerState:
    """Sets all clocks and step counters to `step`, in a state in which they are 0."""

    def advance(spec: ArraySpec, array: jax.Array) -> jax.Array:
        slot = spec.slot
        is_clock = slot.kind == CLOCK or (slot.of_average and slot.name == "clock")
        counts_steps = slot.kind == COUNTER and slot.name in ("step", "applied")
        return array + step if is_clock or counts_steps else array

    arrays = state_spec.of(state.plan).map(advance, arrays_of(state))
    return with_arrays(state, arrays)
