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
    """Refuses parameters that each have a first axis with one equal slice on every device."""
    if params and all(map(_has_a_slice_on_each_device, params)) and all((x == x[:1]).all() for x in params):
        raise CheckpointError(
            "Every parameter has a first axis with a copy for each device, as under `pmap`. "
            "Export `flax.jax_utils.unreplicate(variables)`; or `jax.device_get(variables)`, to keep that axis."
        )


def _has_a_slice_on_each_device(value: Value) -> bool:
    if not isinstance(value, jax.Array) or not isinstance(value.sharding, NamedSharding):
        return False
    mesh, spec = value.sharding.mesh, value.sharding.spec
    return len(mesh.shape) == 1 and value.shape[:1] == (mesh.size,) and any(spec[:1])


def unreplicated(source: Source) -> Source:
    """The first member of a batched run, if all members have the same parameters. Otherwise the source as it is."""
    whole = {record.key: record for record in source.records}

    def first_member(record: Record, array: np.ndarray) -> np.ndarray:
        return np.asarray(array[(0,) * source.batch_axes.get(record.key, 0)])

    def has_equal_members(record: Record) -> bool:
        (array,) = source.read([Request(record, record.type, None)])
        return bool(np.all(array == first_member(record, array)))

    def read(requests: Sequence[Request]) -> list[Any]:
        records = [whole[request.record.key] for request in requests]
        arrays = source.read([Request(record, record.type, None) for record in records])
        return list(map(first_member, records, arrays))

    params = [whole[key] for key in source.batch_axes if key[0] == PARAMS]
    if not params or not all(map(has_equal_members, params)):
        return source
    records = [x._replace(shape=x.shape[source.batch_axes.get(x.key, 0) :]) for x in source.records]
    return Source(records, read, source.is_ours)
