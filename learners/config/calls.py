"""A `{name: ..., argument: ...}` mapping once it is checked: a factory with its arguments."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from learners.config import registry
from learners.config.selector import Section, Selector
from learners.config.values import Bounds
from learners.optimizers.traits import Traits

LEVELS = ("value", "init_value", "peak_value", "end_value")
"""The arguments that are values of a schedule."""
COUNTING = ("uniform_average", "power_ema")
"""The decays that count an average's snapshots."""
GAINS = ("learning_rate", "step_size", "step_size_fn")
"""The arguments that are factors on a whole update."""
_STATE_TYPES = ("mu_dtype", "accumulator_dtype", "dtype_momentum", "state_dtype")
_HALVES = ("bfloat16", "float16", jnp.bfloat16, jnp.float16)


class Pairs(tuple[tuple[Any, Any], ...]):
    """A mapping that can be hashed."""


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
        """The value given, or else the factory's default, or else None."""
        parameter = inspect.signature(self.factory).parameters.get(name)
        default = None if parameter is None or parameter.default is parameter.empty else parameter.default
        return dict(self.arguments).get(name, default)


class Clock(NamedTuple):
    """All that a hyperparameter's value depends on."""

    step: jax.Array
    inputs: Mapping[str, jax.Array]
    dtype: DTypeLike = jnp.float32
    """That in which schedules are worked out."""


def default_clock(defaults: Mapping[str, float]) -> Clock:
    """Step 0, with every input at its default."""
    return Clock(jnp.zeros((), jnp.int32), {name: jnp.float32(value) for name, value in defaults.items()})


@dataclasses.dataclass(frozen=True)
class Schedule(Invocation):
    bounds: Bounds = dataclasses.field(repr=False)
    """Those of the hyperparameter. A factor or a registered schedule may take it past them."""

    def __call__(self, count: ArrayLike) -> jax.Array:
        """Like an optax schedule, for one that reads no input."""
        return self.at(Clock(jnp.asarray(count), {}))

    def at(self, clock: Clock) -> jax.Array:
        def piece(value: Any) -> Any:  # one of `join_schedules`' own
            return (lambda step: value.at(clock._replace(step=step))) if isinstance(value, Varying) else value

        step = jnp.astype(clock.step, jnp.int64) if clock.dtype == jnp.float64 else clock.step  # int32 / int is float32
        return jnp.asarray(self.factory(**_thaw(self.arguments, piece))(step), clock.dtype)

    @property
    def levels(self) -> list[float]:
        """Those of its values that its arguments name."""
        return [] if self.is_registered else list(_levels(self.arguments))

    @property
    def peak(self) -> float:
        """Its highest value; or 0 if its arguments do not say, since a factor may take it past its levels."""
        if self.is_registered:
            return 0
        factors = [scale for _, scale in self.argument("boundaries_and_scales") or ()]
        factors += [self.argument("factor") or 1, self.argument("alpha") or 1]
        factors += [self.argument("decay_rate") or 1] if self.argument("end_value") is None else []
        pieces = self.argument("schedules") or ()
        is_told = all(isinstance(x, Schedule) and x.levels and (x.peak or not any(x.levels)) for x in pieces)
        return max(map(abs, self.levels), default=0) if is_told and max(map(abs, factors)) <= 1 else 0


def _levels(node: object) -> Iterator[float]:
    if isinstance(node, Schedule):
        yield from node.levels
    elif isinstance(node, Pairs):
        for name, value in node:
            yield from [value] if name in LEVELS and value is not None else _levels(value)
    elif isinstance(node, tuple):
        for item in node:
            yield from _levels(item)


@dataclasses.dataclass(frozen=True)
class Input:
    """A value that the caller gives at run time."""

    name: str
    times: "Scalar"
    bounds: Bounds = dataclasses.field(repr=False)
    """Those of the hyperparameter, which cannot be checked before then."""

    def at(self, clock: Clock) -> jax.Array:
        return clock.inputs[self.name] * value_at(self.times, clock)

    def check(self, value: float) -> None:
        """Refuses a value that is sure to be out of bounds."""
        if not isinstance(self.times, Varying):
            self.bounds.check(value * self.times)


Varying = Schedule | Input
Scalar = float | Varying


def counts_snapshots(decay: Scalar) -> bool:
    """Whether an average's decay weighs each snapshot by how many came before it."""
    schedule = _schedule_in(decay)
    return schedule is not None and schedule.name in COUNTING


def by_snapshot(decay: Scalar) -> Scalar:
    """For a decay that `counts_snapshots`: the same, to be read at their number and not at the step."""
    if isinstance(decay, Input):
        return dataclasses.replace(decay, times=by_snapshot(decay.times))
    assert isinstance(decay, Schedule)
    return dataclasses.replace(decay, arguments=Pairs(x for x in decay.arguments if x[0] in ("width", "exponent")))


def constant(value: Scalar, otherwise: float) -> float:
    return otherwise if isinstance(value, Varying) else value


def largest_named(value: Scalar) -> float:
    """The largest size that the config names for it. A schedule may grow past that, and an input has none."""
    return max(map(abs, value.levels), default=0) if isinstance(value, Schedule) else abs(constant(value, otherwise=0))


def value_at(value: Scalar, clock: Clock) -> jax.Array | float:
    """A hyperparameter's value at a step. Every hyperparameter is read through here."""
    return value.at(clock) if isinstance(value, Varying) else value


@dataclasses.dataclass(frozen=True)
class Constraint(Invocation):
    selector: Selector
    traits: Traits = dataclasses.field(repr=False)

    def build(self, clock: Clock) -> Callable[[jax.Array], jax.Array]:
        projection: Callable[[jax.Array], jax.Array]
        projection = self.factory(**_thaw(self.arguments, lambda value: value_at(value, clock)))
        return projection


@dataclasses.dataclass(frozen=True)
class TransformSpec(Invocation):
    """One optimizer or transformation of a chain."""

    traits: Traits = dataclasses.field(repr=False)
    has_state: bool = True
    """A trial run finds that out for built-in factories."""

    @property
    def built_in(self) -> bool:
        """Whether the links that it holds are too."""
        return not self.is_registered and all(link.built_in for link in self.nested())

    @property
    def leaf_by_leaf(self) -> bool:
        """Whether it can be given a few leaves at a time. One that draws noise would draw the same for each few."""
        return all(
            x.traits.elementwise or (x.built_in and not x.traits.couples_leaves and not x.traits.draws_noise)
            for x in self.walk()
        )

    def build(self, clock: Clock, bind: Callable[["TransformSpec"], dict[str, Any]]) -> optax.GradientTransformation:
        """The transformation with its hyperparameters as of this clock.

        Building it anew for each step keeps schedules out of the state. `bind` gives the arguments
        that depend on the model, such as masks.
        """

        def resolve(value: Any) -> Any:
            return value.build(clock, bind) if isinstance(value, Chain) else value_at(value, clock)

        return self.factory(**_thaw(self.arguments, resolve) | bind(self))

    def nested(self) -> Iterator["TransformSpec"]:
        for _, value in self.arguments:
            if isinstance(value, Chain):
                yield from value.links

    def walk(self) -> Iterator["TransformSpec"]:
        """This link, and then those that it holds."""
        yield self
        for link in self.nested():
            yield from link.walk()

    @property
    def searches(self) -> bool:
        """Whether it evaluates the loss along its update. That is the default of `lbfgs`."""
        is_default = not isinstance(self.argument("linesearch"), Chain | None)
        return self.built_in and (self.traits.searches or is_default or any(x.searches for x in self.nested()))

    def masks(self) -> dict[str, Selector]:
        return {name: value for name, value in self.arguments if isinstance(value, Selector)}

    def selectors(self) -> list[Selector]:
        return [part for part in jax.tree.leaves([value for _, value in self.arguments]) if isinstance(part, Selector)]

    def narrowing_arguments(self) -> list[str]:
        """Those that make it store some of its state in half precision."""
        return [name for name in _STATE_TYPES if self.argument(name) in _HALVES]

    def names_a_state_type(self) -> bool:
        return any(dict(self.arguments).get(name) is not None for name in _STATE_TYPES)

    @property
    def weight_decay(self) -> Scalar | None:
        decay: Scalar | None = self.argument("weight_decay") or self.argument("weight_decay_rate")
        return decay

    @property
    def gain(self) -> Scalar | None:
        """The factor that it puts on the whole update."""
        factors = (self.argument(name) for name in GAINS)
        return next((factor for factor in factors if isinstance(factor, int | Scalar)), None)

    @property
    def algorithm(self) -> str:
        """What its state means, such as `adam` or `schedule_free(sgd)`."""
        inner = ",".join(link.algorithm for link in self.nested() if link.has_state)
        return (self.traits.family or self.name) + (f"({inner})" if inner else "")


@dataclasses.dataclass(frozen=True)
class Chain:
    links: tuple[TransformSpec, ...]

    def build(self, clock: Clock, bind: Callable[[TransformSpec], dict[str, Any]]) -> optax.GradientTransformation:
        return optax.chain(*(link.build(clock, bind) for link in self.links))

    def walk(self) -> Iterator[TransformSpec]:
        """Every link, nested ones after the link that holds them."""
        for link in self.links:
            yield from link.walk()

    def selectors(self) -> list[Selector]:
        return [selector for link in self.walk() for selector in link.selectors()]

    @property
    def searches(self) -> bool:
        return any(link.searches for link in self.links)

    def first_with(self, trait: str) -> str | None:
        """The name of the first link that is known to have a trait."""
        return next((link.name for link in self.walk() if getattr(link.traits, trait)), None)

    @property
    def rate(self) -> Scalar | None:
        rates = (link.argument("learning_rate") for link in self.walk())
        return next((rate for rate in rates if isinstance(rate, int | Scalar)), None)

    @property
    def rate_schedules(self) -> list[Schedule]:
        """Those whose product gives the size of the updates its course over time."""
        own = [schedule for link in self.links if (schedule := _schedule_in(link.gain))]
        nested = _schedule_in(self.rate)
        return own or ([nested] if nested else [])


def _schedule_in(value: Scalar | None) -> Schedule | None:
    if isinstance(value, Input):
        return _schedule_in(value.times)
    return value if isinstance(value, Schedule) else None


def _thaw(value: Any, resolve: Callable[[Any], Any]) -> Any:
    if isinstance(value, Pairs):
        return {key: _thaw(item, resolve) for key, item in value}
    if isinstance(value, tuple):
        return tuple(_thaw(item, resolve) for item in value)
    return resolve(value)


def find_varying(node: object, place: str = "") -> Iterator[tuple[str, Varying]]:
    """The hyperparameters in any part of a config that are schedules or inputs, each with its dotted key."""
    if isinstance(node, Varying):
        yield place.lstrip("."), node
    elif isinstance(node, Constraint):
        yield from find_varying(node.arguments, place)
    elif isinstance(node, Chain):
        for link in node.links:
            yield from find_varying(link.arguments, f"{place}.{link.name}")
    elif isinstance(node, Section | Pairs | dict):
        for key, child in dict(node).items():
            yield from find_varying(child, f"{place}.{key}")
    elif isinstance(node, tuple):
        for index, child in enumerate(node):
            yield from find_varying(child, f"{place}.{index}")


def find_inputs(node: object) -> Iterator[Input]:
    """Also those within schedules and other inputs."""
    for _, value in find_varying(node):
        yield from [value, *find_inputs(value.times)] if isinstance(value, Input) else find_inputs(value.arguments)


def to_plain(value: Any) -> Any:
    """Any part of a config as the dicts, lists and scalars that would read back to it."""
    if isinstance(value, Section):
        fields = type(value).model_fields
        return {
            key: to_plain(item) for key, item in value if item != fields[key].get_default(call_default_factory=True)
        }
    if isinstance(value, Chain):
        return to_plain(value.links if len(value.links) > 1 else value.links[0])
    if isinstance(value, Input):
        return {"input": value.name} | ({} if value.times == 1 else {"times": to_plain(value.times)})
    if isinstance(value, Constraint):
        return {**to_plain(value.selector), "name": value.name, **to_plain(value.arguments)}
    if isinstance(value, Invocation):
        return {"name": value.name, **to_plain(value.arguments)}
    if isinstance(value, Pairs | dict):
        return {key: to_plain(item) for key, item in dict(value).items()}
    if isinstance(value, tuple | list):
        return [to_plain(item) for item in value]
    return value
