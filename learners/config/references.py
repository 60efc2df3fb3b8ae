"""Resolves the references in a config, such as `${vars.lr}`. OmegaConf calls them interpolations."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import regex
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from learners.config import files, formulas
from learners.errors import ConfigError

OUTERMOST_REFERENCE = regex.compile(r"(?<!\\)\$(\{(?:[^{}]++|(?1))*\})")
"""A `${...}` that is not escaped, with any others that are nested in it."""
# The text after a `${` that an odd number of backslashes does not escape, up to the next `}`.
_REFERENCED_KEY = re.compile(r"(?<!\\)(?:\\\\)*\$\{([^}]*)")
_ABSOLUTE_KEY = re.compile(r"[\w-]+(\.[\w-]+|\[\d+\])*")


def interpolate(raw: dict[Any, Any], name: str) -> dict[Any, Any]:
    """Returns the config with each reference replaced by its value. `name` is the config's name, for messages."""
    try:
        if _expanded_size(raw, name) > files.MAX_NODES:
            raise ConfigError(
                f"{name}: it holds, or its interpolations expand to, over {files.MAX_NODES:,} values, or as much text."
            )
        unresolved = OmegaConf.create(_map_texts(_parenthesize_operands, raw))
        resolved = OmegaConf.to_container(unresolved, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{name}: {describe_error(error)}") from None
    except RecursionError:
        raise ConfigError(f"{name}: its interpolations refer to each other in a circle.") from None
    assert isinstance(resolved, dict)
    return resolved


def describe_error(error: OmegaConfBaseException) -> str:
    """Returns the first line of OmegaConf's message, after the key that it is about."""
    message = str(error).splitlines()[0].rstrip(".")
    return f"{error.full_key}: {message}." if error.full_key else f"{message}."


def escape_references(plain: Any) -> Any:
    """Escapes every literal `${` in plain data, so that it is not read back as a reference."""

    def escape(text: str) -> str:
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # backslashes just before it must be doubled

    return _map_texts(escape, plain)


def is_formula_with_references(text: str) -> bool:
    """Returns whether the text would be a formula if each reference in it were a number."""
    return formulas.is_formula(OUTERMOST_REFERENCE.sub("1", text))


def _map_texts(function: Callable[[str], str], node: Any) -> Any:
    """Applies the function to every text value in plain data. Keys stay as they are."""
    if isinstance(node, dict):
        return {key: _map_texts(function, item) for key, item in node.items()}
    if isinstance(node, list):
        return [_map_texts(function, item) for item in node]
    return function(node) if isinstance(node, str) else node


def _parenthesize_operands(text: str) -> str:
    """Puts parentheses around each reference that is an operand of a formula, since it may be a formula itself."""

    def parenthesize(reference: regex.Match[str]) -> str:
        before = text[: reference.start()].rstrip()
        after = text[reference.end() :]
        # A reference may be only a piece of an operand, such as a unit or a mantissa.
        continues_operand = re.fullmatch(r"[\w.}]", before[-1:])
        is_continued = re.match(r"[\w.$]", after)
        if continues_operand or is_continued:
            return reference[0]
        return f"({reference[0]})"

    if not is_formula_with_references(text):
        return text
    return OUTERMOST_REFERENCE.sub(parenthesize, text)


def _expanded_size(raw: dict[Any, Any], name: str) -> int:
    """Returns how many values the config would have with its references written out, without writing them out.

    A few references to lists of references can stand for billions of values. A circle ends in a `RecursionError`.
    """

    def size_of(node: Any) -> int:
        size = files.node_count(node)
        if isinstance(node, dict | list):
            children = node.values() if isinstance(node, dict) else node
            for child in children:
                size += size_of(child)
        elif isinstance(node, str):
            for key in _REFERENCED_KEY.findall(node):
                size += size_of_reference(key)
        return size

    @functools.cache
    def size_of_reference(key: str) -> int:
        if key.startswith("oc.env:") and "${" not in key:
            variable, _, _ = key.removeprefix("oc.env:").partition(",")
            # If the variable is not set, the value is the default that follows the comma in the key.
            return files.node_count(os.environ.get(variable.strip(), key))
        if not _ABSOLUTE_KEY.fullmatch(key.strip()):
            raise ConfigError(f"{name}: cannot resolve '${{{key}}}'. Write ${{vars.name}} or ${{oc.env:NAME}}.")
        return size_of(_follow(raw, key))

    return size_of(raw)


def _follow(node: Any, key: str) -> Any:
    """Returns the value at a dotted key, as far as the key can be followed. OmegaConf reports a wrong key later."""
    for part in re.findall(r"[\w-]+", key):
        if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
            node = node[int(part)]
        elif isinstance(node, dict):
            node = node.get(part)
    return node
