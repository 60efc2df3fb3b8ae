"""A directory of steps, as its readers see it. Nothing here changes a file."""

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
"""A step's number, or the name of a folder that holds one."""

MANIFEST = "manifest/metadata"
MARK = {"written_by": "composite-learners"}
"""In Orbax's metadata of each folder, so that it is known for ours even if its manifest is lost."""
SET_ASIDE = re.compile(r"\d+\.(damaged|rolled-back)(\.\d+)?")
_STEP = re.compile(r"0|[1-9][0-9]*")
_ATTEMPTS = 20
"""How often a reader starts again because the writer has removed what it was reading."""


class Found(NamedTuple, Generic[T]):
    step: int
    result: T
    damaged: dict[int, Damaged]
    """The later steps that were tried first."""


class Store:
    """With several hosts all make the same calls, except of the methods that say "on this host"."""

    def __init__(self, directory: Directory) -> None:
        self.files = open_directory(directory)
        self.directory = self.files.root

    def path(self, step: Folder) -> str:
        return self.files.path(str(step))

    def steps(self, where: Callable[[int], bool] = lambda _: True, limit: int | None = None) -> list[int]:
        """The complete steps that a Checkpointer wrote, oldest first.

        To know a folder for one takes a read, and there may be thousands. So ask only for those `where` something
        holds, or for the newest `limit` of them.
        """
        return hosts.on_first(lambda: self.list_steps(where, limit))

    def list_steps(self, where: Callable[[int], bool] = lambda _: True, limit: int | None = None) -> list[int]:
        """`steps`, on this host."""
        numbers = self.numbers()
        for _ in range(_ATTEMPTS):
            steps, lacks_some = list[int](), False
            for number in filter(where, reversed(numbers)):
                if len(steps) == limit:
                    break
                if self.is_step(number):
                    steps.append(number)
                    continue
                lacks_some = True
                if not steps:  # an older step that has been archived does no harm
                    self.files.check_link(str(number))
            # A step that was pruned since the listing has a successor, which is not in it.
            again = self.numbers() if lacks_some else numbers
            if again == numbers:
                break
            numbers = again
        return steps[::-1]

    def latest(self) -> int | None:
        return max(self.steps(limit=1), default=None)

    def has(self, step: int) -> bool:
        return bool(self.steps(lambda number: number == step))

    def newest_few(self) -> str:
        """For a message."""
        steps = self.steps(limit=9)[::-1]
        return (listing(steps[:8]) or "none") + (" and older ones" if steps[8:] else "")

    def numbers(self) -> list[int]:
        """Those of the folders that may be steps, in order. On this host."""
        with _reaching(self.directory):
            return sorted(int(name) for name in self.files.finished() if _STEP.fullmatch(name))

    def is_step(self, number: int) -> bool:
        """On this host."""

        def look() -> bool:
            with _reaching(self.path(number)):
                return self.is_ours(str(number)) and self.files.is_committed(str(number))

        return twice(look)

    def is_ours(self, folder: str) -> bool:
        """Whether a Checkpointer wrote this folder, however damaged it is now. On this host."""
        metadata = json_object(self.files.read(f"{folder}/{ORBAX_METADATA}"))
        if metadata is not None and metadata.get("custom_metadata") == MARK:
            return True
        # Format 1 has no mark. Go by the manifest, or failing that by Orbax's list of items, or by the layout.
        data = self.files.read(f"{folder}/{MANIFEST}")
        manifest = json_object(data)
        if manifest is not None:
            return len(manifest.keys() & {"format_version", "config", "extra", "arrays", "sha256"}) >= 4
        if metadata is not None:
            items = metadata.get("item_handlers")
            return isinstance(items, dict) and items.keys() == {"arrays", "manifest"}
        return data is not None and "manifest.ocdbt" in self.files.entries(f"{folder}/arrays")

    def manifest(self, step: Folder) -> Manifest:
        return Manifest.from_json(hosts.on_first(lambda: self._manifest_text(str(step))), self.path(step))

    def manifest_in(self, folder: str) -> Manifest:
        """On this host."""
        return twice(lambda: Manifest.from_json(self._manifest_text(folder), self.files.path(folder)))

    def _manifest_text(self, folder: str) -> str:
        with _reaching(self.files.path(folder)):
            data = self.files.read(f"{folder}/{MANIFEST}")
        if data is None:
            raise Damaged(f"{self.files.path(folder)} is damaged: it has no manifest.")
        return data.decode(errors="replace")

    def read(self, step: Folder, requests: Sequence[Request]) -> list[Any]:
        """An array of its own for each request. A record may serve several."""
        return array_reader.as_requested(requests, functools.partial(self._read_verified, step))

    def _read_verified(self, step: Folder, wanted: Mapping[Record, Sharding | None]) -> dict[Record, Array]:
        by_folder: dict[str, dict[Record, Sharding | None]] = defaultdict(dict)
        for record, sharding in wanted.items():
            if record.size:
                by_folder[record.folder or str(step)][record] = sharding
        stored: dict[Record, Array] = {}
        for folder, part in by_folder.items():
            where = self.path(step) + ("" if folder == str(step) else f" needs {self.files.path(folder)}, which")
            with hosts.sharing_errors(), _reaching(self.files.path(folder)):
                try:
                    found = array_reader.read(self._database(folder), part)
                except Damaged as error:
                    raise Damaged(f"{where} is damaged: {error}") from None
            sums = checksums(found.values())
            with hosts.sharing_errors():
                bad = [describe(record.slot) for record, x in zip(found, sums, strict=True) if x != record.checksum]
                if bad:
                    raise Damaged(f"{where} is damaged: the checksum fails for {listing(bad, separator='; ')}.")
            stored |= found
        return {record: _as_recorded(record, stored.get(record), sharding) for record, sharding in wanted.items()}

    def _database(self, folder: str) -> str:
        # Under a path with brackets, the first release left the only host's part as it was, without an index above it.
        names = self.files.entries(f"{folder}/arrays")
        if [name for name in names if "ocdbt" in name or name == "d"] == ["ocdbt.process_0"]:
            return self.files.path_for_orbax(f"{folder}/arrays/ocdbt.process_0")
        return self.files.path_for_orbax(f"{folder}/arrays")

    def find(self, step: int | None, load: Callable[[int], T]) -> Found[T]:
        """`load(step)`; or, with no step named, `load` of the newest step that proves sound."""
        damaged: dict[int, Damaged] = {}
        vanished = 0
        while vanished < _ATTEMPTS:
            candidate = self._candidate(step, damaged)
            try:
                result = twice(lambda: load(candidate))  # noqa: B023
            except (Damaged, Unreachable) as error:
                if not self.has(candidate):
                    vanished += 1
                elif isinstance(error, Damaged) and step is None:
                    damaged[candidate] = error
                else:
                    raise
            else:
                return Found(candidate, result, {x: damaged[x] for x in sorted(damaged) if x > candidate})
        raise CheckpointError(
            f"The steps in {self.directory} are removed faster than they can be read. Let the run keep more of them."
        )

    def read_only(self, step: int | None, load: Callable[[int], T]) -> T:
        """The result of `find`, with a warning for each damaged step that it passed over."""
        found = self.find(step, load)
        for cause in found.damaged.values():
            warnings.warn(f"{cause} Falling back to step {found.step}.", RuntimeWarning, stacklevel=3)
        return found.result

    def _candidate(self, step: int | None, damaged: Mapping[int, Damaged]) -> int:
        untried = self.steps(lambda number: number not in damaged and step in (None, number), limit=1)
        if untried:
            return untried[0]
        if damaged:
            causes = listing(damaged.values(), separator="\n")
            raise CheckpointError(f"No step in {self.directory} is sound:\n{causes}")
        if step is not None and self.latest() is not None:
            raise CheckpointError(f"There is no step {step} in {self.directory}, only {self.newest_few()}.")
        raise CheckpointError(f"There is no checkpoint in {self.directory}.")


def twice(read: Callable[[], T]) -> T:
    """Reads again after a fault, which may pass. Damage takes two reads in a row, so it may need a third."""
    try:
        return read()
    except (Damaged, Unreachable) as error:
        found_damage = isinstance(error, Damaged)
    try:
        return read()
    except Damaged:
        if found_damage:
            raise
    return read()


def _reaching(path: str) -> contextlib.AbstractContextManager[None]:
    return failing_as(f"{path} cannot be read now", Unreachable)


def _as_recorded(record: Record, array: Array | None, sharding: Sharding | None) -> Array:
    if array is not None:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=record.prng) if record.prng else array
    shape = record.batch + record.shape
    return jax.device_put(jnp.zeros(shape, record.type), sharding) if sharding else np.zeros(shape, record.type)


def checkpoint_directory(directory: Directory) -> str:
    """A workdir stands for the checkpoints in it."""
    files = open_directory(directory)
    return files.path("checkpoints") if files.entries("checkpoints") else files.root


def step_at(path: str) -> tuple[Store, str] | None:
    """The directory and the name, if this is a folder that a Checkpointer wrote, or its arrays."""
    path = path if "://" in path else os.path.realpath(path)  # the frozen weights lie beside the step, not its link
    parent, _, name = path.removesuffix("/arrays").rpartition("/")
    store = None if parent == "gs:/" else Store(parent or "/")
    return (store, name) if store and hosts.on_first(lambda: store.is_ours(name)) else None
