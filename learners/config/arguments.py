"""Reads `{name: ...}` mappings, checking each argument against the factory's signature.

An argument's annotation decides what kind of value it takes, and its name only where that cannot.
"""

import enum
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import optax

from learners.config import registry, trial, values
from learners.config.calls import LEVELS, Chain, Constraint, Input, Pairs, Scalar, Schedule, TransformSpec
from learners.config.selector import Blocks, MatrixAxes, Selector
from learners.config.values import Bounds, Problems, Scope, read_each
from learners.errors import suggest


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
    BLOCKS = enum.auto()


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


def _parameters(factory: Callable[..., object]) -> list[inspect.Parameter]:
    """With the annotations that are written as text evaluated, one by one: some may be for type checkers alone."""
    scope, found = getattr(inspect.unwrap(getattr(factory, "func", factory)), "__globals__", {}), []
    for parameter in inspect.signature(factory).parameters.values():
        hint = parameter.annotation
        try:
            holder = types.SimpleNamespace(__annotations__={"it": hint})
            hint = typing.get_type_hints(holder, scope)["it"] if isinstance(hint, str) else hint
        except (NameError, AttributeError, SyntaxError, TypeError):
            hint = optax.GradientTransformation if "GradientTransformation" in hint else parameter.empty
        found.append(parameter.replace(annotation=hint))
    return found


def _kind_by_name(name: str) -> Kind:
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name.endswith("mask"):
        return Kind.MASK
    if "dtype" in name:
        return Kind.DTYPE
    return Kind.DURATION if name.endswith("_steps") else Kind.NUMBER


def _kind_of(name: str, parameter: inspect.Parameter, built_in: bool) -> Kind:
    members, named = _members(parameter.annotation) - {types.NoneType}, _kind_by_name(name)
    if any(_is_subclass(member, optax.GradientTransformation) for member in members):
        return Kind.OPTIMIZER
    if built_in and len(members) == 1 and _is_function(*members):
        return Kind.FUNCTION
    if built_in and name == "split":
        return Kind.BLOCKS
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


def _takes_list(parameter: inspect.Parameter) -> bool:
    return not _members(parameter.annotation).isdisjoint({tuple, Sequence, Iterable})


def _takes_none(parameter: inspect.Parameter) -> bool:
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


_LEAST = {
    **dict.fromkeys(("transition_steps", "decay_steps", "update_proj_gap", "k", "ns_steps"), 1),
    **dict.fromkeys(("period", "sync_period", "precondition_period"), 1),
    "max_factor_size": 0,
}
_MOST = {"ns_steps": 100, "num_betas": 100, "memory_size": 10_000}
"""Each costs time or memory as the config is read."""
_BOUNDS = {
    **dict.fromkeys(("learning_rate", "weight_decay", "weight_decay_rate", "eps", "eps_root"), values.NON_NEGATIVE),
    **dict.fromkeys(("b1", "b2", "b3", "beta", "betas", "momentum", "factor_decay"), values.BELOW_ONE),
    **dict.fromkeys(("decay", "rho"), values.UNIT),
    **dict.fromkeys(("initial_scale", "initial_accumulator_value"), values.NON_NEGATIVE),
    "max_norm": Bounds(0, open_low=True),
    "norm": values.POSITIVE,
}


def read_scalar(raw: Any, scope: Scope, bounds: Bounds = values.ANY, **implied: int) -> Scalar:
    """A number, a schedule or an input. `implied` arguments go to a schedule that takes them."""
    if not isinstance(raw, Mapping):
        return bounds.check(values.number(raw))
    if _is_input(raw):
        return _read_input(raw, scope, bounds, implied)
    name, factory = _factory(raw, registry.SCHEDULES, "schedule")
    if registry.is_built_in(name, factory):
        raw = {key: value for key, value in implied.items() if key in inspect.signature(factory).parameters} | dict(raw)
    schedule = Schedule(name, _Reader(name, factory, scope, bounds).read(raw), factory, bounds)
    trial.try_schedule(schedule)
    return schedule


def _is_input(raw: Any) -> bool:
    return isinstance(raw, Mapping) and "input" in raw and "name" not in raw


def _read_input(raw: Mapping[Any, Any], scope: Scope, bounds: Bounds, implied: dict[str, int]) -> Input:
    def read(key: Any, value: Any) -> Any:
        if key == "times":
            return read_scalar(value, scope, values.FINITE, **implied)
        if key != "input":
            raise ValueError(values.unknown_key(key, ("input", "times")))
        if not isinstance(value, str) or value not in scope.inputs:
            raise ValueError(f"`inputs` at the top of the config declares no {value!r}. {suggest(value, scope.inputs)}")
        return value

    given = read_each(raw.items(), read)
    found = Input(given["input"], given.get("times", 1), bounds)
    default = scope.inputs[found.name]
    if default is not None:
        read_each([("input", default)], lambda _, value: found.check(value))
    return found


def read_constraint(raw: Any, scope: Scope) -> Constraint:
    name, factory = _factory(raw, registry.CONSTRAINTS, "constraint")
    selector = Selector.model_validate({key: raw[key] for key in Selector.model_fields if key in raw})
    arguments = _Reader(name, factory, scope, None).read({k: raw[k] for k in raw if k not in Selector.model_fields})
    constraint = Constraint(name, arguments, factory, selector, registry.traits_of_constraint(name))
    trial.try_constraint(constraint)
    return constraint


def read_chain(raw: Any, scope: Scope) -> Chain:
    if not isinstance(raw, list):
        return Chain((_read_link(raw, scope),))
    if not raw:
        raise ValueError("a chain needs at least one optimizer.")
    return Chain(tuple(read_each(enumerate(raw), lambda _, item: _read_link(item, scope)).values()))


def _read_link(raw: Any, scope: Scope) -> TransformSpec:
    name, factory = _factory(raw, registry.OPTIMIZERS, "optimizer")
    arguments = _Reader(name, factory, scope, None).read(raw)
    return trial.try_link(TransformSpec(name, arguments, factory, registry.traits_of(name)))


def _factory(raw: Any, built_in: dict[str, registry.Factory], noun: str) -> tuple[str, registry.Factory]:
    if not isinstance(raw, Mapping) or not isinstance(raw.get("name"), str):
        raise ValueError(f"expected a mapping that names the {noun}, as in {{name: ..., argument: ...}}; got {raw!r}.")
    name = raw["name"].strip().lower()
    try:
        return name, registry.lookup(name, built_in, noun)
    except ValueError as error:
        raise Problems([(("name",), str(error))]) from None


class _Reader:
    """Reads the arguments of one factory. `levels` bounds a schedule's values, and is None for an optimizer."""

    def __init__(self, name: str, factory: registry.Factory, scope: Scope, levels: Bounds | None) -> None:
        self.name, self.scope, self.levels = name, scope, levels
        self.built_in = registry.is_built_in(name, factory)
        everything = _parameters(factory)
        self.rest = next((p for p in everything if p.kind is p.VAR_KEYWORD), None)
        self.parameters = {
            p.name: p for p in everything if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name[0] != "_"
        }

    def read(self, raw: Mapping[Any, Any]) -> Pairs:
        given = {key: value for key, value in raw.items() if key != "name"}
        missing = [name for name, p in self.parameters.items() if p.default is p.empty and name not in given]
        arguments = read_each([*given.items(), *((name, inspect.Parameter.empty) for name in missing)], self._argument)
        return Pairs(sorted(arguments.items()))

    def _argument(self, name: Any, raw: Any) -> Any:
        parameter = self.parameters.get(name, self.rest if isinstance(name, str) else None)
        if parameter is None:
            if self.name in ("muon", "normuon") and str(name).startswith("adam_"):
                raise ValueError("this Muon hands no leaf to Adam. Route those leaves to an `adamw` learner.")
            raise ValueError(values.unknown_key(name, self.parameters, f"argument of {self.name}"))
        kind = _kind_of(name, parameter, self.built_in)
        if kind is Kind.FUNCTION:
            raise ValueError("this takes a Python function. Wrap the factory and add it with `learners.register`.")
        if raw is inspect.Parameter.empty:
            raise ValueError(f"{self.name} needs this argument.")
        if values.is_none(raw) and (_takes_none(parameter) or kind is Kind.MASK or not self.built_in):
            return None
        single = kind in (Kind.NUMBER, Kind.TEXT, Kind.SCALES_BY_STEP) and not _takes_list(parameter)
        if single and self.built_in and isinstance(raw, list):
            raise ValueError(f"expected {'a number' if kind is Kind.NUMBER else 'one value'}, got the list {raw!r}.")
        return self._by_kind(kind, name, raw, parameter.default)

    def _by_kind(self, kind: Kind, name: str, raw: Any, default: object) -> Any:
        match kind:
            case Kind.MASK:
                return raw if isinstance(raw, bool) else Selector.model_validate(raw)
            case Kind.MATRIX_AXES:
                return _each(raw if isinstance(raw, list) else [raw], MatrixAxes.model_validate)
            case Kind.BLOCKS:
                return _each(raw if isinstance(raw, list) else [raw], Blocks.model_validate)
            case Kind.AXES:
                return _each(raw, values.integer) if isinstance(raw, list) else values.integer(raw)
            case Kind.DTYPE if self.built_in and name == "ns_dtype":
                return values.iteration_type(raw)
            case Kind.DTYPE:
                return values.float_type(raw)
            case Kind.OPTIMIZER:
                return read_chain(raw, self.scope)
            case Kind.BOOLEAN:
                return values.boolean(raw)
            case Kind.INTEGER if self.built_in and values.integer(raw) > _MOST.get(name, 2**31):
                raise ValueError(f"must be at most {_MOST[name]:,}, got {raw!r}.")
            case Kind.INTEGER if self.built_in and name in _LEAST:
                return values.integer(raw, _LEAST[name])
            case Kind.INTEGER:
                return values.integer(raw)
            case Kind.DURATION:
                may_be_left_out = name == "transition_steps" and self.name in ("linear_schedule", "polynomial_schedule")
                return self.scope.steps(raw, 0 if may_be_left_out else _LEAST.get(name, 0))
            case Kind.NUMBER_OR_DURATION if values.is_duration(raw):
                return self.scope.steps(raw)
            case Kind.DURATIONS:
                return _each(raw, self.scope.steps)
            case Kind.SCHEDULES:
                return _each(raw, self._piece)
            case Kind.SCALES_BY_STEP if isinstance(raw, Mapping):
                return self._scales_by_step(raw)
        return self._value(name, raw, kind is Kind.TEXT or not self.built_in, default)

    def _scales_by_step(self, raw: Mapping[Any, Any]) -> Pairs:
        scales = read_each(raw.items(), lambda step, scale: (self.scope.steps(step), values.number(scale)))
        if len(dict(scales.values())) < len(scales):
            raise ValueError("two boundaries fall on the same step. Merge them into one.")
        return Pairs(sorted(scales.values()))

    def _value(self, name: str, raw: Any, takes_text: bool, default: object) -> Any:
        def entry(key: object, item: Any) -> Any:
            return self._by_kind(_kind_by_name(str(key)), str(key), item, None)

        if isinstance(raw, list):
            return _each(raw, lambda item: self._value(name, item, takes_text, default))
        is_plain = isinstance(raw, Mapping) and "name" not in raw and not (_is_input(raw) and self.scope.inputs)
        if is_plain and (name == "cosine_kwargs" or not self.built_in):
            return Pairs(read_each(raw.items(), entry).items())
        if isinstance(raw, bool) and not self.built_in:
            return raw
        if isinstance(raw, str) and takes_text:
            try:
                return values.number(raw)
            except ValueError:
                return raw
        if self.levels is not None and _is_input(raw):
            raise ValueError("a schedule's arguments are numbers. Scale it with {input: NAME, times: SCHEDULE}.")
        if self.levels is not None:
            return self._bounds(name, default).check(values.number(raw))
        return read_scalar(raw, self.scope, self._bounds(name, default))

    def _bounds(self, name: str, default: object) -> Bounds:
        if self.levels is not None and name in LEVELS:
            return self.levels
        if not self.built_in or (name == "beta" and "optimistic" in self.name):  # there it is no decay rate
            return values.ANY
        if self.name == "add_decayed_weights":  # after the rate, it takes a negative one to decay
            return values.FINITE
        bounds = _BOUNDS.get(name, values.ANY)
        return values.UNIT if bounds is values.BELOW_ONE and default == 1 else bounds

    def _piece(self, raw: Any) -> Scalar:
        """One of `join_schedules`' schedules, where a bare number is a constant."""
        piece = raw if isinstance(raw, Mapping) else {"name": "constant_schedule", "value": raw}
        return read_scalar(piece, self.scope, self.levels or values.ANY)


def _each(raw: Any, read: Callable[[Any], Any]) -> tuple[Any, ...]:
    if not isinstance(raw, list):
        raise ValueError(f"expected a list, got {raw!r}.")
    return tuple(read_each(enumerate(raw), lambda _, item: read(item)).values())
