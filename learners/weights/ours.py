"""Reading weights out of one of our checkpoints, without its config and without its optimizer state."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from learners import parts
from learners.arrays.numerics import widen
from learners.checkpoint import splicing
from learners.checkpoint.manifest import Record
from learners.checkpoint.matching import FIELDS
from learners.checkpoint.storage.store import Request, Store
from learners.checkpoint.stored import Stored, conflict
from learners.errors import CheckpointError, bullets, suggest
from learners.plan import RNGS, Flat, Key, label
from learners.variables.binding import Binding
from learners.variables.containers import Value, type_of
from learners.weights.tensors import Reader, Tensor, reader_of


class Choice(NamedTuple):
    """Which weights to read. The live ones, if neither is set."""

    average: str | None = None
    slow: bool = False


class _Source(NamedTuple):
    """The record of a leaf; or the records that it is computed from, and how."""

    records: list[Record]
    compute: Callable[..., jax.Array] | None = None
    run: Record | None = None
    """If the leaf is only some layers of its variable: a record of those layers."""


def has_all(store: Store, step: int, binding: Binding) -> bool:
    stored = Stored(store.manifest(step).records)
    return all(key[0] == RNGS or stored.variable(key) for key in binding.variables.leaves)


def holds_exactly(store: Store, step: int, binding: Binding) -> bool:
    """Whether it has these variables and no others, in these shapes and types."""
    live = _variables(Stored(store.manifest(step).records))
    return {key: (record.batch + record.shape, record.type) for key, record in live.items()} == binding.plan.types


def _variables(stored: Stored) -> dict[Key, Record]:
    live = {slot.leaf: record for slot, record in stored.by_slot.items() if slot.is_variable and slot.leaf}
    return {key: record for key, record in live.items() if key[0] not in (RNGS, FIELDS) and not record.prng}


def read_as_saved(store: Store, step: int, binding: Binding, keys: Iterable[Key], choice: Choice) -> Flat:
    """For variables in the form in which they were saved. Each host reads only its shards."""
    like, shardings = {key: binding.variables.leaves[key] for key in keys}, binding.variable_shardings()

    def request(key: Key, source: _Source, record: Record) -> Request:
        dtype = record.type if source.compute else type_of(like[key])[1]
        if record.slot.leaf is None:
            return Request(record, dtype, binding.replicated)
        if record.slot.leaf == key or record.layers is None:
            return Request(record, dtype, shardings[key])
        return Request(record, dtype, splicing.sharding_of_run(record, shardings[key]))

    stored = Stored(store.manifest(step).records)
    sources = _sources(stored, _live_records(stored, like), choice)
    arrays = iter(store.read(step, [request(key, x, record) for key, x in sources for record in x.records]))
    leaves: Flat = {}
    for key, source in sources:
        value = _value(source, [next(arrays) for _ in source.records], type_of(like[key])[1])
        leaves[key] = splicing.with_run(leaves[key], value, source.run) if source.run else value
    return leaves


def tensors(store: Store, step: int, choice: Choice) -> list[Tensor]:
    """A checksum covers a whole array, so every host reads each of these whole."""
    stored = Stored(store.manifest(step).records)
    live = _variables(stored)
    by_key: dict[Key, list[_Source]] = {key: [] for key in live}
    for key, source in _sources(stored, live, choice):
        by_key[key].append(source)

    def read(sources: list[_Source], dtype: np.dtype) -> Reader:
        def value(source: _Source) -> np.ndarray:
            arrays = store.read(step, [Request(record, record.type, None) for record in source.records])
            return np.asarray(_value(source, arrays, dtype)).astype(dtype, copy=False)

        whole = np.require(value(sources[0]), requirements="W")
        for source in sources[1:]:
            assert source.run and source.run.layers
            axis, layers = len(source.run.batch) + source.run.layers.axis, value(source)
            whole.swapaxes(0, axis)[source.run.layers.start :][: layers.shape[axis]] = layers.swapaxes(0, axis)
        return reader_of(whole)

    found = []
    for key, record in live.items():
        # An average may have more digits than its variable.
        dtype = max((record.type, *(x.records[0].type for x in by_key[key])), key=lambda dtype: dtype.itemsize)
        shape, layers = record.batch + record.shape, None if record.batch else record.layers
        found.append(Tensor(*key, shape, dtype, functools.partial(read, by_key[key], dtype), layers))
    return found


def _value(source: _Source, arrays: list[jax.Array], dtype: np.dtype) -> jax.Array:
    compute, live = source.compute, source.records[0]
    if compute is None:
        return arrays[0]
    if source.run and live.slot.is_variable:
        arrays = [splicing.run_of(arrays[0], source.run), *arrays[1:]]
    for _ in live.batch:
        compute = jax.vmap(compute)
    return compute(*map(widen, arrays)).astype(dtype)


def _sources(stored: Stored, live: Mapping[Key, Record], choice: Choice) -> list[tuple[Key, _Source]]:
    """One for each variable, and then those that replace some of its layers."""
    sources = {key: _Source([record]) for key, record in live.items()}
    runs = []
    for record, source in _other_weights(stored, *choice):
        key = _variable_of(record)
        if key in sources and key == record.slot.leaf:
            sources[key] = source
        elif key in sources:
            runs.append((key, source._replace(run=record)))
    return [*sources.items(), *runs]


def _variable_of(record: Record) -> Key:
    assert record.slot.leaf is not None
    return (record.slot.leaf[0], record.layers.variable) if record.layers else record.slot.leaf


def _other_weights(stored: Stored, average: str | None, slow: bool) -> Iterator[tuple[Record, _Source]]:
    """What takes the place of live weights, each with a record of the leaf that it is for."""
    if average is not None:
        names = {slot.owner for slot in stored.by_slot if slot.of_average}
        if average not in names:
            raise CheckpointError(f"The checkpoint has no average '{average}'. {suggest(average, sorted(names))}")
        for slot, record in stored.by_slot.items():
            if slot.of_average and slot.owner == average and slot.leaf:
                yield record, _Source([record])
    for key, formula in parts.evaluation_weights(list(stored.by_slot)).items() if slow else ():
        records = [stored.by_slot[slot] for slot in formula.slots]
        live = stored.weights(key) or stored.variable(_variable_of(records[0]))
        if live:
            yield records[0], _Source([live, *records], formula.compute) if formula.compute else _Source(records)


def _live_records(stored: Stored, like: Mapping[Key, Value]) -> dict[Key, Record]:
    records, problems = {}, []
    for key, value in like.items():
        record, (shape, dtype) = stored.variable(key), type_of(value)
        if record is None:
            continue  # RNG state, which may be new
        if (record.batch + record.shape, record.dtype) != (shape, str(dtype)):
            whole = record._replace(shape=record.batch + record.shape)
            cast = f"stored as {record.dtype}, not {dtype}. Cast it after loading."
            problems.append(f"{label(key)}: {conflict(whole, shape, dtype) or cast}")
        else:
            records[key] = record
    if problems:
        raise CheckpointError(f"These variables do not fit the checkpoint:{bullets(problems)}")
    return records


def shapes(store: Store, step: int) -> dict[Key, jax.ShapeDtypeStruct]:
    """Of the variables. Of a batched run, one member's."""
    leaves = {x.slot.leaf: x for x in store.manifest(step).records if x.slot.is_variable and x.slot.leaf}
    return {key: jax.ShapeDtypeStruct(x.shape, x.type) for key, x in leaves.items() if key[0] not in (RNGS, FIELDS)}
