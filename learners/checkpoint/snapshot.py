"""Collects what a save stores: each array of a run, with the record that describes it."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from learners.checkpoint.manifest import EXTRA, FIELDS, Record, type_names, with_layers
from learners.checkpoint.migration.matching import variable_slot
from learners.checkpoint.storage import hosts
from learners.core.arrays.checksums import Array, checksums
from learners.core.gradients.accumulation import groups_of
from learners.core.parts import describe, matrices
from learners.core.plan import Flat, LeafKey, Plan, PyTree, Shape, label
from learners.core.planning import state_spec
from learners.core.state import Slot
from learners.errors import CheckpointError, listing
from learners.flax.nnx_optimizer import Optimizer
from learners.flax.train_state import TrainState, learner_variables
from learners.variables import replication
from learners.variables.containers import Value, Variables, as_array, type_of
from learners.variables.learner_state import LearnerState, arrays_of, caught_up


class Snapshot(NamedTuple):
    """The arrays of a run at one step, ready to be written."""

    state: LearnerState
    records: tuple[Record, ...]
    """A record for each array, still without its checksum."""
    values: list[Array]
    """The array for each record. PRNG keys are replaced by their data."""
    counter: jax.Array
    """The TrainState's `step`, or else the state's."""

    @property
    def step_offset(self) -> Any:
        """How far the TrainState's `step` is ahead of the state's. Nested lists for a batched run, unless all are 0."""
        if self.counter is self.state.step:
            return 0
        offset = self.counter - self.state.step
        return offset.tolist() if offset.any() else 0

    @property
    def step(self) -> int:
        """The number to save under by default. All members of a batched run must agree on it."""
        if self.counter.ndim == 0:
            return int(self.counter)
        first = int(self.counter.min())
        last = int(self.counter.max())
        if first != last:
            raise CheckpointError(f"The members of this batched state are at steps {first} to {last}. Pass `step=`.")
        return first

    @property
    def frozen(self) -> set[Record]:
        """The records of the frozen variables, apart from empty ones."""
        return {record for record in self.records if record.slot.leaf in self.state.plan.frozen and record.size}


class _SlottedArray(NamedTuple):
    """An array to store, with its meaning."""

    slot: Slot
    value: Array
    batch_shape: Shape = ()
    """The leading axes that `vmap` added."""


def take(variables: PyTree, state: LearnerState | Optimizer | None, extra: Mapping[Slot, Array]) -> Snapshot:
    """Returns the snapshot of `(variables, state)`, a TrainState, or `(model, optimizer)`, with `extra`."""
    fields: Flat = {}
    counter = None
    if isinstance(variables, TrainState):
        train_state = variables
        counter = as_array(train_state.step)
        if not isinstance(state, LearnerState | None):
            raise TypeError(f"A TrainState holds its own state. To number the checkpoint, pass step={state!r:.20}.")
        variables = learner_variables(train_state)
        state = train_state.opt_state
        fields = fields_of(train_state).leaves
    elif isinstance(state, Optimizer):
        optimizer = state
        variables = optimizer.view(variables).variables
        state = optimizer.state
    if not isinstance(state, LearnerState):
        raise TypeError(
            "Call save(variables, state), save(train_state) or save(model, optimizer), with the TrainState or the "
            "Optimizer of `learners`. Put further arrays into the fields of a TrainState subclass, or into `extra=`."
        )
    if isinstance(state.step, jax.core.Tracer):
        raise CheckpointError(
            "`save` cannot run under `jit` or `vmap`. Call it outside: a batched state is saved whole."
        )

    plan = state.plan
    view = Variables(variables)
    batch_shape = jnp.shape(state.step)
    if not batch_shape:
        _check_has_all_gradients(state)
    member_types = _member_types(plan, view, batch_shape)
    one_member = Variables(view.rebuild(member_types)) if member_types else view
    one_member.check(plan)
    replication.check_arrays(plan, state, view.leaves)
    state = caught_up(state, view.leaves)

    arrays = []
    for key, value in (view.leaves | fields).items():
        _check_fits_jax(key, value)
        is_batched = key in member_types
        arrays.append(_SlottedArray(variable_slot(plan, key), as_array(value), batch_shape if is_batched else ()))
    for array_spec, value in zip(state_spec.of(plan).entries, jax.tree.leaves(state), strict=True):
        is_batched = bool(batch_shape) and jnp.shape(value) != array_spec.shape
        arrays.append(_SlottedArray(array_spec.slot, as_array(value), batch_shape if is_batched else ()))
    arrays += [_SlottedArray(slot, value) for slot, value in extra.items()]

    records = []
    values = []
    for index, array in enumerate(arrays):
        record = _make_record(plan, f"a{index}", array)
        records.append(record)
        values.append(jax.random.key_data(array.value) if record.prng else array.value)
    return Snapshot(state, tuple(records), values, state.step if counter is None else counter)


def _check_fits_jax(key: LeafKey, value: Value) -> None:
    """Refuses integers on the host that would wrap around as a JAX array, which by default has 32 bits."""
    if not isinstance(value, int | np.integer | np.ndarray):
        return
    array = np.asarray(value)
    _, dtype = type_of(array)
    if np.issubdtype(dtype, np.integer) and dtype != array.dtype and (array.astype(dtype) != array).any():
        raise CheckpointError(
            f"{label(key)} holds integers that do not fit JAX's {dtype}. Save it in `extra=`, which keeps 64 bits."
        )


def _check_has_all_gradients(state: LearnerState) -> None:
    """Checks that an unbatched state was not cut out of replicas that have each accumulated their own gradients."""
    if any(group.replica > 0 for group in groups_of(arrays_of(state).learners)):
        raise CheckpointError(
            "This state is in the middle of a group of `accumulate`, and holds the gradients of only one replica. Save "
            "it with its axis of devices, without `unreplicate`; or save after a call whose metric `updated` is 1."
        )


def _member_types(plan: Plan, view: Variables, batch_shape: Shape) -> dict[LeafKey, jax.ShapeDtypeStruct]:
    """Returns the type that each batched variable has in one member of the run. The members share the others."""
    if not batch_shape:
        return {}
    member_types = {}
    for key, value in view.leaves.items():
        shape, dtype = type_of(value)
        if key in plan.variables and shape == batch_shape + plan.variables[key].shape:
            member_types[key] = jax.ShapeDtypeStruct(shape[len(batch_shape) :], dtype)
    return member_types


def _make_record(plan: Plan, name: str, array: _SlottedArray) -> Record:
    member_shape = array.value.shape[len(array.batch_shape) :]
    dtype_name, prng = type_names(array.value.dtype)
    sides = matrices.sides(plan, array.slot)
    record = Record(name, array.slot, member_shape, dtype_name, prng, batch=array.batch_shape, sides=sides)
    return with_layers(plan, record)


def check_hosts_agree(run: Snapshot, extra: Any) -> None:
    """Checks that `extra` and every array that is not global are the same on all hosts. Only process 0's are stored."""
    if jax.process_count() == 1:
        return
    local_arrays = {}
    for record, value in zip(run.records, run.values, strict=True):
        if isinstance(value, np.ndarray) or value.is_fully_addressable:
            local_arrays[record.slot] = value
    names = [slot.name if slot.kind == EXTRA else describe(slot) for slot in local_arrays]
    sums = dict(zip(names, checksums(local_arrays.values()), strict=True))
    sums["extra"] = zlib.crc32(json.dumps(extra, sort_keys=True).encode())

    first_sums, *other_hosts_sums = hosts.gather_json(sums)
    differing: set[str] = set()
    for other_sums in other_hosts_sums:
        differing.update(name for name, _ in first_sums.items() ^ other_sums.items())
    if differing:
        raise CheckpointError(
            f"The hosts hold different values for {listing(sorted(differing), separator='; ')}, and a restore would "
            "give all of them process 0's. Gather each host's own with "
            "`jax.experimental.multihost_utils.process_allgather`, or after `pmap` make global arrays with its "
            "`host_local_array_to_global_array`."
        )


def fields_of(train_state: TrainState | None) -> Variables:
    """Returns the array fields that a subclass of TrainState adds, as the collection `FIELDS`."""
    added_fields = {}
    if train_state:
        for field in dataclasses.fields(train_state):
            is_added = field.name not in TrainState.__dataclass_fields__
            if is_added and field.metadata.get("pytree_node", True):
                added_fields[field.name] = getattr(train_state, field.name)
    return Variables({FIELDS: added_fields}, "TrainState")
