"""Works out, from a factory's signature, which kind of value each of its arguments takes in a config.

An argument's annotation decides. Its name counts only where the annotation is missing or says too little.
"""

import enum
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import optax


class Kind(enum.Enum):
    """A kind of value that an argument takes."""

    NUMBER = enum.auto()
    """A number, a schedule or an input. For a registered factory, any plain data."""
    NUMBER_OR_DURATION = enum.auto()
    INTEGER = enum.auto()
    DURATION = enum.auto()
    BOOLEAN = enum.auto()
    TEXT = enum.auto()
    DTYPE = enum.auto()
    MASK = enum.auto()
    OPTIMIZER = enum.auto()
    FUNCTION = enum.auto()
    """A Python function, which no config can give."""
    DURATIONS = enum.auto()
    SCHEDULES = enum.auto()
    SCALES_BY_STEP = enum.auto()
    MATRIX_AXES = enum.auto()
    AXES = enum.auto()
    BLOCKS = enum.auto()


# No type says that an integer counts steps, and optax annotates masks as `Any` and many counts as arrays.
_KIND_BY_NAME = {
    **dict.fromkeys(("k", "key", "seed", "ns_steps", "accumulation_size", "stack_axis"), Kind.INTEGER),
    **dict.fromkeys(("decay_offset", "step_offset"), Kind.INTEGER),
    **dict.fromkeys(("transition_begin", "update_proj_gap", "patience", "cooldown"), Kind.DURATION),
    **dict.fromkeys(("start_step", "period", "sync_period", "precondition_period"), Kind.DURATION),
    **dict.fromkeys(("boundaries", "milestones"), Kind.DURATIONS),
    "schedules": Kind.SCHEDULES,
    "boundaries_and_scales": Kind.SCALES_BY_STEP,
    "muon_weight_dimension_numbers": Kind.MATRIX_AXES,
}


def parameters_of(factory: Callable[..., object]) -> list[inspect.Parameter]:
    """Returns the factory's parameters, with the annotations that are written as text evaluated.

    They are evaluated one by one, since some may use names that exist only for type checkers.
    """
    function = inspect.unwrap(getattr(factory, "func", factory))  # a `functools.partial` has its function in `func`
    namespace = getattr(function, "__globals__", {})
    return [
        parameter.replace(annotation=_evaluate_annotation(parameter.annotation, namespace))
        for parameter in inspect.signature(factory).parameters.values()
    ]


def _evaluate_annotation(annotation: object, namespace: dict[str, Any]) -> object:
    if not isinstance(annotation, str):
        return annotation
    # `get_type_hints` takes no single annotation, only an object that has some.
    holder = types.SimpleNamespace(__annotations__={"argument": annotation})
    try:
        return typing.get_type_hints(holder, namespace)["argument"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        if "GradientTransformation" in annotation:
            return optax.GradientTransformation
        return inspect.Parameter.empty


def kind_by_name(name: str) -> Kind:
    """Returns the kind that an argument's name suggests, which is `NUMBER` if it suggests nothing."""
    if name in _KIND_BY_NAME:
        return _KIND_BY_NAME[name]
    if name.endswith("mask"):
        return Kind.MASK
    if "dtype" in name:
        return Kind.DTYPE
    if name.endswith("_steps"):
        return Kind.DURATION
    return Kind.NUMBER


def kind_of(name: str, parameter: inspect.Parameter, is_built_in: bool) -> Kind:
    """Returns the kind of the argument `name`. For an argument that goes to `**kwargs`, that is the `parameter`."""
    allowed_types = _union_members(parameter.annotation) - {types.NoneType}
    if any(_is_transformation(allowed) for allowed in allowed_types):
        return Kind.OPTIMIZER
    if is_built_in:
        if len(allowed_types) == 1 and _is_function(*allowed_types):
            return Kind.FUNCTION
        if name == "split":
            return Kind.BLOCKS
        if allowed_types == {int, Sequence}:
            return Kind.AXES

    # A plain annotation decides, and the name only refines it.
    suggested = kind_by_name(name)
    if allowed_types == {bool}:
        return Kind.BOOLEAN
    if allowed_types == {int}:
        return Kind.DURATION if suggested is Kind.DURATION else Kind.INTEGER
    if float in allowed_types and int not in allowed_types:
        return Kind.NUMBER_OR_DURATION if suggested is Kind.DURATION else Kind.NUMBER
    if allowed_types <= {str, typing.Literal}:
        return Kind.DTYPE if suggested is Kind.DTYPE else Kind.TEXT

    # The annotation is missing or broad, so the name decides, and then the default.
    if suggested is not Kind.NUMBER:
        return suggested
    if isinstance(parameter.default, bool):
        return Kind.BOOLEAN
    return Kind.TEXT if _takes_text(parameter.annotation) else Kind.NUMBER


def takes_list(parameter: inspect.Parameter) -> bool:
    return not _union_members(parameter.annotation).isdisjoint({tuple, Sequence, Iterable})


def takes_none(parameter: inspect.Parameter) -> bool:
    return parameter.default is None or types.NoneType in _union_members(parameter.annotation)


def _union_members(annotation: object) -> set[object]:
    """Returns the types of a union without their arguments, such as `{int, list}` for `int | list[str]`."""
    origin = typing.get_origin(annotation)
    if origin not in (typing.Union, types.UnionType):
        return {origin or annotation}
    members = set()
    for alternative in typing.get_args(annotation):
        members |= _union_members(alternative)
    return members


def _takes_text(annotation: object) -> bool:
    """Returns whether `str` or a `Literal` occurs anywhere in the annotation, other than within a dict."""
    origin = typing.get_origin(annotation)
    if annotation is str or origin is typing.Literal:
        return True
    if origin is dict:
        return False
    return any(_takes_text(argument) for argument in typing.get_args(annotation))


def _is_function(annotation: object) -> bool:
    """Returns whether the annotation is `Callable`, or a class that defines `__call__`, as a protocol may."""
    return annotation is Callable or (inspect.isclass(annotation) and "__call__" in vars(annotation))


def _is_transformation(annotation: object) -> bool:
    return inspect.isclass(annotation) and issubclass(annotation, optax.GradientTransformation)
