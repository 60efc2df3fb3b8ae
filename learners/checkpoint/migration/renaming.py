"""What a `rename` makes of each path."""

import bisect
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import regex

from learners.config.selector import fullmatch
from learners.errors import CheckpointError, ConfigError, listing

Targets = str | Sequence[str] | None
Rename = Mapping[Any, Targets] | Callable[[str], Targets]
"""A key is a regex, or a tuple of them for the parts of a whole."""

_SPELT_OUT = re.compile(r"[\w/.-]+")


class Route(NamedTuple):
    sources: tuple[str, ...]
    """Several are joined, in this order."""
    targets: tuple[str, ...]
    """Several each get a part or a copy. With none, the sources are discarded."""
    entry: int | None = None
    """The place in `rename` of the entry that applies."""

    def __str__(self) -> str:
        return " -> ".join(" + ".join(paths) for paths in (self.sources, self.targets))


def routes(paths: Collection[str], rename: Rename | None) -> list[Route]:
    """Each path is a source of one route, by the first entry that fits it. They keep the order of the paths."""
    if callable(rename):
        return [Route((path,), _several(rename(path))) for path in paths]
    if not isinstance(rename, Mapping | None):
        raise TypeError(f"`rename` must map regexes to new paths, or be a function; got a {type(rename).__name__}.")
    left, taken = _Paths(paths), dict[str, Route]()
    for entry, (key, new) in enumerate((rename or {}).items()):
        parts = [left.take(pattern, _several(new)) for pattern in _several(key)]
        if len(parts) == 1 or not new:
            found = [Route((path,), targets, entry) for part in parts for path, targets in part.items()]
        else:
            found = _joined(parts, _several(key), entry)
        taken |= {route.sources[0]: route for route in found}
    return [taken.get(path) or Route((path,), (path,)) for path in paths if path in taken or path in left.free]


def _several(given: Targets) -> tuple[str, ...]:
    texts = () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"`rename` maps a regex or a tuple of them to a path, a list of paths or None; got {given!r}.")
    return tuple(map(str, texts))


class _Paths:
    def __init__(self, paths: Collection[str]) -> None:
        self._all, self.free = sorted(paths), set(paths)

    def take(self, pattern: str, new: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
        """The free paths that a regex matches, with what they become."""
        literal = pattern if pattern in self.free else pattern.replace(".", "/")
        if literal in self.free and _SPELT_OUT.fullmatch(pattern) and "\\" not in "".join(new):
            found = {literal: new}  # a table may have an entry for each of many thousand tensors
        else:
            try:
                matches = filter(None, (fullmatch(pattern, path) for path in self._candidates(pattern)))
                found = {match[0]: tuple(map(match.expand, new)) for match in matches}
            except (regex.error, IndexError, ConfigError) as error:
                problem = str(error).rstrip(".")
                raise CheckpointError(f"rename: '{pattern}' -> '{' + '.join(new)}' is not valid: {problem}.") from None
        if not found:
            raise CheckpointError(f"rename: '{pattern}' matches no whole path. Stored: {listing(self._all)}.")
        self.free.difference_update(found)
        return found

    def _candidates(self, pattern: str) -> Iterator[str]:
        """The free paths that start as every match must."""
        start = "" if "|" in pattern else re.split(r"[^\w/-]", re.sub(r".[*?{]", "*", pattern))[0]
        first, last = (bisect.bisect_left(self._all, x) for x in (start, start + chr(sys.maxunicode)))
        return filter(self.free.__contains__, self._all[first:last])


def _joined(parts: Sequence[Mapping[str, tuple[str, ...]]], patterns: Sequence[str], entry: int) -> list[Route]:
    """The paths that become the same belong together."""
    wholes: dict[tuple[str, ...], list[list[str]]] = {}
    for index, part in enumerate(parts):
        for path, targets in part.items():
            wholes.setdefault(targets, [[] for _ in parts])[index].append(path)
    for targets, found in wholes.items():
        for pattern, paths in zip(patterns, found, strict=True):
            if len(targets) != 1 or len(paths) != 1:
                raise CheckpointError(
                    f"rename: to join {listing(targets)}, each regex must give one part of one new path, "
                    f"but '{pattern}' gives {listing(paths) or 'none'}."
                )
    return [Route(tuple(path for (path,) in found), targets, entry) for targets, found in wholes.items()]
