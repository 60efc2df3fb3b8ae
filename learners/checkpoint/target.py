"""What a restore fills: a run's variables and state, with their types and shardings."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from learners.checkpoint.manifest import Record
from learners.checkpoint.migration import Migration, variable_slot
from learners.checkpoint.storage.store import Request
from learners.config.schema import Config
from learners.core.plan import RNGS, Flat, Key, Plan, PyTree, Shape, label
from learners.core.planning import blueprint
from learners.errors import CheckpointError, listing
from learners.variables import shardings
from learners.variables.binding import Binding, bind
from learners.variables.containers import Value, Variables, type_of
from learners.variables.state import LearnerState, assemble


class Target:
    """If the stored run was batched by `vmap`, the plan is that of one member, as it is inside `vmap`."""

    def __init__(self, config: Config, like: PyTree, fields: Flat, records: Sequence[Record]) -> None:
        self.variables = Variables(like)
        self._like = self.variables.leaves | fields
        self.batch = max((record.batch for record in records), key=len, default=())
        shared = {record.slot.leaf for record in records if record.slot.is_variable and not record.batch}
        self._batched = {key: x for key, x in self.variables.leaves.items() if key[0] != RNGS and key not in shared}
        if not self.batch:
            self._batched = {}
        members = {key: _member(key, value, self.batch) for key, value in self._batched.items()}
        self._binding = bind(config, self.variables.rebuild(members) if members else like)
        self.plan = self._binding.plan
        self.types = self._like | members
        """For each variable and field, a value of its type in one member."""

        self.replicated, self._batch_spec = self._binding.replicated, (None,) * len(self.batch)
        if members:
            own = [shardings.own_sharding(value) for value in self._batched.values()]
            on_mesh = next((each for each in own if isinstance(each, NamedSharding)), None)
            if on_mesh is not None:
                self.replicated = NamedSharding(on_mesh.mesh, PartitionSpec())
                self._batch_spec = (*on_mesh.spec, *self._batch_spec)[: len(self.batch)]
            elif self._binding.mesh is None:
                self.replicated = next(filter(None, own), self.replicated)
        self.shardings = self._binding.variable_shardings() | {
            k: self._binding.sharding_for(x) for k, x in fields.items()
        }
        """For each variable and field."""
        if members:
            self.shardings = {key: self._as_given(value) for key, value in self._like.items()}

    def _as_given(self, value: Value) -> Sharding:
        own = shardings.own_sharding(value)
        return own if isinstance(own, NamedSharding) else self.replicated

    def _sharding_of(self, entry: blueprint.Entry) -> Sharding:
        spec = PartitionSpec(*self._batch_spec, *(entry.spec or ())) if self.batch else entry.spec
        return entry._replace(spec=spec).sharding(self.replicated)

    def requests(self, migration: Migration) -> list[Request]:
        """One for each of the migration's sources."""
        slots = {key: variable_slot(migration.plan, key) for key in self._like}
        new = [key for key in self._like if slots[key] not in migration.sources]
        abstract = [label(key) for key in new if isinstance(self._like[key], jax.ShapeDtypeStruct)]
        if abstract:
            raise CheckpointError(f"The checkpoint lacks {listing(abstract)}. Give real values in `variables_like`.")
        targets = {slots[key]: (type_of(value)[1], self.shardings[key]) for key, value in self._like.items()}
        for entry in blueprint.of(migration.plan).entries:
            source = migration.sources.get(entry.slot)
            is_shared = source is not None and source.batch != self.batch  # it is broadcast once it is read
            targets[entry.slot] = entry.dtype, self.replicated if is_shared else self._sharding_of(entry)
        return [Request(record, *targets[slot]) for slot, record in migration.sources.items()]

    def fill(self, migration: Migration, read: Sequence[Value]) -> tuple[Flat, LearnerState]:
        """The variables and fields, and the state, from the answers to `requests`. What is new starts as in `init`."""
        plan, arrays = migration.plan, dict(zip(migration.sources, read, strict=True))
        leaves = {}
        for key, value in self._like.items():
            slot = variable_slot(plan, key)
            leaves[key] = arrays[slot] if slot in arrays else jax.device_put(value, self.shardings[key])
        entries = blueprint.of(plan).entries
        missing = tuple(index for index, entry in enumerate(entries) if entry.slot not in arrays)
        if missing:
            fresh = self._first_values(plan, missing, leaves)
            arrays |= zip((entries[index].slot for index in missing), fresh, strict=True)
        state = [arrays[entry.slot] for entry in entries]
        if self.batch:
            state = [self._whole(entry, array) for entry, array in zip(entries, state, strict=True)]
        return leaves, assemble(plan, state)

    def _whole(self, entry: blueprint.Entry, array: jax.Array) -> jax.Array:
        if array.shape != self.batch + entry.shape:
            array = jnp.broadcast_to(array, self.batch + entry.shape)
        return jax.device_put(array, self._sharding_of(entry))

    def _first_values(self, plan: Plan, wanted: tuple[int, ...], leaves: Mapping[Key, Value]) -> Sequence[Value]:
        binding = _copying(dataclasses.replace(self._binding, plan=plan))

        def first_values(batched: Flat) -> Sequence[Value]:
            return binding.first_values(wanted, {**leaves, **batched})

        for _ in self.batch:
            first_values = jax.vmap(first_values)
        return first_values({key: leaves[key] for key in self._batched})


def _member(key: Key, value: Value, batch: Shape) -> jax.ShapeDtypeStruct:
    shape, dtype = type_of(value)
    if shape[: len(batch)] != batch:
        raise CheckpointError(
            f"The checkpoint is batched, as by `vmap`, with the leading axes {list(batch)}, but {label(key)} has the "
            f"shape {list(shape)}. Give `variables_like` for all members; `jax.eval_shape` of their `init` is enough."
        )
    own = shardings.own_sharding(value)
    spec = tuple(own.spec)[len(batch) :] if isinstance(own, NamedSharding) else ()
    sharding = NamedSharding(own.mesh, PartitionSpec(*spec)) if isinstance(own, NamedSharding) and any(spec) else None
    return jax.ShapeDtypeStruct(shape[len(batch) :], dtype, sharding=sharding)


def _copying(binding: Binding) -> Binding:
    """Makes averages start as copies. Zeros would count as data in an average that is already under way."""
    config = binding.plan.config
    averages = {name: average.model_copy(update={"init": "copy"}) for name, average in config.averages.items()}
    plan = dataclasses.replace(binding.plan, config=config.model_copy(update={"averages": averages}))
    return dataclasses.replace(binding, plan=plan)
