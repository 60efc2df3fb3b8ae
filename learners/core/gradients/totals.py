"""The weighted sum of several microbatches' gradients, to which the backward pass itself adds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from learners.core.arrays import codec, control, placing, varying
from learners.core.arrays.numerics import Condition, all_of, is_narrow
from learners.core.gradients import in_place, replicas
from learners.core.gradients.loss import Loss, is_statically_nonzero
from learners.core.gradients.stage import StageState
from learners.core.jaxprs import analysis
from learners.core.plan import Flat
from learners.core.step import Statistics, Step

Arguments = tuple[Flat, Statistics]
"""What the backward pass differentiates by: variables and probes."""
_Sums = tuple[Flat, Arguments]
"""The total's gradients, and one microbatch's gradients of what does not train: fp8 scales and probes."""


class Total(NamedTuple):
    """The sum of the microbatches' gradients so far, each times its `Loss.weight`. It equals `unit * grads`."""

    grads: Flat
    """By variable, in float32 at least, and not yet conjugated."""
    unit: jax.Array


def kept_in(state: StageState) -> Total | None:
    """Returns the total, which is the state of the microbatches' stage while they run, or else None."""
    return state.get("microbatches", {}).get("total")


def keep_in(state: StageState, total: Total | None) -> StageState:
    """Returns the stages' state with this total, or without any."""
    return state | {"microbatches": {} if total is None else {"total": total}}


def add_microbatch(
    step: Step, objective: Callable[[Flat, Statistics], tuple[jax.Array, Loss]], arguments: Arguments, total: Total
) -> tuple[Total, Arguments, Loss]:
    """Adds one microbatch's gradients to the total.

    Returns the new total, the microbatch's gradients of the fp8 scales and of the probes, and its loss.
    """
    call = step.call
    variables, probes = arguments
    value, pullback, loss = jax.vjp(objective, variables, probes, has_aux=True)
    weight = jnp.asarray(loss.weight, total.unit.dtype)
    sums = {key: varying.like(grad, variables[key]) for key, grad in total.grads.items()}
    cotangent = jnp.ones_like(value)
    has_weight: Condition = True
    has_replicas = bool(call.axes or varying.manual_axes())

    # The microbatch's weight enters in one of three ways.
    if is_statically_nonzero(loss.weight):
        # All microbatches have the same, so it is the unit of the sum.
        unit = weight
    elif not has_replicas and not is_narrow(value.dtype) and analysis.has_linear_backward_pass(objective, *arguments):
        # As the cotangent. With no other work on the sum, the compiler can reduce it over the devices just once.
        has_weight = weight != 0
        unit = jnp.ones_like(weight)
        cotangent *= weight.astype(value.dtype)
    else:
        # The backward pass must not see it, so the sum so far is rescaled to take it as its unit.
        weight = replicas.mean(weight, call.axes)
        has_weight = weight != 0
        unit = jnp.where(has_weight, weight, total.unit)
        sums = {key: (grad * (total.unit / unit)).astype(grad.dtype) for key, grad in sums.items()}

    mesh = placing.mesh_of((arguments, value))

    def fp8_scales_in(tree: Flat) -> Flat:
        return codec.variables_holding(call.plan, tree, call.fp8_scales)

    def add(before: _Sums) -> _Sums:
        old_sums, _ = before
        new_sums, (grads, statistics) = _add_in_place(
            old_sums, pullback, cotangent, placing.zeros_like(arguments, mesh)
        )
        return new_sums, (fp8_scales_in(grads), statistics)

    def add_unless_padding(before: _Sums) -> _Sums:
        old_sums, _ = before
        grads, statistics = pullback(cotangent)
        new_sums = {}
        for key, old_sum in old_sums.items():
            is_usable = has_weight & ((loss.weight != 0) | jnp.isfinite(grads[key]))
            new_sums[key] = old_sum + jnp.where(is_usable, grads[key], 0)
        return new_sums, (fp8_scales_in(grads), statistics)

    # At a weight of 0, the gradients are often 0 / 0, so the backward pass is left out. But one replica cannot leave
    # out a pass with collectives, and masks its results instead.
    before = (sums, placing.zeros_like((fp8_scales_in(variables), probes), mesh))
    is_costly = control.is_large(pullback)
    if has_replicas and has_weight is not True:
        sums, other_grads = control.when(step.needs_gradients, add_unless_padding, before, is_costly=is_costly)
    else:
        sums, other_grads = control.when(all_of(step.needs_gradients, has_weight), add, before, is_costly=is_costly)
    return Total(sums, unit), other_grads, loss


def _add_in_place(sums: Flat, pullback: Any, cotangent: jax.Array, zeros: Arguments) -> tuple[Flat, Arguments]:
    """Runs the backward pass. Returns the new sums, and the gradients of all that has no sum."""
    variables, probes = zeros
    # A gradient that is narrower than its sum needs an array of its own, and is added afterwards.
    same_dtype = {key: old_sum for key, old_sum in sums.items() if old_sum.dtype == variables[key].dtype}
    grads, statistics = in_place.add_gradients((variables | same_dtype, probes), pullback, cotangent)
    new_sums = {key: grads[key] if key in same_dtype else old_sum + grads[key] for key, old_sum in sums.items()}
    return new_sums, (grads, statistics)
