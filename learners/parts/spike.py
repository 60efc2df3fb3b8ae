"""Skips a step on which a learner's gradient norm, or the loss, leaps above those before it."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from learners.arrays.numerics import Condition, counter, increment
from learners.config import schema
from learners.config.calls import value_at
from learners.errors import ConfigError
from learners.parts.base import Context, Part, Update
from learners.plan import Flat
from learners.state import SkipReason

# A constant norm has no variance, and must not make rounding noise look like a spike.
_LEAST_RELATIVE_DEVIATION = 0.05


class SpikeState(NamedTuple):
    """Running statistics of a learner's accepted gradient norms."""

    seen: jax.Array
    """How many norms they cover; or, if it is negative, `own_spikes`.

    A learner that takes turns under `only=` has to count its spikes itself, since the others' accepted steps end the
    run's count of skips. A field for that would keep plain Orbax from restoring what earlier releases stored.
    """
    mean: jax.Array
    variance: jax.Array

    @property
    def own_spikes(self) -> jax.Array:
        """In a row."""
        return jnp.maximum(-self.seen, 0)


class Spike(Part):
    name = "spike"
    roles = {"seen": "counter", "mean": "other", "variance": "other"}
    leaf_by_leaf = True
    stays_finite = True
    starts_at_zero = True

    @staticmethod
    def wanted(config: schema.Config, options: schema.Learner) -> bool:
        return config.skip.spike is not None and "grad_norm" in config.skip.spike.watch

    def watched(self, context: Context) -> jax.Array:
        return context.norm

    @property
    def settings(self) -> schema.Spike:
        assert self.plan.config.skip.spike is not None
        return self.plan.config.skip.spike

    def init(self, weights: Flat) -> SpikeState:
        return SpikeState(counter(), jnp.zeros((), self.plan.real), jnp.zeros((), self.plan.real))

    def checks(self, state: SpikeState, context: Context) -> Iterator[tuple[SkipReason, Condition]]:
        yield SkipReason.GRADIENT, jnp.isfinite(context.total_norm)
        yield SkipReason.SPIKE, ~self._is_spike(state, context)

    def _is_spike(self, state: SpikeState, context: Context) -> jax.Array:
        deviation = jnp.maximum(jnp.sqrt(state.variance), _LEAST_RELATIVE_DEVIATION * abs(state.mean))
        threshold = state.mean + value_at(self.settings.deviations, context.clock) * deviation
        warmed_up = ((state.seen >= self.settings.warmup_steps) | (state.own_spikes > 0)) & (state.mean != 0)
        skips = jnp.where(_was_ever_left_out(context), state.own_spikes, context.consecutive_skips)
        # Skipped steps teach the statistics nothing, so without patience a lasting rise would end the run.
        is_high = (context.norm > 0) & (self.watched(context) > threshold)  # the norm is 0 if no update is due
        return warmed_up & is_high & (skips < self.settings.patience)

    def after_verdict(self, state: SpikeState, context: Context) -> SpikeState:
        spiked = _was_ever_left_out(context) & self._is_spike(state, context) & jnp.isfinite(context.total_norm)
        return state._replace(seen=jnp.where(spiked, -(state.own_spikes + 1), state.seen))

    def apply(self, state: SpikeState, update: Update) -> tuple[SpikeState, Update]:
        context = update.context
        # Spikes have overwritten the count. They come only after the warm-up, and each update has added one norm.
        recounted = jnp.maximum(context.updates, self.settings.warmup_steps)
        seen = increment(jnp.where(state.own_spikes > 0, recounted, state.seen))
        # A plain mean at first, so that the statistics need no start value.
        rate = jnp.maximum(1 - value_at(self.settings.decay, context.clock), 1 / seen.astype(self.plan.real))
        gap = self.watched(context) - state.mean
        return SpikeState(seen, state.mean + rate * gap, (1 - rate) * (state.variance + rate * gap * gap)), update


class LossSpike(Spike):
    """Each learner keeps its own statistics, since those that take turns have losses of their own."""

    name = "loss_spike"
    checks_the_loss = True

    @staticmethod
    def wanted(config: schema.Config, options: schema.Learner) -> bool:
        return config.skip.spike is not None and "loss" in config.skip.spike.watch

    def watched(self, context: Context) -> jax.Array:
        if context.keywords.get("value") is None:
            raise ConfigError("`skip.spike.watch` needs the loss. Pass `value=loss`, or call `step`.")
        return jnp.asarray(context.keywords["value"], self.plan.real)

    def checks(self, state: SpikeState, context: Context) -> Iterator[tuple[SkipReason, Condition]]:
        yield SkipReason.LOSS, jnp.isfinite(self.watched(context) ** 2)  # the variance squares it
        yield from super().checks(state, context)


def _was_ever_left_out(context: Context) -> jax.Array:
    """Whether `only=` has ever left this learner out. The run's count of skips then says nothing about it."""
    return context.clock.step != context.shared_clock.step
