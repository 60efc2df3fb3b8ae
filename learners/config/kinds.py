"""What kind of value a factory's argument takes. Its annotation decides, and its name only where that cannot."""

import enum
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Sequence

import optax


class Kind(enum.Enum):
    NUMBER = enum.auto()
    """Or a schedule. For a registered factory, any plain data."""
    NUMBER_OR_DURATION = enum.auto()
    INTEGER = enum.auto()
    DURATION = enum.auto()
    BOOLEAN = enum.auto()
    TEXT = enum.auto()
    DTYPE = enum.auto()
    MASK = enum.auto()
    OPTIMIZER = enum.auto()
    FUNCTION = enum.auto()
    DURATIONS = enum.auto()
    SCHEDULES = enum.auto()
    SCALES_BY_STEP = enum.auto()
    MATRIX_AXES = enum.auto()
    AXES = enum.auto()


# No type says that an integer counts steps, and optax annotates masks as `Any` and many counts as arrays.
_BY_NAME = {
    **dict.fromkeys(("k", "key", "seed", "ns_steps", "accumulation_size", "stack_axis"), Kind.INTEGER),
    **dict.fromkeys(("decay_offset", "step_offset"), Kind.INTEGER),
    **dict.fromkeys(("transition_begin", "update_proj_gap", "patience", "cooldown"), Kind.DURATION),
    **dict.fromkeys(("start_step", "period", "sync_period", "precondition_period"), Kind.DURATION),
    **dict.fromkeys(("boundaries", "milestones"), Kind.DURATIONS),
    "schedules": Kind.SCHEDULES,
    "boundaries_and_scales": Kind.SCALES_BY_STEP,
    "muon_weight_dimension_numbers": Kind.MATRIX_AXES,
}


def parameters(factory: Callable[..., object]) -> list[inspect.Parameter]:
    """The factory's parameters, with the annotations that are written as text evaluated where they can be."""
    scope = getattr(inspect.unwrap(getattr(factory, "func", factory)), "__globals__", {})

    def evaluated(parameter: inspect.Parameter) -> inspect.Parameter:
        if not isinstance(parameter.annotation, str):
            return parameter

        def holder() -> None: ...

        holder.__annotations__ = {"it": parameter.annotation}
        try:
            return parameter.replace(annotation=inspect.get_annotations(holder, globals=scope, eval_str=True)["it"])
        except (NameError, AttributeError, SyntaxError, TypeError):  # such as a name imported for type checkers alone
            wraps_optimizer = "GradientTransformation" in str(parameter.annotation)
            return parameter.replace(annotation=optax.GradientTransformation if wraps_optimizer else parameter.empty)

    return [evaluated(parameter) for parameter in inspect.signature(factory).parameters.values()]


def by_name(name: str) -> Kind:
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name.endswith("mask"):
        return Kind.MASK
    if "dtype" in name:
        return Kind.DTYPE
    return Kind.DURATION if name.endswith("_steps") else Kind.NUMBER


def of(name: str, parameter: inspect.Parameter, built_in: bool) -> Kind:
    members, named = _members(parameter.annotation) - {types.NoneType}, by_name(name)
    if any(_is_subclass(member, optax.GradientTransformation) for member in members):
        return Kind.OPTIMIZER
    if built_in and len(members) == 1 and _is_function(*members):
        return Kind.FUNCTION
    if built_in and members == {int, Sequence}:
        return Kind.AXES
    if members == {bool}:
        return Kind.BOOLEAN
    if members == {int}:
        return Kind.DURATION if named is Kind.DURATION else Kind.INTEGER
    if float in members and int not in members:
        return Kind.NUMBER_OR_DURATION if named is Kind.DURATION else Kind.NUMBER
    if members <= {str, typing.Literal}:
        return Kind.DTYPE if named is Kind.DTYPE else Kind.TEXT
    if named is not Kind.NUMBER:
        return named
    if isinstance(parameter.default, bool):
        return Kind.BOOLEAN
    return Kind.TEXT if _takes_text(parameter.annotation) else Kind.NUMBER


def takes_list(parameter: inspect.Parameter) -> bool:
    return not _members(parameter.annotation).isdisjoint({tuple, Sequence, Iterable})


def takes_none(parameter: inspect.Parameter) -> bool:
    return parameter.default is None or types.NoneType in _members(parameter.annotation)


def _members(annotation: object) -> set[object]:
    """The types of a union, without their arguments."""
    origin = typing.get_origin(annotation)
    if origin in (typing.Union, types.UnionType):
        return {member for argument in typing.get_args(annotation) for member in _members(argument)}
    return {origin or annotation}


def _takes_text(annotation: object) -> bool:
    if annotation is str or typing.get_origin(annotation) is typing.Literal:
        return True
    return typing.get_origin(annotation) is not dict and any(map(_takes_text, typing.get_args(annotation)))


def _is_function(member: object) -> bool:
    return member is Callable or (inspect.isclass(member) and "__call__" in vars(member))


def _is_subclass(member: object, base: type) -> bool:
    return inspect.isclass(member) and issubclass(member, base)
