"""Where the loop's batches come from: a function of the step, or a stream. Either has a position that is saved."""

import abc
import base64
import contextlib
import hashlib
import signal
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from learners.checkpoint.storage import hosts
from learners.cli.sources import say
from learners.cli.train import workers
from learners.errors import CheckpointError, ConfigError
from learners.jobs.job import Job, Stream
from learners.plan import PyTree

_NEXT, _LAST = "next record", "last batch"
"""A digest of one row is saved, to show whether a position still holds when batches are made in another way."""
_PASSED = "batches passed over"


class Changes(NamedTuple):
    """Since a position was saved."""

    has_other_data: bool
    old_batch_size: int


class Feed(abc.ABC):
    @abc.abstractmethod
    def seek(self, step: int, extra: Mapping[str, Any], changes: Changes) -> None:
        """Goes to where `position` was when this step was saved."""

    @abc.abstractmethod
    def pass_over(self, count: int) -> None: ...

    @abc.abstractmethod
    def next(self) -> PyTree: ...

    @abc.abstractmethod
    def position(self) -> dict[str, Any]:
        """For a checkpoint's `extra`. All hosts call it together."""

    @abc.abstractmethod
    def first_batches(self, count: int) -> Iterator[PyTree]:
        """Those that a new run starts with. Only for after the last step."""

    def renumber(self, step: int) -> None:  # noqa: B027
        """The next batch stays the same, and is that of the step after this one."""

    def has_ended(self) -> bool:
        return False

    def on_signal(self) -> None:  # noqa: B027
        """Runs in the handler of a signal that the run is going to stop for."""


def _digest(rows: PyTree) -> str:
    """Of the first row."""
    firsts = (np.asarray(x[:1], jax.dtypes.canonicalize_dtype(x.dtype)) for x in jax.tree.leaves(rows))
    return hashlib.sha256(b"".join(x.tobytes() for x in firsts)).hexdigest()


def feed_for(job: Job, restart_stream: bool) -> Feed:
    return _Steps(job) if job.task.stream is None else _Streamed(job, job.task.stream, restart_stream)


class _Steps(Feed):
    def __init__(self, job: Job) -> None:
        self._job, self._step, self._passed_over = job, 0, 0
        self._last: PyTree = None

    def seek(self, step: int, extra: Mapping[str, Any], changes: Changes) -> None:
        self._step, self._passed_over = step, extra.get(_PASSED, 0)
        count, old, size = step + self._passed_over, changes.old_batch_size, self._job.task.batch_size
        if old == size or _LAST not in extra:
            return
        (row, digest), found = extra[_LAST], None
        index, row = divmod((count - 1) * old + row, size)
        with contextlib.suppress(Exception):  # its data may end before that
            found = _digest(self._job.rows(index, row, row + 1)) if jax.process_index() == 0 else None
        # A task that reads its records in order has the same one in that batch now.
        if hosts.on_first(lambda: found == digest):
            index, again = divmod(count * old, size)
            self._passed_over = index - step
            say(f"The task's records go on in its batch {index}." + (f" {again} of them come again." if again else ""))

    def pass_over(self, count: int) -> None:
        self._passed_over += count

    def next(self) -> PyTree:
        self._step += 1
        self._last = self._job.batch(self._step - 1 + self._passed_over)
        return self._last

    def position(self) -> dict[str, Any]:
        shards = [x.addressable_shards[0] for x in jax.tree.leaves(self._last)]
        row = range(self._job.task.batch_size)[shards[0].index[0]][-1] if shards else 0
        last = hosts.on_first(lambda: [row, _digest([np.asarray(shard.data)[-1:] for shard in shards])])
        return ({_LAST: last} if shards else {}) | ({_PASSED: self._passed_over} if self._passed_over else {})

    def renumber(self, step: int) -> None:
        self._step, self._passed_over = step, self._passed_over + self._step - step

    def first_batches(self, count: int) -> Iterator[PyTree]:
        return map(self._job.batch, range(count))


class _Fetched(NamedTuple):
    rows: PyTree
    state_after: Any


class _Streamed(Feed):
    """It reads the next batch while the device works on a step, and saves the state after the last one used."""

    def __init__(self, job: Job, stream: Stream, may_restart: bool) -> None:
        self._job, self._stream, self._may_restart = job, stream, may_restart
        self._start = self._state = encode(stream.get_state())
        self._ahead: list[_Fetched | Exception] = []
        self._last: tuple[Any, PyTree] | None = None
        """The last batch, after the state that it was read from."""
        self._end: dict[str, Any] | None = None
        """The position to save, once `first_batches` has gone back."""
        self._is_reading = self._is_stopping = False

    def seek(self, step: int, extra: Mapping[str, Any], changes: Changes) -> None:
        restarts = changes.has_other_data and self._may_restart
        problem = "other data" if restarts else self._try_position(extra, changes)
        if problem and not self._may_restart:
            raise CheckpointError(
                f"The run that saved step {step} had {problem}. A position holds only for the stream that it was taken "
                "from, so going on would repeat or lose records. Resume as that run was started, or add "
                "--restart-stream to keep the weights and the state, and read the data from its beginning."
            )
        if problem:
            self._go_to(self._start)
            say("The stream starts again from its beginning.")

    def _try_position(self, extra: Mapping[str, Any], changes: Changes) -> str | None:
        """What the run that saved it had otherwise, if it does not hold."""
        states, count, index = extra.get("stream"), jax.process_count(), jax.process_index()
        if states is None:
            return "no stream"
        if len(states) != count:
            return f"a stream on each of {len(states)} hosts, and this one has {count}"
        problem = None
        with hosts.sharing_errors():
            try:
                self._go_to(states[index])
            except (ValueError, KeyError, TypeError) as error:
                problem = f"another stream, for this one refuses its saved position ({error})"
        has_changed = changes.has_other_data or changes.old_batch_size != self._job.task.batch_size
        if has_changed and not problem and not self._holds(extra.get(_NEXT, [None] * count)[index], changes):
            problem = "other data" if changes.has_other_data else f"a batch size of {changes.old_batch_size}"
        return next(filter(None, hosts.from_all(problem)), None)

    def _holds(self, saved: Any, changes: Changes) -> bool:
        """Whether the next record is the expected one. If the stream had ended, whether the last one is."""
        if not isinstance(saved, list):
            return saved is not None and saved == self._next_record()
        end, (before, digest) = self._state, saved
        self._go_to(before)
        is_same = self._next_record() == digest
        self._go_to(end)
        return is_same and changes.old_batch_size == self._job.task.batch_size

    def _go_to(self, state: Any) -> None:
        with workers.shielding(self._stream):
            self._stream.set_state(decode(state))
        self._state = state
        self._ahead.clear()

    def _next_record(self) -> str | None:
        fetched = self._peek(0)
        return _digest(fetched.rows) if isinstance(fetched, _Fetched) else None

    def on_signal(self) -> None:
        """One host needs no further batch to stop, so it does not wait long for one."""
        self._is_stopping = jax.process_count() == 1 and self._last is not None
        if self._is_stopping and self._is_reading:
            workers.start_alarm()

    def pass_over(self, count: int) -> None:
        for _ in range(count):
            self._state = self._take().state_after

    def next(self) -> PyTree:
        rows, after = self._take()
        self._last, self._state = (self._state, rows), after
        return self._job.placed(rows)

    def has_ended(self) -> bool:
        if jax.process_count() > 1:
            return False  # hosts could not agree on it without waiting for each other on every step
        fetched = self._peek(0)
        if isinstance(fetched, _Fetched):
            is_short = any(x.shape[:1] < (self._job.task.batch_size,) for x in jax.tree.leaves(fetched.rows))
            return is_short and isinstance(self._peek(1), StopIteration)  # the remainder is dropped
        return isinstance(fetched, StopIteration)

    def _take(self) -> _Fetched:
        fetched = self._peek(0)
        if isinstance(fetched, StopIteration):
            raise ConfigError(
                "The task's stream has ended. Make it longer, as with Grain's `repeat()`, or lower --steps."
            )
        if isinstance(fetched, Exception):
            raise fetched
        del self._ahead[0]
        return fetched

    def _peek(self, index: int) -> _Fetched | Exception:
        """An error waits for its turn, so that the step before it is still saved."""
        while len(self._ahead) <= index:
            try:
                self._ahead.append(self._fetch())
            except Exception as error:
                self._ahead.append(error)
        return self._ahead[index]

    def _fetch(self) -> _Fetched:
        self._is_reading = True
        try:
            if self._is_stopping:
                self.on_signal()
            with workers.shielding(self._stream):
                rows = jax.tree.map(np.array, next(self._stream))  # a copy, since it may fill the same buffers again
            return _Fetched(rows, encode(self._stream.get_state()))
        finally:
            self._is_reading = False
            if self._is_stopping:
                signal.alarm(0)

    def position(self) -> dict[str, Any]:
        if self._end:
            return self._end
        record = self._next_record() or (self._last and [self._last[0], _digest(self._last[1])])
        return {"stream": hosts.from_all(self._state), _NEXT: hosts.from_all(record)}

    def first_batches(self, count: int) -> Iterator[PyTree]:
        self._end, self._is_stopping = self.position(), False
        self._go_to(self._start)
        for _ in range(count):
            if not isinstance(self._peek(0), StopIteration):
                yield self.next()


def encode(state: object) -> Any:
    """A stream's state as JSON data. Unlike pickle, reading it back runs no code."""
    match state:
        case np.ndarray() | np.generic() if state.dtype.kind in "biuf":
            shape = list(state.shape) if isinstance(state, np.ndarray) else None
            return {"array": np.asarray(state).tolist(), "dtype": state.dtype.name, "shape": shape}
        case None | str() | int() | float():
            return state
        case bytes():
            return {"bytes": base64.b64encode(state).decode()}
        case list():
            return [encode(item) for item in state]
        case tuple() if type(state) is tuple:
            return {"tuple": [encode(item) for item in state]}
        case dict():
            return {"dict": [[encode(key), encode(value)] for key, value in state.items()]}
    raise ConfigError(
        f"The stream's state holds a {type(state).__name__}, which cannot be saved. "
        "Let `get_state` return numbers, text, bytes and NumPy arrays, in lists, tuples and dicts."
    )


def decode(data: Any) -> Any:
    match data:
        case list():
            return [decode(item) for item in data]
        case {"array": values, "dtype": dtype, "shape": shape}:
            return np.array(values, dtype)[()] if shape is None else np.array(values, dtype).reshape(shape)
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"tuple": items}:
            return tuple(decode(items))
        case {"dict": pairs}:
            return dict(decode(pairs))
    return data
