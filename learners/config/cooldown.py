"""A config whose rates fall from their values at one step to 0, on a line."""

import dataclasses
import math
from collections.abc import Callable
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
    """It keeps the arguments of the schedule, and so the peak that `independent_decay` goes by."""

    start: int
    steps: float

    def at(self, clock: Clock) -> jax.Array:
        share = jnp.clip(1 - (clock.step - self.start).astype(clock.dtype) / self.steps, 0, 1)
        return share * super().at(clock._replace(step=jnp.full_like(clock.step, self.start)))


def _has_rate(link: TransformSpec) -> bool:
    """That of Rprop is only its first step size."""
    return link.gain is not None and "learning_rate" not in link.traits.fixed_arguments


def cooled(config: Config, start: int, steps: int) -> Config:
    """Further factors on a rate, such as those of `lr_scales`, keep the values that they have at `start`."""

    def falling(value: Scalar, steps: float = steps) -> Varying:
        if isinstance(value, Input):
            return dataclasses.replace(value, times=falling(value.times, steps))
        if not isinstance(value, Schedule):
            value = Schedule("constant_schedule", Pairs([("value", value)]), optax.constant_schedule, FINITE)
        return _Cooled(value.name, value.arguments, value.factory, value.bounds, start, steps)

    def held(value: Any) -> Any:
        return falling(value, math.inf) if isinstance(value, Varying) else value

    def of_chain(chain: Chain) -> Chain:
        # A factor ahead of an optimizer may be normalised away.
        rated = [
            (link.argument("learning_rate") is not None, n) for n, link in enumerate(chain.links) if _has_rate(link)
        ]
        _, main = max(rated, default=(False, None))
        return Chain(tuple(of_link(link, falling if index == main else held) for index, link in enumerate(chain.links)))

    def of_link(link: TransformSpec, change: Callable[[Any], Any]) -> TransformSpec:
        # SAM's adversary is no rate of training.
        inner = {name: of_chain(x) for name, x in link.arguments if isinstance(x, Chain) and name != "adv_optimizer"}
        rates = {name: change(link.argument(name)) for name in GAINS if isinstance(link.argument(name), int | Scalar)}
        return dataclasses.replace(link, arguments=Pairs((dict(link.arguments) | inner | rates).items()))

    learners = {}
    for name, learner in config.learners.items():
        if not any(map(_has_rate, learner.optimizer.walk())):
            raise ConfigError(f"--cooldown: learner '{name}' has no rate to lower. Add a `scale` of 1 to its chain.")
        learners[name] = learner.model_copy(update={"optimizer": of_chain(learner.optimizer)})
    scales = (
        x.model_copy(update={"scale": held(x.scale), "layer_decay": held(x.layer_decay)}) for x in config.lr_scales
    )
    return config.model_copy(update={"learners": learners, "lr_scales": tuple(scales)})
