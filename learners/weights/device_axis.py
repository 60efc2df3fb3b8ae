"""Keeps the axis of devices that `pmap` and Flax's `replicate` add out of an export."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from learners.checkpoint.manifest import Record, Request
from learners.core.plan import PARAMS
from learners.errors import CheckpointError
from learners.variables.containers import Value
from learners.weights.conversion import Source


def refuse_replicated(params: Sequence[Value]) -> None:
    """Refuses parameters that all have a first axis with one equal slice on every device."""
    if not params or not all(_has_a_slice_on_each_device(param) for param in params):
        return
    if all((param == param[:1]).all() for param in params):
        raise CheckpointError(
            "Every parameter has a first axis with a copy for each device, as under `pmap`. "
            "Export `flax.jax_utils.unreplicate(variables)`; or `jax.device_get(variables)`, to keep that axis."
        )


def _has_a_slice_on_each_device(value: Value) -> bool:
    if not isinstance(value, jax.Array) or not isinstance(value.sharding, NamedSharding):
        return False
    mesh = value.sharding.mesh
    is_first_axis_sharded = any(value.sharding.spec[:1])
    return len(mesh.shape) == 1 and value.shape[:1] == (mesh.size,) and is_first_axis_sharded


def unreplicate(source: Source) -> Source:
    """Returns the first member of a batched run if all members have the same parameters, or else the whole source."""
    batched_records = {record.key: record for record in source.records}

    def first_member(record: Record, array: np.ndarray) -> np.ndarray:
        batch_ndim = source.batch_axes.get(record.key, 0)
        return np.asarray(array[(0,) * batch_ndim])

    def has_equal_members(record: Record) -> bool:
        (array,) = source.read([Request(record, record.type, None)])
        return bool(np.all(array == first_member(record, array)))

    def read(requests: Sequence[Request]) -> list[Any]:
        records = [batched_records[request.record.key] for request in requests]
        arrays = source.read([Request(record, record.type, None) for record in records])
        return [first_member(record, array) for record, array in zip(records, arrays, strict=True)]

    batched_params = [batched_records[key] for key in source.batch_axes if key[0] == PARAMS]
    if not batched_params or not all(has_equal_members(record) for record in batched_params):
        return source

    member_records = []
    for record in source.records:
        batch_ndim = source.batch_axes.get(record.key, 0)
        member_records.append(record._replace(shape=record.shape[batch_ndim:]))
    return Source(member_records, read, source.is_ours)
