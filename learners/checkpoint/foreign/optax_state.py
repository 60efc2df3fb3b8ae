"""Takes over the state of a plain optax optimizer, field by field."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from learners.checkpoint.foreign.param_paths import ParamPaths
from learners.checkpoint.foreign.stored_tree import (
    BOX_KEYS,
    Keys,
    StoredTree,
    as_key_if_wanted,
    in_order,
    split_paths,
    tuple_classes,
)
from learners.checkpoint.manifest import Record
from learners.checkpoint.migration.record_index import Span, conflict, layer_axes
from learners.checkpoint.restoring import assemble_state
from learners.core.arrays import trees
from learners.core.arrays.codec import without_scales
from learners.core.parts.optimizer import Optimizer
from learners.core.plan import PARAMS, LeafKey, LeafSpec, Plan, without_axis
from learners.core.planning import state_spec
from learners.core.planning.state_spec import ArraySpec
from learners.core.state import CLOCK, COUNTER, Slot
from learners.errors import ConfigError, bullets, listing
from learners.variables import resetting
from learners.variables.binding import Binding
from learners.variables.learner_state import LearnerState, arrays_of, caught_up, with_arrays

_log = logging.getLogger("learners")
_ROOTS = ("opt_state", "optimizer_state", "optimizer")
"""What trainers call it in a checkpoint, the most specific name first."""


class _Field(NamedTuple):
    """One array of an optax state, ours or theirs."""

    holder: Keys
    """Where the named tuple lies."""
    kind: str
    """That tuple's class. Empty if it is not known, as in a checkpoint."""
    name: str
    variable: LeafKey | None
    after: Keys
    """Any keys below the variable's."""

    @property
    def place(self) -> tuple[str, LeafKey | None, Keys]:
        return self.name, self.variable, self.after

    def __str__(self) -> str:
        name = f"{self.kind}.{self.name}" if self.kind else self.name
        return f"{name} of {self.variable[1]}" if self.variable else name


def adopt(binding: Binding, tree: StoredTree, migrate: bool, step: int | None) -> LearnerState:
    """The learner's state, with the optimizers' part from the optax state in this tree."""
    plan, root = binding.plan, _root(tree)
    theirs = _their_fields(plan, tree, root)
    pairing = _Pairing(plan, tree, theirs)
    if pairing.problems and not migrate:
        raise ConfigError(
            f"{tree.name} does not hold the state of this config's optimizers:{bullets(pairing.problems)}\n"
            "`migrate=True` starts what is missing afresh, and drops what has no place."
        )
    if step is None:
        step = _step(tree, theirs, root)
    if pairing.problems:
        _log.warning("Adopted an optax state, but for:%s", bullets(pairing.problems))

    starting = binding.with_copying_averages() if step > 0 else binding
    likes = binding.abstract_entries()
    state = assemble_state(plan, likes, pairing.spans_of, tree.read, starting.first_values)
    state = _at_step(state, step)
    if pairing.lacking:
        # Moments mean something only together with their count, so these leaves get counts of their own.
        paths = (re.escape(layer.path) for leaf in pairing.lacking for layer in leaf.members)
        owners = sorted({leaf.learner for leaf in pairing.lacking if leaf.learner})
        _, state = resetting.reset(binding.variables, state, owners, "|".join(paths), weights_from=None)
    return caught_up(state, binding.variables.leaves)


def _root(tree: StoredTree) -> Keys:
    """Where the optax state lies, in a tree that may also hold the weights."""
    for name in _ROOTS:
        roots = {keys[: keys.index(name) + 1] for keys in tree.records if name in keys[:-1]}
        roots = {root for root in roots if not _is_inside_optax_state(tree, root)}
        if len(roots) > 1:
            places = listing(sorted("/".join(filter(None, root)) for root in roots))
            raise ConfigError(
                f"{tree.name} holds several optax states: {places}. Restore the right one, and pass that."
            )
        if roots:
            return roots.pop()
    # Plain SGD's state has no arrays, so only the fields beside it show its place.
    for keys in tree.records:
        is_near_the_top = len(keys) <= 3  # below an item's name, and one more key
        if keys[-1:] == ("step",) and is_near_the_top and tree.below((*keys[:-1], PARAMS)):
            return *keys[:-1], "opt_state"
    return ()


def _is_inside_optax_state(tree: StoredTree, keys: Keys) -> bool:
    """Whether these keys lead to a parameter of that name, or to the field `opt_state` of optax's SAM.

    Only a tree in memory shows the first, by its named tuples.
    """
    is_within_a_field = any(keys[:length] in tree.classes for length in range(len(keys) - 1))
    return is_within_a_field or bool(tree.below((*keys[:-1], "steps_since_sync")))


def _their_fields(plan: Plan, tree: StoredTree, root: Keys) -> dict[_Field, Record]:
    arrays = {split_paths(keys): record for keys, record in tree.below(root).items()}
    if all(keys[-1] in BOX_KEYS for keys in arrays):  # `nnx.Optimizer` puts each array into a variable
        arrays = {keys[:-1] or keys: record for keys, record in arrays.items()}
    if (PARAMS, "") in plan.variables:  # the parameters are one bare array
        arrays = {(*keys, "") if record.shape else keys: record for keys, record in arrays.items()}
    scalars = {keys for keys, record in arrays.items() if not record.shape}
    located = ParamPaths(plan.variables).locate(arrays, need_a_field=scalars)
    fields = {}
    for keys, each in located.items():
        holder, name = each.before[:-1], "".join(each.before[-1:])
        if name != "acc_grads":  # `MultiSteps` has emptied them with its last update
            fields[_Field(holder, tree.classes.get(root + holder, ""), name, each.leaf, each.after)] = arrays[keys]
    return fields


def _our_fields(plan: Plan) -> Iterator[tuple[_Field, ArraySpec]]:
    whole = state_spec.of(plan)
    numbered = without_scales(whole.assemble(range(len(whole.entries))))
    chains = {name: getattr(own, Optimizer.name) for name, own in numbered.learners.items()}
    classes = dict(tuple_classes(chains))
    for path, index in sorted(jax.tree.leaves_with_path(chains), key=lambda item: in_order(trees.names(item[0]))):
        before, leaf, after = trees.locate(plan, path[1:])
        *holder, name = trees.names(path[:1] + before)
        variable = leaf.variable.key if leaf else None
        field = _Field(tuple(holder), classes.get(tuple(holder), ""), name, variable, trees.names(after))
        yield field, whole.entries[index]


class _Pairing:
    """Finds their array for each of our optimizers'.

    Attributes:
        problems: what is missing, and what is left over.
        lacking: the leaves that miss some of their state.
    """

    def __init__(self, plan: Plan, tree: StoredTree, theirs: dict[_Field, Record]) -> None:
        self._plan, self._tree, self._theirs = plan, tree, theirs
        self._by_place: dict[object, list[_Field]] = defaultdict(list)
        for field in theirs:
            self._by_place[field.place].append(field)
        self._taken: dict[LeafKey, set[_Field]] = defaultdict(set)
        self._donors: dict[Keys, set[Keys]] = defaultdict(set)
        self._spans: dict[Slot, list[Span | None]] = {}
        self.lacking: set[LeafSpec] = set()
        self.problems: list[str] = []

        ours = list(_our_fields(plan))
        self._our_moments = _moments_by_tuple(field for field, _ in ours)
        self._their_moments = _moments_by_tuple(theirs)
        for field, entry in ours:
            if entry.slot.leaf:
                self._pair_for_leaf(field, entry, plan.by_key[entry.slot.leaf])
        for field, entry in ours:
            if not entry.slot.leaf:
                self._pair_shared(field, entry)
        self.problems += [f"{field} has no place in this config" for field in theirs if self._is_left_over(field)]

    def spans_of(self, entry: ArraySpec) -> list[Span | None]:
        return self._spans.get(entry.slot, [None])

    def _candidates(self, ours: _Field) -> list[_Field]:
        return [field for field in self._by_place[ours.place] if self._is_same_algorithm(ours, field)]

    def _is_same_algorithm(self, ours: _Field, theirs: _Field) -> bool:
        """Where the class is not known, the moments tell: Lion's `mu` has no `nu` beside it, and Adam's has."""
        if theirs.kind:
            return theirs.kind == ours.kind
        return self._their_moments[theirs.holder] == self._our_moments[ours.holder]

    def _pair_for_leaf(self, ours: _Field, entry: ArraySpec, leaf: LeafSpec) -> None:
        candidates = self._candidates(ours) or self._candidates(ours._replace(variable=leaf.key))
        field = next((field for field in candidates if field not in self._taken[leaf.key]), None)
        spans = _spans(self._theirs[field], entry, leaf) if field else None
        if field:
            self._taken[leaf.key].add(field)
        if field and spans:
            self._spans[entry.slot] = spans
            self._donors[ours.holder].add(field.holder)
            return
        self.lacking.add(leaf)
        problem = f"has shape {self._theirs[field].shape}, not {entry.shape}" if field else "is missing"
        self.problems.append(f"{ours} {problem}")

    def _pair_shared(self, ours: _Field, entry: ArraySpec) -> None:
        """A count belongs to the tuples that gave the moments beside it."""
        donors = self._donors[ours.holder]
        records = [self._theirs[field] for field in self._candidates(ours) if field.holder in donors or not donors]
        spans = _spans(records[0], entry, None) if records else None
        if spans is None:
            self.lacking.update(self._plan.owned[entry.slot.owner])
            self.problems.append(f"{ours} is missing")
            return
        values = self._tree.numbers(records) if len(records) > 1 else []
        if any(not np.array_equal(value, values[0]) for value in values):
            raise ConfigError(
                f"{self._tree.name}: {ours} differs ({listing(values)}) among the leaves of learner "
                f"'{entry.slot.owner}'. Split them between learners as the optax optimizer did."
            )
        self._spans[entry.slot] = spans

    def _is_left_over(self, field: _Field) -> bool:
        """The state of a leaf that no longer trains is not missed."""
        if field.variable is None:
            return False
        if field.variable not in self._plan.within:
            return field not in self._taken[field.variable]
        return any(leaf.learner and field not in self._taken[leaf.key] for leaf in self._plan.within[field.variable])


def _moments_by_tuple(fields: Iterable[_Field]) -> dict[Keys, set[str]]:
    """The names of the fields that each named tuple keeps for every parameter."""
    moments = defaultdict(set)
    for field in fields:
        if field.variable:
            moments[field.holder].add(field.name)
    return moments


def _spans(record: Record, entry: ArraySpec, leaf: LeafSpec | None) -> list[Span | None] | None:
    """Where an array of ours, or each of its layers, lies in theirs. None if theirs does not fit."""
    record = as_key_if_wanted(record, entry.dtype)
    dtype = np.dtype("float32") if entry.has_scale else entry.dtype
    if leaf is None or not leaf.layers:
        return None if conflict(record, entry.shape, dtype, [jnp.integer]) else [Span(record)]
    if not conflict(record, entry.shape, dtype, [jnp.integer]):
        return [Span(record, leaf.axis_in(entry.shape), index) for index in range(len(leaf.layers))]
    wanted = without_axis(entry.shape, leaf.axis_in(entry.shape))
    for axis in layer_axes(record.shape, leaf.variable.shape, leaf.axis):
        one_layer = record if axis is None else record._replace(shape=without_axis(record.shape, axis))
        if not conflict(one_layer, wanted, dtype, [jnp.integer]):
            return [Span(record, axis, layer.start) for layer in leaf.layers]
    return None


def _scalars(tree: StoredTree, theirs: dict[_Field, Record], name: str) -> set[int]:
    records = [record for field, record in theirs.items() if field.place == (name, None, ()) and not record.shape]
    return set(map(int, tree.numbers(records)))


def refuse_open_group(tree: StoredTree) -> None:
    """Refuses a `MultiSteps` anywhere in the tree that is in the middle of an update."""
    wrappers = {keys[: keys.index("gradient_step")] for keys in tree.records if "gradient_step" in keys}
    counts = [record for keys in wrappers for record in tree.below((*keys, "mini_step")).values()]
    calls = max((int(count.max()) for count in tree.numbers(counts)), default=0)
    if calls:
        raise ConfigError(
            f"`MultiSteps` holds the gradients of {calls} calls, which would be lost. Adopt its state right after an "
            "update; or pass its `inner_opt_state` to drop them."
        )


def _step(tree: StoredTree, theirs: dict[_Field, Record], root: Keys) -> int:
    """The updates so far, as the optimizer counts them, or else `MultiSteps` or the trainer."""
    places = [(*root[:-1], "step", *box) for box in ((), BOX_KEYS[:1])] if root else []
    beside = [tree.records[keys] for keys in places if keys in tree.records]
    counts = _scalars(tree, theirs, "count") or _scalars(tree, theirs, "gradient_step")
    counts = counts or set(map(int, tree.numbers(beside)))
    if len(counts) != 1:
        raise ConfigError(f"The optax state does not tell the step (it counts {sorted(counts)}). Pass `step=`.")
    return counts.pop()


def _at_step(state: LearnerState, step: int) -> LearnerState:
    """Sets all clocks of a state in which they are 0."""

    def advanced(entry: ArraySpec, array: jax.Array) -> jax.Array:
        slot = entry.slot
        is_clock = slot.kind == CLOCK or (slot.of_average and slot.name == "clock")
        counts_steps = slot.kind == COUNTER and slot.name in ("step", "applied")
        return array + step if is_clock or counts_steps else array

    return with_arrays(state, state_spec.of(state.plan).map(advanced, arrays_of(state)))
