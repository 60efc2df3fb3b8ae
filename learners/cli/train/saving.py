"""A run's checkpoints, and which of them stay."""

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Any

from learners.checkpoint.checkpointer import Checkpointer
from learners.checkpoint.storage import hosts
from learners.checkpoint.storage.files import Files
from learners.checkpoint.storage.retention import Retention
from learners.checkpoint.storage.store import Store
from learners.checkpoint.storage.writer import Writer
from learners.cli.options import Training
from learners.cli.train import journal
from learners.learner import CompositeLearner
from learners.plan import PyTree
from learners.variables.state import LearnerState


class Saver:
    """Holds the workdir against other runs, until `stack` ends.

    Attributes:
        metric: that of --keep-best.
    """

    def __init__(
        self, learner: CompositeLearner, options: Training, workdir: Files, stack: contextlib.ExitStack
    ) -> None:
        self._options, self._stack, self.store = options, stack, Store(workdir.path("checkpoints"))
        self._ranking = Retention(best=options.keep_best and _with_weights(options.keep_best))
        self.metric, self.has_saved = self._ranking.metric, self.store.latest() is not None
        if not self.has_saved:
            hosts.on_first(lambda: journal.check_not_orphaned(workdir))
        stack.enter_context(contextlib.closing(Writer(self.store))).lock()
        self._new_checkpointer = functools.partial(
            Checkpointer,
            workdir.path("checkpoints"),
            learner,
            keep_every=options.keep_every,
            keep_best=self._ranking.best,
            frozen=options.frozen,
            timeout=options.save_timeout,
        )
        self._keep = options.keep
        self.checkpointer = stack.enter_context(self._new_checkpointer(keep=self._keep))

    def save(
        self, variables: PyTree, state: LearnerState, extra: dict[str, Any], metrics: Mapping[str, float] | None = None
    ) -> None:
        """Saves a step with process 0's `extra`. The other hosts may know the same files by other paths."""
        self.checkpointer.save(variables, state, extra=hosts.on_first(lambda: extra), metrics=metrics)

    def keep_all(self, for_now: bool) -> None:
        """Suspends --keep, or lets it apply again."""
        keep = None if for_now else self._options.keep
        if keep != self._keep:
            self.checkpointer.close()
            self._keep, self.checkpointer = keep, self._stack.enter_context(self._new_checkpointer(keep=keep))

    @property
    def ranks_by_evaluation(self) -> bool:
        return self.metric is not None and self.metric.startswith("eval/")

    def is_best(self, metrics: Mapping[str, float], extra: Mapping[str, Any]) -> bool:
        """Whether a held-out score beats those of all saved steps, which is `best` in their `extra`."""
        score, best = self._ranking.score(metrics), self._ranking.score(extra.get("best", {}))
        return (
            self.ranks_by_evaluation and score is not None and math.isfinite(score) and (best is None or score < best)
        )


def _with_weights(metric: str) -> str:
    """`eval/loss` is short for `eval/live/loss`."""
    before, found, name = metric.partition("eval/")
    return f"{before}eval/live/{name}" if found and before in ("", "min:", "max:") and "/" not in name else metric
