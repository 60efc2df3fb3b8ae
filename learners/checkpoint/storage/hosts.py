"""Keeps several hosts in agreement.

`on_first` and `sharing_errors` are collectives: all hosts must call them, from their main threads. A `Notice` goes
through JAX's coordinator instead, so any thread can use it, and process 0 waits for nobody.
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

_RANKED: tuple[type[Exception], ...] = (Damaged, Unreachable, CheckpointError)
"""All hosts raise the last of these that fits any host's error, so that all go on in the same way."""

_notices = itertools.count()


class Notice:
    """The outcome of process 0's work, for the others. All hosts make it together."""

    def __init__(self) -> None:
        self._key = f"learners/{on_first(lambda: next(_notices))}"

    def post(self, function: Callable[[], T]) -> T:
        """On process 0: runs a function, and posts whether it failed."""
        try:
            result = function()
        except Exception as error:
            self._set(str(error))
            raise
        self._set(None)
        return result

    def _set(self, error: str | None) -> None:
        if jax.process_count() > 1:
            ocp.multihost.get_jax_distributed_client().key_value_set(self._key, json.dumps(error))

    def wait(self, seconds: float) -> None:
        try:
            text = ocp.multihost.get_jax_distributed_client().blocking_key_value_get(self._key, int(1000 * seconds))
        except jax.errors.JaxRuntimeError as error:
            raise TimeoutError from error
        if json.loads(text) is not None:
            raise CheckpointError(json.loads(text))


def on_first(function: Callable[[], T]) -> T:
    """Runs a function on process 0, and gives all hosts its error, or its result, which must be JSON data."""
    if jax.process_count() == 1:
        return function()
    with sharing_errors():
        result = function() if jax.process_index() == 0 else None
    shared: T = _broadcast(result, source=0)
    return shared


@contextlib.contextmanager
def sharing_errors() -> Iterator[None]:
    """If the block fails on one host it fails on all, so that none is left waiting for the others."""
    if jax.process_count() == 1:
        yield
        return
    failure: Exception | None = None
    try:
        yield
    except Exception as error:
        failure = error
    ranks = _gathered(np.int32(_rank(failure)))
    if ranks.max() >= 0:
        source = int(ranks.argmax())
        message = _broadcast(str(failure), source)
        if failure is not None and source == jax.process_index():
            raise failure
        raise _RANKED[ranks.max()](message)


def from_all(value: Any) -> list[Any]:
    """Each host's value, which must be JSON data. A collective."""
    data = json.dumps(value).encode()
    if jax.process_count() == 1:
        return [json.loads(data)]
    length = int(_gathered(np.int32(len(data))).max())
    return [json.loads(row.tobytes()) for row in _gathered(_padded(data, length))]


def _gathered(value: np.ndarray | np.generic) -> np.ndarray:
    with jax.core.eval_context():  # weights may be loaded while a task's `init` is traced
        return np.asarray(multihost_utils.process_allgather(value))


def _padded(data: bytes, length: int) -> np.ndarray:
    return np.frombuffer(data.ljust(2 ** max(length.bit_length(), 10)), np.uint8)  # each size is compiled


def _rank(failure: Exception | None) -> int:
    if failure is None:
        return -1
    return _RANKED.index(type(failure) if type(failure) in _RANKED else CheckpointError)


def _broadcast(value: Any, source: int) -> Any:
    is_source = jax.process_index() == source
    data = json.dumps(value).encode() if is_source else b""
    with jax.core.eval_context():
        length = int(multihost_utils.broadcast_one_to_all(np.int32(len(data)), is_source))
        shared = multihost_utils.broadcast_one_to_all(_padded(data, length), is_source)
    return json.loads(np.asarray(shared, np.uint8).tobytes())
