"""Combines the metrics of single steps into those of whole updates, which under `accumulate` take several steps."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from learners.core.gradients.loss import Reduction
from learners.training.stepper import Stepper, StepReport


class Summary(NamedTuple):
    step: int
    metrics: dict[str, float]
    """The loss and the task's metrics are those of the last whole group. A call that was dropped has its own."""
    previous_update: int | None
    """The step of the update before this one. None under `accumulate` for a step that made no update."""


@dataclasses.dataclass
class _Group:
    """The calls since the last update. Their metrics are combined as those of microbatches are."""

    calls: int = 0
    weight: float = 0.0
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)

    def add(self, report: StepReport, reductions: Mapping[str, Reduction]) -> None:
        self.calls += 1
        self.weight += report.weight
        combined = {name: report.metrics[name] for name in reductions}
        for name in combined.keys() & self.metrics.keys():
            combined[name] = self._combine(reductions[name], self.metrics[name], combined[name], report.weight)
        self.metrics = combined

    def _combine(self, reduction: Reduction, old: float, new: float, weight: float) -> float:
        match reduction:
            case "sum":
                return old + new
            case "max":
                return float(np.maximum(old, new))  # Python's `max` may drop a NaN
            case "min":
                return float(np.minimum(old, new))
            case "row_mean":
                share = 1 / self.calls
            case _:
                share = weight / self.weight if self.weight else math.nan
        return (1 - share) * old + share * new


class Summarizer:
    """Follows a run's steps in order.

    Attributes:
        weight_seen: the sum of all batches' `Loss.weight`.
        last_update: the step of the last update. Without `accumulate`, a skipped step counts as one too.
    """

    METRICS = ("updates", "weight_seen")

    def __init__(self, stepper: Stepper, progress: Mapping[str, Any]) -> None:
        """Starts from the saved result of the method `progress`, or from an empty dict in a new run."""
        self._stepper = stepper
        self.weight_seen: float = progress.get("weight_seen", 0.0)
        self.last_update: int = progress.get("last_update", stepper.step)
        self._group = _Group(**progress.get("group", {}))
        self._last_group_metrics: dict[str, float] = progress.get("last_group_metrics", {})

    def progress(self) -> dict[str, Any]:
        """Returns the totals and the unfinished group as JSON data, for a checkpoint."""
        return {
            "weight_seen": self.weight_seen,
            "last_update": self.last_update,
            "group": vars(self._group),
            "last_group_metrics": self._last_group_metrics,
        }

    def add(self, report: StepReport) -> Summary:
        if math.isfinite(report.weight):
            self.weight_seen += report.weight
        metrics = report.metrics | {"updates": report.updates, "weight_seen": self.weight_seen}
        if self._stepper.accumulates:
            metrics |= self._add_to_group(report)
            if not metrics["updated"]:
                return Summary(report.step, metrics, previous_update=None)
        previous_update = self.last_update
        self.last_update = report.step
        return Summary(report.step, metrics, previous_update)

    def _add_to_group(self, report: StepReport) -> dict[str, float]:
        """Adds a call to the open group, and returns the metrics that take the place of the call's own."""
        is_skipped = report.metrics["skip_reason"] != 0
        ends_group = report.calls_held == 0
        if is_skipped and not ends_group:  # the call alone is dropped
            return {}
        # A stream's last batch flushes its group to an update, even if it is dropped itself.
        is_dropped = is_skipped and report.metrics["updated"]
        if not is_dropped:
            self._group.add(report, self._stepper.reductions)
        if not ends_group:
            return self._last_group_metrics
        metrics = self._group.metrics
        self._group = _Group()
        if report.metrics["updated"]:
            self._last_group_metrics = metrics
        return metrics
