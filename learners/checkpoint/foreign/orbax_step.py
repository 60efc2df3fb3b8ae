"""Opens a step that plain Orbax wrote, as Flax's examples, MaxText and Tunix do."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import Sharding

from learners.checkpoint.foreign.stored_tree import UNKNOWN, Keys, StoredTree
from learners.checkpoint.manifest import Record
from learners.checkpoint.storage.array_reader import summary
from learners.checkpoint.storage.filesystems import (
    COMMIT_FILE,
    ORBAX_METADATA,
    ORBAX_UNFINISHED,
    Files,
    json_object,
    open_directory,
)
from learners.core.arrays.checksums import Array
from learners.core.arrays.trees import names
from learners.errors import CheckpointError, listing

_METADATA = "_METADATA"
_STEP = re.compile(r"(.+_)?([0-9]+)")


class OrbaxStep(NamedTuple):
    """A step, whose items are not opened yet."""

    path: str
    items: dict[str, Files]
    """By their names. The name is empty if the path is itself an item."""

    def has_key(self, item: str, key: str) -> bool:
        """Whether an item has this key. That takes one read, where opening the item takes one for each array."""
        return f'"{key}"'.encode() in (self.items[item].read(_METADATA) or b"")

    def open(self, items: Iterable[str]) -> StoredTree:
        """The arrays of these items. Their keys start with the item's name."""
        return _open(self.path, {item: self.items[item] for item in items})


def find(source: str, step: int | None) -> OrbaxStep | None:
    """Opens a folder of steps, one step, or one item of a step. Returns None if the source is none of these."""
    root = open_directory(source)
    steps = _steps(root)
    committed = (number for number in sorted(steps, reverse=True) if _is_committed(steps[number]))
    chosen = step if step in steps else next(committed, max(steps, default=None))
    folder = root if chosen is None else steps[chosen]
    items = _items(folder)
    if not items:
        return None
    if step is not None and step not in steps:
        raise CheckpointError(f"There is no step {step} in {source}. Its steps: {listing(sorted(steps)) or 'none'}.")
    if not _is_committed(folder, is_step=chosen is not None):
        raise CheckpointError(f"Orbax has not finished writing {folder.root}. Wait for that, or choose another step.")
    return OrbaxStep(folder.root, items)


def _open(name: str, items: Mapping[str, Files]) -> StoredTree:
    opened = {item: _Item(folder) for item, folder in items.items()}
    records: dict[Keys, Record] = {}
    for item, each in opened.items():
        for keys, array in each.arrays().items():
            records[item, *keys] = Record(str(len(records)), UNKNOWN, tuple(array.shape), str(array.dtype))
    keys_of = {record.array: keys for keys, record in records.items()}

    def fetch(wanted: Mapping[Record, Sharding | None]) -> dict[Record, Array]:
        shardings = {keys_of[record.array]: sharding for record, sharding in wanted.items()}
        arrays: dict[Keys, Array] = {}
        for item, each in opened.items():
            own = {keys[1:]: sharding for keys, sharding in shardings.items() if keys[0] == item}
            arrays |= {(item, *keys): array for keys, array in each.read(own).items()}
        return {record: arrays[keys_of[record.array]] for record in wanted}

    return StoredTree(name, records, fetch)


class _Item:
    """One pytree of a step."""

    def __init__(self, folder: Files) -> None:
        self._folder = folder
        self._path = epath.Path(folder.path_for_orbax(""))
        self._handler = ocp.PyTreeCheckpointHandler()
        with self._reading():
            self._tree = self._handler.metadata(self._path).tree

    def arrays(self) -> dict[Keys, Any]:
        """The metadata of each array."""
        leaves = jax.tree.leaves_with_path(self._tree)
        return {names(path): leaf for path, leaf in leaves if getattr(leaf, "dtype", None) is not None}

    def read(self, wanted: Mapping[Keys, Sharding | None]) -> dict[Keys, Array]:
        if not wanted:
            return {}

        def restore_args(path: jax.tree_util.KeyPath, metadata: Any) -> Any:
            if names(path) not in wanted:
                return ocp.PLACEHOLDER
            sharding = wanted[names(path)]
            if sharding is None:
                return ocp.RestoreArgs(restore_type=np.ndarray)
            return ocp.ArrayRestoreArgs(sharding=sharding, global_shape=metadata.shape)

        how = jax.tree.map_with_path(restore_args, self._tree)
        item = jax.tree.map(lambda x: x if x is ocp.PLACEHOLDER else 0, how)
        with self._reading():
            restored = self._handler.restore(self._path, args=ocp.args.PyTreeRestore(item, restore_args=how))
        return {names(path): array for path, array in jax.tree.leaves_with_path(restored) if names(path) in wanted}

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax raises all kinds
            raise CheckpointError(f"{self._folder.root} cannot be read: {summary(str(error))}") from None


def _steps(root: Files) -> dict[int, Files]:
    """The folders of one model's steps, by their numbers."""
    entries = [] if _METADATA in root.entries() else root.entries()
    numbered = [match for match in map(_STEP.fullmatch, entries) if match]
    if len({match[1] for match in numbered}) > 1:  # logs and their like may be numbered too
        prefixes = {match[1] for match in numbered if root.entries(match[0]) and _items(_inner(root, match[0]))}
        numbered = [match for match in numbered if match[1] in prefixes]
    if len({match[1] for match in numbered}) > 1:
        folders = listing(match[0] for match in numbered)
        raise CheckpointError(
            f"{root.root} holds the steps of several models: {folders}. Add the right one to the path."
        )
    return {int(match[2]): _inner(root, match[0]) for match in numbered}


def _is_committed(folder: Files, is_step: bool = True) -> bool:
    """Where Orbax cannot rename, it writes a step in place. That may lie on a disk, by a mount or as a copy."""
    entries = folder.entries()
    if COMMIT_FILE in entries:
        return True
    metadata = json_object(folder.read(ORBAX_METADATA)) or {}
    if metadata.get("commit_timestamp_nsecs", 0) is None or any(ORBAX_UNFINISHED in name for name in entries):
        return False
    return not is_step or (bool(entries) and "://" not in folder.root)


def _items(folder: Files) -> dict[str, Files]:
    entries = folder.entries()
    if _METADATA in entries:
        return {"": folder}
    return {name: _inner(folder, name) for name in sorted(entries) if _METADATA in folder.entries(name)}


def _inner(folder: Files, name: str) -> Files:
    return open_directory(folder.path(name))
