"""Finds out ahead of the verdict whether a learner's update would be finite. `overflow.py` says who needs that."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from learners.core.arrays import control
from learners.core.arrays.numerics import Condition, all_of, negate
from learners.core.step import Step
from learners.core.update import overflow, sublearner
from learners.core.update.outcome import Outcome, Share, share_of
from learners.core.update.workers import Agree


class Trial(NamedTuple):
    is_finite: Condition
    """Whether the learner's update is finite. It is a plain True if that was known without computing it."""
    precomputed: Share | None = None
    """The update itself, if it is too costly to compute a second time."""


def try_learner(step: Step, learner: str, if_skipped: Outcome, inputs_pass: Condition, agree: Agree) -> Trial:
    """Tries a learner's update, unless it is known to be finite, is not due, or its inputs have failed a check."""
    plan = step.plan
    is_safe = agree(overflow.is_known_to_stay_finite(step, learner, if_skipped.variables))
    if is_safe is True:
        return Trial(is_finite=True)
    is_needed = all_of(negate(is_safe), inputs_pass, step.is_active(learner))
    old = share_of(plan, learner, if_skipped)

    if overflow.precomputes_results(plan, learner):
        not_needed = (old, jnp.array(True))
        new, is_finite = control.branch(is_needed, lambda _: sublearner.precompute(step, learner, old), not_needed)
        return Trial(agree(is_finite), precomputed=new)

    def dry_run(_: jax.Array) -> jax.Array:
        # The share is taken anew, so that its leaves are sliced out of their stacks inside the branch.
        is_finite = sublearner.dry_run(step, learner, share_of(plan, learner, if_skipped))
        # A GPU's compiler takes a branch of elementwise work and sums for cheap, and would run it on every step.
        return jax.lax.optimization_barrier(is_finite)

    is_rare = not overflow.needs_check(plan, learner) or step.may_sit_out(learner)
    is_worth_a_branch = plan.config.learners[learner].offload or (is_rare and control.is_large(old.params))
    run_if = control.branch if is_worth_a_branch else control.when
    is_finite = run_if(is_needed, dry_run, jnp.array(True))
    return Trial(agree(is_finite))
