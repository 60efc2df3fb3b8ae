"""The checks behind the verdict. They read norms that are already known, and the step's scalars."""

import math
from collections import defaultdict

import jax.numpy as jnp

from learners.config.calls import Clock, Input, Varying, find_varying, value_at
from learners.core.arrays import codec
from learners.core.arrays.numerics import Condition, all_of, any_of, finite, finite_where_changed, negate
from learners.core.gradients.skip_source import LOSS, Suspect
from learners.core.gradients.stage import Check, Gradients
from learners.core.parts import averages, parts_of
from learners.core.plan import Flat, Plan
from learners.core.state import SkipReason
from learners.core.step import Step
from learners.core.update import overflow

_LIMITS = ("clip_global_norm", "max_norm", "kl_clip", "max_delta")  # infinity switches these off
# These sections of the config are read at the clock of a learner or of an average, except for `skip.max_norm`.
_READ_AT_OTHER_CLOCKS = ("learners", "lr_scales", "constraints", "skip", "averages")
_MARGIN = 1e-6  # a rounding error at the end of a schedule must not stop the run
_ROOM_TO_ROUND = 0.99  # a running mean of squares at the very end of their type's range may round to infinity


def of_inputs(step: Step, variables: Flat, gradients: Gradients) -> list[Check]:
    """Returns the checks that concern all learners, and can be made before any of them runs."""
    plan = step.plan
    skip = plan.config.skip
    checks = list[Check](gradients.checks.items())
    if skip.nonfinite:
        largest_norm = _ROOM_TO_ROUND * math.sqrt(jnp.finfo(plan.real).max)  # optimizers square the gradients
        checks.append((SkipReason.GRADIENT, all_of(step.total_norm <= largest_norm, finite(gradients.statistics))))
        checks.append(of_state_updates(plan, gradients.state_updates, variables))
        checks.append((SkipReason.HYPERPARAMETER, _shared_hyperparameters_are_valid(step)))
    if skip.max_norm is not None:
        # The mean of a few calls is noisier than that of their whole group, so it counts only by its share.
        norm = step.total_norm if step.progress is None else step.progress * step.total_norm
        checks.append((SkipReason.NORM, jnp.less_equal(norm, value_at(skip.max_norm, step.clock))))
    return checks


def of_learners(step: Step) -> dict[Suspect, list[Check]]:
    """Returns the checks that concern one learner each, by what `explain_skip` is to name if they fail."""
    checks = defaultdict[Suspect, list[Check]](list)
    for learner in step.call.learners:
        if step.plan.config.skip.nonfinite:
            are_valid = _learner_hyperparameters_are_valid(step, learner)
            checks[Suspect(learner)].append((SkipReason.HYPERPARAMETER, _implies(step.is_active(learner), are_valid)))
            if step.call.may_read_the_loss(learner):
                checks[Suspect(learner)].append((SkipReason.LOSS, finite(step.extra_args.get("value"))))
        for part in parts_of(step.plan, learner):
            suspect = Suspect(learner, LOSS if part.checks_the_loss else None)
            checks[suspect] += part.checks(part.state_in(step.state.learners[learner]), step)
    return checks


def of_state_updates(plan: Plan, state_updates: Flat, variables: Flat) -> Check:
    """Returns the check that state updates bring no NaN or infinity, either into their variables or into an average."""
    old_values = codec.take(plan, variables, state_updates)
    ok = all_of(finite_where_changed(state_updates, old_values), averages.can_store(plan, state_updates))
    return SkipReason.STATE_UPDATE, ok


def of_result(step: Step, learner: str, is_finite: Condition) -> Check:
    """Returns the check that a learner's results are finite, or that the learner may stand still while the rest go on.

    Optimizers that estimate their own step size divide 0 by 0 at a rate of 0 or on a gradient of 0. A skip would hold
    the clock at that rate for good, or hold back the other learners, whose moving would bring a gradient.
    """
    if is_finite is True or not overflow.needs_check(step.plan, learner):
        return SkipReason.RESULT, is_finite
    only_others_have_gradients = (step.norms[learner] == 0) & (step.total_norm > 0)
    rate = step.plan.config.learners[learner].optimizer.rate
    has_no_rate = rate is not None and value_at(rate, step.clock_of(learner)) == 0
    return SkipReason.RESULT, any_of(is_finite, only_others_have_gradients, has_no_rate)


def _shared_hyperparameters_are_valid(step: Step) -> Condition:
    """Checks the inputs, and the schedules outside the learners that this step reads."""
    config = step.plan.config
    shared_sections = {key: section for key, section in config if key not in _READ_AT_OTHER_CLOCKS}
    conditions = [
        finite(step.inputs),
        _are_valid(shared_sections, step.clock),
        _are_valid({"max_norm": config.skip.max_norm}, step.clock),
    ]
    for name, average in step.state.averages.items():
        ticks = averages.ticks(step.plan, name, step.activity)
        are_valid = _are_valid(config.averages[name], step.clock._replace(step=average.clock))
        conditions.append(_implies(ticks, are_valid))
    return all_of(*conditions)


def _learner_hyperparameters_are_valid(step: Step, learner: str) -> Condition:
    """Checks all schedules and inputs that are read at this learner's clock."""
    plan = step.plan
    clock = step.clock_of(learner)
    shared_settings = [part.shared_settings() for part in parts_of(plan, learner)]
    settings = (plan.config.learners[learner], plan.config.skip.spike, *shared_settings)
    return all_of(_are_valid(settings, clock), overflow.is_moderate(plan, learner, clock))


def _implies(premise: Condition, conclusion: Condition) -> Condition:
    return True if conclusion is True else any_of(negate(premise), conclusion)


def _are_valid(section: object, clock: Clock) -> Condition:
    """Returns whether each schedule and input in a section of the config now has a value that the config would take.

    For a section that has only numbers, that is a plain True, which costs nothing.
    """
    conditions: list[Condition] = []
    for place, hyperparameter in find_varying(section):
        value = hyperparameter.at(clock)
        bounds = hyperparameter.bounds
        may_be_infinite = place.endswith(_LIMITS)
        conditions.append(value > -jnp.inf if may_be_infinite else jnp.isfinite(value))
        if isinstance(hyperparameter, Input):
            # A schedule may start at 0 where a number may not, and a skip would hold its clock there for good.
            is_scheduled_zero = isinstance(hyperparameter.times, Varying) and hyperparameter.times.at(clock) == 0
            conditions.append(any_of(bounds.hold(value), is_scheduled_zero))
        else:
            conditions.append((value >= bounds.low - _MARGIN) & (value <= bounds.high + _MARGIN))
    return all_of(*conditions)
