"""Reads copies of the weights as `copies.up_to_date` would leave them.

`save` calls that function, but up to release 0.1.0 it stored some copies that weights loaded late had left behind.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from learners.checkpoint.manifest import Manifest, Read, Record, Request
from learners.core import parts
from learners.core.arrays import codec, specs
from learners.core.parts import master
from learners.core.plan import with_axis, without_axis
from learners.core.state import Slot
from learners.core.update import copies


def refreshing(read: Read, manifest: Manifest) -> Read:
    """Wraps a step's `read`, so that it gives the live weights in the place of a stale copy."""
    by_slot = {record.slot: record for record in manifest.records}
    variables = {record.key: record for record in manifest.records if record.slot.is_variable}
    start_from_weights = _slots_that_start_from_weights(manifest)

    @functools.cache
    def is_new(counter: Slot) -> np.ndarray:
        """For each member of a batched run."""
        (count,) = read([Request(by_slot[counter], by_slot[counter].type, None)])
        return np.asarray(count == 0)

    def may_be_stale(slot: Slot) -> bool:
        is_master = slot.kind == master.MasterWeights.name
        return is_master or (slot in start_from_weights and bool(is_new(copies.updates_slot(slot)).any()))

    def refreshed(request: Request) -> Any:
        record, dtype, sharding = request
        variable = variables[record.variable]
        copy, live = _read_with_live(read, request, variable)
        if record.slot.kind == master.MasterWeights.name:
            copy = master.merged(live, copy)
        else:
            members = is_new(copies.updates_slot(record.slot))
            mask = members.reshape(members.shape + (1,) * len(record.shape))
            copy = live if mask.all() else copy.__array_namespace__().where(mask, live.astype(copy.dtype), copy)
        copy = copy if copy.dtype == dtype else copy.astype(dtype)
        return np.asarray(copy) if sharding is None else jax.device_put(copy, sharding)

    def read_up_to_date(requests: Sequence[Request]) -> list[Any]:
        sound = iter(read([request for request in requests if not may_be_stale(request.record.slot)]))
        return [refreshed(request) if may_be_stale(request.record.slot) else next(sound) for request in requests]

    return read_up_to_date


def _slots_that_start_from_weights(manifest: Manifest) -> set[Slot]:
    slots = [record.slot for record in manifest.records]
    from_zero = {name for name, x in manifest.config.get("averages", {}).items() if x.get("init") == "zeros"}
    averages = [slot for slot in slots if slot.of_average and slot.owner not in from_zero]
    evaluated = [slot for formula in parts.evaluation_weights(slots).values() for slot in formula.slots]
    return {slot for slot in (*averages, *evaluated) if slot.leaf}


def _read_with_live(read: Read, request: Request, variable: Record) -> tuple[Any, Any]:
    """A copy and the same layers of its variable, each in its stored type."""
    record = request.record
    sharding = request.sharding and request.sharding.with_memory_kind("device")
    if isinstance(sharding, NamedSharding):
        split = specs.axes_of(sharding.spec, len(record.batch + record.shape))[len(record.batch) :]
        if record.layers:  # the whole stack need not divide as some of its layers do
            split = with_axis(without_axis(split, record.layers.axis), record.layers.axis, ())
        of_variable: Any = sharding.update(spec=specs.to_spec(((),) * len(variable.batch) + split))
    else:
        of_variable = sharding
    copy, whole = read([Request(record, record.type, sharding), Request(variable, variable.type, of_variable)])
    live = layers_of(whole, record, variable)
    if len(variable.batch) < len(record.batch):  # the members of a batched run share it
        live = live.__array_namespace__().broadcast_to(live, record.batch + live.shape)
    return copy, live if sharding is None else jax.device_put(live, sharding)


def layers_of(whole: Any, record: Record, variable: Record) -> Any:
    """The layers of a variable that a record of state belongs to."""
    if record.key == variable.key or record.layers is None:
        return whole
    axis = record.layers.axis
    return codec.slice_layers(whole, record.layers.start, record.shape[axis], len(variable.batch) + axis)
