"""DiLoCo's workers, which reach their own verdicts and communicate only on the steps that sync.

On those steps they must agree on every condition that the sync depends on, the verdict above all. A worker that went
another way would leave the others waiting for its weights.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from learners.core.arrays import control
from learners.core.arrays.numerics import Condition, any_of, negate
from learners.core.parts.lookahead import Lookahead
from learners.core.plan import Plan
from learners.core.state import SkipReason, State
from learners.core.step import Call, Step
from learners.errors import ConfigError, listing

Agree = Callable[[Condition], Condition]
"""On a step that syncs, returns whether a condition holds on all workers. On any other, returns it as it is."""


def agreement(step: Step, state: State) -> Agree:
    """Returns this step's `Agree`, which changes nothing if there are no workers. `state` has this call counted."""
    _refuse_unshared_learners(step.plan)
    syncs: list[Condition] = []
    axes: set[str] = set()
    for learner in _learners_with_workers(step.call):
        lookahead = Lookahead(step.plan, learner)
        syncs.append(lookahead.is_due(lookahead.state_in(state.learners[learner]), step))
        axes.update(_worker_axes(step.plan, learner))
    holds_on_all = functools.partial(jax.lax.pmin, axis_name=tuple(sorted(axes)))

    def agree(condition: Condition) -> Condition:
        if not syncs or isinstance(condition, bool):
            return condition
        return control.branch(any_of(*syncs), holds_on_all, condition)

    return agree


def with_reason_of_others(call: Call, skip_reason: jax.Array, is_accepted: Condition) -> jax.Array:
    """Gives the reason `WORKER` to a step that has passed this worker's checks, and was still not accepted."""
    if not _learners_with_workers(call):
        return skip_reason
    is_vetoed = (skip_reason == 0) & negate(is_accepted)
    return jnp.where(is_vetoed, int(SkipReason.WORKER), skip_reason)


def _learners_with_workers(call: Call) -> list[str]:
    return [learner for learner in call.learners if call.plan.config.learners[learner].workers]


def _refuse_unshared_learners(plan: Plan) -> None:
    """Refuses a learner that does not sync as the others do. `init` must not, so that a stored state still opens."""
    axes_by_learner = {learner: set(plan.config.learners[learner].workers) for learner in plan.owned}
    all_axes = set().union(*axes_by_learner.values())
    for learner, axes in axes_by_learner.items():
        if axes != all_axes:
            raise ConfigError(
                f"{plan.config.source}: learners.{learner}: it never syncs along {listing(sorted(all_axes))}, as other "
                "learners do, so its leaves would drift apart between the workers. Give it their `lookahead`, with "
                "its `axis_name`."
            )


def _worker_axes(plan: Plan, learner: str) -> tuple[str, ...]:
    """Returns the axes of a learner's workers, and checks that the call lies under them."""
    axes = plan.config.learners[learner].workers
    try:
        jax.lax.axis_size(axes)
    except NameError:
        raise ConfigError(
            f"{plan.config.source}: learners.{learner}.lookahead.axis_name: this call lies under no axis "
            f"{' and '.join(map(repr, axes))}. Run the workers under a `shard_map`, `pmap` or `vmap` with that name."
        ) from None
    return axes
