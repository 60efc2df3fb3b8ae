"""The result of a step in optax's form: for each variable, the delta that the caller is to add to it."""

import jax
import jax.numpy as jnp

from learners.core.arrays import codec, placing, rounding
from learners.core.arrays.numerics import Condition, is_narrow, upcast
from learners.core.plan import Flat, LeafSpec, Plan
from learners.core.state import SkipReason, State
from learners.core.step import Call
from learners.core.update.outcome import Outcome

# The other reasons are a judgement on finite values, which the config has asked for.
_NOT_FINITE = (SkipReason.GRADIENT, SkipReason.RESULT, SkipReason.HYPERPARAMETER, SkipReason.LOSS)


def for_optax(call: Call, old_variables: Flat, outcome: Outcome, skip_reason: jax.Array) -> Flat:
    """Returns the deltas in their variables' dtypes, or an empty dict if the caller is not `as_optax`."""
    if not call.returns_deltas:
        return {}
    plan = call.plan
    gives_up = _gives_up(call.max_skips, outcome.state, skip_reason)
    deltas = {}
    for key, delta in outcome.updates.items():
        leaf = plan.by_key[key]
        if is_narrow(leaf.dtype):
            delta = _narrow_delta(plan, leaf, old_variables, outcome.variables, delta)
        if gives_up is not False:
            delta = jnp.where(gives_up, jnp.nan, delta)
        deltas[key] = delta

    # The layers of a stack that do not train get zeros.
    zeros = {key: no_change(variable) for key, variable in codec.variables_holding(plan, old_variables, deltas).items()}
    return placing.constrain_to_variable_sharding(plan, codec.put(plan, zeros, deltas))


def no_change(variable: jax.Array) -> jax.Array:
    """Returns zeros like the variable. They are -0.0, the only number that changes no bit of any other."""
    return jnp.full_like(variable, -0.0)


def _gives_up(max_skips: int | None, state: State, skip_reason: jax.Array) -> Condition:
    """Returns whether the step that has left this state must show by NaN deltas that the run cannot go on."""
    if max_skips is None:
        return False
    is_stuck = (state.consecutive_skips >= max_skips) | (state.applied == 0)
    return is_stuck & jnp.isin(skip_reason, jnp.array(_NOT_FINITE))


def _narrow_delta(plan: Plan, leaf: LeafSpec, old_variables: Flat, new_variables: Flat, update: jax.Array) -> jax.Array:
    """Returns the delta of a leaf whose dtype is narrower than its float32 `update`."""
    assert leaf.learner is not None
    options = plan.config.learners[leaf.learner]
    is_constrained = any(leaf.fits(constraint.selector) for constraint in plan.config.constraints)
    is_bounded = is_constrained or options.optimizer.first_with("bounds_weights")
    if not (is_bounded or options.rounds_weights_stochastically):
        return update.astype(leaf.dtype)

    # Adding a delta rounds to the nearest. So it has to lead to the parameter as the step has rounded it.
    old = upcast(codec.take(plan, old_variables, [leaf.key])[leaf.key])
    new = upcast(codec.take(plan, new_variables, [leaf.key])[leaf.key])
    delta = new - old
    if is_bounded:  # a delta that is rounded away from zero may carry the parameter past its bound
        delta = rounding.inwards(delta, leaf.dtype, direction=-jnp.sign(delta))
    return jnp.where(new == old, -0.0, delta).astype(leaf.dtype)
