"""The verdict on a step: one for all learners, from norms that are already known and from the step's scalars.

A learner that could still make a NaN out of finite gradients has its results checked too. That holds its new weights
and state beside the old ones, which the others are spared.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from learners.arrays import codec
from learners.arrays.numerics import Condition, all_of, any_of, finite, finite_where_changed, negate
from learners.config.calls import (
    Clock,
    Input,
    Link,
    Scalar,
    Schedule,
    Varying,
    constant,
    find_varying,
    largest_named,
    value_at,
)
from learners.gradients.stage import Check, Gradients, in_order
from learners.parts import averages, parts_of, scales
from learners.parts.base import Context
from learners.plan import Flat, Plan
from learners.planning import blueprint
from learners.state import SkipReason, State

_LIMITS = ("clip_global_norm", "max_norm", "kl_clip", "max_delta")  # infinity switches these off
_READ_AT_OWN_CLOCK = ("learners", "lr_scales", "constraints", "skip", "averages")
_MARGIN = 1e-6
# Accepted gradients are below 2e19, and it takes an update of 1e31 to push a float32 weight over the edge.
_LARGEST_RATE = 1e6
_LEAST_EPS = 1e-20
_LARGEST_DECAY = 1 - 1e-7  # above it, a bias correction rounds to 0 / 0
_DECAYS = ("b1", "b2", "beta", "decay")
_SAFE_CHOICES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("centered", "adaptive", "gram"), (False,)),
    "ns_coeffs": ("standard", "polar_express"),
    "preconditioning": ("frobenius",),
    "threshold": (5.0,),  # RAdam's, which guards a square root
}


class Step(NamedTuple):
    """What is known once the gradients are measured."""

    clock: Clock
    """At which to read hyperparameters that all learners share."""
    grads: Flat
    total_norm: jax.Array
    contexts: dict[str, Context]
    """One for each learner that the call includes."""


def passes(checks: list[Check]) -> Condition:
    return all_of(*(holds for _, holds in checks))


def of_inputs(plan: Plan, leaves: Flat, state: State, found: Gradients, step: Step) -> list[Check]:
    """What can be checked before any learner runs."""
    skip, checks = plan.config.skip, list[Check](found.checks.items())
    if skip.nonfinite:
        checks.append((SkipReason.GRADIENT, all_of(jnp.isfinite(step.total_norm), finite(found.statistics))))
        checks += of_writes(plan, found.state_updates, leaves)
        checks.append((SkipReason.HYPERPARAMETER, all_of(*_hyperparameters(plan, state, step))))
    if skip.max_norm is not None:
        checks.append((SkipReason.NORM, step.total_norm <= value_at(skip.max_norm, step.clock)))
    for name, context in step.contexts.items():
        links = plan.config.learners[name].optimizer.walk()
        if skip.nonfinite and any(link.traits.needs_loss is not False for link in links):
            checks.append((SkipReason.LOSS, finite(context.keywords.get("value"))))
        for part in parts_of(plan, name):
            checks += part.checks(part.state_in(state.learners[name]), context)
    return in_order(checks)


def of_writes(plan: Plan, written: Flat, leaves: Flat) -> list[Check]:
    holds = all_of(finite_where_changed(written, codec.take(plan, leaves, written)), averages.can_hold(plan, written))
    return [(SkipReason.STATE_UPDATE, holds)]


def of_result(plan: Plan, name: str, context: Context, is_finite: Condition) -> Check:
    """A learner whose results are not finite may have to stand still instead, while the step goes ahead.

    Optimizers that estimate their own step size divide 0 by 0 at a rate of 0 or on a gradient of 0. A skip would hold
    the clock at that rate for good, or hold back the other learners, whose moving would bring a gradient.
    """
    rate = plan.config.learners[name].optimizer.rate
    no_gradient = (context.norm == 0) & (context.total_norm > 0)
    return SkipReason.RESULT, any_of(is_finite, no_gradient, rate is not None and value_at(rate, context.clock) == 0)


def _hyperparameters(plan: Plan, state: State, step: Step) -> Iterator[Condition]:
    """Whether the inputs, and the schedules that this step reads, are usable. A config without any costs nothing."""
    config = plan.config
    yield finite(step.clock.inputs)
    yield _usable({key: value for key, value in config if key not in _READ_AT_OWN_CLOCK}, step.clock)
    yield _usable({"max_norm": config.skip.max_norm}, step.clock)
    for name, context in step.contexts.items():
        own = config.learners[name], config.skip.spike, *(part.shared_settings() for part in parts_of(plan, name))
        yield _if(context.running, all_of(_usable(own, context.clock), _is_moderate(plan, name, context.clock)))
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


def _sizes(plan: Plan, learner: str, read: Callable[[Scalar], Any]) -> tuple[Any, Any]:
    """A learner's largest rate, and its weight decay."""
    links = list(plan.config.learners[learner].optimizer.walk())
    rate = scales.largest(plan.config, plan.owned[learner], read)
    rate *= math.prod(abs(read(link.gain)) for link in links if link.gain is not None)
    return rate, sum(abs(read(link.weight_decay or 0)) for link in links)


def _is_moderate(plan: Plan, learner: str, clock: Clock) -> Condition:
    """What `needs_check` asks of the config's numbers, for this step's values of schedules and inputs."""
    is_checked, conditions = needs_check(plan, learner), list[Condition]()
    if clock.inputs or not is_checked:
        rate, decay = _sizes(plan, learner, lambda value: value_at(value, clock))
        if isinstance(rate * decay, jax.Array):  # up to 2, a decay that overshoots still shrinks the weights
            conditions.append((rate <= _LARGEST_RATE) & (rate * decay <= 2))
    for link in () if is_checked else plan.config.learners[learner].optimizer.walk():
        decays = () if link.is_registered else map(link.argument, _DECAYS)
        conditions += [each.at(clock) <= _LARGEST_DECAY for each in decays if isinstance(each, Varying)]
    return all_of(*conditions)


@functools.lru_cache(maxsize=256)
def needs_check(plan: Plan, learner: str) -> bool:
    """Whether its results do. That follows from traits and the config's numbers; the rest is for `_is_moderate`."""
    rate, decay = _sizes(plan, learner, largest_named)
    return plan.config.skip.nonfinite and (
        not all(part.stays_finite for part in parts_of(plan, learner))
        or _is_unsafe(list(plan.config.learners[learner].optimizer.walk()))
        or rate > _LARGEST_RATE
        or max(rate, 1) * decay > 1  # a decay that overshoots multiplies the weights on every step
        or _has_short_range(plan, learner)
    )


def _is_unsafe(links: list[Link]) -> bool:
    gain = 1.0
    for link in links:
        if not link.traits.stays_finite or (link.has_state and gain > 1):  # it may square what has been enlarged
            return True
        gain *= 1 if link.gain is None else abs(constant(link.gain, otherwise=math.inf))
        if not link.is_registered and _has_unsafe_arguments(link):
            return True
    return False


def _has_unsafe_arguments(link: Link) -> bool:
    eps, decay = link.argument("eps"), link.argument("decay")
    return (
        (eps is not None and constant(eps, otherwise=0) < _LEAST_EPS)
        or isinstance(decay, Varying)  # unlike the other decays, it may reach 1
        or any(constant(link.argument(name) or 0, otherwise=0) > _LARGEST_DECAY for name in _DECAYS)
        or any(link.argument(name) not in (None, *safe) for name, safe in _SAFE_CHOICES.items())
        or (link.name == "add_decayed_weights" and _is_open_ended(link.weight_decay))  # no rate may follow to scale it
    )


def _is_open_ended(value: Scalar | None) -> bool:
    return isinstance(value, Input) or (isinstance(value, Schedule) and not value.peak)


def _has_short_range(plan: Plan, learner: str) -> bool:
    """Whether its leaves, its state or their averages are stored in a type with less range than float32."""
    leaves = {leaf.key for leaf in plan.owned[learner]}
    types = {plan.by_key[key].dtype for key in leaves}
    types |= {entry.dtype for entry in blueprint.of(plan).entries if entry.slot.leaf in leaves}
    return any(jnp.issubdtype(dtype, jnp.inexact) and float(jnp.finfo(dtype).max) < 1e38 for dtype in types)
