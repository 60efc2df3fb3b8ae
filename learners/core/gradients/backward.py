"""What the stages wrap: one forward and backward pass, or else the gradients that the caller has brought."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.core.arrays import codec, control, varying
from learners.core.arrays.numerics import Condition, is_narrow, upcast, upcast_dtype
from learners.core.gradients import observers, totals
from learners.core.gradients.loss import Loss, Modes, Reported
from learners.core.gradients.stage import GradientFn, Gradients, Objective, StageState
from learners.core.gradients.totals import Arguments
from learners.core.jaxprs import analysis
from learners.core.plan import Flat, Plan, PyTree, Shape
from learners.core.step import Statistics, Step
from learners.errors import ConfigError, listing

T = TypeVar("T")


def backward(
    step: Step, objective: Objective | None, variables: Flat, batch: PyTree, rng: jax.Array | None, state: StageState
) -> Gradients:
    """Differentiates the objective by the variables that train.

    Under microbatches, it adds the gradients to their total in `state`, and returns none of its own.
    """
    assert objective is not None
    call = step.call

    def with_observers(trained: Flat, probes: Statistics) -> tuple[jax.Array, Loss]:
        observed = _observed(step, lambda trained: objective(variables | trained, batch, rng), probes)
        return observed(trained)

    trained = call.differentiated(variables)
    probes = observers.probes(call, near=(variables, batch))
    probes = varying.along(probes, varying.axes_of(trained))
    total = totals.kept_in(state)
    if total is None:
        (grads, statistics), loss = _gradient_if(step.needs_gradients, with_observers, (trained, probes))
    else:
        total, (grads, statistics), loss = totals.add_microbatch(step, with_observers, (trained, probes), total)

    # `shard_map` sums the gradients along each axis on which the loss varies and the variables do not.
    summed_axes = varying.axes_of(loss.value) - varying.axes_of(trained)
    if summed_axes and trained:
        if call.axes:
            axes = listing(sorted(summed_axes))
            raise ConfigError(f"axis_name: the loss also differs along {axes}. Name that axis too.")
        # These are independent replicas that start from the same weights, so each must get its own gradients.
        variables = variables | varying.along(trained, summed_axes)
        return backward(step, objective, variables, batch, rng, state)

    reported = Reported.of(loss, call.plan.real)
    _check_rows(reported, batch)
    state_updates = loss.state_updates | codec.take(call.plan, grads, call.fp8_scales)
    if total is None:
        grads = _normalized(call.plan, codec.variables_holding(call.plan, grads, call.trained), conjugate=True)
    else:
        grads = {}
        state = totals.keep_in(state, total)
    return Gradients(grads, loss.weight, state, reported, state_updates, statistics, checks={})


def given(
    step: Step, grads: Flat, state_updates: Flat, sample_weight: ArrayLike, value: ArrayLike | None, conjugate: bool
) -> GradientFn:
    """Returns a stand-in for `backward` that hands on the gradients which the caller has computed."""
    needy = next(iter(observers.of(step.call).values()), None)
    if needy is not None:
        raise ConfigError(
            f"{step.plan.config.source}: learners.{needy.learner}.{needy.name}: "
            f"{needy.why_gradients_are_not_enough()}. Call `step` or `train_step`."
        )
    if jnp.ndim(sample_weight):
        raise ConfigError("`weight` must be one number, such as the count of the batch's tokens.")
    metrics = {} if value is None else {"loss": upcast(jnp.asarray(value))}
    grads = _normalized(step.plan, grads, conjugate)

    def stand_in(
        objective: Objective | None, variables: Flat, batch: PyTree, rng: jax.Array | None, state: StageState
    ) -> Gradients:
        if objective is not None:  # only a line search brings one, for the points that it tries
            return backward(step, objective, variables, batch, rng, state)
        reported = Reported(metrics, {}, Modes())
        return Gradients(grads, sample_weight, state, reported, state_updates, statistics={}, checks={})

    return stand_in


def _normalized(plan: Plan, grads: Flat, conjugate: bool) -> Flat:
    """Gives each gradient a type that the update can take.

    `conjugate` is for gradients from `jax.grad`, which gives the conjugate of the direction in which the loss rises.
    """
    normalized = {}
    for key, grad in grads.items():
        grad = jnp.asarray(grad)
        if grad.dtype == jnp.float16:  # a GPU may drop the cast that made it ahead of the norm, and so an overflow
            grad = jax.lax.optimization_barrier(grad)
        dtype = upcast_dtype(plan.variables[key].dtype)
        may_stay_narrow = is_narrow(grad.dtype) and dtype == jnp.float32
        if not may_stay_narrow:
            grad = grad.astype(dtype)
        normalized[key] = grad.conj() if conjugate else grad
    return normalized


def _observed(step: Step, loss_fn: Callable[[Flat], T], probes: Statistics) -> Callable[[Flat], T]:
    """Wraps the loss in each observer, so that its gradients by the probes are their statistics."""
    for key, part in observers.of(step.call).items():
        part_state = part.state_in(step.state.learners[part.learner])
        is_due = part.due(part_state, step.clock_of(part.learner)) & step.is_active(part.learner)
        loss_fn = functools.partial(part.watch, loss_fn, probe=probes[key], due=is_due)
    return loss_fn


def _check_rows(reported: Reported, batch: PyTree) -> None:
    """Checks that each array of `aux` that is reduced by "rows" has the examples on its first axis."""
    batch_sizes = sorted({jnp.shape(array)[0] for array in jax.tree.leaves(batch) if getattr(array, "ndim", 0)})
    if not batch_sizes:
        return
    names = [name for name, mode in reported.modes if mode == "rows"]
    for name in names:
        for array in jax.tree.leaves(reported.aux[name]):
            if not any(_has_examples_first(array.shape, rows) for rows in batch_sizes):
                raise ConfigError(
                    f"reduce: '{name}' has {len(array)} rows, but the batch that the loss got has "
                    f"{listing(batch_sizes)}. Put the axis of the examples first."
                )


def _has_examples_first(shape: Shape, rows: int) -> bool:
    """Returns whether the first axis is that of the examples, or that of their flattened tokens."""
    if shape[0] == rows:
        return True
    may_be_time_major = shape[1:2] == (rows,)
    return rows > 0 and shape[0] % rows == 0 and not may_be_time_major


def _gradient_if(
    is_needed: Condition, objective: Callable[[Flat, Statistics], tuple[jax.Array, Loss]], arguments: Arguments
) -> tuple[Arguments, Loss]:
    """Returns the gradients and the loss. If no gradients are needed, it returns zeros, and saves the backward pass."""

    def forward_only() -> tuple[Arguments, Loss]:
        _, loss = objective(*arguments)
        return jax.tree.map(jnp.zeros_like, arguments), loss

    def both_passes() -> tuple[Arguments, Loss]:
        return jax.grad(objective, (0, 1), has_aux=True)(*arguments)

    if isinstance(is_needed, bool):
        return both_passes() if is_needed else forward_only()
    objective = jax.jit(objective)  # so that it is traced once, whatever follows
    zeros = jax.tree.map(jnp.zeros_like, arguments)

    # Under `vmap` both sides of a branch run, and a callback must not run twice. So they share one forward pass.
    if analysis.has_effects(objective, *arguments):
        value, pullback, loss = jax.vjp(objective, *arguments, has_aux=True)
        grads = control.branch(is_needed, lambda _: pullback(jnp.ones_like(value)), zeros)
        return grads, loss

    # Otherwise each side has a forward pass of its own, and the compiler drops the idle one if nobody reads the loss.
    residuals = jax.eval_shape(lambda: jax.tree.leaves(jax.vjp(objective, *arguments, has_aux=True)[1]))
    if control.is_large(residuals):
        result: tuple[Arguments, Loss] = jax.lax.cond(is_needed, both_passes, forward_only)
        return result
    grads = control.when(is_needed, lambda _: both_passes()[0], zeros)
    _, loss = forward_only()
    return grads, loss
