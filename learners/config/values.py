"""Single config values, read the way people write them. A formula is worked out from its syntax, never executed."""

import ast
import dataclasses
import math
import numbers
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pydantic

from learners.config import files
from learners.errors import suggest
from learners.optimizers.state_dtypes import STORAGE

Location = tuple[str | int, ...]
_FLOAT_TYPES = ("float64", "float32", "bfloat16", "float16")
_DURATION = re.compile(r"(?P<amount>.+?)\s*(?P<unit>%|epochs?|steps?)", re.IGNORECASE)


class Problems(ValueError):
    """Several mistakes below one key, each with its place relative to that key."""

    def __init__(self, problems: Iterable[tuple[Location, str]]) -> None:
        self.problems = list(problems)
        super().__init__("; ".join(message for _, message in self.problems))


def located(error: ValueError) -> list[tuple[Location, str]]:
    """Every mistake that an error stands for."""
    if isinstance(error, Problems):
        return error.problems
    if not isinstance(error, pydantic.ValidationError):
        return [((), str(error))]
    problems: list[tuple[Location, str]] = []
    for item in error.errors():
        cause = item.get("ctx", {}).get("error")
        if isinstance(cause, ValueError):
            problems += [(item["loc"] + place, message) for place, message in located(cause)]
        elif item["type"] == "missing":
            problems.append((item["loc"], "this key is required."))
        else:
            expected = item["msg"].replace("Input should be", "expected").replace("a valid tuple", "a list")
            problems.append(
                (item["loc"], f"{expected.replace('a valid dictionary', 'a mapping')}, got {item['input']!r}.")
            )
    return problems


def dotted(place: Iterable[str | int]) -> str:
    """A place in a config, as in `rules[0].match`."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in place).removeprefix(".")


def read_each(items: Iterable[tuple[Any, Any]], read: Callable[[Any, Any], Any]) -> dict[Any, Any]:
    """Reads every (key, value), so that one mistake does not hide the next."""
    results, problems = {}, []
    for key, value in items:
        try:
            results[key] = read(key, value)
        except ValueError as error:
            problems += [((key, *place), message) for place, message in located(error)]
    if problems:
        raise Problems(problems)
    return results


def unknown_key(key: object, valid: Iterable[str], noun: str = "key") -> str:
    if isinstance(key, numbers.Number):
        return f"unknown {noun}. A comma inside a number splits it in two: write 0.5 or 10_000."
    return f"unknown {noun}. {suggest(key, valid)}"


def is_none(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.lower() in ("none", "null"))


def is_duration(value: object) -> bool:
    return isinstance(value, str) and (_DURATION.fullmatch(value.strip()) is not None or has_unit(value))


def number(value: object) -> int | float:
    if isinstance(value, str) and is_formula(value):
        value = evaluate(value)
    elif isinstance(value, str):
        text = value.strip().lower().replace(".inf", "inf")
        try:
            value = int(text) if text.lstrip("+-").isdigit() else float(text)
        except ValueError:
            hint = " Write decimals with a point, and group digits with '_'." if "," in text else ""
            hint = hint or (" In a formula, put spaces around each operator." if re.search(r"\d[*/]+\d", text) else "")
            raise ValueError(f"expected a number, got {value!r}.{hint}") from None
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
        raise ValueError(f"expected a number, got {value!r}.")
    if isinstance(value, int) and abs(value) >= 2**63:
        raise ValueError("this number is too large.")
    return value


def integer(value: object, least: int = -(2**31)) -> int:
    _refuse_thousands(value)
    amount = number(value)
    if math.isinf(amount) or amount != int(amount):
        raise ValueError(f"expected a whole number, got {value!r}.")
    if not least <= amount < 2**31:
        raise ValueError(f"must be at least {least} and below 2**31, got {value!r}.")
    return int(amount)


def _refuse_thousands(value: object) -> None:
    found = files.MAY_BE_THOUSANDS.search(value) if isinstance(value, str) else None
    if found:
        whole = found[0].removesuffix(".000")
        raise ValueError(f"{found[0]} may mean {whole} or {whole} thousand. Write {whole} or {whole}_000.")


def boolean(value: object) -> bool:
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if not isinstance(value, bool):
        raise ValueError(f"expected true or false, got {value!r}.")
    return value


def float_type(value: object) -> str:
    name = _type_name(value)
    if name.startswith("complex"):
        raise ValueError(f"a state type cannot be {name}. Leave the key out, and complex leaves get complex state.")
    if name not in _FLOAT_TYPES:
        raise ValueError(f"{value!r} is not a floating-point type. {suggest(name, _FLOAT_TYPES)}")
    return name


def state_type(value: object) -> str:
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
    return {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(name, name)


@dataclasses.dataclass(frozen=True)
class Bounds:
    low: float = -math.inf
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False

    def hold(self, value: Any) -> Any:
        """For a number, or for a traced one."""
        above = value > self.low if self.open_low else value >= self.low
        return above & (value < self.high if self.open_high else value <= self.high)

    def check(self, value: float) -> float:
        if not self.hold(value):
            interval = f"{'(' if self.open_low else '['}{self.low:g}, {self.high:g}{')' if self.open_high else ']'}"
            raise ValueError(f"must lie in {interval}, got {value:g}.")
        return value


ANY = Bounds()
FINITE = Bounds(open_low=True, open_high=True)
UNIT = Bounds(0, 1)
BELOW_ONE = Bounds(0, 1, open_high=True)
POSITIVE = Bounds(0, open_low=True, open_high=True)
NON_NEGATIVE = Bounds(0, open_high=True)


@dataclasses.dataclass(frozen=True)
class Scope:
    """What `%` and `epochs` stand for, and which inputs there are."""

    total_steps: int | None = None
    steps_per_epoch: int | None = None
    inputs: Mapping[str, float | None] = dataclasses.field(default_factory=dict)
    """Their defaults. None for one that is invalid."""

    def steps(self, value: object, least: int = 0) -> int:
        """A duration (`500`, `5%`, `2 epochs`), rounded to the nearest step."""
        _refuse_thousands(value)
        text = value.strip() if isinstance(value, str) else ""
        match = _DURATION.fullmatch(text)
        if is_formula(text):
            exact = evaluate(text, lambda unit: self._length(unit, text) / (100 if unit == "%" else 1))
        elif match and not match["unit"].lower().startswith("step"):
            exact = number(match["amount"]) * self._length(match["unit"], text) / (100 if match["unit"] == "%" else 1)
        else:
            return integer(match["amount"] if match else value, least)
        steps = math.floor(Bounds(0, 2**31).check(exact) + 0.5)
        if steps < least:
            raise ValueError(f"'{value}' rounds to {steps} steps, but this must be at least {least}.")
        return integer(steps)

    def _length(self, unit: str, text: str) -> int:
        """The steps of the whole run, of an epoch, or of a step."""
        key = "total_steps" if unit == "%" else "steps_per_epoch"
        length: int | None = 1 if unit.startswith("step") else getattr(self, key)
        if length is None:
            hint = "" if unit == "%" else " Beside `accumulate`, that key is `updates_per_epoch`."
            raise ValueError(f"'{text}' needs `{key}` at the top of the config.{hint}")
        return length


# With spaces, so that a path or a regex such as `blocks/0` or `[0-7]` is never taken for a formula.
_SPACED_OPERATOR = re.compile(r" (\*\*|[-+*/]) ")
_CHARACTERS = re.compile(r"[-+*/()\d.eE_ ]+")
_UNIT = re.compile(r"(?<=[\d)]) ?(%|epochs?|steps?)", re.IGNORECASE)
_BINARY: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
}


def count_operators(text: str) -> int:
    return len(_SPACED_OPERATOR.findall(text))


def is_formula(text: str) -> bool:
    """Whether it consists of numbers, operators and the units of durations alone."""
    return count_operators(text) > 0 and _CHARACTERS.fullmatch(_UNIT.sub("", text)) is not None


def has_unit(text: str) -> bool:
    return _UNIT.search(text) is not None


def evaluate(text: str, steps_in: Callable[[str], float] | None = None) -> float:
    """`steps_in` gives the size of a unit. Without it, there may be none."""
    # As a subscript, a unit binds to the number or the parentheses just before it.
    plain = _UNIT.sub(lambda unit: f"[{steps_in(unit[1].lower())}]", text) if steps_in else text
    try:
        if has_unit(plain):
            raise ValueError("this is no duration, so it takes no unit")
        return _value(ast.parse(plain.strip(), mode="eval").body)
    except (SyntaxError, KeyError, RecursionError, MemoryError):
        raise ValueError(f"cannot work out {text!r}. A formula has numbers, + - * / **, and parentheses.") from None
    except (ArithmeticError, ValueError) as error:
        raise ValueError(f"cannot work out {text!r}: {error}.") from None


def _value(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int(number) | float(number)):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand)
        case ast.Subscript(value=amount, slice=size):
            return _value(amount) * _value(size)
        case ast.BinOp(op=ast.Div() | ast.Pow(), right=ast.Subscript()):
            raise ValueError("a unit belongs to the number before it. For a whole formula, write `(100 / 4)%`")
        case ast.BinOp(left=left, op=op, right=right):
            return _BINARY[type(op)](_value(left), _value(right))
    raise SyntaxError
