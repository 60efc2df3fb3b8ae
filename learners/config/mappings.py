"""Turns a config that a program holds, as dicts or in Hydra's or ml_collections' classes, into plain data."""

import enum
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from omegaconf import OmegaConf

from learners.config import files, references
from learners.config.values import Location, dotted
from learners.errors import ConfigError


def is_mapping(value: object) -> bool:
    return isinstance(value, Mapping) or _is_from_ml_collections(value, "ConfigDict")


def plain(config: Any, name: str) -> dict[Any, Any]:
    """A deep copy made of dicts, lists and scalars. `name` is the config's, for messages."""

    def convert(value: Any, place: Location) -> Any:
        if len(place) > files.MAX_DEPTH:
            raise ConfigError(f"{name}: {files.TOO_DEEP}")
        if OmegaConf.is_config(value):
            value = references.children(value, config, name, place)
        if _is_from_ml_collections(value, "FieldReference"):
            return convert(value.get(), place)
        if is_mapping(value):
            return {key: convert(item, (*place, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [convert(item, (*place, index)) for index, item in enumerate(value)]
        return _scalar(value, name, place)

    data: dict[Any, Any] = convert(config, ())
    return data


def _is_from_ml_collections(value: object, class_name: str) -> bool:
    """It is no dependency of ours. A program that holds one of its objects has imported it."""
    return isinstance(value, getattr(sys.modules.get("ml_collections"), class_name, ()))


def _scalar(value: Any, name: str, place: Location) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise ConfigError(
            f"{name}: {dotted(place)}: a config cannot hold a traced number. Declare it under `inputs`, write "
            "{input: NAME} here, and pass `inputs={NAME: value}` to `step` or `update`."
        )
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0:
        return value.item()
    if isinstance(value, np.dtype | type) and "dtype" in str(place[-1]):
        return np.dtype(value).name
    if isinstance(value, enum.Enum) and not isinstance(value, int | float):  # as in Hydra's structured configs
        return value.value if isinstance(value.value, str) else value.name
    if value is None or isinstance(value, str | int | float):
        return value
    fix = "Name an optimizer or a schedule as {name: ...}; add your own with `learners.register`."
    if str(place[-1]).endswith("mask"):
        fix = "A mask is a selector, such as {exclude: '.*/(bias|scale)'}."
    raise ConfigError(f"{name}: {dotted(place)}: a config holds plain data, not a {type(value).__name__}. {fix}")
