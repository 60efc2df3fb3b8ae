"""A pytree of arrays that lies in memory or in a checkpoint, and is known only by the keys that lead to each array."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from learners.checkpoint.manifest import Record, Request, type_names
from learners.checkpoint.storage.array_reader import Fetch, as_requested
from learners.core.arrays import placing
from learners.core.arrays.checksums import Array
from learners.core.arrays.trees import names
from learners.core.plan import PyTree
from learners.core.state import Slot

Keys = tuple[str, ...]
"""The way to a node of a pytree. Dict keys, fields and positions are all strings."""

BOX_KEYS = ("value", "raw_value")
"""The last key of an array in a *box*: an NNX variable, or Linen's sharding metadata."""
UNKNOWN = Slot("unknown")
"""The slot of an array whose meaning has not been worked out yet."""


@dataclasses.dataclass(frozen=True)
class StoredTree:
    """A pytree whose arrays are read only on request.

    Attributes:
        name: how messages refer to the tree.
        records: the record of each array, by its keys. Their slots are not known yet.
        fetch: reads the arrays of some records.
        classes: the class name of each named tuple, by its keys. A checkpoint does not store these.
    """

    name: str
    records: dict[Keys, Record]
    fetch: Fetch
    classes: Mapping[Keys, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def in_memory(cls, tree: PyTree) -> Self:
        """Describes a pytree that is in memory. Leaves that are neither arrays nor numbers are left out."""
        arrays: dict[str, Array] = {}
        records = {}
        for path, leaf in jax.tree.leaves_with_path(tree):
            if not isinstance(leaf, jax.Array | np.ndarray | np.generic | Number):
                continue
            array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
            array_name = str(len(arrays))
            arrays[array_name] = array
            dtype_name, prng = type_names(array.dtype)
            records[names(path)] = Record(array_name, UNKNOWN, array.shape, dtype_name, prng)

        def fetch(shardings: Mapping[Record, Sharding | None]) -> dict[Record, Array]:
            return {record: copy_to(arrays[record.array], sharding) for record, sharding in shardings.items()}

        return cls(f"This {type(tree).__name__}", records, fetch, dict(tuple_classes(tree)))

    def read(self, requests: Sequence[Request]) -> list[Any]:
        """Returns a separate array for each request."""
        return as_requested(requests, self._fetch_with_rngs)

    def read_to_host(self, records: Sequence[Record]) -> list[np.ndarray]:
        """Reads small arrays, such as counts, as NumPy arrays."""
        return self.read([Request(record, record.type, None) for record in records])

    def below(self, root: Keys) -> dict[Keys, Record]:
        """Returns the records under a root, by the rest of their keys, and sorted by `tuple_order`."""
        depth = len(root)
        records = {keys[depth:]: record for keys, record in self.records.items() if keys[:depth] == root}
        return {keys: records[keys] for keys in sorted(records, key=tuple_order)}

    def _fetch_with_rngs(self, shardings: Mapping[Record, Sharding | None]) -> dict[Record, Array]:
        """Fetches arrays, and rebuilds each PRNG key from the data that it is stored as."""
        arrays = self.fetch({record: None if record.prng else sharding for record, sharding in shardings.items()})
        for record, sharding in shardings.items():
            if record.prng:
                rng = jax.random.wrap_key_data(jnp.asarray(arrays[record]), impl=record.prng)
                arrays[record] = jax.device_put(rng, sharding)
        return arrays


def copy_to(array: Array, sharding: Sharding | None) -> Array:
    """Copies an array to a sharding, so that donating the copy leaves the caller's array alive.

    Without a sharding, the result is a NumPy array, which for a PRNG key holds the key's data.
    """
    if sharding is None:
        is_rng = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(array) if is_rng else array)
    if isinstance(array, jax.Array):  # a put that replicates would share the buffer on the array's own device
        array = _copy(array, stays_offloaded=sharding.memory_kind == "pinned_host")
    return jax.device_put(array, sharding)


def _copy(array: jax.Array, stays_offloaded: bool) -> jax.Array:
    """Copies an array on its own devices. The copy is in host memory only if an offloaded array is to stay there."""
    if not placing.is_offloaded(array):
        copy: jax.Array = jax.device_put(array, may_alias=False)
    elif stays_offloaded:
        copy = placing.copy_offloaded(array)
    else:
        copy = jax.jit(placing.fetch)(array)
    return copy


def as_rng_if_needed(record: Record, dtype: np.dtype) -> Record:
    """Describes stored uint32 data as PRNG keys if `dtype` is that of a PRNG key. Any other record stays as it is."""
    dtype_name, prng = type_names(dtype)
    if prng is None or record.dtype != "uint32":
        return record
    return record._replace(shape=record.shape[:-1], dtype=dtype_name, prng=prng)


def split_at_slashes(keys: Keys) -> Keys:
    """Gives each part of a parameter's path its own key. A state may store the whole path as one key."""
    return tuple(part for key in keys for part in key.split("/"))


def join_keys(keys: Keys) -> str:
    """Returns keys as a path for a message, without the empty key of an unnamed Orbax item."""
    return "/".join(key for key in keys if key)


def tuple_order(keys: Keys) -> list[tuple[int, str]]:
    """Returns a sort key that orders positions by their numbers, as a tuple has them: 2 comes before 10."""
    return [(int(key), "") if key.isdecimal() else (-1, key) for key in keys]


def tuple_classes(tree: PyTree, root: Keys = ()) -> Iterator[tuple[Keys, str]]:
    """Yields the keys and the class name of each named tuple in a tree, which itself lies at `root`."""

    def is_inner_tuple(node: object) -> bool:
        return node is not tree and hasattr(node, "_fields")

    if hasattr(tree, "_fields"):
        yield root, type(tree).__name__
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_inner_tuple):
        if is_inner_tuple(node):
            yield from tuple_classes(node, root + names(path))
