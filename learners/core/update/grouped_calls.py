"""What it means for the verdict that several calls share one update, under `accumulate`.

A call that emits no update is *accumulating*. It is not accepted, but no skip either. A call that the stage has left
out of its group is *dropped*. It is reported as a skip, even if it flushes the group and that is accepted.

Without `accumulate`, each function here changes nothing, and adds nothing to the compiled step.
"""

import jax
import jax.numpy as jnp

from learners.core.arrays.numerics import Condition, all_of
from learners.core.gradients.stage import Check, Gradients
from learners.core.state import SkipReason
from learners.core.step import Step

# An accumulating call must pass these checks to write its state updates.
_SIGNS_OF_A_BAD_BATCH = (SkipReason.STATE_UPDATE, SkipReason.NORM, SkipReason.SPIKE)


def should_emit(gradients: Gradients) -> Condition:
    return True if gradients.group is None else gradients.group.should_emit


def is_dropped(gradients: Gradients) -> Condition:
    return False if gradients.group is None else gradients.group.drop_reason != 0


def is_accumulating(skip_reason: jax.Array, checks: list[Check], gradients: Gradients) -> Condition:
    """Returns whether this is a good call that emits no update."""
    if gradients.group is None:
        return False
    is_good_batch = all_of(*(ok for reason, ok in checks if reason in _SIGNS_OF_A_BAD_BATCH))
    return all_of(~gradients.group.should_emit, skip_reason == 0, is_good_batch)


def without_norms_until_emitted(step: Step, gradients: Gradients) -> Step:
    """Sets the learners' norms to 0 on an accumulating call, so that no part counts it as a step of its own."""
    if gradients.group is None:
        return step
    norms = {learner: jnp.where(gradients.group.should_emit, norm, 0) for learner, norm in step.norms.items()}
    return step._replace(norms=norms)


def no_reason_until_emitted(skip_reason: jax.Array, gradients: Gradients) -> jax.Array:
    """Sets the reason to 0 on an accumulating call, which has no update to skip."""
    if gradients.group is None:
        return skip_reason
    return jnp.where(gradients.group.should_emit, skip_reason, 0)


def with_drop(skip_reason: jax.Array, skip_source: jax.Array, gradients: Gradients) -> tuple[jax.Array, jax.Array]:
    """Returns the reason and the source to report. For a dropped call, they are those that the stage has found."""
    if gradients.group is None:
        return skip_reason, skip_source
    was_dropped = is_dropped(gradients)
    skip_reason = jnp.where(was_dropped, gradients.group.drop_reason, skip_reason)
    skip_source = jnp.where(was_dropped, gradients.group.drop_source, skip_source)
    return skip_reason, skip_source


def without_ended_drops(consecutive_skips: jax.Array, gradients: Gradients) -> jax.Array:
    """Takes a series of dropped calls out of the count of skips in a row, once a good call has ended it.

    Over the calls "bad, bad, good" the count is 1, 2, 0, even if the good call only accumulates. It cannot simply be
    reset, since skipped updates count too, and only an accepted update ends a series of those.
    """
    if gradients.group is None:
        return consecutive_skips
    return jnp.maximum(consecutive_skips - gradients.group.ended_drops, 0)
