"""Weight decay that follows the rate's schedule but not its size (Loshchilov and Hutter 2019; Wortsman et al. 2023)."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.config.calls import value_at
from learners.config.schema import Config, Learner
from learners.config.selector import Selector
from learners.core.parts.base import Part, Update
from learners.core.plan import why_nothing_matches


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
            problem = why_nothing_matches(selector, self.leaves, "leaf of this learner")
            yield f"learners.{self.learner}.{self.name}: {problem}"

    def apply(self, state: None, update: Update) -> tuple[None, Update]:
        settings = self.options.independent_decay
        assert settings is not None
        rate = value_at(settings.rate, update.clock)
        for schedule in self.options.optimizer.rate_schedules:
            rate *= abs(schedule.at(update.clock)) / schedule.peak

        decayed = {}
        for leaf in self.leaves:
            if leaf.key in update.params and leaf.fits(settings):
                decayed[leaf.key] = _decay(update.updates[leaf.key], update.params[leaf.key], rate, settings.cautious)
        return state, update.with_updates(decayed)


def _decay(update: jax.Array, param: jax.Array, rate: ArrayLike, is_cautious: bool) -> jax.Array:
    """Adds the decay to an update. A cautious one acts only where the update too shrinks (arXiv 2510.12402)."""
    decayed = update - rate * param
    if not is_cautious:
        return decayed
    is_shrinking = jnp.real(update * jnp.sign(param).conj()) < 0
    return jnp.where(is_shrinking, decayed, update)
