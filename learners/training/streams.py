"""The batches of a task's `stream`."""

import collections
import contextlib
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from learners.checkpoint.storage import hosts
from learners.core.plan import PyTree
from learners.errors import CheckpointError, ConfigError
from learners.jobs.job import Job, Stream
from learners.training import stream_state
from learners.training.console import say
from learners.training.data import Changes, DataIterator, digest_first_row
from learners.training.stream_workers import Alarm, Workers

_STATES = "stream"
_NEXT_RECORDS = "next record"
_AGREE_EVERY = 10
"""Hosts must stop at the same step, but comparing notes waits for the devices. So each reads this far ahead."""


class _Read(NamedTuple):
    """One batch of this host, or the error that the stream raised in its place."""

    rows: PyTree = None
    state_after: Any = None
    error: Exception | None = None

    @property
    def is_end(self) -> bool:
        return isinstance(self.error, StopIteration)


class StreamedBatches(DataIterator):
    """Reads ahead while the device works on a step. Its position is the state after the last batch that was used."""

    def __init__(self, job: Job, stream: Stream, may_restart: bool) -> None:
        self._job = job
        self._stream = stream
        self._workers = Workers(stream)
        self._may_restart = may_restart
        self._is_alone = jax.process_count() == 1
        self._share = job.task.batch_size // jax.process_count()
        self._first_state = stream_state.encode(stream.get_state())
        self._state = self._first_state
        self._ahead: collections.deque[_Read] = collections.deque()
        self._agreed_count = 0
        """How many further batches all hosts are known to have."""
        self._has_any_ended = False
        self._last: tuple[Any, PyTree] | None = None
        """The state that the last batch was read from, and that batch."""
        self._final_position: dict[str, Any] | None = None
        """The position to save, once `first_batches` has gone back."""
        self._alarm: Alarm | None = None
        """The alarm of the call to the stream that is under way."""
        self._is_stopping = False

    def close(self) -> None:
        """Puts the stream back to where it was found, so that the task can be trained again, or ends its workers."""
        if self._workers.processes:
            self._workers.end()
            return
        try:
            self._rewind()
        except Exception as error:  # it must not hide how the run has ended
            message = f"The task's stream cannot go back to its start, so give the next run a new one: {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def next(self) -> PyTree:
        state_before = self._state
        # Without an agreement, some host's stream may have raised. The others must not wait for that host.
        needs_agreement = not self._is_alone and self._agreed_count == 0
        with hosts.sharing_errors() if needs_agreement else contextlib.nullcontext():
            rows = self._take()
        self._last = state_before, rows
        return self._job.placed(rows)

    def _take(self) -> PyTree:
        read = self._peek(0)
        if read.is_end:
            raise ConfigError(
                "The task's stream has ended. Make it longer, as with Grain's `repeat()`, or lower --steps."
            )
        if read.error:
            raise read.error
        self._ahead.popleft()
        self._agreed_count = max(self._agreed_count - 1, 0)
        self._state = read.state_after
        return read.rows

    def has_ended(self) -> bool:
        """Returns whether any host has run out of batches."""
        if self._is_alone:
            return self._ends_at(0)
        self._peek(_AGREE_EVERY - 1)  # one read on each step keeps it that far ahead
        if self._agreed_count == 0:
            self._agreed_count = min(hosts.gather_json(self._count_ahead()))
            self._has_any_ended = self._agreed_count == 0 and any(hosts.gather_json(self._ends_at(0)))
        return self._has_any_ended

    def _count_ahead(self) -> int:
        """Returns how many whole batches this host has read ahead."""
        for index in range(_AGREE_EVERY):
            if self._peek(index).error or self._ends_at(index):
                return index
        return _AGREE_EVERY

    def _ends_at(self, index: int) -> bool:
        """Returns whether the stream has no batch `index` reads ahead. A short last batch does not count as one."""
        read = self._peek(index)
        if read.error:
            return read.is_end
        is_short = any(array.shape[:1] < (self._share,) for array in jax.tree.leaves(read.rows))
        return is_short and self._peek(index + 1).is_end

    def _peek(self, index: int) -> _Read:
        """Reads ahead as far as `index`, and returns that read, or an earlier one that failed.

        An error is not raised before its turn, so that the steps before it are still taken and saved.
        """
        while len(self._ahead) <= index:
            if self._ahead and self._ahead[-1].error:
                return self._ahead[-1]
            start = time.perf_counter()
            try:
                self._ahead.append(self._read())
            except Exception as error:
                self._ahead.append(_Read(error=error))
            self.seconds += time.perf_counter() - start
        return self._ahead[index]

    def _read(self) -> _Read:
        with self._calling_stream():
            rows = jax.tree.map(np.array, next(self._stream))  # a copy, since it may fill the same buffers again
            return _Read(rows, stream_state.encode(self._stream.get_state()))

    @contextlib.contextmanager
    def _calling_stream(self) -> Iterator[None]:
        with Alarm() as alarm:
            self._alarm = alarm
            if self._is_stopping:
                alarm.start()
            try:
                with self._workers.shielding():
                    yield
            finally:
                self._alarm = None

    def on_signal(self) -> None:
        """Limits the wait for the stream if this is the only host, which needs no further batch to stop."""
        self._is_stopping = self._is_alone and self._last is not None
        if self._is_stopping and self._alarm:
            self._alarm.start()

    def position(self) -> dict[str, Any]:
        """Returns each host's state, and the digest of its next record.

        A stream that has ended has no next record. It gives the state before its last batch, and that batch's digest.
        """
        if self._final_position:
            return self._final_position
        record: Any = self._next_record()
        if record is None and self._last:
            state_before, rows = self._last
            record = [state_before, digest_first_row(rows)]
        return {_STATES: hosts.gather_json(self._state), _NEXT_RECORDS: hosts.gather_json(record)}

    def _next_record(self) -> str | None:
        read = self._peek(0)
        return None if read.error else digest_first_row(read.rows)

    def seek(self, step: int, position: Mapping[str, Any], changes: Changes) -> None:
        self._final_position = None
        self._last = None
        restarts = changes.has_other_data and self._may_restart
        difference = "other data" if restarts else self._try_position(position, changes)
        if difference is None:
            return
        if not self._may_restart:
            raise CheckpointError(
                f"The run that saved step {step} had {difference}. A position holds only for the stream that it was "
                "taken from, so going on would repeat or lose records. Resume as that run was started, or add "
                "--restart-stream to keep the weights and the state, and read the data from its beginning."
            )
        self._rewind()
        say("The stream starts again from its beginning.")

    def _try_position(self, position: Mapping[str, Any], changes: Changes) -> str | None:
        """Goes to a saved position. If it does not fit the stream, returns how the run that saved it differed."""
        states = position.get(_STATES)
        host_count = jax.process_count()
        if states is None:
            return "no stream"
        if len(states) != host_count:
            return f"a stream on each of {len(states)} hosts, and this one has {host_count}"
        state = states[jax.process_index()]
        record = position.get(_NEXT_RECORDS, [None] * host_count)[jax.process_index()]
        with hosts.sharing_errors():
            difference = self._try_state(state, record, changes)
        for host_difference in hosts.gather_json(difference):
            if host_difference:
                return host_difference
        return None

    def _try_state(self, state: Any, record: Any, changes: Changes) -> str | None:
        try:
            self._go_to(state)
        except (ValueError, KeyError, TypeError) as error:
            return f"another stream, for this one refuses its saved position ({error})"
        has_other_size = changes.old_batch_size != self._job.task.batch_size
        is_known_to_differ = changes.has_other_data or has_other_size
        if record is None:  # the step is from a release that saved none
            is_same = not is_known_to_differ
        elif isinstance(record, str):
            is_same = self._is_next(record, is_strict=is_known_to_differ)
        else:  # the stream had ended, so this is its last record
            state_before, digest = record
            self._go_to(state_before)
            is_same = not has_other_size and self._is_next(digest, is_strict=is_known_to_differ)
            self._go_to(state)
        if is_same:
            return None
        return f"a batch size of {changes.old_batch_size}" if has_other_size else "other data"

    def _is_next(self, digest: str, is_strict: bool) -> bool:
        """Returns whether the next record has this digest. Unless `is_strict`, one that varies by read passes too."""
        read = self._peek(0)
        if read.error and not read.is_end:
            raise read.error
        record = self._next_record()
        if record == digest or is_strict:
            return record == digest
        # A stream may leave a random draw, such as an augmentation, out of its state. Then the digest proves nothing.
        self._go_to(self._state)
        return self._next_record() != record

    def _go_to(self, state: Any) -> None:
        with self._calling_stream():
            self._stream.set_state(stream_state.decode(state))
        self._state = state
        self._ahead.clear()
        self._agreed_count = 0

    def _rewind(self) -> None:
        self._go_to(self._first_state)

    def pass_over(self, count: int) -> None:
        with hosts.sharing_errors():
            for _ in range(count):
                self._take()

    def first_batches(self, count: int) -> Iterator[PyTree]:
        self._final_position = self.position()
        self._is_stopping = False
        self._rewind()
        for _ in range(count):
            if self.has_ended():
                return
            yield self.next()
