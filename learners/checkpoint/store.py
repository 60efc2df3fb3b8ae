"""A directory of steps, each an atomic Orbax checkpoint of a manifest and a flat tree of arrays."""

import atexit
import itertools
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.experimental import multihost_utils
from jax.sharding import Sharding

from learners.checkpoint.checksums import checksums
from learners.checkpoint.manifest import Damaged, Manifest, Record
from learners.core.parts import describe
from learners.core.slots import Slot
from learners.errors import CheckpointError, listing

T = TypeVar("T")
Directory = str | os.PathLike[str]

# Failures to reach the files, or to hold them, say nothing about the files themselves.
_NOT_DAMAGE = ("UNAVAILABLE", "PERMISSION_DENIED", "UNAUTHENTICATED", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED")

# Orbax needs thread pools to finish a save, and Python shuts those down before it calls `atexit`'s handlers. This
# earlier hook, which the pools use themselves, saves the last step of a program that forgets to `close`.
_under_way: set[Future[None]] = set()
getattr(threading, "_register_atexit", atexit.register)(lambda: futures.wait(list(_under_way)))


class Store:
    def __init__(self, directory: Directory) -> None:
        text = os.fspath(directory)
        self._remote = "://" in text
        self.directory = epath.Path(text if self._remote else os.path.abspath(os.path.expanduser(text)))
        self._writer: Any = None
        self._janitor = ThreadPoolExecutor(max_workers=1)
        self._pending: tuple[int, Future[None]] | None = None

    def steps(self) -> list[int]:
        """The complete steps, oldest first."""
        paths = self.directory.iterdir() if self.directory.is_dir() else ()
        return sorted(int(p.name) for p in paths if _is_step(p.name) and p.is_dir() and ocp.step.is_path_finalized(p))

    def path(self, step: int) -> epath.Path:
        return self.directory / str(step)

    def manifest(self, step: int) -> Manifest:
        try:
            text = (self.path(step) / "manifest" / "metadata").read_bytes()
        except FileNotFoundError:
            raise Damaged(f"{self.path(step)} has no manifest: it is damaged, or no Checkpointer wrote it.") from None
        return Manifest.from_json(text, str(self.path(step)))

    def write(
        self, step: int, config: dict[str, Any], extra: Any, arrays: Mapping[Slot, jax.Array], keep: int | None
    ) -> None:
        """Returns once the arrays are copied to the host."""
        self.wait()
        stored = [_storable(array) for array in arrays.values()]
        records = tuple(
            Record(f"a{index}", slot, array.shape, str(array.dtype), _prng(array), checksum)
            for index, ((slot, array), checksum) in enumerate(zip(arrays.items(), checksums(stored), strict=True))
        )
        manifest = Manifest(step, config, extra, records).to_json()
        if step in self.steps():
            if self.manifest(step).to_json()["arrays"] == manifest["arrays"] and self.manifest(step).extra == extra:
                return
            raise CheckpointError(
                f"{self.path(step)} already holds another state, and a checkpoint is never overwritten. "
                "Save into another directory, or move that step away."
            )
        tree = {r.array: _for_orbax(array) for r, array in zip(records, stored, strict=True) if r.size}
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._writer = self._writer or ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
            items = ocp.args.Composite(arrays=ocp.args.PyTreeSave(tree), manifest=ocp.args.JsonSave(manifest))
            self._writer.save(self.path(step), args=items, force=self._remote)  # clears an unfinished upload
        except (OSError, ValueError) as error:
            raise self._failure(step, error) from error
        self._pending = step, self._janitor.submit(self._finish, step, keep)
        _under_way.add(self._pending[1])
        self._pending[1].add_done_callback(_under_way.discard)

    def _finish(self, step: int, keep: int | None) -> None:
        """Deletes old steps, but only once the new one is complete."""
        self._writer.wait_until_finished()
        if jax.process_index() != 0:
            return
        older = [other for other in self.steps() if other <= step][:-keep] if keep else []
        for path in map(self.path, older):
            # First make it incomplete, so that a kill cannot leave half a step behind.
            if self._remote:
                (path / "commit_success.txt").unlink(missing_ok=True)
                path.rmtree()
            else:
                path.rename(self.directory / f"{path.name}.expired")
        for path in self.directory.iterdir():
            number, _, suffix = path.name.partition(".")
            if _is_step(number) and suffix.startswith(("expired", "orbax-checkpoint-tmp")):
                path.rmtree()

    def wait(self) -> None:
        if self._pending is None:
            return
        step, future = self._pending
        error = future.exception()
        self._pending = None
        if error is not None:
            raise self._failure(step, error) from error

    def _failure(self, step: int, error: BaseException) -> CheckpointError:
        self._writer = None  # it may be stuck in the failed save
        return CheckpointError(f"Saving {self.path(step)} failed; earlier steps are intact. The cause: {_cause(error)}")

    def close(self) -> None:
        self.wait()
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def read(self, step: int, requests: Sequence[tuple[Record, np.dtype, Sharding]]) -> list[jax.Array]:
        """One array of its own for each (record, dtype, sharding). A record may serve several requests."""
        first = {record: sharding for record, _, sharding in reversed(requests)}
        arrays, used, results = self._read_verified(step, first), set(), []
        for record, dtype, sharding in requests:
            array = arrays[record]
            if record in used or array.dtype != dtype:
                array = jax.device_put(array, sharding.with_memory_kind("device"))
                array = jax.device_put(jnp.copy(array) if array.dtype == dtype else array.astype(dtype), sharding)
            used.add(record)
            results.append(array)
        return results

    def _read_verified(self, step: int, wanted: Mapping[Record, Sharding]) -> dict[Record, jax.Array]:
        """Reads some arrays straight into their shards, and verifies them."""
        stored = {record: sharding for record, sharding in wanted.items() if record.size}
        failure: Exception | None = None
        try:
            tree = self._restore(step, {record.array: sharding for record, sharding in stored.items()})
        except Exception as error:
            failure = error
        blameless = isinstance(failure, MemoryError | PermissionError) or any(x in _cause(failure) for x in _NOT_DAMAGE)
        if _on_any_host(blameless):
            raise CheckpointError(f"{self.path(step)} cannot be read now: {_cause(failure)}") from failure
        if _on_any_host(failure is not None):
            raise Damaged(f"{self.path(step)} is damaged: a file is missing, cut short or corrupt. {_cause(failure)}")
        found = checksums(tree[record.array] for record in stored)
        bad = [describe(record.slot) for record, x in zip(stored, found, strict=True) if x != record.checksum]
        if bad:
            raise Damaged(f"{self.path(step)} is damaged: the checksum fails for {listing(bad, separator='; ')}.")
        return {record: _revive(record, tree.get(record.array), sharding) for record, sharding in wanted.items()}

    def _restore(self, step: int, shardings: dict[str, Sharding]) -> dict[str, jax.Array]:
        if not shardings:
            return {}
        targets = {name: ocp.ArrayRestoreArgs(sharding=sharding) for name, sharding in shardings.items()}
        args = ocp.args.PyTreeRestore(item=dict.fromkeys(targets, 0), restore_args=targets, partial_restore=True)
        return ocp.PyTreeCheckpointHandler().restore(self.path(step) / "arrays", args=args)

    def newest_sound(self, step: int | None, load: Callable[[int], T], set_aside: bool) -> T:
        """`load(step)`; or, with no step named, `load` of the newest step that proves sound."""
        steps = self.steps()
        if not steps:
            raise CheckpointError(f"There is no checkpoint in {self.directory}.")
        if step is not None:
            if step not in steps:
                raise CheckpointError(f"There is no step {step} in {self.directory}, only {listing(reversed(steps))}.")
            return load(step)
        damaged: dict[int, Damaged] = {}
        for candidate in reversed(steps):
            try:
                result = load(candidate)
            except Damaged as error:
                damaged[candidate] = error
                continue
            for bad, cause in damaged.items():
                moved = f" It is set aside as {self._set_aside(bad)}." if set_aside else ""
                warnings.warn(f"{cause}{moved} Falling back to step {candidate}.", RuntimeWarning, stacklevel=3)
            return result
        raise CheckpointError(f"No step in {self.directory} is sound:\n{listing(damaged.values(), separator=chr(10))}")

    def _set_aside(self, step: int) -> str:
        names = (f"{step}.damaged" + (f".{n}" if n else "") for n in itertools.count())
        name = next(name for name in names if not (self.directory / name).exists())
        _on_any_host(True)  # every host has chosen the name
        if jax.process_index() == 0:
            self.path(step).rename(self.directory / name)
        _on_any_host(True)  # and none goes on before the step is gone
        return name


def _is_step(name: str) -> bool:
    return name.isascii() and name.isdecimal() and name == str(int(name))


def _on_any_host(flag: bool) -> bool:
    return bool(multihost_utils.process_allgather(np.asarray(flag)).any()) if jax.process_count() > 1 else flag


def _cause(error: BaseException | None) -> str:
    while error is not None and error.__cause__ is not None:
        error = error.__cause__
    return "Another host reported it." if error is None else str(error).split(" [")[0][:400] or type(error).__name__


def _prng(array: jax.Array) -> str | None:
    return str(jax.random.key_impl(array)) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else None


def _storable(array: jax.Array) -> jax.Array:
    return jax.random.key_data(array) if _prng(array) else array


def _for_orbax(array: jax.Array) -> jax.Array | np.ndarray:
    """Among several hosts Orbax refuses an array that is local to one, but takes it as a NumPy array."""
    return np.asarray(array) if jax.process_count() > 1 and array.is_fully_addressable else array


def _revive(record: Record, array: jax.Array | None, sharding: Sharding) -> jax.Array:
    if array is not None:
        return jax.random.wrap_key_data(array, impl=record.prng) if record.prng else array
    return jax.device_put(jnp.zeros(record.shape, record.type), sharding)
