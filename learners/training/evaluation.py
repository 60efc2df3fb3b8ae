"""Scores the weights on held-out data, and saves the final models.

A *final model* is a set of slow or averaged weights, with batch statistics that were estimated anew for those weights.
"""

import contextlib

import jax

from learners.checkpoint.checkpointer import Checkpointer
from learners.checkpoint.manifest import Request
from learners.checkpoint.storage.filesystems import Files
from learners.checkpoint.storage.store import Store
from learners.checkpoint.storage.writer import Reason, Writer
from learners.core.gradients.loss import as_loss
from learners.core.plan import Flat, PyTree
from learners.core.update import copies
from learners.errors import ConfigError, Damaged
from learners.flax.batch_stats import STATISTICS, reestimate_batch_stats
from learners.jobs.job import Job
from learners.learner import CompositeLearner
from learners.reports import render
from learners.training.console import say
from learners.training.data import DataIterator
from learners.variables.containers import Variables
from learners.variables.learner_state import LearnerState

Scores = dict[str, dict[str, float]]
"""Held-out scores by the name of the weights, and then by metric."""

_STATISTICS_BATCHES = 32


def as_metrics(scores: Scores) -> dict[str, float]:
    """Flattens scores into metrics with names such as `eval/live/loss`."""
    metrics = {}
    for weights, scores_by_metric in scores.items():
        for name, score in scores_by_metric.items():
            metrics[_metric_name(weights, name)] = score
    return metrics


def _metric_name(weights: str, name: str) -> str:
    return f"eval/{weights}/{name}"


def show(scores: Scores) -> None:
    if not scores:
        return
    rows = []
    for weights, scores_by_metric in scores.items():
        cells = [f"{score:.4f}" for score in scores_by_metric.values()]
        rows.append([weights, *cells])
    table = render.Table("On held-out data", ["weights", *scores["live"]], rows)
    say("", render.as_text([table]))


class Evaluator:
    """Scores the live weights, the slow ones and each average. It holds only one further copy of them at a time."""

    def __init__(self, job: Job, data: DataIterator, workdir: Files, seed: int) -> None:
        self._job = job
        self._data = data
        self._workdir = workdir
        self._seed = seed
        self._averages: dict[str, str | None] = {"slow": None} if copies.formulas(job.plan) else {}
        """For each name in the scores, the `average=` of `eval_variables`."""
        if self._averages.keys() & job.learner.config.averages.keys():
            raise ConfigError("averages.slow: the slow weights are scored under that name. Give the average another.")
        self._averages |= {name: name for name in job.learner.config.averages}
        self._scorable = job.task.evaluate is not None and len(job.task.held_out) > 0
        self._statistics: dict[str, Flat | None] = {}

    def metric_names(self) -> list[str]:
        names = self._job.evaluated_names() if self._scorable else []
        return [_metric_name(weights, name) for weights in ("live", *self._averages) for name in names]

    def scores(self, variables: PyTree, state: LearnerState, final: bool) -> Scores:
        if not self._scorable:
            return {}
        scores = {"live": self._job.evaluate(variables)}
        for name in self._averages:
            weights = self._final_model(name, variables, state) if final else None
            scores[name] = self._job.evaluate(self._weights(name, variables, state) if weights is None else weights)
        return scores

    def save_final_models(self, variables: PyTree, state: LearnerState) -> None:
        """Saves the final models that are missing or damaged."""
        bare = CompositeLearner({"rules": [{"update": "none"}]})
        for name in self._averages:
            store = self._store_of(name)
            if _is_sound(store, int(state.step)):
                continue
            weights = self._final_model(name, variables, state)
            if weights is not None:
                _set_aside(store, store.steps(lambda step: step == int(state.step)), "damaged")
                with Checkpointer(store.directory, bare, keep=1) as checkpointer:
                    checkpointer.save(weights, bare.init(weights).replace(step=state.step))

    def set_aside_final_models(self, after: int) -> None:
        """Sets aside the final models of the steps after `after`, since the run is about to make them again."""
        for name in self._averages:
            store = self._store_of(name)
            _set_aside(store, store.steps(lambda step: step > after), "rolled-back")

    def _store_of(self, name: str) -> Store:
        return Store(self._workdir.path(f"final/{name}"))

    def _weights(self, name: str, variables: PyTree, state: LearnerState) -> PyTree:
        return self._job.learner.eval_variables(variables, state, average=self._averages[name])

    def _final_model(self, name: str, variables: PyTree, state: LearnerState) -> PyTree | None:
        """Returns slow or averaged weights with their own batch statistics, or None if the model has no statistics."""
        if not any(leaf.collection == STATISTICS and not leaf.frozen for leaf in self._job.plan.leaves):
            return None
        weights = self._weights(name, variables, state)
        if name not in self._statistics:
            self._statistics[name] = self._estimate(name, weights)
        statistics = self._statistics[name]
        return None if statistics is None else Variables(weights).rebuild(statistics)

    def _estimate(self, name: str, weights: PyTree) -> Flat | None:
        job = self._job

        def forward(variables: PyTree, batch: PyTree) -> PyTree:
            return as_loss(job.loss(variables, batch, jax.random.key(self._seed))).state_updates or {}

        batches = self._data.first_batches(_STATISTICS_BATCHES)
        try:
            with job.context():
                weights = reestimate_batch_stats(weights, forward, batches, learner=job.learner)
        except ConfigError as error:  # as if the task never updates its statistics
            say(f"final/{name} is not written. {error}")
            return None
        return {key: value for key, value in Variables(weights).leaves.items() if key[0] == STATISTICS}


def _is_sound(store: Store, step: int) -> bool:
    """Returns whether a step is stored, and all of its arrays match their checksums."""

    def read(step: int) -> None:
        store.read(step, [Request(record, record.type, None) for record in store.manifest(step).records])

    if not store.has(step):
        return False
    try:
        store.find(step, read)
    except Damaged:
        return False
    return True


def _set_aside(store: Store, steps: list[int], reason: Reason) -> None:
    if steps:
        with contextlib.closing(Writer(store)) as writer:
            writer.lock()
            writer.set_aside(steps, reason)
