"""The verdict on a step: one for all learners, from norms that are already known."""

from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp

from learners.config.calls import Clock, Input, Varying, find_varying, value_at
from learners.core.numerics import Condition, all_of, any_of, finite, finite_where_changed, negate
from learners.core.parts import averages, parts_of
from learners.core.parts.base import Context
from learners.core.placing.runs import take
from learners.core.plan import Flat, Plan
from learners.core.reasons import SkipReason
from learners.core.state import State
from learners.core.updating import hazards, sublearner
from learners.core.updating.inputs import UpdateInputs

Check = tuple[SkipReason, Condition]
"""The reason to skip a step unless the condition holds."""

_LIMITS = ("clip_global_norm", "max_norm", "kl_clip", "max_delta")  # infinity switches these off
_MARGIN = 1e-6


def passes(checks: list[Check]) -> Condition:
    return all_of(*(holds for _, holds in checks))


def reason(checks: list[Check]) -> jax.Array:
    """That of the first check that fails."""
    found = jnp.int32(SkipReason.NONE)
    for why, holds in reversed(checks):
        found = found if holds is True else jnp.where(holds, found, int(why))
    return found


def check_inputs(
    plan: Plan,
    leaves: Flat,
    state: State,
    inputs: UpdateInputs,
    contexts: Mapping[str, Context],
    running: dict[str, Condition],
    total_norm: jax.Array,
) -> Iterator[Check]:
    """Causes come before their effects: an empty batch also has NaN gradients."""
    skip = plan.config.skip
    if inputs.has_weight is not None:
        yield SkipReason.EMPTY_BATCH, inputs.has_weight
    if skip.nonfinite or inputs.loss_scale is not None:
        yield SkipReason.GRADIENT, gradients_are_finite(inputs, total_norm)
    if skip.nonfinite:
        yield from check_writes(plan, inputs.state_updates, leaves)
        if inputs.always_finite is not None:
            yield SkipReason.STATE_UPDATE, inputs.always_finite
        for name, context in contexts.items():
            if any(stage.traits.needs_loss is not False for stage in plan.config.learners[name].optimizer.walk()):
                yield SkipReason.LOSS, finite(context.keywords.get("value"))
        yield SkipReason.HYPERPARAMETER, all_of(*_hyperparameters(plan, state, inputs.hyperparameters, running))
    if skip.max_norm is not None:
        yield SkipReason.NORM, total_norm <= value_at(skip.max_norm, Clock(state.applied, inputs.hyperparameters))
    for name, context in contexts.items():
        for part in parts_of(plan, name):
            yield from part.checks(sublearner.state_of(part, state.learners[name]), context)


def gradients_are_finite(inputs: UpdateInputs, total_norm: jax.Array) -> Condition:
    return all_of(jnp.isfinite(total_norm), finite(inputs.statistics))


def check_writes(plan: Plan, written: Flat, leaves: Flat) -> Iterator[Check]:
    yield SkipReason.STATE_UPDATE, finite_where_changed(written, take(plan, leaves, written))
    yield SkipReason.STATE_UPDATE, averages.can_hold(plan, written)


def _hyperparameters(
    plan: Plan, state: State, inputs: Mapping[str, jax.Array], running: dict[str, Condition]
) -> Iterator[Condition]:
    """Whether the inputs, and the schedules that this step reads, are usable. A config without any costs nothing."""
    config = plan.config
    yield finite(inputs)
    shared = {"clip_global_norm": config.clip_global_norm, "max_norm": config.skip.max_norm}
    yield _usable(shared, Clock(state.applied, inputs))
    for name, runs in running.items():
        sections = config.learners[name], *(part.hyperparameters() for part in parts_of(plan, name))
        clock = Clock(state.learners[name].clock, inputs)
        yield _if(runs, all_of(_usable(sections, clock), hazards.inputs_are_moderate(plan, name, clock)))
    for name, average in state.averages.items():
        yield _if(averages.ticks(plan, name, running), _usable(config.averages[name], Clock(average.clock, inputs)))


def _if(premise: Condition, conclusion: Condition) -> Condition:
    return conclusion is True or any_of(negate(premise), conclusion)


def _usable(section: object, clock: Clock) -> Condition:
    conditions: list[Condition] = []
    for place, hyperparameter in find_varying(section):
        value = hyperparameter.at(clock)
        conditions.append(value > -jnp.inf if place.endswith(_LIMITS) else jnp.isfinite(value))
        if isinstance(hyperparameter, Input):
            # A schedule may start at 0 where a number may not, and a skip would hold its clock there for good.
            is_scheduled_zero = isinstance(hyperparameter.times, Varying) and hyperparameter.times.at(clock) == 0
            conditions.append(any_of(hyperparameter.bounds.hold(value), is_scheduled_zero))
        else:  # with a margin, so that a rounding error at the end of a schedule does not stop the run
            low, high = hyperparameter.bounds.low - _MARGIN, hyperparameter.bounds.high + _MARGIN
            conditions.append((value >= low) & (value <= high))
    return all_of(*conditions)


def may_stand_still(plan: Plan, name: str, context: Context) -> Condition:
    """Whether a learner whose results are not finite may stand still, while the step goes ahead.

    Optimizers that estimate their own step size divide 0 by 0 at a rate of 0 or on a gradient of 0. A skip would hold
    the clock at that rate for good, or hold back the other learners, whose moving would bring a gradient.
    """
    rate = plan.config.learners[name].optimizer.rate
    no_gradient = (context.norm == 0) & (context.total_norm > 0)
    return no_gradient if rate is None else no_gradient | (value_at(rate, context.clock) == 0)
