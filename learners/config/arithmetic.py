"""Sums such as `0.01 / (512 / 256)`, worked out from their syntax tree. Nothing is executed."""

import ast
import math
import operator
import re
from collections.abc import Callable

# With spaces, so that a path or a regex such as `blocks/0` or `[0-7]` is never taken for a sum.
_SPACED_OPERATOR = re.compile(r" (\*\*|[-+*/]) ")
_CHARACTERS = re.compile(r"[-+*/()\d.eE_ ]+")
_BINARY: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
}


def has_operator(text: str) -> bool:
    return _SPACED_OPERATOR.search(text) is not None


def is_sum(text: str) -> bool:
    """Whether it consists of numbers and operators alone."""
    return has_operator(text) and _CHARACTERS.fullmatch(text) is not None


def evaluate(text: str) -> float:
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, KeyError, RecursionError, MemoryError):
        raise ValueError(f"cannot work out {text!r}. A sum has numbers, + - * / **, and parentheses.") from None
    except (ArithmeticError, ValueError) as error:
        raise ValueError(f"cannot work out {text!r}: {error}.") from None


def _value(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int(number) | float(number)):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand)
        case ast.BinOp(left=left, op=op, right=right):
            return _BINARY[type(op)](_value(left), _value(right))
    raise SyntaxError
