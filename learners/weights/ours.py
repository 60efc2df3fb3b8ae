"""Reads weights out of a Checkpointer's step, without its config and without restoring its optimizer state.

A step holds the live weights, and its state may hold others to evaluate with: averages, lookahead's slow weights, or
what schedule-free's average is computed from. Such a *replacement* may cover a variable, or only some of its layers.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from learners.checkpoint.manifest import FIELDS, Manifest, Read, Record, Request
from learners.checkpoint.migration.assembly import TargetArray, requests_for
from learners.checkpoint.migration.record_index import RecordIndex, Span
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


class WeightChoice(NamedTuple):
    """Which weights to read, as `load_variables` documents it. By default, those that `eval_variables` gives."""

    average: str | None = None
    slow: bool | None = None
    ema_width: float | None = None


class _Replacement(NamedTuple):
    """What takes the place of the live weights of a variable, or of some of its layers."""

    records: list[Record]
    """The arrays of the state that it is made from. The first has the shape of the result."""
    compute: Callable[..., jax.Array] | None = None
    """Takes the live weights and the records' arrays. If it is None, the first record is the result."""


def open_step(store: Store, step: Folder, choice: WeightChoice) -> Source:
    """Returns the variables of a Checkpointer's step, with the chosen weights."""
    manifest = store.manifest(step)
    mixture = None if choice.ema_width is None else Mixture(store, step, choice.ema_width)
    source = chosen_weights(manifest, functools.partial(store.read, step), choice, mixture)
    return source._replace(is_ours=True)


def chosen_weights(manifest: Manifest, read_step: Read, choice: WeightChoice, mixture: Mixture | None = None) -> Source:
    """Returns the variables among a step's records, with the chosen weights.

    The axes of a batched run count as part of each shape.
    """
    reader = _WeightReader(manifest, read_step, choice, mixture)
    records = [reader.describe(key) for key in reader.live_records]
    return Source(records, reader.read, batch_axes=_batch_axes(reader.live_records))


class _WeightReader:
    """Reads a step's variables, and puts the chosen replacements in the place of their live weights."""

    def __init__(self, manifest: Manifest, read_step: Read, choice: WeightChoice, mixture: Mixture | None) -> None:
        self._stored = RecordIndex(manifest.records)
        self._read_step = read_step
        self._read_refreshed = refreshing(read_step, manifest)
        self._mixture = mixture
        average = mixture.average if mixture else choice.average
        self._is_explicit_choice = average is not None or bool(choice.slow)

        self._replacements: dict[LeafKey, list[_Replacement]] = defaultdict(list)
        for replacement in _find_replacements(self._stored, average, choice.slow):
            self._replacements[replacement.records[0].variable].append(replacement)
        self.live_records = _live_records(self._stored)
        strays = [label(key) for key in self._replacements if key not in self.live_records]
        if strays:
            raise CheckpointError(
                f"The stored state has weights for {listing(strays)}, but the variables beside it have no such paths. "
                "Ask for the live weights, with `slow=False` or --no-slow; or `adopt` the state, for `eval_variables`."
            )

    def describe(self, key: LeafKey) -> Record:
        """Returns the record of a variable as `read` gives it."""
        live = self.live_records[key]
        dtypes = [live.type]
        # A copy may have a wider type than the live weights, which it keeps if it was asked for explicitly.
        if self._is_explicit_choice:
            for records, compute in self._replacements[key]:
                if compute is None:
                    dtypes.append(records[0].type)
        widest_dtype = max(dtypes, key=lambda dtype: dtype.itemsize)
        return live._replace(
            slot=live.slot._replace(leaf=key),
            shape=live.batch + live.shape,
            batch=(),
            dtype=str(widest_dtype),
            layers=None if live.batch else live.layers,
        )

    def read(self, requests: Sequence[Request]) -> list[Any]:
        """Reads all variables without a replacement in one call, and then the others one at a time."""
        plain_requests = [request for request in requests if not self._replacements[request.record.key]]
        live_requests = [request._replace(record=self.live_records[request.record.key]) for request in plain_requests]
        plain_arrays = dict(zip(plain_requests, self._read_step(live_requests), strict=True))
        arrays = []
        for request in requests:
            if request in plain_arrays:
                arrays.append(plain_arrays[request])
            else:
                arrays.append(self._read_replaced(request))
        return arrays

    def _read_replaced(self, request: Request) -> Any:
        variable = self.live_records[request.record.key]
        weights = None
        for replacement in self._replacements[variable.key]:
            record = replacement.records[0]
            needs_live_weights = replacement.compute is not None or record.key != variable.key
            if weights is None and needs_live_weights:
                (weights,) = self._read_step([Request(variable, request.dtype, request.sharding)])
            layers = self._read_replacement(replacement, variable, weights, request.sharding)
            weights = _write_layers(weights, layers.astype(request.dtype), record, variable)
        if request.sharding is None:
            return np.asarray(weights)
        return jax.device_put(weights, request.sharding)

    def _read_replacement(
        self, replacement: _Replacement, variable: Record, live_weights: Any, sharding: Sharding | None
    ) -> Any:
        """Returns the weights that replace a variable or some of its layers. `sharding` is the whole variable's."""
        records, compute = replacement
        if compute is None:
            return self._read_state(records, variable, sharding)[0]

        # Master weights are the live ones in a wider type, so the formula takes those if there are any.
        master = self._stored.of_leaf(Slot(MasterWeights.name, leaf=records[0].key))
        if master is not None:
            operands = self._read_state([master, *records], variable, sharding)
        else:
            state_arrays = self._read_state(records, variable, sharding)
            operands = [layers_of(live_weights, records[0], variable), *state_arrays]
        for _ in records[0].batch:
            compute = jax.vmap(compute)
        return compute(*[upcast(operand) for operand in operands])

    def _read_state(self, records: Sequence[Record], variable: Record, sharding: Sharding | None) -> list[Any]:
        requests = [Request(record, record.type, _state_sharding(record, variable, sharding)) for record in records]
        if self._mixture is not None:
            return [self._mixture.read(request) for request in requests]
        return self._read_refreshed(requests)


def _batch_axes(live_records: dict[LeafKey, Record]) -> dict[LeafKey, int]:
    """Returns how many leading axes `vmap` or `pmap` has added, for each variable that has any."""
    batch_shape = max((record.batch for record in live_records.values()), key=len, default=())
    if not batch_shape:
        return {}
    batch_axes = {}
    for key, record in live_records.items():
        # A TrainState's fields are stored whole, so only their shapes show that they are batched.
        is_batched_field = record.key[0] == FIELDS and record.shape[: len(batch_shape)] == batch_shape
        if record.batch or is_batched_field:
            batch_axes[key] = len(batch_shape)
    return batch_axes


def _live_records(stored: RecordIndex) -> dict[LeafKey, Record]:
    """Returns the records of the model's variables.

    Of a TrainState's further fields, only `batch_stats` counts, and only if the model has no such collection.
    """
    records = {record.key: record for record in stored.by_slot.values() if record.slot.is_variable}
    variables = {key: record for key, record in records.items() if key[0] != FIELDS}
    if any(collection == STATISTICS for collection, _ in variables):
        return variables
    for (collection, path), record in records.items():
        field, _, path_in_field = path.partition("/")
        if collection == FIELDS and field == STATISTICS:
            variables[STATISTICS, path_in_field] = record
    return variables


def _find_replacements(stored: RecordIndex, average: str | None, slow: bool | None) -> Iterator[_Replacement]:
    """Yields the copies of the named average, or else the weights that the learners keep for evaluation."""
    if average is not None:
        names = {slot.owner for slot in stored.by_slot if slot.of_average}
        if average not in names:
            raise CheckpointError(f"The checkpoint has no average '{average}'. {suggest(average, sorted(names))}")
        for slot, record in stored.by_slot.items():
            if slot.of_average and slot.owner == average and slot.leaf:
                yield _Replacement([record])
    elif slow is not False:
        formulas = parts.evaluation_weights(list(stored.by_slot))
        other_algorithms = {slot.algorithm for slot in stored.by_slot if slot.leaf and slot.leaf not in formulas}
        _check_registered(other_algorithms - {""})
        for formula in formulas.values():
            yield _Replacement([stored.by_slot[slot] for slot in formula.slots], formula.compute)


def _check_registered(algorithms: set[str]) -> None:
    """Checks that the optimizers are known, or the live weights might be returned in place of an optimizer's own."""
    unknown = sorted(name for name in algorithms if not registry.traits_of_algorithm(name))
    if unknown:
        raise CheckpointError(
            f"The run was trained with {listing(unknown)}, which may keep its own weights to evaluate. "
            "First `learners.register` it as that run did. Or ask for the live weights, with `slow=False` or --no-slow."
        )


def _state_sharding(record: Record, variable: Record, variable_sharding: Sharding | None) -> Sharding | None:
    """Returns a sharding for an array of the state: its variable's, as far as the array's axes allow it."""
    if not isinstance(variable_sharding, NamedSharding) or record.slot.leaf == variable.key:
        return variable_sharding
    if record.layers is None:
        return variable_sharding.update(spec=PartitionSpec())
    axis = record.layers.axis
    like = jax.ShapeDtypeStruct(variable.batch + variable.shape, variable.type, sharding=variable_sharding)
    requests = requests_for(Span(record, axis), TargetArray(like, [], axis))
    return requests[0].sharding


def _write_layers(weights: Any, layers: Any, record: Record, variable: Record) -> Any:
    """Returns the variable's weights with `layers` in the place that their record names, which may be all of it."""
    if record.key == variable.key or record.layers is None:
        return layers
    axis = len(record.batch) + record.layers.axis
    start = record.layers.start
    if isinstance(weights, jax.Array):
        return codec.write_layers(weights, layers, start, axis)
    # This stays on the host, since one device may have no room for a stack.
    weights = np.array(weights, layers.dtype)
    stop = start + layers.shape[axis]
    weights.swapaxes(0, axis)[start:stop] = layers.swapaxes(0, axis)
    return weights
