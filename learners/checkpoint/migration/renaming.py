"""Applies a `rename` to stored paths. An entry may rename a path, discard it, split it, or join several into one."""

import bisect
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import regex

from learners.config.selector import fullmatch
from learners.errors import CheckpointError, ConfigError, listing

Targets = str | Sequence[str] | None
"""A new path, several new paths, or None to discard."""
Rename = Mapping[Any, Targets] | Callable[[str], Targets]
"""A mapping's key is a regex, or a tuple of regexes for the parts that are to be joined."""

_PLAIN_PATH = re.compile(r"[\w/.-]+")

_Matches = dict[str, tuple[str, ...]]
"""The new paths for each stored path that one regex matches."""


class Route(NamedTuple):
    """Stored paths, and the new paths that they become."""

    sources: tuple[str, ...]
    """The stored paths. Several are joined, in this order."""
    targets: tuple[str, ...]
    """The new paths. Several each get a part or a copy. With none, the sources are discarded."""
    entry: int | None = None
    """The position in `rename` of the entry that applies."""

    def __str__(self) -> str:
        return f"{' + '.join(self.sources)} -> {' + '.join(self.targets)}"


def routes(paths: Collection[str], rename: Rename | None) -> list[Route]:
    """Returns the routes that a rename gives these paths, in the order of the paths.

    Each path is a source of exactly one route. The first entry that matches a path applies, and a path that no entry
    matches keeps its name.
    """
    if callable(rename):
        return [Route((path,), _as_tuple(rename(path))) for path in paths]
    if not isinstance(rename, Mapping | None):
        raise TypeError(f"`rename` must map regexes to new paths, or be a function; got a {type(rename).__name__}.")

    pool = _PathPool(paths)
    by_first_source: dict[str, Route] = {}
    for entry, (patterns, targets) in enumerate((rename or {}).items()):
        for route in _routes_of_entry(pool, _as_tuple(patterns), targets, entry):
            by_first_source[route.sources[0]] = route

    ordered_routes = []
    for path in paths:
        if path in by_first_source:
            ordered_routes.append(by_first_source[path])
        elif path in pool.unmatched:
            ordered_routes.append(Route((path,), (path,)))
    return ordered_routes


def _as_tuple(given: Targets) -> tuple[str, ...]:
    """Returns the key or the value of an entry of `rename` as a tuple of strings."""
    if given is None:
        return ()
    texts = given if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"`rename` maps a regex or a tuple of them to a path, a list of paths or None; got {given!r}.")
    return tuple(str(text) for text in texts)


class _PathPool:
    """The stored paths, from which each entry of a rename takes those that it matches."""

    def __init__(self, paths: Collection[str]) -> None:
        self._sorted_paths = sorted(paths)
        self.unmatched = set(paths)

    def take(self, pattern: str, templates: tuple[str, ...]) -> _Matches:
        """Removes the paths that a regex matches from the pool, and returns their new paths. Raises if there are none.

        `templates` are the new paths, which may refer to the regex's groups.
        """
        matches = self._match_plain_path(pattern, templates) or self._match_regex(pattern, templates)
        if not matches:
            raise CheckpointError(f"rename: '{pattern}' matches no whole path. Stored: {listing(self._sorted_paths)}.")
        self.unmatched.difference_update(matches)
        return matches

    def _match_plain_path(self, pattern: str, templates: tuple[str, ...]) -> _Matches:
        """Looks up a pattern that merely spells out a path, with slashes or with dots.

        This spares a regex for each entry of a table that names many thousand tensors one by one.
        """
        path = pattern if pattern in self.unmatched else pattern.replace(".", "/")
        has_escapes = any("\\" in template for template in templates)
        if path in self.unmatched and _PLAIN_PATH.fullmatch(pattern) and not has_escapes:
            return {path: templates}
        return {}

    def _match_regex(self, pattern: str, templates: tuple[str, ...]) -> _Matches:
        matches = {}
        try:
            for path in self._unmatched_with_prefix(_literal_prefix(pattern)):
                match = fullmatch(pattern, path)
                if match:
                    matches[match[0]] = tuple(match.expand(template) for template in templates)
        except (regex.error, IndexError, ConfigError) as error:
            problem = str(error).rstrip(".")
            new_paths = " + ".join(templates)
            raise CheckpointError(f"rename: '{pattern}' -> '{new_paths}' is not valid: {problem}.") from None
        return matches

    def _unmatched_with_prefix(self, prefix: str) -> list[str]:
        start = bisect.bisect_left(self._sorted_paths, prefix)
        stop = bisect.bisect_left(self._sorted_paths, prefix + chr(sys.maxunicode))
        return [path for path in self._sorted_paths[start:stop] if path in self.unmatched]


def _literal_prefix(pattern: str) -> str:
    """Returns text that every match of a regex starts with, such as `encoder/` for `encoder/.*`."""
    if "|" in pattern:
        return ""
    # A character before `*`, `?` or `{` may be absent from a match, so the prefix must end before that character.
    without_optional = re.sub(r".[*?{]", "*", pattern)
    return re.split(r"[^\w/-]", without_optional)[0]


def _routes_of_entry(pool: _PathPool, patterns: tuple[str, ...], targets: Targets, entry: int) -> list[Route]:
    """Returns the routes for the paths that one entry of a rename takes from the pool."""
    matches_per_pattern = [pool.take(pattern, _as_tuple(targets)) for pattern in patterns]
    if len(patterns) > 1 and targets:
        return _joining_routes(matches_per_pattern, patterns, entry)
    entry_routes = []
    for matches in matches_per_pattern:
        entry_routes += [Route((path,), new_paths, entry) for path, new_paths in matches.items()]
    return entry_routes


def _joining_routes(matches_per_pattern: Sequence[_Matches], patterns: Sequence[str], entry: int) -> list[Route]:
    """Returns routes that join the stored paths which get the same new path. Each regex must give one of the parts."""
    # For each new path, the stored paths that each regex sends there.
    parts_by_targets: dict[tuple[str, ...], list[list[str]]] = {}
    for index, matches in enumerate(matches_per_pattern):
        for path, targets in matches.items():
            paths_per_pattern = parts_by_targets.setdefault(targets, [[] for _ in patterns])
            paths_per_pattern[index].append(path)

    joining_routes = []
    for targets, paths_per_pattern in parts_by_targets.items():
        for pattern, paths in zip(patterns, paths_per_pattern, strict=True):
            if len(targets) != 1 or len(paths) != 1:
                raise CheckpointError(
                    f"rename: to join {listing(targets)}, each regex must give one part of one new path, "
                    f"but '{pattern}' gives {listing(paths) or 'none'}."
                )
        sources = tuple(paths[0] for paths in paths_per_pattern)
        joining_routes.append(Route(sources, targets, entry))
    return joining_routes
