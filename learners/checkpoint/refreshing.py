"""Brings stored copies of the weights, such as averages and master weights, up to date while they are read.

Weights that are loaded after `init` leave those copies behind. `save` mends that with `copies.up_to_date`, but up to
release 0.1.0 it stored some of them stale. This module applies the same rules to what is stored:

- A copy whose owner has made no update yet is replaced by the live weights, unless it starts from zeros.
- An element of the master weights that does not round to the live weight is replaced by that weight.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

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
    copy_slots = _slots_that_start_from_weights(manifest)

    @functools.cache
    def is_zero(counter: Slot) -> np.ndarray:
        """Returns whether a stored counter is 0, for each member of a batched run."""
        record = by_slot[counter]
        (count,) = read([Request(record, record.type, None)])
        return np.asarray(count == 0)

    def may_be_stale(slot: Slot) -> bool:
        if slot.kind == master.MasterWeights.name:
            return True
        return slot in copy_slots and bool(is_zero(copies.updates_slot(slot)).any())

    def read_and_refresh(request: Request) -> Any:
        record, dtype, sharding = request
        copy, live = _read_copy_and_live_weights(read, request, variables[record.variable])
        if record.slot.kind == master.MasterWeights.name:
            copy = master.merged(live, copy)
        else:
            has_no_update = is_zero(copies.updates_slot(record.slot))
            mask = has_no_update.reshape(has_no_update.shape + (1,) * len(record.shape))
            xp = copy.__array_namespace__()  # NumPy or jax.numpy, as the request asks
            copy = live if mask.all() else xp.where(mask, live.astype(copy.dtype), copy)
        if copy.dtype != dtype:
            copy = copy.astype(dtype)
        return np.asarray(copy) if sharding is None else jax.device_put(copy, sharding)

    def read_up_to_date(requests: Sequence[Request]) -> list[Any]:
        sound_requests = [request for request in requests if not may_be_stale(request.record.slot)]
        sound_arrays = iter(read(sound_requests))
        arrays = []
        for request in requests:
            if may_be_stale(request.record.slot):
                arrays.append(read_and_refresh(request))
            else:
                arrays.append(next(sound_arrays))
        return arrays

    return read_up_to_date


def _slots_that_start_from_weights(manifest: Manifest) -> set[Slot]:
    """Returns the slots of the copies that equal the live weights until their owner's first update."""
    slots = [record.slot for record in manifest.records]
    average_options = manifest.config.get("averages", {})
    averages_from_zero = {name for name, options in average_options.items() if options.get("init") == "zeros"}
    copy_slots = [slot for slot in slots if slot.of_average and slot.owner not in averages_from_zero]
    for formula in parts.evaluation_weights(slots).values():
        copy_slots += formula.slots
    return {slot for slot in copy_slots if slot.leaf}


def _read_copy_and_live_weights(read: Read, request: Request, variable: Record) -> tuple[Any, Any]:
    """Reads a copy of the weights, and the same layers of its variable. Each comes in its stored dtype."""
    record = request.record
    sharding = None if request.sharding is None else request.sharding.with_memory_kind("device")
    variable_sharding = _sharding_for_variable(sharding, record, variable)
    copy, whole = read([Request(record, record.type, sharding), Request(variable, variable.type, variable_sharding)])
    live = layers_of(whole, record, variable)
    if len(variable.batch) < len(record.batch):  # the members of a batched run share the variable
        live = live.__array_namespace__().broadcast_to(live, record.batch + live.shape)
    if sharding is not None:
        live = jax.device_put(live, sharding)
    return copy, live


def _sharding_for_variable(copy_sharding: Sharding | None, copy: Record, variable: Record) -> Sharding | None:
    """Returns a sharding that splits a variable like its copy, except along the batch axes and the layers."""
    if not isinstance(copy_sharding, NamedSharding):
        return copy_sharding
    mesh_axes = specs.axes_of(copy_sharding.spec, len(copy.batch + copy.shape))
    mesh_axes = mesh_axes[len(copy.batch) :]
    if copy.layers:  # the mesh may divide the copy's layers, but not those of the whole stack
        mesh_axes = with_axis(without_axis(mesh_axes, copy.layers.axis), copy.layers.axis, ())
    unsplit_batch = ((),) * len(variable.batch)
    return copy_sharding.update(spec=specs.to_spec(unsplit_batch + mesh_axes))


def layers_of(whole: Any, record: Record, variable: Record) -> Any:
    """Returns the layers of a variable's array, `whole`, that a record of state belongs to."""
    if record.key == variable.key or record.layers is None:
        return whole
    axis = record.layers.axis
    return codec.slice_layers(whole, record.layers.start, record.shape[axis], len(variable.batch) + axis)
