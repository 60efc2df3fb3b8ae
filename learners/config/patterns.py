"""Matches users' regexes against paths, in bounded time."""

import functools

import regex

from learners.errors import ConfigError

_SECONDS = 2


@functools.lru_cache(maxsize=1024)
def compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern)


def fullmatch(pattern: str, path: str) -> regex.Match[str] | None:
    """`re.fullmatch`, which cannot be given a time limit."""
    try:
        return compiled(pattern).fullmatch(path, timeout=_SECONDS)
    except TimeoutError:
        raise ConfigError(
            f"The regex '{pattern}' was given up after {_SECONDS} seconds on the path {path}. It can match the same "
            r"text in too many ways. Avoid a repeat inside a repeat: write '(\w+/)+' for '(\w+/?)+'."
        ) from None
