"""One learner on its own leaves: a loop over its parts."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from learners.arrays import codec, control, placing, trees
from learners.arrays.codec import Codec
from learners.arrays.numerics import (
    Condition,
    all_of,
    all_true,
    increment,
    is_finite_or_same,
    stays_finite,
    widen,
)
from learners.gradients import keepers, stages_of, state_owners
from learners.gradients.stage import Call, StageState
from learners.parts import averages, master, matrices, parts_of
from learners.parts.base import Context, Update
from learners.plan import Flat, Key, Plan
from learners.planning import blueprint
from learners.state import SubState
from learners.update import overflow

_FEW_WEIGHTS = 2**16


class Share(NamedTuple):
    """What an update changes for some of a learner's leaves, or for all of them."""

    state: SubState
    leaves: Flat
    changes: Flat
    """The change in each leaf before it is rounded into the leaf, if anything reads that."""


def update(plan: Plan, name: str, context: Context, old: Share, ok: Condition) -> Share:
    """The learner's update where `ok` holds, and else `old`."""
    is_checked = overflow.needs_check(plan, name)

    def step(share: Share) -> Share:
        return _step(plan, name, context, share, is_checked)[0]

    shares = _split(plan, name, old)
    step_if_ok = functools.partial(control.when, ok, step)
    new = placing.in_turns(step_if_ok, shares) if _takes_turns(plan, name) else list(map(step_if_ok, shares))
    return _joined(old, new)


def checked_update(plan: Plan, name: str, context: Context, old: Share) -> tuple[Share, jax.Array]:
    """The learner's update, and whether it is finite."""
    new, is_finite = _step(plan, name, context, old, is_checked=True)
    return new, jnp.asarray(is_finite)


def dry_run(plan: Plan, name: str, context: Context, old: Share) -> jax.Array:
    """Whether the learner's update would be finite. Only that leaves it, so the compiler need store no result."""
    # Or else the compiler would compute the update once for both runs, and hold it until the verdict.
    old, grads = jax.tree.map(jax.lax.optimization_barrier, (old, codec.take(plan, context.grads, old.leaves)))
    context = context._replace(grads=context.grads | grads)

    def check(share: Share) -> jax.Array:
        return checked_update(plan, name, context, share)[1]

    def check_unless_failed(is_finite: Condition, share: Share) -> jax.Array:
        return control.when(is_finite, lambda _: check(share), jnp.array(False))

    shares = _split(plan, name, old)
    if _takes_turns(plan, name):
        return jnp.all(jnp.array(placing.in_turns(check, shares)))
    return functools.reduce(check_unless_failed, shares[1:], check(shares[0]))


def _takes_turns(plan: Plan, name: str) -> bool:
    """Whether each share must wait for the one before it, so that the device holds the transfers of only one."""
    return plan.config.learners[name].offload or len(matrices.turns(plan, name)) > 1


def _groups(plan: Plan, name: str) -> list[list[Key]]:
    """The leaves that are updated together."""
    options, leaves = plan.config.learners[name], plan.owned[name]
    if not all(part.leaf_by_leaf for part in parts_of(plan, name)):
        return [plan.trained([name])]
    if options.offload or _has_intermediates(plan, name):
        return placing.neighbours(leaves)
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

    def share(keys: list[Key]) -> Share:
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
    return {key: jnp.full_like(widen(value), -0.0) for key, value in leaves.items()}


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


def _step(plan: Plan, name: str, context: Context, old: Share, is_checked: bool) -> tuple[Share, Condition]:
    """Runs the parts. If it `is_checked`, the second result says whether the first is finite."""
    step = context.clock.step
    precise = master.with_digits(old.leaves, master.of([old.state]))
    weights = placing.like_state(plan, {key: widen(value) for key, value in precise.items()})
    grads = codec.take(plan, context.grads, weights)
    update = Update(context, weights, {key: widen(grad) for key, grad in grads.items()})
    fetched, computed, in_place = {}, {}, {}
    for part in parts_of(plan, name):
        if part.fetches_own_state:
            in_place[part.name], update = part.apply(part.state_in(old.state), update)
        else:
            fetched[part.name] = placing.fetch(part.state_in(old.state))
            decoded, update = part.apply(blueprint.decode_state(part, fetched[part.name]), update)
            computed[part.name] = blueprint.encode_state(part, decoded, fetched[part.name], step)
    leaves = {}
    for key, weight in update.new_weights.items():
        leaves[key] = Codec.of_weights(plan, key, "weights").encode(weight, old.leaves[key], step)
    changes = {key: update.direction[key].astype(change.dtype) for key, change in old.changes.items()}

    is_finite: Condition = True
    if is_checked:
        masks = jax.tree.map(is_finite_or_same, leaves, old.leaves), jax.tree.map(stays_finite, computed, fetched)
        is_finite = all_of(all_true(masks), averages.can_hold(plan, leaves))
        # The dry run may have rounded otherwise, and so have missed a root of -1e-20. That element then stands still.
        leaves = jax.tree.map(_finite_or_old, leaves, old.leaves)
        computed = jax.tree.map(_finite_or_old, computed, fetched)
        changes = jax.tree.map(_finite_or_old, changes, old.changes)
    fields = {part: state for part, state in (computed | in_place).items() if state is not None}
    state = placing.store(old.state._replace(updates=increment(old.state.updates), **fields), old.state)
    return Share(state, placing.like_variables(plan, leaves), changes), is_finite


def _finite_or_old(new: jax.Array, old: jax.Array) -> jax.Array:
    mask = stays_finite(new, old)
    return new if mask is None else jnp.where(mask, new, old)
