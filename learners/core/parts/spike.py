"""Skips a step on which a learner's gradient norm, or the loss, leaps above those before it.

A value is a spike if it lies many deviations above the running mean. Three rules keep those statistics useful:

- Only values above the mean count as deviation, so a high start or a falling loss does not hide later spikes.
- A series of spikes counts as one value at the threshold. Rare spikes then leave almost no trace, while high values
  that keep coming, as with sparse rewards, raise the threshold until they pass.
- After `patience` spikes in a row the level has changed, and the statistics start again.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from learners.config import schema
from learners.config.calls import value_at
from learners.core.arrays.numerics import Condition, counter, increment
from learners.core.parts.base import Context, Part, Update
from learners.core.plan import Flat
from learners.core.state import SkipReason
from learners.errors import ConfigError

# A constant norm has no variance, and must not make rounding noise look like a spike.
_LEAST_RELATIVE_DEVIATION = 0.05
# The warm-up skips nothing, so an outlier there is cut to a gap of this many times the mean.
_LARGEST_RELATIVE_GAP = 10


class SpikeState(NamedTuple):
    """Running statistics of a learner's gradient norms, or of its losses."""

    seen: jax.Array
    """How many values they cover. If it is negative, it counts the spikes in a row instead.

    A field for those would keep plain Orbax from restoring what earlier releases stored.
    """
    mean: jax.Array
    variance: jax.Array
    """Twice the mean square of the gaps above the mean. For symmetric noise, that is the usual variance."""

    @property
    def spikes_in_a_row(self) -> jax.Array:
        return jnp.maximum(-self.seen, 0)


class Spike(Part):
    name = "spike"
    roles = {"seen": "counter", "mean": "other", "variance": "other"}
    leaf_by_leaf = True
    stays_finite = True
    reads_weights = False
    starts_at_zero = True

    @staticmethod
    def is_enabled(config: schema.Config, options: schema.Learner) -> bool:
        return config.skip.spike is not None and "grad_norm" in config.skip.spike.watch

    def watched(self, state: SpikeState, context: Context) -> jax.Array:
        """The value to judge. A group of `accumulate` that is not yet full counts by its share."""
        return context.norm if context.filled is None else context.filled * context.norm

    @property
    def settings(self) -> schema.Spike:
        assert self.plan.config.skip.spike is not None
        return self.plan.config.skip.spike

    def init(self, weights: Flat) -> SpikeState:
        return SpikeState(counter(), jnp.zeros((), self.plan.real), jnp.zeros((), self.plan.real))

    def checks(self, state: SpikeState, context: Context) -> Iterator[tuple[SkipReason, Condition]]:
        yield SkipReason.GRADIENT, jnp.isfinite(context.total_norm)
        yield SkipReason.SPIKE, ~self._is_spike(state, context)

    def after_verdict(self, state: SpikeState, context: Context) -> SpikeState:
        is_spike = self._is_spike(state, context) & jnp.isfinite(context.total_norm)
        return state._replace(seen=jnp.where(is_spike, -(state.spikes_in_a_row + 1), state.seen))

    def apply(self, state: SpikeState, update: Update) -> tuple[SpikeState, Update]:
        context = update.context
        value = self.watched(state, context)

        # Spikes have overwritten the count. They come only after the warm-up, and each update has added one value.
        recounted = state._replace(seen=jnp.maximum(context.updates, self.settings.warmup_steps))
        with_spikes = self._with_value(recounted, self._threshold(state, context), context)
        before = optax.tree.where(state.spikes_in_a_row > 0, with_spikes, state)

        has_new_level = self._is_high(state, context)  # a high value gets here only once the patience is used up
        before = optax.tree.where(has_new_level, optax.tree.zeros_like(state), before)

        limit = before.mean + _LARGEST_RELATIVE_GAP * abs(before.mean)
        limit = jnp.maximum(limit, self._threshold(before, context))
        value = jnp.where(before.mean == 0, value, jnp.minimum(value, limit))
        after = self._with_value(before, value, context)
        # A gradient of 0, as from a batch without a reward, says nothing about the size of the others.
        return optax.tree.where(context.norm > 0, after, state), update

    def _threshold(self, state: SpikeState, context: Context) -> jax.Array:
        deviation = jnp.maximum(jnp.sqrt(state.variance), _LEAST_RELATIVE_DEVIATION * abs(state.mean))
        return state.mean + value_at(self.settings.deviations, context.clock) * deviation

    def _is_high(self, state: SpikeState, context: Context) -> jax.Array:
        is_warmed_up = (state.seen >= self.settings.warmup_steps) | (state.spikes_in_a_row > 0)
        can_judge = is_warmed_up & (state.mean != 0) & (context.norm > 0)  # the norm is 0 if no update is due
        return can_judge & (self.watched(state, context) > self._threshold(state, context))

    def _is_spike(self, state: SpikeState, context: Context) -> jax.Array:
        return self._is_high(state, context) & (state.spikes_in_a_row < self.settings.patience)

    def _with_value(self, state: SpikeState, value: jax.Array, context: Context) -> SpikeState:
        seen = increment(state.seen)
        # A plain mean at first, so that the statistics need no start value.
        rate = jnp.maximum(1 - value_at(self.settings.decay, context.clock), 1 / seen.astype(self.plan.real))
        gap = value - state.mean
        rise = jnp.maximum(gap, 0)
        variance = (1 - rate) * state.variance + 2 * rate * (1 - rate) * rise * rise
        return SpikeState(seen, state.mean + rate * gap, variance)


class LossSpike(Spike):
    """Each learner keeps its own statistics, since those that take turns have losses of their own."""

    name = "loss_spike"
    checks_the_loss = True

    @staticmethod
    def is_enabled(config: schema.Config, options: schema.Learner) -> bool:
        return config.skip.spike is not None and "loss" in config.skip.spike.watch

    def watched(self, state: SpikeState, context: Context) -> jax.Array:
        if context.keywords.get("value") is None:
            raise ConfigError("`skip.spike.watch` needs the loss. Pass `value=loss`, or call `step`.")
        loss = jnp.asarray(context.keywords["value"], self.plan.real)
        return loss if context.filled is None else context.filled * loss + (1 - context.filled) * state.mean

    def checks(self, state: SpikeState, context: Context) -> Iterator[tuple[SkipReason, Condition]]:
        yield SkipReason.LOSS, jnp.isfinite(self.watched(state, context) ** 2)  # the variance squares it
        yield from super().checks(state, context)
