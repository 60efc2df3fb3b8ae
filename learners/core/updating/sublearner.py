"""One learner on its own leaves: a loop over its parts."""

from typing import NamedTuple

import jax

from learners.config.schema import Learner
from learners.core.numerics import Condition, all_of, widen
from learners.core.parts import parts_of
from learners.core.parts.base import Context, Part, Update
from learners.core.placing import arrays, offload
from learners.core.plan import Flat, Key, Plan, PyTree
from learners.core.state import SubState


class Result(NamedTuple):
    state: SubState
    leaves: Flat
    changes: Flat
    """The change in each leaf, before it is rounded into the leaf."""


def runs(options: Learner, clock: jax.Array) -> Condition:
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


def update(plan: Plan, name: str, context: Context, state: SubState, leaves: Flat, grads: Flat) -> Result:
    parts = parts_of(plan, name)
    if not (plan.config.learners[name].offload and all(part.divisible() for part in parts)):
        return _update(plan, name, context, state, leaves, grads)

    def share(keys: list[Key]) -> tuple[SubState, Flat]:
        stateful = (part for part in parts if state_of(part, state) is not None)
        restricted = {part.name: part.restrict(state_of(part, state), {*keys}) for part in stateful}
        return state._replace(**restricted), {key: leaves[key] for key in keys}

    shares = map(share, offload.groups(plan.owned[name]))
    results = offload.in_turns(lambda each: _update(plan, name, context, *each, grads), shares)
    # Every share advances the counts that they have in common in the same way, so any one of them serves.
    by_path = {path: array for result in results for path, array in jax.tree.leaves_with_path(result.state)}
    return Result(
        jax.tree.map_with_path(lambda path, _: by_path[path], state),
        {key: value for result in results for key, value in result.leaves.items()},
        {key: value for result in results for key, value in result.changes.items()},
    )


def _update(plan: Plan, name: str, context: Context, state: SubState, leaves: Flat, grads: Flat) -> Result:
    precise = arrays.fetch(precise_weights(plan, name, state))
    weights = arrays.like_state(plan, {key: widen(value) for key, value in (leaves | precise).items()})
    update = Update(context, weights, {key: widen(grads[key]) for key in weights})

    new = {"updates": state.updates + 1}
    for part in parts_of(plan, name):
        own = state_of(part, state)
        own, update = part.apply(own if part.fetches_own_state else _load(part, own), update)
        if own is not None:
            new[part.name] = own
    rounded = arrays.like_variables(plan, arrays.store(update.new_weights, leaves))
    return Result(arrays.store(state._replace(**new), state), rounded, update.direction)


def _load(part: Part, state: PyTree) -> PyTree:
    """A part's state on the device, and in the type to compute in."""
    state, stored_as = arrays.fetch(state), part.options.state_dtype
    return jax.tree.map(lambda x: widen(x) if x.dtype == stored_as else x, state) if stored_as else state
