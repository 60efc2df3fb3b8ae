"""Where the loop's batches come from: a function of the step, or a stream. Either has a position that is saved."""

import abc
import base64
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from learners.checkpoint.storage import hosts
from learners.cli.sources import say
from learners.errors import CheckpointError, ConfigError
from learners.jobs.job import Job, Stream
from learners.plan import PyTree


class Feed(abc.ABC):
    @abc.abstractmethod
    def seek(self, step: int, extra: Mapping[str, Any]) -> None:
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

    def has_ended(self) -> bool:
        return False


def feed_for(job: Job, restart_stream: bool) -> Feed:
    return _Steps(job) if job.task.stream is None else _Streamed(job, job.task.stream, restart_stream)


class _Steps(Feed):
    def __init__(self, job: Job) -> None:
        self._job, self._step, self._passed_over = job, 0, 0

    def seek(self, step: int, extra: Mapping[str, Any]) -> None:
        self._step, self._passed_over = step, extra.get("batches passed over", 0)

    def pass_over(self, count: int) -> None:
        self._passed_over += count

    def next(self) -> PyTree:
        self._step += 1
        return self._job.batch(self._step - 1 + self._passed_over)

    def position(self) -> dict[str, Any]:
        return {"batches passed over": self._passed_over} if self._passed_over else {}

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

    def seek(self, step: int, extra: Mapping[str, Any]) -> None:
        states, count = extra.get("stream"), jax.process_count()
        if states is not None and len(states) == count:
            self._state = states[jax.process_index()]
            with hosts.sharing_errors():
                self._set(self._state)
        elif self._may_restart:
            say("The stream starts again from its beginning.")
        else:
            had = (
                "no stream" if states is None else f"a stream on each of {len(states)} hosts, and this one has {count}"
            )
            raise CheckpointError(
                f"The run that saved step {step} had {had}. A position holds only for the stream that it was taken "
                "from, so going on would repeat or lose records. Resume on as many hosts with the same task, or add "
                "--restart-stream to keep the weights and the state, and read the data from its beginning."
            )

    def _set(self, state: Any) -> None:
        try:
            self._stream.set_state(decode(state))
        except (ValueError, KeyError, TypeError) as error:
            raise CheckpointError(
                f"The task's stream refuses its saved position: {error}. Build it as the run that saved it did."
            ) from error

    def pass_over(self, count: int) -> None:
        for _ in range(count):
            self._state = self._take().state_after

    def next(self) -> PyTree:
        rows, self._state = self._take()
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
                rows = jax.tree.map(np.array, next(self._stream))  # a copy, since it may fill the same buffers again
                self._ahead.append(_Fetched(rows, encode(self._stream.get_state())))
            except Exception as error:
                self._ahead.append(error)
        return self._ahead[index]

    def position(self) -> dict[str, Any]:
        return {"stream": hosts.from_all(self._state)}

    def first_batches(self, count: int) -> Iterator[PyTree]:
        self._set(self._start)
        self._ahead.clear()
        for _ in range(count):
            if not isinstance(self._peek(0), StopIteration):
                yield self._job.placed(self._take().rows)  # the position to save stays where training left it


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
