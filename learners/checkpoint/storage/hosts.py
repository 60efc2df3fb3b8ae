"""Keeps several hosts in agreement about results and errors.

`on_process_0`, `sharing_errors` and `gather_json` are collectives: all hosts must call them, from their main threads.
A `Notice` goes through JAX's coordinator instead, so any thread can use it, and process 0 waits for nobody.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from learners.errors import CheckpointError, Damaged, Unreachable

T = TypeVar("T")

_ERRORS_BY_RANK: tuple[type[Exception], ...] = (Damaged, Unreachable, CheckpointError)
"""All hosts raise the last of these that fits any host's error, so that all go on in the same way."""
_NO_ERROR = -1
"""The rank that a host reports if it has not failed."""

_notice_numbers = itertools.count()


class Notice:
    """A message in which process 0 tells the other hosts whether its work failed. All hosts create it together."""

    def __init__(self) -> None:
        number = on_process_0(lambda: next(_notice_numbers))
        self._key = f"learners/{number}"

    def post(self, function: Callable[[], T]) -> T:
        """Runs a function, and posts whether it failed. Only process 0 calls this."""
        try:
            result = function()
        except Exception as error:
            self._send(str(error))
            raise
        self._send(None)
        return result

    def _send(self, error_message: str | None) -> None:
        if jax.process_count() > 1:
            client = ocp.multihost.get_jax_distributed_client()
            client.key_value_set(self._key, json.dumps(error_message))

    def wait(self, seconds: float) -> None:
        """Waits for process 0 to post, and raises if its work failed or the time runs out."""
        try:
            client = ocp.multihost.get_jax_distributed_client()
            text = client.blocking_key_value_get(self._key, int(1000 * seconds))
        except jax.errors.JaxRuntimeError as error:
            raise TimeoutError from error
        error_message = json.loads(text)
        if error_message is not None:
            raise CheckpointError(error_message)


def on_process_0(function: Callable[[], T]) -> T:
    """Runs a function on process 0, and gives all hosts its error, or its result, which must be JSON data."""
    if jax.process_count() == 1:
        return function()
    with sharing_errors():
        result = function() if jax.process_index() == 0 else None
    shared_result: T = _broadcast(result, source=0)
    return shared_result


@contextlib.contextmanager
def sharing_errors() -> Iterator[None]:
    """Makes a block fail on all hosts if it fails on one, so that no host is left waiting for the others."""
    if jax.process_count() == 1:
        yield
        return
    failure: Exception | None = None
    try:
        yield
    except Exception as error:
        failure = error

    ranks = _all_gather(np.int32(_rank(failure)))
    highest_rank = int(ranks.max())
    if highest_rank == _NO_ERROR:
        return
    source = int(ranks.argmax())
    message = _broadcast(str(failure), source)
    if failure is not None and source == jax.process_index():
        raise failure
    raise _ERRORS_BY_RANK[highest_rank](message)


def gather_json(value: Any) -> list[Any]:
    """Returns every host's value, which must be JSON data."""
    data = json.dumps(value).encode()
    if jax.process_count() == 1:
        return [json.loads(data)]
    lengths = _all_gather(np.int32(len(data)))
    rows = _all_gather(_padded(data, int(lengths.max())))
    return [json.loads(row.tobytes()) for row in rows]


def _all_gather(value: np.ndarray | np.generic) -> np.ndarray:
    with jax.core.eval_context():  # weights may be loaded while a task's `init` is traced
        return np.asarray(multihost_utils.process_allgather(value))


def _padded(data: bytes, length: int) -> np.ndarray:
    """Pads JSON text with spaces to a power of two above `length`, since a collective is compiled for each size."""
    padded_length = 2 ** max(length.bit_length(), 10)
    return np.frombuffer(data.ljust(padded_length), np.uint8)


def _rank(failure: Exception | None) -> int:
    if failure is None:
        return _NO_ERROR
    error_type = type(failure) if type(failure) in _ERRORS_BY_RANK else CheckpointError
    return _ERRORS_BY_RANK.index(error_type)


def _broadcast(value: Any, source: int) -> Any:
    """Returns, on all hosts, the JSON data that the process `source` has passed."""
    is_source = jax.process_index() == source
    data = json.dumps(value).encode() if is_source else b""
    with jax.core.eval_context():
        length = int(multihost_utils.broadcast_one_to_all(np.int32(len(data)), is_source))
        received = multihost_utils.broadcast_one_to_all(_padded(data, length), is_source)
    return json.loads(np.asarray(received, np.uint8).tobytes())
