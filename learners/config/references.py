"""Resolves the references in a `DictConfig` that lead to a program's other settings, as under Hydra.

Those within the config stay as text. So overrides reach them, and a file can move into Hydra unchanged.
"""

import copy
import re
from typing import Any

import regex
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException

from learners.config import arithmetic, interpolation
from learners.config.values import Location, dotted
from learners.errors import ConfigError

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
            raise ConfigError(f"{name}: {interpolation.describe(error)}") from None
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
    if not isinstance(value, str) or not arithmetic.is_formula(_OUTERMOST.sub("1", value)):
        return
    has_more_operators = arithmetic.count_operators(value) > arithmetic.count_operators(written)
    if has_more_operators or len(_NEGATIVE_BASE.findall(value)) > len(_NEGATIVE_BASE.findall(written)):
        raise ValueError(
            f"Hydra has made '{value}' of '{written}', which may lack parentheses. Put what it refers to into this "
            "config's `vars`, and write ${vars.NAME}."
        )
