"""Reading weights out of a checkpoint, without its config and without its optimizer state."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
from flax import nnx

from learners.adapters.nnx import ModelView
from learners.checkpoint import arguments
from learners.checkpoint.manifest import Manifest, Record
from learners.checkpoint.migration import FIELDS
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

    def load(step: int) -> Flat:
        sources = _sources(store.manifest(step), like, average, slow)
        dtypes = {key: type_of(like[key])[1] for key in sources}
        requests = [
            Request(
                record,
                record.type if source.compute else dtypes[key],
                shardings[key] if record.slot.leaf else binding.replicated,
            )
            for key, source in sources.items()
            for record in source.records
        ]
        arrays, leaves = iter(store.read(step, requests)), {}
        for key, (records, compute) in sources.items():
            own = [next(arrays) for _ in records]
            if compute is None:
                leaves[key] = own[0]
                continue
            for _ in records[0].batch:
                compute = jax.vmap(compute)
            leaves[key] = compute(*map(widen, own)).astype(dtypes[key])
        return leaves

    variables = binding.variables.rebuild(store.read_only(step, load))
    return model.merge(variables) if model else variables


def _sources(manifest: Manifest, like: Mapping[Key, Value], average: str | None, slow: bool) -> dict[Key, _Source]:
    stored = Stored(manifest.records, {})
    sources = {key: _Source([record]) for key, record in _live_records(stored, like).items()}
    if average is not None:
        names = {slot.owner for slot in stored.by_slot if slot.of_average}
        if average not in names:
            raise CheckpointError(f"The checkpoint has no average '{average}'. {suggest(average, sorted(names))}")
        for slot, record in stored.by_slot.items():
            if slot.of_average and slot.owner == average and slot.leaf and slot.leaf in sources:
                sources[slot.leaf] = _Source([record])
    for key, formula in parts.evaluation_weights(list(stored.by_slot)).items() if slow else ():
        live, records = stored.weights(key), [stored.by_slot[slot] for slot in formula.slots]
        if live and key in sources:
            sources[key] = _Source([live, *records], formula.compute) if formula.compute else _Source(records)
    return sources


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
