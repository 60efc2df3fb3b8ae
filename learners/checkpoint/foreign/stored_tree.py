"""A pytree of arrays that lies in memory or in a checkpoint, known only by its key paths."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from learners.checkpoint.manifest import Record, Request, type_names
from learners.checkpoint.storage.array_reader import as_requested
from learners.core.arrays.checksums import Array
from learners.core.arrays.trees import names
from learners.core.plan import PyTree
from learners.core.state import Slot

Keys = tuple[str, ...]
Fetch = Callable[[Mapping[Record, Sharding | None]], dict[Record, Array]]
"""Gives each record's array in its stored type. One without a sharding is a NumPy array."""

BOX_KEYS = ("value", "raw_value")
"""The last key of an array in an NNX variable, or in Linen's sharding metadata."""
UNKNOWN = Slot("unknown")


@dataclasses.dataclass(frozen=True)
class StoredTree:
    """The arrays are read only on request.

    Attributes:
        name: how messages refer to it.
        records: by their keys. Their slots are not known yet.
        classes: the class of each named tuple, by its keys. A checkpoint does not store these.
    """

    name: str
    records: dict[Keys, Record]
    fetch: Fetch
    classes: Mapping[Keys, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def in_memory(cls, tree: PyTree) -> Self:
        arrays: dict[str, Array] = {}
        records = {}
        for path, leaf in jax.tree.leaves_with_path(tree):
            if isinstance(leaf, jax.Array | np.ndarray | np.generic | Number):
                name = str(len(arrays))
                array = arrays[name] = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
                records[names(path)] = Record(name, UNKNOWN, array.shape, *type_names(array.dtype))

        def fetch(wanted: Mapping[Record, Sharding | None]) -> dict[Record, Array]:
            return {record: copy_to(arrays[record.array], sharding) for record, sharding in wanted.items()}

        return cls(f"This {type(tree).__name__}", records, fetch, dict(tuple_classes(tree)))

    def read(self, requests: Sequence[Request]) -> list[Any]:
        """An array of its own for each request."""
        return as_requested(requests, self._fetch_with_keys)

    def numbers(self, records: Sequence[Record]) -> list[np.ndarray]:
        """Reads small arrays to the host."""
        return self.read([Request(record, record.type, None) for record in records])

    def below(self, root: Keys) -> dict[Keys, Record]:
        """The records under a root, by the rest of their keys. Positions come in their order."""
        inside = {keys[len(root) :]: record for keys, record in self.records.items() if keys[: len(root)] == root}
        return {keys: inside[keys] for keys in sorted(inside, key=in_order)}

    def _fetch_with_keys(self, wanted: Mapping[Record, Sharding | None]) -> dict[Record, Array]:
        """A PRNG key is stored as its data."""
        arrays = self.fetch({record: None if record.prng else sharding for record, sharding in wanted.items()})
        for record, sharding in wanted.items():
            if record.prng:
                key = jax.random.wrap_key_data(jnp.asarray(arrays[record]), impl=record.prng)
                arrays[record] = jax.device_put(key, sharding)
        return arrays


def copy_to(array: Array, sharding: Sharding | None) -> Array:
    """A copy, so that donating it leaves the caller's array alive. A PRNG key goes to the host as its data."""
    if sharding is None:
        return np.asarray(jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array)
    if isinstance(array, jax.Array):  # a put that replicates would share the buffer on the array's own device
        array = jax.device_put(array, may_alias=False)
    return jax.device_put(array, sharding)


def as_key_if_wanted(record: Record, dtype: np.dtype) -> Record:
    """Reads stored uint32 data as PRNG keys, if that is the type wanted."""
    name, prng = type_names(dtype)
    if prng is None or record.dtype != "uint32":
        return record
    return record._replace(shape=record.shape[:-1], dtype=name, prng=prng)


def split_paths(keys: Keys) -> Keys:
    """A parameter's path may be one key, or a key for each of its parts. This gives the latter."""
    return tuple(part for key in keys for part in key.split("/"))


def in_order(keys: Keys) -> list[tuple[int, str]]:
    """Sorts positions by their numbers, as a tuple has them."""
    return [(int(key), "") if key.isdecimal() else (-1, key) for key in keys]


def tuple_classes(tree: PyTree, before: Keys = ()) -> Iterator[tuple[Keys, str]]:
    """The keys and the class of each named tuple in a tree."""

    def is_inner_tuple(node: object) -> bool:
        return node is not tree and hasattr(node, "_fields")

    if hasattr(tree, "_fields"):
        yield before, type(tree).__name__
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_inner_tuple):
        if is_inner_tuple(node):
            yield from tuple_classes(node, before + names(path))
