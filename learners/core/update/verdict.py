"""The verdict on a step: one for all learners, from norms that are already known and from the step's scalars."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from learners.config.calls import (
    Clock,
    Input,
    Varying,
    find_varying,
    value_at,
)
from learners.core.arrays import codec
from learners.core.arrays.numerics import Condition, all_of, any_of, finite, finite_where_changed, negate
from learners.core.gradients.skip_source import LOSS, Suspect
from learners.core.gradients.stage import Check, Gradients
from learners.core.parts import averages, parts_of
from learners.core.parts.base import Context
from learners.core.plan import Flat, Plan
from learners.core.state import SkipReason, State
from learners.core.update import overflow

_LIMITS = ("clip_global_norm", "max_norm", "kl_clip", "max_delta")  # infinity switches these off
_READ_AT_OWN_CLOCK = ("learners", "lr_scales", "constraints", "skip", "averages")
_MARGIN = 1e-6
_ROOM_TO_ROUND = 0.99  # a running mean of squares at the very end of their type's range may round to infinity


class Step(NamedTuple):
    """What is known once the gradients are measured."""

    clock: Clock
    """At which to read hyperparameters that all learners share."""
    grads: Flat
    sizes: Flat
    """Those of `Call.sizes`."""
    total_norm: jax.Array
    contexts: dict[str, Context]
    """One for each learner that the call includes."""


def passes(checks: list[Check]) -> Condition:
    return all_of(*(holds for _, holds in checks))


def of_inputs(plan: Plan, leaves: Flat, state: State, found: Gradients, step: Step) -> list[Check]:
    """What can be checked before any learner runs, and concerns them all."""
    skip, checks = plan.config.skip, list[Check](found.checks.items())
    if skip.nonfinite:
        largest = _ROOM_TO_ROUND * math.sqrt(jnp.finfo(plan.real).max)
        checks.append((SkipReason.GRADIENT, all_of(step.total_norm <= largest, finite(found.statistics))))
        checks += of_writes(plan, found.state_updates, leaves)
        checks.append((SkipReason.HYPERPARAMETER, all_of(*_hyperparameters(plan, state, step))))
    if skip.max_norm is not None:
        # The mean of a few calls is noisier than their group's, so it counts only by its share.
        norm = step.total_norm if found.filled is None else found.filled * step.total_norm
        checks.append((SkipReason.NORM, norm <= value_at(skip.max_norm, step.clock)))
    return checks


def of_learners(plan: Plan, state: State, step: Step) -> dict[Suspect, list[Check]]:
    """The same for each one."""
    config, checks = plan.config, defaultdict[Suspect, list[Check]](list)
    for name, context in step.contexts.items():
        if config.skip.nonfinite:
            own = config.learners[name], config.skip.spike, *(part.shared_settings() for part in parts_of(plan, name))
            is_usable = all_of(_usable(own, context.clock), overflow.is_moderate(plan, name, context.clock))
            checks[Suspect(name)].append((SkipReason.HYPERPARAMETER, _if(context.running, is_usable)))
            if any(link.traits.needs_loss is not False for link in config.learners[name].optimizer.walk()):
                checks[Suspect(name)].append((SkipReason.LOSS, finite(context.keywords.get("value"))))
        for part in parts_of(plan, name):
            suspect = Suspect(name, LOSS if part.checks_the_loss else None)
            checks[suspect] += part.checks(part.state_in(state.learners[name]), context)
    return checks


def of_writes(plan: Plan, written: Flat, leaves: Flat) -> list[Check]:
    holds = all_of(finite_where_changed(written, codec.take(plan, leaves, written)), averages.can_hold(plan, written))
    return [(SkipReason.STATE_UPDATE, holds)]


def of_result(plan: Plan, name: str, context: Context, is_finite: Condition) -> Check:
    """A learner whose results are not finite may have to stand still instead, while the step goes ahead.

    Optimizers that estimate their own step size divide 0 by 0 at a rate of 0 or on a gradient of 0. A skip would hold
    the clock at that rate for good, or hold back the other learners, whose moving would bring a gradient.
    """
    if is_finite is True or not overflow.needs_check(plan, name):
        return SkipReason.RESULT, is_finite
    rate = plan.config.learners[name].optimizer.rate
    no_gradient = (context.norm == 0) & (context.total_norm > 0)
    return SkipReason.RESULT, any_of(is_finite, no_gradient, rate is not None and value_at(rate, context.clock) == 0)


def _hyperparameters(plan: Plan, state: State, step: Step) -> Iterator[Condition]:
    """Whether the inputs, and the schedules that this step reads, are usable. A config without any costs nothing."""
    config = plan.config
    yield finite(step.clock.inputs)
    yield _usable({key: value for key, value in config if key not in _READ_AT_OWN_CLOCK}, step.clock)
    yield _usable({"max_norm": config.skip.max_norm}, step.clock)
    for name, average in state.averages.items():
        ticks = averages.ticks(plan, name, {learner: x.running for learner, x in step.contexts.items()})
        yield _if(ticks, _usable(config.averages[name], step.clock._replace(step=average.clock)))


def _if(premise: Condition, conclusion: Condition) -> Condition:
    return conclusion is True or any_of(negate(premise), conclusion)


def _usable(section: object, clock: Clock) -> Condition:
    conditions: list[Condition] = []
    for place, hyperparameter in find_varying(section):
        value, bounds = hyperparameter.at(clock), hyperparameter.bounds
        conditions.append(value > -jnp.inf if place.endswith(_LIMITS) else jnp.isfinite(value))
        if isinstance(hyperparameter, Input):
            # A schedule may start at 0 where a number may not, and a skip would hold its clock there for good.
            is_scheduled_zero = isinstance(hyperparameter.times, Varying) and hyperparameter.times.at(clock) == 0
            conditions.append(any_of(bounds.hold(value), is_scheduled_zero))
        else:  # with a margin, so that a rounding error at the end of a schedule does not stop the run
            conditions.append((value >= bounds.low - _MARGIN) & (value <= bounds.high + _MARGIN))
    return all_of(*conditions)
