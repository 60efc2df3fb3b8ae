"""The verdict on a step: all learners make their update, or none does.

Three rounds of checks lead to it. All are traced, but the costly work of the last two is conditional on those before.

1. The inputs: gradient norms, hyperparameters, and the loss's state updates, such as batch statistics (`checks.py`).
2. The results of those learners that can make a NaN from finite gradients, as Prodigy can (`trials.py`).
3. The state updates that the user's `after_update` hook returns.

A call ends in one of four ways. The last two occur only under `accumulate` (`grouped_calls.py`).

    accepted       is_accepted is True     skip_reason is 0
    skipped        is_accepted is False    skip_reason says which check has failed
    accumulating   is_accepted is False    skip_reason is 0: the call was good, and no update is due yet
    dropped        is_accepted is False    skip_reason says why the call was left out of its group

A dropped call may still flush the calls before it, and `is_accepted` is then the verdict on their update.
"""

import functools
import itertools
from typing import NamedTuple

import jax

from learners.core.arrays.numerics import Condition, all_of, any_of, negate
from learners.core.gradients import skip_source
from learners.core.gradients.skip_source import Suspect
from learners.core.gradients.stage import Check, Gradients, causes_first, first_failure
from learners.core.plan import Flat
from learners.core.step import Step
from learners.core.update import checks, grouped_calls, optimizing, overwrites, workers
from learners.core.update.outcome import Outcome
from learners.core.update.overwrites import Writes
from learners.core.update.trials import Trial, try_learner


class Verdict(NamedTuple):
    """Whether a step is accepted, and all that had to be computed to decide that."""

    is_accepted: Condition
    skip_reason: jax.Array
    skip_source: jax.Array
    """The values of `skip_source.METRICS`."""
    earlier_skips: jax.Array
    """How many skips in a row have come before this step."""
    trials: dict[str, Trial]
    """By learner."""
    loss_writes: Writes
    """The loss's state updates, which `overwrites.apply` writes into the variables."""
    keeps_loss_writes: Condition
    """Whether those are stored. They are on an accepted step, and on a good call that only accumulates."""
    hook_writes: Writes
    """The state updates of `after_update`."""


def reach(step: Step, variables: Flat, gradients: Gradients, if_skipped: Outcome) -> Verdict:
    """Checks the step, and returns the verdict. `if_skipped` is the outcome from which the learners would start."""
    plan = step.plan
    mutable = plan.mutable(variables)
    # Replicas have the same gradients by now. But DiLoCo's workers each train alone, and must agree when they sync.
    agree = workers.agreement(step, if_skipped.state)

    def may_update(some_checks: list[Check]) -> Condition:
        """Returns whether an update is due and these checks pass, on all workers."""
        return agree(all_of(grouped_calls.should_emit(gradients), *(ok for _, ok in some_checks)))

    # 1. The inputs. A `Suspect` is what `explain_skip` names if a check fails: a learner, a leaf or the loss.
    checks_by_suspect = checks.of_learners(step)
    shared_checks = checks.of_inputs(step, mutable, gradients)
    all_checks = causes_first(itertools.chain(shared_checks, *checks_by_suspect.values()))
    inputs_pass = may_update(all_checks)

    # 2. The learners' results.
    trials = {}
    for learner in step.call.learners:
        trials[learner] = try_learner(step, learner, if_skipped, inputs_pass, agree)
        result_check = checks.of_result(step, learner, trials[learner].is_finite)
        all_checks.append(result_check)
        checks_by_suspect[Suspect(learner)].append(result_check)

    # 3. The hook's state updates.
    loss_writes = overwrites.of_loss(step.call, gradients.state_updates, mutable, grouped_calls.is_dropped(gradients))
    hook_writes = overwrites.NOTHING
    if step.call.after_update:
        hook = functools.partial(step.call.after_update, plan, gradients.reported.aux, step.clock)
        preview = functools.partial(_outcome_if_accepted, step, if_skipped, trials, loss_writes)
        hook_writes = overwrites.of_hook(plan, hook, variables, preview, may_update(all_checks))
        if plan.config.skip.nonfinite:
            all_checks.append(checks.of_state_updates(plan, hook_writes.by_leaf, mutable))

    is_accepted = may_update(all_checks)

    # Why the update is skipped: for the first check that fails here, or else for one that fails on another worker.
    reason = grouped_calls.no_reason_until_emitted(first_failure(all_checks), gradients)
    reason = workers.with_reason_of_others(step.call, reason, is_accepted)
    is_skipped = all_of(negate(is_accepted), reason != 0)
    state_updates = gradients.state_updates | hook_writes.by_leaf
    source = skip_source.find_if(
        is_skipped, step, reason, step.partial_norms, state_updates, mutable, checks_by_suspect
    )

    # A dropped call reports why it was dropped instead. Accumulation has found that reason, and its source.
    reason, source = grouped_calls.with_drop(reason, source, gradients)

    return Verdict(
        is_accepted=is_accepted,
        skip_reason=reason,
        skip_source=source,
        earlier_skips=grouped_calls.without_ended_drops(step.state.consecutive_skips, gradients),
        trials=trials,
        loss_writes=loss_writes,
        keeps_loss_writes=any_of(is_accepted, grouped_calls.is_accumulating(reason, all_checks, gradients)),
        hook_writes=hook_writes,
    )


def _outcome_if_accepted(step: Step, if_skipped: Outcome, trials: dict[str, Trial], loss_writes: Writes) -> Outcome:
    """Returns the preview that the hook gets ahead of the verdict. The compiler drops what the hook does not read."""
    outcome = optimizing.run_learners(step, if_skipped, trials, is_accepted=True)
    return overwrites.apply(step.plan, outcome, loss_writes, ok=True)
