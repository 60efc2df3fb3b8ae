"""What a `{name: ..., argument: ...}` mapping becomes once it is checked: a factory with its arguments.

The factory is not called when the config is read. Each trace of a step builds its optimizers anew, with every
hyperparameter replaced by its value at a `Clock`. So `{name: adam, b1: SCHEDULE}` ends as `optax.adam(b1=NUMBER)`,
any argument can follow a schedule, and no hyperparameter is stored in the state.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from learners.config import registry
from learners.config.section import Section
from learners.config.selector import Selector
from learners.config.values import Bounds
from learners.optimizers.traits import Traits

LEVELS = ("value", "init_value", "peak_value", "end_value")
"""The arguments of a schedule that are values which it takes on, its *levels*."""
SNAPSHOT_SCHEDULES = ("uniform_average", "power_ema")
"""The schedules for an average's decay that count the average's snapshots."""
GAINS = ("learning_rate", "step_size", "step_size_fn")
"""The arguments that are factors on a whole update."""
_STATE_DTYPE_ARGUMENTS = ("mu_dtype", "accumulator_dtype", "dtype_momentum", "state_dtype")
_HALF_PRECISION = ("bfloat16", "float16", jnp.bfloat16, jnp.float16)


class Pairs(tuple[tuple[Any, Any], ...]):
    """A mapping as a tuple of its items, so that it can be hashed."""


@dataclasses.dataclass(frozen=True)
class Invocation:
    """A factory, with the arguments to call it with."""

    name: str
    arguments: Pairs
    factory: registry.Factory = dataclasses.field(repr=False)

    @property
    def is_registered(self) -> bool:
        return not registry.is_built_in(self.name, self.factory)

    def argument(self, name: str) -> Any:
        """Returns the value that the config gives for an argument, or else the factory's default, or else None."""
        arguments = dict(self.arguments)
        if name in arguments:
            return arguments[name]
        parameter = inspect.signature(self.factory).parameters.get(name)
        if parameter is None or parameter.default is parameter.empty:
            return None
        return parameter.default


class Clock(NamedTuple):
    """Everything that a hyperparameter's value depends on."""

    step: jax.Array
    inputs: Mapping[str, jax.Array]
    dtype: DTypeLike = jnp.float32
    """The type in which schedules are computed."""


def default_clock(defaults: Mapping[str, float]) -> Clock:
    """Returns a clock at step 0, with every input at its default."""
    step = jnp.zeros((), jnp.int32)
    inputs = {name: jnp.float32(value) for name, value in defaults.items()}
    return Clock(step, inputs)


@dataclasses.dataclass(frozen=True)
class Schedule(Invocation):
    """A hyperparameter that is a function of the step."""

    bounds: Bounds = dataclasses.field(repr=False)
    """The hyperparameter's bounds. The levels obey them, but a factor or a registered schedule may go past them."""

    def __call__(self, count: ArrayLike) -> jax.Array:
        """Returns the value at a step, as an optax schedule does. The schedule must read no input."""
        return self.at(Clock(jnp.asarray(count), {}))

    def at(self, clock: Clock) -> jax.Array:
        def resolve(value: Any) -> Any:
            if not isinstance(value, Varying):
                return value
            # `join_schedules` calls each of its pieces with a step that counts from the piece's own start.
            return lambda step: value.at(clock._replace(step=step))

        step = clock.step
        if clock.dtype == jnp.float64:
            step = jnp.astype(step, jnp.int64)  # dividing an int32 would give a float32
        schedule = self.factory(**_thaw(self.arguments, resolve))
        return jnp.asarray(schedule(step), clock.dtype)

    @property
    def levels(self) -> list[float]:
        """The values of the schedule that its arguments name. None are known for a registered schedule."""
        return [] if self.is_registered else list(_find_levels(self.arguments))

    @property
    def peak(self) -> float:
        """The schedule's largest absolute value, or 0 if its arguments do not tell."""
        if self.is_registered or self._may_pass_its_levels():
            return 0
        pieces = self.argument("schedules") or ()
        if not all(_has_known_peak(piece) for piece in pieces):
            return 0
        return _largest_size(self.levels)

    def _may_pass_its_levels(self) -> bool:
        """Returns whether an argument multiplies the schedule by more than 1."""
        factors = [scale for _, scale in self.argument("boundaries_and_scales") or ()]
        factors.append(self.argument("factor") or 1)
        factors.append(self.argument("alpha") or 1)
        if self.argument("end_value") is None:  # an `end_value` would cap the growth
            factors.append(self.argument("decay_rate") or 1)
        return _largest_size(factors) > 1


def _has_known_peak(piece: object) -> bool:
    """Returns whether the arguments tell the peak of a piece of `join_schedules`. That peak may truly be 0."""
    if not isinstance(piece, Schedule) or not piece.levels:
        return False
    return piece.peak != 0 or all(level == 0 for level in piece.levels)


def _largest_size(numbers: list[float]) -> float:
    return max((abs(number) for number in numbers), default=0)


def _find_levels(node: object) -> Iterator[float]:
    """Yields the levels among a schedule's arguments, and those of the schedules within them."""
    if isinstance(node, Schedule):
        yield from node.levels
    elif isinstance(node, Pairs):
        for name, value in node:
            if name in LEVELS and value is not None:
                yield value
            else:
                yield from _find_levels(value)
    elif isinstance(node, tuple):
        for item in node:
            yield from _find_levels(item)


@dataclasses.dataclass(frozen=True)
class Input:
    """A hyperparameter that the caller gives at run time, times a number or a schedule."""

    name: str
    times: "Scalar"
    bounds: Bounds = dataclasses.field(repr=False)
    """The hyperparameter's bounds, which can only be checked at run time."""

    def at(self, clock: Clock) -> jax.Array:
        return clock.inputs[self.name] * value_at(self.times, clock)

    def check(self, value: float) -> None:
        """Refuses a value of the input that is sure to put the hyperparameter out of bounds."""
        if not isinstance(self.times, Varying):
            self.bounds.check(value * self.times)


Varying = Schedule | Input
"""A hyperparameter that may change from step to step."""
Scalar = float | Varying
"""Any hyperparameter."""


def counts_snapshots(decay: Scalar) -> bool:
    """Returns whether an average's decay weighs each snapshot by how many came before it."""
    schedule = schedule_in(decay)
    return schedule is not None and schedule.name in SNAPSHOT_SCHEDULES


def by_snapshot(decay: Scalar) -> Scalar:
    """Returns a decay that `counts_snapshots` as a function of the number of snapshots, instead of the step."""
    if isinstance(decay, Input):
        return dataclasses.replace(decay, times=by_snapshot(decay.times))
    assert isinstance(decay, Schedule)
    # Without `start_step` and `period`, the schedule takes every step for a snapshot.
    arguments = Pairs((name, value) for name, value in decay.arguments if name in ("width", "exponent"))
    return dataclasses.replace(decay, arguments=arguments)


def constant(value: Scalar, otherwise: float) -> float:
    """Returns the hyperparameter if it is a number, and `otherwise` if it is a schedule or an input."""
    return otherwise if isinstance(value, Varying) else value


def largest_written(value: Scalar) -> float:
    """Returns the largest absolute value that the config writes for a hyperparameter.

    A schedule may grow past that value. For an input the config writes none, and the result is 0.
    """
    if isinstance(value, Schedule):
        return _largest_size(value.levels)
    return abs(constant(value, otherwise=0))


def value_at(value: Scalar, clock: Clock) -> jax.Array | float:
    """Returns a hyperparameter's value at a clock. Every hyperparameter is read through here."""
    return value.at(clock) if isinstance(value, Varying) else value


@dataclasses.dataclass(frozen=True)
class Constraint(Invocation):
    """A projection that the selected leaves pass through after each update."""

    selector: Selector
    traits: Traits = dataclasses.field(repr=False)

    def build(self, clock: Clock) -> Callable[[jax.Array], jax.Array]:
        """Returns the projection, with its hyperparameters as of this clock."""
        arguments = _thaw(self.arguments, lambda value: value_at(value, clock))
        projection: Callable[[jax.Array], jax.Array] = self.factory(**arguments)
        return projection


@dataclasses.dataclass(frozen=True)
class TransformSpec(Invocation):
    """One optimizer or transformation of a chain. A wrapper, such as `masked`, has a chain among its arguments."""

    traits: Traits = dataclasses.field(repr=False)
    has_state: bool = True
    """Whether the state holds any array. A trial finds that out for a built-in factory; for others it is assumed."""

    @property
    def is_built_in(self) -> bool:
        """Whether this transformation and all those within it are built in."""
        return not self.is_registered and all(inner.is_built_in for inner in self.nested())

    @property
    def leaf_by_leaf(self) -> bool:
        """Whether the leaves can be updated in separate groups, with the same result as all at once."""
        for transform in self.walk():
            traits = transform.traits
            if traits.elementwise:
                continue
            # A transformation that draws noise would draw the same for each group.
            if not transform.is_built_in or traits.couples_leaves or traits.draws_noise:
                return False
        return True

    def build(self, clock: Clock, bind: Callable[["TransformSpec"], dict[str, Any]]) -> optax.GradientTransformation:
        """Returns the optax transformation, with its hyperparameters as of this clock.

        `bind(transform)` gives the arguments that depend on the model, such as masks. They replace the config's.
        """

        def resolve(value: Any) -> Any:
            if isinstance(value, Chain):
                return value.build(clock, bind)
            return value_at(value, clock)

        arguments = _thaw(self.arguments, resolve) | bind(self)
        return self.factory(**arguments)

    def nested(self) -> Iterator["TransformSpec"]:
        """Yields the transformations that this one wraps directly."""
        for _, value in self.arguments:
            if isinstance(value, Chain):
                yield from value.transforms

    def walk(self) -> Iterator["TransformSpec"]:
        """Yields this transformation, and then those within it at any depth."""
        yield self
        for inner in self.nested():
            yield from inner.walk()

    @property
    def searches(self) -> bool:
        """Whether the transformation is or holds a line search, which evaluates the loss along the update."""
        if not self.is_built_in:
            return False
        # If the config leaves `linesearch` out, `lbfgs` has a default, which is an optax object and no `Chain`.
        has_default_search = not isinstance(self.argument("linesearch"), Chain | None)
        return self.traits.searches or has_default_search or any(inner.searches for inner in self.nested())

    def masks(self) -> dict[str, Selector]:
        """Returns the arguments that are a single selector, by name."""
        return {name: value for name, value in self.arguments if isinstance(value, Selector)}

    def selectors(self) -> list[Selector]:
        """Returns the selectors among the arguments, including those in lists, such as Muon's `split`."""
        arguments = [value for _, value in self.arguments]
        return [element for element in jax.tree.leaves(arguments) if isinstance(element, Selector)]

    def narrowing_arguments(self) -> list[str]:
        """Returns the names of the arguments that put some of the state into half precision."""
        return [name for name in _STATE_DTYPE_ARGUMENTS if self.argument(name) in _HALF_PRECISION]

    def names_a_state_type(self) -> bool:
        """Returns whether the config sets an argument such as `mu_dtype`."""
        arguments = dict(self.arguments)
        return any(arguments.get(name) is not None for name in _STATE_DTYPE_ARGUMENTS)

    @property
    def weight_decay(self) -> Scalar | None:
        decay: Scalar | None = self.argument("weight_decay") or self.argument("weight_decay_rate")
        return decay

    @property
    def gain(self) -> Scalar | None:
        """The factor on the whole update, such as the learning rate, or None if the transformation has none."""
        for name in GAINS:
            factor = self.argument(name)
            if isinstance(factor, int | Scalar):
                return factor
        return None

    @property
    def algorithm(self) -> str:
        """The name that says what the state means, such as `adam` or `schedule_free(sgd)`."""
        family = self.traits.family or self.name
        inner_algorithms = ",".join(inner.algorithm for inner in self.nested() if inner.has_state)
        return f"{family}({inner_algorithms})" if inner_algorithms else family


@dataclasses.dataclass(frozen=True)
class Chain:
    """Transformations that an update passes through in order, as in `optax.chain`."""

    transforms: tuple[TransformSpec, ...]

    def build(self, clock: Clock, bind: Callable[[TransformSpec], dict[str, Any]]) -> optax.GradientTransformation:
        return optax.chain(*(transform.build(clock, bind) for transform in self.transforms))

    def walk(self) -> Iterator[TransformSpec]:
        """Yields every transformation, with inner ones right after their wrapper."""
        for transform in self.transforms:
            yield from transform.walk()

    def selectors(self) -> list[Selector]:
        return [selector for transform in self.walk() for selector in transform.selectors()]

    @property
    def searches(self) -> bool:
        """Whether the chain has a line search."""
        return any(transform.searches for transform in self.transforms)

    def first_with(self, trait: str) -> str | None:
        """Returns the name of the first transformation that is known to have the trait, or None."""
        for transform in self.walk():
            if getattr(transform.traits, trait):
                return transform.name
        return None

    @property
    def rate(self) -> Scalar | None:
        """The first `learning_rate` in the chain, at any depth."""
        for transform in self.walk():
            rate = transform.argument("learning_rate")
            if isinstance(rate, int | Scalar):
                return rate
        return None

    @property
    def rate_schedules(self) -> list[Schedule]:
        """The schedules whose product says how the size of the updates changes over time.

        These are the scheduled gains at the top of the chain. If there are none, an inner optimizer's rate counts.
        """
        gain_schedules = [schedule_in(transform.gain) for transform in self.transforms]
        schedules = [schedule for schedule in gain_schedules if schedule is not None]
        if schedules:
            return schedules
        inner_schedule = schedule_in(self.rate)
        return [] if inner_schedule is None else [inner_schedule]


def schedule_in(value: Scalar | None) -> Schedule | None:
    """Returns the schedule that a hyperparameter is, or that multiplies its input."""
    if isinstance(value, Input):
        return schedule_in(value.times)
    return value if isinstance(value, Schedule) else None


def _thaw(value: Any, resolve: Callable[[Any], Any]) -> Any:
    """Turns stored arguments into those for a call: `Pairs` become dicts, and `resolve` maps each single value."""
    if isinstance(value, Pairs):
        return {key: _thaw(item, resolve) for key, item in value}
    if isinstance(value, tuple):
        return tuple(_thaw(item, resolve) for item in value)
    return resolve(value)


def find_varying(node: object, place: str = "") -> Iterator[tuple[str, Varying]]:
    """Yields the schedules and inputs in any part of a config, each after its dotted key."""
    if isinstance(node, Varying):
        yield place.lstrip("."), node
    elif isinstance(node, Constraint):
        yield from find_varying(node.arguments, place)
    elif isinstance(node, Chain):
        for transform in node.transforms:
            yield from find_varying(transform.arguments, f"{place}.{transform.name}")
    elif isinstance(node, Section | Pairs | dict):
        for key, child in dict(node).items():
            yield from find_varying(child, f"{place}.{key}")
    elif isinstance(node, tuple):
        for index, child in enumerate(node):
            yield from find_varying(child, f"{place}.{index}")


def find_inputs(node: object) -> Iterator[Input]:
    """Yields the inputs in any part of a config, including those within schedules and other inputs."""
    for _, value in find_varying(node):
        if isinstance(value, Input):
            yield value
            yield from find_inputs(value.times)
        else:
            yield from find_inputs(value.arguments)


def to_plain(value: Any) -> Any:
    """Returns any part of a config as the dicts, lists and scalars that would read back to it."""
    if isinstance(value, Section):
        return _section_to_plain(value)
    if isinstance(value, Chain):
        return to_plain(value.transforms if len(value.transforms) > 1 else value.transforms[0])
    if isinstance(value, Input):
        if value.times == 1:
            return {"input": value.name}
        return {"input": value.name, "times": to_plain(value.times)}
    if isinstance(value, Constraint):
        return {**to_plain(value.selector), "name": value.name, **to_plain(value.arguments)}
    if isinstance(value, Invocation):
        return {"name": value.name, **to_plain(value.arguments)}
    if isinstance(value, Pairs | dict):
        return {key: to_plain(item) for key, item in dict(value).items()}
    if isinstance(value, tuple | list):
        return [to_plain(item) for item in value]
    return value


def _section_to_plain(section: Section) -> dict[str, Any]:
    """Returns the keys of a section that differ from their defaults."""
    fields = type(section).model_fields
    plain = {}
    for key, value in section:
        default = fields[key].get_default(call_default_factory=True)
        if value != default:
            plain[key] = to_plain(value)
    return plain
