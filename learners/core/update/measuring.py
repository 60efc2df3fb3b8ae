"""The one pass over the gradients that precedes the verdict, in which their norms are measured."""

import functools

import jax
import jax.numpy as jnp

from learners.core.arrays import placing
from learners.core.arrays.numerics import norm, pack_small
from learners.core.gradients import norms
from learners.core.gradients.stage import Gradients
from learners.core.plan import Flat
from learners.core.step import Step


def with_norms(step: Step, gradients: Gradients) -> Step:
    """Returns the step with the gradients, their norms, and all else that the parts need from the stages."""
    grads = placing.constrain_to_state_sharding(step.plan, gradients.grads)
    partial_norms = norms.partial_norms(step.call, _unshared_on_cpu(grads))
    learner_norms = {learner: _learner_norm(step, learner, partial_norms) for learner in step.call.learners}
    return step._replace(
        grads=grads,
        partial_norms=partial_norms,
        norms=learner_norms,
        total_norm=norm(learner_norms.values()).astype(step.plan.real),
        statistics=gradients.statistics,
        search_losses=gradients.search_losses,
        progress=None if gradients.group is None else gradients.group.progress,
    )


def _unshared_on_cpu(grads: Flat) -> Flat:
    """Puts each gradient behind a barrier, or else a CPU would store its square for the norm and Adam to share.

    One barrier for all of them would take a time to compile that is quadratic in their number.
    """
    with_barriers = functools.partial(jax.tree.map, jax.lax.optimization_barrier)
    result: Flat = jax.lax.platform_dependent(grads, cpu=with_barriers, default=lambda grads: grads)
    return result


def _learner_norm(step: Step, learner: str, partial_norms: Flat) -> jax.Array:
    """Returns a learner's gradient norm. If the learner is not active, that is 0, so that it counts nowhere."""
    whole = []
    sharded = []
    for key in step.plan.trained([learner]):
        if placing.is_replicated(step.plan, key, partial_norms[key]):
            whole.append(partial_norms[key])
        else:
            sharded.append(partial_norms[key])
    learner_norm = norm(pack_small(whole) + sharded)  # packing the sharded ones would gather them
    return jnp.where(step.is_active(learner), learner_norm, 0).astype(step.plan.real)
