"""Stored weights as a model would name and shape them: renamed, transformed, cast and given their collections."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from learners.checkpoint.manifest import Record, Request
from learners.checkpoint.stored import Rename, renamed
from learners.errors import CheckpointError
from learners.plan import PARAMS, RNGS, Key, label
from learners.state import VARIABLE, Slot
from learners.weights.conversion import NO_COLLECTION, Source, Transform, Transpose, as_function, cast, placed

_BYTES_AT_ONCE = 2**26
"""Of arrays that wait for their cast. Each call of Orbax takes time for every array in the checkpoint."""


class Converted:
    """Like a `Source`, without RNG state. `keys` are those of the model's variables."""

    def __init__(
        self, source: Source, keys: Collection[Key], rename: Rename | None, transform: Transform | Transpose | None
    ) -> None:
        rngs = {path for collection, path in keys if collection == RNGS}
        by_slot = renamed([record for record in source.records if record.key[0] != RNGS], rename)
        named = {slot.leaf: record for slot, record in by_slot.items() if slot.leaf and slot.leaf[1] not in rngs}
        self._source, self._transform = source, as_function(transform, [path for _, path in named])
        self._origins: dict[Key, tuple[str, Record]] = {}
        self.records: list[Record] = []
        for key, (name, record) in zip(_with_collections(named, keys), named.items(), strict=True):
            if key in self._origins:
                both = f"{self._origins[key][1].key[1]} and {record.key[1]}"
                raise CheckpointError(f"Both {both} would fill {label(key)}. Discard one, with `rename`.")
            self._origins[key] = name[1], record
            if self._transform:  # on an array that takes no memory, so that all wrong shapes are known before a read
                result = self._transformed(name[1], np.broadcast_to(np.ones((), record.type), record.shape))
                record = Record.of_variable(record.array, key, result.shape, result.dtype)
            is_as_stored = key == record.key
            self.records.append(record if is_as_stored else record._replace(slot=Slot(VARIABLE, leaf=key), layers=None))

    def read(self, requests: Sequence[Request]) -> list[jax.Array]:
        arrays = {}
        for group in self._groups(requests):
            stored = self._source.read(list(map(self._as_stored, group)))
            for request in group:
                arrays[request] = self._finished(request, stored.pop(0))
        return [arrays[request] for request in requests]

    def _groups(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """Those to read together. The host holds one whole tensor at a time."""
        group, size = [], 0
        for request in requests:
            if self._is_on_host(request):
                yield [request]
                continue
            group.append(request)
            size += 0 if request.record.type == request.dtype else request.record.bytes
            if size >= _BYTES_AT_ONCE:
                yield group
                group, size = [], 0
        yield from [group] if group else []

    def _is_on_host(self, request: Request) -> bool:
        """Not every device has every type, and JAX compares integers of two types in too few bits to see a loss."""
        record = self._origins[request.record.key][1]
        is_awkward = not record.fits_jax or record.type.itemsize < 2 or jnp.issubdtype(record.type, jnp.integer)
        return bool(self._transform) or (is_awkward and record.type != request.dtype)

    def _as_stored(self, request: Request) -> Request:
        record = self._origins[request.record.key][1]
        return Request(record, record.type, None if self._is_on_host(request) else request.sharding)

    def _finished(self, request: Request, array: Any) -> jax.Array:
        path = self._origins[request.record.key][0]
        if self._is_on_host(request):
            return placed(cast(self._transformed(path, array), request.dtype, path), request.sharding)
        return jax.device_put(cast(array, request.dtype, path), request.sharding)

    def _transformed(self, path: str, array: np.ndarray) -> np.ndarray:
        result = self._transform(path, array) if self._transform else array
        if not hasattr(result, "shape"):
            raise CheckpointError(f"`transform` must return an array, but gave {result!r:.50} for {path}.")
        return np.asarray(result)


def _with_collections(names: Collection[Key], keys: Collection[Key]) -> Iterator[Key]:
    """A name may start with its collection. Otherwise it means the parameter, or else any variable of that path."""
    known = {path: (collection, "") for collection, path in sorted(keys, key=lambda key: key[0] == PARAMS)}
    known |= {f"{collection}/{path}": (collection, f"{collection}/") for collection, path in keys}
    for collection, path in names:
        front = ""
        if collection == NO_COLLECTION:
            paths = [path, *(stack for stack, _, _ in as_layer(path))]
            collection, front = next((known[each] for each in paths if each in known), (PARAMS, ""))
        yield collection, path.removeprefix(front)


def as_layer(path: str) -> Iterator[tuple[str, str, int]]:
    """Each number in a path may be that of a layer: then this is its stack, the prefix before it, and its place."""
    keys = path.split("/")
    for place, key in enumerate(keys):
        if key.isdecimal() and str(int(key)) == key:
            yield "/".join(keys[:place] + keys[place + 1 :]), "/".join(keys[:place]), place
