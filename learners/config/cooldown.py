"""Rewrites a config for a cooldown, in which every learning rate falls linearly from its value at one step to 0."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from learners.config.calls import GAINS, Chain, Clock, Input, Pairs, Scalar, Schedule, TransformSpec, Varying
from learners.config.schema import Config
from learners.config.values import FINITE
from learners.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class _Cooled(Schedule):
    """A schedule's value at step `start`, times a factor that falls from 1 to 0 over the next `steps` steps.

    It keeps the schedule's arguments, and so the peak that `independent_decay` goes by.
    """

    start: int
    steps: float

    def at(self, clock: Clock) -> jax.Array:
        elapsed = (clock.step - self.start).astype(clock.dtype)
        factor = jnp.clip(1 - elapsed / self.steps, 0, 1)
        clock_at_start = clock._replace(step=jnp.full_like(clock.step, self.start))
        return factor * super().at(clock_at_start)


def cooled(config: Config, start: int, steps: int) -> Config:
    """Returns a config whose rates fall from their values at step `start` to 0, over `steps` steps.

    Further factors on a rate, such as those of `lr_scales`, keep the values that they have at `start`.
    """
    learners = {}
    for name, learner in config.learners.items():
        if not any(_has_rate(transform) for transform in learner.optimizer.walk()):
            raise ConfigError(f"--cooldown: learner '{name}' has no rate to lower. Add a `scale` of 1 to its chain.")
        learners[name] = learner.model_copy(update={"optimizer": _cool_chain(learner.optimizer, start, steps)})

    lr_scales = []
    for lr_scale in config.lr_scales:
        factors = {"scale": _held(lr_scale.scale, start), "layer_decay": _held(lr_scale.layer_decay, start)}
        lr_scales.append(lr_scale.model_copy(update=factors))
    return config.model_copy(update={"learners": learners, "lr_scales": tuple(lr_scales)})


def _has_rate(transform: TransformSpec) -> bool:
    """Returns whether the transformation has a factor that can fall. Rprop's rate is only its first step size."""
    return transform.gain is not None and "learning_rate" not in transform.traits.fixed_arguments


def _cool_chain(chain: Chain, start: int, steps: int) -> Chain:
    """Lets the chain's main rate fall, and holds its other factors."""
    main_index = _index_of_main_rate(chain)
    transforms = [
        _cool_transform(transform, start, steps, has_main_rate=index == main_index)
        for index, transform in enumerate(chain.transforms)
    ]
    return Chain(tuple(transforms))


def _index_of_main_rate(chain: Chain) -> int | None:
    """Returns the position of the last `learning_rate`, or else of the last other factor.

    A factor ahead of an optimizer would not do, since the optimizer may normalise it away.
    """
    with_rate = [index for index, transform in enumerate(chain.transforms) if _has_rate(transform)]
    with_learning_rate = [index for index in with_rate if chain.transforms[index].argument("learning_rate") is not None]
    candidates = with_learning_rate or with_rate
    return candidates[-1] if candidates else None


def _cool_transform(transform: TransformSpec, start: int, steps: int, has_main_rate: bool) -> TransformSpec:
    arguments = dict(transform.arguments)
    for name, value in transform.arguments:
        # The rate of SAM's adversary is no rate of training.
        if isinstance(value, Chain) and name != "adv_optimizer":
            arguments[name] = _cool_chain(value, start, steps)
    for name in GAINS:
        gain = transform.argument(name)
        if isinstance(gain, int | Scalar):
            arguments[name] = _falling(gain, start, steps) if has_main_rate else _held(gain, start)
    return dataclasses.replace(transform, arguments=Pairs(arguments.items()))


def _falling(value: Scalar, start: int, steps: float) -> Varying:
    """Returns a hyperparameter that falls to 0. An input is still read, and only its factor falls."""
    if isinstance(value, Input):
        return dataclasses.replace(value, times=_falling(value.times, start, steps))
    if not isinstance(value, Schedule):
        value = Schedule("constant_schedule", Pairs([("value", value)]), optax.constant_schedule, FINITE)
    return _Cooled(value.name, value.arguments, value.factory, value.bounds, start, steps)


def _held(value: Any, start: int) -> Any:
    """Returns a hyperparameter whose schedule, if it has one, stays at its value at step `start`."""
    if isinstance(value, Varying):
        return _falling(value, start, steps=math.inf)
    return value
