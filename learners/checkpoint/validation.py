"""Checks the arguments of a Checkpointer, so that a mistake shows at once and not when the first step is removed.

Each function returns the checked value. `name` is the argument's name, for the error.
"""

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
    """Checks that a value is None, or an integer of Python, NumPy or JAX that is at least `least`."""
    if value is None:
        return None
    if not _is_integer(value):
        raise CheckpointError(f"`{name}` must be an integer or None; got {_shown(value)}.")
    if value < least:
        raise CheckpointError(f"`{name}` must be at least {least}, or None; got {value}.")
    return int(value)


def _is_integer(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim == 0 and np.issubdtype(value.dtype, np.integer)
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def seconds(name: str, value: Any) -> float:
    """Checks that a value is a number of seconds that can serve as a timeout."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise CheckpointError(f"`{name}` must be a number of seconds; got {_shown(value)}.")
    if not 0 < value <= 10**6:  # JAX's barriers count milliseconds in 32 bits
        raise CheckpointError(f"`{name}` must be above 0 and at most 1,000,000 seconds; got {value}.")
    return value


def metric_name(name: str, value: Any) -> str | None:
    """Checks that a value is None, or names a metric and says whether more or less of it is better."""
    if value is None:
        return None
    if not isinstance(value, str) or value in ("", "min:", "max:"):
        raise CheckpointError(f"`{name}` must name a metric, as in 'eval/loss' or 'max:accuracy'; got {_shown(value)}.")
    if not has_direction(value):
        raise CheckpointError(f"`{name}` must say which way is better. Write 'max:{value}' or 'min:{value}'.")
    return value


def metrics(given: Any) -> dict[str, float | None]:
    """Checks that metrics are single numbers. One that is not finite becomes None, since JSON has no NaN."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise CheckpointError(f"`metrics` must map names to numbers; got {_shown(given)}.")
    scores = {}
    for name, value in jax.device_get(dict(given)).items():
        is_number = isinstance(value, numbers.Real | np.generic | np.ndarray) and not isinstance(value, str)
        if not isinstance(name, str) or not is_number or np.ndim(value) > 0:
            raise CheckpointError(f"`metrics` must map names to single numbers, but {name!r} is {_shown(value)}.")
        score = float(value)
        scores[name] = score if math.isfinite(score) else None
    return scores


def regexes(name: str, given: str | Iterable[str]) -> list[str]:
    """Checks one regex or several, and returns them as a list."""
    patterns = [given] if isinstance(given, str) else given
    try:
        return [read_regex(pattern) for pattern in patterns]
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None


def _shown(value: Any) -> str:
    """Returns a short description of a value, for an error."""
    if isinstance(value, np.ndarray | jax.Array):
        return f"an array of {value.dtype}{list(value.shape)}"
    if isinstance(value, str | numbers.Number):
        return repr(value)
    return f"a {type(value).__name__}"
