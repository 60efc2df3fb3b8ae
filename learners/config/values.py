"""Reads single config values the way people write them: numbers, booleans, types and durations.

A *duration* is a number of steps, which may be written `500`, `5%` or `2 epochs`. A reader raises a `ValueError` that
says what is wrong, but not where. Its callers add the keys on the way out, and gather all mistakes in `Problems`.
"""

import dataclasses
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pydantic

from learners.config import files, formulas
from learners.errors import suggest
from learners.optimizers.state_dtypes import STORAGE

Location = tuple[str | int, ...]
"""A place in a config: the keys and list indices that lead to it."""
Problem = tuple[Location, str]
"""A mistake: its place, and its message."""

_TYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_FLOAT_TYPES = ("float64", "float32", "bfloat16", "float16")
_DURATION = re.compile(r"(?P<amount>.+?)\s*(?P<unit>%|epochs?|steps?)", re.IGNORECASE)


class Problems(ValueError):
    """Several mistakes below one key, each with its place relative to that key."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__("; ".join(message for _, message in self.problems))


def located(error: ValueError) -> list[Problem]:
    """Returns every mistake that an error stands for, each with its place."""
    if isinstance(error, Problems):
        return error.problems
    if not isinstance(error, pydantic.ValidationError):
        return [((), str(error))]
    problems: list[Problem] = []
    for details in error.errors():
        place = details["loc"]
        cause = details.get("ctx", {}).get("error")
        if isinstance(cause, ValueError):
            problems += [(place + inner_place, message) for inner_place, message in located(cause)]
        elif details["type"] == "missing":
            problems.append((place, "this key is required."))
        else:
            problems.append((place, f"{_in_config_terms(details['msg'])}, got {details['input']!r}."))
    return problems


def _in_config_terms(message: str) -> str:
    """Rewords a message of pydantic's, which speaks of Python's types."""
    message = message.replace("Input should be", "expected")
    message = message.replace("a valid tuple", "a list")
    return message.replace("a valid dictionary", "a mapping")


def dotted(place: Iterable[str | int]) -> str:
    """Formats a place in a config, as in `rules[0].match`."""
    parts = [f"[{key}]" if isinstance(key, int) else f".{key}" for key in place]
    return "".join(parts).removeprefix(".")


def read_each(items: Iterable[tuple[Any, Any]], read: Callable[[Any, Any], Any]) -> dict[Any, Any]:
    """Returns `read(key, value)` by key. Raises only after the last item, so that no mistake hides the next."""
    results = {}
    problems = []
    for key, value in items:
        try:
            results[key] = read(key, value)
        except ValueError as error:
            problems += [((key, *place), message) for place, message in located(error)]
    if problems:
        raise Problems(problems)
    return results


def unknown_key(key: object, valid: Iterable[str], noun: str = "key") -> str:
    """Returns the message for a key that is not among the valid ones."""
    if isinstance(key, numbers.Number):
        return f"unknown {noun}. A comma inside a number splits it in two: write 0.5 or 10_000."
    return f"unknown {noun}. {suggest(key, valid)}"


def is_none(value: object) -> bool:
    """Returns whether the value is None, or text that spells it."""
    return value is None or (isinstance(value, str) and value.lower() in ("none", "null"))


def is_duration(value: object) -> bool:
    """Returns whether the value is text with a unit, such as `5%` or `100% - 2 epochs`."""
    if not isinstance(value, str):
        return False
    return _DURATION.fullmatch(value.strip()) is not None or formulas.has_unit(value)


def number(value: object) -> int | float:
    """Reads a number, which may be written as text or as a formula. Infinity counts as one, but NaN does not."""
    if isinstance(value, str):
        value = formulas.evaluate(value) if formulas.is_formula(value) else _parse_number(value)
    is_nan = isinstance(value, float) and math.isnan(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or is_nan:
        raise ValueError(f"expected a number, got {value!r}.")
    if isinstance(value, int) and abs(value) >= 2**63:
        raise ValueError("this number is too large.")
    return value


def _parse_number(written: str) -> int | float:
    text = written.strip().lower().replace(".inf", "inf")  # `.inf` is YAML's spelling
    try:
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    except ValueError:
        if "," in text:
            hint = " Write decimals with a point, and group digits with '_'."
        elif re.search(r"\d[*/]+\d", text):
            hint = " In a formula, put spaces around each operator."
        else:
            hint = ""
        raise ValueError(f"expected a number, got {written!r}.{hint}") from None


def integer(value: object, least: int = -(2**31)) -> int:
    """Reads a whole number that fits an int32, and is at least `least`."""
    _refuse_thousands(value)
    amount = number(value)
    if math.isinf(amount) or amount != int(amount):
        raise ValueError(f"expected a whole number, got {value!r}.")
    if not least <= amount < 2**31:
        raise ValueError(f"must be at least {least} and below 2**31, got {value!r}.")
    return int(amount)


def _refuse_thousands(value: object) -> None:
    """Refuses a count such as `10.000`, whose point may be meant to group thousands."""
    if not isinstance(value, str):
        return
    match = files.MAY_BE_THOUSANDS.search(value)
    if match:
        whole = match[0].removesuffix(".000")
        raise ValueError(f"{match[0]} may mean {whole} or {whole} thousand. Write {whole} or {whole}_000.")


def boolean(value: object) -> bool:
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if not isinstance(value, bool):
        raise ValueError(f"expected true or false, got {value!r}.")
    return value


def float_type(value: object) -> str:
    """Reads the name of a floating-point type."""
    name = _type_name(value)
    if name.startswith("complex"):
        raise ValueError(f"a state type cannot be {name}. Leave the key out, and complex leaves get complex state.")
    if name not in _FLOAT_TYPES:
        raise ValueError(f"{value!r} is not a floating-point type. {suggest(name, _FLOAT_TYPES)}")
    return name


def state_type(value: object) -> str:
    """Reads a learner's `state_dtype`."""
    name = _type_name(value)
    if name not in STORAGE:
        raise ValueError(f"{value!r} is not a floating-point type, or int8. {suggest(name, STORAGE)}")
    return name


def iteration_type(value: object) -> str:
    """Reads Muon's `ns_dtype`."""
    name = _type_name(value)
    if name in ("float32", "bfloat16"):
        return name
    if name == "float16":
        raise ValueError("float16 has too little range: a normalised matrix's entries can underflow. Use bfloat16.")
    if name == "float64":
        raise ValueError("only float64 weights iterate in float64, and they do so by default. Leave the key out.")
    if name.startswith(("float8", "fp8")):
        raise ValueError(f"{name} has too few digits: its rounding can make the iteration diverge. Use bfloat16.")
    raise ValueError(f"{value!r} is not a floating-point type that the iteration can run in. Use float32 or bfloat16.")


def _type_name(value: object) -> str:
    name = str(value).lower().removeprefix("jnp.")
    return _TYPE_ALIASES.get(name, name)


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The interval in which a number must lie. An open end is not part of it."""

    low: float = -math.inf
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False

    def hold(self, value: Any) -> Any:
        """Returns whether the value lies within the bounds. The value may be traced."""
        is_above_low = value > self.low if self.open_low else value >= self.low
        is_below_high = value < self.high if self.open_high else value <= self.high
        return is_above_low & is_below_high

    def check(self, value: float) -> float:
        """Returns the value, or raises a `ValueError` if it is out of bounds."""
        if not self.hold(value):
            opening = "(" if self.open_low else "["
            closing = ")" if self.open_high else "]"
            raise ValueError(f"must lie in {opening}{self.low:g}, {self.high:g}{closing}, got {value:g}.")
        return value


ANY = Bounds()
FINITE = Bounds(open_low=True, open_high=True)
UNIT = Bounds(0, 1)
BELOW_ONE = Bounds(0, 1, open_high=True)
POSITIVE = Bounds(0, open_low=True, open_high=True)
NON_NEGATIVE = Bounds(0, open_high=True)


@dataclasses.dataclass(frozen=True)
class Scope:
    """The top-level settings that a value may refer to: what `%` and `epochs` stand for, and the declared inputs."""

    total_steps: int | None = None
    steps_per_epoch: int | None = None
    inputs: Mapping[str, float | None] = dataclasses.field(default_factory=dict)
    """The default of each input, or None where the default is invalid."""

    def steps(self, value: object, least: int = 0) -> int:
        """Reads a duration (`500`, `5%`, `2 epochs`), and rounds it to the nearest step."""
        _refuse_thousands(value)
        text = value.strip() if isinstance(value, str) else ""
        match = _DURATION.fullmatch(text)

        def to_steps(amount: float, unit: str) -> float:
            divisor = 100 if unit == "%" else 1
            return amount * self._length(unit, text) / divisor

        if formulas.is_formula(text):
            exact = formulas.evaluate(text, steps_in=lambda unit: to_steps(1, unit))
        elif match is None:
            return integer(value, least)
        elif match["unit"].lower().startswith("step"):
            return integer(match["amount"], least)
        else:
            exact = to_steps(number(match["amount"]), match["unit"])

        Bounds(0, 2**31).check(exact)
        steps = math.floor(exact + 0.5)
        if steps < least:
            raise ValueError(f"'{value}' rounds to {steps} steps, but this must be at least {least}.")
        return integer(steps)

    def _length(self, unit: str, text: str) -> int:
        """Returns the steps in what a unit refers to: the whole run for `%`, an epoch, or a single step."""
        if unit.startswith("step"):
            return 1
        key = "total_steps" if unit == "%" else "steps_per_epoch"
        length: int | None = getattr(self, key)
        if length is None:
            hint = "" if unit == "%" else " Beside `accumulate`, that key is `updates_per_epoch`."
            raise ValueError(f"'{text}' needs `{key}` at the top of the config.{hint}")
        return length
