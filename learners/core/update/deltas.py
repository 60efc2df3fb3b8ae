"""The result of a step in optax's form: for each variable, what the caller is to add to it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from learners.core.arrays import codec, placing, rounding
from learners.core.arrays.numerics import Condition, is_narrow, upcast
from learners.core.plan import Flat, LeafSpec, Plan
from learners.core.state import SkipReason, State

# The others are a judgement on finite values, which the config has asked for.
_NOT_FINITE = (SkipReason.GRADIENT, SkipReason.RESULT, SkipReason.HYPERPARAMETER, SkipReason.LOSS)


class Deltas(NamedTuple):
    """Asks a step for its deltas."""

    max_skips: int | None

    def gives_up(self, state: State, skip_reason: jax.Array) -> Condition:
        """Whether the step that has left this state must show that the run cannot go on."""
        if self.max_skips is None:
            return False
        is_stuck = (state.consecutive_skips >= self.max_skips) | (state.applied == 0)
        return is_stuck & jnp.isin(skip_reason, jnp.array(_NOT_FINITE))


def compute(plan: Plan, before: Flat, after: Flat, changes: Flat, gives_up: Condition) -> Flat:
    """The deltas in their variables' dtypes. `changes` are those of the trained leaves, before any rounding."""
    deltas = {}
    for key, change in changes.items():
        leaf = plan.by_key[key]
        if is_narrow(leaf.dtype):
            change = _in_narrow_type(plan, leaf, before, after, change)
        deltas[key] = change if gives_up is False else jnp.where(gives_up, jnp.nan, change)
    still = {key: no_change(variable) for key, variable in codec.holding(plan, before, changes).items()}
    return placing.constrain_to_variable_sharding(plan, codec.put(plan, still, deltas))


def no_change(variable: jax.Array) -> jax.Array:
    """Zeros like the variable. They are -0.0, the only number that changes no bit of any other."""
    return jnp.full_like(variable, -0.0)


def _in_narrow_type(plan: Plan, leaf: LeafSpec, before: Flat, after: Flat, change: jax.Array) -> jax.Array:
    assert leaf.learner is not None
    options = plan.config.learners[leaf.learner]
    is_constrained = any(leaf.fits(constraint.selector) for constraint in plan.config.constraints)
    is_bounded = is_constrained or options.optimizer.first_with("bounds_weights")
    if not (is_bounded or options.rounds_weights_stochastically):
        return change.astype(leaf.dtype)

    # Adding a delta rounds to the nearest. So it has to lead to the weight as the step has rounded it.
    old = upcast(codec.take(plan, before, [leaf.key])[leaf.key])
    new = upcast(codec.take(plan, after, [leaf.key])[leaf.key])
    delta = new - old
    if is_bounded:  # a delta that is rounded away from zero may carry the weight past its bound
        delta = rounding.inwards(delta, leaf.dtype, direction=-jnp.sign(delta))
    return jnp.where(new == old, -0.0, delta).astype(leaf.dtype)
