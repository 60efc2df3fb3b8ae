"""Scores on held-out data, and the final models."""

import contextlib

import jax

from learners.adapters.statistics import STATISTICS, reestimate_batch_stats
from learners.checkpoint.checkpointer import Checkpointer
from learners.checkpoint.storage import hosts
from learners.checkpoint.storage.files import Files
from learners.checkpoint.storage.store import Store
from learners.checkpoint.storage.writer import Writer
from learners.cli.train.feeds import Feed
from learners.errors import ConfigError
from learners.gradients.loss import as_loss
from learners.jobs.job import Job
from learners.learner import CompositeLearner
from learners.plan import Flat, PyTree
from learners.update import copies
from learners.variables.containers import Variables
from learners.variables.state import LearnerState

Scores = dict[str, dict[str, float]]
"""By the name of the weights, then by metric."""

_STATISTICS_BATCHES = 32


class Evaluator:
    """Works on the live weights, the slow ones and each average, holding only one further copy at a time."""

    def __init__(self, job: Job, feed: Feed, workdir: Files, seed: int) -> None:
        self._job, self._feed, self._workdir, self._seed = job, feed, workdir, seed
        self._averages: dict[str, str | None] = {"slow": None} if copies.formulas(job.plan) else {}
        if self._averages.keys() & job.learner.config.averages.keys():
            raise ConfigError("averages.slow: the slow weights are scored under that name. Give the average another.")
        self._averages |= {name: name for name in job.learner.config.averages}
        self._scorable = job.task.evaluate is not None and len(job.task.held_out) > 0
        self._statistics: dict[str, Flat | None] = {}

    def metric_names(self) -> list[str]:
        names = self._job.evaluated_names() if self._scorable else []
        return [f"eval/{weights}/{name}" for weights in ("live", *self._averages) for name in names]

    def scores(self, variables: PyTree, state: LearnerState, final: bool) -> Scores:
        if not self._scorable:
            return {}
        scores = {"live": self._job.evaluate(variables)}
        for name in self._averages:
            weights = self._final_model(name, variables, state) if final else None
            scores[name] = self._job.evaluate(self._weights(name, variables, state) if weights is None else weights)
        return scores

    def save_final_models(self, variables: PyTree, state: LearnerState) -> None:
        """Those that are not there yet."""
        bare = CompositeLearner({"rules": [{"update": "none"}]})
        for name in self._averages:
            with Checkpointer(self._workdir.path(f"final/{name}"), bare, keep=1) as checkpointer:
                weights = None if int(state.step) in checkpointer.steps else self._final_model(name, variables, state)
                if weights is not None:
                    checkpointer.save(weights, bare.init(weights).replace(step=state.step))

    def set_aside_final_models(self, after: int) -> None:
        """Those of later steps than the run resumes from are about to be made again."""
        for name in hosts.on_first(lambda: self._workdir.entries("final")):
            if name in self._averages:
                store = Store(self._workdir.path(f"final/{name}"))
                later = store.steps(lambda step: step > after)
                if later:
                    with contextlib.closing(Writer(store)) as writer:
                        writer.lock()
                        writer.set_aside(later, "rolled-back")

    def _weights(self, name: str, variables: PyTree, state: LearnerState) -> PyTree:
        return self._job.learner.eval_variables(variables, state, average=self._averages[name])

    def _final_model(self, name: str, variables: PyTree, state: LearnerState) -> PyTree | None:
        """Slow or averaged weights with batch statistics of their own. None if the model has no such statistics."""
        if not any(leaf.collection == STATISTICS and not leaf.frozen for leaf in self._job.plan.leaves):
            return None
        weights = self._weights(name, variables, state)
        if name not in self._statistics:
            self._statistics[name] = self._estimate(weights)
        statistics = self._statistics[name]
        return None if statistics is None else Variables(weights).rebuild(statistics)

    def _estimate(self, weights: PyTree) -> Flat | None:
        job = self._job

        def forward(variables: PyTree, batch: PyTree) -> PyTree:
            return as_loss(job.loss(variables, batch, jax.random.key(self._seed))).state_updates or {}

        batches = self._feed.first_batches(_STATISTICS_BATCHES)
        try:
            with job.context():
                weights = reestimate_batch_stats(weights, forward, batches, learner=job.learner)
        except ConfigError:  # the task never updates its statistics
            return None
        return {key: value for key, value in Variables(weights).leaves.items() if key[0] == STATISTICS}
