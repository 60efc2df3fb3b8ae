"""Reads a run's variables and state out of one step, into their dtypes and shardings. What is new starts as in `init`.

A run that `vmap` has batched consists of several *members*, such as seeds. Its plan is that of one member, and its
state is split among the devices by member, as its variables are.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from learners.checkpoint.manifest import Manifest, Read, Record
from learners.checkpoint.migration.assembly import TargetArray, assemble, first_values, flatten_indices, lacking
from learners.checkpoint.migration.matching import Matching, variable_slot
from learners.checkpoint.migration.record_index import RecordIndex, Span
from learners.config.schema import Config
from learners.config.selector import fullmatch
from learners.core.arrays import codec
from learners.core.plan import RNGS, Flat, LeafKey, Matrix, Plan, PyTree, Shape, label
from learners.core.planning import routing, stacks, state_spec
from learners.core.planning.state_spec import ArraySpec
from learners.core.state import Slot
from learners.errors import CheckpointError
from learners.variables.binding import bind
from learners.variables.containers import Value, Variables, type_of
from learners.variables.learner_state import LearnerState
from learners.variables.shardings import concrete_sharding


class StepReader:
    """One restore of one step. The constructor reads no array, so `report` can be checked before `leaves` and `state`.

    Args:
        config: the new run's config.
        like: variables with the structure and the shardings to restore into. They may be abstract.
        fields: the further fields of a TrainState subclass.
        manifest: the step's manifest.
        rename: maps regexes for stored paths to new paths.

    Attributes:
        variables: a flat view of `like`.
        report: what the restore keeps, moves, starts afresh and drops.
        replicated: the sharding that replicates an array on the variables' devices.
        not_repeated: the regexes of `rename` that match a path, but are left out as the step has been through them.
    """

    def __init__(
        self, config: Config, like: PyTree, fields: Flat, manifest: Manifest, rename: Mapping[str, Any]
    ) -> None:
        records = manifest.records
        self.variables = Variables(like)
        self._given = self.variables.leaves | fields

        self._batch_shape = max((record.batch for record in records), key=len)
        member_types = _member_types(self.variables, records, self._batch_shape)
        self._batched_keys = list(member_types)
        one_member = self.variables.rebuild(member_types) if member_types else like
        binding = bind(config, one_member)

        self.replicated = binding.replicated
        self._batch_spec = (None,) * len(self._batch_shape)
        field_shardings = {key: binding.sharding_for(value) for key, value in fields.items()}
        self._shardings = binding.variable_shardings() | field_shardings
        if self._batch_shape:
            self._use_batched_shardings(has_mesh=binding.mesh is not None)

        # Both sides are matched layer by layer, so it does not matter which of them stacks its layers.
        plan = _with_stored_normuon_axes(binding.plan, records)
        types_outside_plan = {key: type_of(value) for key, value in self._given.items() if key not in plan.types}
        variable_types = types_outside_plan | plan.unrolled.types
        self._matching, self.not_repeated = _match_with_new_renames(manifest, plan, variable_types, rename)
        self.report = self._matching.report()
        self._plan = stacks.with_cohorts(plan, self._matching.plan.cohorts)
        self._binding = dataclasses.replace(binding, plan=self._plan).with_copying_averages()

    @property
    def records(self) -> list[Record]:
        """The stored arrays that the restore reads."""
        return [span.record for span in self._spans(self._matching.sources) if span]

    def refusal(self, path: str) -> CheckpointError:
        """Returns the error for a restore that would be a migration, and has not been allowed to be one."""
        message = (
            f"{path} does not fit this model and config. Restoring it with `migrate=True` "
            f"(`--migrate` in `learners train`) would do this:\n{self.report}"
        )
        if self._matching.may_need_rename():
            message += "\nIf a module only has a new name, also pass `rename`, so that it keeps its weights."
        return CheckpointError(message)

    def leaves(self, read: Read) -> Flat:
        """Reads the variables, and the further fields of a TrainState."""
        targets = {key: self._variable_target(key, value) for key, value in self._given.items()}
        fresh = first_values(self._given, self._shardings, lacking(targets))
        return assemble(read, targets, fresh)

    def state(self, read: Read, leaves: Flat) -> LearnerState:
        """Reads the learner's state. What is not stored is made from `leaves`, the restored variables."""
        likes = [self._state_type(array_spec) for array_spec in state_spec.of(self._plan).entries]
        return assemble_state(
            self._plan, likes, self._state_spans, read, lambda indices: self._first_state(indices, leaves)
        )

    def _use_batched_shardings(self, has_mesh: bool) -> None:
        """Takes the shardings from the given variables, since the plan of one member knows of no batch axes."""
        given_shardings = {key: concrete_sharding(value) for key, value in self._given.items()}
        on_mesh = {key: sharding for key, sharding in given_shardings.items() if isinstance(sharding, NamedSharding)}
        batched_on_mesh = [on_mesh[key] for key in self._batched_keys if key in on_mesh]
        if batched_on_mesh:
            sharding = batched_on_mesh[0]
            self.replicated = NamedSharding(sharding.mesh, PartitionSpec())
            padded_spec = (*sharding.spec, *self._batch_spec)
            self._batch_spec = padded_spec[: len(self._batch_shape)]
        elif not has_mesh:
            known_shardings = (sharding for sharding in given_shardings.values() if sharding is not None)
            self.replicated = next(known_shardings, self.replicated)
        self._shardings = {key: on_mesh.get(key, self.replicated) for key in self._given}

    def _spans(self, slots: Iterable[Slot]) -> list[Span | None]:
        """Returns where the values for each slot are stored, or None for a slot that starts afresh."""
        return [self._matching.stored.span(self._matching.sources.get(slot)) for slot in slots]

    def _variable_target(self, key: LeafKey, value: Value) -> TargetArray:
        """Returns the type to restore a variable into, and where each of its layers is stored."""
        like = jax.ShapeDtypeStruct(*type_of(value), sharding=self._shardings[key])
        leaves = self._plan.leaves_by_variable.get(key)
        if leaves:
            layer_keys = [layer.key for leaf in leaves for layer in leaf.members]
            layer_axis = leaves[0].layer_axis
        else:  # RNG state and a TrainState's fields lie outside the plan
            layer_keys = [key]
            layer_axis = None
        slots = [variable_slot(self._matching.plan, layer_key) for layer_key in layer_keys]
        return TargetArray(like, self._spans(slots), layer_axis)

    def _state_spans(self, array_spec: ArraySpec) -> list[Span | None]:
        """Returns where an array of the state is stored, layer by layer if it belongs to a stack."""
        slot = array_spec.slot
        if slot.leaf is None:
            return self._spans([slot])
        layers = self._plan.by_key[slot.leaf].members
        return self._spans(slot._replace(leaf=layer.key) for layer in layers)

    def _state_type(self, array_spec: ArraySpec) -> jax.ShapeDtypeStruct:
        """Returns the shape, dtype and sharding of an array of the state, with any batch axes in front."""
        if self._batch_shape:
            member_spec = array_spec.spec or ()
            array_spec = array_spec._replace(spec=PartitionSpec(*self._batch_spec, *member_spec))
        shape = self._batch_shape + array_spec.shape
        return jax.ShapeDtypeStruct(shape, array_spec.dtype, sharding=array_spec.sharding(self.replicated))

    def _first_state(self, indices: tuple[int, ...], leaves: Flat) -> Sequence[Value]:
        """Returns the first values of the state's arrays with these indices, for all members."""

        def first_state(batched_leaves: Flat) -> Sequence[Value]:
            return self._binding.first_values(indices, leaves | batched_leaves)

        for size in reversed(self._batch_shape):
            first_state = jax.vmap(first_state, axis_size=size)
        return first_state({key: leaves[key] for key in self._batched_keys})


def assemble_state(
    plan: Plan,
    likes: Sequence[jax.ShapeDtypeStruct],
    spans_of: Callable[[ArraySpec], list[Span | None]],
    read: Read,
    first_state: Callable[[tuple[int, ...]], Sequence[Value]],
) -> LearnerState:
    """Reads each array of a plan's state into its shards.

    Args:
        plan: the plan whose state to build.
        likes: the shape, dtype and sharding for each entry of the plan's `StateSpec`.
        spans_of: returns where an entry is stored, or where each of its layers is.
        read: reads stored arrays.
        first_state: returns first values for the entries with these indices, which are not stored whole.
    """
    spec = state_spec.of(plan)
    all_indices, structure = flatten_indices(spec)
    targets = {}
    for indices in all_indices:  # one index, or two for int8 codes and their scales
        array_spec = spec.entries[codec.without_scales(indices)]
        leaf = plan.by_key[array_spec.slot.leaf] if array_spec.slot.leaf else None
        layer_axis = leaf.axis_in(array_spec.shape) if leaf and leaf.layers else None
        like = jax.tree.map(lambda index: likes[index], indices)
        targets[indices] = TargetArray(like, spans_of(array_spec), layer_axis)

    incomplete = lacking(targets)
    fresh_indices, fresh_structure = jax.tree.flatten(incomplete)
    fresh_values = list(first_state(tuple(fresh_indices))) if fresh_indices else []
    placed_values = jax.device_put(fresh_values, [likes[index].sharding for index in fresh_indices])
    fresh = dict(zip(incomplete, jax.tree.unflatten(fresh_structure, placed_values), strict=True))

    arrays = assemble(read, targets, fresh)
    state = jax.tree.unflatten(structure, [arrays[indices] for indices in all_indices])
    return LearnerState(*state, plan)  # type: ignore[call-arg]


def _match_with_new_renames(
    manifest: Manifest, plan: Plan, variable_types: Mapping[LeafKey, tuple[Shape, np.dtype]], rename: Mapping[str, Any]
) -> tuple[Matching, list[str]]:
    """Matches a step with a plan, leaving out the entries of `rename` that the step has already been through.

    A preempted job starts again with the same `rename`, which must not apply twice. Returns the matching, and the
    regexes that were left out although they match a stored path.
    """
    applied = [pattern for pattern, target in rename.items() if [pattern, target] in manifest.renames]
    if applied:
        remaining = {pattern: target for pattern, target in rename.items() if pattern not in applied}
        # If the step does not fit without them, a leaf has changed its shape again, and the whole rename is meant.
        with contextlib.suppress(CheckpointError):
            stored = RecordIndex(manifest.records, plan, remaining)
            paths = {record.key[1] for record in stored.records if record.slot.leaf}
            not_repeated = [pattern for pattern in applied if any(fullmatch(pattern, path) for path in paths)]
            return Matching(stored, plan.unrolled, variable_types, manifest.config), not_repeated
    stored = RecordIndex(manifest.records, plan, rename)
    return Matching(stored, plan.unrolled, variable_types, manifest.config), []


def _member_types(
    variables: Variables, records: Sequence[Record], batch_shape: Shape
) -> dict[LeafKey, jax.ShapeDtypeStruct]:
    """Returns the type that each batched variable has in one member. The members share the other variables."""
    if not batch_shape:
        return {}
    stored_batches = {record.slot.leaf: record.batch for record in records if record.slot.is_variable}
    member_types = {}
    for key, value in variables.leaves.items():
        if key in stored_batches:
            is_batched = bool(stored_batches[key])
        elif key[0] == RNGS:
            is_batched = False
        else:  # a new variable, of which only the shape can tell
            shape, _ = type_of(value)
            is_batched = shape[: len(batch_shape)] == batch_shape
        if is_batched:
            member_types[key] = _without_batch_axes(key, value, batch_shape)
    return member_types


def _without_batch_axes(key: LeafKey, value: Value, batch_shape: Shape) -> jax.ShapeDtypeStruct:
    """Returns the type of one member's variable, and raises if the variable does not start with the batch axes."""
    shape, dtype = type_of(value)
    batch_ndim = len(batch_shape)
    if shape[:batch_ndim] != batch_shape:
        raise CheckpointError(
            f"The checkpoint is batched, as by `vmap`, with the leading axes {list(batch_shape)}, but {label(key)} has "
            f"the shape {list(shape)}. Give `variables_like` for all members; `jax.eval_shape` of their `init` is "
            "enough. After `pmap`, `replicate` them; or `unreplicate` before you save. For another number of members, "
            "such as DiLoCo's workers, restore the stored number first, and then pick or repeat them: "
            "jax.tree.map(lambda x: x[jnp.array([0, 1, 0, 1])], (restored.variables, restored.state))."
        )
    sharding = concrete_sharding(value)
    member_sharding = None
    if isinstance(sharding, NamedSharding):
        member_spec = tuple(sharding.spec)[batch_ndim:]
        if any(member_spec):
            member_sharding = NamedSharding(sharding.mesh, PartitionSpec(*member_spec))
    return jax.ShapeDtypeStruct(shape[batch_ndim:], dtype, sharding=member_sharding)


def _with_stored_normuon_axes(plan: Plan, records: Sequence[Record]) -> Plan:
    """Returns a plan under which NorMuon's stored state goes on along the axes that it was made for.

    Up to format 2, NorMuon read every matrix as (in, out), even one that its module declares as (out, in). Such a
    variable loses its declared axes if its stored `nu` fits only without them.
    """
    nu_records = [record for record in records if record.slot.algorithm == "normuon" and record.slot.name == "nu"]
    stored_shapes = {record.slot.leaf: record.shape for record in nu_records}
    outputs_first = Matrix(rows=(1,), columns=(0,))
    transposed_keys = {leaf.variable.key for leaf in plan.leaves if leaf.metadata.matrix == outputs_first}
    if not stored_shapes or not transposed_keys:
        return plan
    fit_as_before = _variables_whose_nu_fits(_without_matrix_axes(plan, transposed_keys), stored_shapes)
    fit_as_declared = _variables_whose_nu_fits(plan, stored_shapes)
    return _without_matrix_axes(plan, fit_as_before - fit_as_declared)


def _without_matrix_axes(plan: Plan, keys: set[LeafKey]) -> Plan:
    """Returns the plan as it would be if the modules of these variables declared no rows and columns."""
    variables = []
    for key, variable in plan.variables.items():
        if key in keys:
            variable = variable._replace(metadata=variable.metadata._replace(matrix=None))
        variables.append(variable)
    return dataclasses.replace(plan, leaves=routing.route(plan.config, variables).leaves)


def _variables_whose_nu_fits(plan: Plan, stored_shapes: Mapping[LeafKey | None, Shape]) -> set[LeafKey]:
    keys = set()
    for array_spec in state_spec.of(plan).entries:
        slot = array_spec.slot
        if slot.leaf and slot.name == "nu" and stored_shapes.get(slot.leaf) == array_spec.shape:
            keys.add(plan.by_key[slot.leaf].variable.key)
    return keys
