"""Tells a run that has diverged, whose state must not take the place of a good checkpoint."""

import math
from collections.abc import Mapping

import jax.numpy as jnp

from learners.cli.train.progress import reason_of
from learners.config.schema import LossScale
from learners.core.parts import loss_scale
from learners.core.placing import runs
from learners.core.plan import Plan, PyTree
from learners.core.reasons import SkipReason
from learners.variables.containers import Variables

_PASSING = (SkipReason.SPIKE, SkipReason.EMPTY_BATCH)
"""These end by themselves, and say nothing against the weights."""


def of_skips(plan: Plan, metrics: Mapping[str, float], limit: int, stopping: bool) -> str | None:
    """What is wrong, if anything. A run that is about to stop cannot wait for `limit`, and forgives only one skip."""
    count, reason = int(metrics["consecutive_skips"]), SkipReason(int(metrics["skip_reason"]))
    # An overflow in the backward pass alone ends once the scale is low enough.
    overflowed = reason == SkipReason.GRADIENT and math.isfinite(metrics["loss"])
    if isinstance(plan.config.loss_scale, LossScale) and overflowed and metrics["loss_scale"] > loss_scale.LEAST:
        return None
    if count < limit and not (stopping and count > 1 and reason not in _PASSING):
        return None
    return (
        f"the last {count} steps were skipped (reason: {reason_of(metrics)}; "
        f"loss {metrics['loss']:g}, gradient norm {metrics['grad_norm']:g})"
    )


def of_weights(plan: Plan, variables: PyTree) -> str | None:
    """Only a config that switches the skip off can store such weights."""
    if plan.config.skip.nonfinite:
        return None
    leaves = runs.take(plan, Variables(variables).leaves, (leaf.key for leaf in plan.leaves if leaf.learner))
    bad = (path for (_, path), value in leaves.items() if not jnp.isfinite(value).all())
    return next((f"{path} is not finite, and `skip.nonfinite` is off" for path in bad), None)
