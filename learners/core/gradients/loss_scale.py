"""Loss scaling, which keeps small float16 gradients from rounding to 0 (Micikevicius et al. 2018).

Each learner keeps a scale, since learners that take turns have losses of their own. A call uses the lowest.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from learners.config import schema
from learners.core.arrays.numerics import any_of, counter, finite, increment, upcast
from learners.core.gradients.loss import Loss
from learners.core.gradients.stage import Gradients, Objective, Stage, StageState
from learners.core.plan import Flat, PyTree
from learners.core.state import SkipReason
from learners.errors import ConfigError

LEAST = 2.0**-24
"""The smallest float16. Under a smaller scale all gradients would be 0, and pass for good ones."""


class ScaleState(NamedTuple):
    scale: jax.Array
    good_steps: jax.Array
    """Those since the scale last changed or overflowed."""


class LossScaling(Stage):
    name = "loss_scale"
    roles = {"scale": "other", "good_steps": "counter"}
    not_in_optax = "loss_scale: optax never sees the loss"

    @staticmethod
    def is_enabled(config: schema.Config) -> bool:
        return config.loss_scale is not None

    @staticmethod
    def init(config: schema.Config, weights: Flat) -> ScaleState | None:
        settings = config.loss_scale
        return ScaleState(jnp.float32(settings.init), counter()) if isinstance(settings, schema.LossScale) else None

    @staticmethod
    def metrics(config: schema.Config, state: Mapping[str, ScaleState]) -> dict[str, jax.Array]:
        return {"loss_scale": _scale(config, state)}

    def __call__(
        self, loss: Objective | None, weights: Flat, batch: PyTree, key: jax.Array | None, state: StageState
    ) -> Gradients:
        if loss is None:
            raise ConfigError(
                f"{self.config.source}: loss_scale: `update` takes finished gradients, so nothing would be scaled. "
                "Call `step` or `train_step`, or take the key out."
            )
        scale = _scale(self.config, state[self.name])

        def scaled(*arguments: Any) -> tuple[jax.Array, Loss]:
            value, result = loss(*arguments)
            return scale * value, result

        found = self.inner(scaled, weights, batch, key, state)
        grads = {name: upcast(grad) / scale for name, grad in found.grads.items()}
        found = found._replace(grads=grads, statistics=self.call.weigh(found.statistics, 1 / scale))
        is_finite = self.call.are_finite(self.call.sizes(grads)) & finite(found.statistics)
        moved = {name: self._moved(own, scale, is_finite, found) for name, own in state[self.name].items()}
        return found._replace(state=found.state | {self.name: moved}).requiring(SkipReason.GRADIENT, is_finite)

    def _moved(self, old: ScaleState, scale: jax.Array, is_finite: jax.Array, found: Gradients) -> ScaleState:
        settings = self.config.loss_scale
        assert isinstance(settings, schema.LossScale)
        good_steps, higher = increment(old.good_steps), scale * settings.factor
        grows = good_steps >= settings.growth_period
        # A NaN in the loss is no overflow, so a stretch of bad batches must not leave the scale far too low.
        least = jnp.minimum(scale, jnp.where(jnp.isnan(found.reported.metrics["loss"]), 1, LEAST))
        lower = jnp.maximum(scale / settings.factor, least)
        new = ScaleState(
            scale=jnp.where(is_finite, jnp.where(grows & jnp.isfinite(higher), higher, scale), lower),
            good_steps=jnp.where(is_finite & ~grows, good_steps, 0),
        )
        counts = any_of(*self.call.running.values()) & (jnp.asarray(found.weight) != 0)
        return ScaleState(*(jnp.where(counts, after, before) for after, before in zip(new, old, strict=True)))


def _scale(config: schema.Config, state: Mapping[str, ScaleState]) -> jax.Array:
    if not isinstance(config.loss_scale, schema.LossScale):
        return jnp.float32(config.loss_scale)
    return functools.reduce(jnp.minimum, (own.scale for own in state.values())) if state else jnp.float32(1)


def is_settling(config: schema.Config, metrics: Mapping[str, float]) -> bool:
    """Whether a step was skipped for an overflow in the backward pass alone, which a lower scale will end."""
    overflowed = metrics["skip_reason"] == SkipReason.GRADIENT and math.isfinite(metrics["loss"])
    return isinstance(config.loss_scale, schema.LossScale) and overflowed and metrics["loss_scale"] > LEAST
