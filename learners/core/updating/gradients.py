"""One forward and backward pass."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from learners.core.parts import observers
from learners.core.placing import arrays
from learners.core.plan import FP8, Flat, Plan, PyTree
from learners.core.state import State
from learners.core.updating import sublearner
from learners.core.updating.inputs import Loss, Statistics
from learners.core.updating.metrics import Metrics

FlatLoss = Callable[[Flat, PyTree, jax.Array | None], Loss]
"""A loss function over flat leaves, whose state updates are flat too and already filtered by the plan."""


class Pass(NamedTuple):
    grads: Flat
    statistics: Statistics
    state_updates: Flat
    """Advanced RNG state is among them."""
    metrics: Metrics
    """`loss` is among them."""
    weight: jax.Array | float


def probes(plan: Plan, only: tuple[str, ...], near: PyTree) -> Statistics:
    """Zeros in the shape of all statistics, on the mesh of the arrays in `near`."""
    zeros: Statistics = {}
    for part in observers(plan, only):
        zeros.setdefault(part.learner, {})[part.name] = part.probe()
    return arrays.replicated(zeros, arrays.mesh_of(near))


def differentiate(
    plan: Plan,
    loss_fn: FlatLoss,
    state: State,
    only: tuple[str, ...],
    leaves: Flat,
    batch: PyTree,
    key: jax.Array | None,
) -> Pass:
    """Leaves that cannot move stay out of the backward pass."""
    fp8 = [leaf.key for leaf in plan.leaves if leaf.collection == FP8 and leaf.takes_state_updates]
    wanted = [leaf.key for name in only for leaf in plan.owned[name]] + fp8

    def plain(chosen: Flat) -> Loss:
        return loss_fn(leaves | chosen, batch, key)

    def objective(chosen: Flat, probes: Statistics) -> tuple[jax.Array, Loss]:
        watched: Callable[[Flat], Loss] = plain
        for part in observers(plan, only):
            own = state.learners[part.learner]
            due = part.due(sublearner.state_of(part, own), own.clock) & sublearner.runs(part.options, own.clock)
            watched = functools.partial(part.watch, watched, probe=probes[part.learner][part.name], due=due)
        loss = watched(chosen)
        return jnp.asarray(loss.value), loss

    arguments = {name: leaves[name] for name in wanted}, probes(plan, only, (leaves, batch))
    (grads, statistics), loss = jax.grad(objective, (0, 1), has_aux=True)(*arguments)
    state_updates = loss.state_updates | {name: grads.pop(name) for name in fp8}
    metrics = {name: jnp.asarray(value, jnp.float32) for name, value in {**loss.metrics, "loss": loss.value}.items()}
    return Pass(grads, statistics, state_updates, metrics, loss.weight)
