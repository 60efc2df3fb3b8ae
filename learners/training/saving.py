"""Saves a run's checkpoints, and decides which of them stay."""

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Self

from learners.checkpoint.checkpointer import Checkpointer
from learners.checkpoint.storage import hosts
from learners.checkpoint.storage.filesystems import Files
from learners.checkpoint.storage.retention import Retention
from learners.checkpoint.storage.store import Store
from learners.checkpoint.storage.writer import Writer
from learners.core.plan import PyTree
from learners.learner import CompositeLearner
from learners.training import metrics_file
from learners.training.options import Options
from learners.training.record import RunRecord
from learners.variables.learner_state import LearnerState


class Saver:
    """Saves a run's steps. Within its `with` block, it holds the workdir against other runs.

    Attributes:
        metric: the name of the metric that `keep_best` goes by.
    """

    def __init__(self, learner: CompositeLearner, options: Options, workdir: Files) -> None:
        self.store = Store(workdir.path("checkpoints"))
        self.has_saved = self.store.latest() is not None
        if not self.has_saved:
            hosts.on_process_0(lambda: metrics_file.check_not_orphaned(workdir))
        self._ranking = Retention(best=options.keep_best and _full_metric_name(options.keep_best))
        self.metric = self._ranking.metric
        self._make_checkpointer = functools.partial(
            Checkpointer,
            self.store.directory,
            learner,
            keep_every=options.keep_every,
            keep_best=self._ranking.best,
            frozen=options.frozen,
            timeout=options.save_timeout,
        )
        self._usual_keep = options.keep
        self._keep = options.keep
        self.checkpointer = self._make_checkpointer(keep=self._keep)
        self._lock = Writer(self.store)

    def __enter__(self) -> Self:
        self._lock.lock()
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.closing(self._lock):
            self.checkpointer.close()

    def save(self, variables: PyTree, state: LearnerState, record: RunRecord, metrics: Mapping[str, float]) -> None:
        """Saves a step with process 0's record. The other hosts may know the same files by other paths."""
        self.checkpointer.save(variables, state, extra=hosts.on_process_0(record.as_extra), metrics=metrics or None)
        self.has_saved = True

    def wait(self) -> None:
        self.checkpointer.wait()

    def suspend_pruning(self, is_suspended: bool) -> None:
        """Suspends `keep`, or lets it apply again."""
        keep = None if is_suspended else self._usual_keep
        if keep != self._keep:
            self.checkpointer.close()
            self.checkpointer = self._make_checkpointer(keep=keep)
            self._keep = keep

    @property
    def ranks_by_evaluation(self) -> bool:
        return self.metric is not None and self.metric.startswith("eval/")

    def is_best(self, metrics: Mapping[str, float], best: Mapping[str, float]) -> bool:
        """Returns whether the metrics hold a held-out score that beats `best`."""
        score = self._ranking.score(metrics) if self.ranks_by_evaluation else None
        if score is None or not math.isfinite(score):
            return False
        best_score = self._ranking.score(best)
        return best_score is None or score < best_score


def _full_metric_name(metric: str) -> str:
    """Expands a short name such as `eval/loss` to `eval/live/loss`, and leaves any other name as it is."""
    direction, is_evaluated, name = metric.partition("eval/")
    is_short = is_evaluated and direction in ("", "min:", "max:") and "/" not in name
    return f"{direction}eval/live/{name}" if is_short else metric
