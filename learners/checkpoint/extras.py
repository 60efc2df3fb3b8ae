"""The user's `extra`: JSON data, in which arrays and tuples may stand."""

import functools
import json
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from learners.checkpoint.manifest import EXTRA, Manifest, Read, Record, Request
from learners.core.arrays import specs
from learners.core.arrays.checksums import Array
from learners.core.state import Slot
from learners.errors import CheckpointError

Keys = list[str | int]

_MAX_DEPTH = 100


class Separated(NamedTuple):
    data: Any
    """With None in the place of each array."""
    arrays: dict[Slot, Array]
    places: list[dict[str, Any]]
    """For each array its `keys` in `data`, and its `spec`, which is None for a NumPy array."""
    tuples: list[Keys]
    """The lists in `data` that stand for tuples, inner ones first."""


def split(extra: Any) -> Separated:
    arrays: dict[Slot, Array] = {}
    places: list[dict[str, Any]] = []
    tuples: list[Keys] = []

    def visit(node: Any, keys: Keys) -> Any:
        if len(keys) > _MAX_DEPTH:
            raise CheckpointError(
                f"`extra[{keys[0]!r}]` is nested more than {_MAX_DEPTH} deep, or holds itself. Save a flatter form."
            )
        where = "extra" + "".join(f"[{key!r}]" for key in keys)
        if isinstance(node, dict):
            for key in node:
                if not isinstance(key, str):
                    raise CheckpointError(f"`{where}` must be JSON data, but its key {key!r} would come back as text.")
            return {key: visit(child, [*keys, key]) for key, child in node.items()}
        if isinstance(node, list | tuple):
            items = [visit(child, [*keys, index]) for index, child in enumerate(node)]
            tuples.extend([keys] if isinstance(node, tuple) else [])
            return items
        if isinstance(node, np.generic | np.ndarray | jax.Array):
            if node.ndim == 0 and not jnp.issubdtype(node.dtype, jax.dtypes.prng_key):
                return visit(node.item(), keys)
            arrays[Slot(EXTRA, name=where)] = node if isinstance(node, jax.Array) else _copied(node, where)
            places.append({"keys": keys, "spec": _spec_of(node)})
            return None
        if node is None or isinstance(node, str | int | float):
            return node
        raise CheckpointError(
            f"`extra` must be JSON data and arrays, but `{where}` is a {type(node).__name__}. "
            "`flax.serialization.to_state_dict` turns a pytree into dicts."
        )

    return Separated(json.loads(json.dumps(visit(extra, []))), arrays, json.loads(json.dumps(places)), tuples)


def _copied(array: Any, where: str) -> np.ndarray:
    """A copy, because the caller may change a replay buffer while it is being written."""
    if not (array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)) or array.dtype.kind in "mM":
        raise CheckpointError(f"`{where}` is an array of {array.dtype}. Only numbers and booleans can be saved.")
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _spec_of(array: Any) -> list[Any] | None:
    if not isinstance(array, jax.Array):
        return None
    return list(array.sharding.spec) if isinstance(array.sharding, NamedSharding) else []


def join(manifest: Manifest, read: Read, replicated: Sharding) -> Any:
    """The reverse of `split`. JAX arrays go to the variables' devices, split as before if the mesh allows."""
    records, requests = (record for record in manifest.arrays if record.slot.kind == EXTRA), []
    for record, place in zip(records, manifest.extra_arrays, strict=True):
        is_numpy = place["spec"] is None or not record.fits_jax
        requests.append(
            Request(record, record.type, None if is_numpy else _sharding(place["spec"], record, replicated))
        )
    root = [manifest.extra]

    def place_of(keys: Keys) -> tuple[Any, str | int]:
        *outer, last = 0, *keys
        return functools.reduce(operator.getitem, outer, root), last

    for place, array in zip(manifest.extra_arrays, read(requests), strict=True):
        operator.setitem(*place_of(place["keys"]), array)
    for holder, key in map(place_of, manifest.extra_tuples):
        holder[key] = tuple(holder[key])
    return root[0]


def _sharding(entries: list[Any], record: Record, replicated: Sharding) -> Sharding:
    spec = PartitionSpec(*(tuple(x) if isinstance(x, list) else x for x in entries))
    fits = isinstance(replicated, NamedSharding) and not specs.problem(
        spec, record.shape, replicated.mesh.abstract_mesh
    )
    return replicated.update(spec=spec) if fits else replicated  # type: ignore[attr-defined]
