"""The names that a config may use, and what is known about the factories behind them."""

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar, overload

import optax

from learners.config import schedules
from learners.errors import ConfigError, suggest
from learners.matrix import muon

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
    **{factory.__name__: factory for factory in _UNANNOTATED},
    "scale_by_schedule": _scale_by_schedule,
    "muon": muon.muon,
}
SCHEDULES: dict[str, Factory] = {
    **{name: f for name, f in vars(optax.schedules).items() if re.fullmatch(r"\w+_(schedules?|decay)", name)},
    **{
        f.__name__: f
        for f in (schedules.multi_step, schedules.ema_warmup, schedules.uniform_average, schedules.power_ema)
    },
}
_registered: dict[str, Factory] = {}

_REFUSED = {
    ("chain", "named_chain"): "write a chain as a list under `optimizer`",
    ("partition", "multi_transform"): "split leaves between learners with `rules`",
    ("freeze", "selective_transform"): "freeze leaves with a rule that says `update: none`",
    ("scale_by_muon",): "it keeps its coefficients in its state; use `muon`",
    ("lookahead",): "it changes the parameters' type; use the learner's `lookahead` key",
    ("multisteps", "multi_steps"): "accumulate gradients with `microbatches`",
    ("apply_if_finite",): "a skip must cover all learners at once; use `skip`",
    ("inject_hyperparams", "inject_stateful_hyperparams"): "any hyperparameter takes a schedule as it is",
    ("dpsgd", "differentially_private_aggregate"): "it needs a gradient for each example",
    ("sophia", "scale_by_sophia"): "it differentiates the loss a second time inside the update",
    ("scale_by_backtracking_linesearch", "scale_by_zoom_linesearch"): "it evaluates the loss again inside the update",
}
REFUSED = {name: reason for names, reason in _REFUSED.items() for name in names}

SCHEDULE_FREE = frozenset({"schedule_free", "schedule_free_adamw", "schedule_free_sgd"})
# Their update is the way to a point that they compute from their state, so nothing else may move the weights.
STEERING = SCHEDULE_FREE | {"cocob", "scale_by_cocob", "madgrad", "scale_by_madgrad", "mechanize", "sam"}

# A leaf's update depends on the other leaves, so their state holds for exactly the leaves that made it.
COUPLED = frozenset(
    {"prodigy", "dadapt_adamw", "lbfgs", "scale_by_lbfgs", "dog", "dowg", "mechanize", "momo", "momo_adam", "sam"}
    | {"flatten", "clip_by_global_norm", "normalize", "normalize_by_update_norm", "polyak_sgd", "scale_by_polyak"}
)

# Factories whose state means the same. Beyond these, `scale_by_X` is of the family `X`.
_FAMILIES = {
    "adam": ("adamw", "nadam", "nadamw"),
    "adamax": ("adamaxw",),
    "adabelief": ("scale_by_belief",),
    "adafactor": ("scale_by_factored_rms",),
    "adagrad": ("scale_by_rss",),
    "rmsprop": ("scale_by_rms", "scale_by_stddev"),
    "sgd": ("trace",),
}
_FAMILY_OF = {name: family for family, names in _FAMILIES.items() for name in names}


def family(name: str) -> str:
    """The algorithm's identity in a checkpoint."""
    return _FAMILY_OF.get(name, name.removeprefix("scale_by_")) if name in OPTIMIZERS else name


def lookup(name: str, built_in: dict[str, Factory], noun: str) -> Factory:
    if name in _registered:
        return _registered[name]
    if name in REFUSED:
        raise ValueError(f"'{name}' cannot work here: {REFUSED[name]}.")
    if name in built_in:
        return built_in[name]
    if name in OPTIMIZERS or name in SCHEDULES:
        raise ValueError(f"'{name}' is no {noun}.")
    usable = [known for known in (*built_in, *_registered) if known not in REFUSED]
    raise ValueError(f"unknown {noun} {name!r}. {suggest(name, usable)} Add your own with `learners.register`.")


@overload
def register(name: str, factory: F) -> F: ...
@overload
def register(name: str) -> Callable[[F], F]: ...
def register(name: str, factory: Factory | None = None) -> Any:
    """Lets configs name your own optax optimizer or schedule factory. Also works as a decorator.

    The name identifies the algorithm in checkpoints: register a new one when its state changes meaning.
    """
    if not isinstance(name, str):
        raise TypeError("register takes a name first: `register('my_name', factory)` or `@register('my_name')`.")
    if factory is None:
        return lambda decorated: register(name, decorated)
    if not callable(factory):
        raise TypeError(f"Register a function that returns the optimizer or schedule, not a {type(factory).__name__}.")
    if name.lower() in {*OPTIMIZERS, *SCHEDULES, *REFUSED}:
        raise ConfigError(f"'{name}' is built in, and checkpoints rely on what it means. Choose another name.")
    _registered[name.lower()] = factory
    return factory
