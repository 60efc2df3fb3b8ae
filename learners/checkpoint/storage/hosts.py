"""Keeps several hosts in agreement. All of them must make the same calls, from their main threads."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from learners.checkpoint.faults import Damaged, Unreachable
from learners.errors import CheckpointError

T = TypeVar("T")

_RANKED: tuple[type[Exception], ...] = (Damaged, Unreachable, CheckpointError)
"""All hosts raise the last of these that fits any host's error, so that all go on in the same way."""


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
    ranks = multihost_utils.process_allgather(np.int32(_rank(failure)))
    if ranks.max() >= 0:
        source = int(ranks.argmax())
        message = _broadcast(str(failure), source)
        if failure is not None and source == jax.process_index():
            raise failure
        raise _RANKED[ranks.max()](message)


def _rank(failure: Exception | None) -> int:
    if failure is None:
        return -1
    return _RANKED.index(type(failure) if type(failure) in _RANKED else CheckpointError)


def _broadcast(value: Any, source: int) -> Any:
    is_source = jax.process_index() == source
    data = json.dumps(value).encode() if is_source else b""
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(data)), is_source))
    padded = np.frombuffer(data.ljust(2 ** max(length.bit_length(), 10)), np.uint8)  # each size is compiled
    return json.loads(np.asarray(multihost_utils.broadcast_one_to_all(padded, is_source), np.uint8).tobytes())
