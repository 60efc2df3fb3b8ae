"""The names that a config may use, and the factories behind them."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, TypeVar, Unpack, get_args, overload

import optax

from learners.errors import ConfigError, suggest
from learners.optimizers import corrected, muon, projections, schedules, soap, traits
from learners.optimizers.traits import Role, Traits

Factory = Callable[..., Any]
F = TypeVar("F", bound=Factory)


def _scale_by_schedule(step_size_fn: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    # optax's would count steps in the state. Ours is handed the schedule's value at the learner's clock.
    return optax.scale_by_learning_rate(step_size_fn, flip_sign=False)


def _optax_factories(returning: str) -> dict[str, Factory]:
    return {
        name: factory
        for module in (optax, optax.contrib)
        for name, factory in vars(module).items()
        if name.islower() and callable(factory) and not name.startswith("_")
        if returning in str(inspect.signature(factory).return_annotation).split("[")[0]
    }


_UNANNOTATED = (optax.scale_by_factored_rms, optax.contrib.dog, optax.contrib.dowg)
OPTIMIZERS: dict[str, Factory] = {
    **_optax_factories(returning="GradientTransformation"),
    **{factory.__name__: factory for factory in (*_UNANNOTATED, *corrected.OPTIMIZERS)},
    "scale_by_schedule": _scale_by_schedule,
    **{factory.__name__: factory for factory in (muon.muon, muon.normuon, soap.soap)},
}
SCHEDULES: dict[str, Factory] = {
    **{name: f for name, f in vars(optax.schedules).items() if re.fullmatch(r"\w+_(schedules?|decay)", name)},
    **{factory.__name__: factory for factory in corrected.SCHEDULES},
    **{factory.__name__: factory for factory in schedules.ALL},
}
CONSTRAINTS: dict[str, Factory] = {
    f.__name__: f for f in (projections.clip, projections.max_norm, projections.unit_norm)
}
_BUILT_IN = (OPTIMIZERS, SCHEDULES, CONSTRAINTS)
_registered: dict[str, Factory] = {}
_registered_traits: dict[str, Traits] = {}

_REFUSED = {
    ("chain", "named_chain"): "write a chain as a list under `optimizer`",
    ("partition", "multi_transform"): "split leaves between learners with `rules`",
    ("freeze", "selective_transform"): "freeze leaves with a rule that says `update: none`",
    ("scale_by_muon",): "it keeps its coefficients in its state; use `muon`",
    ("lookahead",): "it changes the parameters' type; use the learner's `lookahead` key",
    ("multisteps", "multi_steps"): "use the key `accumulate`",
    ("apply_if_finite",): "a skip must cover all learners at once; use `skip`",
    ("inject_hyperparams", "inject_stateful_hyperparams"): "any hyperparameter takes a schedule as it is",
    ("dpsgd", "differentially_private_aggregate"): "it needs a gradient for each example",
    ("sophia", "scale_by_sophia"): (
        "it differentiates the loss a second time inside the update. Give the learner the optimizer `identity`, and "
        "write `optax.chain(optax.contrib.sophia(...), learner.as_optax())`"
    ),
}
REFUSED = {name: reason for names, reason in _REFUSED.items() for name in names}


def is_built_in(name: str, factory: Factory) -> bool:
    return any(table.get(name) is factory for table in _BUILT_IN)


def traits_of_constraint(name: str) -> Traits:
    return Traits(stays_finite=True, elementwise=name == "clip") if name in CONSTRAINTS else _registered_traits[name]


def traits_of(name: str) -> Traits:
    return traits.built_in(name) if name in OPTIMIZERS else _registered_traits[name]


def family_of(name: str) -> str:
    """What an optimizer's state is known by. One that only another program has registered goes by its name."""
    is_known = name in OPTIMIZERS or name in _registered
    return (traits_of(name).family if is_known else None) or name


def traits_of_algorithm(algorithm: str) -> list[Traits]:
    """Those of each optimizer whose state has this identity, such as `adam#2`. Another program's may have none."""
    family = re.split("[(#]", algorithm)[0]
    return [traits_of(name) for name in (*OPTIMIZERS, *_registered) if family_of(name) == family]


def lookup(name: str, built_in: dict[str, Factory], noun: str) -> Factory:
    if built_in is OPTIMIZERS and name in REFUSED:
        raise ValueError(f"'{name}' cannot work here: {REFUSED[name]}.")
    if name in built_in:
        return built_in[name]
    if name in _registered:
        return _registered[name]
    if any(name in table for table in _BUILT_IN):
        raise ValueError(f"'{name}' is no {noun}.")
    usable = [known for known in (*built_in, *_registered) if known not in REFUSED]
    raise ValueError(f"unknown {noun} {name!r}. {suggest(name, usable)} Add your own with `learners.register`.")


class _Declared(TypedDict, total=False):
    family: str
    elementwise: bool
    couples_leaves: bool
    tracks_weights: bool
    needs_loss: bool
    wants_matrices: bool
    stays_finite: bool
    evaluation_weights: str
    roles: Mapping[str, Role]


@overload
def register(name: str, factory: F, **declared: Unpack[_Declared]) -> F: ...
@overload
def register(name: str, **declared: Unpack[_Declared]) -> Callable[[F], F]: ...
def register(name: str, factory: Factory | None = None, **declared: Unpack[_Declared]) -> Any:
    """Lets configs name your own optax optimizer, schedule or constraint. Also works as a decorator.

    Args:
        name: identifies the algorithm in checkpoints. Register a new one when its state changes meaning.
        factory: returns the transformation, the schedule, or a function from a leaf to the constrained leaf.
            Its arguments become config keys.
        **declared: an optimizer's traits, such as `elementwise=True` or `roles={"left": "factor"}`.
            One that is left out has its careful value. docs/architecture.md lists them.

    Example:
        >>> import learners, optax
        >>> @learners.register("halved_sgd", elementwise=True, stays_finite=True)
        ... def halved_sgd(learning_rate: float):
        ...     return optax.sgd(learning_rate / 2)
        >>> own = {"optimizer": {"name": "halved_sgd", "learning_rate": 0.1}}
        >>> learners.CompositeLearner({"rules": [{"learner": "own"}], "learners": {"own": own}})
        CompositeLearner(config: own)
    """
    if not isinstance(name, str):
        raise TypeError("register takes a name first: `register('my_name', factory)` or `@register('my_name')`.")
    own_traits = _read_traits(declared)
    if factory is None:
        return lambda decorated: register(name, decorated, **declared)
    if not callable(factory):
        raise TypeError(f"Register a function that returns the optimizer or schedule, not a {type(factory).__name__}.")
    if _clashes(name.lower(), factory):
        raise ConfigError(f"'{name}' is built in, and checkpoints rely on what it means. Choose another name.")
    _registered[name.lower()], _registered_traits[name.lower()] = factory, own_traits
    return factory


def _clashes(name: str, factory: Factory) -> bool:
    """Whether the name is built in for the same kind of thing. A schedule may have the name of an optimizer."""
    of_optimizer, of_function = name in {*OPTIMIZERS, *REFUSED}, name in {*SCHEDULES, *CONSTRAINTS}
    if of_optimizer == of_function:
        return of_optimizer
    required = [p.name for p in inspect.signature(factory).parameters.values() if p.default is p.empty]
    try:
        made = factory(**dict.fromkeys(required, 1))
    except Exception:  # then its kind is not known
        return True
    return not callable(made) if of_optimizer else not isinstance(made, optax.GradientTransformation)


def _read_traits(declared: Mapping[str, Any]) -> Traits:
    types = _Declared.__annotations__ | {"roles": Mapping}
    for trait, value in declared.items():
        if trait not in types:
            raise TypeError(f"There is no trait '{trait}'. {suggest(trait, types)}")
        if not isinstance(value, types[trait]):
            raise TypeError(f"The trait `{trait}` takes a {types[trait].__name__}, not {value!r}.")
    roles = declared.get("roles", {})
    for role in roles.values():
        if role not in get_args(Role):
            raise ConfigError(f"There is no role '{role}'. {suggest(role, get_args(Role))}")
    implied = {"couples_leaves": False} if declared.get("elementwise") else {}
    return Traits(**{**implied, **declared, "roles": tuple(sorted(roles.items()))})
