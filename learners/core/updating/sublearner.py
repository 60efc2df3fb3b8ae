"""One learner on its own leaves: a loop over its parts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from learners.config.schema import Learner
from learners.core import paths
from learners.core.numerics import (
    Condition,
    all_of,
    finite_where_changed,
    increment,
    is_narrow,
    stays_finite,
    when,
    widen,
)
from learners.core.parts import averages, master, parts_of
from learners.core.parts.base import Context, Part, Update
from learners.core.placing import arrays, offload
from learners.core.plan import Flat, Key, Plan, PyTree
from learners.core.state import SubState
from learners.core.updating import narrowing


class Result(NamedTuple):
    state: SubState
    leaves: Flat
    changes: Flat
    """The change in each leaf, before it is rounded into the leaf."""
    finite: jax.Array | None = None
    """Whether the state and the leaves are finite, if that was checked."""


def is_in_phase(options: Learner, clock: jax.Array) -> Condition:
    """Whether this step of its clock lies in the learner's phase."""
    return all_of(
        options.start_step == 0 or clock >= options.start_step,
        options.stop_step is None or clock < options.stop_step,
        options.period == 1 or (clock - options.start_step) % options.period == 0,
    )


def state_of(part: Part, state: SubState) -> PyTree:
    return getattr(state, part.name, None)


def precise_weights(plan: Plan, name: str, state: SubState) -> Flat:
    """The copies that stand for some of a learner's leaves. They may be offloaded."""
    return {key: x for part in parts_of(plan, name) for key, x in part.precise_weights(state_of(part, state)).items()}


def update(plan: Plan, name: str, context: Context, state: SubState, leaves: Flat, grads: Flat, check: bool) -> Result:
    parts = parts_of(plan, name)
    is_offloaded = plan.config.learners[name].offload
    groups = offload.groups(plan.owned[name]) if is_offloaded else max((part.turns() for part in parts), key=len)
    if not check and _gains_from_two_passes(plan, name, state):
        return _in_two_passes(plan, name, context, state, leaves, grads)
    if len(groups) == 1 or not all(part.works_leaf_by_leaf() for part in parts):
        return _update(plan, name, context, state, leaves, grads, check)

    def share(keys: list[Key]) -> tuple[SubState, Flat]:
        stateful = (part for part in parts if state_of(part, state) is not None)
        restricted = {part.name: part.restrict(state_of(part, state), {*keys}) for part in stateful}
        return state._replace(**restricted), {key: leaves[key] for key in keys}

    results = offload.in_turns(lambda each: _update(plan, name, context, *each, grads, check), map(share, groups))
    # Every share advances the counts that they have in common in the same way, so any one of them serves.
    return Result(
        paths.merge(state, (result.state for result in results)),
        {key: value for result in results for key, value in result.leaves.items()},
        {key: value for result in results for key, value in result.changes.items()},
        jnp.all(jnp.array([result.finite for result in results])) if check else None,
    )


def _gains_from_two_passes(plan: Plan, name: str, state: SubState) -> bool:
    options = plan.config.learners[name]
    return (
        jax.default_backend() == "cpu"
        and jax.sharding.get_abstract_mesh().empty  # across devices, ordering the passes would take a collective
        and not options.offload
        and options.rounding == "stochastic"
        and all(stage.traits.elementwise for stage in options.optimizer.walk())
        and any(is_narrow(array.dtype) for array in jax.tree.leaves(state))
    )


def _in_two_passes(plan: Plan, name: str, context: Context, state: SubState, leaves: Flat, grads: Flat) -> Result:
    """The same result: first the weights, and then the narrow moments.

    On a CPU each result has a loop of its own. That of the weights reads the old moments, for the digits that the new
    ones lose. Unless it is sure to be done before they are overwritten, XLA copies them.
    """
    first = _update(plan, name, context, state, leaves, grads, check=False)

    def narrow(state: SubState) -> SubState:
        only: SubState = jax.tree.map(lambda array: array if is_narrow(array.dtype) else None, state)
        return only

    def second(_: SubState) -> SubState:
        # `x < x` is never true, but the random bits then wait for the new weights.
        corners = [weights.ravel()[0] for weights in first.leaves.values() if weights.size]
        clock = context.clock._replace(step=context.clock.step + sum(x < x for x in corners))
        return narrow(_update(plan, name, context._replace(clock=clock), state, leaves, grads, check=False).state)

    # The branch is always taken. It keeps XLA from merging the two passes again.
    moments = when(context.clock.step >= 0, second, narrow(state))
    return first._replace(state=paths.merge(first.state, [moments]))


def after_verdict(plan: Plan, name: str, context: Context, state: SubState) -> SubState:
    stateful = (part for part in parts_of(plan, name) if state_of(part, state) is not None)
    return state._replace(**{part.name: part.after_verdict(state_of(part, state), context) for part in stateful})


def _update(plan: Plan, name: str, context: Context, state: SubState, leaves: Flat, grads: Flat, check: bool) -> Result:
    precise = master.with_digits(leaves, precise_weights(plan, name, state))
    weights = arrays.like_state(plan, {key: widen(value) for key, value in precise.items()})
    parts = parts_of(plan, name)

    def project(weights: Flat) -> Flat:
        for part in parts:
            weights = part.project(weights, context.clock)
        return weights

    update = Update(context, weights, {key: widen(grads[key]) for key in weights}, project)
    loaded = {part.name: arrays.fetch(state_of(part, state)) for part in parts if not part.fetches_own_state}
    new = {}
    for part in parts:
        if part.name in loaded:
            own, update = part.apply(narrowing.widened_state(part, loaded[part.name]), update)
            new[part.name] = narrowing.narrowed_state(part, own, loaded[part.name], context.clock.step)
        else:
            new[part.name], update = part.apply(state_of(part, state), update)
    results = {
        key: narrowing.rounded(plan, key, weight, leaves[key], "weights", context.clock.step)
        for key, weight in update.new_weights.items()
    }
    rounded, finite = arrays.store(results, leaves), None
    if check:
        # The very values that are stored. Computed a second time, they might round differently.
        computed = arrays.store({name: new[name] for name in loaded}, loaded)
        rounded, computed = jax.lax.optimization_barrier((rounded, computed))
        new |= computed
        finite = jnp.all(
            all_of(
                finite_where_changed(rounded, leaves), stays_finite(computed, loaded), averages.can_hold(plan, rounded)
            )
        )
    fields = {name: own for name, own in new.items() if own is not None}
    stored = arrays.store(state._replace(updates=increment(state.updates), **fields), state)
    return Result(stored, arrays.like_variables(plan, rounded), update.direction, finite)
