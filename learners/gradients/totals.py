"""The sum of several microbatches' gradients, to which the backward pass itself adds."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from learners.arrays import codec, control, varying
from learners.arrays.numerics import Condition, all_of, is_narrow
from learners.gradients import replicas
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


def add_gradients(
    call: Call, objective: Callable[[Flat, Statistics], tuple[jax.Array, Loss]], arguments: Arguments, total: Total
) -> tuple[Total, Arguments, Loss]:
    """Adds one microbatch. It also returns the gradients of what does not train: fp8 scales and probes."""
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
    is_no_padding = counts is True or not call.axes or loss.weight != 0
    in_place = [key for key in total.grads if is_no_padding is True and not is_narrow(variables[key].dtype)]

    def add(before: tuple[Flat, Arguments]) -> tuple[Flat, Arguments]:
        sums, _ = before
        # Given a ref, the backward pass of a scanned model adds layer by layer, and never holds its gradient whole.
        refs = {key: jax.new_ref(sums[key]) for key in in_place}
        targets = jax.tree.map(lambda _: jax.ad.GradValue(), arguments)  # type: ignore[attr-defined]
        grads, statistics = pullback.with_refs(targets[0] | refs, targets[1])(factor)  # type: ignore[attr-defined]
        added = {key: jax.freeze(ref) for key, ref in refs.items()}
        for key in sorted(sums.keys() - refs.keys()):
            added[key] = sums[key] + masked(is_no_padding, "sum", grads[key])
        return added, (codec.holding(call.plan, grads, call.fp8_scales), statistics)

    sums = {key: varying.like(grad, variables[key]) for key, grad in total.grads.items()}
    zeros = jax.tree.map(jnp.zeros_like, (codec.holding(call.plan, variables, call.fp8_scales), probes))
    is_needed = all_of(call.needs_gradients, counts)  # at a weight of 0, the gradients are often 0 / 0
    sums, others = control.when(is_needed, add, (sums, zeros), is_costly=control.is_large(pullback))
    return Total(sums, unit), others, loss
