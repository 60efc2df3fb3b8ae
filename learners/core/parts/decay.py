"""Weight decay that follows the rate's schedule but not its size (Loshchilov and Hutter 2019; Wortsman et al. 2023)."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from learners.config.calls import value_at
from learners.config.schema import Config, Learner
from learners.config.selector import Selector
from learners.core.parts.base import Part, Update
from learners.core.plan import misses


class IndependentDecay(Part):
    name = "independent_decay"
    leaf_by_leaf = True
    elementwise = True
    stays_finite = True

    @staticmethod
    def is_enabled(config: Config, options: Learner) -> bool:
        return options.independent_decay is not None

    def selectors(self) -> list[Selector]:
        assert self.options.independent_decay is not None
        return [self.options.independent_decay]

    def problems(self) -> Iterator[str]:
        (selector,) = self.selectors()
        if not selector.optional and not any(leaf.fits(selector) for leaf in self.leaves):
            yield f"learners.{self.learner}.{self.name}: {misses(selector, self.leaves, 'leaf of this learner')}"

    def apply(self, state: None, update: Update) -> tuple[None, Update]:
        settings, clock = self.options.independent_decay, update.context.clock
        assert settings is not None
        share = value_at(settings.rate, clock)
        for schedule in self.options.optimizer.rate_schedules:
            share *= abs(schedule.at(clock)) / schedule.peak

        def decayed(change: jax.Array, weights: jax.Array) -> jax.Array:
            if not settings.cautious:
                return change - share * weights
            shrinks = jnp.real(change * jnp.sign(weights).conj()) < 0  # arXiv 2510.12402
            return jnp.where(shrinks, change - share * weights, change)

        keys = (leaf.key for leaf in self.leaves if leaf.key in update.weights and leaf.fits(settings))
        return state, update.along({key: decayed(update.direction[key], update.weights[key]) for key in keys})
