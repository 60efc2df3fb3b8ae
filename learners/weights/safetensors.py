"""The safetensors format: a file, a folder of them, or shards with an index. A `.` in a name is a `/` in a path.

The library writes them. It cannot read a header without the rest, a file in a bucket, or into NumPy an 8-bit float.
"""

import functools
import json
import math
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import fsspec
import jax.numpy as jnp
import numpy as np
import pydantic
import safetensors
from safetensors.numpy import save_file

from learners.checkpoint.manifest import Record, Request
from learners.checkpoint.storage.filesystems import UNFINISHED, Files, json_object, open_directory
from learners.config import values
from learners.errors import CheckpointError, failing_as, listing
from learners.weights.conversion import NO_COLLECTION, Source, placed

SUFFIX, INDEX = ".safetensors", ".index.json"
_SHARD = re.compile(r"(?P<stem>.*)-\d+-of-(?P<count>\d+)\.safetensors")
_TYPES = {
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{"F16": "float16", "F32": "float32", "F64": "float64", "BF16": "bfloat16", "C64": "complex64", "BOOL": "bool"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F4": "float4_e2m1fn"},
    **{"F8_E5M2": "float8_e5m2", "F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E8M0": "float8_e8m0fnu"},
}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_Size = Annotated[int, pydantic.Field(strict=True, ge=0, lt=2**62)]


class _Described(pydantic.BaseModel):
    dtype: Literal[tuple(_TYPES)]  # type: ignore[valid-type]
    shape: list[_Size]
    data_offsets: tuple[_Size, _Size]


class _Entry(NamedTuple):
    file: str
    name: str
    start: int
    """Of the file's data, from which the offsets count."""
    header: _Described


def is_file(source: str) -> bool:
    return not os.path.isdir(source) and (source.endswith((SUFFIX, INDEX)) or os.path.isfile(source))


def find(source: str) -> Source | None:
    """None if the source is not of this format. It reads only headers, so the start of each file is enough."""
    if is_file(source):
        folder, name = _parted(source)
        names = folder.entries()
        if name not in names and name + INDEX in names:  # as `write` leaves a large model
            name += INDEX
        entries = _indexed(folder, name) if name.endswith(".json") else _header(source)
    else:
        folder = open_directory(source)
        chosen = _model_in(folder)
        if not chosen:
            return None
        is_index = chosen[0].endswith(INDEX)
        entries = (
            _indexed(folder, chosen[0]) if is_index else [x for file in chosen for x in _header(folder.path(file))]
        )

    seen: dict[str, _Entry] = {}
    for entry in entries:
        first = seen.setdefault(entry.name.replace(".", "/"), entry)
        if first is not entry:
            raise CheckpointError(f"Both {first.file} and {entry.file} hold {entry.name}. Name one file, or an index.")
    if not seen:
        raise CheckpointError(f"There are no safetensors weights in {source}.")
    records = [Record.of_variable(path, (NO_COLLECTION, path), x.header.shape, _type(x)) for path, x in seen.items()]

    def read(requests: Sequence[Request]) -> list[Any]:
        mapped = functools.cache(_mapped)  # arrays for the host keep their map, and each is an open file
        return [placed(_values(seen[x.record.array], _mapped if x.sharding else mapped), x.sharding) for x in requests]

    return Source(records, read)


def _model_in(folder: Files) -> list[str]:
    """One index, or the files of one model. Of several, the one that is called `model`."""
    indices, files = ([x for x in folder.entries() if x.endswith(end)] for end in (SUFFIX + INDEX, SUFFIX))
    shards = {shard for index in indices for shard in (_weight_map(folder, index) or {}).values()}
    models = indices + [file for file in files if file not in shards and not _SHARD.fullmatch(file)]
    usual = [name for name in models if name.removesuffix(INDEX) == f"model{SUFFIX}"]
    if not indices and not usual:
        _check_all_shards(folder, files)
        return files
    if len(usual or models) > 1:
        raise CheckpointError(f"{folder.root} holds several models: {listing(usual or models)}. Name one of them.")
    return usual or models


def _check_all_shards(folder: Files, files: Sequence[str]) -> None:
    """Without an index, only their names tell that shards are missing."""
    shards = filter(None, map(_SHARD.fullmatch, files))
    for (stem, count), found in Counter((shard["stem"], int(shard["count"])) for shard in shards).items():
        if found < count:
            raise CheckpointError(
                f"{folder.root} holds only {found} of the {count} shards of {stem}, as after an export or a download "
                "that failed. Write or fetch them again, or name one file."
            )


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


def _mapped(file: str) -> np.ndarray:
    """A map is not kept, or all the file's pages would stay in this process."""
    return np.asarray(np.memmap(file, np.uint8, "r") if os.path.getsize(file) else [], np.uint8)


def _bytes(file: str, start: int, stop: int, mapped: Callable[[str], np.ndarray] = _mapped) -> np.ndarray:
    """Fewer, if the file ends first."""
    with failing_as(f"{file} cannot be read"):
        if "://" in file:
            return np.frombuffer(fsspec.filesystem(file.partition("://")[0]).cat_file(file, start, stop), np.uint8)
        return mapped(file)[start:stop]


def _header(file: str) -> list[_Entry]:
    start = 8 + int.from_bytes(_bytes(file, 0, 8).tobytes(), "little")
    header = json_object(_bytes(file, 8, start).tobytes() if start <= _MAX_HEADER_BYTES else None)
    if header is None:
        raise CheckpointError(f"{file} does not start with a safetensors header.")
    header.pop("__metadata__", None)
    try:
        described = pydantic.TypeAdapter(dict[str, _Described]).validate_python(header)
    except pydantic.ValidationError as error:
        place, problem = values.located(error)[0]
        raise CheckpointError(
            f"{file} has a damaged safetensors header: {values.dotted(place)}: {problem:.400}"
        ) from None
    return [_Entry(file, name, start, each) for name, each in described.items()]


def _type(entry: _Entry) -> np.dtype:
    return jnp.dtype(_TYPES[entry.header.dtype])


def _values(entry: _Entry, mapped: Callable[[str], np.ndarray]) -> np.ndarray:
    start, stop = (entry.start + offset for offset in entry.header.data_offsets)
    data = _bytes(entry.file, start, stop, mapped) if stop > start else np.zeros(0, np.uint8)
    if entry.header.dtype == "F4":  # two in a byte, the first in its low bits
        data = np.stack([data & 15, data >> 4], axis=-1)
    if data.size != math.prod(entry.header.shape) * _type(entry).itemsize:
        raise CheckpointError(f"{entry.file} is cut short or damaged: it lacks some of {entry.name}.")
    return data.view(_type(entry)).reshape(entry.header.shape)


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
    except BaseException:
        for file in files:
            folder.delete(file + UNFINISHED)
        raise
    folder.delete(name + INDEX)
    if count > 1:  # until the last shard is in place, the folder must not pass for a whole model of old and new ones
        folder.delete(files[-1])
    for file in files:
        folder.replace(file + UNFINISHED, file)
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
