"""State updates: new values from the loss or from `after_update`, which take the place of the optimizers' results."""

from collections import defaultdict
from collections.abc import Callable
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
from learners.core.step import Call
from learners.core.update.outcome import Outcome

Hook = Callable[[Flat], Flat]
"""`after_update`, from all variables to state updates."""


class Writes(NamedTuple):
    """State updates that wait for the verdict."""

    by_leaf: Flat
    """The new values."""
    is_ignored: dict[LeafKey, Condition]
    """For some leaves, whether the value is not to be written: it was only handed back, or its call was dropped."""
    for_copies: dict[Slot, jax.Array]
    """The values for those copies of the weights that get other ones than their leaves."""


NOTHING = Writes({}, {}, {})


def of_loss(call: Call, state_updates: Flat, variables: Flat, is_dropped: Condition) -> Writes:
    """Returns the loss's state updates. A parameter that the loss has only handed back keeps the optimizer's result."""
    old_values = codec.take(call.plan, variables, _may_be_handed_back(call, state_updates))
    is_ignored: dict[LeafKey, Condition] = {key: jnp.all(state_updates[key] == old) for key, old in old_values.items()}
    if is_dropped is not False:
        is_ignored = {key: any_of(is_dropped, is_ignored.get(key, False)) for key in state_updates}
    return Writes(state_updates, is_ignored, {})


def _may_be_handed_back(call: Call, state_updates: Flat) -> list[LeafKey]:
    """Returns the parameters among the state updates that Linen's `mutable=True` could have put there.

    That returns whole modules. So a single parameter without the others of its module is meant, whatever its value.
    """
    plan = call.plan
    written = [leaf for leaf in plan.leaves if leaf.learner and leaf.key in state_updates]
    is_one_variable = len({leaf.variable.key for leaf in written}) == 1
    if is_one_variable:
        module = written[0].variable.keys[:-1]
        for key in call.trained:
            leaf = plan.by_key[key]
            is_in_module = leaf.variable.keys[: len(module)] == module
            if is_in_module and leaf.takes_state_updates and key not in state_updates:
                return []
    return [leaf.key for leaf in written]


def of_hook(plan: Plan, hook: Hook, variables: Flat, preview: Callable[[], Outcome], is_needed: Condition) -> Writes:
    """Returns the hook's state updates for the outcome that `preview` gives, or zeros if they are not needed."""

    @jax.jit  # so that finding its shapes and running it share one trace
    def run_hook() -> Writes:
        outcome = preview()
        masters = master.of(outcome.state.learners.values())
        precise = master.merge_master(codec.take(plan, outcome.variables, masters), masters)
        shown = {key: codec.decode(array) for key, array in (variables | outcome.variables).items()}
        shown = codec.put(plan, shown, precise)
        values = hook(shown)
        return Writes(values, {}, _hook_on_copies(plan, hook, shown, values, outcome.state))

    zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), run_hook.eval_shape())
    return control.when(is_needed, lambda _: run_hook(), zeros)


def _hook_on_copies(plan: Plan, hook: Hook, variables: Flat, values: Flat, state: State) -> dict[Slot, jax.Array]:
    """Passes slow weights through the hook too, in those elements that it has changed in the live `variables`.

    Left alone they would undo its work. Given its `values`, they would stop lagging, which switches lookahead off.
    """
    stored = state_spec.of(plan).by_slot(state)
    new_copies = {}
    for slots in _copies_by_kind(plan, values):
        slow = {key: codec.decode(stored[slot]) for key, slot in slots.items()}
        slow_values = hook(codec.put(plan, variables, slow))
        live = codec.take(plan, variables, slow)
        for key, slot in slots.items():
            # The hook may fail on the slow weights, as when it normalises zeros.
            new = jnp.where(jnp.isfinite(slow_values[key]), slow_values[key], values[key])
            new_copies[slot] = jnp.where(values[key] == live[key], slow[key], new)
    return new_copies


def _copies_by_kind(plan: Plan, written: Flat) -> list[dict[LeafKey, Slot]]:
    """Returns the slots of the written leaves' copies, with one dict for each kind of copy but master weights."""
    by_kind: dict[tuple[str, str, str], dict[LeafKey, Slot]] = defaultdict(dict)
    for entry in state_spec.of(plan).entries:
        slot = entry.slot
        if slot.kind != master.MasterWeights.name and entry.copy_of in written:
            by_kind[slot.kind, slot.name, slot.algorithm][entry.copy_of] = slot
    return list(by_kind.values())


def apply(plan: Plan, outcome: Outcome, writes: Writes, ok: Condition) -> Outcome:
    """If `ok` holds, writes into the variables, and into every copy of the weights that would otherwise undo that."""
    if not writes.by_leaf:
        return outcome

    def write(key: LeafKey, new: jax.Array, stored: jax.Array) -> jax.Array:
        old = placing.fetch(stored)
        new = Codec.of_weights(plan, key, "state update").encode(new, old, outcome.state.step)
        keeps_old = any_of(negate(ok), writes.is_ignored.get(key, False))
        if keeps_old is not False:
            new = jnp.where(keeps_old, old, new)
        return placing.store(new, stored)

    def write_copy(entry: state_spec.ArraySpec, stored: jax.Array) -> jax.Array:
        key = entry.copy_of
        if key not in writes.by_leaf:
            return stored
        return write(key, writes.for_copies.get(entry.slot, writes.by_leaf[key]), stored)

    old_values = codec.take(plan, outcome.variables, writes.by_leaf)
    new_values = {key: write(key, writes.by_leaf[key], old) for key, old in old_values.items()}
    variables = codec.put(plan, outcome.variables, new_values)
    state = state_spec.of(plan).map(write_copy, outcome.state)
    return Outcome(variables, state, outcome.updates)
