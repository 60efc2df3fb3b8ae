"""The compiled training step, with the arrays that it works on."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from learners.config.calls import Clock
from learners.core.gradients import accumulation
from learners.core.gradients.loss import Loss, Reduction, as_loss
from learners.core.plan import PyTree
from learners.core.update.metrics import Metrics
from learners.jobs.job import Job
from learners.learner import CompositeLearner
from learners.variables.learner_state import LearnerState

# These travel among the metrics, under names that no metric of a task is likely to have.
_WEIGHT = "<weight>"
_UPDATES = "<updates>"
_CALLS_HELD = "<calls held>"
_CALLS_LEFT = "<calls left>"


class StepReport(NamedTuple):
    """What one step has measured, on the host."""

    step: int
    updates: int
    """The count of updates so far."""
    weight: float
    """The batch's `Loss.weight`."""
    calls_held: int
    """Under `accumulate`, the calls that now wait for an update."""
    metrics: dict[str, float]


class Stepper:
    """Takes steps without waiting for the device, and reads their metrics later.

    Each array that enters or leaves `jit`, and each node of a pytree, costs the host time on every step. So the
    variables and the state are kept as a flat list, and the metrics come back as one vector.

    Attributes:
        step: the steps taken so far.
        updates: the updates made, as of the last `read_reports`.
        steps_to_update: the least number of steps until the next update, as of the last `read_reports`.
        reductions: the task's `Loss.reduce` for each of its metrics, and for `loss`. It is known from the first step.
    """

    def __init__(self, job: Job, seed: int) -> None:
        self.step = 0
        self.updates = 0
        self.steps_to_update = 1
        self.reductions: dict[str, Reduction] = {}
        self.accumulates = job.learner.config.accumulate != 1
        self._job = job
        self._seed = seed
        self._learner = job.learner
        self._leaves: list[jax.Array] = []
        self._structure = jax.tree.structure(None)
        self._names: list[str] = []
        self._layout = np.dtype([])
        self._unread: list[jax.Array] = []
        self._flags = {flag: jnp.array(flag) for flag in (False, True)} if self.accumulates else {}
        self._jitted = jax.jit(self._traced_step, static_argnums=0, donate_argnums=1)

    def load(self, variables: PyTree, state: LearnerState, learner: CompositeLearner) -> None:
        """Goes on from these arrays. `learner` may have other rates than the job's, but is the same in each call."""
        self.step = int(state.step)
        self.updates = int(state.applied)
        self._learner = learner
        self._leaves, self._structure = jax.tree.flatten((variables, state))

    def unload(self) -> None:
        self._leaves = []

    def arrays(self) -> tuple[PyTree, LearnerState]:
        """Returns the variables and the state. The next step takes their buffers."""
        variables, state = jax.tree.unflatten(self._structure, self._leaves)
        return variables, state

    def take_step(self, batch: PyTree, flush: bool) -> None:
        """Hands the device a step. With `flush`, it ends its group of accumulated calls."""
        self._leaves, words = self._jitted(self._structure, self._leaves, batch, self._flags.get(flush))
        self._unread.append(words)
        self.step += 1

    def read_reports(self) -> Iterator[StepReport]:
        """Yields a report on each step since the last call, as soon as the device has finished that step."""
        unread = self._unread
        self._unread = []
        for words in unread:
            words.copy_to_host_async()
        for step, words in enumerate(unread, start=self.step - len(unread) + 1):
            values = np.asarray(words).view(self._layout).item()
            metrics = dict(zip(self._names, values, strict=True))
            self.updates = metrics.pop(_UPDATES)
            self.steps_to_update = metrics.pop(_CALLS_LEFT, 1)
            weight = metrics.pop(_WEIGHT)
            calls_held = metrics.pop(_CALLS_HELD, 0)
            yield StepReport(step, self.updates, weight, calls_held, metrics)

    def _traced_step(
        self, structure: PyTreeDef, leaves: list[jax.Array], batch: PyTree, flush: jax.Array | None
    ) -> tuple[list[jax.Array], jax.Array]:
        variables, state = jax.tree.unflatten(structure, leaves)
        step = functools.partial(self._learner.step, self._loss, flush=False if flush is None else flush)
        variables, state, metrics = self._job.apply(step, self._seed, variables, state, batch)

        metrics[_UPDATES] = state.applied
        if self.accumulates:
            metrics |= _count_calls(state, metrics)
        return jax.tree.leaves((variables, state)), self._pack(metrics)

    def _pack(self, metrics: Metrics) -> jax.Array:
        """Returns the bits of all metrics as one vector, and notes how the host can take that apart."""
        self._names = sorted(metrics)
        values = [metrics[name] for name in self._names]
        self._layout = np.dtype([("", value.dtype) for value in values])
        return jnp.hstack([jax.lax.bitcast_convert_type(value, jnp.uint32) for value in values])

    def _loss(self, *arguments: Any) -> Loss:
        """Calls the task's loss, and adds the batch's `Loss.weight` to its metrics."""
        loss = as_loss(self._job.loss(*arguments))
        self.reductions = {name: loss.reduce.get(name, "mean") for name in ("loss", *loss.metrics)}
        metrics = {**loss.metrics, _WEIGHT: loss.weight}
        return dataclasses.replace(loss, metrics=metrics, reduce={**loss.reduce, _WEIGHT: "sum"})


def _count_calls(state: LearnerState, metrics: Metrics) -> Metrics:
    """Returns how many calls the open group of `accumulate` holds, and how many more it needs."""
    config = state.plan.config
    inputs = {name: metrics[f"inputs/{name}"] for name in config.inputs}
    needed = accumulation.calls_per_update(config, Clock(state.applied, inputs, state.plan.real))
    calls_by_group = [group.calls for group in accumulation.groups_of(state.learners)]
    held = jnp.array(calls_by_group, jnp.int32).max(initial=0)
    return {_CALLS_HELD: held, _CALLS_LEFT: jnp.maximum(needed.astype(jnp.int32) - held, 1)}
