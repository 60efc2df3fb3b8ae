"""Keeps several hosts in agreement.

`on_first` and `sharing_errors` are collectives: all hosts must call them, from their main threads. A `Notice` goes
through JAX's coordinator instead, so any thread can use it, and process 0 waits for nobody.
"""

import collections
import contextlib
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
_PATIENCE_SECONDS = 20

_collectives = 0
_notices: collections.Counter[str] = collections.Counter()
"""By topic, since the last collective."""


class Notice:
    """A result of process 0 for the others. The nth on a topic since the last collective is the same on all hosts."""

    def __init__(self, topic: str) -> None:
        _notices[topic] += 1
        self._key = f"learners/{_collectives}/{_notices[topic]}/{topic}"

    def post(self, function: Callable[[], T]) -> T:
        """On process 0: runs a function, and posts its error, or its result, which must be JSON data."""
        try:
            result = function()
        except Exception as error:
            self._set({"error": str(error)})
            raise
        self._set({"result": result})
        return result

    def _set(self, outcome: dict[str, Any]) -> None:
        if jax.process_count() > 1:
            ocp.multihost.get_jax_distributed_client().key_value_set(self._key, json.dumps(outcome))

    def read(self, seconds: float) -> Any:
        try:
            text = ocp.multihost.get_jax_distributed_client().blocking_key_value_get(self._key, int(1000 * seconds))
        except jax.errors.JaxRuntimeError as error:
            raise TimeoutError from error
        outcome = json.loads(text)
        if "error" in outcome:
            raise CheckpointError(outcome["error"])
        return outcome["result"]


def as_first_sees_it(topic: str, function: Callable[[], T]) -> T:
    """Process 0's result, if it asks too. One host may also ask alone, as for a line of its log."""
    notice = Notice(topic)
    if jax.process_index() == 0:
        return notice.post(function)
    try:
        result: T = notice.read(_PATIENCE_SECONDS)
    except TimeoutError:
        return function()
    return result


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
    global _collectives
    _collectives += 1
    _notices.clear()
    failure: Exception | None = None
    try:
        yield
    except Exception as error:
        failure = error
    ranks = multihost_utils.process_allgather(np.int32(_rank(failure)))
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
    length = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(_padded(data, length))]


def _padded(data: bytes, length: int) -> np.ndarray:
    return np.frombuffer(data.ljust(2 ** max(length.bit_length(), 10)), np.uint8)  # each size is compiled


def _rank(failure: Exception | None) -> int:
    if failure is None:
        return -1
    return _RANKED.index(type(failure) if type(failure) in _RANKED else CheckpointError)


def _broadcast(value: Any, source: int) -> Any:
    is_source = jax.process_index() == source
    data = json.dumps(value).encode() if is_source else b""
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(data)), is_source))
    shared = multihost_utils.broadcast_one_to_all(_padded(data, length), is_source)
    return json.loads(np.asarray(shared, np.uint8).tobytes())
