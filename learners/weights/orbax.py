"""Finds the variables in a checkpoint that plain Orbax wrote, as Flax's examples and MaxText do."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from learners.arrays.trees import names
from learners.checkpoint.manifest import Record, Request
from learners.checkpoint.storage.arrays import summary
from learners.checkpoint.storage.files import (
    COMMIT_FILE,
    ORBAX_METADATA,
    ORBAX_UNFINISHED,
    Files,
    json_object,
    open_directory,
)
from learners.errors import CheckpointError, listing
from learners.plan import PARAMS, RNGS, Key
from learners.weights.conversion import NO_COLLECTION, Source

Keys = tuple[str, ...]

_METADATA = "_METADATA"
_STEP = re.compile(r"(.+_)?([0-9]+)")
_USUAL_ITEMS = ("default", "items", "state", "model", "params")
_NO_VARIABLES = ("opt_state", "optimizer", "step")


def find(source: str, step: int | None) -> Source | None:
    """None if the source is no such checkpoint. It may be a folder of steps, one step, or one item of a step."""
    root = open_directory(source)
    numbered = _steps(root)
    prefixes = {prefix for prefix, _ in numbered}
    if len(prefixes) > 1:  # logs and their like may be numbered too
        folders = [(x, each) for (x, _), each in numbered.items() if root.entries(each.root.rpartition("/")[2])]
        prefixes = {x for x in prefixes if any(_item(each) for prefix, each in folders if prefix == x)}
        numbered = {key: each for key, each in numbered.items() if key[0] in prefixes}
    if len(prefixes) > 1:
        found = listing(each.root.rpartition("/")[2] for each in numbered.values())
        raise CheckpointError(f"{source} holds the steps of several models: {found}. Add the right one to the path.")
    steps = {number: each for (_, number), each in numbered.items()}
    committed = (number for number in sorted(steps, reverse=True) if _is_committed(steps[number]))
    chosen = step if step in steps else next(committed, max(steps, default=None))
    folder = _item(root if chosen is None else steps[chosen])
    if folder is None:
        return None
    if step is not None and step not in steps:
        raise CheckpointError(f"There is no step {step} in {source}. Its steps: {listing(sorted(steps)) or 'none'}.")
    if not _is_committed(root if chosen is None else steps[chosen], is_step=chosen is not None):
        raise CheckpointError(f"Orbax has not finished writing {folder.root}. Wait for that, or choose another step.")
    handler, path = ocp.PyTreeCheckpointHandler(), epath.Path(folder.path_for_orbax(""))
    with _reading(folder):
        tree = handler.metadata(path).tree
    arrays = {names(keys): x for keys, x in jax.tree.leaves_with_path(tree) if getattr(x, "dtype", None) is not None}
    stored = {".".join(keys): (keys, key) for keys, key in _variables(list(arrays))}

    def read(requests: Sequence[Request]) -> list[Any]:
        wanted: dict[Keys, Any] = {}
        for record, _, sharding in requests:
            on_devices = sharding and ocp.ArrayRestoreArgs(sharding=sharding, global_shape=record.shape)
            wanted[stored[record.array][0]] = on_devices or ocp.RestoreArgs(restore_type=np.ndarray)
        how = jax.tree.map_with_path(lambda keys, _: wanted.get(names(keys), ocp.PLACEHOLDER), tree)
        item = jax.tree.map(lambda x: x if x is ocp.PLACEHOLDER else 0, how)
        with _reading(folder):
            restored = handler.restore(path, args=ocp.args.PyTreeRestore(item, restore_args=how))
        found = {names(keys): array for keys, array in jax.tree.leaves_with_path(restored)}
        return [found[stored[request.record.array][0]] for request in requests]

    records = [
        Record.of_variable(name, key, arrays[keys].shape, arrays[keys].dtype) for name, (keys, key) in stored.items()
    ]
    return Source(records, read)


@contextlib.contextmanager
def _reading(folder: Files) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax raises all kinds
        raise CheckpointError(f"{folder.root} cannot be read: {summary(str(error))}") from None


def _steps(folder: Files) -> dict[tuple[str, int], Files]:
    """By their prefix and number."""
    names = [] if _METADATA in folder.entries() else folder.entries()
    return {(x[1] or "", int(x[2])): _inner(folder, x[0]) for x in map(_STEP.fullmatch, names) if x}


def _is_committed(folder: Files, is_step: bool = True) -> bool:
    """Where Orbax cannot rename, it writes a step in place. That may lie on a disk, by a mount or as a copy."""
    names = folder.entries()
    if COMMIT_FILE in names:
        return True
    metadata = json_object(folder.read(ORBAX_METADATA)) or {}
    if metadata.get("commit_timestamp_nsecs", 0) is None or any(ORBAX_UNFINISHED in name for name in names):
        return False
    return not is_step or (bool(names) and "://" not in folder.root)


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


def _variables(stored: list[Keys]) -> Iterator[tuple[Keys, Key]]:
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
            yield whole, (RNGS if RNGS in keys else NO_COLLECTION, "/".join(keys))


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
