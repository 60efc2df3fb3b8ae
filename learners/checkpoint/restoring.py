"""A run's variables and state out of one step, with their types and shardings. What is new starts as in `init`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from learners.checkpoint.manifest import Manifest, Read, Record
from learners.checkpoint.migration.assembly import Wanted, assemble, first_values, lacking
from learners.checkpoint.migration.matching import Matching, variable_slot
from learners.checkpoint.migration.record_index import Span, Stored
from learners.config.schema import Config
from learners.config.selector import fullmatch
from learners.core.arrays import codec
from learners.core.arrays.codec import is_scaled
from learners.core.plan import RNGS, Flat, LeafKey, Matrix, Plan, PyTree, Shape, label
from learners.core.planning import routing, stacks, state_spec
from learners.core.planning.state_spec import ArraySpec
from learners.core.state import Slot
from learners.errors import CheckpointError
from learners.variables.binding import bind
from learners.variables.containers import Value, Variables, type_of
from learners.variables.learner_state import LearnerState
from learners.variables.shardings import own_sharding


class Restoring:
    """Under `vmap`, the plan is that of one member, and the state is split by member as the variables are.

    Attributes:
        replicated: on the variables' devices.
        not_repeated: the renames that would have changed something, had the step not been through them.
    """

    def __init__(
        self, config: Config, like: PyTree, fields: Flat, manifest: Manifest, rename: Mapping[str, Any]
    ) -> None:
        self.variables, records = Variables(like), manifest.records
        self._given, self._batch = self.variables.leaves | fields, max((record.batch for record in records), key=len)
        members = _members(self.variables, records, self._batch)
        binding = bind(config, self.variables.rebuild(members) if members else like)
        self._batched, self._batch_spec, self.replicated = list(members), (None,) * len(self._batch), binding.replicated
        self._shardings = binding.variable_shardings() | {key: binding.sharding_for(x) for key, x in fields.items()}
        if self._batch:
            self._place_members(has_mesh=binding.mesh is not None)

        # Scanned or not, both sides are matched as their unrolled twins.
        plan = _with_stored_rows(binding.plan, records)
        types = {key: type_of(x) for key, x in self._given.items() if key not in plan.types} | plan.unrolled.types
        self._matching, self.not_repeated = _match_once(manifest, plan, types, rename)
        self.report, plan = self._matching.report(), stacks.with_cohorts(plan, self._matching.plan.cohorts)
        self._plan, self._binding = plan, dataclasses.replace(binding, plan=plan).with_copying_averages()

    @property
    def records(self) -> list[Record]:
        """The stored arrays that it reads."""
        return [span.record for span in map(self._matching.stored.span, self._matching.sources.values()) if span]

    def _place_members(self, has_mesh: bool) -> None:
        own = {key: own_sharding(value) for key, value in self._given.items()}
        on_mesh = {key: sharding for key, sharding in own.items() if isinstance(sharding, NamedSharding)}
        first = next((on_mesh[key] for key in self._batched if key in on_mesh), None)
        if first is not None:
            self.replicated = NamedSharding(first.mesh, PartitionSpec())
            self._batch_spec = (*first.spec, *self._batch_spec)[: len(self._batch)]
        elif not has_mesh:
            self.replicated = next(filter(None, own.values()), self.replicated)
        self._shardings = {key: on_mesh.get(key, self.replicated) for key in self._given}

    def _spans(self, slots: Iterable[Slot]) -> list[Span | None]:
        return [self._matching.stored.span(self._matching.sources.get(slot)) for slot in slots]

    def leaves(self, read: Read) -> Flat:
        """The variables, and the fields of a TrainState."""
        wanted, twin = {}, self._matching.plan
        for key, value in self._given.items():
            leaves = self._plan.within.get(key, [])
            keys = [member.key for leaf in leaves for member in leaf.members] or [key]
            like = jax.ShapeDtypeStruct(*type_of(value), sharding=self._shardings[key])
            spans = self._spans(variable_slot(twin, each) for each in keys)
            wanted[key] = Wanted(like, spans, leaves[0].layer_axis if leaves else None)
        return assemble(read, wanted, first_values(self._given, self._shardings, lacking(wanted)))

    def state(self, read: Read, leaves: Flat) -> LearnerState:
        def spans_of(entry: ArraySpec) -> list[Span | None]:
            leaf = self._plan.by_key[entry.slot.leaf] if entry.slot.leaf else None
            return self._spans([entry.slot._replace(leaf=x.key) for x in leaf.members] if leaf else [entry.slot])

        likes = list(map(self._like, state_spec.of(self._plan).entries))
        return assemble_state(self._plan, likes, spans_of, read, lambda indices: self._first_state(indices, leaves))

    def _like(self, entry: ArraySpec) -> jax.ShapeDtypeStruct:
        placed = entry._replace(spec=PartitionSpec(*self._batch_spec, *(entry.spec or ()))) if self._batch else entry
        return jax.ShapeDtypeStruct(self._batch + entry.shape, entry.dtype, sharding=placed.sharding(self.replicated))

    def _first_state(self, indices: tuple[int, ...], leaves: Flat) -> Sequence[Value]:
        def first_state(batched: Flat) -> Sequence[Value]:
            return self._binding.first_values(indices, leaves | batched)

        for size in reversed(self._batch):
            first_state = jax.vmap(first_state, axis_size=size)
        return first_state({key: leaves[key] for key in self._batched})


def assemble_state(
    plan: Plan,
    likes: Sequence[jax.ShapeDtypeStruct],
    spans_of: Callable[[ArraySpec], list[Span | None]],
    read: Read,
    first_state: Callable[[tuple[int, ...]], Sequence[Value]],
) -> LearnerState:
    """Reads each array of a plan's state into its shards.

    Args:
        likes: the type and sharding of each entry of the blueprint.
        spans_of: says where an entry is stored, or each of its layers.
        first_state: makes the entries with these indices, for what is not stored.
    """
    whole = state_spec.of(plan)
    numbered, structure = jax.tree.flatten(whole.assemble(range(len(whole.entries))), is_leaf=is_scaled)
    wanted = {}
    for indices in numbered:  # of an array, or of codes and their scales
        entry = whole.entries[codec.without_scales(indices)]
        leaf = plan.by_key[entry.slot.leaf] if entry.slot.leaf else None
        axis = leaf.axis_in(entry.shape) if leaf and leaf.layers else None
        wanted[indices] = Wanted(jax.tree.map(likes.__getitem__, indices), spans_of(entry), axis)
    new, layout = jax.tree.flatten(lacking(wanted))
    values = first_state(tuple(new)) if new else []
    placed = jax.device_put(list(values), [likes[index].sharding for index in new])
    made = assemble(read, wanted, dict(zip(lacking(wanted), jax.tree.unflatten(layout, placed), strict=True)))
    return LearnerState(*jax.tree.unflatten(structure, map(made.get, numbered)), plan)  # type: ignore[call-arg]


def _match_once(
    manifest: Manifest, plan: Plan, types: Mapping[LeafKey, tuple[Shape, np.dtype]], rename: Mapping[str, Any]
) -> tuple[Matching, list[str]]:
    """Leaves out the renames that the step has been through, since a preempted job is started again as it was."""
    done = [pattern for pattern, new in rename.items() if [pattern, new] in manifest.renames]
    if done:
        with contextlib.suppress(CheckpointError):  # a leaf has changed its shape again, so the rename is meant
            stored = Stored(manifest.records, plan, {key: new for key, new in rename.items() if key not in done})
            paths = {record.key[1] for record in stored.records if record.slot.leaf}
            effective = [each for each in done if any(fullmatch(each, path) for path in paths)]
            return Matching(stored, plan.unrolled, types, manifest.config), effective
    return Matching(Stored(manifest.records, plan, rename), plan.unrolled, types, manifest.config), []


def _members(view: Variables, records: Sequence[Record], batch: Shape) -> dict[LeafKey, jax.ShapeDtypeStruct]:
    """One member's type, for each variable that is batched."""
    stored, members = {record.slot.leaf: record.batch for record in records if record.slot.is_variable}, {}
    for key, value in view.leaves.items() if batch else ():
        if stored[key] if key in stored else key[0] != RNGS and type_of(value)[0][: len(batch)] == batch:
            members[key] = _member(key, value, batch)
    return members


def _with_stored_rows(plan: Plan, records: Sequence[Record]) -> Plan:
    """Up to format 2, NorMuon read every matrix as (in, out). State of that shape goes on as it was made."""
    stored = {x.slot.leaf: x.shape for x in records if x.slot.algorithm == "normuon" and x.slot.name == "nu"}
    turned = {leaf.variable.key for leaf in plan.leaves if leaf.metadata.matrix == Matrix((1,), (0,))}
    if not stored or not turned:
        return plan

    def as_before(keys: set[LeafKey]) -> Plan:
        variables = [
            x._replace(metadata=x.metadata._replace(matrix=None)) if key in keys else x
            for key, x in plan.variables.items()
        ]
        return dataclasses.replace(plan, leaves=routing.route(plan.config, variables).leaves)

    def fitting(plan: Plan) -> set[LeafKey]:
        slots = [
            e.slot for e in state_spec.of(plan).entries if e.slot.name == "nu" and stored.get(e.slot.leaf) == e.shape
        ]
        return {plan.by_key[slot.leaf].variable.key for slot in slots if slot.leaf}

    return as_before(fitting(as_before(turned)) - fitting(plan))


def _member(key: LeafKey, value: Value, batch: Shape) -> jax.ShapeDtypeStruct:
    shape, dtype = type_of(value)
    if shape[: len(batch)] != batch:
        raise CheckpointError(
            f"The checkpoint is batched, as by `vmap`, with the leading axes {list(batch)}, but {label(key)} has the "
            f"shape {list(shape)}. Give `variables_like` for all members; `jax.eval_shape` of their `init` is enough. "
            "After `pmap`, `replicate` them; or `unreplicate` before you save. For another number of members, "
            "such as DiLoCo's workers, restore the stored number first, and then pick or repeat them: "
            "jax.tree.map(lambda x: x[jnp.array([0, 1, 0, 1])], (restored.variables, restored.state))."
        )
    own = own_sharding(value)
    spec = tuple(own.spec)[len(batch) :] if isinstance(own, NamedSharding) else ()
    sharding = NamedSharding(own.mesh, PartitionSpec(*spec)) if isinstance(own, NamedSharding) and any(spec) else None
    return jax.ShapeDtypeStruct(shape[len(batch) :], dtype, sharding=sharding)
