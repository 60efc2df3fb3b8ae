"""Makes every change to a directory of steps. A folder is committed only once it has been read back.

A save has two halves. The caller's thread hands the arrays to Orbax, which copies them to the host. A background
thread then waits for Orbax, writes the manifest, checks and commits the folder, and prunes older steps.

Frozen weights can lie in a *shared folder* beside the steps, so that they are stored once and not with every step.
"""

import atexit
import contextlib
import dataclasses
import threading
import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from learners.checkpoint.manifest import Manifest, Record
from learners.checkpoint.storage import array_reader, hosts, retention
from learners.checkpoint.storage.filesystems import Files, unused_name
from learners.checkpoint.storage.lease import Lease
from learners.checkpoint.storage.retention import Retention
from learners.checkpoint.storage.store import MANIFEST, MARK, Store
from learners.core.arrays import checksums, placing
from learners.core.arrays.checksums import Array
from learners.errors import CheckpointError, failing_as

Reason = Literal["damaged", "rolled-back"]
"""Why a step is set aside. It becomes the suffix of the step's new name."""

_writers: "weakref.WeakSet[Writer]" = weakref.WeakSet()


class _StagedFolder(NamedTuple):
    """A folder that Orbax has begun to write, and that is not committed yet."""

    name: str
    staged_name: str
    """The folder's name until it is committed."""
    records: list[Record]
    """The arrays in the folder."""


class _PendingSave(NamedTuple):
    """A save whose outcome has not been reported yet."""

    step: int
    future: futures.Future[str | None]
    """The background half of the save. Its result is a warning, or None."""


class Writer:
    """Saves steps into a directory, and sets them aside.

    With several hosts, each writes its shards, and process 0 does the rest. All hosts must make the same calls, except
    to `wait` and `close`.
    """

    def __init__(self, store: Store, timeout: float = 1200) -> None:
        self._store = store
        self._files = store.files
        self._timeout = timeout
        self._lease = Lease(store.files)
        self._orbax: Any = None
        self._background = futures.ThreadPoolExecutor(max_workers=1)
        self._pending: _PendingSave | None = None
        self._summary_cache: dict[int, retention.Summary] = {}
        """The steps that a prune has read, for as long as no other writer can have changed them."""
        _writers.add(self)

    def lock(self) -> None:
        """Keeps other processes from writing until `close`, or raises if one is writing."""
        self.wait()
        for writer in self._writers_of_this_directory():  # the writers of one process take turns
            writer._join()
            if writer is not self:
                writer._summary_cache.clear()

        def acquire() -> None:
            with failing_as(f"{self._files.root} cannot be written to"):
                self._lease.acquire()
            with contextlib.suppress(OSError):  # the prune after the save tries again, and warns
                self._files.sweep()

        hosts.on_process_0(acquire)

    def _writers_of_this_directory(self) -> list["Writer"]:
        return [writer for writer in list(_writers) if writer._files.identity == self._files.identity]

    def set_aside(self, steps: Iterable[int], reason: Reason) -> list[str]:
        """Renames steps so that they no longer count, and returns their new names. Call `lock` first."""
        return hosts.on_process_0(lambda: self._set_aside(steps, reason))

    def set_aside_if_alone(self, steps: Iterable[int], reason: Reason) -> list[str]:
        """Sets steps aside for a reader, which has not called `lock`, and returns their new names.

        Does nothing while another process or a save of this process writes, or if this process may not write.
        """

        def attempt() -> list[str]:
            if any(writer._is_saving for writer in self._writers_of_this_directory()):
                return []
            with contextlib.ExitStack() as on_exit, contextlib.suppress(CheckpointError, OSError):
                if not self._lease.is_held:
                    on_exit.callback(self._lease.release)
                self._lease.acquire(briefly=True)
                return self._set_aside(steps, reason)
            return []

        return hosts.on_process_0(attempt)

    def _set_aside(self, steps: Iterable[int], reason: Reason) -> list[str]:
        new_names = []
        # The newest goes last, so that after a kill half way a restart still finds the newest of the old steps.
        for step in sorted(steps):
            with failing_as(f"{self._store.path(step)} cannot be set aside"):
                new_name = unused_name(self._files, f"{step}.{reason}")
                self._summary_cache.pop(step, None)
                self._files.move(str(step), new_name)
            new_names.append(new_name)
        return new_names

    def check_free(self, step: int) -> None:
        """Raises if something that no Checkpointer wrote has the name of this step."""

        def check() -> None:
            name = str(step)
            with failing_as(f"{self._store.path(step)} cannot be written to"):
                if name not in self._files.finished():
                    return
                if self._store.is_ours(name):
                    if not self._files.is_committed(name):  # an upload that the first release left unfinished
                        self._files.remove(name)
                    return
                if self._files.is_vacant(name):
                    return
            raise CheckpointError(
                f"{self._store.path(step)} is in the way of step {step}, and no Checkpointer wrote it, so it is left "
                "as it is. Move it away, or save into another directory."
            )

        hosts.on_process_0(check)

    def replace_manifest(self, manifest: Manifest) -> None:
        """Overwrites the manifest of a step that is already saved."""

        def replace() -> None:
            with failing_as(f"{self._store.path(manifest.step)} cannot be written to"):
                self._files.write(f"{manifest.step}/{MANIFEST}", manifest.to_json().encode())

        self._summary_cache.pop(manifest.step, None)
        hosts.on_process_0(replace)

    def save(self, manifest: Manifest, values: Sequence[Array], shared: Collection[Record], policy: Retention) -> None:
        """Starts to save a step, and returns once its arrays are copied to the host. Call `lock` first.

        Args:
            manifest: describes the step. Its checksums are filled in here.
            values: one array for each of the manifest's records.
            shared: the records to store in a shared folder, unless they are stored in one already.
            policy: which steps to keep once this one is committed.
        """
        step = manifest.step
        arrays = {record: _copy_if_offloaded(array) for record, array in zip(manifest.arrays, values, strict=True)}
        outcome = hosts.Notice()
        step_arrays = {record: array for record, array in arrays.items() if record not in shared}
        shared_arrays = {record: array for record, array in arrays.items() if record in shared}
        wait_for_checksums = checksums.start(step_arrays.values())

        with self._reporting_failure(step):
            shared_records, new_shared_folder = self._place_shared(step, shared_arrays)
            folders = [self._write(str(step), step_arrays)]
            if new_shared_folder is not None:
                # It is written second, because Orbax waits for the write before, and the step is the smaller one.
                # It is committed first, because the step refers to it.
                placed_arrays = {shared_records[record]: array for record, array in shared_arrays.items()}
                folders.insert(0, self._write(new_shared_folder, placed_arrays))

        def commit_and_prune() -> str | None:
            self._orbax.wait_until_finished()
            final_records = dict(shared_records)
            for record, checksum in zip(step_arrays, wait_for_checksums(), strict=True):
                final_records[record] = record._replace(checksum=checksum)
            self._commit_all(folders, manifest, final_records)
            return self._prune(step, policy)

        def finish() -> str | None:
            if jax.process_index() == 0:
                return outcome.post(commit_and_prune)
            self._orbax.wait_until_finished()
            outcome.wait(self._timeout)
            return None

        self._pending = _PendingSave(step, self._background.submit(finish))

    def _place_shared(self, step: int, arrays: Mapping[Record, Array]) -> tuple[dict[Record, Record], str | None]:
        """Chooses the shared folder for these arrays: one that already holds them all, or else a new one.

        Returns:
            For each record, a copy with its checksum, its folder and its name in that folder. And the folder's name
            if it has yet to be written, or else None.
        """
        if not arrays:
            return {}, None
        sums = checksums.checksums(arrays.values())
        records = [record._replace(checksum=checksum) for record, checksum in zip(arrays, sums, strict=True)]

        existing = hosts.on_process_0(lambda: _find_sound_folder(self._files, records))
        if existing is None:
            folder = hosts.on_process_0(lambda: unused_name(self._files, f"frozen-{step}"))
            array_names = [record.array for record in records]
        else:
            folder, array_names = existing

        placed = {}
        for original, record, array_name in zip(arrays, records, array_names, strict=True):
            placed[original] = record._replace(folder=folder, array=array_name)
        new_folder = folder if existing is None else None
        return placed, new_folder

    def _write(self, name: str, arrays: Mapping[Record, Array]) -> _StagedFolder:
        """Has Orbax start to write arrays into a new folder. Arrays without elements are left out."""
        if self._orbax is None:
            options = ocp.AsyncOptions(timeout_secs=self._timeout)
            self._orbax = ocp.AsyncCheckpointer(_orbax_handler(), async_options=options)
        staged_name = hosts.on_process_0(lambda: self._files.begin(name))
        stored = {record: _for_orbax(array) for record, array in arrays.items() if record.size}
        tree = {record.array: array for record, array in stored.items()}
        items = ocp.args.Composite(arrays=ocp.args.PyTreeSave(tree))
        self._orbax.save(self._files.path_for_orbax(staged_name), args=items, force=True, custom_metadata=MARK)
        return _StagedFolder(name, staged_name, list(stored))

    def _commit_all(
        self, folders: Sequence[_StagedFolder], manifest: Manifest, final_records: Mapping[Record, Record]
    ) -> None:
        """Commits the folders in order. `final_records` adds the checksum and the place to the manifest's records."""
        final_manifest = dataclasses.replace(
            manifest, arrays=tuple(final_records[record] for record in manifest.arrays)
        )
        for folder in folders:
            # The records of a shared folder are final already.
            records = [final_records.get(record, record) for record in folder.records]
            self._commit(folder._replace(records=records), final_manifest)

    def _commit(self, folder: _StagedFolder, manifest: Manifest) -> None:
        """Reads a folder back, and then makes it appear. A step's folder first gets its manifest."""
        is_step = folder.name == str(manifest.step)
        if is_step:
            self._files.write(f"{folder.staged_name}/{MANIFEST}", manifest.to_json().encode())
            self._store.manifest_in(folder.staged_name)  # raises unless the manifest reads back
        array_reader.check(self._files.path_for_orbax(f"{folder.staged_name}/arrays"), folder.records)
        self._lease.acquire()  # raises if another process has taken over
        self._files.commit(folder.name)
        mark_sound(self._files, folder.records)

    def _prune(self, step: int, policy: Retention) -> str | None:
        """Removes what is no longer needed once a step is saved. Returns a warning, or None."""
        try:
            warning = retention.prune(self._store, policy, step, self._summary_cache)
            self._files.sweep()
        except (OSError, CheckpointError) as error:
            return f"Step {step} is saved, but removing older ones failed, and is left to the next save: {error}"
        return warning

    @contextlib.contextmanager
    def _reporting_failure(self, step: int) -> Iterator[None]:
        """Turns any error in the save of a step into a CheckpointError that names its root cause."""
        try:
            yield
        except Exception as error:
            self._orbax = None  # it may be stuck in the failed save
            cause = _root_cause(error)
            if isinstance(error, TimeoutError):
                cause = (
                    f"it took more than {self._timeout:g} s. Raise `timeout` (`--save-timeout` in `learners train`)."
                )
            message = f"Saving {self._store.path(step)} failed; earlier steps are intact. The cause: {cause}"
            raise CheckpointError(message) from error

    @property
    def _is_saving(self) -> bool:
        return self._pending is not None and not self._pending.future.done()

    def _join(self) -> None:
        """Waits for the last save to end, and leaves its outcome for `wait` to report."""
        if self._pending is not None:
            futures.wait([self._pending.future])

    def wait(self) -> None:
        """Waits for the last save, and raises if it failed."""
        if self._pending is None:
            return
        self._join()
        step, future = self._pending
        self._pending = None
        with self._reporting_failure(step):
            warning = future.result()
        if warning:
            warnings.warn(warning, RuntimeWarning, stacklevel=3)

    def close(self) -> None:
        """Waits for the last save, and lets other processes write, even if that save failed."""
        try:
            self.wait()
            if self._orbax is not None:
                self._orbax.close()
        finally:
            self._orbax = None
            self._summary_cache.clear()
            self._lease.release()


def _orbax_handler() -> Any:
    """Returns a handler that names the layout which `array_reader` expects, in case Orbax's defaults change."""
    registry = ocp.DefaultCheckpointHandlerRegistry()
    registry.add("arrays", ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False))
    return ocp.CompositeCheckpointHandler(handler_registry=registry)


def _copy_if_offloaded(array: Array) -> Array:
    """Copies a JAX array that is offloaded to host memory.

    Orbax copies any other array to the host. This one it would go on using, which would bar the array's donation.
    """
    if isinstance(array, jax.Array) and array.sharding.memory_kind == "pinned_host":
        return jax.block_until_ready(placing.copy_offloaded(array))
    return array


def _for_orbax(array: Array) -> Array:
    """Converts an array that is local to one of several hosts to NumPy, since Orbax refuses it as a JAX array."""
    is_local = isinstance(array, jax.Array) and jax.process_count() > 1 and array.is_fully_addressable
    return np.asarray(array) if is_local else array


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return array_reader.summary(str(error)) or type(error).__name__


def _finish_saves_at_exit() -> None:
    for writer in list(_writers):
        writer._join()
        failure = writer._pending.future.exception() if writer._pending else None
        if failure is not None:
            warnings.warn(f"The last save into {writer._files.root} failed: {_root_cause(failure)}", stacklevel=1)
        writer._lease.release()


# Saves the last step of a program that forgets to `close`. Orbax needs thread pools for that, and Python shuts them
# down before it calls `atexit`'s handlers or joins any thread. No public hook runs earlier. The pools use this one.
_register_at_exit = getattr(threading, "_register_atexit", atexit.register)
_register_at_exit(_finish_saves_at_exit)


class _SoundFolder(NamedTuple):
    """A shared folder that this process has written or read, checksums and all."""

    name: str
    array_names: dict[Record, str]
    """The name of each array in the folder, by its `Record.content`."""
    fingerprint: object
    """The folder's fingerprint at that time."""


_sound_folders: dict[str, _SoundFolder] = {}
"""The last such folder of each directory."""


def mark_sound(files: Files, records: Iterable[Record]) -> None:
    """Notes that the shared folder of these records has just been written or read, so that a save may use it again."""
    shared_records = [record for record in records if record.folder]
    folder = shared_records[0].folder if shared_records else None
    if folder:
        array_names = {record.content: record.array for record in shared_records}
        _sound_folders[files.root] = _SoundFolder(folder, array_names, files.fingerprint(folder))


def _find_sound_folder(files: Files, records: Sequence[Record]) -> tuple[str, list[str]] | None:
    """Returns a shared folder that holds all of these arrays, and their names in it. Returns None if there is none.

    All steps that refer to a shared folder are lost with it. So a folder is used again only if this process has
    written or read it, checksums and all, and its files have not changed since.
    """
    folder = _sound_folders.get(files.root)
    if folder is None:
        return None
    if any(record.content not in folder.array_names for record in records):
        return None
    if files.fingerprint(folder.name) != folder.fingerprint:
        return None
    return folder.name, [folder.array_names[record.content] for record in records]
