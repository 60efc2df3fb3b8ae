"""Works out formulas such as `4e-3 / 8` or `100% - 2 epochs` from their syntax tree. Nothing is ever executed."""

import ast
import math
import operator
import re
from collections.abc import Callable

# An operator needs spaces around it, so that a path or a regex such as `blocks/0` or `[0-7]` is never a formula.
_SPACED_OPERATOR = re.compile(r" (\*\*|[-+*/]) ")
_FORMULA_CHARACTERS = re.compile(r"[-+*/()\d.eE_ ]+")
_UNIT = re.compile(r"(?<=[\d)]) ?(%|epochs?|steps?)", re.IGNORECASE)
_BINARY_OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
}


def count_operators(text: str) -> int:
    return len(_SPACED_OPERATOR.findall(text))


def is_formula(text: str) -> bool:
    """Returns whether the text has an operator, and consists only of numbers, operators and the units of durations."""
    if count_operators(text) == 0:
        return False
    without_units = _UNIT.sub("", text)
    return _FORMULA_CHARACTERS.fullmatch(without_units) is not None


def has_unit(text: str) -> bool:
    return _UNIT.search(text) is not None


def evaluate(text: str, steps_in: Callable[[str], float] | None = None) -> float:
    """Returns the value of a formula. `steps_in(unit)` gives the size of a unit; without it, units are refused."""
    expression = text
    if steps_in is not None:
        # `2 epochs` becomes `2[500.0]`. As a subscript, a unit binds to the number or the parentheses just before it.
        expression = _UNIT.sub(lambda unit: f"[{steps_in(unit[1].lower())}]", text)
    try:
        if has_unit(expression):
            raise ValueError("this is no duration, so it takes no unit")
        tree = ast.parse(expression.strip(), mode="eval")
        return _evaluate_node(tree.body)
    except (SyntaxError, KeyError, RecursionError, MemoryError):
        raise ValueError(f"cannot work out {text!r}. A formula has numbers, + - * / **, and parentheses.") from None
    except (ArithmeticError, ValueError) as error:
        raise ValueError(f"cannot work out {text!r}: {error}.") from None


def _evaluate_node(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int(number) | float(number)):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate_node(operand)
        case ast.Subscript(value=amount, slice=unit_size):
            return _evaluate_node(amount) * _evaluate_node(unit_size)
        case ast.BinOp(op=ast.Div() | ast.Pow(), right=ast.Subscript()):
            raise ValueError("a unit belongs to the number before it. For a whole formula, write `(100 / 4)%`")
        case ast.BinOp(left=left, op=op, right=right):
            apply = _BINARY_OPERATORS[type(op)]
            return apply(_evaluate_node(left), _evaluate_node(right))
    raise SyntaxError
