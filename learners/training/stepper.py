"""The compiled training step, with the arrays that it works on."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from learners.arrays.numerics import is_inexact
from learners.gradients import accumulation
from learners.gradients.loss import Loss, Reduction, as_loss
from learners.jobs.job import Job
from learners.learner import CompositeLearner
from learners.plan import PyTree
from learners.variables.state import LearnerState

# These travel among the metrics, under names that no metric of a task is likely to have.
_WEIGHT = "<weight>"
_UPDATES = "<updates>"
_GROUP_SIZE = "<group size>"


class StepReport(NamedTuple):
    """What one step has measured, on the host."""

    step: int
    updates: int
    """The count of updates so far."""
    weight: float
    """The batch's `Loss.weight`."""
    group_size: int
    """Under `accumulate`, the calls that now wait for an update."""
    metrics: dict[str, float]


class Stepper:
    """Takes steps without waiting for the device, and reads their metrics later.

    Each array that enters or leaves `jit`, and each node of a pytree, costs the host time on every step. So the
    variables and the state are kept as a flat list, and the metrics come back as one vector of each kind of number.

    Attributes:
        step: the steps taken so far.
        updates: the updates made, as of the last `read_reports`.
        reductions: the task's `Loss.reduce` for each of its metrics, and for `loss`. It is known from the first step.
    """

    def __init__(self, job: Job, seed: int) -> None:
        self.step = 0
        self.updates = 0
        self.reductions: dict[str, Reduction] = {}
        self.accumulates = job.learner.config.accumulate != 1
        self._job = job
        self._seed = seed
        self._learner = job.learner
        self._leaves: list[jax.Array] = []
        self._structure = jax.tree.structure(None)
        self._names: list[str] = []
        self._unread: list[tuple[jax.Array, jax.Array]] = []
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
        self._leaves, vectors = self._jitted(self._structure, self._leaves, batch, self._flags.get(flush))
        self._unread.append(vectors)
        self.step += 1

    def read_reports(self) -> list[StepReport]:
        """Waits for the steps since the last call, and returns a report on each."""
        for floats, integers in self._unread:
            floats.copy_to_host_async()
            integers.copy_to_host_async()
        reports = []
        first_step = self.step - len(self._unread) + 1
        for step, (floats, integers) in enumerate(self._unread, first_step):
            metrics = dict(zip(self._names, floats.tolist() + integers.tolist(), strict=True))
            self.updates = metrics.pop(_UPDATES)
            weight = metrics.pop(_WEIGHT)
            group_size = metrics.pop(_GROUP_SIZE)
            reports.append(StepReport(step, self.updates, weight, group_size, metrics))
        self._unread.clear()
        return reports

    def _traced_step(
        self, structure: PyTreeDef, leaves: list[jax.Array], batch: PyTree, flush: jax.Array | None
    ) -> tuple[list[jax.Array], tuple[jax.Array, jax.Array]]:
        variables, state = jax.tree.unflatten(structure, leaves)
        step = functools.partial(self._learner.step, self._loss, flush=False if flush is None else flush)
        variables, state, metrics = self._job.apply(step, self._seed, variables, state, batch)

        group_sizes = [group.calls for group in accumulation.groups_of(state.learners)]
        metrics[_GROUP_SIZE] = functools.reduce(jnp.maximum, group_sizes, jnp.int32(0))
        metrics[_UPDATES] = state.applied
        floats = {name: metrics[name] for name in sorted(metrics) if is_inexact(metrics[name])}
        integers = {name: metrics[name] for name in sorted(metrics) if name not in floats}
        self._names = [*floats, *integers]
        vectors = jnp.stack(list(floats.values())), jnp.stack(list(integers.values()))
        return jax.tree.leaves((variables, state)), vectors

    def _loss(self, *arguments: Any) -> Loss:
        """The task's loss, which also reports its weight."""
        loss = as_loss(self._job.loss(*arguments))
        self.reductions = {name: loss.reduce.get(name, "mean") for name in ("loss", *loss.metrics)}
        metrics = {**loss.metrics, _WEIGHT: loss.weight}
        return dataclasses.replace(loss, metrics=metrics, reduce={**loss.reduce, _WEIGHT: "sum"})
