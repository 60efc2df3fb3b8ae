"""State updates: new values from the loss or from `after_update`, which take the place of the optimizers' results."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from learners.core.arrays import codec, control, placing
from learners.core.arrays.codec import Codec
from learners.core.arrays.numerics import Condition, any_of, negate
from learners.core.parts import master
from learners.core.plan import Flat, LeafKey, Plan
from learners.core.planning import state_spec
from learners.core.state import Slot, State

Hook = Callable[[Flat], Flat]


class Writes(NamedTuple):
    values: Flat
    unchanged: dict[LeafKey, Condition]
    """For some leaves: whether the value was only handed back, or is that of a call that was dropped."""
    copies: dict[Slot, jax.Array]
    """For the copies of the weights that get other values than their leaves."""


NOTHING = Writes({}, {}, {})


def of_loss(plan: Plan, only: tuple[str, ...], state_updates: Flat, before: Flat, is_dropped: Condition) -> Writes:
    """The loss's state updates. A parameter that it has only handed back keeps the optimizer's result."""
    old_values = codec.take(plan, before, may_be_handed_back(plan, only, state_updates))
    unchanged: dict[LeafKey, Condition] = {key: jnp.all(state_updates[key] == old) for key, old in old_values.items()}
    if is_dropped is not False:
        unchanged = {key: any_of(is_dropped, unchanged.get(key, False)) for key in state_updates}
    return Writes(state_updates, unchanged, {})


def may_be_handed_back(plan: Plan, learners: Iterable[str], state_updates: Flat) -> list[LeafKey]:
    """The parameters among the state updates that Linen's `mutable=True` could have put there.

    It returns whole modules. So a single parameter without the others of its module is meant, whatever its value.
    """
    written = [leaf for leaf in plan.leaves if leaf.learner and leaf.key in state_updates]
    if len({leaf.variable.key for leaf in written}) == 1:
        module = written[0].variable.keys[:-1]
        others = (plan.by_key[key] for key in plan.trained(learners) if key not in state_updates)
        if any(leaf.takes_state_updates and leaf.variable.keys[: len(module)] == module for leaf in others):
            return []
    return [leaf.key for leaf in written]


def of_hook(
    plan: Plan, hook: Hook, variables: Flat, preview: Callable[[], tuple[Flat, State]], wanted: Condition
) -> Writes:
    """Calls the hook on the variables as `preview` updates them, on the steps that are `wanted`."""

    @jax.jit  # so that finding its shapes and running it share one trace
    def call() -> Writes:
        leaves, state = preview()
        masters = master.of(state.learners.values())
        seen = {key: codec.decode(x) for key, x in (variables | leaves).items()}
        seen = codec.put(plan, seen, master.merge_master(codec.take(plan, leaves, masters), masters))
        values = hook(seen)
        return Writes(values, {}, _hooked_copies(plan, hook, seen, values, state))

    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), call.eval_shape())
    return control.when(wanted, lambda _: call(), blank)


def _hooked_copies(plan: Plan, hook: Hook, seen: Flat, values: Flat, state: State) -> dict[Slot, jax.Array]:
    """Slow weights pass through the hook too, in the elements that it has changed.

    Left alone they would undo its work. Given its values, they would stop lagging, which switches lookahead off.
    """
    kinds: dict[Slot, dict[LeafKey, Slot]] = defaultdict(dict)
    for entry in state_spec.of(plan).entries:
        slot, key = entry.slot, entry.copy_of
        if slot.kind != master.MasterWeights.name and key in values:
            kinds[Slot(slot.kind, name=slot.name, algorithm=slot.algorithm)][key] = slot
    stored, found = state_spec.of(plan).by_slot(state), {}
    for slots in kinds.values():
        slow = {key: codec.decode(stored[slot]) for key, slot in slots.items()}
        hooked, before = hook(codec.put(plan, seen, slow)), codec.take(plan, seen, slow)
        for key, slot in slots.items():
            new = jnp.where(jnp.isfinite(hooked[key]), hooked[key], values[key])  # such as zeros, normalised
            found[slot] = jnp.where(values[key] == before[key], slow[key], new)
    return found


def apply(plan: Plan, writes: Writes, leaves: Flat, state: State, ok: Condition) -> tuple[Flat, State]:
    """If `ok` holds, writes into the leaves, and into every copy of the weights that would otherwise undo that."""
    if not writes.values:
        return leaves, state

    def write(key: LeafKey, new: jax.Array, old: jax.Array) -> jax.Array:
        kept = placing.fetch(old)
        new = Codec.of_weights(plan, key, "state update").encode(new, kept, state.step)
        is_kept = any_of(negate(ok), writes.unchanged.get(key, False))
        return placing.store(new if is_kept is False else jnp.where(is_kept, kept, new), old)

    def write_copy(entry: state_spec.ArraySpec, old: jax.Array) -> jax.Array:
        key = entry.copy_of
        return write(key, writes.copies.get(entry.slot, writes.values[key]), old) if key in writes.values else old

    written = {key: write(key, writes.values[key], old) for key, old in codec.take(plan, leaves, writes.values).items()}
    return codec.put(plan, leaves, written), state_spec.of(plan).map(write_copy, state)
