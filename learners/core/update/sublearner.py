"""One learner's update of its own leaves: a loop over its parts.

`_apply_parts` is that loop. The three public functions run it to different ends:

- `update_if` makes the update, in place, once the verdict is known.
- `dry_run` only finds out whether the update would be finite.
- `precompute` does both ahead of the verdict, and holds the results until then.
"""

import functools

import jax
import jax.numpy as jnp

from learners.core.arrays import codec, control, placing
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
from learners.core.parts import averages, master, parts_of
from learners.core.parts.base import Part, Update
from learners.core.plan import Plan, PyTree
from learners.core.planning import state_spec
from learners.core.step import Step
from learners.core.update import chunks, overflow
from learners.core.update.outcome import Share


def _apply_parts(step: Step, learner: str, old: Share) -> Share:
    """Passes the gradients through the learner's parts, and returns its new share. `old` must have been fetched."""
    plan = step.plan
    clock = step.clock_of(learner)
    params = master.merge_master(old.params, master.of([old.state]))
    params = placing.constrain_to_state_sharding(plan, {key: upcast(param) for key, param in params.items()})
    grads = {key: upcast(grad) for key, grad in codec.take(plan, step.grads, params).items()}

    update = Update(step, clock, params, grads)
    part_states = {}
    for part in parts_of(plan, learner):
        stored = part.state_in(old.state)
        if part.fetches_own_state:
            part_state, update = part.apply(stored, update)
        else:
            part_state, update = part.apply(state_spec.decode_state(part, stored), update)
            part_state = state_spec.encode_state(part, part_state, stored, clock.step)
        if part_state is not None:
            part_states[part.name] = part_state

    new_params = {}
    for key, param in update.new_params.items():
        new_params[key] = Codec.of_weights(plan, key, "weights").encode(param, old.params[key], clock.step)
    new_updates = {key: update.updates[key].astype(zeros.dtype) for key, zeros in old.updates.items()}
    new_state = old.state._replace(updates=increment(old.state.updates), **part_states)
    return Share(new_state, new_params, new_updates)


def update_if(ok: Condition, step: Step, learner: str, old: Share) -> Share:
    """Returns the learner's new share if `ok` holds, and else `old`."""
    plan = step.plan

    def update_chunk(chunk: Share) -> Share:
        before = _fetch(plan, learner, chunk)
        after = _apply_parts(step, learner, before)
        if overflow.needs_check(plan, learner):
            after = _keep_finite(plan, learner, after, before)
        return _store(after, chunk)

    def update_chunk_if_ok(chunk: Share) -> Share:
        # Under ZeRO-1, each device selects from its own shard, and the gather comes last.
        chunk = chunk._replace(params=placing.constrain_to_state_sharding(plan, chunk.params))
        chunk = control.when(ok, update_chunk, chunk)
        selected = placing.constrain_to_state_sharding(plan, chunk.params)
        return chunk._replace(params=placing.constrain_to_variable_sharding(plan, selected))

    old_chunks = chunks.split(plan, learner, old)
    if chunks.must_take_turns(plan, learner):
        new_chunks = placing.sequential_map(update_chunk_if_ok, old_chunks)
    else:
        new_chunks = [update_chunk_if_ok(chunk) for chunk in old_chunks]
    return chunks.join(old, new_chunks)


def dry_run(step: Step, learner: str, old: Share) -> jax.Array:
    """Returns whether the learner's update would be finite. As nothing else is returned, no result need be stored."""
    plan = step.plan

    def check(chunk: Share) -> jax.Array:
        before = _fetch(plan, learner, chunk)
        after = _apply_parts(step, learner, before)
        return _is_finite(plan, learner, after, before)

    def check_unless_failed(is_finite_so_far: Condition, chunk: Share) -> jax.Array:
        return control.when(is_finite_so_far, lambda _: check(chunk), jnp.array(False))

    old_chunks = chunks.split(plan, learner, old)
    if chunks.must_take_turns(plan, learner):
        return jnp.all(jnp.array(placing.sequential_map(check, old_chunks)))
    return functools.reduce(check_unless_failed, old_chunks[1:], check(old_chunks[0]))


def precompute(step: Step, learner: str, old: Share) -> tuple[Share, jax.Array]:
    """Returns the learner's new share, and whether it is finite."""
    plan = step.plan
    before = _fetch(plan, learner, old)
    # The check must see the very values that are stored. Computed a second time, they might round differently.
    after = jax.lax.optimization_barrier(_apply_parts(step, learner, before))
    new = _store(after, old)._replace(params=placing.constrain_to_variable_sharding(plan, after.params))
    return new, _is_finite(plan, learner, after, before)


def _stateful_parts(plan: Plan, learner: str, share: Share) -> list[Part]:
    """Returns the parts whose state every update reads and computes anew."""
    parts = parts_of(plan, learner)
    return [part for part in parts if not part.fetches_own_state and part.state_in(share.state) is not None]


def _states_of(parts: list[Part], share: Share) -> dict[str, PyTree]:
    return {part.name: part.state_in(share.state) for part in parts}


def _fetch(plan: Plan, learner: str, share: Share) -> Share:
    """Brings the state that every update reads into device memory, if it is offloaded."""
    stored = _states_of(_stateful_parts(plan, learner, share), share)
    return share._replace(state=share.state._replace(**placing.fetch(stored)))


def _store(new: Share, old: Share) -> Share:
    """Sends each array of the new state to the memory that the old one lies in."""
    return new._replace(state=placing.store(new.state, old.state))


def _is_finite(plan: Plan, learner: str, new: Share, old: Share) -> jax.Array:
    """Returns whether an update brings no new NaN or infinity into the params, the state or an average."""
    parts = _stateful_parts(plan, learner, old)
    params_ok = jax.tree.map(is_finite_or_same, new.params, old.params)
    state_ok = jax.tree.map(stays_finite, _states_of(parts, new), _states_of(parts, old))
    return jnp.asarray(all_of(all_true((params_ok, state_ok)), averages.can_store(plan, new.params)))


def _keep_finite(plan: Plan, learner: str, new: Share, old: Share) -> Share:
    """Keeps the old value of each element that is not finite, although the dry run found it so.

    The two runs may round differently: the dry run may have had 1e-20 under a root where this one has -1e-20.
    """

    def new_if_finite(new: jax.Array, old: jax.Array) -> jax.Array:
        is_finite = stays_finite(new, old)
        return new if is_finite is None else jnp.where(is_finite, new, old)

    parts = _stateful_parts(plan, learner, old) if overflow.may_cancel(plan, learner) else []
    part_states = jax.tree.map(new_if_finite, _states_of(parts, new), _states_of(parts, old))
    params = jax.tree.map(new_if_finite, new.params, old.params)
    updates = jax.tree.map(new_if_finite, new.updates, old.updates)
    return Share(new.state._replace(**part_states), params, updates)
