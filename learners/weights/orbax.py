"""Finds the variables in a checkpoint that plain Orbax wrote, as Flax's examples and MaxText do."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorstore as ts

from learners.checkpoint.storage import arrays
from learners.checkpoint.storage.files import Files, json_object, open_directory
from learners.errors import CheckpointError, listing
from learners.plan import PARAMS, RNGS
from learners.weights.tensors import Index, Reader, Tensor

Keys = tuple[str, ...]

_METADATA = "_METADATA"
_STEP = re.compile(r"(\w+_)?(\d+)")
_USUAL_ITEMS = ("default", "items", "state", "model", "params")
_NO_VARIABLES = ("opt_state", "optimizer", "step")


def find(source: str, step: int | None) -> list[Tensor] | None:
    """None if the source is no such checkpoint. It may be a folder of steps, one step, or one item of a step."""
    numbered = _steps(open_directory(source))
    if len({prefix for prefix, _ in numbered}) > 1 and any(map(_item, numbered.values())):
        found = listing(each.root.rpartition("/")[2] for each in numbered.values())
        raise CheckpointError(f"{source} holds the steps of several models: {found}. Add the right one to the path.")
    steps = {number: each for (_, number), each in numbered.items()}
    chosen = step if step in steps else max(steps, default=None)
    folder = _item(open_directory(source) if chosen is None else steps[chosen])
    if folder is None:
        return None
    if step is not None and step not in steps:
        raise CheckpointError(f"There is no step {step} in {source}. Its steps: {listing(sorted(steps)) or 'none'}.")
    metadata: Any = json_object(folder.read(_METADATA))
    try:
        stored = [
            tuple(str(key["key"]) for key in leaf["key_metadata"])
            for leaf in metadata["tree_metadata"].values()
            if not leaf["value_metadata"]["skip_deserialize"] and leaf["value_metadata"]["value_type"] != "string"
        ]
    except (KeyError, TypeError, AttributeError):
        raise CheckpointError(
            f"{folder.path(_METADATA)} is damaged: it does not list the checkpoint's arrays."
        ) from None
    names = dict(_variables(stored))

    base: dict[str, Any] = arrays.folder_spec(folder.path_for_orbax("").rstrip("/"))
    if metadata.get("use_ocdbt", "manifest.ocdbt" in folder.entries()):
        base = {"driver": "ocdbt", "base": base}
    # Older releases of Orbax leave out chunks that are all zeros.
    spec = {"fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value")}
    spec |= {"driver": "zarr3" if metadata.get("use_zarr3") else "zarr"}  # type: ignore[dict-item]
    with _reading(folder):
        database = ts.KvStore.open(base).result()
        opening = [ts.open(spec, kvstore=database / f"{'.'.join(keys)}/", read=True) for keys in names]
        stores = [future.result() for future in opening]
    return [
        Tensor(*name, tuple(store.shape), store.dtype.numpy_dtype, functools.partial(_open, folder, store))
        for name, store in zip(names.values(), stores, strict=True)
    ]


def _open(folder: Files, store: ts.TensorStore) -> Reader:
    def read(index: Index) -> np.ndarray:
        with _reading(folder):
            return np.asarray(store[index or ...].read().result())

    return read


@contextlib.contextmanager
def _reading(folder: Files) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CheckpointError(f"{folder.root} cannot be read: {arrays.summary(str(error))}") from None


def _steps(folder: Files) -> dict[tuple[str, int], Files]:
    """By their prefix and number."""
    names = [] if _METADATA in folder.entries() else folder.entries()
    matches = [match for match in map(_STEP.fullmatch, names) if match and folder.is_committed(match[0])]
    return {(match[1] or "", int(match[2])): _inner(folder, match[0]) for match in matches}


def _item(folder: Files) -> Files | None:
    names = folder.entries()
    if _METADATA in names:
        return folder
    items = [name for name in names if _METADATA in folder.entries(name)]
    usual = [name for name in _USUAL_ITEMS if name in items]
    if len(items) > 1 and not usual:
        raise CheckpointError(f"{folder.root} holds several items: {listing(items)}. Add the right one to the path.")
    return _inner(folder, (usual or items)[0]) if items else None


def _inner(folder: Files, name: str) -> Files:
    return open_directory(folder.path(name))


def _variables(stored: list[Keys]) -> Iterator[tuple[Keys, tuple[str | None, str]]]:
    """The arrays that are variables, each with its collection and path."""
    root = _root(stored)
    inside = {keys: keys[len(root) :] for keys in stored if keys[: len(root)] == root and len(keys) > len(root)}
    has_collections = any(keys[0] == PARAMS and len(keys) > 1 for keys in inside.values())
    parents = [keys[:-1] for keys in inside.values() if keys[-1] not in ("value", "raw_value")]
    modules = {keys[:length] for keys in parents for length in range(len(keys) + 1)}
    for whole, keys in inside.items():
        if keys[0] in _NO_VARIABLES or "opt_state" in keys:
            continue
        if keys[-1] in ("value", "raw_value") and keys[:-1] not in modules and len(keys) > 1 + has_collections:
            keys = keys[:-1]  # the box of an NNX variable, or of Linen's sharding metadata
        if has_collections:
            keys = keys[1:] if keys[0] == "collections" else keys  # the field of our TrainState
            yield whole, (keys[0], "/".join(keys[1:]))
        else:
            yield whole, (RNGS if RNGS in keys else None, "/".join(keys))


def _root(stored: list[Keys]) -> Keys:
    """Where the variables lie in a TrainState, or in a dict around one."""
    holders = [keys[: keys.index(PARAMS)] for keys in stored if PARAMS in keys[:-1]]
    holders = [keys for keys in holders if len(keys) < 2 and not set(keys) & set(_NO_VARIABLES)]
    if holders:
        root = min(holders, key=len)
        if root and len(set(holders)) > 1:  # such as a student and a teacher; `rename` has to choose
            return ()
        # MaxText's `params` field holds all collections.
        return (*root, PARAMS) if any(keys[: len(root) + 2] == (*root, PARAMS, PARAMS) for keys in stored) else root
    tops = {keys[0] for keys in stored}
    return ("model",) if "model" in tops and tops & set(_NO_VARIABLES) else ()
