"""Reads and writes safetensors: a file, a folder of files, or shards with an index.

A file has 8 bytes that give the length of a JSON header, that header, and then the data. A `.` in a tensor's name is a
`/` in a path.

The `safetensors` library writes the files, but this module reads them itself. The library cannot read a header without
the rest, a file in a bucket, or an 8-bit float into NumPy.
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
from learners.weights.conversion import NO_COLLECTION, Source, put_in_shards

SUFFIX = ".safetensors"
_INDEX_SUFFIX = ".index.json"
_SHARD_NAME = re.compile(r"(?P<stem>.*)-\d+-of-(?P<count>\d+)\.safetensors")
_DTYPES = {
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "BF16": "bfloat16",
    "C64": "complex64",
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F4": "float4_e2m1fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_METADATA = {"format": "pt"}  # `transformers` asks for this mark
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_Size = Annotated[int, pydantic.Field(strict=True, ge=0, lt=2**62)]
_MapFile = Callable[[str], np.ndarray]


class _Described(pydantic.BaseModel):
    """What a file's header says of one tensor."""

    dtype: Literal[tuple(_DTYPES)]  # type: ignore[valid-type]
    shape: list[_Size]
    data_offsets: tuple[_Size, _Size]


class _StoredTensor(NamedTuple):
    """A tensor, and where it lies."""

    file: str
    name: str
    data_start: int
    """Where the file's data starts. The header's offsets count from there."""
    header: _Described

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(_DTYPES[self.header.dtype])


def is_file(source: str) -> bool:
    """Returns whether the path is a local file, or is named like a safetensors file or an index and is no folder."""
    if os.path.isdir(source):
        return False
    return source.endswith((SUFFIX, _INDEX_SUFFIX)) or os.path.isfile(source)


def find(source: str) -> Source | None:
    """Opens a file, an index or a folder, or returns None for a folder without safetensors.

    It reads only headers, so the start of each file is enough.
    """
    tensors = _tensors_in_file(source) if is_file(source) else _tensors_in_folder(source)
    if tensors is None:
        return None
    if not tensors:
        raise CheckpointError(f"There are no safetensors weights in {source}.")

    by_path: dict[str, _StoredTensor] = {}
    records = []
    for tensor in tensors:
        path = tensor.name.replace(".", "/")
        if path in by_path:
            raise CheckpointError(
                f"Both {by_path[path].file} and {tensor.file} hold {tensor.name}. Name one file, or an index."
            )
        by_path[path] = tensor
        records.append(Record.of_variable(path, (NO_COLLECTION, path), tensor.header.shape, tensor.dtype))

    def read(requests: Sequence[Request]) -> list[Any]:
        # An array that stays on the host keeps its map, and each map is an open file, so those arrays share maps.
        map_file_once = functools.cache(_map_file)

        def read_one(request: Request) -> Any:
            map_file: _MapFile = map_file_once if request.sharding is None else _map_file
            array = _read_tensor(by_path[request.record.array], map_file)
            return put_in_shards(array, request.sharding)

        return [read_one(request) for request in requests]

    return Source(records, read)


def _tensors_in_file(path: str) -> list[_StoredTensor]:
    folder, name = _split_path(path)
    file_names = folder.entries()
    # For a large model, `write` leaves an index in place of the file that it was asked for.
    if name not in file_names and name + _INDEX_SUFFIX in file_names:
        name += _INDEX_SUFFIX
    if name.endswith(".json"):
        return _tensors_in_index(folder, name)
    return _read_header(path)


def _tensors_in_folder(path: str) -> list[_StoredTensor] | None:
    folder = open_directory(path)
    file_names = _choose_model(folder)
    if not file_names:
        return None
    if file_names[0].endswith(_INDEX_SUFFIX):
        return _tensors_in_index(folder, file_names[0])
    return [tensor for name in file_names for tensor in _read_header(folder.path(name))]


def _choose_model(folder: Files) -> list[str]:
    """Returns the name of one index, or the names of one model's files. Of several models, it picks `model`."""
    indices = [name for name in folder.entries() if name.endswith(SUFFIX + _INDEX_SUFFIX)]
    files = [name for name in folder.entries() if name.endswith(SUFFIX)]
    indexed_shards = {shard for index in indices for shard in _shards_of_index(folder, index)}
    single_files = [name for name in files if name not in indexed_shards and not _SHARD_NAME.fullmatch(name)]
    models = indices + single_files
    default_models = [name for name in models if name.removesuffix(_INDEX_SUFFIX) == f"model{SUFFIX}"]
    if not indices and not default_models:
        _check_no_shard_is_missing(folder, files)
        return files

    candidates = default_models or models
    if len(candidates) > 1:
        raise CheckpointError(f"{folder.root} holds several models: {listing(candidates)}. Name one of them.")
    return candidates


def _check_no_shard_is_missing(folder: Files, files: Sequence[str]) -> None:
    """Counts shards against the total in their names, since without an index nothing else shows a missing one."""
    counts: Counter[tuple[str, int]] = Counter()
    for name in files:
        match = _SHARD_NAME.fullmatch(name)
        if match:
            counts[match["stem"], int(match["count"])] += 1
    for (stem, total), count in counts.items():
        if count < total:
            raise CheckpointError(
                f"{folder.root} holds only {count} of the {total} shards of {stem}, as after an export or a download "
                "that failed. Write or fetch them again, or name one file."
            )


def _split_path(path: str) -> tuple[Files, str]:
    folder, _, name = path.rpartition("/")
    return open_directory(folder or "/"), name


def _read_weight_map(folder: Files, index: str) -> dict[str, str] | None:
    """Returns the shard of each tensor, or None if the index is missing or malformed."""
    contents = json_object(folder.read(index)) or {}
    weight_map = contents.get("weight_map")
    if isinstance(weight_map, dict) and all(isinstance(shard, str) for shard in weight_map.values()):
        return weight_map
    return None


def _shards_of_index(folder: Files, index: str) -> set[str]:
    weight_map = _read_weight_map(folder, index) or {}
    return set(weight_map.values())


def _tensors_in_index(folder: Files, index: str) -> list[_StoredTensor]:
    weight_map = _read_weight_map(folder, index)
    if weight_map is None:
        raise CheckpointError(
            f"{folder.path(index)} is missing, or is no index: it needs a `weight_map` of file names."
        )
    shards = set(weight_map.values())
    missing_shards = sorted(shards - set(folder.entries()))
    if missing_shards:
        raise CheckpointError(
            f"{folder.path(index)} names shards that are missing: {listing(missing_shards)}. Fetch them too."
        )

    tensors = []
    for shard in sorted(shards):
        tensors += [tensor for tensor in _read_header(folder.path(shard)) if weight_map.get(tensor.name) == shard]
    missing_names = sorted(weight_map.keys() - {tensor.name for tensor in tensors})
    if missing_names:
        shard_path = folder.path(weight_map[missing_names[0]])
        raise CheckpointError(f"{shard_path} lacks {listing(missing_names)}, which {index} puts there.")
    return tensors


def _map_file(file: str) -> np.ndarray:
    """Maps a local file into memory. Do not keep the map, or all the pages that were read stay in this process."""
    if os.path.getsize(file) == 0:  # an empty file cannot be mapped
        return np.zeros(0, np.uint8)
    return np.asarray(np.memmap(file, np.uint8, "r"))


def _read_bytes(file: str, start: int, stop: int, map_file: _MapFile = _map_file) -> np.ndarray:
    """Returns the bytes from `start` to `stop`, or fewer if the file ends first."""
    with failing_as(f"{file} cannot be read"):
        if "://" not in file:
            return map_file(file)[start:stop]
        protocol, _, _ = file.partition("://")
        data = fsspec.filesystem(protocol).cat_file(file, start, stop)
        return np.frombuffer(data, np.uint8)


def _read_header(file: str) -> list[_StoredTensor]:
    header_length = int.from_bytes(_read_bytes(file, 0, _LENGTH_BYTES).tobytes(), "little")
    data_start = _LENGTH_BYTES + header_length
    header = None
    if data_start <= _MAX_HEADER_BYTES:
        header = json_object(_read_bytes(file, _LENGTH_BYTES, data_start).tobytes())
    if header is None:
        raise CheckpointError(f"{file} does not start with a safetensors header.")

    header.pop("__metadata__", None)
    try:
        tensor_headers = pydantic.TypeAdapter(dict[str, _Described]).validate_python(header)
    except pydantic.ValidationError as error:
        location, problem = values.located(error)[0]
        raise CheckpointError(
            f"{file} has a damaged safetensors header: {values.dotted(location)}: {problem:.400}"
        ) from None
    return [_StoredTensor(file, name, data_start, tensor_header) for name, tensor_header in tensor_headers.items()]


def _read_tensor(tensor: _StoredTensor, map_file: _MapFile) -> np.ndarray:
    start, stop = tensor.header.data_offsets
    if stop > start:
        data = _read_bytes(tensor.file, tensor.data_start + start, tensor.data_start + stop, map_file)
    else:
        data = np.zeros(0, np.uint8)
    # The file packs two 4-bit floats into a byte, the first in its low bits. NumPy gives each a byte.
    if tensor.header.dtype == "F4":
        data = np.stack([data & 15, data >> 4], axis=-1)
    if data.size != math.prod(tensor.header.shape) * tensor.dtype.itemsize:
        raise CheckpointError(f"{tensor.file} is cut short or damaged: it lacks some of {tensor.name}.")
    return data.view(tensor.dtype).reshape(tensor.header.shape)


def write(path: str, shards: Iterable[Mapping[str, np.ndarray]], num_shards: int) -> None:
    """Writes one file at `path`, or several shards and an index beside it.

    An earlier export to this path is replaced, but only once all new files are written.
    """
    folder, name = _split_path(path)
    stem = name.removesuffix(SUFFIX)
    index = name + _INDEX_SUFFIX
    is_sharded = num_shards > 1
    if is_sharded:
        files = [f"{stem}-{number:05}-of-{num_shards:05}{SUFFIX}" for number in range(1, num_shards + 1)]
    else:
        files = [name]
    earlier_shards = {shard for shard in _shards_of_index(folder, index) if shard.startswith(f"{stem}-")}
    outdated_files = {name, *earlier_shards} - set(files)

    weight_map, total_bytes = _write_unfinished(folder, files, shards)

    # Until the last shard is in place, the folder must not pass for a whole model made of old and new shards.
    folder.delete(index)
    if is_sharded:
        folder.delete(files[-1])
    for file in files:
        folder.replace(file + UNFINISHED, file)
    if is_sharded:
        contents = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        folder.write(index, json.dumps(contents, indent=2).encode())
    for file in outdated_files & set(folder.entries()):
        folder.delete(file)


def _write_unfinished(
    folder: Files, files: Sequence[str], shards: Iterable[Mapping[str, np.ndarray]]
) -> tuple[dict[str, str], int]:
    """Writes all files under temporary names, or none. Returns the file of each tensor, and their bytes in all."""
    weight_map: dict[str, str] = {}
    total_bytes = 0
    try:
        for file, arrays in zip(files, shards, strict=True):
            tensors = {path.replace("/", "."): np.asarray(array, order="C") for path, array in arrays.items()}
            _save_tensors(tensors, folder.path(file + UNFINISHED))
            weight_map |= dict.fromkeys(tensors, file)
            total_bytes += sum(array.nbytes for array in tensors.values())
            del arrays, tensors  # before the next shard is read
    except BaseException:
        for file in files:
            folder.delete(file + UNFINISHED)
        raise
    return weight_map, total_bytes


def _save_tensors(tensors: dict[str, np.ndarray], file: str) -> None:
    try:
        if "://" in file:
            _save_to_bucket(tensors, file)
        else:
            _save_to_disk(tensors, file)
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{file.removesuffix(UNFINISHED)} cannot be written: {error}") from None


def _save_to_disk(tensors: dict[str, np.ndarray], file: str) -> None:
    os.makedirs(os.path.dirname(file), exist_ok=True)
    # The library would let only the owner read the file, so it gets back the mode that any new file has.
    Path(file).touch()
    mode = os.stat(file).st_mode
    save_file(tensors, file, metadata=_METADATA)
    os.chmod(file, mode)


def _save_to_bucket(tensors: dict[str, np.ndarray], url: str) -> None:
    protocol, _, _ = url.partition("://")
    with tempfile.TemporaryDirectory() as scratch:
        local_file = f"{scratch}/shard"
        save_file(tensors, local_file, metadata=_METADATA)
        fsspec.filesystem(protocol, use_listings_cache=False).put_file(local_file, url)
