"""Clipping by norm: first by that of all gradients, and then by that of the learner's own."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.config.calls import value_at
from learners.config.schema import Config, Learner
from learners.core.parts.base import Part, Update


class Clip(Part):
    name = "clip_global_norm"
    leaf_by_leaf = True  # the norms are known beforehand
    stays_finite = True
    reads_weights = False

    @staticmethod
    def is_enabled(config: Config, options: Learner) -> bool:
        return config.clip_global_norm is not None or options.clip_global_norm is not None

    def apply(self, state: None, update: Update) -> tuple[None, Update]:
        step = update.step
        shared_limit = self.plan.config.clip_global_norm
        learner_limit = self.options.clip_global_norm

        factor = jnp.ones((), self.plan.real)
        if shared_limit is not None:
            factor = _clip_factor(step.total_norm, value_at(shared_limit, step.clock))
        if learner_limit is not None:
            remaining_norm = factor * step.norms[self.learner]
            factor *= _clip_factor(remaining_norm, value_at(learner_limit, update.clock))

        clipped = {key: grad * factor.astype(grad.real.dtype) for key, grad in update.updates.items()}
        return state, update.with_updates(clipped)


def _clip_factor(norm: jax.Array | float, limit: ArrayLike) -> jax.Array:
    """Returns `min(1, limit / norm)`, without dividing by a norm of 0."""
    is_over = jnp.greater(norm, limit)
    return jnp.where(is_over, limit, 1.0) / jnp.where(is_over, norm, 1.0)
