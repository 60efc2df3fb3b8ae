"""Defines the loop's source of batches, and implements it for a task whose batches are a function of the step."""

import abc
import contextlib
import hashlib
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from learners.checkpoint.storage import hosts
from learners.core.plan import PyTree
from learners.jobs.job import Job
from learners.training.console import say

_LAST_BATCH = "last batch"
_PASSED_OVER = "batches passed over"


class Changes(NamedTuple):
    """What is known to have changed since a position was saved."""

    has_other_data: bool
    old_batch_size: int


class DataIterator(abc.ABC):
    """A task's batches, with a position that is saved. With several hosts, all make the same calls.

    Attributes:
        seconds: how long the task has taken to give its batches, in all.
    """

    seconds = 0.0

    @abc.abstractmethod
    def next(self) -> PyTree: ...

    def has_ended(self) -> bool:
        return False

    @abc.abstractmethod
    def position(self) -> dict[str, Any]:
        """Returns the position in the data as JSON data, for a checkpoint."""

    @abc.abstractmethod
    def seek(self, step: int, position: Mapping[str, Any], changes: Changes) -> None:
        """Goes to the position that was saved with a step."""

    @abc.abstractmethod
    def pass_over(self, count: int) -> None: ...

    def renumber(self, step: int) -> None:  # noqa: B027
        """Makes the next batch that of the step after this one."""

    @abc.abstractmethod
    def first_batches(self, count: int) -> Iterator[PyTree]:
        """Yields the batches that a new run starts with. Call it only after the last step."""

    def close(self) -> None:  # noqa: B027
        """Runs at the end of the run, however that ends."""

    def on_signal(self) -> None:  # noqa: B027
        """Runs in the handler of a signal that the run is going to stop for."""


def digest_first_row(batch: PyTree) -> str:
    """Returns a hash of a batch's first row. A saved position holds one, to show that it leads to the same record."""
    rows = (np.asarray(array[:1], jax.dtypes.canonicalize_dtype(array.dtype)) for array in jax.tree.leaves(batch))
    return hashlib.sha256(b"".join(row.tobytes() for row in rows)).hexdigest()


class BatchesByStep(DataIterator):
    """The batches of a task's `batch` function."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._step = 0
        self._passed_over = 0
        self._last_batch: PyTree = None

    def next(self) -> PyTree:
        start = time.perf_counter()
        self._last_batch = self._job.batch(self._step + self._passed_over)
        self._step += 1
        self.seconds += time.perf_counter() - start
        return self._last_batch

    def position(self) -> dict[str, Any]:
        position: dict[str, Any] = {}
        if self._last_batch is not None:
            position[_LAST_BATCH] = hosts.on_process_0(self._describe_last_record)
        if self._passed_over:
            position[_PASSED_OVER] = self._passed_over
        return position

    def _describe_last_record(self) -> tuple[int, str]:
        """Returns the number and the digest of one row of the last batch that this host holds."""
        arrays = jax.tree.leaves(self._last_batch)
        rows = range(self._job.task.batch_size)
        if jax.process_count() > 1:
            shards = [array.addressable_shards[0] for array in arrays]
            rows = rows[shards[0].index[0]]
            arrays = [shard.data for shard in shards]
        return rows[-1], digest_first_row([np.asarray(array)[-1:] for array in arrays])

    def seek(self, step: int, position: Mapping[str, Any], changes: Changes) -> None:
        self._step = step
        self._passed_over = position.get(_PASSED_OVER, 0)
        self._last_batch = None
        if changes.old_batch_size != self._job.task.batch_size and _LAST_BATCH in position:
            row, digest = position[_LAST_BATCH]
            self._follow_records(changes.old_batch_size, row, digest)

    def _follow_records(self, old_size: int, row: int, digest: str) -> None:
        """Goes to the batch that holds the next record under the new batch size, if the task reads records in order."""
        size = self._job.task.batch_size
        records_used = (self._step + self._passed_over) * old_size
        index, new_row = divmod(records_used - old_size + row, size)

        def reads_in_order() -> bool:
            with contextlib.suppress(Exception):  # its data may end before that
                return digest_first_row(self._job.rows(index, new_row, new_row + 1)) == digest
            return False

        if hosts.on_process_0(reads_in_order):
            next_index, repeated = divmod(records_used, size)
            self._passed_over = next_index - self._step
            repeats = f" {repeated} of them come again." if repeated else ""
            say(f"The task's records go on in its batch {next_index}.{repeats}")

    def pass_over(self, count: int) -> None:
        self._passed_over += count

    def renumber(self, step: int) -> None:
        self._passed_over += self._step - step
        self._step = step

    def first_batches(self, count: int) -> Iterator[PyTree]:
        return map(self._job.batch, range(count))
