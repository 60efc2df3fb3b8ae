"""Opens a step that plain Orbax wrote, as Flax's examples, MaxText and Tunix do.

Orbax keeps a folder for each step, and in it a folder for each *item*: one pytree that was saved under a name.
"""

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

_ITEM_METADATA = "_METADATA"
"""The file that lists an item's keys, and by which an item's folder is recognized."""
_STEP_NAME = re.compile(r"(?P<prefix>.+_)?(?P<number>[0-9]+)")


class OrbaxStep(NamedTuple):
    """A step whose items are not opened yet."""

    path: str
    items: dict[str, Files]
    """The folder of each item, by the item's name. The name is empty if the path is itself an item."""

    def has_key(self, item: str, key: str) -> bool:
        """Returns whether an item has this key. That takes one read, where opening it takes one for each array."""
        metadata = self.items[item].read(_ITEM_METADATA) or b""
        return f'"{key}"'.encode() in metadata

    def open(self, items: Iterable[str]) -> StoredTree:
        """Returns the arrays of these items as one tree, in which the keys start with the item's name."""
        return _open_items(self.path, {item: self.items[item] for item in items})


def find(source: str, step: int | None) -> OrbaxStep | None:
    """Opens a folder of steps, one step, or one item of a step. Returns None if the source is none of these."""
    root = open_directory(source)
    steps = _step_folders(root)
    chosen = step if step in steps else _newest_step(steps)
    folder = root if chosen is None else steps[chosen]
    items = _item_folders(folder)
    if not items:
        return None
    if step is not None and step not in steps:
        raise CheckpointError(f"There is no step {step} in {source}. Its steps: {listing(sorted(steps)) or 'none'}.")
    if not _is_committed(folder, is_step=chosen is not None):
        raise CheckpointError(f"Orbax has not finished writing {folder.root}. Wait for that, or choose another step.")
    return OrbaxStep(folder.root, items)


def _newest_step(steps: Mapping[int, Files]) -> int | None:
    """Returns the newest committed step, or else the newest step, or None if there are no steps."""
    for number in sorted(steps, reverse=True):
        if _is_committed(steps[number]):
            return number
    return max(steps, default=None)


def _open_items(tree_name: str, folders: Mapping[str, Files]) -> StoredTree:
    readers = {item: _ItemReader(folder) for item, folder in folders.items()}
    records: dict[Keys, Record] = {}
    for item, reader in readers.items():
        for keys, metadata in reader.array_metadata().items():
            array_name = str(len(records))
            records[item, *keys] = Record(array_name, UNKNOWN, tuple(metadata.shape), str(metadata.dtype))
    keys_of = {record.array: keys for keys, record in records.items()}

    def fetch(shardings: Mapping[Record, Sharding | None]) -> dict[Record, Array]:
        shardings_by_keys = {keys_of[record.array]: sharding for record, sharding in shardings.items()}
        arrays: dict[Keys, Array] = {}
        for item, reader in readers.items():
            item_shardings = {keys[1:]: sharding for keys, sharding in shardings_by_keys.items() if keys[0] == item}
            for keys, array in reader.read(item_shardings).items():
                arrays[item, *keys] = array
        return {record: arrays[keys_of[record.array]] for record in shardings}

    return StoredTree(tree_name, records, fetch)


class _ItemReader:
    """Reads the arrays of one item through Orbax."""

    def __init__(self, folder: Files) -> None:
        self._folder = folder
        self._path = epath.Path(folder.path_for_orbax(""))
        self._handler = ocp.PyTreeCheckpointHandler()
        with self._as_checkpoint_errors():
            self._metadata_tree = self._handler.metadata(self._path).tree

    def array_metadata(self) -> dict[Keys, Any]:
        """Returns Orbax's metadata of each leaf that is an array."""
        leaves = jax.tree.leaves_with_path(self._metadata_tree)
        return {names(path): leaf for path, leaf in leaves if getattr(leaf, "dtype", None) is not None}

    def read(self, shardings: Mapping[Keys, Sharding | None]) -> dict[Keys, Array]:
        """Reads the arrays with these keys, and no others. An array without a sharding is a NumPy array."""
        if not shardings:
            return {}

        def restore_args_of(path: jax.tree_util.KeyPath, metadata: Any) -> Any:
            keys = names(path)
            if keys not in shardings:
                return ocp.PLACEHOLDER
            sharding = shardings[keys]
            if sharding is None:
                return ocp.RestoreArgs(restore_type=np.ndarray)
            return ocp.ArrayRestoreArgs(sharding=sharding, global_shape=metadata.shape)

        restore_args = jax.tree.map_with_path(restore_args_of, self._metadata_tree)
        # Orbax skips the leaves for which the target has a placeholder.
        target = jax.tree.map(lambda args: ocp.PLACEHOLDER if args is ocp.PLACEHOLDER else 0, restore_args)
        with self._as_checkpoint_errors():
            restored = self._handler.restore(self._path, args=ocp.args.PyTreeRestore(target, restore_args=restore_args))
        return {names(path): array for path, array in jax.tree.leaves_with_path(restored) if names(path) in shardings}

    @contextlib.contextmanager
    def _as_checkpoint_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax raises all kinds
            raise CheckpointError(f"{self._folder.root} cannot be read: {summary(str(error))}") from None


def _step_folders(root: Files) -> dict[int, Files]:
    """Returns the folders of one model's steps, by their numbers. Their names are like `100` or `checkpoint_100`."""
    if _ITEM_METADATA in root.entries():
        return {}
    matches = [_STEP_NAME.fullmatch(name) for name in root.entries()]
    numbered = [match for match in matches if match]

    if _has_several_prefixes(numbered):  # logs and their like may be numbered too
        step_prefixes = {match["prefix"] for match in numbered if _has_items(root, match.string)}
        numbered = [match for match in numbered if match["prefix"] in step_prefixes]
    if _has_several_prefixes(numbered):
        folders = listing(match.string for match in numbered)
        raise CheckpointError(
            f"{root.root} holds the steps of several models: {folders}. Add the right one to the path."
        )
    return {int(match["number"]): _subfolder(root, match.string) for match in numbered}


def _has_several_prefixes(step_names: Iterable[re.Match[str]]) -> bool:
    return len({match["prefix"] for match in step_names}) > 1


def _has_items(root: Files, name: str) -> bool:
    """Returns whether an entry is a folder with items. It may also be a plain file, which has no entries."""
    return bool(root.entries(name) and _item_folders(_subfolder(root, name)))


def _is_committed(folder: Files, is_step: bool = True) -> bool:
    """Returns whether Orbax has finished writing a folder.

    Where Orbax cannot rename, it writes a step in place. Such a step may lie on a disk too, by a mount or as a copy.

    Args:
        folder: a step or an item.
        is_step: whether the folder was found among numbered steps. Any other counts unless it is visibly unfinished.
    """
    entries = folder.entries()
    if COMMIT_FILE in entries:
        return True
    metadata = json_object(folder.read(ORBAX_METADATA)) or {}
    awaits_commit = "commit_timestamp_nsecs" in metadata and metadata["commit_timestamp_nsecs"] is None
    if awaits_commit or any(ORBAX_UNFINISHED in name for name in entries):
        return False
    if not is_step:
        return True
    # In a bucket, a finished step always has the commit file.
    is_on_disk = "://" not in folder.root
    return is_on_disk and bool(entries)


def _item_folders(folder: Files) -> dict[str, Files]:
    entries = folder.entries()
    if _ITEM_METADATA in entries:
        return {"": folder}
    return {name: _subfolder(folder, name) for name in sorted(entries) if _ITEM_METADATA in folder.entries(name)}


def _subfolder(folder: Files, name: str) -> Files:
    return open_directory(folder.path(name))
