"""Selectors, which pick leaves by path, number of axes and collection, and the regexes that they match paths with.

Rules, masks, rate scales, constraints and averages are all selectors with further keys. A config may come from anyone,
so a regex is limited in the memory and the time that it may take.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import regex

from learners.config import files, values
from learners.config.section import Boolean, Section, reader
from learners.errors import ConfigError, listing

_TIMEOUT_SECONDS = 2
_MAX_EXPANDED_SIZE = 20_000
_MAX_BLOCKS = 256
# A token of a regex is white space or a comment, an escape, a character class, a repeat, or any other character.
_TOKEN = re.compile(
    r"""(?P<blank> \s | \(\?\#[^)]*+\) )
    | \\. | \[\^?\]?(?:\\.|[^\]\\])*+\]
    | (?: \{ (?P<least>[\d\ ]++) (?:,[\d\ ]*+)? \} | [*+?] ) [?+]?
    | .""",
    re.VERBOSE,
)


@functools.lru_cache(maxsize=1024)
def _compiled(pattern: str) -> regex.Pattern[str]:
    # `regex` writes out the copies that a repeat requires, so a few characters can ask for gigabytes.
    if _expanded_size(pattern) > _MAX_EXPANDED_SIZE + 10 * len(pattern):
        raise regex.error(f"its repeats come to over {_MAX_EXPANDED_SIZE:,} characters. Write '+' for a large count")
    return regex.compile(pattern, regex.DOTALL)  # a name may hold a newline


def _expanded_size(pattern: str) -> int:
    """Estimates how many tokens a regex has once its repeats are written out."""
    open_groups = [[0]]  # for each group that is still open, the size of each item in it
    for token in _TOKEN.finditer(pattern):
        text = token[0]
        item_sizes = open_groups[-1]
        least_count = (token["least"] or "").replace(" ", "")
        if text == "(":
            open_groups.append([0])
        elif text == ")" and len(open_groups) > 1:
            open_groups.pop()
            open_groups[-1].append(sum(item_sizes))
        elif text.startswith("+") or least_count:
            # The two caps keep this arithmetic itself cheap.
            copies = 1 + int(least_count[:20] or "1")
            item_sizes[-1] = min(copies * item_sizes[-1], 2**62)
        elif not token["blank"]:
            item_sizes.append(1)
    return sum(sum(item_sizes) for item_sizes in open_groups)


def fullmatch(pattern: str, path: str) -> regex.Match[str] | None:
    """Does what `re.fullmatch` does, but with a time limit, which `re` does not offer."""
    try:
        return _compiled(pattern).fullmatch(path, timeout=_TIMEOUT_SECONDS)
    except TimeoutError:
        raise ConfigError(
            f"The regex '{pattern}' was given up after {_TIMEOUT_SECONDS} seconds on the path {path}. It can match the "
            r"same text in too many ways. Avoid a repeat inside a repeat: write '(\w+/)+' for '(\w+/?)+'."
        ) from None


def read_regex(value: object) -> str:
    """Checks that the value is a valid regex, and returns it as text."""
    if not isinstance(value, str):
        raise ValueError(f"expected a regex, got {value!r}. Put it in single quotes; join alternatives with '|'.")
    if any(character < " " for character in value):
        raise ValueError(f"{value!r} holds a control character. Use single quotes, or double each backslash.")
    # With an odd space at either end, a regex matches nothing. In `exclude`, that would go unnoticed.
    if files.ODD_SPACE.match(value[:1]) or files.ODD_SPACE.match(value[-1:]):
        raise ValueError(f"{value!r} {files.HOLDS_ODD_SPACE}")
    try:
        re.compile(value)  # allows only the syntax of `re`, which `regex` extends
        _compiled(value)
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        hint = " Patterns are regexes, not globs: write '.*' for '*'." if value.startswith("*") else ""
        raise ValueError(f"'{value}' is not a valid regex: {error}.{hint}") from None
    return value


def _read_integers(value: object) -> tuple[int, ...]:
    """Reads one integer, or a list of them."""
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(values.integer(item) for item in items)


Regex = Annotated[str, reader(read_regex, str)]
Integers = Annotated[tuple[int, ...], reader(_read_integers, int | list[int])]


class Selector(Section):
    """Conditions that pick leaves of the model. A leaf must meet all of them."""

    match: Regex = ".*"
    """A regex that the leaf's whole path must match."""
    exclude: Regex | None = None
    """A regex that the leaf's whole path must not match."""
    ndim: Integers | None = None
    """The number of axes that the leaf must have, or a list of such numbers."""
    collection: str | None = None
    """The collection that the leaf must be in, such as `params` or `batch_stats`."""
    optional: Boolean = False
    """If true, it is no error that no leaf is selected."""

    def fits(self, collection: str, paths: Sequence[str], ndim: int) -> bool:
        """Returns whether a leaf is selected. Of a tied weight's several paths, one is enough to match or exclude."""
        if self.collection not in (None, collection):
            return False
        if self.ndim is not None and ndim not in self.ndim:
            return False
        if not any(fullmatch(self.match, path) for path in paths):
            return False
        if self.exclude is None:
            return True
        return not any(fullmatch(self.exclude, path) for path in paths)


class MatrixAxes(Selector):
    """How Muon reads the selected leaves as matrices. An axis that is in neither list indexes separate matrices."""

    reduction_axis: Integers
    """The axis or axes that the layer sums its input over."""
    output_axis: Integers
    """The axis or axes of the layer's output."""


def _read_block_sizes(value: object) -> int | tuple[int, ...]:
    """Reads a list of the blocks' sizes, or a number of equal blocks."""
    if isinstance(value, list | tuple):
        sizes = tuple(values.integer(size, least=1) for size in value)
        _check_block_count(len(sizes))
        return sizes
    count = values.integer(value, least=1)
    _check_block_count(count)
    return count


def _check_block_count(count: int) -> None:
    if not 1 <= count <= _MAX_BLOCKS:
        raise ValueError(f"a leaf can have 1 to {_MAX_BLOCKS} blocks, not {count}. For more, give them an axis.")


class Blocks(Selector):
    """The matrices that the selected leaves hold side by side, such as those of a fused query, key and value."""

    axis: Annotated[int, reader(lambda raw: values.integer(raw), int)] = -1
    """The axis along which the blocks lie."""
    sizes: Annotated[int | tuple[int, ...], reader(_read_block_sizes, int | list[int])]
    """The size of each block, or the number of equal blocks."""


Selection = str | Mapping[str, Any] | None
"""What a function's argument `select` takes: a regex, the keys of a selector, or None for every leaf."""


def read_selection(select: Selection) -> Selector:
    """Returns the selector that an argument `select` describes, or raises a `ConfigError`."""
    if select is None:
        select = {}
    elif isinstance(select, str):
        select = {"match": select}
    try:
        return Selector.model_validate(select)
    except ValueError as error:
        lines = []
        for place, message in values.located(error):
            keys = [str(key) for key in place]
            lines.append(": ".join(["select", *keys, message]))
        raise ConfigError(listing(lines, separator="\n")) from None
