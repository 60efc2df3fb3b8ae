"""Loss scaling, which keeps small float16 gradients from rounding to 0 (Micikevicius et al. 2018)."""

import functools
from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from learners.config import schema
from learners.core.numerics import counter, increment
from learners.core.parts.base import Context, Part, Update
from learners.core.plan import Flat
from learners.core.state import State
from learners.optimizers.roles import Role

LEAST = 2.0**-24
"""The smallest float16. Under a smaller scale all gradients would be 0, and pass for good ones."""


class ScaleState(NamedTuple):
    scale: jax.Array
    good_steps: jax.Array
    """Those since the scale last changed or overflowed."""


def current(config: schema.Config, state: State, learners: Iterable[str]) -> jax.Array | None:
    """The scale for a call. Each learner keeps one, since learners that take turns have losses of their own."""
    if not isinstance(config.loss_scale, schema.LossScale):
        return None if config.loss_scale is None else jnp.float32(config.loss_scale)
    scales = [getattr(state.learners[name], DynamicScale.name).scale for name in learners]
    return functools.reduce(jnp.minimum, scales) if scales else jnp.float32(1)


class DynamicScale(Part):
    name = "loss_scale"
    roles: ClassVar[Mapping[str, Role]] = {"scale": "other", "good_steps": "counter"}
    leaf_by_leaf = True
    stays_finite = True

    @staticmethod
    def wanted(config: schema.Config, options: schema.Learner) -> bool:
        return isinstance(config.loss_scale, schema.LossScale)

    @property
    def settings(self) -> schema.LossScale:
        assert isinstance(self.plan.config.loss_scale, schema.LossScale)
        return self.plan.config.loss_scale

    def init(self, weights: Flat) -> ScaleState:
        return ScaleState(jnp.float32(self.settings.init), counter())

    def after_verdict(self, state: ScaleState, context: Context) -> ScaleState:
        if context.scaling is None:
            return state
        (scale, overflowed, counts), factor = context.scaling, self.settings.factor
        good_steps = increment(state.good_steps)
        grows = good_steps >= self.settings.growth_period
        grown = jnp.where(grows & jnp.isfinite(scale * factor), scale * factor, scale)
        # A NaN in the loss is no overflow, so a stretch of bad batches must not leave the scale far too low.
        least = jnp.minimum(scale, jnp.where(jnp.any(jnp.isnan(context.keywords["value"])), 1, LEAST))
        new = ScaleState(
            scale=jnp.where(overflowed, jnp.maximum(scale / factor, least), grown),
            good_steps=jnp.where(overflowed | grows, 0, good_steps),
        )
        return ScaleState(*(jnp.where(counts, after, before) for after, before in zip(new, state, strict=True)))

    def apply(self, state: ScaleState, update: Update) -> tuple[ScaleState, Update]:
        return state, update
