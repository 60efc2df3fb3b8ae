"""Clipping by norm: that of all gradients first, then the learner's own."""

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
        context, factor = update.context, jnp.ones((), self.plan.real)
        shared_limit, own_limit = self.plan.config.clip_global_norm, self.options.clip_global_norm
        if shared_limit is not None:
            factor = _factor(context.total_norm, value_at(shared_limit, context.shared_clock))
        if own_limit is not None:
            factor *= _factor(factor * context.norm, value_at(own_limit, context.clock))
        return state, update.along(
            {key: grad * factor.astype(grad.real.dtype) for key, grad in update.direction.items()}
        )


def _factor(norm: jax.Array, limit: ArrayLike) -> jax.Array:
    over = norm > limit
    return jnp.where(over, limit, 1.0) / jnp.where(over, norm, 1.0)
