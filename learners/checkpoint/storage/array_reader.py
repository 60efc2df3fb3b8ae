"""Reads the arrays that Orbax wrote, directly with TensorStore, the library that Orbax writes them with.

Orbax's own reader takes some I/O errors for missing files, and abandons its other reads when one fails.
"""

import collections
import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts
from jax.sharding import Sharding

from learners.checkpoint.manifest import Record, Request
from learners.core.arrays.checksums import Array, checksums
from learners.core.arrays.placing import from_host
from learners.errors import Damaged

Fetch = Callable[[Mapping[Record, Sharding | None]], dict[Record, Array]]
"""A function that reads each record's array in its stored dtype. Without a sharding, the array is a NumPy array."""

_BYTES_IN_FLIGHT = 2**28
"""How far reading runs ahead of the copies to the devices."""
_STATUSES_OF_DAMAGE = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "INVALID_ARGUMENT", "FAILED_PRECONDITION")
# Any error of the system but ENOENT, and any HTTP error but 404 and 416, says nothing about the files.
_NO_ANSWER = re.compile(r"os_error_code='(?!2')|http_response_code='(?!404|416)|curl_code=")


class _PendingRead(NamedTuple):
    """The read of one array, which runs in the background."""

    record: Record
    byte_count: int
    finish: Callable[[], Array]
    """Waits for the bytes, and returns the array."""


def as_requested(requests: Sequence[Request], fetch: Fetch) -> list[Any]:
    """Returns an array for each request, though `fetch` reads each record only once. No two JAX arrays are shared."""
    # In reverse, so that a record is read with the sharding of its first request.
    shardings = {request.record: request.sharding for request in reversed(requests)}
    for record in shardings:
        if not record.fits_jax:
            # Without x64, JAX would narrow a 64-bit array before its checksum is verified.
            shardings[record] = None
    stored = fetch(shardings)

    used_records = set()
    arrays = []
    for request in requests:
        arrays.append(_convert(stored[request.record], request, is_used=request.record in used_records))
        used_records.add(request.record)
    return arrays


def _convert(array: Array, request: Request, is_used: bool) -> Array:
    """Gives an array the request's dtype and sharding, and copies it if an earlier request has used it.

    A request without a sharding gets the array as it was read.
    """
    _, dtype, sharding = request
    if sharding is None:
        return array
    if isinstance(array, np.ndarray):
        return jax.device_put(array.astype(dtype), sharding)
    if not is_used and array.dtype == dtype:
        return array
    on_device = jax.device_put(array, sharding.with_memory_kind("device"))
    converted = jnp.copy(on_device) if on_device.dtype == dtype else on_device.astype(dtype)
    return jax.device_put(converted, sharding)


def read(path: str, shardings: Mapping[Record, Sharding | None]) -> dict[Record, Array]:
    """Reads this host's shards of each record's array. An array without a sharding stays a NumPy array."""
    arrays: dict[Record, Array] = {}
    pending: collections.deque[_PendingRead] = collections.deque()
    bytes_in_flight = 0
    with _classifying_errors():
        stores = _open(path, list(shardings))
        for record, store in zip(shardings, stores, strict=True):
            pending.append(_start_read(record, store, shardings[record]))
            bytes_in_flight += pending[-1].byte_count
            while len(pending) > 1 and bytes_in_flight > _BYTES_IN_FLIGHT:
                oldest = pending.popleft()
                arrays[oldest.record] = oldest.finish()
                bytes_in_flight -= oldest.byte_count
        while pending:
            oldest = pending.popleft()
            arrays[oldest.record] = oldest.finish()
    return arrays


def _start_read(record: Record, store: ts.TensorStore, sharding: Sharding | None) -> _PendingRead:
    whole_array = ()
    indices = sharding.addressable_devices_indices_map(store.shape).values() if sharding else [whole_array]
    shards = {str(index): store[index or ...] for index in indices}  # replicas have one index, and so share one read
    futures = {name: shard.read() for name, shard in shards.items()}

    def wait_for_shard(index: tuple[slice, ...] | None) -> np.ndarray:
        return np.asarray(futures[str(index)].result())

    def finish() -> Array:
        if sharding is None:
            return wait_for_shard(whole_array)
        return from_host(store.shape, sharding, wait_for_shard).block_until_ready()

    element_count = sum(shard.size for shard in shards.values())
    return _PendingRead(record, element_count * store.dtype.numpy_dtype.itemsize, finish)


def check(path: str, records: Sequence[Record]) -> None:
    """Checks that a new checkpoint opens: every array has all its chunks, and the smallest matches its checksum."""
    if not records:
        return
    with _classifying_errors():
        queries = [store.storage_statistics(query_fully_stored=True) for store in _open(path, records)]
        is_complete = all(query.result().fully_stored for query in queries)
    smallest = min(records, key=lambda record: record.size)
    if not is_complete or not _matches_checksum(path, smallest):
        raise Damaged("its arrays do not read back as they were written.")


def _matches_checksum(path: str, record: Record) -> bool:
    arrays = read(path, {record: None})
    return checksums(arrays.values()) == [record.checksum]


def _open(path: str, records: Sequence[Record]) -> list[ts.TensorStore]:
    """Opens each record's array, and checks that it has the recorded shape."""
    context = ts.Context({"file_io_concurrency": {"limit": 32}, "cache_pool#index": {"total_bytes_limit": 10**8}})
    base = f"{path}/" if "://" in path else {"driver": "file", "path": f"{path}/"}
    database_spec = {"driver": "ocdbt", "base": base, "cache_pool": "cache_pool#index"}
    database = ts.KvStore.open(database_spec, context=context).result()

    array_spec = {
        "driver": "zarr",
        "fill_missing_data_reads": False,
        "recheck_cached_data": False,
        "recheck_cached_metadata": False,
    }
    futures = [
        ts.open(array_spec, kvstore=database / f"{record.array}/", context=context, read=True) for record in records
    ]
    stores = [future.result() for future in futures]

    for record, store in zip(records, stores, strict=True):
        shape = record.batch + record.shape
        # A PRNG key is stored as its data, which has further axes at the end.
        stored_shape = store.shape[: len(shape)] if record.prng else store.shape
        if stored_shape != shape:
            raise Damaged(f"the array {record.array} has the shape {store.shape}, not {shape}.")
    return stores


@contextlib.contextmanager
def _classifying_errors() -> Iterator[None]:
    """Turns TensorStore's errors into Damaged if the files are at fault, and into OSError if they were not reached."""
    try:
        yield
    except ValueError as error:
        message = str(error)
        starts_with_status = re.match(r"[A-Z_]+: ", message)
        if not starts_with_status:
            if "OCDBT" not in message:  # the error is not TensorStore's
                raise
            message = f"INVALID_ARGUMENT: {message}"  # the one status that TensorStore does not name
        cause = summary(message)
        if message.startswith(_STATUSES_OF_DAMAGE) and not _NO_ANSWER.search(message):
            raise Damaged(f"a file is missing, cut short or corrupt ({cause}).") from None
        raise OSError(cause) from None


def summary(message: str) -> str:
    """Shortens one of TensorStore's messages, which can fill a page, to its status and its root cause."""
    without_details = re.split(r" \[\w+( \w+)?=", message)[0]
    parts = without_details.split(": ")
    if len(parts) >= 4:
        parts = [parts[0], *parts[-2:]]
    return ": ".join(parts)[:600]
