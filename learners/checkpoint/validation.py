"""Checks of what users pass to a Checkpointer, so that a mistake shows at once and not at the first prune."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from learners.checkpoint.storage.retention import has_direction
from learners.config.selector import read_regex
from learners.errors import CheckpointError, ConfigError


def count(name: str, value: Any, least: int) -> int | None:
    """An integer of Python, NumPy or JAX, or None."""
    if value is None:
        return None
    is_array = isinstance(value, np.ndarray | jax.Array) and value.ndim == 0 and np.issubdtype(value.dtype, np.integer)
    if isinstance(value, bool) or not (is_array or isinstance(value, numbers.Integral)):
        raise CheckpointError(f"`{name}` must be an integer or None; got {_shown(value)}.")
    if value < least:
        raise CheckpointError(f"`{name}` must be at least {least}, or None; got {value}.")
    return int(value)


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise CheckpointError(f"`{name}` must be a number of seconds; got {_shown(value)}.")
    if not 0 < value <= 10**6:  # JAX's barriers count milliseconds in 32 bits
        raise CheckpointError(f"`{name}` must be above 0 and at most 1,000,000 seconds; got {value}.")
    return value


def metric_name(name: str, value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and value not in ("", "min:", "max:")):
        raise CheckpointError(f"`{name}` must name a metric, as in 'eval/loss' or 'max:accuracy'; got {_shown(value)}.")
    if value is not None and not has_direction(value):
        raise CheckpointError(f"`{name}` must say which way is better. Write 'max:{value}' or 'min:{value}'.")
    return value


def metrics(given: Any) -> dict[str, float | None]:
    """As JSON data, which has no NaN."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise CheckpointError(f"`metrics` must map names to numbers; got {_shown(given)}.")
    result = {}
    for name, value in jax.device_get(dict(given)).items():
        is_number = isinstance(value, numbers.Real | np.generic | np.ndarray) and not isinstance(value, str)
        if not isinstance(name, str) or not is_number or np.ndim(value):
            raise CheckpointError(f"`metrics` must map names to single numbers, but {name!r} is {_shown(value)}.")
        result[name] = float(value) if math.isfinite(float(value)) else None
    return result


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray | jax.Array):
        return f"an array of {value.dtype}{list(value.shape)}"
    return repr(value) if isinstance(value, str | numbers.Number) else f"a {type(value).__name__}"


def regexes(name: str, given: str | Iterable[str]) -> list[str]:
    try:
        return list(map(read_regex, [given] if isinstance(given, str) else given))
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None
