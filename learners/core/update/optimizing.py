"""Runs each learner under the verdict, in the form that costs least: by selects, or in a branch."""

import functools

from learners.core.arrays import codec, control, placing
from learners.core.arrays.numerics import Condition, all_of, increment
from learners.core.parts import parts_of
from learners.core.step import Step
from learners.core.update import sublearner
from learners.core.update.outcome import Outcome, Share, share_of
from learners.core.update.trials import Trial


def run_learners(step: Step, outcome: Outcome, trials: dict[str, Trial], is_accepted: Condition) -> Outcome:
    """Adds each included learner's update to the outcome, if the step is accepted."""
    plan = step.plan
    for learner in step.call.learners:
        whole_variables = codec.variables_holding(plan, outcome.variables, plan.trained([learner]))
        old = share_of(plan, learner, outcome)._replace(params=whole_variables)
        new = _run_learner(step, learner, old, trials[learner], is_accepted)

        # The clock also ticks for a learner that is not active, or else it would never reach its `start_step`.
        sub_state = new.state._replace(clock=increment(new.state.clock, is_accepted))
        state = outcome.state._replace(learners=outcome.state.learners | {learner: sub_state})
        outcome = Outcome(outcome.variables | new.params, state, outcome.updates | new.updates)
    return outcome


def _run_learner(step: Step, learner: str, old: Share, trial: Trial, is_accepted: Condition) -> Share:
    """Returns a learner's new share, or `old` if it is not to move. The params of both are whole variables."""
    plan = step.plan
    keys = plan.trained([learner])
    should_move = all_of(is_accepted, step.is_active(learner), trial.is_finite)

    has_had_dry_run = trial.precomputed is None and trial.is_finite is not True
    if has_had_dry_run:
        # Or else the compiler would keep the results of the dry run, or compute these ahead of the verdict.
        old, grads = control.wait_for(should_move, (old, codec.variables_holding(plan, step.grads, keys)))
        step = step._replace(grads=step.grads | grads)

    def move_if(ok: Condition, old: Share) -> Share:
        # Without the constraint, a loop might shard the variables like the state.
        variables = placing.constrain_to_variable_sharding(plan, old.params)
        share = old._replace(params=codec.take(plan, variables, keys))
        precomputed = trial.precomputed
        if precomputed is None:
            share = sublearner.update_if(ok, step, learner, share)
        else:
            share = control.when(ok, lambda _: precomputed, share)
        return share._replace(params=codec.put(plan, variables, share.params))

    if _is_worth_a_branch(step, learner, old):
        return control.when(should_move, functools.partial(move_if, True), old, is_costly=True)
    return move_if(should_move, old)


def _is_worth_a_branch(step: Step, learner: str, old: Share) -> bool:
    """Returns whether selects would cost the learner a transfer, a copy, or a pass on each call that it sits out."""
    plan = step.plan
    if plan.config.learners[learner].offload:
        return True
    trains_part_of_a_stack = any(leaf.is_partial for leaf in plan.owned[learner])
    selects_need_a_copy = trains_part_of_a_stack or not all(part.fuses_selects for part in parts_of(plan, learner))
    return control.is_large(old.params) and (step.may_sit_out(learner) or selects_need_a_copy)
