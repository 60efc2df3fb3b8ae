"""Whether a run has diverged: by its skips, by its weights, and under --recover by its loss."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from learners.arrays import codec
from learners.cli.options import Training
from learners.cli.train.journal import reason_of
from learners.divergence import Watchdog
from learners.gradients import loss_scale
from learners.plan import Plan, PyTree
from learners.state import SkipReason
from learners.update.metrics import Metrics
from learners.variables.containers import Variables

_PASSING = (SkipReason.SPIKE, SkipReason.EMPTY_BATCH, SkipReason.NONE)
"""These end by themselves, and say nothing against the weights. NONE is for a good call that waits for its group."""


class Judge:
    def __init__(self, plan: Plan, options: Training, first_step: int, watched: Mapping[str, Any]) -> None:
        self._plan, self._max_skips = plan, options.max_skips
        fields = {"sound_step": first_step, **watched, "max_skips": options.max_skips}
        self._watchdog = Watchdog(**fields) if options.recover else None
        self._unwatched: list[tuple[int, Metrics]] = []

    def note(self, step: int, metrics: Metrics) -> None:
        """Does not wait for the device."""
        if self._watchdog:
            self._unwatched.append((step, metrics))

    def watchdog(self) -> Watchdog | None:
        """Once it has seen all steps so far."""
        for step, metrics in jax.device_get(self._unwatched):
            if self._watchdog and not loss_scale.is_settling(self._plan.config, metrics):
                self._watchdog.has_diverged(step, metrics)
        self._unwatched.clear()
        return self._watchdog

    def problem(self, variables: PyTree, metrics: Mapping[str, float], saving: bool, last: bool) -> str | None:
        """Why the run has diverged, if it has."""
        watchdog = self.watchdog()
        return self.unsound(variables, metrics, saving or last, last) or (watchdog.problem if watchdog else None)

    def unsound(self, variables: PyTree, metrics: Mapping[str, float], saving: bool, stopping: bool) -> str | None:
        """The same, whatever the loss."""
        problem = _diverged_by_skips(self._plan, metrics, self._max_skips, stopping)
        return problem or (_diverged_weights(self._plan, variables) if saving else None)


def _diverged_by_skips(plan: Plan, metrics: Mapping[str, float], limit: int, stopping: bool) -> str | None:
    """What is wrong, if anything. A run that is about to stop cannot wait for `limit`, and forgives only one skip."""
    count, reason = int(metrics["consecutive_skips"]), SkipReason(int(metrics["skip_reason"]))
    if loss_scale.is_settling(plan.config, metrics):
        return None
    if count < limit and not (stopping and count > 1 and reason not in _PASSING):
        return None
    if reason == SkipReason.NONE:
        return f"the last {count} updates were skipped"
    return (
        f"the last {count} steps were skipped (reason: {reason_of(metrics)}; "
        f"loss {metrics['loss']:g}, gradient norm {metrics['grad_norm']:g})"
    )


def _diverged_weights(plan: Plan, variables: PyTree) -> str | None:
    """Only a config that switches the skip off can store such weights."""
    if plan.config.skip.nonfinite:
        return None
    leaves = codec.take(plan, Variables(variables).leaves, (leaf.key for leaf in plan.leaves if leaf.learner))
    bad = (path for (_, path), value in leaves.items() if not jnp.isfinite(value).all())
    return next((f"{path} is not finite, and `skip.nonfinite` is off" for path in bad), None)
