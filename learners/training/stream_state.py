"""Converts a stream's state to JSON data and back. Unlike with pickle, reading it back runs no code."""

import base64
from typing import Any

import numpy as np

from learners.errors import ConfigError


def encode(state: object) -> Any:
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
