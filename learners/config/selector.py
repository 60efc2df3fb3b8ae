"""The base of every config section, the selector that many of them extend, and its regexes."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NoReturn, Self

import pydantic
import regex

from learners.config import files, values
from learners.errors import ConfigError, listing

_SECONDS = 2
_MAX_COPIES = 20_000
_MAX_BLOCKS = 256
_TOKEN = re.compile(
    r"""(?P<blank> \s | \(\?\#[^)]*+\) )
    | \\. | \[\^?\]?(?:\\.|[^\]\\])*+\]
    | (?: \{ (?P<least>[\d\ ]++) (?:,[\d\ ]*+)? \} | [*+?] ) [?+]?
    | .""",
    re.VERBOSE,
)


@functools.lru_cache(maxsize=1024)
def _compiled(pattern: str) -> regex.Pattern[str]:
    """`regex` writes out what must be repeated, so a few characters can ask for gigabytes."""
    sizes = [[0]]  # of the items in each open group
    for token in _TOKEN.finditer(pattern):
        if token[0] == "(":
            sizes.append([0])
        elif token[0] == ")" and len(sizes) > 1:
            size = sum(sizes.pop())
            sizes[-1].append(size)
        elif token[0][0] == "+" or (token["least"] or "").strip():
            copies = 1 + int((token["least"] or "1").replace(" ", "")[:20])
            sizes[-1][-1] = min(copies * sizes[-1][-1], 2**62)
        elif not token["blank"]:
            sizes[-1].append(1)
    if sum(map(sum, sizes)) > _MAX_COPIES + 10 * len(pattern):
        raise regex.error(f"its repeats come to over {_MAX_COPIES:,} characters. Write '+' for a large count")
    return regex.compile(pattern, regex.DOTALL)  # a name may hold a newline


def fullmatch(pattern: str, path: str) -> regex.Match[str] | None:
    """`re.fullmatch`, which cannot be given a time limit."""
    try:
        return _compiled(pattern).fullmatch(path, timeout=_SECONDS)
    except TimeoutError:
        raise ConfigError(
            f"The regex '{pattern}' was given up after {_SECONDS} seconds on the path {path}. It can match the same "
            r"text in too many ways. Avoid a repeat inside a repeat: write '(\w+/)+' for '(\w+/?)+'."
        ) from None


def read_regex(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected a regex, got {value!r}. Put it in single quotes; join alternatives with '|'.")
    if any(character < " " for character in value):
        raise ValueError(f"{value!r} holds a control character. Use single quotes, or double each backslash.")
    if any(files.ODD_SPACE.match(end) for end in (value[:1], value[-1:])):  # as `exclude`, it would fail silently
        raise ValueError(f"{value!r} {files.HOLDS_ODD_SPACE}")
    try:
        re.compile(value)  # the syntax is Python's own
        _compiled(value)
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        hint = " Patterns are regexes, not globs: write '.*' for '*'." if value.startswith("*") else ""
        raise ValueError(f"'{value}' is not a valid regex: {error}.{hint}") from None
    return value


def _integers(value: object) -> tuple[int, ...]:
    return tuple(map(values.integer, value if isinstance(value, list | tuple) else [value]))


def reader(read: Any, json_type: Any) -> pydantic.PlainValidator:
    """Reads a field with our own function, and tells the JSON Schema what it accepts."""
    return pydantic.PlainValidator(read, json_schema_input_type=json_type)


Boolean = Annotated[bool, reader(values.boolean, bool | str)]
Regex = Annotated[str, reader(read_regex, str)]
Integers = Annotated[tuple[int, ...], reader(_integers, int | list[int])]


class Section(pydantic.BaseModel):
    """An immutable mapping that refuses unknown keys."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _read(cls, raw: Any, handler: pydantic.ModelWrapValidatorHandler[Self]) -> Self:
        fields = cls.model_fields
        if not isinstance(raw, Mapping):
            likely = sorted(fields, key=lambda key: not fields[key].is_required())[:3]
            raise ValueError(f"expected a mapping with keys such as {', '.join(likely)}; got {raw!r}.")
        problems: list[tuple[values.Location, str]] = [
            ((key,), values.unknown_key(key, fields)) for key in raw if key not in fields
        ]
        known = {key: raw[key] for key in fields if key in raw}
        known |= {key: None for key in known if values.is_none(known[key]) and fields[key].default is None}
        try:
            section = handler(known)
        except pydantic.ValidationError as error:
            raise values.Problems(problems + values.located(error)) from None
        problems += [((key,), message) for key, message in section.conflicts()]
        if problems:
            raise values.Problems(problems)
        return section

    def conflicts(self) -> list[tuple[str, str]]:
        """The keys that are valid alone but not beside the others, each with the reason."""
        return []


class Selector(Section):
    match: Regex = ".*"
    """A regex that the leaf's whole path must match."""
    exclude: Regex | None = None
    """A regex that the leaf's whole path must not match."""
    ndim: Integers | None = None
    """The number of axes that the leaf must have, or a list of such numbers."""
    collection: str | None = None
    """The collection that the leaf must be in, such as `params` or `batch_stats`."""
    optional: Boolean = False
    """Whether it may select no leaf."""

    def fits(self, collection: str, paths: Sequence[str], ndim: int) -> bool:
        """A tied weight has several paths. One is enough to match it, or to exclude it."""
        return (
            self.collection in (None, collection)
            and (self.ndim is None or ndim in self.ndim)
            and any(fullmatch(self.match, path) for path in paths)
            and not (self.exclude is not None and any(fullmatch(self.exclude, path) for path in paths))
        )


class MatrixAxes(Selector):
    """How Muon reads the selected leaves as matrices. Axes named in neither list stack matrices."""

    reduction_axis: Integers
    output_axis: Integers


def _block_sizes(value: object) -> int | tuple[int, ...]:
    sizes = tuple(values.integer(x, least=1) for x in value) if isinstance(value, list | tuple) else None
    count = values.integer(value, least=1) if sizes is None else len(sizes)
    if not 1 <= count <= _MAX_BLOCKS:
        raise ValueError(f"a leaf can have 1 to {_MAX_BLOCKS} blocks, not {count}. For more, give them an axis.")
    return sizes or count


class Blocks(Selector):
    """The matrices that the selected leaves hold side by side, such as those of a fused query, key and value."""

    axis: Annotated[int, reader(lambda raw: values.integer(raw), int)] = -1
    sizes: Annotated[int | tuple[int, ...], reader(_block_sizes, int | list[int])]
    """Of each block, or the number of equal ones."""


Selection = str | Mapping[str, Any] | None
"""An argument `select`: a regex, or a selector's keys."""


def read_selection(select: Selection) -> Selector:
    keys = {"match": select} if isinstance(select, str) else select
    try:
        return Selector.model_validate({} if keys is None else keys)
    except ValueError as error:
        problems = (": ".join(map(str, ("select", *place, text))) for place, text in values.located(error))
        raise ConfigError(listing(problems, separator="\n")) from None


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("A config cannot be changed. Load it again with `overrides`, or from a changed `to_dict()`.")


class FrozenDict(dict[Any, Any]):
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[Any, Any]]]:
        return type(self), (dict(self),)


class FrozenList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        return type(self), (list(self),)


def freeze(value: Any) -> Any:
    if isinstance(value, dict):
        return FrozenDict({key: freeze(item) for key, item in value.items()})
    return FrozenList(map(freeze, value)) if isinstance(value, list) else value
