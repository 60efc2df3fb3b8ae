"""What a restore fills: a run's variables and state, with their types and shardings."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from learners.arrays.codec import Scaled
from learners.checkpoint import splicing
from learners.checkpoint.manifest import Record
from learners.checkpoint.matching import variable_slot
from learners.checkpoint.migration import Migration
from learners.checkpoint.splicing import Splice
from learners.checkpoint.storage.store import Request
from learners.config.schema import Config
from learners.errors import CheckpointError, listing
from learners.plan import RNGS, Flat, Key, Matrix, Plan, PyTree, Shape, label
from learners.planning import blueprint, routing
from learners.planning.blueprint import Entry
from learners.state import Slot
from learners.variables.binding import Binding, bind
from learners.variables.containers import Value, Variables, type_of
from learners.variables.shardings import own_sharding
from learners.variables.state import LearnerState, assemble


def target_for(config: Config, like: PyTree, fields: Flat, records: Sequence[Record]) -> "Target":
    batch = max((record.batch for record in records), key=len)
    if not batch:
        return Target(config, like, fields, records)
    stored = {record.slot.leaf: record.batch for record in records if record.slot.is_variable}

    def is_batched(key: Key, value: Value) -> bool:
        return bool(stored[key]) if key in stored else key[0] != RNGS and type_of(value)[0][: len(batch)] == batch

    batched = [key for key, value in Variables(like).leaves.items() if is_batched(key, value)]
    return _BatchedTarget(config, like, fields, records, batch, batched)


class Target:
    """Says what to read for a migration, and makes the run of it.

    Attributes:
        types: for each variable and each field of a TrainState, a value of its type, as the plan sees it.
        replicated: on the variables' devices.
    """

    def __init__(self, config: Config, like: PyTree, fields: Flat, records: Sequence[Record]) -> None:
        binding = bind(config, like)
        self._binding = binding = dataclasses.replace(binding, plan=_with_stored_rows(binding.plan, records))
        self.plan, self.variables, self.replicated = binding.plan, binding.variables, binding.replicated
        self._given = self.types = binding.variables.leaves | fields
        self._shardings = binding.variable_shardings() | {key: binding.sharding_for(x) for key, x in fields.items()}

    def requests(self, migration: Migration) -> list[Request]:
        """One for each source that is a stored array, and then one for each array that layers are taken from."""
        new = [key for key in self._given if _needs_first_value(migration, variable_slot(migration.plan, key))]
        abstract = [label(key) for key in new if isinstance(self._given[key], jax.ShapeDtypeStruct)]
        if abstract:
            raise CheckpointError(f"The checkpoint lacks {listing(abstract)}. Give real values in `variables_like`.")
        targets, whole = self._targets(migration), []
        spliced: dict[Record, Request] = {}
        for slot, source in migration.sources.items():
            if not isinstance(source, Splice):
                whole.append(Request(source, *targets[slot]))
                continue
            for span in source.spans:
                sharding = splicing.sharding_to_read(source, span, targets[slot][1])
                dtype = span.record.type if span.record.fits_jax else targets[slot][0]
                spliced.setdefault(span.record, Request(span.record, dtype, sharding))
                if span.record.scale:
                    spliced[span.record.scale] = Request(span.record.scale, span.record.scale.type, self.replicated)
        return [*whole, *spliced.values()]

    def _targets(self, migration: Migration) -> dict[Slot, tuple[np.dtype, Sharding]]:
        plan, sources = migration.plan, migration.sources
        targets = {variable_slot(plan, key): (type_of(x)[1], self._shardings[key]) for key, x in self._given.items()}
        for entry in blueprint.of(plan).entries:
            if entry.slot in sources:
                targets[entry.slot] = entry.dtype, self._sharding_to_read(entry, sources[entry.slot])
        return targets

    def fill(self, migration: Migration, read: Sequence[Value]) -> tuple[Flat, LearnerState]:
        """The variables and fields, and the state, from the answers to `requests`. What is new starts as in `init`."""
        plan, targets = migration.plan, self._targets(migration)
        splices = {slot: source for slot, source in migration.sources.items() if isinstance(source, Splice)}
        arrays = dict(zip((slot for slot in migration.sources if slot not in splices), read, strict=False))
        spliced = (span.record for splice in splices.values() for span in splice.spans)
        records = dict.fromkeys(each for record in spliced for each in (record, record.scale) if each)
        stored = dict(zip(records, read[len(arrays) :], strict=True))

        def finished(slot: Slot) -> jax.Array:
            if slot not in splices:
                return arrays[slot]
            return splicing.make(splices[slot], stored, arrays.get(slot), *targets[slot])

        slots = {key: variable_slot(plan, key) for key in self._given}
        for key, slot in slots.items():
            if _needs_first_value(migration, slot):
                arrays[slot] = jax.device_put(self._given[key], self._shardings[key])
        leaves = {key: finished(slot) for key, slot in slots.items()}
        entries = blueprint.of(plan).entries
        missing = tuple(index for index, entry in enumerate(entries) if _needs_first_value(migration, entry.slot))
        if missing:
            binding = dataclasses.replace(self._binding, plan=plan).with_copying_averages()
            fresh = self._first_values(binding, missing, leaves)
            arrays |= zip((entries[index].slot for index in missing), fresh, strict=True)
        for codes, scale in itertools.pairwise(entries):
            if codes.has_scale and codes.slot.leaf and codes.slot in splices:
                splice, axis = splices.pop(codes.slot), plan.by_key[codes.slot.leaf].layer_axis
                gaps = Scaled(arrays[codes.slot], arrays[scale.slot]) if splice.has_gaps else None
                shardings = targets[codes.slot][1], self._sharding_to_read(scale, splice)
                made = splicing.make_quantized(splice, stored, gaps, codes.dtype, axis, shardings)
                arrays[codes.slot], arrays[scale.slot] = made
        return leaves, assemble(plan, (self._placed(entry, finished(entry.slot)) for entry in entries))

    def _sharding_to_read(self, entry: Entry, source: Record | Splice) -> Sharding:
        return entry.sharding(self.replicated)

    def _first_values(self, binding: Binding, wanted: tuple[int, ...], leaves: Flat) -> Sequence[Value]:
        return binding.first_values(wanted, leaves)

    def _placed(self, entry: Entry, array: jax.Array) -> jax.Array:
        return array


class _BatchedTarget(Target):
    """For a run under `vmap`. Its plan is that of one member, and its state is split by member as its variables are."""

    def __init__(
        self, config: Config, like: PyTree, fields: Flat, records: Sequence[Record], batch: Shape, batched: list[Key]
    ) -> None:
        whole = Variables(like)
        self._batch, self._batched = batch, batched
        member = whole.rebuild({key: _member(key, whole.leaves[key], batch) for key in batched})
        super().__init__(config, member, fields, records)
        self.variables, self._given = whole, whole.leaves | fields

        own = {key: own_sharding(value) for key, value in self._given.items()}
        on_mesh = {key: sharding for key, sharding in own.items() if isinstance(sharding, NamedSharding)}
        first = next((on_mesh[key] for key in self._batched if key in on_mesh), None)
        if first is not None:
            self.replicated = NamedSharding(first.mesh, PartitionSpec())
        elif self._binding.mesh is None:
            self.replicated = next(filter(None, own.values()), self.replicated)
        self._batch_spec = (*(first.spec if first else ()), *[None] * len(batch))[: len(batch)]
        self._shardings = {key: on_mesh.get(key, self.replicated) for key in self._given}

    def _sharding_of(self, entry: Entry) -> Sharding:
        return entry._replace(spec=PartitionSpec(*self._batch_spec, *(entry.spec or ()))).sharding(self.replicated)

    def _sharding_to_read(self, entry: Entry, source: Record | Splice) -> Sharding:
        return self._sharding_of(entry) if source.batch else self.replicated

    def _first_values(self, binding: Binding, wanted: tuple[int, ...], leaves: Flat) -> Sequence[Value]:
        def first_values(batched: Flat) -> Sequence[Value]:
            return binding.first_values(wanted, leaves | batched)

        for _ in self._batch:
            first_values = jax.vmap(first_values)
        return first_values({key: leaves[key] for key in self._batched})

    def _placed(self, entry: Entry, array: jax.Array) -> jax.Array:
        if array.shape != self._batch + entry.shape:  # it starts from a variable that the members share
            array = jnp.broadcast_to(array, self._batch + entry.shape)
        return jax.device_put(array, self._sharding_of(entry))


def _with_stored_rows(plan: Plan, records: Sequence[Record]) -> Plan:
    """Up to format 2, NorMuon read every matrix as (in, out). State of that shape goes on as it was made."""
    stored = {x.slot.leaf: x.shape for x in records if x.slot.algorithm == "normuon" and x.slot.name == "nu"}
    turned = {leaf.variable.key for leaf in plan.leaves if leaf.facts.matrix == Matrix((1,), (0,))}
    if not stored or not turned:
        return plan

    def as_before(keys: set[Key]) -> Plan:
        variables = [
            x._replace(facts=x.facts._replace(matrix=None)) if key in keys else x for key, x in plan.variables.items()
        ]
        return dataclasses.replace(plan, leaves=routing.route(plan.config, variables).leaves)

    def fitting(plan: Plan) -> set[Key]:
        slots = [
            e.slot for e in blueprint.of(plan).entries if e.slot.name == "nu" and stored.get(e.slot.leaf) == e.shape
        ]
        return {plan.by_key[slot.leaf].variable.key for slot in slots if slot.leaf}

    return as_before(fitting(as_before(turned)) - fitting(plan))


def _needs_first_value(migration: Migration, slot: Slot) -> bool:
    source = migration.sources.get(slot)
    return source is None or (isinstance(source, Splice) and source.has_gaps)


def _member(key: Key, value: Value, batch: Shape) -> jax.ShapeDtypeStruct:
    shape, dtype = type_of(value)
    if shape[: len(batch)] != batch:
        raise CheckpointError(
            f"The checkpoint is batched, as by `vmap`, with the leading axes {list(batch)}, but {label(key)} has the "
            f"shape {list(shape)}. Give `variables_like` for all members; `jax.eval_shape` of their `init` is enough. "
            "After `pmap`, `replicate` them; or `unreplicate` before you save."
        )
    own = own_sharding(value)
    spec = tuple(own.spec)[len(batch) :] if isinstance(own, NamedSharding) else ()
    sharding = NamedSharding(own.mesh, PartitionSpec(*spec)) if isinstance(own, NamedSharding) and any(spec) else None
    return jax.ShapeDtypeStruct(shape[len(batch) :], dtype, sharding=sharding)
