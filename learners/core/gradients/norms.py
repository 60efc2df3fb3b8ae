"""Gradient norms. One pass makes a small array of partial norms of each gradient, from which larger norms follow."""

import jax
import jax.numpy as jnp

from learners.core.arrays import codec
from learners.core.arrays.numerics import condense_to_norms, norm
from learners.core.plan import Flat
from learners.core.step import Call, Step


def partial_norms(call: Call, grads: Flat) -> Flat:
    """Returns, for each leaf that trains, a small array that has the norm of its gradient, layer by layer."""
    leaves = codec.take(call.plan, grads, call.trained)
    return {key: condense_to_norms(grad, call.plan.by_key[key].layer_axis) for key, grad in leaves.items()}


def active_norm(step: Step, leaves: Flat) -> jax.Array:
    """Returns the norm over those leaves whose learner is active on this step."""
    norms = []
    for learner, is_active in step.activity.items():
        learner_norm = norm(leaves[key] for key in step.plan.trained([learner]))
        norms.append(jnp.where(is_active, learner_norm, 0))
    return norm(norms)


def are_finite(step: Step, partial_norms: Flat) -> jax.Array:
    """Returns whether the gradients with these partial norms are finite, on all replicas."""
    is_finite = jnp.isfinite(active_norm(step, partial_norms))
    return jax.lax.pmin(is_finite, step.call.axes) if step.accumulates_per_replica else is_finite
