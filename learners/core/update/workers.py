"""DiLoCo's workers, which reach their own verdicts and communicate only on the steps that sync.

On those they must agree on every condition that the sync depends on, the verdict above all. A worker that
went another way would leave the others waiting for its weights.
"""

import functools
from collections.abc import Callable

import jax

from learners.core.arrays import control
from learners.core.arrays.numerics import Condition, any_of
from learners.core.parts.lookahead import Lookahead
from learners.core.plan import Plan
from learners.core.state import State
from learners.core.update.verdict import Step
from learners.errors import ConfigError, listing

Agree = Callable[[Condition], Condition]
"""On a step that syncs, whether a condition holds on all workers. On any other, the condition as it is."""


def agreement(plan: Plan, step: Step, state: State) -> Agree:
    _refuse_unshared_learners(plan)
    due: list[Condition] = []
    axes: set[str] = set()
    for name, context in step.contexts.items():
        if plan.config.learners[name].workers:
            part = Lookahead(plan, name)
            due.append(part.is_due(part.state_in(state.learners[name]), context))
            axes.update(_bound_axes(plan, name))
    on_all = functools.partial(jax.lax.pmin, axis_name=tuple(sorted(axes)))

    def agree(condition: Condition) -> Condition:
        if not due or isinstance(condition, bool):
            return condition
        return control.branch(any_of(*due), on_all, condition)

    return agree


def _refuse_unshared_learners(plan: Plan) -> None:
    """Not at `init`, since a state that was stored under this config must still open."""
    axes = {name: {*plan.config.learners[name].workers} for name in plan.owned}
    all_axes = sorted(set().union(*axes.values()))
    for name in (name for name, own in axes.items() if len(own) < len(all_axes)):
        raise ConfigError(
            f"{plan.config.source}: learners.{name}: it never syncs along {listing(all_axes)}, as other learners do, "
            "so its leaves would drift apart between the workers. Give it their `lookahead`, with its `axis_name`."
        )


def _bound_axes(plan: Plan, learner: str) -> tuple[str, ...]:
    axes = plan.config.learners[learner].workers
    try:
        jax.lax.axis_size(axes)
    except NameError:
        raise ConfigError(
            f"{plan.config.source}: learners.{learner}.lookahead.axis_name: this call lies under no axis "
            f"{' and '.join(map(repr, axes))}. Run the workers under a `shard_map`, `pmap` or `vmap` with that name."
        ) from None
    return axes
