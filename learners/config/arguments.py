"""Reads `{name: ..., argument: ...}` mappings into optimizers, schedules and constraints.

The name is looked up in the registry, each argument is checked against the factory's signature, and the result is
tried on abstract values. Throughout, `raw` is a value as the config gives it.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from learners.config import argument_kinds, registry, trial, values
from learners.config.argument_kinds import Kind
from learners.config.calls import LEVELS, Chain, Constraint, Input, Pairs, Scalar, Schedule, TransformSpec
from learners.config.selector import Blocks, MatrixAxes, Selector
from learners.config.values import Bounds, Problems, Scope, read_each
from learners.errors import suggest

_MINIMUM = {
    **dict.fromkeys(("transition_steps", "decay_steps", "update_proj_gap", "k", "ns_steps"), 1),
    **dict.fromkeys(("period", "sync_period", "precondition_period"), 1),
    "max_factor_size": 0,
}
# These counts cost time or memory in the trial, and so already as the config is read.
_MAXIMUM = {"ns_steps": 100, "num_betas": 100, "memory_size": 10_000}
_BOUNDS = {
    **dict.fromkeys(("learning_rate", "weight_decay", "weight_decay_rate", "eps", "eps_root"), values.NON_NEGATIVE),
    **dict.fromkeys(("b1", "b2", "b3", "beta", "betas", "momentum", "factor_decay"), values.BELOW_ONE),
    **dict.fromkeys(("decay", "rho"), values.UNIT),
    **dict.fromkeys(("initial_scale", "initial_accumulator_value"), values.NON_NEGATIVE),
    "max_norm": Bounds(0, open_low=True),
    "norm": values.POSITIVE,
}
_MISSING = inspect.Parameter.empty
"""Stands for the value of a required argument that the config leaves out."""


def read_scalar(raw: Any, scope: Scope, bounds: Bounds = values.ANY, **implied: int) -> Scalar:
    """Reads a hyperparameter: a number, a schedule or an input.

    The `implied` arguments, such as an average's `period`, go to a built-in schedule that takes them and lacks them.
    """
    if not isinstance(raw, Mapping):
        return bounds.check(values.number(raw))
    if _is_input(raw):
        return _read_input(raw, scope, bounds, implied)
    name, factory = _find_factory(raw, registry.SCHEDULES, "schedule")
    if registry.is_built_in(name, factory):
        defaults = {key: value for key, value in implied.items() if key in inspect.signature(factory).parameters}
        raw = defaults | dict(raw)
    arguments = _ArgumentReader(name, factory, scope, schedule_bounds=bounds).read(raw)
    schedule = Schedule(name, arguments, factory, bounds)
    trial.try_schedule(schedule)
    return schedule


def _is_input(raw: Any) -> bool:
    return isinstance(raw, Mapping) and "input" in raw and "name" not in raw


def _read_input(raw: Mapping[Any, Any], scope: Scope, bounds: Bounds, implied: dict[str, int]) -> Input:
    """Reads `{input: NAME, times: ...}`, and checks the input's default against the bounds."""

    def read_field(key: Any, value: Any) -> Any:
        if key == "times":
            return read_scalar(value, scope, values.FINITE, **implied)
        if key != "input":
            raise ValueError(values.unknown_key(key, ("input", "times")))
        if not isinstance(value, str) or value not in scope.inputs:
            raise ValueError(f"`inputs` at the top of the config declares no {value!r}. {suggest(value, scope.inputs)}")
        return value

    fields = read_each(raw.items(), read_field)
    hyperparameter = Input(fields["input"], fields.get("times", 1), bounds)
    default = scope.inputs[hyperparameter.name]
    if default is not None:
        try:
            hyperparameter.check(default)
        except ValueError as error:
            raise Problems([(("input",), str(error))]) from None
    return hyperparameter


def read_constraint(raw: Any, scope: Scope) -> Constraint:
    """Reads a constraint, whose mapping holds the keys of a selector beside the factory's arguments."""
    name, factory = _find_factory(raw, registry.CONSTRAINTS, "constraint")
    raw_selector = {key: raw[key] for key in Selector.model_fields if key in raw}
    raw_arguments = {key: raw[key] for key in raw if key not in Selector.model_fields}
    selector = Selector.model_validate(raw_selector)
    arguments = _ArgumentReader(name, factory, scope).read(raw_arguments)
    constraint = Constraint(name, arguments, factory, selector, registry.traits_of_constraint(name))
    trial.try_constraint(constraint)
    return constraint


def read_chain(raw: Any, scope: Scope) -> Chain:
    """Reads one optimizer, or a list of transformations."""
    if not isinstance(raw, list):
        return Chain((_read_transform(raw, scope),))
    if not raw:
        raise ValueError("a chain needs at least one optimizer.")
    return Chain(_read_list(raw, lambda item: _read_transform(item, scope)))


def _read_transform(raw: Any, scope: Scope) -> TransformSpec:
    name, factory = _find_factory(raw, registry.OPTIMIZERS, "optimizer")
    arguments = _ArgumentReader(name, factory, scope).read(raw)
    transform = TransformSpec(name, arguments, factory, registry.traits_of(name))
    return trial.try_transform(transform)


def _find_factory(raw: Any, is_built_in: dict[str, registry.Factory], noun: str) -> tuple[str, registry.Factory]:
    """Returns the name that the mapping gives, in lower case, and the factory of that name."""
    if not isinstance(raw, Mapping) or not isinstance(raw.get("name"), str):
        raise ValueError(f"expected a mapping that names the {noun}, as in {{name: ..., argument: ...}}; got {raw!r}.")
    name = raw["name"].strip().lower()
    try:
        return name, registry.lookup(name, is_built_in, noun)
    except ValueError as error:
        raise Problems([(("name",), str(error))]) from None


class _ArgumentReader:
    """Reads the arguments of one factory.

    For a schedule, `schedule_bounds` are the bounds of the hyperparameter that it sets. Otherwise they are None.
    """

    def __init__(
        self, name: str, factory: registry.Factory, scope: Scope, schedule_bounds: Bounds | None = None
    ) -> None:
        self.factory_name = name
        self.scope = scope
        self.schedule_bounds = schedule_bounds
        self.is_built_in = registry.is_built_in(name, factory)
        self.parameters: dict[str, inspect.Parameter] = {}
        self.kwargs_parameter: inspect.Parameter | None = None
        for parameter in argument_kinds.parameters_of(factory):
            is_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if is_keyword and not parameter.name.startswith("_"):
                self.parameters[parameter.name] = parameter
            elif parameter.kind is parameter.VAR_KEYWORD:
                self.kwargs_parameter = parameter

    def read(self, raw: Mapping[Any, Any]) -> Pairs:
        """Returns the checked arguments, sorted by name."""
        raw_arguments = {key: value for key, value in raw.items() if key != "name"}
        for name, parameter in self.parameters.items():
            if parameter.default is parameter.empty:
                raw_arguments.setdefault(name, _MISSING)
        arguments = read_each(raw_arguments.items(), self._read_argument)
        return Pairs(sorted(arguments.items()))

    def _read_argument(self, name: Any, raw: Any) -> Any:
        parameter = self._find_parameter(name)
        kind = argument_kinds.kind_of(name, parameter, self.is_built_in)
        if kind is Kind.FUNCTION:
            raise ValueError("this takes a Python function. Wrap the factory and add it with `learners.register`.")
        if raw is _MISSING:
            raise ValueError(f"{self.factory_name} needs this argument.")

        may_be_none = argument_kinds.takes_none(parameter) or kind is Kind.MASK or not self.is_built_in
        if may_be_none and values.is_none(raw):
            return None
        is_single_kind = kind in (Kind.NUMBER, Kind.TEXT, Kind.SCALES_BY_STEP)
        if self.is_built_in and is_single_kind and isinstance(raw, list) and not argument_kinds.takes_list(parameter):
            expected = "a number" if kind is Kind.NUMBER else "one value"
            raise ValueError(f"expected {expected}, got the list {raw!r}.")
        return self._read_kind(kind, name, raw, parameter.default)

    def _find_parameter(self, name: Any) -> inspect.Parameter:
        if name in self.parameters:
            return self.parameters[name]
        if self.kwargs_parameter is not None and isinstance(name, str):
            return self.kwargs_parameter
        if self.factory_name in ("muon", "normuon") and str(name).startswith("adam_"):
            raise ValueError("this Muon hands no leaf to Adam. Route those leaves to an `adamw` learner.")
        raise ValueError(values.unknown_key(name, self.parameters, f"argument of {self.factory_name}"))

    def _read_kind(self, kind: Kind, name: str, raw: Any, default: object) -> Any:
        match kind:
            case Kind.MASK:
                return raw if isinstance(raw, bool) else Selector.model_validate(raw)
            case Kind.MATRIX_AXES:
                return _read_list(_as_list(raw), MatrixAxes.model_validate)
            case Kind.BLOCKS:
                return _read_list(_as_list(raw), Blocks.model_validate)
            case Kind.AXES:
                return _read_list(raw, values.integer) if isinstance(raw, list) else values.integer(raw)
            case Kind.DTYPE if self.is_built_in and name == "ns_dtype":
                return values.iteration_type(raw)
            case Kind.DTYPE:
                return values.float_type(raw)
            case Kind.OPTIMIZER:
                return read_chain(raw, self.scope)
            case Kind.BOOLEAN:
                return values.boolean(raw)
            case Kind.INTEGER:
                return self._read_integer(name, raw)
            case Kind.DURATION:
                return self._read_duration(name, raw)
            case Kind.NUMBER_OR_DURATION if values.is_duration(raw):
                return self.scope.steps(raw)
            case Kind.DURATIONS:
                return _read_list(raw, self.scope.steps)
            case Kind.SCHEDULES:
                return _read_list(raw, self._read_joined_schedule)
            case Kind.SCALES_BY_STEP if isinstance(raw, Mapping):
                return self._read_scales_by_step(raw)
        takes_text = kind is Kind.TEXT or not self.is_built_in
        return self._read_data(name, raw, takes_text, default)

    def _read_integer(self, name: str, raw: Any) -> int:
        value = values.integer(raw)
        if not self.is_built_in:
            return value
        if name in _MAXIMUM and value > _MAXIMUM[name]:
            raise ValueError(f"must be at most {_MAXIMUM[name]:,}, got {raw!r}.")
        if name in _MINIMUM:
            return values.integer(raw, least=_MINIMUM[name])
        return value

    def _read_duration(self, name: str, raw: Any) -> int:
        if name == "transition_steps" and self.factory_name in ("linear_schedule", "polynomial_schedule"):
            return self.scope.steps(raw)  # 0 steps leave the transition out
        return self.scope.steps(raw, least=_MINIMUM.get(name, 0))

    def _read_joined_schedule(self, raw: Any) -> Scalar:
        """Reads one of the schedules within `join_schedules`, where a bare number is a constant."""
        if not isinstance(raw, Mapping):
            raw = {"name": "constant_schedule", "value": raw}
        return read_scalar(raw, self.scope, self.schedule_bounds or values.ANY)

    def _read_scales_by_step(self, raw: Mapping[Any, Any]) -> Pairs:
        """Reads a mapping from durations to factors, and returns it in the order of the steps."""

        def read_boundary(duration: Any, scale: Any) -> tuple[int, float]:
            return self.scope.steps(duration), values.number(scale)

        boundaries = read_each(raw.items(), read_boundary).values()
        distinct_steps = {step for step, _ in boundaries}
        if len(distinct_steps) < len(boundaries):
            raise ValueError("two boundaries fall on the same step. Merge them into one.")
        return Pairs(sorted(boundaries))

    def _read_data(self, name: str, raw: Any, takes_text: bool, default: object) -> Any:
        """Reads a value of no special kind: a hyperparameter, text, or a list or mapping of such values."""
        if isinstance(raw, list):
            return _read_list(raw, lambda item: self._read_data(name, item, takes_text, default))
        takes_mapping = name == "cosine_kwargs" or not self.is_built_in
        if takes_mapping and self._is_plain_mapping(raw):
            return Pairs(read_each(raw.items(), self._read_mapping_entry).items())
        if isinstance(raw, bool) and not self.is_built_in:
            return raw
        if isinstance(raw, str) and takes_text:
            try:
                return values.number(raw)
            except ValueError:
                return raw

        bounds = self._bounds_of(name, default)
        is_schedule = self.schedule_bounds is not None
        if not is_schedule:
            return read_scalar(raw, self.scope, bounds)
        if _is_input(raw):
            raise ValueError("a schedule's arguments are numbers. Scale it with {input: NAME, times: SCHEDULE}.")
        return bounds.check(values.number(raw))

    def _is_plain_mapping(self, raw: Any) -> bool:
        """Returns whether the value is a mapping that is neither a schedule nor an input."""
        if not isinstance(raw, Mapping) or "name" in raw:
            return False
        # In a config that declares no inputs, `input` is a key like any other.
        return not (self.scope.inputs and _is_input(raw))

    def _read_mapping_entry(self, key: object, raw: Any) -> Any:
        """Reads an entry of a plain mapping. It has no annotation, so its key decides its kind."""
        name = str(key)
        return self._read_kind(argument_kinds.kind_by_name(name), name, raw, default=None)

    def _bounds_of(self, name: str, default: object) -> Bounds:
        if self.schedule_bounds is not None and name in LEVELS:
            return self.schedule_bounds
        if not self.is_built_in:
            return values.ANY
        if name == "beta" and "optimistic" in self.factory_name:  # there it is no decay rate
            return values.ANY
        if self.factory_name == "add_decayed_weights":  # placed after the rate, its decay must be negative
            return values.FINITE
        bounds = _BOUNDS.get(name, values.ANY)
        if bounds is values.BELOW_ONE and default == 1:  # the factory's own default must be allowed
            return values.UNIT
        return bounds


def _as_list(raw: Any) -> list[Any]:
    return raw if isinstance(raw, list) else [raw]


def _read_list(raw: Any, read_item: Callable[[Any], Any]) -> tuple[Any, ...]:
    """Reads every item of a list, and reports each mistake with its index."""
    if not isinstance(raw, list):
        raise ValueError(f"expected a list, got {raw!r}.")
    items_by_index = read_each(enumerate(raw), lambda _, item: read_item(item))
    return tuple(items_by_index.values())
