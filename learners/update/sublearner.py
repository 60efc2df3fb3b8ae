"""One learner on its own leaves: a loop over its parts."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from learners.arrays import placing, trees
from learners.arrays.codec import Codec
from learners.arrays.numerics import all_of, finite_where_changed, increment, is_narrow, stays_finite, when, widen
from learners.config.schema import Learner
from learners.gradients import keepers, stages_of, state_owners
from learners.gradients.stage import Call, StageState
from learners.optimizers import storage
from learners.parts import averages, master, matrices, parts_of
from learners.parts.base import Context, Update
from learners.plan import Flat, Key, Plan
from learners.planning import blueprint
from learners.state import SubState

_FEW_WEIGHTS = 2**16
Checking = Literal["held", "dropped"] | None
"""If the results are to be checked: what becomes of them."""


class Result(NamedTuple):
    state: SubState
    leaves: Flat
    changes: Flat
    """The change in each leaf, before it is rounded into the leaf."""
    finite: jax.Array | None = None
    """Whether the state and the leaves are finite, if that was checked."""


def update(
    plan: Plan, name: str, context: Context, state: SubState, leaves: Flat, grads: Flat, check: Checking
) -> Result:
    if not check and _gains_from_two_passes(plan, name, state):
        return _in_two_passes(plan, name, context, state, leaves, grads)
    is_offloaded, in_branches = plan.config.learners[name].offload, _gains_from_branches(plan, name)
    groups = placing.neighbours(plan.owned[name]) if is_offloaded or in_branches else matrices.turns(plan, name)
    if len(groups) == 1 or not all(part.leaf_by_leaf for part in parts_of(plan, name)):
        return _update(plan, name, context, state, leaves, grads, check)

    def share(keys: list[Key]) -> Result:
        stateful = (part for part in state_owners(plan, name) if part.state_in(state) is not None)
        restricted = {part.name: part.restrict(part.state_in(state), {*keys}) for part in stateful}
        own = {key: leaves[key] for key in keys}
        return Result(state._replace(**restricted), own, no_changes(own), jnp.array(True) if check else None)

    def run(old: Result) -> Result:
        return _update(plan, name, context, old.state, old.leaves, grads, check)

    if in_branches:
        results: list[Result] = []
        for keys in groups:  # each branch is always taken
            step = _once_done(results[-1], context.clock.step) if results else context.clock.step
            results.append(when(step >= 0, run, share(keys)))
    else:
        results = placing.in_turns(run, map(share, groups))
    # Every share with elements advances the counts that they have in common in the same way, so the last one serves.
    results.sort(key=lambda result: any(leaf.size for leaf in result.leaves.values()))
    return Result(
        trees.merge(state, (result.state for result in results)),
        {key: value for result in results for key, value in result.leaves.items()},
        {key: value for result in results for key, value in result.changes.items()},
        jnp.all(jnp.array([result.finite for result in results])) if check else None,
    )


def no_changes(leaves: Flat) -> Flat:
    # Adding -0.0 changes no bit of any number, which is not true of 0.0.
    return {key: jnp.full_like(widen(value), -0.0) for key, value in leaves.items()}


def _is_on_one_cpu(options: Learner) -> bool:
    return jax.default_backend() == "cpu" and jax.sharding.get_abstract_mesh().empty and not options.offload


def _gains_from_branches(plan: Plan, name: str) -> bool:
    """A CPU's compiler holds what all leaves keep between two loops at once, barriers or not. Branches share memory."""
    options = plan.config.learners[name]
    keeps_arrays = storage.has_codes(options.state_dtype) or options.optimizer.first_with("finite_below") is not None
    return _is_on_one_cpu(options) and keeps_arrays and sum(leaf.size for leaf in plan.owned[name]) > _FEW_WEIGHTS


def _gains_from_two_passes(plan: Plan, name: str, state: SubState) -> bool:
    options = plan.config.learners[name]
    return (
        _is_on_one_cpu(options)  # across devices, ordering the passes would take a collective
        and options.rounding == "stochastic"
        and all(link.traits.elementwise for link in options.optimizer.walk())
        and any(is_narrow(array.dtype) for array in jax.tree.leaves(state))
    )


def _in_two_passes(plan: Plan, name: str, context: Context, state: SubState, leaves: Flat, grads: Flat) -> Result:
    """The same result: first the weights, and then the narrow moments.

    On a CPU each result has a loop of its own. That of the weights reads the old moments, for the digits that the new
    ones lose. Unless it is sure to be done before they are overwritten, XLA copies them.
    """
    first = _update(plan, name, context, state, leaves, grads, check=None)

    def narrow(state: SubState) -> SubState:
        only: SubState = jax.tree.map(lambda array: array if is_narrow(array.dtype) else None, state)
        return only

    def second(_: SubState) -> SubState:
        clock = context.clock._replace(step=_once_done(first, context.clock.step))  # the random bits then wait too
        return narrow(_update(plan, name, context._replace(clock=clock), state, leaves, grads, check=None).state)

    # The branch is always taken. It keeps XLA from merging the two passes again.
    moments = when(context.clock.step >= 0, second, narrow(state))
    return first._replace(state=trees.merge(first.state, [moments]))


def _once_done(result: Result, step: jax.Array) -> jax.Array:
    """The same step, but not before these weights are computed. `x < x` is never true."""
    corners = (jnp.real(weights.ravel()[0]) for weights in result.leaves.values() if weights.size)
    return step + sum(x < x for x in corners)


def after_verdict(plan: Plan, name: str, context: Context, state: SubState, of_stages: StageState) -> SubState:
    """With what changes even on a skipped step."""
    fields = {part.name: part.after_verdict(part.state_in(state), context) for part in parts_of(plan, name)}
    for keeper in keepers(plan, name):
        own = of_stages[keeper.name].get(name)
        fields[keeper.name] = blueprint.encode_state(keeper, own, keeper.state_in(state), context.clock.step)
    return state._replace(**{part: own for part, own in fields.items() if own is not None})


def stage_state(call: Call) -> StageState:
    """What the gradient stages keep for the included learners."""
    plan, state = call.plan, call.state
    found: StageState = {stage.name: {} for stage in stages_of(plan.config)}
    for name in call.only:
        for keeper in keepers(plan, name):
            stored = keeper.state_in(state.learners[name])
            if stored is not None:
                found[keeper.name][name] = blueprint.decode_state(keeper, stored)
    return found


def _update(
    plan: Plan, name: str, context: Context, state: SubState, leaves: Flat, grads: Flat, check: Checking
) -> Result:
    precise, step = master.with_digits(leaves, master.of([state])), context.clock.step
    weights = placing.like_state(plan, {key: widen(value) for key, value in precise.items()})
    update = Update(context, weights, {key: widen(grads[key]) for key in weights})
    fetched, new = {}, {}
    for part in parts_of(plan, name):
        if part.fetches_own_state:
            new[part.name], update = part.apply(part.state_in(state), update)
        else:
            old = fetched[part.name] = placing.fetch(part.state_in(state))
            own, update = part.apply(blueprint.decode_state(part, old), update)
            new[part.name] = blueprint.encode_state(part, own, old, step)
    moved, finite = {}, None
    for key, weight in update.new_weights.items():
        moved[key] = Codec.of_weights(plan, key, "weights").encode(weight, leaves[key], step)
    computed = {part: new[part] for part in fetched}
    if check == "held":
        # The very values that are stored. Computed a second time, they might round differently.
        moved, computed = jax.lax.optimization_barrier((moved, computed))
        new |= computed
    if check:
        holds = finite_where_changed(moved, leaves), stays_finite(computed, fetched), averages.can_hold(plan, moved)
        finite = jnp.all(all_of(*holds))
    fields = {part: own for part, own in new.items() if own is not None}
    stored = placing.store(state._replace(updates=increment(state.updates), **fields), state)
    return Result(stored, placing.like_variables(plan, moved), update.direction, finite)
