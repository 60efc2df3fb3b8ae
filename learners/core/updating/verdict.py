"""The verdict on a step: one condition for all learners, from norms that are already known."""

import jax
import jax.numpy as jnp

from learners.config.calls import value_at
from learners.core.numerics import Condition, all_of, finite, finite_where_changed
from learners.core.parts import parts_of
from learners.core.parts.base import Context
from learners.core.plan import Flat, Plan
from learners.core.state import State
from learners.core.updating import sublearner
from learners.core.updating.inputs import UpdateInputs


def accepts(
    plan: Plan, leaves: Flat, state: State, inputs: UpdateInputs, contexts: dict[str, Context], total_norm: jax.Array
) -> Condition:
    skip = plan.config.skip
    checks: list[Condition] = []
    checks += [] if inputs.has_weight is None else [inputs.has_weight]
    if skip.nonfinite:
        checks += [jnp.isfinite(total_norm), finite(inputs.statistics)]
        checks.append(finite_where_changed(inputs.state_updates, {key: leaves[key] for key in inputs.state_updates}))
        checks += [] if inputs.always_finite is None else [inputs.always_finite]
        for name, context in contexts.items():
            if any(stage.traits.needs_loss is not False for stage in plan.config.learners[name].optimizer.walk()):
                checks.append(finite(context.keywords.get("value")))
    if skip.max_norm is not None:
        checks.append(total_norm <= value_at(skip.max_norm, state.applied))
    for name, context in contexts.items():
        checks += [
            part.accepts(sublearner.state_of(part, state.learners[name]), context) for part in parts_of(plan, name)
        ]
    return all_of(*checks)
