"""What a save stores: each array of a run, with its record."""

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
from learners.core.plan import Flat, LeafKey, Plan, PyTree, Shape
from learners.core.planning import state_spec
from learners.core.state import Slot
from learners.errors import CheckpointError, listing
from learners.flax.nnx_optimizer import Optimizer
from learners.flax.train_state import TrainState, learner_variables
from learners.variables import replication
from learners.variables.containers import Variables, as_array, type_of
from learners.variables.learner_state import LearnerState, arrays_of, caught_up


class Snapshot(NamedTuple):
    state: LearnerState
    records: tuple[Record, ...]
    """Without their checksums."""
    values: list[Array]
    counter: jax.Array
    """The TrainState's `step`, or else the state's."""

    @property
    def step_offset(self) -> Any:
        offset = None if self.counter is self.state.step else self.counter - self.state.step
        return offset.tolist() if offset is not None and offset.any() else 0

    @property
    def step(self) -> int:
        step = self.counter
        first, last = (int(step.min()), int(step.max())) if step.ndim else (int(step),) * 2
        if first != last:
            raise CheckpointError(f"The members of this batched state are at steps {first} to {last}. Pass `step=`.")
        return first

    @property
    def frozen(self) -> set[Record]:
        return {record for record in self.records if record.slot.leaf in self.state.plan.frozen and record.size}


def take(variables: PyTree, state: LearnerState | Optimizer | None, extra: Mapping[Slot, Array]) -> Snapshot:
    """From `(variables, state)`, a TrainState, or `(model, optimizer)`."""
    fields: Flat = {}
    counter = as_array(variables.step) if isinstance(variables, TrainState) else None
    if isinstance(variables, TrainState):
        if not isinstance(state, LearnerState | None):
            raise TypeError(f"A TrainState holds its own state. To number the checkpoint, pass step={state!r:.20}.")
        variables, state, fields = learner_variables(variables), variables.opt_state, fields_of(variables).leaves
    elif isinstance(state, Optimizer):
        variables, state = state.view(variables).variables, state.state
    if not isinstance(state, LearnerState):
        raise TypeError("Call save(variables, state), save(train_state) or save(model, optimizer).")
    if isinstance(state.step, jax.core.Tracer):
        raise CheckpointError(
            "`save` cannot run under `jit` or `vmap`. Call it outside: a batched state is saved whole."
        )
    plan, view, batch = state.plan, Variables(variables), jnp.shape(state.step)
    if not batch and any(group.replica > 0 for group in groups_of(arrays_of(state).learners)):
        raise CheckpointError(
            "This state is in the middle of a group of `accumulate`, and holds the gradients of only one replica. Save "
            "it with its axis of devices, without `unreplicate`; or save after a call whose metric `updated` is 1."
        )
    members = _members(plan, view, batch)
    one_member = Variables(view.rebuild(members)) if members else view
    one_member.check(plan)
    replication.check_arrays(plan, state, view.leaves)
    state = caught_up(state, view.leaves)

    rows: list[tuple[Slot, Array, Shape]] = []
    for key, value in (view.leaves | fields).items():
        rows.append((variable_slot(plan, key), as_array(value), batch if key in members else ()))
    for entry, value in zip(state_spec.of(plan).entries, jax.tree.leaves(state), strict=True):
        rows.append((entry.slot, as_array(value), batch if batch and jnp.shape(value) != entry.shape else ()))
    rows += [(slot, value, ()) for slot, value in extra.items()]
    records = tuple(
        with_layers(plan, Record(f"a{index}", slot, x.shape[len(axes) :], *type_names(x.dtype), 0, batch=axes))
        for index, (slot, x, axes) in enumerate(rows)
    )
    records = tuple(record._replace(sides=matrices.sides(plan, record.slot)) for record in records)
    values = [jax.random.key_data(x) if record.prng else x for record, (_, x, _) in zip(records, rows, strict=True)]
    return Snapshot(state, records, values, state.step if counter is None else counter)


def check_hosts_agree(run: Snapshot, extra: Any) -> None:
    """Refuses values that each host holds for itself, if they differ. Only process 0's would be stored."""
    if jax.process_count() == 1:
        return
    pairs = zip(run.records, run.values, strict=True)
    local = {record.slot: x for record, x in pairs if isinstance(x, np.ndarray) or x.is_fully_addressable}
    names = [slot.name if slot.kind == EXTRA else describe(slot) for slot in local]
    sums = dict(zip(names, checksums(local.values()), strict=True))
    sums["extra"] = zlib.crc32(json.dumps(extra, sort_keys=True).encode())
    first, *others = hosts.from_all(sums)
    differing = sorted({name for other in others for name, _ in first.items() ^ other.items()})
    if differing:
        raise CheckpointError(
            f"The hosts hold different values for {listing(differing, separator='; ')}, and a restore would give all "
            "of them process 0's. Gather each host's own with `jax.experimental.multihost_utils.process_allgather`, or "
            "after `pmap` make global arrays with its `host_local_array_to_global_array`."
        )


def fields_of(train_state: TrainState | None) -> Variables:
    """The array fields that a subclass of TrainState adds."""
    fields = dataclasses.fields(train_state) if train_state else ()
    own = [
        f.name for f in fields if f.name not in TrainState.__dataclass_fields__ and f.metadata.get("pytree_node", True)
    ]
    return Variables({FIELDS: {name: getattr(train_state, name) for name in own}}, "TrainState")


def _members(plan: Plan, view: Variables, batch: Shape) -> dict[LeafKey, jax.ShapeDtypeStruct]:
    """One member's type, for each variable that is batched. The members share the others."""
    members = {}
    for key, value in view.leaves.items() if batch else ():
        shape, dtype = type_of(value)
        if key in plan.variables and shape == batch + plan.variables[key].shape:
            members[key] = jax.ShapeDtypeStruct(shape[len(batch) :], dtype)
    return members
