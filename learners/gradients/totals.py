"""The sum of several microbatches' gradients, to which the backward pass itself adds."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from learners.arrays import codec, control, placing, varying
from learners.arrays.numerics import Condition, all_of
from learners.gradients import in_place, replicas
from learners.gradients.loss import Loss, is_known_to_count, masked
from learners.gradients.stage import Call, StageState, Statistics
from learners.plan import Flat

Arguments = tuple[Flat, Statistics]
"""What the backward pass differentiates by: variables and probes."""


class Total(NamedTuple):
    grads: Flat
    """By variable, in float32 at least, and as `jax.grad` gives them. Each counts by its weight, divided by `unit`."""
    unit: jax.Array
    """The first weight that was not 0. Whole counts of tokens as factors would overflow a float16 backward pass."""


def kept_in(state: StageState) -> Total | None:
    """While the microbatches run, the total is their stage's state."""
    return state.get("microbatches", {}).get("total")


def keep_in(state: StageState, total: Total | None) -> StageState:
    return state | {"microbatches": {} if total is None else {"total": total}}


def add_microbatch(
    call: Call, objective: Callable[[Flat, Statistics], tuple[jax.Array, Loss]], arguments: Arguments, total: Total
) -> tuple[Total, Arguments, Loss]:
    """Adds its gradients. It also returns the gradients of what does not train: fp8 scales and probes."""
    variables, probes = arguments
    value, pullback, loss = jax.vjp(objective, variables, probes, has_aux=True)
    if is_known_to_count(loss.weight):
        weight = jnp.asarray(loss.weight, total.unit.dtype)
        counts: Condition = True
    else:
        weight = replicas.mean(jax.lax.stop_gradient(jnp.asarray(loss.weight, total.unit.dtype)), call.axes)
        counts = weight != 0
    unit = jnp.where(total.unit == 0, weight, total.unit)
    factor = jnp.ones_like(value) * (weight / unit).astype(value.dtype)

    # A replica of weight 0 must go along for the collectives of the others, and its NaNs be taken out afterwards.
    has_rows = counts is True or not call.axes or loss.weight != 0
    sums = {key: varying.like(grad, variables[key]) for key, grad in total.grads.items()}
    direct = [key for key in sums if has_rows is True and sums[key].dtype == variables[key].dtype]
    mesh = placing.mesh_of((arguments, value))

    def add(before: tuple[Flat, Arguments]) -> tuple[Flat, Arguments]:
        sums, _ = before
        zeros, zero_statistics = placing.zeros_like(arguments, mesh)
        starts = zeros | {key: sums[key] for key in direct}
        grads, statistics = in_place.add_gradients((starts, zero_statistics), pullback, factor)
        for key in sorted(sums.keys() - direct):
            grads[key] = sums[key] + masked(has_rows, "sum", grads[key])
        return {key: grads[key] for key in sums}, (codec.holding(call.plan, grads, call.fp8_scales), statistics)

    nothing = placing.zeros_like((codec.holding(call.plan, variables, call.fp8_scales), probes), mesh)
    is_needed = all_of(call.needs_gradients, counts)  # at a weight of 0, the gradients are often 0 / 0
    sums, others = control.when(is_needed, add, (sums, nothing), is_costly=control.is_large(pullback))
    return Total(sums, unit), others, loss
