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
from learners.core.parts.base import Part, Update
from learners.core.plan import Flat
from learners.core.state import SkipReason
from learners.core.step import Step
from learners.errors import ConfigError

# A constant norm has no variance, and must not make rounding noise look like a spike.
_LEAST_RELATIVE_DEVIATION = 0.05
# The warm-up skips nothing, so an outlier there is cut to a gap of this many times the mean.
_LARGEST_RELATIVE_GAP = 10


class SpikeState(NamedTuple):
    """Running statistics of a learner's gradient norms, or of its losses."""

    seen: jax.Array
    """How many values the statistics cover. If it is negative, it counts the spikes in a row instead.

    A field for those would keep plain Orbax from restoring what earlier releases stored.
    """
    mean: jax.Array
    variance: jax.Array
    """Twice the mean square of the gaps above the mean. For symmetric noise, that is the usual variance."""

    @property
    def spikes_in_a_row(self) -> jax.Array:
        return jnp.maximum(-self.seen, 0)


class Spike(Part):
    """Watches the learner's gradient norm."""

    name = "spike"
    roles = {"seen": "counter", "mean": "other", "variance": "other"}
    leaf_by_leaf = True
    stays_finite = True
    reads_weights = False
    starts_at_zero = True

    @staticmethod
    def is_enabled(config: schema.Config, options: schema.Learner) -> bool:
        return config.skip.spike is not None and "grad_norm" in config.skip.spike.watch

    @property
    def settings(self) -> schema.Spike:
        assert self.plan.config.skip.spike is not None
        return self.plan.config.skip.spike

    def init(self, params: Flat) -> SpikeState:
        return SpikeState(seen=counter(), mean=jnp.zeros((), self.plan.real), variance=jnp.zeros((), self.plan.real))

    def watched(self, state: SpikeState, step: Step) -> jax.Array:
        """Returns the value to judge. A group of `accumulate` that is not yet full counts by its share."""
        norm = step.norms[self.learner]
        return norm if step.progress is None else step.progress * norm

    def on_every_step(self, state: SpikeState, step: Step) -> SpikeState:
        """Counts the spikes in a row."""
        is_spike = self._is_spike(state, step) & jnp.isfinite(step.total_norm)
        return state._replace(seen=jnp.where(is_spike, -(state.spikes_in_a_row + 1), state.seen))

    def checks(self, state: SpikeState, step: Step) -> Iterator[tuple[SkipReason, Condition]]:
        yield SkipReason.GRADIENT, jnp.isfinite(step.total_norm)
        yield SkipReason.SPIKE, ~self._is_spike(state, step)

    def apply(self, state: SpikeState, update: Update) -> tuple[SpikeState, Update]:
        """Adds this step's value to the statistics."""
        step = update.step
        before = self._after_spikes(state, step)

        has_new_level = self._is_high(state, step)  # a high value gets here only once the patience is used up
        before = optax.tree.where(has_new_level, optax.tree.zeros_like(state), before)

        limit = before.mean + _LARGEST_RELATIVE_GAP * abs(before.mean)
        limit = jnp.maximum(limit, self._threshold(before, step))
        value = self.watched(state, step)
        value = jnp.where(before.mean == 0, value, jnp.minimum(value, limit))
        after = self._add_value(before, value, step)

        # A gradient of 0, as from a batch without a reward, says nothing about the size of the others.
        has_gradient = step.norms[self.learner] > 0
        return optax.tree.where(has_gradient, after, state), update

    def _after_spikes(self, state: SpikeState, step: Step) -> SpikeState:
        """If a series of spikes has just ended, adds it to the statistics as one value at the threshold."""
        # Spikes have overwritten the count. They come only after the warm-up, and each update has added one value.
        seen = jnp.maximum(step.update_count(self.learner), self.settings.warmup_steps)
        with_series = self._add_value(state._replace(seen=seen), self._threshold(state, step), step)
        result: SpikeState = optax.tree.where(state.spikes_in_a_row > 0, with_series, state)
        return result

    def _threshold(self, state: SpikeState, step: Step) -> jax.Array:
        deviation = jnp.maximum(jnp.sqrt(state.variance), _LEAST_RELATIVE_DEVIATION * abs(state.mean))
        deviations = value_at(self.settings.deviations, step.clock_of(self.learner))
        return state.mean + deviations * deviation

    def _is_high(self, state: SpikeState, step: Step) -> jax.Array:
        """Returns whether the value is above the threshold, of statistics that are past their warm-up."""
        is_warmed_up = (state.seen >= self.settings.warmup_steps) | (state.spikes_in_a_row > 0)
        has_gradient = step.norms[self.learner] > 0  # the norm is also 0 if no update is due
        can_judge = is_warmed_up & (state.mean != 0) & has_gradient
        return can_judge & (self.watched(state, step) > self._threshold(state, step))

    def _is_spike(self, state: SpikeState, step: Step) -> jax.Array:
        has_patience = state.spikes_in_a_row < self.settings.patience
        return self._is_high(state, step) & has_patience

    def _add_value(self, state: SpikeState, value: jax.Array, step: Step) -> SpikeState:
        seen = increment(state.seen)
        decay = value_at(self.settings.decay, step.clock_of(self.learner))
        # It is a plain mean at first, so that the statistics need no start value.
        rate = jnp.maximum(1 - decay, 1 / seen.astype(self.plan.real))
        gap = value - state.mean
        rise = jnp.maximum(gap, 0)
        variance = (1 - rate) * state.variance + 2 * rate * (1 - rate) * rise * rise
        return SpikeState(seen, state.mean + rate * gap, variance)


class LossSpike(Spike):
    """Watches the loss. Each learner keeps its own statistics, since those that take turns have losses of their own."""

    name = "loss_spike"
    checks_the_loss = True

    @staticmethod
    def is_enabled(config: schema.Config, options: schema.Learner) -> bool:
        return config.skip.spike is not None and "loss" in config.skip.spike.watch

    def watched(self, state: SpikeState, step: Step) -> jax.Array:
        """Returns the loss. In a group of `accumulate`, the running mean stands in for the calls that are to come."""
        if step.extra_args.get("value") is None:
            raise ConfigError("`skip.spike.watch` needs the loss. Pass `value=loss`, or call `step`.")
        loss = jnp.asarray(step.extra_args["value"], self.plan.real)
        if step.progress is None:
            return loss
        return step.progress * loss + (1 - step.progress) * state.mean

    def checks(self, state: SpikeState, step: Step) -> Iterator[tuple[SkipReason, Condition]]:
        yield SkipReason.LOSS, jnp.isfinite(self.watched(state, step) ** 2)  # the variance squares it
        yield from super().checks(state, step)
