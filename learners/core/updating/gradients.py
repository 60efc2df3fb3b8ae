"""One forward and backward pass."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.config.calls import Clock
from learners.core import varying
from learners.core.numerics import Condition, any_of, when, widen
from learners.core.parts import loss_scale, observers
from learners.core.parts.base import Observer
from learners.core.placing import arrays, runs
from learners.core.plan import FP8, Flat, Key, Plan, PyTree
from learners.core.state import State
from learners.core.updating import reductions, replicas, sublearner
from learners.core.updating.inputs import Loss, Statistics
from learners.core.updating.reductions import Modes, Reported
from learners.errors import ConfigError, listing

FlatLoss = Callable[[Flat, PyTree, jax.Array | None], Loss]
"""A loss function over flat leaves, whose state updates are flat too and already filtered by the plan."""


class Pass(NamedTuple):
    grads: Flat
    """Of whole variables."""
    statistics: Statistics
    state_updates: Flat
    """Advanced RNG state is among them."""
    reported: Reported
    weight: ArrayLike
    """The mean over the replicas."""


def probes(plan: Plan, only: tuple[str, ...], near: PyTree) -> Statistics:
    """Zeros in the shape of all statistics, on the mesh of the arrays in `near`."""
    zeros: Statistics = {}
    for part in observers(plan, only):
        zeros.setdefault(part.learner, {})[part.name] = part.probe()
    return arrays.replicated(zeros, arrays.mesh_of(near))


class Backward(NamedTuple):
    """What stays the same for all microbatches of a step."""

    plan: Plan
    loss_fn: FlatLoss
    state: State
    only: tuple[str, ...]
    axes: replicas.Axes
    hyperparameters: dict[str, jax.Array]

    @property
    def scale(self) -> jax.Array | None:
        return loss_scale.current(self.plan.config, self.state, self.only)

    @property
    def fp8_scales(self) -> list[Key]:
        return [leaf.key for leaf in self.plan.leaves if leaf.collection == FP8 and leaf.takes_state_updates]

    @property
    def trained(self) -> list[Key]:
        """Leaves that cannot move stay out of the backward pass."""
        return [leaf.key for name in self.only for leaf in self.plan.owned[name]]

    @property
    def is_needed(self) -> Condition:
        """False when all learners are outside their phase. fp8 scales still need it, for their state updates."""
        options, states = self.plan.config.learners, self.state.learners
        needed = any_of(
            bool(self.fp8_scales), *(sublearner.is_in_phase(options[x], states[x].clock) for x in self.only)
        )
        # Outside `jit`, a branch would be compiled on every call.
        return needed if isinstance(needed, jax.core.Tracer) else bool(needed)

    def run(self, leaves: Flat, batch: PyTree, key: jax.Array | None) -> Pass:
        """The gradients and statistics are still each replica's own. Their mean is that of the whole batch."""

        def objective(chosen: Flat, probes: Statistics) -> tuple[jax.Array, Loss]:
            loss = self._watched(lambda chosen: self.loss_fn(leaves | chosen, batch, key), probes)(chosen)
            value = self._share(loss) * jnp.asarray(loss.value)
            return varying.along(value if self.scale is None else self.scale * value, self.axes), loss

        # Typed as varying, or else `shard_map` would sum their gradients over the replicas at once.
        chosen = runs.holding(self.plan, leaves, self.trained + self.fp8_scales)
        zero_statistics = varying.along(probes(self.plan, self.only, (leaves, batch)), varying.axes_of(chosen))
        arguments = varying.along((chosen, zero_statistics), self.axes)
        (grads, statistics), loss = _gradient_if(self.is_needed, objective, arguments)

        # Along these axes, `shard_map` has summed the gradients.
        summed = varying.axes_of(loss.value) - varying.axes_of(arguments[0])
        if summed and chosen and self.axes:
            raise ConfigError(f"axis_name: the loss also differs along {listing(sorted(summed))}. Name that axis too.")
        if summed and chosen:  # independent replicas that start from the same weights
            return self.run(leaves | varying.along(chosen, summed), batch, key)

        state_updates = loss.state_updates | runs.take(self.plan, grads, self.fp8_scales)
        grads = runs.holding(self.plan, grads, self.trained)
        if self.scale is not None:
            grads = {name: widen(grad) / self.scale for name, grad in grads.items()}
            statistics = weigh_statistics(self.plan, self.only, statistics, 1 / self.scale)
        metrics = {name: jnp.asarray(x, jnp.float32) for name, x in {**loss.metrics, "loss": loss.value}.items()}
        reported = Reported(metrics, dict(loss.aux), Modes(loss.reduce.items())).map(reductions.of_one_pass)
        _check_rows(reported, batch)
        if not self.axes:
            return Pass(grads, statistics, state_updates, reported, loss.weight)
        counts = True if is_known_to_count(loss.weight) else jnp.asarray(loss.weight) != 0
        return Pass(
            *replicas.without_padding((grads, statistics), counts),
            state_updates=replicas.agree(self.plan, state_updates, leaves, self.axes, counts),
            reported=reductions.over_replicas(reported, self.axes, self._share(loss), counts),
            weight=loss.weight if counts is True else replicas.mean(jnp.float32(loss.weight), self.axes),
        )

    def _share(self, loss: Loss) -> jax.Array | float:
        """This replica's weight, relative to that of the average replica."""
        if not self.axes or is_known_to_count(loss.weight):
            return 1.0
        weight = jax.lax.stop_gradient(jnp.float32(loss.weight))
        return jnp.where(weight == 0, 0, weight / replicas.mean(weight, self.axes))

    def _watched(self, loss_fn: Callable[[Flat], Loss], probes: Statistics) -> Callable[[Flat], Loss]:
        for part in observers(self.plan, self.only):
            own = self.state.learners[part.learner]
            clock = Clock(own.clock, self.hyperparameters)
            due = part.due(sublearner.state_of(part, own), clock) & sublearner.is_in_phase(part.options, own.clock)
            loss_fn = functools.partial(part.watch, loss_fn, probe=probes[part.learner][part.name], due=due)
        return loss_fn


def weigh_statistics(plan: Plan, only: tuple[str, ...], statistics: Statistics, weight: jax.Array) -> Statistics:
    return _map_observers(plan, only, lambda part, own: part.weigh(own, weight), statistics)


def normalize_statistics(plan: Plan, only: tuple[str, ...], total: Statistics, weights: jax.Array) -> Statistics:
    return _map_observers(plan, only, lambda part, own: part.normalize(own, weights), total)


def _map_observers(
    plan: Plan, only: tuple[str, ...], function: Callable[[Observer, PyTree], PyTree], old: Statistics
) -> Statistics:
    new: Statistics = {learner: {} for learner in old}
    for part in observers(plan, only):
        new[part.learner][part.name] = function(part, old[part.learner][part.name])
    return new


def _check_rows(reported: Reported, batch: PyTree) -> None:
    sizes = sorted({jnp.shape(x)[0] for x in jax.tree.leaves(batch) if getattr(x, "ndim", 0)})
    for name in (name for name, mode in reported.modes if mode == "rows" and sizes):
        for array in jax.tree.leaves(reported.aux[name]):
            if len(array) not in sizes:
                raise ConfigError(
                    f"reduce: '{name}' has {len(array)} rows, but the batch that the loss got has {listing(sizes)}. "
                    "Put the axis of the examples first."
                )


def _gradient_if(
    needed: Condition,
    objective: Callable[[Flat, Statistics], tuple[jax.Array, Loss]],
    arguments: tuple[Flat, Statistics],
) -> tuple[tuple[Flat, Statistics], Loss]:
    """The gradients and the loss, or else zeros and the loss."""

    def forward_only() -> tuple[tuple[Flat, Statistics], Loss]:
        return jax.tree.map(jnp.zeros_like, arguments), objective(*arguments)[1]

    def both_passes() -> tuple[tuple[Flat, Statistics], Loss]:
        return jax.grad(objective, (0, 1), has_aux=True)(*arguments)

    if isinstance(needed, bool):
        return both_passes() if needed else forward_only()
    objective = jitted = jax.jit(objective)  # traced once, whatever follows
    if jitted.trace(*arguments).jaxpr.effects:  # under `vmap` both branches run, and a callback must not run twice
        value, pullback, loss = jax.vjp(objective, *arguments, has_aux=True)
        return when(needed, lambda _: pullback(jnp.ones_like(value)), jax.tree.map(jnp.zeros_like, arguments)), loss
    # Each branch has a forward pass of its own, so that the compiler can drop the idle one if nobody reads the loss.
    result: tuple[tuple[Flat, Statistics], Loss] = jax.lax.cond(needed, both_passes, forward_only)
    return result


def is_known_to_count(weight: ArrayLike) -> bool:
    return isinstance(weight, int | float) and weight != 0
