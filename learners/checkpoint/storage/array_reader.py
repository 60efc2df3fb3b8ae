"""Reads the arrays that Orbax wrote, with the library that it writes them with.

Orbax's own reader takes some I/O errors for missing files, and abandons its other reads when one fails.
"""

import collections
import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts
from jax.sharding import Sharding

from learners.checkpoint.manifest import Record, Request
from learners.core.arrays.checksums import Array, checksums
from learners.core.arrays.placing import from_host
from learners.errors import Damaged

_BYTES_IN_FLIGHT = 2**28
"""How far reading runs ahead of the copies to the devices."""
_STATUSES_OF_DAMAGE = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "INVALID_ARGUMENT", "FAILED_PRECONDITION")
# Any error of the system but ENOENT, and any HTTP error but 404 and 416, says nothing about the files.
_NO_ANSWER = re.compile(r"os_error_code='(?!2')|http_response_code='(?!404|416)|curl_code=")


def as_requested(
    requests: Sequence[Request], fetch: Callable[[Mapping[Record, Sharding | None]], dict[Record, Array]]
) -> list[Any]:
    """Makes an array of its own for each request, though `fetch` reads each record only once."""
    first = {request.record: request.sharding for request in reversed(requests)}
    # Without x64, JAX would narrow a 64-bit array before its checksum is verified.
    first |= {record: None for record in first if not record.fits_jax}
    stored, used, results = fetch(first), set(), []
    for record, dtype, sharding in requests:
        array = stored[record]
        if sharding is not None and isinstance(array, np.ndarray):
            array = jax.device_put(array.astype(dtype), sharding)
        elif sharding is not None and (record in used or array.dtype != dtype):
            array = jax.device_put(array, sharding.with_memory_kind("device"))
            array = jax.device_put(jnp.copy(array) if array.dtype == dtype else array.astype(dtype), sharding)
        used.add(record)
        results.append(array)
    return results


def read(path: str, wanted: Mapping[Record, Sharding | None]) -> dict[Record, Array]:
    """Reads this host's shards of each array. One without a sharding stays a NumPy array."""
    arrays: dict[Record, Array] = {}
    under_way: collections.deque[tuple[Record, int, Callable[[], Array]]] = collections.deque()
    in_flight = 0
    with _telling_damage():
        for record, store in zip(wanted, _open(path, list(wanted)), strict=True):
            under_way.append((record, *_start(store, wanted[record])))
            in_flight += under_way[-1][1]
            while len(under_way) > 1 and in_flight > _BYTES_IN_FLIGHT:
                oldest, size, finish = under_way.popleft()
                arrays[oldest], in_flight = finish(), in_flight - size
        while under_way:
            oldest, _, finish = under_way.popleft()
            arrays[oldest] = finish()
    return arrays


def _start(store: ts.TensorStore, sharding: Sharding | None) -> tuple[int, Callable[[], Array]]:
    """The bytes that it has begun to read, and a function that waits for the array."""
    indices = sharding.addressable_devices_indices_map(store.shape).values() if sharding else [()]
    parts = {str(index): store[index or ...] for index in indices}  # replicas share one read
    futures = {name: part.read() for name, part in parts.items()}

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        return np.asarray(futures[str(index)].result())

    def finish() -> Array:
        return from_host(store.shape, sharding, shard).block_until_ready() if sharding else shard(())

    return sum(part.size for part in parts.values()) * store.dtype.numpy_dtype.itemsize, finish


def check(path: str, records: Sequence[Record]) -> None:
    """Shows that a new checkpoint opens: every array has all its chunks, and the smallest has its checksum."""
    if not records:
        return
    with _telling_damage():
        queries = [store.storage_statistics(query_fully_stored=True) for store in _open(path, records)]
        complete = all(query.result().fully_stored for query in queries)
    smallest = min(records, key=lambda record: record.size)
    if not complete or checksums(read(path, {smallest: None}).values()) != [smallest.checksum]:
        raise Damaged("its arrays do not read back as they were written.")


def _open(path: str, records: Sequence[Record]) -> list[ts.TensorStore]:
    context = ts.Context({"file_io_concurrency": {"limit": 32}, "cache_pool#index": {"total_bytes_limit": 10**8}})
    base = f"{path}/" if "://" in path else {"driver": "file", "path": f"{path}/"}
    index = {"driver": "ocdbt", "base": base, "cache_pool": "cache_pool#index"}
    database = ts.KvStore.open(index, context=context).result()
    spec = {"driver": "zarr", "fill_missing_data_reads": False}
    spec |= {"recheck_cached_data": False, "recheck_cached_metadata": False}
    opening = [ts.open(spec, kvstore=database / f"{record.array}/", context=context, read=True) for record in records]
    stores = [future.result() for future in opening]
    for record, store in zip(records, stores, strict=True):
        shape = record.batch + record.shape
        if store.shape[: len(shape) if record.prng else None] != shape:
            raise Damaged(f"the array {record.array} has the shape {store.shape}, not {shape}.")
    return stores


@contextlib.contextmanager
def _telling_damage() -> Iterator[None]:
    """Raises Damaged only for an answer that the files gave, and OSError if they gave none."""
    try:
        yield
    except ValueError as error:
        text = str(error)
        if not re.match(r"[A-Z_]+: ", text):
            if "OCDBT" not in text:  # not TensorStore's
                raise
            text = f"INVALID_ARGUMENT: {text}"  # the one status that it does not name
        cause = summary(text)
        if text.startswith(_STATUSES_OF_DAMAGE) and not _NO_ANSWER.search(text):
            raise Damaged(f"a file is missing, cut short or corrupt ({cause}).") from None
        raise OSError(cause) from None


def summary(message: str) -> str:
    """The status and the root cause in one of TensorStore's messages, which can fill a page."""
    parts = re.split(r" \[\w+( \w+)?=", message)[0].split(": ")
    return ": ".join(parts if len(parts) < 4 else [parts[0], *parts[-2:]])[:600]
