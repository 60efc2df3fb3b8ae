"""The names that a config may use, and the factories behind them.

A *factory* is a function, such as `optax.adam`, that returns an optimizer, a schedule or a constraint. It is either
*built in*, which means listed in a table here, or *registered* by the user.
"""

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
    # optax's version would count steps in its state. This one is handed the schedule's value at the learner's clock.
    return optax.scale_by_learning_rate(step_size_fn, flip_sign=False)


def _optax_optimizers() -> dict[str, Factory]:
    """Returns the public functions of optax whose annotation says that they return a transformation."""
    factories = {}
    for module in (optax, optax.contrib):
        for name, member in vars(module).items():
            if not name.islower() or name.startswith("_") or not callable(member):
                continue
            return_type = str(inspect.signature(member).return_annotation)
            outermost_type = return_type.split("[")[0]
            if "GradientTransformation" in outermost_type:
                factories[name] = member
    return factories


def _optax_schedules() -> dict[str, Factory]:
    members = vars(optax.schedules)
    return {name: member for name, member in members.items() if re.fullmatch(r"\w+_(schedules?|decay)", name)}


def _by_name(*factories: Factory) -> dict[str, Factory]:
    return {factory.__name__: factory for factory in factories}


_UNANNOTATED = (optax.scale_by_factored_rms, optax.contrib.dog, optax.contrib.dowg)
# Later entries replace earlier ones of the same name.
OPTIMIZERS: dict[str, Factory] = {
    **_optax_optimizers(),
    **_by_name(*_UNANNOTATED),
    **_by_name(*corrected.OPTIMIZERS),
    "scale_by_schedule": _scale_by_schedule,
    **_by_name(muon.muon, muon.normuon, soap.soap),
}
SCHEDULES: dict[str, Factory] = {
    **_optax_schedules(),
    **_by_name(*corrected.SCHEDULES),
    **_by_name(*schedules.ALL),
}
CONSTRAINTS: dict[str, Factory] = _by_name(projections.clip, projections.max_norm, projections.unit_norm)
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
    ("dpsgd", "differentially_private_aggregate"): (
        "it needs a gradient for each example. Write "
        "`optax.chain(optax.contrib.differentially_private_aggregate(...), learner.as_optax())`"
    ),
    ("sophia", "scale_by_sophia"): (
        "it differentiates the loss a second time inside the update. Give the learner the optimizer `identity`, and "
        "write `optax.chain(optax.contrib.sophia(...), learner.as_optax())`"
    ),
}
REFUSED = {name: reason for names, reason in _REFUSED.items() for name in names}
"""The names from optax that cannot work in a config, each with the reason or with what to use instead."""


def is_built_in(name: str, factory: Factory) -> bool:
    return any(table.get(name) is factory for table in _BUILT_IN)


def traits_of_constraint(name: str) -> Traits:
    if name in CONSTRAINTS:
        return Traits(stays_finite=True, elementwise=name == "clip")
    return _registered_traits[name]


def traits_of(name: str) -> Traits:
    """Returns the traits of a built-in or registered optimizer."""
    return traits.is_built_in(name) if name in OPTIMIZERS else _registered_traits[name]


def family_of(name: str) -> str:
    """Returns the name under which checkpoints know an optimizer's state: its family's, or else its own."""
    if name not in OPTIMIZERS and name not in _registered:  # another program may have registered it
        return name
    return traits_of(name).family or name


def traits_of_algorithm(algorithm: str) -> list[Traits]:
    """Returns the traits of each optimizer whose state a checkpoint would call `algorithm`, such as `adam#2`.

    The list is empty for an optimizer that only another program has registered.
    """
    family = re.split("[(#]", algorithm)[0]
    return [traits_of(name) for name in (*OPTIMIZERS, *_registered) if family_of(name) == family]


def lookup(name: str, is_built_in: dict[str, Factory], noun: str) -> Factory:
    """Returns the factory of this name, from the table `is_built_in` or else from the registered ones.

    `noun` is what messages call an entry of the table, such as "optimizer".
    """
    if is_built_in is OPTIMIZERS and name in REFUSED:
        raise ValueError(f"'{name}' cannot work here: {REFUSED[name]}.")
    if name in is_built_in:
        return is_built_in[name]
    if name in _registered:
        return _registered[name]
    if any(name in table for table in _BUILT_IN):
        raise ValueError(f"'{name}' is no {noun}.")
    usable = [known for known in (*is_built_in, *_registered) if known not in REFUSED]
    raise ValueError(f"unknown {noun} {name!r}. {suggest(name, usable)} Add your own with `learners.register`.")


class _Declared(TypedDict, total=False):
    """The traits that `register` takes."""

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
        name: the name for configs, in any letter case. It also identifies the algorithm in checkpoints, so register
            a new name when the state changes its meaning.
        factory: a function that returns the transformation, the schedule, or a function from a leaf to the
            constrained leaf. Its arguments become config keys. Leave it out to get a decorator.
        **declared: an optimizer's traits, such as `elementwise=True` or `roles={"left": "factor"}`. They are `family`,
            `elementwise`, `couples_leaves`, `tracks_weights`, `needs_loss`, `wants_matrices`, `stays_finite`,
            `evaluation_weights` and `roles`, which docs/architecture.md explains. A trait that is left out has its
            careful value.

    Returns:
        The factory, unchanged; or a decorator if no factory is given.

    Example:
        >>> import learners, optax
        >>> @learners.register("halved_sgd", elementwise=True, stays_finite=True)
        ... def halved_sgd(learning_rate: float):
        ...     return optax.sgd(learning_rate / 2)
        >>> halved = {"optimizer": {"name": "halved_sgd", "learning_rate": 0.1}}
        >>> learners.CompositeLearner({"rules": [{"learner": "main"}], "learners": {"main": halved}})
        CompositeLearner(config: main)
    """
    if not isinstance(name, str):
        raise TypeError("register takes a name first: `register('my_name', factory)` or `@register('my_name')`.")
    lowercase_name = name.lower()
    declared_traits = _read_traits(lowercase_name, declared)
    if factory is None:
        return lambda decorated: register(name, decorated, **declared)
    if not callable(factory):
        raise TypeError(f"Register a function that returns the optimizer or schedule, not a {type(factory).__name__}.")
    if _clashes(lowercase_name, factory):
        raise ConfigError(f"'{name}' is built in, and checkpoints rely on what it means. Choose another name.")
    _registered[lowercase_name] = factory
    _registered_traits[lowercase_name] = declared_traits
    return factory


def _clashes(name: str, factory: Factory) -> bool:
    """Returns whether the name is built in for the same kind of thing. A schedule may have an optimizer's name."""
    names_optimizer = name in OPTIMIZERS or name in REFUSED
    names_function = name in SCHEDULES or name in CONSTRAINTS
    if not names_optimizer and not names_function:
        return False
    if names_optimizer and names_function:
        return True

    # Only a call shows which kind of thing the factory makes.
    parameters = inspect.signature(factory).parameters
    placeholders = {argument: 1 for argument, parameter in parameters.items() if parameter.default is parameter.empty}
    try:
        product = factory(**placeholders)
    except Exception:  # the kind stays unknown, so it may clash
        return True
    if names_optimizer:
        return not callable(product)
    return not isinstance(product, optax.GradientTransformation)


def _read_traits(name: str, declared: Mapping[str, Any]) -> Traits:
    """Checks the keywords of `register`, and returns them as traits."""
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
    hashable_traits = {**declared, "roles": tuple(sorted(roles.items()))}
    return traits.registered(name, **hashable_traits)
