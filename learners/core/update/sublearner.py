"""One learner on its own leaves: a loop over its parts."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from learners.core.arrays import codec, control, placing, trees
from learners.core.arrays.codec import Codec
from learners.core.arrays.numerics import (
    Condition,
    all_of,
    all_true,
    increment,
    is_finite_or_same,
    stays_finite,
    upcast,
)
from learners.core.gradients import keepers, stages_of, state_owners
from learners.core.gradients.stage import Call, StageState
from learners.core.parts import averages, master, matrices, parts_of
from learners.core.parts.base import Context, Part, Update
from learners.core.plan import Flat, LeafKey, Plan, PyTree
from learners.core.planning import state_spec
from learners.core.state import SubState
from learners.core.update import overflow

_FEW_WEIGHTS = 2**16


class Share(NamedTuple):
    """What an update changes for some of a learner's leaves, or for all of them."""

    state: SubState
    leaves: Flat
    changes: Flat
    """The change in each leaf before it is rounded into the leaf, if anything reads that."""


def update(plan: Plan, name: str, context: Context, old: Share, ok: Condition) -> Share:
    """The learner's update where `ok` holds, and else `old`."""

    def step(share: Share) -> Share:
        before = _fetch(plan, name, share)
        after = _step(plan, name, context, before)
        if overflow.needs_check(plan, name):
            after = _keep_finite(plan, name, after, before)
        return _store(after, share)

    def step_if_ok(share: Share) -> Share:
        # Under ZeRO-1, each device selects from its own part, and the gather comes last.
        new = control.when(ok, step, share._replace(leaves=placing.constrain_to_state_sharding(plan, share.leaves)))
        selected = placing.constrain_to_state_sharding(plan, new.leaves)
        return new._replace(leaves=placing.constrain_to_variable_sharding(plan, selected))

    shares = _split(plan, name, old)
    new = placing.sequential_map(step_if_ok, shares) if _takes_turns(plan, name) else list(map(step_if_ok, shares))
    return _joined(old, new)


def checked_update(plan: Plan, name: str, context: Context, old: Share) -> tuple[Share, jax.Array]:
    """The learner's update, and whether it is finite."""
    before = _fetch(plan, name, old)
    # The very values that are stored. Computed a second time, they might round differently.
    after = jax.lax.optimization_barrier(_step(plan, name, context, before))
    new = _store(after, old)._replace(leaves=placing.constrain_to_variable_sharding(plan, after.leaves))
    return new, _is_finite(plan, name, after, before)


def dry_run(plan: Plan, name: str, context: Context, old: Share) -> jax.Array:
    """Whether the learner's update would be finite. Only that leaves it, so the compiler need store no result."""

    def check(share: Share) -> jax.Array:
        before = _fetch(plan, name, share)
        return _is_finite(plan, name, _step(plan, name, context, before), before)

    def check_unless_failed(is_finite: Condition, share: Share) -> jax.Array:
        return control.when(is_finite, lambda _: check(share), jnp.array(False))

    shares = _split(plan, name, old)
    if _takes_turns(plan, name):
        return jnp.all(jnp.array(placing.sequential_map(check, shares)))
    return functools.reduce(check_unless_failed, shares[1:], check(shares[0]))


def _takes_turns(plan: Plan, name: str) -> bool:
    """Whether each share must wait for the one before it, so that the device holds the transfers of only one."""
    return plan.config.learners[name].offload or len(matrices.turns(plan, name)) > 1


def _groups(plan: Plan, name: str) -> list[list[LeafKey]]:
    """The leaves that are updated together."""
    options, leaves = plan.config.learners[name], plan.owned[name]
    if not all(part.leaf_by_leaf for part in parts_of(plan, name)):
        return [plan.trained([name])]
    if options.offload:
        return placing.neighbours(leaves)
    if _has_intermediates(plan, name):
        return placing.neighbours(leaves, parts=8)  # each takes time to trace
    return matrices.turns(plan, name)


def _has_intermediates(plan: Plan, name: str) -> bool:
    """Whether a CPU would store arrays between its passes over the leaves. Groups of leaves then share that memory."""
    options = plan.config.learners[name]
    if options.workers or options.optimizer.first_with("gathers_updates"):  # their leaves share collectives
        return False
    is_plain = all(link.traits.elementwise and link.traits.stays_finite for link in options.optimizer.walk())
    return not is_plain and sum(leaf.size for leaf in plan.owned[name]) > _FEW_WEIGHTS


def _split(plan: Plan, name: str, whole: Share) -> list[Share]:
    groups = _groups(plan, name)
    if len(groups) == 1:
        return [whole]
    owners = [part for part in state_owners(plan, name) if part.state_in(whole.state) is not None]

    def share(keys: list[LeafKey]) -> Share:
        restricted = {part.name: part.restrict(part.state_in(whole.state), {*keys}) for part in owners}
        leaves = {key: whole.leaves[key] for key in keys}
        changes = {key: whole.changes[key] for key in keys if key in whole.changes}
        return Share(whole.state._replace(**restricted), leaves, changes)

    return list(map(share, groups))


def _joined(whole: Share, shares: list[Share]) -> Share:
    if len(shares) == 1:
        return shares[0]
    # Every share with elements advances the counts that they have in common in the same way, so the last one serves.
    shares = sorted(shares, key=lambda share: any(leaf.size for leaf in share.leaves.values()))
    return Share(
        trees.merge(whole.state, (share.state for share in shares)),
        {key: leaf for share in shares for key, leaf in share.leaves.items()},
        {key: change for share in shares for key, change in share.changes.items()},
    )


def no_changes(leaves: Flat) -> Flat:
    # Adding -0.0 changes no bit of any number, which is not true of 0.0.
    return {key: jnp.full_like(upcast(value), -0.0) for key, value in leaves.items()}


def after_verdict(plan: Plan, name: str, context: Context, state: SubState, of_stages: StageState) -> SubState:
    """With what changes even on a skipped step."""
    fields = {part.name: part.after_verdict(part.state_in(state), context) for part in parts_of(plan, name)}
    for keeper in keepers(plan, name):
        own = of_stages[keeper.name].get(name)
        fields[keeper.name] = state_spec.encode_state(keeper, own, keeper.state_in(state), context.clock.step)
    return state._replace(**{part: own for part, own in fields.items() if own is not None})


def stage_state(call: Call) -> StageState:
    """What the gradient stages keep for the included learners."""
    plan, state = call.plan, call.state
    found: StageState = {stage.name: {} for stage in stages_of(plan.config)}
    for name in call.only:
        for keeper in keepers(plan, name):
            stored = keeper.state_in(state.learners[name])
            if stored is not None:
                found[keeper.name][name] = state_spec.decode_state(keeper, stored)
    return found


def _step(plan: Plan, name: str, context: Context, old: Share) -> Share:
    """Runs the parts on a share that has been fetched."""
    step = context.clock.step
    precise = master.merge_master(old.leaves, master.of([old.state]))
    weights = placing.constrain_to_state_sharding(plan, {key: upcast(value) for key, value in precise.items()})
    grads = codec.take(plan, context.grads, weights)
    update = Update(context, weights, {key: upcast(grad) for key, grad in grads.items()})
    states = {}
    for part in parts_of(plan, name):
        stored = part.state_in(old.state)
        if part.fetches_own_state:
            states[part.name], update = part.apply(stored, update)
        else:
            decoded, update = part.apply(state_spec.decode_state(part, stored), update)
            states[part.name] = state_spec.encode_state(part, decoded, stored, step)
    leaves = {}
    for key, weight in update.new_weights.items():
        leaves[key] = Codec.of_weights(plan, key, "weights").encode(weight, old.leaves[key], step)
    changes = {key: update.direction[key].astype(change.dtype) for key, change in old.changes.items()}
    fields = {part: state for part, state in states.items() if state is not None}
    return Share(old.state._replace(updates=increment(old.state.updates), **fields), leaves, changes)


def _working_parts(plan: Plan, name: str, share: Share) -> list[Part]:
    """Those with state that every update reads and computes anew."""
    return [x for x in parts_of(plan, name) if not x.fetches_own_state and x.state_in(share.state) is not None]


def _states(parts: list[Part], share: Share) -> dict[str, PyTree]:
    return {part.name: part.state_in(share.state) for part in parts}


def _fetch(plan: Plan, name: str, share: Share) -> Share:
    fetched = placing.fetch(_states(_working_parts(plan, name, share), share))
    return share._replace(state=share.state._replace(**fetched))


def _store(new: Share, old: Share) -> Share:
    return new._replace(state=placing.store(new.state, old.state))


def _is_finite(plan: Plan, name: str, new: Share, old: Share) -> jax.Array:
    of_leaves = jax.tree.map(is_finite_or_same, new.leaves, old.leaves)
    parts = _working_parts(plan, name, old)
    of_state = jax.tree.map(stays_finite, _states(parts, new), _states(parts, old))
    return jnp.asarray(all_of(all_true((of_leaves, of_state)), averages.can_hold(plan, new.leaves)))


def _keep_finite(plan: Plan, name: str, new: Share, old: Share) -> Share:
    """An element that is not finite after all stands still. The dry run may have had 1e-20 under a root, for -1e-20."""

    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        mask = stays_finite(new, old)
        return new if mask is None else jnp.where(mask, new, old)

    parts = _working_parts(plan, name, old) if overflow.may_cancel(plan, name) else []
    fields = jax.tree.map(choose, _states(parts, new), _states(parts, old))
    leaves = jax.tree.map(choose, new.leaves, old.leaves)
    return Share(new.state._replace(**fields), leaves, jax.tree.map(choose, new.changes, old.changes))
