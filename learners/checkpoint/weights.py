"""Reading weights out of a checkpoint, without its config and without its optimizer state."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from learners.adapters.nnx import ModelView
from learners.checkpoint import arguments, splicing
from learners.checkpoint.manifest import Manifest, Record
from learners.checkpoint.matching import FIELDS
from learners.checkpoint.storage.files import Directory
from learners.checkpoint.storage.store import Request, Store
from learners.checkpoint.stored import Stored, conflict
from learners.config.load import load_config
from learners.core import parts
from learners.core.numerics import widen
from learners.core.plan import RNGS, Flat, Key, PyTree, label
from learners.errors import CheckpointError, bullets, suggest
from learners.variables.binding import bind
from learners.variables.containers import Value, type_of


class _Source(NamedTuple):
    """The record of a leaf; or the records that it is computed from, and how."""

    records: list[Record]
    compute: Callable[..., jax.Array] | None = None
    run: Record | None = None
    """If the leaf is only some layers of its variable: a record of those layers."""


def load_variables(
    directory: Directory,
    variables_like: PyTree,
    *,
    average: str | None = None,
    slow: bool = False,
    step: int | None = None,
) -> PyTree:
    """Reads the live weights of a step, by default the newest sound one.

    Args:
        variables_like: gives the structure, dtypes and shardings. It may be abstract, and may be a part of what
            was saved. An NNX model gives a new model.
        average: reads this average instead, and the live weights of leaves that it does not cover.
        slow: reads lookahead's slow weights and schedule-free's evaluation weights instead.
    """
    if average is not None and slow:
        raise CheckpointError("Ask for either an average or the slow weights.")
    store, step = Store(directory), arguments.count("step", step, least=0)
    model = ModelView(variables_like) if isinstance(variables_like, nnx.Module) else None
    binding = bind(load_config({"rules": [{"update": "none"}]}), model.variables if model else variables_like)
    like, shardings = binding.variables.leaves, binding.variable_shardings()

    def request(key: Key, source: _Source, record: Record) -> Request:
        dtype = record.type if source.compute else type_of(like[key])[1]
        if record.slot.leaf is None:
            return Request(record, dtype, binding.replicated)
        if record.slot.leaf == key or record.layers is None:
            return Request(record, dtype, shardings[key])
        return Request(record, dtype, splicing.sharding_of_run(record, shardings[key]))

    def load(step: int) -> Flat:
        sources = _sources(store.manifest(step), like, average, slow)
        arrays = iter(store.read(step, [request(key, x, record) for key, x in sources for record in x.records]))
        leaves: Flat = {}
        for key, source in sources:
            value = _value(source, [next(arrays) for _ in source.records], type_of(like[key])[1])
            leaves[key] = splicing.with_run(leaves[key], value, source.run) if source.run else value
        return leaves

    variables = binding.variables.rebuild(store.read_only(step, load))
    return model.merge(variables) if model else variables


def _value(source: _Source, arrays: list[jax.Array], dtype: np.dtype) -> jax.Array:
    compute, live = source.compute, source.records[0]
    if compute is None:
        return arrays[0]
    if source.run and live.slot.is_variable:
        arrays = [splicing.run_of(arrays[0], source.run), *arrays[1:]]
    for _ in live.batch:
        compute = jax.vmap(compute)
    return compute(*map(widen, arrays)).astype(dtype)


def _sources(
    manifest: Manifest, like: Mapping[Key, Value], average: str | None, slow: bool
) -> list[tuple[Key, _Source]]:
    """One for each variable, and then those that replace some of its layers."""
    stored = Stored(manifest.records)
    sources = {key: _Source([record]) for key, record in _live_records(stored, like).items()}
    runs = []
    for record, source in _other_weights(stored, average, slow):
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
            problems += [] if key[0] == RNGS else [f"{label(key)}: not in the checkpoint"]
        elif (record.batch + record.shape, record.dtype) != (shape, str(dtype)):
            whole = record._replace(shape=record.batch + record.shape)
            cast = f"stored as {record.dtype}, not {dtype}. Cast it after loading."
            problems.append(f"{label(key)}: {conflict(whole, shape, dtype) or cast}")
        else:
            records[key] = record
    if problems:
        raise CheckpointError(f"These variables do not fit the checkpoint:{bullets(problems)}")
    return records


def stored_shapes(directory: Directory) -> dict[str, dict[str, jax.ShapeDtypeStruct]]:
    """The newest step's variables, as shapes. Of a batched run, one member's."""
    store = Store(directory)
    shapes: dict[str, dict[str, jax.ShapeDtypeStruct]] = defaultdict(dict)
    for record in store.read_only(None, store.manifest).records:
        if record.slot.is_variable and record.slot.leaf and record.slot.leaf[0] not in (RNGS, FIELDS):
            shapes[record.slot.leaf[0]][record.slot.leaf[1]] = jax.ShapeDtypeStruct(record.shape, record.type)
    return dict(shapes)
