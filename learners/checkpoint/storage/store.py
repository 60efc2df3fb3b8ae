"""Lists and reads the steps in a directory. Nothing here changes a file.

A reader takes no lock, so a writer may remove a step while it is being read. The reader then starts again.
"""

import contextlib
import functools
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from learners.checkpoint.manifest import Manifest, Record, Request
from learners.checkpoint.storage import array_reader, hosts
from learners.checkpoint.storage.filesystems import ORBAX_METADATA, Directory, json_object, open_directory
from learners.core.arrays.checksums import Array, checksums
from learners.core.parts import describe
from learners.errors import CheckpointError, Damaged, Unreachable, failing_as, listing

T = TypeVar("T")
Folder = int | str
"""A step's number, or the name of a folder that holds a step."""

MANIFEST = "manifest/metadata"
MARK = {"written_by": "composite-learners"}
"""What we put into Orbax's metadata of each folder, so that the folder is known as ours even without its manifest."""
SET_ASIDE = re.compile(r"\d+\.(damaged|rolled-back)(\.\d+)?")
"""The name of a step that has been renamed so that it no longer counts."""
_STEP_NAME = re.compile(r"0|[1-9][0-9]*")
_FORMAT_1_MANIFEST_KEYS = {"format_version", "config", "extra", "arrays", "sha256"}
_ATTEMPTS = 20
"""How often a reader starts again because the writer has removed what it was reading."""


class LoadedStep(NamedTuple, Generic[T]):
    """The step that `Store.find` has loaded."""

    step: int
    result: T
    """What `load` returned for the step."""
    damaged: dict[int, Damaged]
    """The later steps that were tried first, each with its error."""


class Store:
    """A directory of steps, as its readers see it.

    With several hosts, all must make the same calls. The methods marked "Local" are the exception: one host can call
    them alone.
    """

    def __init__(self, directory: Directory) -> None:
        self.files = open_directory(directory)
        self.directory = self.files.root

    def path(self, step: Folder) -> str:
        return self.files.path(str(step))

    def steps(self, where: Callable[[int], bool] = lambda _: True, limit: int | None = None) -> list[int]:
        """Returns the complete steps that a Checkpointer wrote, oldest first.

        It takes a read to know that a folder is a step, and there may be thousands. So ask only for what you need.

        Args:
            where: selects steps by their numbers.
            limit: return only this many, the newest.
        """
        return hosts.on_process_0(lambda: self.list_steps(where, limit))

    def list_steps(self, where: Callable[[int], bool] = lambda _: True, limit: int | None = None) -> list[int]:
        """Returns what `steps` does, as this host sees it. Local."""
        numbers = self.numbers()
        for _ in range(_ATTEMPTS):
            steps, has_skipped_folders = self._newest_steps(numbers, where, limit)
            if not has_skipped_folders:
                break
            # A skipped folder may be a step that was pruned since the listing, which then lacks that step's successor.
            new_numbers = self.numbers()
            if new_numbers == numbers:
                break
            numbers = new_numbers
        return steps[::-1]

    def _newest_steps(
        self, numbers: list[int], where: Callable[[int], bool], limit: int | None
    ) -> tuple[list[int], bool]:
        """Returns the selected steps, newest first, and whether any selected number proved to be no step."""
        steps: list[int] = []
        has_skipped_folders = False
        for number in filter(where, reversed(numbers)):
            if len(steps) == limit:
                break
            if self.is_step(number):
                steps.append(number)
                continue
            has_skipped_folders = True
            # A broken link may stand for the newest step. For an older step that has been archived, it does no harm.
            if not steps:
                self.files.check_link(str(number))
        return steps, has_skipped_folders

    def latest(self) -> int | None:
        return max(self.steps(limit=1), default=None)

    def has(self, step: int) -> bool:
        return bool(self.steps(lambda number: number == step))

    def describe_newest_steps(self) -> str:
        """Lists the newest steps, for a message."""
        shown = 8
        steps = self.steps(limit=shown + 1)[::-1]
        text = listing(steps[:shown]) or "none"
        return f"{text} and older ones" if len(steps) > shown else text

    def numbers(self) -> list[int]:
        """Returns the sorted numbers of the folders that are named like steps. Local."""
        with _failing_as_unreachable(self.directory):
            return sorted(int(name) for name in self.files.finished() if _STEP_NAME.fullmatch(name))

    def is_step(self, number: int) -> bool:
        """Returns whether the folder with this number is a complete step that a Checkpointer wrote. Local."""

        def check() -> bool:
            with _failing_as_unreachable(self.path(number)):
                return self.is_ours(str(number)) and self.files.is_committed(str(number))

        return with_retries(check)

    def is_ours(self, folder: str) -> bool:
        """Returns whether a Checkpointer wrote a folder, however damaged the folder is now. Local."""
        metadata = json_object(self.files.read(f"{folder}/{ORBAX_METADATA}"))
        if metadata is not None and metadata.get("custom_metadata") == MARK:
            return True
        # Format 1 has no mark. Go by the manifest, or failing that by Orbax's list of items, or by the layout.
        manifest_data = self.files.read(f"{folder}/{MANIFEST}")
        manifest = json_object(manifest_data)
        if manifest is not None:
            missing_keys = _FORMAT_1_MANIFEST_KEYS - manifest.keys()
            return len(missing_keys) <= 1
        if metadata is not None:
            items = metadata.get("item_handlers")
            return isinstance(items, dict) and items.keys() == {"arrays", "manifest"}
        return manifest_data is not None and "manifest.ocdbt" in self.files.entries(f"{folder}/arrays")

    def manifest(self, step: Folder) -> Manifest:
        """Returns a step's manifest, which process 0 reads for all hosts."""
        text = hosts.on_process_0(lambda: self._manifest_text(str(step)))
        return Manifest.from_json(text, self.path(step))

    def manifest_in(self, folder: str) -> Manifest:
        """Reads a folder's manifest on this host, and tries again after a fault. Local."""
        return with_retries(lambda: Manifest.from_json(self._manifest_text(folder), self.files.path(folder)))

    def _manifest_text(self, folder: str) -> str:
        with _failing_as_unreachable(self.files.path(folder)):
            data = self.files.read(f"{folder}/{MANIFEST}")
        if data is None:
            raise Damaged(f"{self.files.path(folder)} is damaged: it has no manifest.")
        return data.decode(errors="replace")

    def read(self, step: Folder, requests: Sequence[Request]) -> list[Any]:
        """Returns an array for each request, with its checksum verified. A record may serve several."""
        return array_reader.as_requested(requests, functools.partial(self._fetch, step))

    def _fetch(self, step: Folder, shardings: Mapping[Record, Sharding | None]) -> dict[Record, Array]:
        """Reads each record's array, from the step's own folder or from a shared one."""
        shardings_by_folder: dict[str, dict[Record, Sharding | None]] = defaultdict(dict)
        for record, sharding in shardings.items():
            if record.size:  # an array without elements is not stored
                folder = record.folder or str(step)
                shardings_by_folder[folder][record] = sharding
        stored: dict[Record, Array] = {}
        for folder, folder_shardings in shardings_by_folder.items():
            stored |= self._read_verified(step, folder, folder_shardings)
        return {record: _as_recorded(record, stored.get(record), sharding) for record, sharding in shardings.items()}

    def _read_verified(
        self, step: Folder, folder: str, shardings: Mapping[Record, Sharding | None]
    ) -> dict[Record, Array]:
        """Reads arrays of a step from one folder, and verifies their checksums."""
        subject = self.path(step)
        if folder != str(step):
            subject += f" needs {self.files.path(folder)}, which"

        with hosts.sharing_errors(), _failing_as_unreachable(self.files.path(folder)):
            try:
                arrays = array_reader.read(self._database_path(folder), shardings)
            except Damaged as error:
                raise Damaged(f"{subject} is damaged: {error}") from None

        sums = checksums(arrays.values())
        with hosts.sharing_errors():
            corrupt = []
            for record, checksum in zip(arrays, sums, strict=True):
                if checksum != record.checksum:
                    corrupt.append(describe(record.slot))
            if corrupt:
                raise Damaged(f"{subject} is damaged: the checksum fails for {listing(corrupt, separator='; ')}.")
        return arrays

    def _database_path(self, folder: str) -> str:
        """Returns the path of the TensorStore database that holds a folder's arrays."""
        names = self.files.entries(f"{folder}/arrays")
        database_entries = [name for name in names if "ocdbt" in name or name == "d"]
        # Under a path with brackets, the first release left the only host's part as it was, without an index above it.
        if database_entries == ["ocdbt.process_0"]:
            return self.files.path_for_orbax(f"{folder}/arrays/ocdbt.process_0")
        return self.files.path_for_orbax(f"{folder}/arrays")

    def find(self, step: int | None, load: Callable[[int], T]) -> LoadedStep[T]:
        """Calls `load` on the given step. With `step=None`, calls it on ever older steps until one is not damaged."""
        damaged: dict[int, Damaged] = {}
        vanished_count = 0
        while vanished_count < _ATTEMPTS:
            candidate = self._next_candidate(step, damaged)
            try:
                result = with_retries(functools.partial(load, candidate))
            except (Damaged, Unreachable) as error:
                if not self.has(candidate):  # the writer has removed it in the meantime
                    vanished_count += 1
                elif isinstance(error, Damaged) and step is None:
                    damaged[candidate] = error
                else:
                    raise
            else:
                later_damaged = {number: damaged[number] for number in sorted(damaged) if number > candidate}
                return LoadedStep(candidate, result, later_damaged)
        raise CheckpointError(
            f"The steps in {self.directory} are removed faster than they can be read. Let the run keep more of them."
        )

    def read_only(self, step: int | None, load: Callable[[int], T]) -> T:
        """Returns what `find` has loaded, with a warning for each damaged step that it passed over."""
        loaded = self.find(step, load)
        for cause in loaded.damaged.values():
            warnings.warn(f"{cause} Falling back to step {loaded.step}.", RuntimeWarning, stacklevel=3)
        return loaded.result

    def _next_candidate(self, step: int | None, damaged: Mapping[int, Damaged]) -> int:
        """Returns the step that `find` tries next, or raises if none is left."""
        untried = self.steps(lambda number: number not in damaged and step in (None, number), limit=1)
        if untried:
            return untried[0]
        if damaged:
            causes = listing(damaged.values(), separator="\n")
            raise CheckpointError(f"No step in {self.directory} is sound:\n{causes}")
        if step is not None and self.latest() is not None:
            raise CheckpointError(f"There is no step {step} in {self.directory}, only {self.describe_newest_steps()}.")
        raise CheckpointError(f"There is no checkpoint in {self.directory}.")


def with_retries(read: Callable[[], T]) -> T:
    """Calls `read`, and calls it again after a fault, which may pass.

    Damage is believed only if two reads in a row report it. If only the second read does, a third decides.
    """
    try:
        return read()
    except (Damaged, Unreachable) as error:
        was_damaged = isinstance(error, Damaged)
    try:
        return read()
    except Damaged:
        if was_damaged:
            raise
    return read()


def _failing_as_unreachable(path: str) -> contextlib.AbstractContextManager[None]:
    return failing_as(f"{path} cannot be read now", Unreachable)


def _as_recorded(record: Record, array: Array | None, sharding: Sharding | None) -> Array:
    """Rebuilds what is not stored as it is: a PRNG key from its data, and an array without elements from None."""
    if array is None:
        shape = record.batch + record.shape
        if sharding is None:
            return np.zeros(shape, record.type)
        return jax.device_put(jnp.zeros(shape, record.type), sharding)
    if record.prng:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=record.prng)
    return array


def checkpoint_directory(directory: Directory) -> str:
    """Returns the folder `checkpoints` of a run's workdir. Any other directory stands for itself."""
    files = open_directory(directory)
    return files.path("checkpoints") if files.entries("checkpoints") else files.root


def step_at(path: str) -> tuple[Store, str] | None:
    """Returns the store and the name of the folder at a path, or None unless a Checkpointer wrote that folder.

    The path may also lead to the folder's `arrays`.
    """
    if "://" not in path:
        path = os.path.realpath(path)  # the frozen weights lie beside the step, not beside a link to it
    parent, _, name = path.removesuffix("/arrays").rpartition("/")
    if parent == "gs:/":  # the path is a whole bucket
        return None
    store = Store(parent or "/")
    if not hosts.on_process_0(lambda: store.is_ours(name)):
        return None
    return store, name
