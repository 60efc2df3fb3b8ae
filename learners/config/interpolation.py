"""Resolves `${...}` with OmegaConf, once it is clear that the result will be small."""

import functools
import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from learners.config import arithmetic, files
from learners.errors import ConfigError

_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{([^}]*)")
_ABSOLUTE_KEY = re.compile(r"[\w-]+(\.[\w-]+|\[\d+\])*")


def interpolate(raw: dict[Any, Any], name: str) -> dict[Any, Any]:
    try:
        if _expanded_size(raw, name) > files.MAX_NODES:
            raise ConfigError(f"{name}: it holds, or its interpolations expand to, over {files.MAX_NODES:,} values.")
        resolved, bracketed = _resolve(raw), _bracketed(raw)
        if bracketed != raw:
            resolved = _with_formulas(resolved, _resolve(bracketed))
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
    if isinstance(plain, dict):
        return {key: escaped(item) for key, item in plain.items()}
    if isinstance(plain, list):
        return [escaped(item) for item in plain]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", plain) if isinstance(plain, str) else plain


def _resolve(raw: dict[Any, Any]) -> Any:
    return OmegaConf.to_container(OmegaConf.create(raw), resolve=True, throw_on_missing=True)


def _bracketed(node: Any) -> Any:
    """Puts each reference in a formula into parentheses, since it may stand for a formula or a negative number."""
    if isinstance(node, dict):
        return {key: _bracketed(item) for key, item in node.items()}
    if isinstance(node, list):
        return list(map(_bracketed, node))
    if isinstance(node, str) and arithmetic.has_operator(node):
        return re.sub(r"(?<!\\)\$\{[^}]*\}", r"(\g<0>)", node)
    return node


def _with_formulas(plain: Any, bracketed: Any) -> Any:
    """Takes from `bracketed` only what has turned out to be a formula. Other text stays as it was written."""
    if isinstance(plain, dict):
        return {key: _with_formulas(item, bracketed[key]) for key, item in plain.items()}
    if isinstance(plain, list):
        return list(map(_with_formulas, plain, bracketed))
    return bracketed if isinstance(bracketed, str) and arithmetic.is_formula(bracketed) else plain


def _expanded_size(raw: dict[Any, Any], name: str) -> int:
    def size(node: Any) -> int:
        if isinstance(node, dict | list):
            return 1 + sum(map(size, node.values() if isinstance(node, dict) else node))
        return 1 + sum(map(referenced, _REFERENCE.findall(node))) if isinstance(node, str) else 1

    @functools.cache
    def referenced(key: str) -> int:
        if key.startswith("oc.env:") and "${" not in key:
            return 1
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
