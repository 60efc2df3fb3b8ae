"""The weighted sum of several microbatches' gradients, to which the backward pass itself adds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from learners.core.arrays import codec, control, placing, varying
from learners.core.arrays.numerics import Condition, all_of, is_narrow
from learners.core.gradients import in_place, replicas
from learners.core.gradients.loss import Loss, is_known_to_count
from learners.core.gradients.stage import Call, StageState, Statistics
from learners.core.jaxprs import analysis
from learners.core.plan import Flat

Arguments = tuple[Flat, Statistics]
"""What the backward pass differentiates by: variables and probes."""
_Sums = tuple[Flat, Arguments]
"""The total's gradients, and one microbatch's gradients of what does not train: fp8 scales and probes."""


class Total(NamedTuple):
    """The sum is `unit * grads`."""

    grads: Flat
    """By variable, in float32 at least, and not yet conjugated."""
    unit: jax.Array


def kept_in(state: StageState) -> Total | None:
    """While the microbatches run, the total is their stage's state."""
    return state.get("microbatches", {}).get("total")


def keep_in(state: StageState, total: Total | None) -> StageState:
    return state | {"microbatches": {} if total is None else {"total": total}}


def add_microbatch(
    call: Call, objective: Callable[[Flat, Statistics], tuple[jax.Array, Loss]], arguments: Arguments, total: Total
) -> tuple[Total, Arguments, Loss]:
    """Adds its gradients. It also returns those of the fp8 scales and the probes."""
    variables, probes = arguments
    value, pullback, loss = jax.vjp(objective, variables, probes, has_aux=True)
    weight = jnp.asarray(loss.weight, total.unit.dtype)
    sums = {key: varying.like(grad, variables[key]) for key, grad in total.grads.items()}
    cotangent = jnp.ones_like(value)
    counts: Condition = True
    is_mapped = bool(call.axes or varying.manual_axes())

    if is_known_to_count(loss.weight):  # then all microbatches have the same
        unit = weight
    elif not is_mapped and not is_narrow(value.dtype) and analysis.has_linear_backward_pass(objective, *arguments):
        # With no other work on the sum, the compiler can reduce it over the devices once for all microbatches.
        counts = weight != 0
        unit = jnp.ones_like(weight)
        cotangent *= weight.astype(value.dtype)
    else:  # the backward pass must not see the weight, so the sum so far takes it as its unit
        weight = replicas.mean(weight, call.axes)
        counts = weight != 0
        unit = jnp.where(counts, weight, total.unit)
        sums = {key: (grad * (total.unit / unit)).astype(grad.dtype) for key, grad in sums.items()}

    mesh = placing.mesh_of((arguments, value))
    zeros = placing.zeros_like((codec.holding(call.plan, variables, call.fp8_scales), probes), mesh)

    def results(sums: Flat, grads: Flat, statistics: Statistics) -> _Sums:
        return sums, (codec.holding(call.plan, grads, call.fp8_scales), statistics)

    def add(before: _Sums) -> _Sums:
        added, (grads, statistics) = _add_in_place(before[0], pullback, cotangent, placing.zeros_like(arguments, mesh))
        return results(added, grads, statistics)

    def add_without_padding(before: _Sums) -> _Sums:
        grads, statistics = pullback(cotangent)
        added = {}
        for key, so_far in before[0].items():
            is_usable = counts & ((loss.weight != 0) | jnp.isfinite(grads[key]))
            added[key] = so_far + jnp.where(is_usable, grads[key], 0)
        return results(added, grads, statistics)

    # At a weight of 0, the gradients are often 0 / 0. But one replica cannot leave out a pass with collectives.
    is_costly = control.is_large(pullback)
    if is_mapped and counts is not True:
        sums, others = control.when(call.needs_gradients, add_without_padding, (sums, zeros), is_costly=is_costly)
    else:
        sums, others = control.when(all_of(call.needs_gradients, counts), add, (sums, zeros), is_costly=is_costly)
    return Total(sums, unit), others, loss


def _add_in_place(sums: Flat, pullback: Any, cotangent: jax.Array, zeros: Arguments) -> tuple[Flat, Arguments]:
    """Returns the new sums, and the gradients of all that has no sum. A narrow gradient needs an array of its own."""
    variables, probes = zeros
    wide = {key: array for key, array in sums.items() if array.dtype == variables[key].dtype}
    grads, statistics = in_place.add_gradients((variables | wide, probes), pullback, cotangent)
    added = {key: grads[key] if key in wide else array + grads[key] for key, array in sums.items()}
    return added, (grads, statistics)
