"""Skips a step on which a learner's gradient norm leaps above those before it."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from learners.config import schema
from learners.config.calls import value_at
from learners.core.numerics import counter
from learners.core.parts.base import Context, Part, Update
from learners.core.plan import Flat
from learners.optimizers.roles import Role

# A constant norm has no variance, and must not make rounding noise look like a spike.
_LEAST_RELATIVE_DEVIATION = 0.05


class SpikeState(NamedTuple):
    """Running statistics of a learner's accepted gradient norms."""

    seen: jax.Array
    mean: jax.Array
    variance: jax.Array


class Spike(Part):
    name = "spike"
    roles: ClassVar[Mapping[str, Role]] = {"seen": "counter", "mean": "other", "variance": "other"}
    leaf_by_leaf = True

    @staticmethod
    def wanted(config: schema.Config, options: schema.Learner) -> bool:
        return config.skip.spike is not None

    @property
    def settings(self) -> schema.Spike:
        assert self.plan.config.skip.spike is not None
        return self.plan.config.skip.spike

    def init(self, weights: Flat) -> SpikeState:
        return SpikeState(counter(), jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32))

    def accepts(self, state: SpikeState, context: Context) -> jax.Array:
        deviation = jnp.maximum(jnp.sqrt(state.variance), _LEAST_RELATIVE_DEVIATION * state.mean)
        threshold = state.mean + value_at(self.settings.deviations, context.clock) * deviation
        calm = (state.seen < self.settings.warmup_steps) | (state.mean == 0) | (context.norm <= threshold)
        # Skipped steps teach the statistics nothing, so without patience a lasting rise would end the run.
        return jnp.isfinite(context.total_norm) & (calm | (context.consecutive_skips >= self.settings.patience))

    def apply(self, state: SpikeState, update: Update) -> tuple[SpikeState, Update]:
        # A plain mean at first, so that the statistics need no start value.
        rate = jnp.maximum(1 - value_at(self.settings.decay, update.context.clock), 1 / (state.seen + 1))
        gap = update.context.norm - state.mean
        variance = (1 - rate) * (state.variance + rate * gap * gap)
        return SpikeState(state.seen + 1, state.mean + rate * gap, variance), update
