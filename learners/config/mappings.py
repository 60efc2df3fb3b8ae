"""Turns a config that a program holds, as dicts or in Hydra's or ml_collections' classes, into plain data."""

import enum
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import regex
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from learners.config import arithmetic, files, interpolation
from learners.config.values import Location, dotted
from learners.errors import ConfigError

_REFERENCE = regex.compile(r"(?<!\\)\$(\{(?:[^{}]++|(?1))*\})")  # with any others inside it
_FIRST_KEY = regex.compile(r"\$\{\s*([\w-]+)(?:\.[\w-]+|\[\d+\])*\s*\}")


def is_mapping(value: object) -> bool:
    return isinstance(value, Mapping) or _is_from_ml_collections(value, "ConfigDict")


def plain(config: Any, name: str) -> dict[Any, Any]:
    """A deep copy made of dicts, lists and scalars. `name` is the config's, for messages."""

    def convert(value: Any, place: Location) -> Any:
        if len(place) > files.MAX_DEPTH:
            raise ConfigError(f"{name}: {files.TOO_DEEP}")
        if OmegaConf.is_config(value):
            try:
                value = _children(value, config)
            except OmegaConfBaseException as error:
                raise ConfigError(f"{name}: {files.describe_omegaconf(error)}") from None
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


def _children(node: Any, config: Any) -> dict[Any, Any] | list[Any]:
    """One level of an OmegaConf node. References to the program's other settings are resolved.

    References within the config stay, so that overrides reach them and a file can move into Hydra unchanged.
    """

    def child(key: Any, written: Any) -> Any:
        references = [match[0] for match in _REFERENCE.finditer(written)] if isinstance(written, str) else []
        outside = [reference for reference in references if not _leads_into(config, node, reference)]
        if references and not outside:
            return written
        if outside and outside != [written]:
            return _with_values(written, {reference: _resolve(reference, node) for reference in outside})
        return written if isinstance(written, str) and not references else node[key]

    unresolved: Any = OmegaConf.to_container(node, resolve=False)
    if isinstance(node, DictConfig):
        return {key: child(key, written) for key, written in unresolved.items()}
    return [child(index, written) for index, written in enumerate(unresolved)]


def _leads_into(config: Any, node: Any, reference: str) -> bool:
    """Whether it starts at a key of the config, for which the program's root has nothing else."""
    match = _FIRST_KEY.fullmatch(reference)
    if match is None or (match[1] != "vars" and match[1] not in config):
        return False
    try:
        at_root = _resolve(f"${{{match[1]}}}", node)
    except OmegaConfBaseException:
        return True
    if match[1] not in config:
        return False
    if match[1] == "vars" and at_root is not config["vars"]:
        warnings.warn(
            f"{reference} is read from the `vars` at the root of your config, not from the optimizer's. Rename one.",
            stacklevel=1,
        )
    return at_root is config[match[1]]


def _resolve(reference: str, node: Any) -> Any:
    """Its value for a child of this node."""
    # It is evaluated one level further down, so a relative reference has to climb one more.
    return OmegaConf.create({"value": reference.replace("${.", "${..")}, parent=node).value


def _with_values(text: str, values: Mapping[str, Any]) -> str:
    """A value in a formula gets parentheses, since it may be a formula itself, or a negative number."""
    is_formula = arithmetic.is_sum(_REFERENCE.sub("1", text))

    def replace(match: regex.Match[str]) -> str:
        if match[0] not in values:
            return match[0]
        value = interpolation.escaped(str(values[match[0]]))
        return f"({value})" if is_formula else str(value)

    return _REFERENCE.sub(replace, text)
