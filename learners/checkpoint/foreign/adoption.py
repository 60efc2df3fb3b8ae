"""`adopt`: a learner's state out of one that other code holds, in memory or in a plain Orbax step."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from learners.checkpoint import validation
from learners.checkpoint.foreign import inference, optax_state, stored_learner_state
from learners.checkpoint.foreign.stored_tree import StoredTree, copy_to
from learners.checkpoint.manifest import Manifest, Record, with_layers
from learners.checkpoint.migration import stale
from learners.checkpoint.refreshing import refreshing
from learners.checkpoint.restoring import Restoring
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
    """See `CompositeLearner.adopt`."""
    step = validation.count("step", step, least=0)
    binding = bind(config, variables)
    _refuse_abstract(binding)
    is_path = isinstance(source, str | os.PathLike)
    tree = _open(resolve(source)) if is_path else StoredTree.in_memory(source)
    optax_state.refuse_open_group(tree)
    roots = stored_learner_state.roots_in(tree)
    if not roots:
        return optax_state.adopt(binding, tree, migrate, step)
    if len(roots) > 1:
        places = listing("/".join(filter(None, root)) for root in roots)
        raise CheckpointError(
            f"{tree.name} holds the states of several learners: {places}. Restore one, and pass that."
        )
    if step is not None:
        raise ConfigError(f"{tree.name} holds a learner's state, which counts its own steps. Leave `step` out.")

    live_states = [] if is_path else states_in(source)
    # Its plan says what each array means, unless it has other paths, as when `as_optax` was given all collections.
    if live_states and live_states[0].plan.variables.keys() & binding.plan.variables.keys():
        tree = StoredTree.in_memory(arrays_of(live_states[0]))
        old_plan = live_states[0].plan
        records, old_config = _records_by_plan(old_plan, tree), old_plan.config.to_dict()
    else:
        shapes = {key: leaf.shape for key, leaf in binding.plan.variables.items()}
        stored = stored_learner_state.records_of(tree, roots[0], shapes)
        records, old_config = inference.in_terms_of(binding.plan, stored), {}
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


def _open(path: str) -> StoredTree:
    from learners.checkpoint.foreign import orbax_step  # Orbax takes a second to import

    directory = checkpoint_directory(path)
    if step_at(path) or Store(directory).latest() is not None:
        raise CheckpointError(f"A Checkpointer wrote {path}. Use its `restore`, which also takes `migrate=True`.")
    found = orbax_step.find(directory, step=None)
    if found is None:
        raise CheckpointError(f"There is no Orbax checkpoint in {path}.")
    with_ours = [item for item in found.items if found.has_key(item, stored_learner_state.MARK)]
    return found.open(with_ours or found.items)


def _records_by_plan(plan: Plan, tree: StoredTree) -> list[Record]:
    records = []
    for entry, record in zip(state_spec.of(plan).entries, tree.records.values(), strict=True):
        batch = record.shape[: len(record.shape) - len(entry.shape)]
        record = record._replace(slot=entry.slot, shape=entry.shape, batch=batch)
        records.append(with_layers(plan, record)._replace(sides=matrices.sides(plan, entry.slot)))
    return records


def _restore(
    binding: Binding,
    variables: PyTree,
    tree: StoredTree,
    records: Sequence[Record],
    old_config: dict[str, Any],
    migrate: bool,
) -> LearnerState:
    """Restores as from a Checkpointer's step that holds these records, and the given variables."""
    leaves = binding.variables.leaves
    given = _variable_records(binding.plan, records)
    manifest = Manifest(0, old_config, None, (*given, *_with_checksums(tree, records)))
    restoring = Restoring(binding.plan.config, variables, {}, manifest, rename={})
    if restoring.report.changed and not migrate:
        raise CheckpointError(
            f"{tree.name} does not fit this model and config. Adopting it with `migrate=True` would do this:\n"
            f"{restoring.report}"
        )

    def fetch(wanted: Mapping[Record, Sharding | None]) -> dict[Record, Array]:
        stored = tree.fetch({record: sharding for record, sharding in wanted.items() if not record.slot.is_variable})
        of_variables = (record for record in wanted if record.slot.is_variable)
        return stored | {record: copy_to(as_array(leaves[record.key]), wanted[record]) for record in of_variables}

    read = StoredTree(tree.name, {}, fetch).read
    if restoring.report.changed:
        _log.warning("Adopted a learner's state by a migration. %s", restoring.report)
        state = stale.with_tally(restoring.state(refreshing(read, manifest), leaves), records, read)
    else:
        state = restoring.state(read, leaves)
    return caught_up(state, leaves)


def _with_checksums(tree: StoredTree, records: Sequence[Record]) -> list[Record]:
    """Matching tells by their checksums whether two counts are equal."""
    counts = [record for record in records if record.slot.leaf is None and not record.shape and not record.prng]
    sums = dict(zip(counts, checksums(tree.numbers(counts)), strict=True))
    return [record._replace(checksum=sums.get(record, 0)) for record in records]


def _variable_records(plan: Plan, state: Sequence[Record]) -> Iterator[Record]:
    """Describes the given variables as if they had been stored with this state, each with the learner that had it."""
    state_of: dict[LeafKey, list[Record]] = defaultdict(list)
    for record in state:
        if record.slot.leaf:
            state_of[record.variable].append(record)
    learners = {record.slot.learner for record in state}
    stateless = learners - {record.slot.learner for record in state if record.slot.leaf}

    for key, variable in plan.variables.items():
        record = with_layers(plan, Record.of_variable("", key, variable.shape, variable.dtype))
        owners = _stored_owners(plan, key, state_of[key], stateless)
        was_one_leaf = any(each.layers is None for each in state_of[key])
        if record.layers and not was_one_leaf:
            _refuse_other_axis(record, state_of[key])
            yield record._replace(layers=record.layers._replace(owners=tuple(owners)))
        else:
            yield record._replace(slot=record.slot._replace(owner=owners[0]), layers=None)


def _refuse_other_axis(stack: Record, state: Sequence[Record]) -> None:
    axes = set()
    for record in state:
        axis = record.layer_axis
        if axis is not None and without_axis(record.shape, axis) == without_axis(stack.shape, axis):
            axes.add(axis)
    if axes and stack.layer_axis not in axes:
        raise CheckpointError(
            f"The stored state has the layers of {label(stack.key)} along axis {min(axes)}, but `stacks` says "
            f"{stack.layer_axis}. Adopt it under the old axis, save it with a Checkpointer, and migrate from there."
        )


def _stored_owners(plan: Plan, key: LeafKey, state: Sequence[Record], stateless: Collection[str | None]) -> list[str]:
    """The learner that trained each layer of a variable, as its stored state shows. Empty for a frozen one."""
    # Plain SGD keeps nothing for its leaves, so it is taken to have had those that it has now.
    layers = [layer for leaf in plan.within[key] for layer in leaf.members]
    owners = [layer.learner if layer.learner and layer.learner in stateless else "" for layer in layers]
    for record in state:
        for number in range(len(owners)):
            if record.slot.learner and _holds_layer(record, number):
                owners[number] = record.slot.learner
    return owners


def _holds_layer(record: Record, number: int) -> bool:
    if record.layers is None:
        return True
    return 0 <= number - record.layers.start < record.shape[record.layers.axis]
