"""Copies a config that a program holds, also in Hydra's or ml_collections' classes, into plain data.

Under Hydra, the config is one part of a program's larger settings. Hydra resolves the references that lead out to those
other settings. References within the config stay as text until `references.interpolate`. That way overrides reach
them, and a file can move into Hydra unchanged.
"""

import copy
import enum
import re
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import regex
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException

from learners.config import files, formulas
from learners.config.references import OUTERMOST_REFERENCE, describe_error, is_formula_with_references
from learners.config.values import Location, dotted
from learners.errors import ConfigError

# A reference that is just a key, such as `${vars.rates[0]}`.
_SIMPLE_REFERENCE = re.compile(r"\$\{\s*(?P<path>(?P<first>[\w-]+)(\.[\w-]+|\[\d+\])*)\s*\}")
# A power such as `-2 ** 2`, which means `-(2 ** 2)`.
_NEGATIVE_BASE = re.compile(r"(^|[ (])-[^ ()]+ \*\*")


def is_mapping(value: object) -> bool:
    return isinstance(value, Mapping) or _is_from_ml_collections(value, "ConfigDict")


def _is_from_ml_collections(value: object, class_name: str) -> bool:
    # ml_collections is not a dependency. A program that holds one of its objects has already imported it.
    module = sys.modules.get("ml_collections")
    return isinstance(value, getattr(module, class_name, ()))


def plain_copy(config: Any, name: str) -> dict[Any, Any]:
    """Returns a deep copy made of dicts, lists and scalars. `name` is the config's name, for messages."""
    size = 0

    def convert(value: Any, place: Location) -> Any:
        nonlocal size
        size += files.node_count(value)
        if size > files.MAX_NODES + 1:
            raise ConfigError(f"{name}: {files.TOO_MANY}")
        if len(place) > files.MAX_DEPTH:
            raise ConfigError(f"{name}: {files.TOO_DEEP}")
        if OmegaConf.is_config(value):
            value = _omegaconf_children(value, config, name, place)
        if _is_from_ml_collections(value, "FieldReference"):
            return convert(value.get(), place)
        if is_mapping(value):
            return {key: convert(item, (*place, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [convert(item, (*place, index)) for index, item in enumerate(value)]
        return _plain_scalar(value, name, place)

    data: dict[Any, Any] = convert(config, ())
    return data


def _plain_scalar(value: Any, name: str, place: Location) -> Any:
    """Returns a single value as None, text or a Python number, or refuses it."""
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
    if str(place[-1]).endswith("mask"):
        fix = "A mask is a selector, such as {exclude: '.*/(bias|scale)'}."
    else:
        fix = "Name an optimizer or a schedule as {name: ...}; add your own with `learners.register`."
    raise ConfigError(f"{name}: {dotted(place)}: a config holds plain data, not a {type(value).__name__}. {fix}")


def _omegaconf_children(node: Any, config: Any, name: str, place: Location) -> dict[Any, Any] | list[Any]:
    """Returns the children of the OmegaConf node at this place, with the references that leave `config` resolved."""

    def read_child(key: Any, written: Any) -> Any:
        try:
            if not isinstance(written, str):
                return node[key]
            # `extends` is needed before `interpolate` runs, so all its references are resolved now.
            value = node[key] if key == "extends" else _resolve_outer_references(node, key, written, config)
            _check_spliced_formula(written, value)
            return value
        except OmegaConfBaseException as error:
            raise ConfigError(f"{name}: {describe_error(error)}") from None
        except ValueError as error:
            raise ConfigError(f"{name}: {dotted((*place, key))}: {error}") from None

    unresolved: Any = OmegaConf.to_container(node, resolve=False)
    if isinstance(node, DictConfig):
        return {key: read_child(key, written) for key, written in unresolved.items()}
    return [read_child(index, written) for index, written in enumerate(unresolved)]


def _resolve_outer_references(node: Any, key: Any, written: str, config: Any) -> Any:
    """Returns `node[key]`, whose text is `written`, with the references within `config` left as they are.

    OmegaConf resolves all references of a value at once. So the inner ones are escaped first, in a copy of the node.
    """

    def escape_if_inner(match: regex.Match[str]) -> str:
        reference = match[0]
        return f"\\{reference}" if _is_inner_reference(reference, config, node) else reference

    escaped = OUTERMOST_REFERENCE.sub(escape_if_inner, written)
    has_inner_references = escaped != written
    if not has_inner_references:
        return node[key]
    has_outer_references = OUTERMOST_REFERENCE.search(escaped) is not None
    if not has_outer_references:
        return written
    node_copy = copy.deepcopy(node)  # the copy has the same parent
    OmegaConf.set_readonly(node_copy, False)
    node_copy[key] = escaped
    return node_copy[key]


def _is_inner_reference(reference: str, config: Any, node: Any) -> bool:
    """Returns whether a reference in `node` leads to a key of `config`. A key at Hydra's root comes first."""
    match = _SIMPLE_REFERENCE.fullmatch(reference)
    if match is None or match["first"] not in ("vars", *config):
        return False
    if _is_root(config):
        return True
    try:
        value_at_root = OmegaConf.create({"value": reference}, parent=node).value
    except InterpolationKeyError:
        return True
    if match["first"] == "vars" and OmegaConf.is_config(config):
        value_in_config = OmegaConf.select(config, match["path"], throw_on_resolution_failure=False)
        if value_in_config not in (None, value_at_root):
            raise ValueError(f"{reference} is in the `vars` at the root of your config, and in these. Rename one.")
    return False


def _is_root(config: Any) -> bool:
    """Returns whether the config is an OmegaConf node without a parent, which the relative key `..` would reach."""
    if not OmegaConf.is_config(config):
        return False
    try:
        return OmegaConf.select(config, "..") is None
    except OmegaConfBaseException:
        return True


def _check_spliced_formula(written: str, value: object) -> None:
    """Refuses a formula whose meaning OmegaConf may have changed.

    OmegaConf splices text in without parentheses, so `1 / ${ratio}` may have become `1 / 8 / 2`.
    """
    if not isinstance(value, str) or not is_formula_with_references(value):
        return
    has_new_operator = formulas.count_operators(value) > formulas.count_operators(written)
    has_new_negative_base = len(_NEGATIVE_BASE.findall(value)) > len(_NEGATIVE_BASE.findall(written))
    if has_new_operator or has_new_negative_base:
        raise ValueError(
            f"Hydra has made '{value}' of '{written}', which may lack parentheses. Put what it refers to into this "
            "config's `vars`, and write ${vars.NAME}."
        )
