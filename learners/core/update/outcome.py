"""What a step changes: for the whole model, and for one learner's share of it."""

from typing import NamedTuple

from learners.core.arrays import codec
from learners.core.plan import Flat, Plan
from learners.core.state import State, SubState


class Outcome(NamedTuple):
    """The result of a step, as far as it has been computed."""

    variables: Flat
    """Those that can change, with stacks whole."""
    state: State
    updates: Flat
    """What was added to each trained leaf, before rounding. It is empty unless `as_optax` or a metric reads it.

    In the outcome that `composite.update` returns, these are the deltas for `as_optax`, by variable.
    """


class Share(NamedTuple):
    """The part of an `Outcome` that belongs to one learner, or to some of that learner's leaves."""

    state: SubState
    params: Flat
    updates: Flat


def share_of(plan: Plan, learner: str, outcome: Outcome) -> Share:
    """Returns a learner's share, with its leaves taken out of their stacks."""
    keys = plan.trained([learner])
    params = codec.take(plan, outcome.variables, keys)
    updates = {key: outcome.updates[key] for key in keys if key in outcome.updates}
    return Share(outcome.state.learners[learner], params, updates)
