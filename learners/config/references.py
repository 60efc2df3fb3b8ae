"""From a mapping as a program holds it, also in Hydra's or ml_collections' classes, to plain data without `${...}`.

Hydra resolves the references that lead to a program's other settings. Those within the config stay as text until
`interpolate`. So overrides reach them, and a file can move into Hydra unchanged.
"""

import copy
import enum
import functools
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import regex
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException

from learners.config import files, values
from learners.config.values import Location, dotted
from learners.errors import ConfigError


def is_mapping(value: object) -> bool:
    return isinstance(value, Mapping) or _is_from_ml_collections(value, "ConfigDict")


def plain(config: Any, name: str) -> dict[Any, Any]:
    """A deep copy made of dicts, lists and scalars. `name` is the config's, for messages."""
    size = 0

    def convert(value: Any, place: Location) -> Any:
        nonlocal size
        size += files.weight(value)
        if size > files.MAX_NODES + 1:
            raise ConfigError(f"{name}: {files.TOO_MANY}")
        if len(place) > files.MAX_DEPTH:
            raise ConfigError(f"{name}: {files.TOO_DEEP}")
        if OmegaConf.is_config(value):
            value = children(value, config, name, place)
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


_OUTERMOST = regex.compile(r"(?<!\\)\$(\{(?:[^{}]++|(?1))*\})")
_PLAIN = re.compile(r"\$\{\s*(?P<path>(?P<first>[\w-]+)(\.[\w-]+|\[\d+\])*)\s*\}")
_NEGATIVE_BASE = re.compile(r"(^|[ (])-[^ ()]+ \*\*")


def children(node: Any, config: Any, name: str, place: Location) -> dict[Any, Any] | list[Any]:
    """One level of an OmegaConf node, which lies at this place in the config."""

    def child(key: Any, written: Any) -> Any:
        try:
            if not isinstance(written, str):
                return node[key]
            value = node[key] if key == "extends" else _resolved(node, key, written, config)
            _check_formula(written, value)
            return value
        except OmegaConfBaseException as error:
            raise ConfigError(f"{name}: {describe(error)}") from None
        except ValueError as error:
            raise ConfigError(f"{name}: {dotted((*place, key))}: {error}") from None

    unresolved: Any = OmegaConf.to_container(node, resolve=False)
    if isinstance(node, DictConfig):
        return {key: child(key, written) for key, written in unresolved.items()}
    return [child(index, written) for index, written in enumerate(unresolved)]


def _resolved(node: Any, key: Any, written: str, config: Any) -> Any:
    def escape_if_ours(found: regex.Match[str]) -> str:
        return f"\\{found[0]}" if _stays_within(found[0], config, node) else found[0]

    escaped = _OUTERMOST.sub(escape_if_ours, written)
    if escaped != written:
        if not _OUTERMOST.search(escaped):
            return written
        node = copy.deepcopy(node)  # the copy has the same parent
        OmegaConf.set_readonly(node, False)
        node[key] = escaped
    return node[key]


def _stays_within(reference: str, config: Any, node: Any) -> bool:
    match = _PLAIN.fullmatch(reference)
    if match is None or match["first"] not in ("vars", *config):
        return False
    if _is_root(config):
        return True
    try:
        at_root = OmegaConf.create({"value": reference}, parent=node).value
    except InterpolationKeyError:
        return True
    if match["first"] == "vars" and OmegaConf.is_config(config):
        own = OmegaConf.select(config, match["path"], throw_on_resolution_failure=False)
        if own not in (None, at_root):
            raise ValueError(f"{reference} is in the `vars` at the root of your config, and in these. Rename one.")
    return False


def _is_root(config: Any) -> bool:
    """A relative reference can climb out of any other node."""
    try:
        return OmegaConf.is_config(config) and OmegaConf.select(config, "..") is None
    except OmegaConfBaseException:
        return True


def _check_formula(written: str, value: object) -> None:
    """OmegaConf splices text, so `1 / ${ratio}` may have become `1 / 8 / 2`."""
    if not isinstance(value, str) or not values.is_formula(_OUTERMOST.sub("1", value)):
        return
    has_more_operators = values.count_operators(value) > values.count_operators(written)
    if has_more_operators or len(_NEGATIVE_BASE.findall(value)) > len(_NEGATIVE_BASE.findall(written)):
        raise ValueError(
            f"Hydra has made '{value}' of '{written}', which may lack parentheses. Put what it refers to into this "
            "config's `vars`, and write ${vars.NAME}."
        )


_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{([^}]*)")
_ABSOLUTE_KEY = re.compile(r"[\w-]+(\.[\w-]+|\[\d+\])*")


def interpolate(raw: dict[Any, Any], name: str) -> dict[Any, Any]:
    try:
        if _expanded_size(raw, name) > files.MAX_NODES:
            raise ConfigError(
                f"{name}: it holds, or its interpolations expand to, over {files.MAX_NODES:,} values, or as much text."
            )
        resolved = OmegaConf.to_container(
            OmegaConf.create(_each_text(_bracketed, raw)), resolve=True, throw_on_missing=True
        )
    except OmegaConfBaseException as error:
        raise ConfigError(f"{name}: {describe(error)}") from None
    except RecursionError:
        raise ConfigError(f"{name}: its interpolations refer to each other in a circle.") from None
    assert isinstance(resolved, dict)
    return resolved


def describe(error: OmegaConfBaseException) -> str:
    message = str(error).splitlines()[0].rstrip(".")
    return f"{error.full_key}: {message}." if error.full_key else f"{message}."


def escaped(plain: Any) -> Any:
    """Keeps a literal `${` from being read back as an interpolation."""
    return _each_text(lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text), plain)


def _each_text(function: Callable[[str], str], node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _each_text(function, item) for key, item in node.items()}
    if isinstance(node, list):
        return [_each_text(function, item) for item in node]
    return function(node) if isinstance(node, str) else node


def _bracketed(text: str) -> str:
    """Puts each operand of a formula that is a reference into parentheses, since it may stand for another formula."""

    def bracket(reference: regex.Match[str]) -> str:
        before, after = text[: reference.start()].rstrip(), text[reference.end() :]
        is_a_piece = re.fullmatch(r"[\w.}]", before[-1:]) or re.match(r"[\w.$]", after)  # a unit, or a mantissa
        return reference[0] if is_a_piece else f"({reference[0]})"

    return _OUTERMOST.sub(bracket, text) if values.is_formula(_OUTERMOST.sub("1", text)) else text


def _expanded_size(raw: dict[Any, Any], name: str) -> int:
    def size(node: Any) -> int:
        if isinstance(node, dict | list):
            return files.weight(node) + sum(map(size, node.values() if isinstance(node, dict) else node))
        return files.weight(node) + sum(map(referenced, _REFERENCE.findall(node))) if isinstance(node, str) else 1

    @functools.cache
    def referenced(key: str) -> int:
        if key.startswith("oc.env:") and "${" not in key:
            return files.weight(os.environ.get(key.removeprefix("oc.env:").partition(",")[0].strip(), key))
        if not _ABSOLUTE_KEY.fullmatch(key.strip()):
            raise ConfigError(f"{name}: cannot resolve '${{{key}}}'. Write ${{vars.name}} or ${{oc.env:NAME}}.")
        node: Any = raw
        for part in re.findall(r"[\w-]+", key):
            if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
                node = node[int(part)]
            elif isinstance(node, dict):
                node = node.get(part)
        return size(node)

    return size(raw)
