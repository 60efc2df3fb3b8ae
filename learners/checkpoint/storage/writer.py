"""Every change to a directory of steps. A folder is committed only once it has been read back."""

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
from learners.core.arrays import checksums
from learners.core.arrays.checksums import Array
from learners.errors import CheckpointError, failing_as

Reason = Literal["damaged", "rolled-back"]

_writers: "weakref.WeakSet[Writer]" = weakref.WeakSet()


class _Folder(NamedTuple):
    name: str
    staged: str
    """Its name until it is committed."""
    records: list[Record]
    """What it holds."""


class Writer:
    """With several hosts each writes its shards, and process 0 does the rest. Only `wait` and `close` are local."""

    def __init__(self, store: Store, timeout: float = 1200) -> None:
        self._store, self._files, self._timeout = store, store.files, timeout
        self._lease = Lease(store.files)
        self._orbax: Any = None
        self._background = futures.ThreadPoolExecutor(max_workers=1)
        self._pending: tuple[int, futures.Future[str | None]] | None = None
        self._known: dict[int, retention.Summary] = {}
        """The steps that a prune has read, for as long as no other writer can have changed them."""
        _writers.add(self)

    def lock(self) -> None:
        """Keeps other processes from writing until `close`, or raises if one does."""
        self.wait()
        for other in self._in_this_directory():  # the writers of one process take turns
            other._join()
            if other is not self:
                other._known.clear()

        def acquire() -> None:
            with failing_as(f"{self._files.root} cannot be written to"):
                self._lease.acquire()
            with contextlib.suppress(OSError):  # the prune after the save tries again, and warns
                self._files.sweep()

        hosts.on_first(acquire)

    def _in_this_directory(self) -> list["Writer"]:
        return [other for other in list(_writers) if other._files.identity == self._files.identity]

    def set_aside(self, steps: Iterable[int], reason: Reason) -> list[str]:
        """Renames steps so that they no longer count, and returns their new names. Call `lock` first."""
        return hosts.on_first(lambda: self._set_aside(steps, reason))

    def set_aside_if_alone(self, steps: Iterable[int], reason: Reason) -> list[str]:
        """For a reader: does nothing while another process or a save of this one writes, or if it may not write."""

        def attempt() -> list[str]:
            if any(other._is_saving for other in self._in_this_directory()):
                return []
            with contextlib.ExitStack() as stack, contextlib.suppress(CheckpointError, OSError):
                if not self._lease.is_held:
                    stack.callback(self._lease.release)
                self._lease.acquire(briefly=True)
                return self._set_aside(steps, reason)
            return []

        return hosts.on_first(attempt)

    def _set_aside(self, steps: Iterable[int], reason: Reason) -> list[str]:
        names = []
        # The newest goes last, so that after a kill half way a restart still finds the end of the old line.
        for step in sorted(steps):
            with failing_as(f"{self._store.path(step)} cannot be set aside"):
                names.append(unused_name(self._files, f"{step}.{reason}"))
                self._known.pop(step, None)
                self._files.move(str(step), names[-1])
        return names

    def check_free(self, step: int) -> None:
        """Raises if something that is not ours has the name of a step."""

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

        hosts.on_first(check)

    def replace_manifest(self, manifest: Manifest) -> None:
        def replace() -> None:
            with failing_as(f"{self._store.path(manifest.step)} cannot be written to"):
                self._files.write(f"{manifest.step}/{MANIFEST}", manifest.to_json().encode())

        self._known.pop(manifest.step, None)
        hosts.on_first(replace)

    def save(self, manifest: Manifest, values: Sequence[Array], shared: Collection[Record], policy: Retention) -> None:
        """Returns once the arrays are copied to the host. Call `lock` first.

        Args:
            manifest: its checksums are filled in here.
            values: one for each of the manifest's arrays.
            shared: the records to store apart from the step, unless they are stored already.
        """
        step, by_record = manifest.step, dict(zip(manifest.arrays, map(_detached, values), strict=True))
        outcome = hosts.Notice()
        own = {record: value for record, value in by_record.items() if record not in shared}
        sums = checksums.start(own.values())
        with self._saving(step):
            frozen, is_new = self._place_shared(step, {r: value for r, value in by_record.items() if r in shared})
            folders = [self._write(str(step), own)]
            if is_new:  # second, because Orbax waits for the write before, and the step is the smaller one
                name = str(next(iter(frozen.values())).folder)
                folders.insert(0, self._write(name, {new: by_record[old] for old, new in frozen.items()}))

        def commit() -> str | None:
            self._orbax.wait_until_finished()
            done = frozen | {record: record._replace(checksum=x) for record, x in zip(own, sums(), strict=True)}
            whole = dataclasses.replace(manifest, arrays=tuple(done[record] for record in manifest.arrays))
            for folder in folders:
                self._commit(folder._replace(records=[done.get(record, record) for record in folder.records]), whole)
            return self._prune(step, policy)

        def finish() -> str | None:
            if jax.process_index() == 0:
                return outcome.post(commit)
            self._orbax.wait_until_finished()
            outcome.wait(self._timeout)
            return None

        self._pending = step, self._background.submit(finish)

    def _place_shared(self, step: int, values: Mapping[Record, Array]) -> tuple[dict[Record, Record], bool]:
        """The records with their checksums and their place, and whether that has yet to be written."""
        if not values:
            return {}, False
        sums = checksums.checksums(values.values())
        records = [record._replace(checksum=x) for record, x in zip(values, sums, strict=True)]
        found = hosts.on_first(lambda: _find_sound(self._files, records))
        if found:
            folder, names = found
        else:
            folder = hosts.on_first(lambda: unused_name(self._files, f"frozen-{step}"))
            names = [record.array for record in records]
        placed = (record._replace(folder=folder, array=name) for record, name in zip(records, names, strict=True))
        return dict(zip(values, placed, strict=True)), found is None

    def _write(self, name: str, values: Mapping[Record, Array]) -> _Folder:
        if self._orbax is None:
            options = ocp.AsyncOptions(timeout_secs=self._timeout)
            self._orbax = ocp.AsyncCheckpointer(_handler(), async_options=options)
        staged = hosts.on_first(lambda: self._files.begin(name))
        stored = {record: _for_orbax(value) for record, value in values.items() if record.size}
        items = ocp.args.Composite(arrays=ocp.args.PyTreeSave({record.array: x for record, x in stored.items()}))
        self._orbax.save(self._files.path_for_orbax(staged), args=items, force=True, custom_metadata=MARK)
        return _Folder(name, staged, list(stored))

    def _commit(self, folder: _Folder, manifest: Manifest) -> None:
        is_step = folder.name == str(manifest.step)
        if is_step:
            self._files.write(f"{folder.staged}/{MANIFEST}", manifest.to_json().encode())
            self._store.manifest_in(folder.staged)
        array_reader.check(self._files.path_for_orbax(f"{folder.staged}/arrays"), folder.records)
        self._lease.acquire()
        self._files.commit(folder.name)
        mark_sound(self._files, folder.records)

    def _prune(self, step: int, policy: Retention) -> str | None:
        """It may return a warning."""
        try:
            warning = retention.prune(self._store, policy, step, self._known)
            self._files.sweep()
        except (OSError, CheckpointError) as error:
            return f"Step {step} is saved, but removing older ones failed, and is left to the next save: {error}"
        return warning

    @contextlib.contextmanager
    def _saving(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._orbax = None  # it may be stuck in the failed save
            cause = _cause(error)
            if isinstance(error, TimeoutError):
                cause = (
                    f"it took more than {self._timeout:g} s. Raise `timeout` (`--save-timeout` in `learners train`)."
                )
            message = f"Saving {self._store.path(step)} failed; earlier steps are intact. The cause: {cause}"
            raise CheckpointError(message) from error

    @property
    def _is_saving(self) -> bool:
        return self._pending is not None and not self._pending[1].done()

    def _join(self) -> None:
        futures.wait([self._pending[1]] if self._pending else [])

    def wait(self) -> None:
        """Waits for the last save, and raises if it failed."""
        if self._pending is None:
            return
        self._join()
        (step, future), self._pending = self._pending, None
        with self._saving(step):
            warning = future.result()
        if warning:
            warnings.warn(warning, RuntimeWarning, stacklevel=3)

    def close(self) -> None:
        try:
            self.wait()
            if self._orbax is not None:
                self._orbax.close()
        finally:
            self._orbax = None
            self._known.clear()
            self._lease.release()


def _handler() -> Any:
    """Names the layout that `arrays.read` expects, should Orbax's defaults change."""
    registry = ocp.DefaultCheckpointHandlerRegistry()
    registry.add("arrays", ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False))
    return ocp.CompositeCheckpointHandler(handler_registry=registry)


def _detached(array: Array) -> Array:
    """Orbax copies an array to the host. One that is there already it would go on using, which bars its donation."""
    if isinstance(array, jax.Array) and array.sharding.memory_kind == "pinned_host":
        return jax.block_until_ready(jax.device_put(array, array.format, may_alias=False))  # type: ignore[attr-defined]
    return array


def _for_orbax(array: Array) -> Array:
    """Among several hosts Orbax refuses an array that is local to one, but takes it as a NumPy array."""
    is_local = isinstance(array, jax.Array) and jax.process_count() > 1 and array.is_fully_addressable
    return np.asarray(array) if is_local else array


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return array_reader.summary(str(error)) or type(error).__name__


def _at_exit() -> None:
    for writer in list(_writers):
        writer._join()
        failure = writer._pending[1].exception() if writer._pending else None
        if failure is not None:
            warnings.warn(f"The last save into {writer._files.root} failed: {_cause(failure)}", stacklevel=1)
        writer._lease.release()


# Saves the last step of a program that forgets to `close`. Orbax needs thread pools for that, and Python shuts them
# down before it calls `atexit`'s handlers or joins any thread. No public hook runs earlier. The pools use this one.
getattr(threading, "_register_atexit", atexit.register)(_at_exit)


class _Sound(NamedTuple):
    folder: str
    names: dict[Record, str]
    """The name of each content in the folder."""
    fingerprint: object


_by_directory: dict[str, _Sound] = {}


def mark_sound(files: Files, records: Iterable[Record]) -> None:
    """Notes the shared ones among records that have just been written or read."""
    shared = [record for record in records if record.folder]
    folder = shared[0].folder if shared else None
    if folder:
        names = {record.content: record.array for record in shared}
        _by_directory[files.root] = _Sound(folder, names, files.fingerprint(folder))


def _find_sound(files: Files, records: Sequence[Record]) -> tuple[str, list[str]] | None:
    """A folder of frozen weights that holds all of these arrays, and their names in it.

    All steps that refer to it are lost with it. So it is used again only if this process has written or read it,
    checksums and all, and its files have not changed since.
    """
    known = _by_directory.get(files.root)
    if known is None or any(record.content not in known.names for record in records):
        return None
    if files.fingerprint(known.folder) != known.fingerprint:
        return None
    return known.folder, [known.names[record.content] for record in records]
