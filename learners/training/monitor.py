"""Decides whether a run has diverged: by its skips, by its weights, and under `recover` by a `Watchdog`."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from learners.core.arrays import codec
from learners.core.gradients import loss_scale, skip_source
from learners.core.plan import Plan
from learners.core.state import SkipReason
from learners.training.options import Options
from learners.training.stepper import Stepper, StepReport
from learners.training.watchdog import Watchdog
from learners.variables.containers import Variables

_FIRST_STEPS = 30
"""The watchdog sees these even without `recover`. A resume or a branch that adds it must know where the loss began."""
_HARMLESS = (SkipReason.SPIKE, SkipReason.EMPTY_BATCH, SkipReason.NONE)
"""These end by themselves, and say nothing against the weights. NONE is for a good call that waits for its group."""


class DivergenceMonitor:
    """Tells a failure, with which a run cannot go on, from an alarm, which is only a reason to go back."""

    def __init__(self, plan: Plan, options: Options, stepper: Stepper, stored: Mapping[str, Any]) -> None:
        """Starts from the saved result of the method `stored`, or from an empty dict in a new run."""
        self._plan = plan
        self._options = options
        self._stepper = stepper
        self._metrics: Mapping[str, float] = {}
        """The metrics of the last step."""
        fields: dict[str, Any] = {"sound_step": stepper.step, "watch": "loss", **stored}
        if fields["watch"] != options.watch:
            fields = {"sound_step": stepper.step, "watch": options.watch}
        fields["max_skips"] = options.max_skips
        self._watchdog = Watchdog(**fields)

    def stored(self) -> dict[str, Any]:
        """Returns the watchdog's fields as JSON data, for a checkpoint."""
        step = self._stepper.step
        is_current = self._options.recover or (step < _FIRST_STEPS and self._watchdog.problem is None)
        watchdog = self._watchdog if is_current else self._watchdog.restarted(step)
        return dict(vars(watchdog))

    def note_retry(self, is_strict: bool) -> None:
        self._watchdog.is_retry = is_strict

    def observe(self, report: StepReport) -> None:
        self._metrics = report.metrics
        is_watched = self._options.recover or report.step <= _FIRST_STEPS
        if is_watched and not loss_scale.is_settling(self._plan.config, report.metrics):
            self._watchdog.has_diverged(report.step, report.metrics)

    @property
    def alarm(self) -> str | None:
        return self._watchdog.problem if self._options.recover else None

    def restart(self) -> None:
        """Accepts where the run is now, and learns its level anew from there."""
        self._watchdog = self._watchdog.restarted(self._stepper.step)

    @property
    def sound_step(self) -> int:
        return self._watchdog.sound_step

    @property
    def is_in_doubt(self) -> bool:
        """Whether the last steps may prove to be the start of a divergence."""
        is_suspect = self._options.recover > 0 and self.sound_step < self._stepper.step
        return is_suspect or self._metrics["consecutive_skips"] > 0

    def failure(self, is_saving: bool, is_stopping: bool) -> str | None:
        """Returns why the run cannot go on, if it cannot."""
        failure = self._too_many_skips(is_stopping)
        if failure is None and self.alarm and not self._metrics["skipped"] and not math.isfinite(self._metrics["loss"]):
            failure = "the loss is not finite"
        if failure is None and is_saving:
            failure = self._broken_weight()
        return failure

    def _too_many_skips(self, is_stopping: bool) -> str | None:
        metrics = self._metrics
        count = metrics["consecutive_skips"]
        if count == 0 or loss_scale.is_settling(self._plan.config, metrics):
            return None
        reason = SkipReason(int(metrics["skip_reason"]))
        # A run that is about to stop cannot wait for `max_skips`, and forgives only one skip.
        ends_in_skips = is_stopping and count > 1 and reason not in _HARMLESS
        if count < self._options.max_skips and not ends_in_skips:
            return None
        if reason == SkipReason.NONE:
            return f"the last {count} updates were skipped"
        return (
            f"the last {count} steps were skipped (reason: {skip_source.reason_of(metrics)}; "
            f"loss {metrics['loss']:g}, gradient norm {metrics['grad_norm']:g})"
        )

    def _broken_weight(self) -> str | None:
        """Returns a message that names a weight which is not finite, if any. That needs `skip.nonfinite` to be off."""
        if self._plan.config.skip.nonfinite:
            return None
        variables, _ = self._stepper.arrays()
        trained = [leaf.key for leaf in self._plan.leaves if leaf.learner]
        for (_, path), weight in codec.take(self._plan, Variables(variables).leaves, trained).items():
            if not jnp.isfinite(weight).all():
                return f"{path} is not finite, and `skip.nonfinite` is off"
        return None
