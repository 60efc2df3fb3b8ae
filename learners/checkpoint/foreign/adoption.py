"""Builds a learner's state from a state that other code holds, in memory or in a plain Orbax step.

A plain optax state goes to `optax_state`. For a LearnerState, this module makes up the manifest that a Checkpointer
would have written, and then restores as usual, with a migration if need be.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from learners.checkpoint import validation
from learners.checkpoint.foreign import inference, optax_state, stored_learner_state
from learners.checkpoint.foreign.stored_tree import StoredTree, copy_to, join_keys
from learners.checkpoint.manifest import Manifest, Record, with_layers
from learners.checkpoint.migration import stale
from learners.checkpoint.refreshing import refreshing
from learners.checkpoint.restoring import StepReader
from learners.checkpoint.storage.filesystems import resolve
from learners.checkpoint.storage.store import Store, checkpoint_directory, step_at
from learners.config.schema import Config
from learners.core.arrays.checksums import Array, checksums
from learners.core.parts import matrices
from learners.core.plan import LeafKey, Plan, PyTree, label, without_axis
from learners.core.planning import state_spec
from learners.errors import CheckpointError, ConfigError, listing
from learners.variables.binding import Binding, bind
from learners.variables.containers import as_array
from learners.variables.learner_state import LearnerState, arrays_of, caught_up, states_in

_log = logging.getLogger("learners")


def adopt(config: Config, variables: PyTree, source: Any, migrate: bool, step: int | None) -> LearnerState:
    """Returns a state for this config and these variables that continues `source`. Serves `CompositeLearner.adopt`."""
    step = validation.count("step", step, least=0)
    binding = bind(config, variables)
    _refuse_abstract(binding)
    is_path = isinstance(source, str | os.PathLike)
    tree = _open_orbax_step(resolve(source)) if is_path else StoredTree.in_memory(source)
    optax_state.refuse_partial_accumulation(tree)

    roots = stored_learner_state.roots_in(tree)
    if not roots:
        return optax_state.adopt(binding, tree, migrate, step)
    if len(roots) > 1:
        places = listing(join_keys(root) for root in roots)
        raise CheckpointError(
            f"{tree.name} holds the states of several learners: {places}. Restore one, and pass that."
        )
    if step is not None:
        raise ConfigError(f"{tree.name} holds a learner's state, which counts its own steps. Leave `step` out.")

    # A state in memory has a plan that says what each array means. That is of no use if the plan has other paths than
    # the model, as when `as_optax` was given all collections.
    live_states = [] if is_path else states_in(source)
    if live_states and live_states[0].plan.variables.keys() & binding.plan.variables.keys():
        old_state = live_states[0]
        tree = StoredTree.in_memory(arrays_of(old_state))
        records = _records_from_plan(old_state.plan, tree)
        old_config = old_state.plan.config.to_dict()
    else:
        shapes = {key: leaf.shape for key, leaf in binding.plan.variables.items()}
        records_from_keys = stored_learner_state.records_of(tree, roots[0], shapes)
        records = inference.complete_records(binding.plan, records_from_keys)
        old_config = {}
    if records[0].batch:
        raise CheckpointError(f"{tree.name} is batched, as by `vmap` or `pmap`. Restore it, and pass one member.")
    return _restore(binding, variables, tree, records, old_config, migrate)


def _refuse_abstract(binding: Binding) -> None:
    leaves = binding.plan.mutable(binding.variables.leaves)
    abstract = [label(key) for key, leaf in leaves.items() if isinstance(leaf, jax.ShapeDtypeStruct)]
    if abstract:
        raise ConfigError(
            f"`adopt` needs the weights that the state belongs to, but {listing(abstract)} have no values. "
            "`load_variables(path, like, slow=False)` reads them."
        )


def _open_orbax_step(path: str) -> StoredTree:
    """Opens the items that hold a LearnerState, or all items if none does, in the newest step at this path."""
    from learners.checkpoint.foreign import orbax_step  # Orbax takes a second to import

    directory = checkpoint_directory(path)
    if step_at(path) or Store(directory).latest() is not None:
        raise CheckpointError(f"A Checkpointer wrote {path}. Use its `restore`, which also takes `migrate=True`.")
    step = orbax_step.find(directory, step=None)
    if step is None:
        raise CheckpointError(f"There is no Orbax checkpoint in {path}.")
    items_with_state = [item for item in step.items if step.has_key(item, stored_learner_state.MARK)]
    return step.open(items_with_state or step.items)


def _records_from_plan(plan: Plan, tree: StoredTree) -> list[Record]:
    """Returns the records of a tree that holds the arrays of a state with this plan, in the plan's order."""
    records = []
    for spec, record in zip(state_spec.of(plan).entries, tree.records.values(), strict=True):
        batch_rank = len(record.shape) - len(spec.shape)
        record = record._replace(slot=spec.slot, shape=spec.shape, batch=record.shape[:batch_rank])
        record = with_layers(plan, record)
        records.append(record._replace(sides=matrices.sides(plan, spec.slot)))
    return records


def _restore(
    binding: Binding,
    variables: PyTree,
    tree: StoredTree,
    records: Sequence[Record],
    old_config: dict[str, Any],
    migrate: bool,
) -> LearnerState:
    """Restores a state as if from a Checkpointer's step that holds these records and the given variables."""
    leaves = binding.variables.leaves
    variable_records = list(_variable_records(binding.plan, records))
    state_records = _with_checksums(tree, records)
    manifest = Manifest(step=0, config=old_config, extra=None, arrays=(*variable_records, *state_records))
    restoring = StepReader(binding.plan.config, variables, {}, manifest, rename={})
    if restoring.report.changed and not migrate:
        raise CheckpointError(
            f"{tree.name} does not fit this model and config. Adopting it with `migrate=True` would do this:\n"
            f"{restoring.report}"
        )

    def fetch(shardings: Mapping[Record, Sharding | None]) -> dict[Record, Array]:
        """Takes the state from the tree, and the variables from those that were given."""
        state_shardings = {record: sharding for record, sharding in shardings.items() if not record.slot.is_variable}
        arrays = tree.fetch(state_shardings)
        for record, sharding in shardings.items():
            if record.slot.is_variable:
                arrays[record] = copy_to(as_array(leaves[record.key]), sharding)
        return arrays

    read = StoredTree(tree.name, {}, fetch).read
    if restoring.report.changed:
        _log.warning("Adopted a learner's state by a migration. %s", restoring.report)
        state = restoring.state(refreshing(read, manifest), leaves)
        state = stale.with_tally(state, records, read)
    else:
        state = restoring.state(read, leaves)
    return caught_up(state, leaves)


def _with_checksums(tree: StoredTree, records: Sequence[Record]) -> list[Record]:
    """Fills in the checksums of the counts, by which a migration tells whether two counts are equal."""
    counts = [record for record in records if record.slot.leaf is None and not record.shape and not record.prng]
    sums = checksums(tree.read_to_host(counts))
    checksum_of = dict(zip(counts, sums, strict=True))
    return [record._replace(checksum=checksum_of.get(record, 0)) for record in records]


def _variable_records(plan: Plan, state_records: Sequence[Record]) -> Iterator[Record]:
    """Describes the plan's variables as if they had been stored with a state, each with the learner that trained it."""
    state_by_variable: dict[LeafKey, list[Record]] = defaultdict(list)
    for record in state_records:
        if record.slot.leaf:
            state_by_variable[record.variable].append(record)
    all_learners = {record.slot.learner for record in state_records}
    learners_with_leaf_state = {record.slot.learner for record in state_records if record.slot.leaf}
    stateless_learners = all_learners - learners_with_leaf_state

    for key, variable in plan.variables.items():
        variable_state = state_by_variable[key]
        record = with_layers(plan, Record.of_variable("", key, variable.shape, variable.dtype))
        owners = _stored_owners(plan, key, variable_state, stateless_learners)
        was_one_leaf = any(state_record.layers is None for state_record in variable_state)
        if record.layers and not was_one_leaf:
            _refuse_other_axis(record, variable_state)
            yield record._replace(layers=record.layers._replace(owners=tuple(owners)))
        else:
            yield record._replace(slot=record.slot._replace(owner=owners[0]), layers=None)


def _refuse_other_axis(stack: Record, state_records: Sequence[Record]) -> None:
    """Raises if a stack's stored state has its layers along another axis than the config says."""
    stored_axes = set()
    for record in state_records:
        axis = record.layer_axis
        if axis is not None and without_axis(record.shape, axis) == without_axis(stack.shape, axis):
            stored_axes.add(axis)
    if stored_axes and stack.layer_axis not in stored_axes:
        raise CheckpointError(
            f"The stored state has the layers of {label(stack.key)} along axis {min(stored_axes)}, but `stacks` says "
            f"{stack.layer_axis}. Adopt it under the old axis, save it with a Checkpointer, and migrate from there."
        )


def _stored_owners(
    plan: Plan, key: LeafKey, state_records: Sequence[Record], stateless_learners: Collection[str | None]
) -> list[str]:
    """Returns the learner that trained each layer of a variable, as its stored state shows, or "" if it was frozen."""
    layers = [layer for leaf in plan.leaves_by_variable[key] for layer in leaf.members]
    # Plain SGD keeps nothing for its leaves, so it is taken to have had the leaves that it has now.
    owners = [layer.learner if layer.learner and layer.learner in stateless_learners else "" for layer in layers]
    for record in state_records:
        for number in range(len(owners)):
            if record.slot.learner and _covers_layer(record, number):
                owners[number] = record.slot.learner
    return owners


def _covers_layer(record: Record, number: int) -> bool:
    if record.layers is None:
        return True
    return 0 <= number - record.layers.start < record.shape[record.layers.axis]
