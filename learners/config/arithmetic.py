"""Formulas such as `0.01 / (512 / 256)`, worked out from their syntax tree. Nothing is executed."""

import ast
import math
import operator
import re
from collections.abc import Callable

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
