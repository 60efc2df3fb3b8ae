"""Reading weights out of one of our checkpoints, without its config and without its optimizer state."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from learners.checkpoint.manifest import FIELDS, Manifest, Read, Record, Request
from learners.checkpoint.migration.assembly import Wanted, requests_for
from learners.checkpoint.migration.record_index import Span, Stored
from learners.checkpoint.refreshing import layers_of, refreshing
from learners.checkpoint.storage.store import Folder, Store
from learners.config import registry
from learners.core import parts
from learners.core.arrays import codec
from learners.core.arrays.numerics import upcast
from learners.core.parts.master import MasterWeights
from learners.core.plan import LeafKey, label
from learners.core.state import Slot
from learners.errors import CheckpointError, listing, suggest
from learners.flax.batch_stats import STATISTICS
from learners.weights.conversion import Source
from learners.weights.posthoc import Mixture


class Choice(NamedTuple):
    """Which weights to read. By default, those that `eval_variables` gives."""

    average: str | None = None
    slow: bool | None = None
    ema_width: float | None = None


class _Other(NamedTuple):
    """What takes the place of the live weights of a variable, or of some of its layers."""

    records: list[Record]
    """The first has the shape of the result."""
    compute: Callable[..., jax.Array] | None = None
    """Takes the live weights and the records' arrays."""


def source(store: Store, step: Folder, choice: Choice) -> Source:
    """The chosen weights of a Checkpointer's step."""
    manifest = store.manifest(step)
    mixture = None if choice.ema_width is None else Mixture(store, step, choice.ema_width)
    return chosen_weights(manifest, functools.partial(store.read, step), choice, mixture)._replace(is_ours=True)


def chosen_weights(manifest: Manifest, read_step: Read, choice: Choice, mixture: Mixture | None = None) -> Source:
    """The variables among a step's records, with the chosen weights. The axes of a batched run count in each shape."""
    stored, others = Stored(manifest.records), defaultdict(list)
    read_stored = refreshing(read_step, manifest)
    average = mixture.average if mixture else choice.average
    for other in _others(stored, average, slow=average is None and choice.slow is not False):
        others[other.records[0].variable].append(other)
    live = _variables(stored)
    strays = [label(key) for key in others if key not in live]
    if strays:
        raise CheckpointError(
            f"The stored state has weights for {listing(strays)}, but the variables beside it have no such paths. "
            "Ask for the live weights, with `slow=False` or --no-slow; or `adopt` the state, for `eval_variables`."
        )

    def described(key: LeafKey, record: Record) -> Record:
        record = record._replace(slot=record.slot._replace(leaf=key))
        copies = [other.records[0] for other in others[record.key] if other.compute is None]
        is_asked_for = average is not None or choice.slow
        types = [x.type for x in (record, *copies)] if is_asked_for else [record.type]  # a copy may be wider
        dtype, layers = max(types, key=lambda dtype: dtype.itemsize), None if record.batch else record.layers
        return record._replace(shape=record.batch + record.shape, batch=(), dtype=str(dtype), layers=layers)

    def as_stored(request: Request) -> Request:
        return request._replace(record=live[request.record.key])

    def read(requests: Sequence[Request]) -> list[Any]:
        plain = [x for x in requests if not others[x.record.key]]
        arrays = dict(zip(plain, read_step(list(map(as_stored, plain))), strict=True))
        return [arrays[x] if x in arrays else replaced(x) for x in requests]

    def replaced(request: Request) -> Any:
        variable, dtype, sharding = live[request.record.key], request.dtype, request.sharding
        whole = None
        for records, compute in others[variable.key]:
            first = records[0]
            if whole is None and (compute or first.key != variable.key):
                (whole,) = read_step([Request(variable, dtype, sharding)])
            master = stored.of_leaf(Slot(MasterWeights.name, leaf=first.key)) if compute else None
            wanted = [master, *records] if master else records
            requests = [Request(x, x.type, _sharding(x, variable, sharding)) for x in wanted]
            arrays = list(map(mixture.read, requests)) if mixture else read_stored(requests)
            if compute:
                for _ in first.batch:
                    compute = jax.vmap(compute)
                arrays = [compute(*map(upcast, arrays if master else [layers_of(whole, first, variable), *arrays]))]
            whole = _with_layers(whole, arrays[0].astype(dtype), first, variable)
        return np.asarray(whole) if sharding is None else jax.device_put(whole, sharding)

    records = [described(key, record) for key, record in live.items()]
    return Source(records, read, batch_axes=_batch_axes(live))


def _batch_axes(variables: dict[LeafKey, Record]) -> dict[LeafKey, int]:
    """A TrainState's fields are stored whole, so only their shapes show that they are batched."""
    batch = max((record.batch for record in variables.values()), key=len, default=())
    fields = {key for key, x in variables.items() if x.key[0] == FIELDS and x.shape[: len(batch)] == batch}
    return {key: len(batch) for key, x in variables.items() if batch and (x.batch or key in fields)}


def _variables(stored: Stored) -> dict[LeafKey, Record]:
    """The model's variables. Of a TrainState's further fields, only `batch_stats` may be some."""
    records = {x.key: x for x in stored.by_slot.values() if x.slot.is_variable}
    variables = {key: record for key, record in records.items() if key[0] != FIELDS}
    if any(collection == STATISTICS for collection, _ in variables):
        return variables
    for (collection, path), record in records.items():
        field, _, rest = path.partition("/")
        if (collection, field) == (FIELDS, STATISTICS):
            variables[STATISTICS, rest] = record
    return variables


def _others(stored: Stored, average: str | None, slow: bool) -> Iterator[_Other]:
    if average is not None:
        names = {slot.owner for slot in stored.by_slot if slot.of_average}
        if average not in names:
            raise CheckpointError(f"The checkpoint has no average '{average}'. {suggest(average, sorted(names))}")
        for slot, record in stored.by_slot.items():
            if slot.of_average and slot.owner == average and slot.leaf:
                yield _Other([record])
    if slow:
        formulas = parts.evaluation_weights(list(stored.by_slot))
        _check_known({slot.algorithm for slot in stored.by_slot if slot.leaf and slot.leaf not in formulas} - {""})
        for formula in formulas.values():
            yield _Other([stored.by_slot[slot] for slot in formula.slots], formula.compute)


def _check_known(algorithms: set[str]) -> None:
    """Or the live weights would be returned in place of an optimizer's own."""
    if unknown := sorted(name for name in algorithms if not registry.traits_of_algorithm(name)):
        raise CheckpointError(
            f"The run was trained with {listing(unknown)}, which may keep its own weights to evaluate. "
            "First `learners.register` it as that run did. Or ask for the live weights, with `slow=False` or --no-slow."
        )


def _sharding(record: Record, variable: Record, whole: Sharding | None) -> Sharding | None:
    """Like the variable's, as far as the record's axes allow it."""
    if not isinstance(whole, NamedSharding) or record.slot.leaf == variable.key:
        return whole
    if record.layers is None:
        return whole.update(spec=PartitionSpec())
    like = jax.ShapeDtypeStruct(variable.batch + variable.shape, variable.type, sharding=whole)
    return requests_for(Span(record, record.layers.axis), Wanted(like, [], record.layers.axis))[0].sharding


def _with_layers(whole: Any, layers: Any, record: Record, variable: Record) -> Any:
    if record.key == variable.key or record.layers is None:
        return layers
    axis, start = len(record.batch) + record.layers.axis, record.layers.start
    if isinstance(whole, jax.Array):
        return codec.write_layers(whole, layers, start, axis)
    whole = np.array(whole, layers.dtype)  # on the host, since one device may have no room for a stack
    whole.swapaxes(0, axis)[start : start + layers.shape[axis]] = layers.swapaxes(0, axis)
    return whole
