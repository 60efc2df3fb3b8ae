"""The innermost stage: one forward and backward pass, or else the gradients that the caller has brought."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.core.arrays import codec, control, varying
from learners.core.arrays.numerics import Condition, is_narrow, upcast, upcast_dtype
from learners.core.gradients import totals
from learners.core.gradients.loss import Loss, Modes, Reported
from learners.core.gradients.stage import Call, Compute, Gradients, Objective, StageState, Statistics
from learners.core.jaxprs import analysis
from learners.core.plan import Flat, LeafKey, PyTree, Shape
from learners.errors import ConfigError, listing

T = TypeVar("T")


def backward(
    call: Call, loss: Objective | None, weights: Flat, batch: PyTree, key: jax.Array | None, state: StageState
) -> Gradients:
    """Under microbatches, the gradients go to their total. The loss's state updates are flat, and already filtered."""
    assert loss is not None

    def objective(chosen: Flat, probes: Statistics) -> tuple[jax.Array, Loss]:
        return _watched(call, lambda chosen: loss(weights | chosen, batch, key), probes)(chosen)

    chosen = call.differentiated(weights)
    probes = varying.along(call.probes(near=(weights, batch)), varying.axes_of(chosen))
    total = totals.kept_in(state)
    if total is None:
        (grads, statistics), result = _gradient_if(call.needs_gradients, objective, (chosen, probes))
    else:
        total, (grads, statistics), result = totals.add_microbatch(call, objective, (chosen, probes), total)

    # Along these axes, `shard_map` has summed the gradients.
    summed = varying.axes_of(result.value) - varying.axes_of(chosen)
    if summed and chosen and call.axes:
        raise ConfigError(f"axis_name: the loss also differs along {listing(sorted(summed))}. Name that axis too.")
    if summed and chosen:  # independent replicas that start from the same weights
        return backward(call, loss, weights | varying.along(chosen, summed), batch, key, state)

    reported = Reported.of(result, call.plan.real)
    _check_rows(reported, batch)
    state_updates = result.state_updates | codec.take(call.plan, grads, call.fp8_scales)
    if total is not None:
        return Gradients({}, result.weight, totals.keep_in(state, total), True, statistics, state_updates, reported, {})
    grads = _received(call, codec.holding(call.plan, grads, call.trained), conjugate=True)
    return Gradients(grads, result.weight, state, True, statistics, state_updates, reported, checks={})


def _received(call: Call, grads: Flat, conjugate: bool) -> Flat:
    """`jax.grad` gives the conjugate of the direction in which the loss rises."""

    def one(key: LeafKey, grad: jax.Array) -> jax.Array:
        grad = jnp.asarray(grad)
        if grad.dtype == jnp.float16:  # a GPU may drop the cast that made it ahead of the norm, and so an overflow
            grad = jax.lax.optimization_barrier(grad)
        dtype = upcast_dtype(call.plan.variables[key].dtype)
        grad = grad if is_narrow(grad.dtype) and dtype == jnp.float32 else grad.astype(dtype)
        return grad.conj() if conjugate else grad

    return {key: one(key, grad) for key, grad in grads.items()}


def given(
    call: Call, grads: Flat, state_updates: Flat, weight: ArrayLike, value: ArrayLike | None, conjugate: bool
) -> Compute:
    for part in call.observers.values():
        raise ConfigError(
            f"{call.plan.config.source}: learners.{part.learner}.{part.name}: {part.why_gradients_are_not_enough()}. "
            "Call `step` or `train_step`."
        )
    if jnp.ndim(weight):
        raise ConfigError("`weight` must be one number, such as the count of the batch's tokens.")
    reported = Reported({} if value is None else {"loss": upcast(jnp.asarray(value))}, {}, Modes())
    found = Gradients(_received(call, grads, conjugate), weight, {}, True, {}, state_updates, reported, {})

    def compute(
        loss: Objective | None, weights: Flat, batch: PyTree, key: jax.Array | None, state: StageState
    ) -> Gradients:
        # Only a line search brings a loss, for the points that it tries.
        return found._replace(state=state) if loss is None else backward(call, loss, weights, batch, key, state)

    return compute


def _watched(call: Call, loss: Callable[[Flat], T], probes: Statistics) -> Callable[[Flat], T]:
    for name, part in call.observers.items():
        own = call.state.learners[part.learner]
        due = part.due(part.state_in(own), call.clock_of(part.learner)) & call.running[part.learner]
        loss = functools.partial(part.watch, loss, probe=probes[name], due=due)
    return loss


def _check_rows(reported: Reported, batch: PyTree) -> None:
    sizes = sorted({jnp.shape(x)[0] for x in jax.tree.leaves(batch) if getattr(x, "ndim", 0)})
    for name in (name for name, mode in reported.modes if mode == "rows" and sizes):
        for array in jax.tree.leaves(reported.aux[name]):
            if not any(_has_examples_first(array.shape, rows) for rows in sizes):
                raise ConfigError(
                    f"reduce: '{name}' has {len(array)} rows, but the batch that the loss got has {listing(sizes)}. "
                    "Put the axis of the examples first."
                )


def _has_examples_first(shape: Shape, rows: int) -> bool:
    """Whether the first axis is that of the examples, or of their flattened tokens."""
    may_be_time_major = shape[1:2] == (rows,)
    return shape[0] == rows or (rows > 0 and shape[0] % rows == 0 and not may_be_time_major)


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
    objective = jax.jit(objective)  # traced once, whatever follows
    zeros = jax.tree.map(jnp.zeros_like, arguments)
    if analysis.has_effects(objective, *arguments):  # under `vmap` both branches run, and a callback must not run twice
        value, pullback, loss = jax.vjp(objective, *arguments, has_aux=True)
        return control.branch(needed, lambda _: pullback(jnp.ones_like(value)), zeros), loss
    residuals = jax.eval_shape(lambda: jax.tree.leaves(jax.vjp(objective, *arguments, has_aux=True)[1]))
    # Each side has a forward pass of its own, so that the compiler can drop the idle one if nobody reads the loss.
    if not control.is_large(residuals):
        return control.when(needed, lambda _: both_passes()[0], zeros), forward_only()[1]
    result: tuple[tuple[Flat, Statistics], Loss] = jax.lax.cond(needed, both_passes, forward_only)
    return result
