"""The safetensors format: a file, a folder of them, or shards with an index. A `.` in a name is a `/` in a path."""

import contextlib
import functools
import json
import math
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import fsspec
import ml_dtypes
import numpy as np
import safetensors
from safetensors.numpy import save_file

from learners.checkpoint.storage.files import UNFINISHED, Files, json_object, open_directory
from learners.errors import CheckpointError, listing
from learners.plan import Shape
from learners.weights.tensors import Index, Reader, Tensor, reader_of

SUFFIX, INDEX = ".safetensors", ".index.json"
_LIBRARY_TYPES = {
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{"F16": "float16", "F32": "float32", "F64": "float64", "C64": "complex64", "BOOL": "bool"},
    "BF16": ml_dtypes.bfloat16,
}
# The library has no NumPy reader for these.
_SMALL_TYPES = {
    **{"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz, "F4": ml_dtypes.float4_e2m1fn},
    **{"F8_E5M2": ml_dtypes.float8_e5m2, "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz, "F8_E8M0": ml_dtypes.float8_e8m0fnu},
}
_TYPES = {code: np.dtype(dtype) for code, dtype in (_LIBRARY_TYPES | _SMALL_TYPES).items()}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class _Entry(NamedTuple):
    file: str
    name: str
    code: str
    shape: Shape
    start: int
    """Of its bytes in the file."""


def is_file(source: str) -> bool:
    return not os.path.isdir(source) and (source.endswith((SUFFIX, INDEX)) or os.path.isfile(source))


def find(source: str) -> list[Tensor] | None:
    """None if the source is not of this format. It reads only headers, so the start of each file is enough."""
    if is_file(source):
        folder, name = _parted(source)
        names = folder.entries()
        if name not in names and name + INDEX in names:  # as `write` leaves a large model
            name += INDEX
        entries = _indexed(folder, name) if name.endswith(".json") else _header(source)
    else:
        folder = open_directory(source)
        indices, files = ([x for x in folder.entries() if x.endswith(end)] for end in (SUFFIX + INDEX, SUFFIX))
        if len(indices) > 1:
            raise CheckpointError(f"{source} holds several indices: {listing(indices)}. Name one of them.")
        if not indices and not files:
            return None
        entries = _indexed(folder, indices[0]) if indices else [x for file in files for x in _header(folder.path(file))]

    seen: dict[str, _Entry] = {}
    for entry in entries:
        first = seen.setdefault(entry.name.replace(".", "/"), entry)
        if first is not entry:
            raise CheckpointError(f"Both {first.file} and {entry.file} hold {entry.name}. Name one file, or an index.")
    if not seen:
        raise CheckpointError(f"There are no safetensors weights in {source}.")
    return [Tensor(None, path, x.shape, _TYPES[x.code], functools.partial(_open, x)) for path, x in seen.items()]


def _parted(path: str) -> tuple[Files, str]:
    folder, _, name = path.rpartition("/")
    return open_directory(folder or "/"), name


def _weight_map(folder: Files, index: str) -> dict[str, str] | None:
    """The shard of each tensor, if the index is there and sound."""
    shards = (json_object(folder.read(index)) or {}).get("weight_map")
    return shards if isinstance(shards, dict) and all(isinstance(x, str) for x in shards.values()) else None


def _indexed(folder: Files, index: str) -> list[_Entry]:
    shards = _weight_map(folder, index)
    if shards is None:
        raise CheckpointError(
            f"{folder.path(index)} is missing, or is no index: it needs a `weight_map` of file names."
        )
    absent = sorted(set(shards.values()) - set(folder.entries()))
    if absent:
        raise CheckpointError(f"{folder.path(index)} names shards that are missing: {listing(absent)}. Fetch them too.")
    entries = [
        x for file in sorted(set(shards.values())) for x in _header(folder.path(file)) if shards.get(x.name) == file
    ]
    lacking = sorted(shards.keys() - {entry.name for entry in entries})
    if lacking:
        raise CheckpointError(f"{folder.path(shards[lacking[0]])} lacks {listing(lacking)}, which {index} puts there.")
    return entries


def _stream(file: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    opened: IO[bytes] = fsspec.open(file, use_listings_cache=False) if "://" in file else open(file, "rb")  # noqa: SIM115
    return opened


def _header(file: str) -> list[_Entry]:
    """The library refuses a file that is cut short, and `explain` is meant to work on the first megabytes."""
    try:
        with _stream(file) as stream:
            length = int.from_bytes(stream.read(8), "little")
            header = json_object(stream.read(length) if length <= _MAX_HEADER_BYTES else None)
    except OSError as error:
        raise CheckpointError(f"{file} cannot be read: {error}") from None
    if header is None:
        raise CheckpointError(f"{file} does not start with a safetensors header.")
    entries = []
    for name, fields in header.items():
        match fields:
            case _ if name == "__metadata__":
                continue
            case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), _]} if _is_shape(shape):
                if code not in _TYPES:
                    raise CheckpointError(
                        f"{file}: {name} has the type {code}, which is not one of {listing(_TYPES, 30)}."
                    )
                entries.append(_Entry(file, name, code, tuple(shape), 8 + length + start))
            case _:
                raise CheckpointError(
                    f"{file} has a damaged safetensors header: {name} needs a type, offsets, and a shape of whole "
                    f"numbers, but has {json.dumps(fields):.200}."
                )
    return entries


def _is_shape(shape: list[object]) -> bool:
    return all(type(size) is int and 0 <= size < 2**62 for size in shape)


def _open(entry: _Entry) -> Reader:
    if entry.code in _SMALL_TYPES or "://" in entry.file or not math.prod(entry.shape):
        return reader_of(_from_bytes(entry))

    def read(index: Index) -> np.ndarray:
        try:
            # Opened for each read, or the pages of the whole file would stay in this process's memory.
            with safetensors.safe_open(entry.file, "numpy") as file:
                part: np.ndarray = file.get_slice(entry.name)[index] if index else file.get_tensor(entry.name)
                return part
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{entry.file} is cut short or damaged: {error}.") from None

    return read


def _from_bytes(entry: _Entry) -> np.ndarray:
    dtype, size = _TYPES[entry.code], math.prod(entry.shape)
    length = size // 2 if entry.code == "F4" else size * dtype.itemsize
    with _stream(entry.file) as stream:
        stream.seek(entry.start)
        data = np.frombuffer(stream.read(length), np.uint8)
    if len(data) < length:
        raise CheckpointError(f"{entry.file} is cut short: it ends within {entry.name}.")
    if entry.code == "F4":  # two in a byte, the first in its low bits
        data = np.stack([data & 15, data >> 4], axis=-1)
    return data.view(dtype).reshape(entry.shape)


def write(path: str, shards: Iterable[Mapping[str, np.ndarray]], count: int) -> None:
    """One file; or for `count` above 1, shards beside it and an index. It replaces an earlier export to this path."""
    folder, name = _parted(path)
    stem = name.removesuffix(SUFFIX)
    files = [name] if count == 1 else [f"{stem}-{n:05}-of-{count:05}{SUFFIX}" for n in range(1, count + 1)]
    earlier = {name, *(x for x in (_weight_map(folder, name + INDEX) or {}).values() if x.startswith(f"{stem}-"))}
    places: dict[str, str] = {}
    size = 0
    try:
        for file, arrays in zip(files, shards, strict=True):
            named = {key.replace("/", "."): np.asarray(array, order="C") for key, array in arrays.items()}
            _save(named, folder.path(file + UNFINISHED))
            places |= dict.fromkeys(named, file)
            size += sum(array.nbytes for array in named.values())
            del arrays, named  # before the next shard is read
        folder.delete(name + INDEX)  # or for a moment it would name a mix of old and new shards
        for file in files:
            folder.replace(file + UNFINISHED, file)
    finally:
        for file in files:
            folder.delete(file + UNFINISHED)
    if count > 1:
        folder.write(
            name + INDEX, json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2).encode()
        )
    for file in (earlier - set(files)) & set(folder.entries()):
        folder.delete(file)


def _save(arrays: dict[str, np.ndarray], file: str) -> None:
    save = functools.partial(save_file, arrays, metadata={"format": "pt"})  # `transformers` asks for this mark
    try:
        if "://" not in file:
            os.makedirs(os.path.dirname(file), exist_ok=True)
            Path(file).touch()
            mode = os.stat(file).st_mode  # the library would leave the file to its owner alone
            save(file)
            os.chmod(file, mode)
            return
        with tempfile.TemporaryDirectory() as scratch:
            save(f"{scratch}/shard")
            fsspec.filesystem(file.partition("://")[0], use_listings_cache=False).put_file(f"{scratch}/shard", file)
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{file.removesuffix(UNFINISHED)} cannot be written: {error}") from None
