"""What changes on every step, even on one that is skipped."""

from learners.core.arrays import codec
from learners.core.arrays.numerics import upcast
from learners.core.gradients import stage_storages
from learners.core.gradients.stage import Gradients, StageState
from learners.core.parts import parts_of
from learners.core.plan import Flat
from learners.core.planning import state_spec
from learners.core.state import SubState
from learners.core.step import Call, Step
from learners.core.update import copies, deltas, grouped_calls
from learners.core.update.outcome import Outcome


def outcome_if_skipped(step: Step, variables: Flat, gradients: Gradients) -> Outcome:
    """Returns the outcome of a skipped step, from which an accepted one starts.

    It has the stages' new state, what the parts change on every step, and copies of the weights that are up to date.
    """
    plan = step.plan
    step = grouped_calls.without_norms_until_emitted(step, gradients)
    sub_states = dict(step.state.learners)
    for learner in step.call.learners:
        sub_states[learner] = _sub_state_if_skipped(step, learner, gradients.stage_state)
    state = state_spec.offload_state(plan, step.state._replace(learners=sub_states))

    # `as_optax` answers a failed first step with NaN updates. The steps after it must not copy those into the state.
    variables, state = copies.before_step(plan, variables, state, step.activity, drops_nans=step.call.returns_deltas)
    return Outcome(variables, state, _zero_updates(step.call, variables))


def _sub_state_if_skipped(step: Step, learner: str, stage_state: StageState) -> SubState:
    old = step.state.learners[learner]
    fields = {}
    for part in parts_of(step.plan, learner):
        fields[part.name] = part.on_every_step(part.state_in(old), step)
    for storage in stage_storages(step.plan, learner):
        new = stage_state[storage.name].get(learner)
        fields[storage.name] = state_spec.encode_state(storage, new, storage.state_in(old), old.clock)
    return old._replace(**{name: value for name, value in fields.items() if value is not None})


def _zero_updates(call: Call, variables: Flat) -> Flat:
    """Returns updates that change nothing, if anything is going to read the updates."""
    if not (call.returns_deltas or call.plan.config.metrics.update_norm):
        return {}
    params = codec.take(call.plan, variables, call.trained)
    return {key: deltas.no_change(upcast(param)) for key, param in params.items()}
