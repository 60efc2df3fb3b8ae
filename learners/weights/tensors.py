"""Stored arrays, whatever holds them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from learners.checkpoint.manifest import Layers
from learners.checkpoint.stored import Renames, new_paths
from learners.config import patterns, values
from learners.config.calls import to_plain
from learners.config.load import load_config
from learners.config.schema import Config, Stack
from learners.errors import CheckpointError, ConfigError, listing
from learners.plan import Shape

Index = tuple[slice, ...]
Reader = Callable[[Index], np.ndarray]
Rename = Renames | Callable[[str], str | None]
Transform = Callable[[str, np.ndarray], np.ndarray]
Stacks = Sequence[Stack | Mapping[str, object]]


class Tensor(NamedTuple):
    collection: str | None
    """None if the source does not say."""
    path: str
    shape: Shape
    dtype: np.dtype
    open: Callable[[], Reader]
    """All hosts call this together. Each then reads the parts that it needs."""
    layers: Layers | None = None
    """Set if the source knows it for a stack."""

    def read(self) -> np.ndarray:
        return self.open()((slice(None),) * len(self.shape))


def reader_of(array: np.ndarray) -> Reader:
    return lambda index: np.asarray(array[index])


def new_names(paths: set[str], rename: Rename | None) -> dict[str, str | None]:
    """For each path. None leaves it out."""
    if callable(rename):
        return {path: rename(path) for path in paths}
    if not isinstance(rename, Mapping | None):
        raise TypeError(f"`rename` must map regexes to new paths, or be a function; got a {type(rename).__name__}.")
    return {path: path for path in paths} | new_paths(paths, rename or {})


def regexes(name: str, given: str | Iterable[str]) -> list[str]:
    try:
        return list(map(values.regex, [given] if isinstance(given, str) else given))
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None


class Transpose(NamedTuple):
    """The command line's `transform`: regexes for the matrices to transpose."""

    regexes: Sequence[str]


def as_function(given: Transform | Transpose | None, paths: Collection[str]) -> Transform | None:
    """A regex that matches none of the paths is refused, since no shape would show that on a square matrix."""
    if not isinstance(given, Transpose):
        return given
    chosen: set[str] = set()
    for regex in regexes("--transpose", given.regexes):
        matched = {path for path in paths if patterns.fullmatch(regex, path)}
        if not matched:
            raise ConfigError(f"--transpose: '{regex}' matches none of the model's paths: {listing(sorted(paths))}.")
        chosen |= matched

    def transform(path: str, array: np.ndarray) -> np.ndarray:
        if path in chosen and array.ndim < 2:
            raise ConfigError(f"--transpose: {path} has the shape {list(array.shape)}. Match only matrices.")
        return array.mT if path in chosen else array

    return transform


def cast(array: np.ndarray, dtype: np.dtype, path: str) -> np.ndarray:
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
        is_floating = jnp.issubdtype(dtype, jnp.inexact)
        lost = (np.isfinite(array) & ~np.isfinite(result)) if is_floating else result != array
    if lost.any():
        raise CheckpointError(f"{path} holds values beyond the range of {dtype}. Choose a wider type.")
    return result


def frozen_config(stacks: Stacks | None) -> Config:
    """A config that does nothing but name stacks."""
    return load_config({"stacks": to_plain(stacks or []), "rules": [{"update": "none"}]})
