"""Splits the user's `extra` into JSON data and arrays for a save, and joins them again after a restore."""

import json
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
"""The dict keys and list indices that lead to a value in `extra`."""

_MAX_DEPTH = 100


class SplitExtra(NamedTuple):
    """The user's `extra`, split into what the manifest holds and the arrays."""

    data: Any
    """JSON data, with None in the place of each array."""
    arrays: dict[Slot, Array]
    places: list[dict[str, Any]]
    """For each array its `keys` in `data`, and its partition `spec`, which is None for a NumPy array."""
    tuples: list[Keys]
    """The lists in `data` that stand for tuples, inner ones first."""


def split(extra: Any) -> SplitExtra:
    """Takes the arrays out of `extra`, and checks that the rest is JSON data. A scalar array becomes a number."""
    arrays: dict[Slot, Array] = {}
    places: list[dict[str, Any]] = []
    tuples: list[Keys] = []

    def to_json_data(node: Any, keys: Keys) -> Any:
        if len(keys) > _MAX_DEPTH:
            raise CheckpointError(
                f"`extra[{keys[0]!r}]` is nested more than {_MAX_DEPTH} deep, or holds itself. Save a flatter form."
            )
        where = "extra" + "".join(f"[{key!r}]" for key in keys)
        if isinstance(node, dict):
            for key in node:
                if not isinstance(key, str):
                    raise CheckpointError(f"`{where}` must be JSON data, but its key {key!r} would come back as text.")
            return {key: to_json_data(child, [*keys, key]) for key, child in node.items()}
        if isinstance(node, list | tuple):
            items = [to_json_data(child, [*keys, index]) for index, child in enumerate(node)]
            if isinstance(node, tuple):
                tuples.append(keys)
            return items
        if isinstance(node, np.generic | np.ndarray | jax.Array):
            if node.ndim == 0 and not jnp.issubdtype(node.dtype, jax.dtypes.prng_key):
                return to_json_data(node.item(), keys)
            arrays[Slot(EXTRA, name=where)] = node if isinstance(node, jax.Array) else _copy_numpy_array(node, where)
            places.append({"keys": keys, "spec": _spec_to_store(node)})
            return None
        if node is None or isinstance(node, str | int | float):
            return node
        raise CheckpointError(
            f"`extra` must be JSON data and arrays, but `{where}` is a {type(node).__name__}. "
            "`flax.serialization.to_state_dict` turns a pytree into dicts."
        )

    data = to_json_data(extra, [])
    return SplitExtra(_through_json(data), arrays, _through_json(places), tuples)


def _through_json(data: Any) -> Any:
    """Returns data as a reader of the manifest will get it."""
    return json.loads(json.dumps(data))


def _copy_numpy_array(array: Any, where: str) -> np.ndarray:
    """Returns a copy to store, because the caller may change a replay buffer while it is being written."""
    is_time = array.dtype.kind in "mM"  # NumPy counts a timedelta as a number
    is_numeric = array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)
    if is_time or not is_numeric:
        raise CheckpointError(f"`{where}` is an array of {array.dtype}. Only numbers and booleans can be saved.")
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _spec_to_store(array: Any) -> list[Any] | None:
    """Returns a JAX array's partition spec as a list, or None for a NumPy array."""
    if not isinstance(array, jax.Array):
        return None
    return list(array.sharding.spec) if isinstance(array.sharding, NamedSharding) else []


def join(manifest: Manifest, read: Read, replicated: Sharding) -> Any:
    """Returns the `extra` that was saved, by putting its arrays and tuples back into `manifest.extra`, in place.

    JAX arrays go to the devices of `replicated`, and are split as before if the mesh allows that.
    """
    records = [record for record in manifest.arrays if record.slot.kind == EXTRA]
    requests = [
        Request(record, record.type, _sharding_to_restore(record, place["spec"], replicated))
        for record, place in zip(records, manifest.extra_arrays, strict=True)
    ]
    arrays = read(requests)

    root = [manifest.extra]  # gives `extra` a parent, since it may itself be an array or a tuple
    for place, array in zip(manifest.extra_arrays, arrays, strict=True):
        parent, key = _find_parent(root, [0, *place["keys"]])
        parent[key] = array
    for keys in manifest.extra_tuples:
        parent, key = _find_parent(root, [0, *keys])
        parent[key] = tuple(parent[key])
    return root[0]


def _find_parent(root: Any, keys: Keys) -> tuple[Any, str | int]:
    """Returns the dict or list that holds the value at these keys, and the value's key in it."""
    parent = root
    for key in keys[:-1]:
        parent = parent[key]
    return parent, keys[-1]


def _sharding_to_restore(record: Record, stored_spec: list[Any] | None, replicated: Sharding) -> Sharding | None:
    """Returns the sharding to read an array of `extra` into, or None to read it as a NumPy array."""
    if stored_spec is None or not record.fits_jax:
        return None
    spec = PartitionSpec(*(tuple(axes) if isinstance(axes, list) else axes for axes in stored_spec))
    if isinstance(replicated, NamedSharding) and not specs.problem(spec, record.shape, replicated.mesh.abstract_mesh):
        return replicated.update(spec=spec)
    return replicated
