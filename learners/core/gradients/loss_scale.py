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
from learners.core.gradients import norms, observers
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
    """The steps since the scale last changed or overflowed."""


class LossScaling(Stage):
    name = "loss_scale"
    roles = {"scale": "other", "good_steps": "counter"}
    not_in_optax = "loss_scale: optax never sees the loss"

    @staticmethod
    def is_enabled(config: schema.Config) -> bool:
        return config.loss_scale is not None

    @staticmethod
    def init(config: schema.Config, params: Flat) -> ScaleState | None:
        if not isinstance(config.loss_scale, schema.LossScale):  # a fixed scale needs no state
            return None
        return ScaleState(jnp.float32(config.loss_scale.init), counter())

    @staticmethod
    def metrics(config: schema.Config, state: Mapping[str, ScaleState]) -> dict[str, jax.Array]:
        return {"loss_scale": _current_scale(config, state)}

    def __call__(
        self, objective: Objective | None, variables: Flat, batch: PyTree, rng: jax.Array | None, state: StageState
    ) -> Gradients:
        if objective is None:
            raise ConfigError(
                f"{self.config.source}: loss_scale: `update` takes finished gradients, so nothing would be scaled. "
                "Call `step` or `train_step`, or take the key out."
            )
        scale = _current_scale(self.config, state[self.name])

        def scaled_objective(*arguments: Any) -> tuple[jax.Array, Loss]:
            value, loss = objective(*arguments)
            return scale * value, loss

        scaled = self.inner(scaled_objective, variables, batch, rng, state)
        grads = {key: upcast(grad) / scale for key, grad in scaled.grads.items()}
        statistics = observers.weigh(self.call, scaled.statistics, 1 / scale)
        is_finite = norms.are_finite(self.step, norms.partial_norms(self.call, grads)) & finite(statistics)

        new_scales = {}
        for learner, old in state[self.name].items():
            new_scales[learner] = self._adjust(old, scale, is_finite, scaled)
        stage_state = scaled.stage_state | {self.name: new_scales}
        gradients = scaled._replace(grads=grads, statistics=statistics, stage_state=stage_state)
        return gradients.with_check(SkipReason.GRADIENT, is_finite)

    def _adjust(self, old: ScaleState, scale: jax.Array, is_finite: jax.Array, gradients: Gradients) -> ScaleState:
        """Lowers the scale after an overflow, and raises it after `growth_period` steps without one."""
        settings = self.config.loss_scale
        assert isinstance(settings, schema.LossScale)
        good_steps = increment(old.good_steps)
        should_grow = good_steps >= settings.growth_period
        higher = scale * settings.factor
        after_good_step = jnp.where(should_grow & jnp.isfinite(higher), higher, scale)

        # A NaN in the loss is no overflow, so a stretch of bad batches must not leave the scale far too low.
        is_bad_batch = jnp.isnan(gradients.reported.metrics["loss"])
        floor = jnp.minimum(scale, jnp.where(is_bad_batch, 1, LEAST))
        after_overflow = jnp.maximum(scale / settings.factor, floor)

        new_scale = jnp.where(is_finite, after_good_step, after_overflow)
        good_steps = jnp.where(is_finite & ~should_grow, good_steps, 0)
        has_gradients = any_of(*self.step.activity.values()) & (jnp.asarray(gradients.sample_weight) != 0)
        return ScaleState(
            scale=jnp.where(has_gradients, new_scale, old.scale),
            good_steps=jnp.where(has_gradients, good_steps, old.good_steps),
        )


def _current_scale(config: schema.Config, state: Mapping[str, ScaleState]) -> jax.Array:
    """Returns the fixed scale, or else the lowest of these learners' scales."""
    if not isinstance(config.loss_scale, schema.LossScale):
        return jnp.float32(config.loss_scale)
    if not state:
        return jnp.float32(1)
    return functools.reduce(jnp.minimum, [scale_state.scale for scale_state in state.values()])


def is_settling(config: schema.Config, metrics: Mapping[str, float]) -> bool:
    """Returns whether a step was skipped for an overflow in the backward pass alone, which a lower scale will end."""
    if metrics["skip_reason"] != SkipReason.GRADIENT or not math.isfinite(metrics["loss"]):
        return False
    is_dynamic = isinstance(config.loss_scale, schema.LossScale)
    return is_dynamic and metrics["loss_scale"] > LEAST
